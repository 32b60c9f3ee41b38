"""Enrolling, a change of consent, renewal and leaving. A device's keys are made here and never sent."""

import dataclasses
import hashlib
import json
import shutil
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sottovoce.edge.clock import trusted
from sottovoce.edge.folder import Folder, LockedError
from sottovoce.edge.hub_client.card_key import protect, read_wrapped_key, store_key, unlock, unwrap_key
from sottovoce.edge.hub_client.connection import HubConnection, HubError, check_clock, connect
from sottovoce.edge.hub_client.enrolment import (
    CONSENT,
    ENROLMENT,
    Contact,
    Enrolment,
    describe,
    read_consent,
    read_enrolment,
)
from sottovoce.edge.records import link_folder, locked, write_or_empty, write_record
from sottovoce.errors import SottovoceError
from sottovoce.net.pki.certificates import new_key, signing_request, validity
from sottovoce.net.pki.invitations import Invitation
from sottovoce.protocol.device_calls import Call
from sottovoce.protocol.devices import Consent, to_bytes
from sottovoce.storage.files import write_atomically

_RENEWAL_SECONDS = 30 * 86_400


def join(state: Path, invitation: Invitation, *, consent: bool, replace: bool = False) -> Enrolment:
    """Redeem an invitation. After any failure, the same command can be run again."""
    digest = hashlib.sha256(invitation.secret.encode(errors="replace")).hexdigest()
    existing = _readable_enrolment(state)
    if existing and existing.device in invitation.terms.get("erase_first", ()):
        raise SottovoceError(
            f"{state}: still holds the voice and the history of this bed's last patient. "
            "Run `sottovoce edge forget`, and then enrol it."
        )
    if existing and existing.invitation == digest:
        if existing.consent != consent:
            raise SottovoceError(
                f"{state}: was enrolled {'with' if existing.consent else 'without'} --consent by this "
                "invitation. To change that, run `sottovoce edge consent`."
            )
        return existing
    if not replace and describe(state):
        raise SottovoceError(
            f"{state}: is already enrolled. To enrol the same wearer again, add --replace. "
            "For another wearer, run `sottovoce edge forget` first."
        )
    check_clock(*_life(invitation.authority))
    state.mkdir(0o700, parents=True, exist_ok=True)
    link_folder(state).mkdir(0o700, exist_ok=True)
    folder = Folder(state)
    _unlock_for(folder, invitation)
    pending = link_folder(state) / "pending.key"
    with folder.claimed(0) as alone, locked(state):
        enrolment = _redeem(invitation, digest, _kept_key(pending), consent=consent)
        if folder.locked:
            unwrap_key(folder, enrolment)
        if alone or folder.key:  # otherwise the loop that is running makes the key
            store_key(folder, enrolment)
        enrolment.save(state)
        for outdated in (pending, link_folder(state) / CONSENT):
            outdated.unlink(missing_ok=True)
        if alone:
            protect(folder)
    Contact(last_contact=time.time()).save(state)
    return enrolment


def _unlock_for(folder: Folder, invitation: Invitation) -> None:
    """Get the card's key while its old enrolment lasts. Refuse an invitation that would lose the wearer."""
    try:
        unlock(folder)
    except LockedError as error:
        stored = read_wrapped_key(folder)
        if stored and stored.wearer == invitation.terms.get("wearer"):
            return  # the hub will give the key to the new enrolment
        if stored and folder.onboarding.exists():
            raise SottovoceError(
                f"{error} This invitation was not used. To keep the wearer's profile and history, start that "
                "hub, or have it run `sottovoce hub invite LABEL --same-wearer`. To start afresh, run "
                "`sottovoce edge forget`."
            ) from error
        folder.erase_records()  # they hold no wearer, or their key is lost


def _redeem(invitation: Invitation, digest: str, key: bytes, *, consent: bool) -> Enrolment:
    pin = invitation.terms.get("root")
    asked = {"secret": invitation.secret, "request": signing_request(key).decode(), "root": pin}
    with closing(HubConnection(invitation.host, invitation.port, invitation.authority)) as hub:
        answer = hub.ask(Call.ENROL, json.dumps(asked | {"consent": consent}).encode())
    try:
        given = json.loads(answer)
        enrolment = Enrolment(
            host=invitation.host,
            port=int(invitation.terms["port"]),
            consent=consent,
            enrolled_at=time.time(),
            invitation=digest,
            authority=invitation.authority.decode(),
            device=str(given["device"]),
            label=str(given["label"]),
            root=str(given["root"]),
            **_identity(key, str(given["certificate"]).encode()),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise HubError("The hub's answer cannot be read. Tell its operator.") from error
    if hashlib.sha256(enrolment.root.encode()).hexdigest() != pin:
        raise HubError("The hub sent another signing root than the invitation names. Tell its operator.")
    return enrolment


def change_consent(state: Path, *, flags: bool | None = None, trends: bool | None = None) -> list[str]:
    """Give or withdraw either consent, and tell the hub. ``None`` leaves one as it is. Return any warnings.

    A withdrawal needs no hub, no clock and no room on the card. Consent never reaches back in time.
    """
    if (enrolment := read_enrolment(state)) is None:
        raise SottovoceError(f"{state}: is not enrolled with a hub, so it shares nothing. Check --state.")
    if (flags or trends) and not trusted(time.time()):
        raise SottovoceError(
            "The clock is not set, so a consent cannot be dated. Try again once it is synchronised."
        )

    def since(wanted: bool | None, held: float | None) -> float | None:
        return held if wanted is None else (held or time.time()) if wanted else None

    old, warnings = read_consent(state, enrolment)[0], []
    new = Consent(since(flags, old.flags_since), since(trends, old.trends_since))
    path, fields = link_folder(state) / CONSENT, {"device": enrolment.device, **dataclasses.asdict(new)}
    if flags is not False and trends is not False:
        write_record(path, fields)
    elif not write_or_empty(path, fields):
        new = Consent()
        warnings.append(
            "The card is full, so both consents were withdrawn. Free some space to give one again."
        )
    try:
        with connect(enrolment) as hub:
            left_at_hub = _as_warning(hub.ask(Call.CONSENT, to_bytes(new)))
        if left_at_hub:
            warnings.append(left_at_hub)
    except HubError as error:
        warnings.append(
            f"The change holds on this device, and the loop will tell the hub when it can. {error}"
        )
    return warnings


def renew_if_due(state: Path, enrolment: Enrolment, hub: HubConnection) -> None:
    """Get a certificate for a new key, once a month of the present one has passed."""
    if time.time() < enrolment.valid_from + _RENEWAL_SECONDS:
        return
    key = new_key()
    renewed = dataclasses.replace(enrolment, **_identity(key, hub.ask(Call.RENEW, signing_request(key))))
    if time.time() > renewed.valid_from + _RENEWAL_SECONDS:  # our clock is ahead: we would renew for ever
        return
    with suppress(OSError), locked(state):  # on a full card the old certificate goes on serving
        if read_enrolment(state) == enrolment:
            renewed.save(state)


def _as_warning(answer: bytes) -> str | None:
    """Return what the hub says is left of something that it was to erase."""
    return "".join(filter(str.isprintable, answer.decode(errors="replace")))[:300] or None


def _readable_enrolment(state: Path) -> Enrolment | None:
    with suppress(SottovoceError):  # a damaged enrolment is for --replace to mend
        return read_enrolment(state)
    return None


def _identity(key: bytes, certificate: bytes) -> dict[str, Any]:
    start, end = _life(certificate)
    return {"key": key.decode(), "certificate": certificate.decode(), "valid_from": start, "valid_until": end}


def _life(certificate: bytes) -> tuple[float, float]:
    start, end = validity(certificate)
    return start.timestamp(), end.timestamp()


def _kept_key(path: Path) -> bytes:
    """The key is stored before it is used, because the invitation will then accept no other."""
    with suppress(FileNotFoundError, ValueError):
        signing_request(key := path.read_bytes())
        return key
    write_atomically(path, key := new_key(), private=True)
    return key


def forget(folder: Folder) -> str | None:
    """Erase the wearer and the enrolment. Return a warning if the hub could not be asked to do the same."""
    with folder.erasing():
        return leave(folder.path)


def leave(state: Path) -> str | None:
    """Ask the hub to erase the wearer's records, then erase the key, the enrolment and the models.

    Return a warning if anything is left at the hub.
    """
    if not link_folder(state).exists():
        return None
    enrolment = warning = None
    try:
        enrolment = read_enrolment(state)
        if enrolment:
            with connect(enrolment) as hub:
                warning = _as_warning(hub.ask(Call.LEAVE))
    except SottovoceError as error:
        # The label is no way to name the wearer, because the bed may have another patient by then.
        hint = "to erase them from this wearer's page"
        if enrolment:
            hint = f"to run `sottovoce hub revoke {enrolment.device} --erase`"
        warning = (
            f"The hub was not told, and keeps this wearer's records. ({error}) "
            f"If they should go too, ask its operator {hint}."
        )
    with locked(state):
        (link_folder(state) / ENROLMENT).unlink(missing_ok=True)  # first, so that a running link stops
        shutil.rmtree(link_folder(state))
    return warning
