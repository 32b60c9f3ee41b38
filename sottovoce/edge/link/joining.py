"""Enrols a device, renews its certificate, and leaves the hub. Its keys are made here and never sent."""

import dataclasses
import hashlib
import json
import shutil
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sottovoce.edge.link.connection import Connection, HubError, check_clock, connect
from sottovoce.edge.link.enrolment import ENROLMENT, Contact, Enrolment, describe, read_enrolment
from sottovoce.edge.records import link_folder, locked
from sottovoce.errors import SottovoceError
from sottovoce.files import write_atomically
from sottovoce.pki.certificates import new_key, signing_request, validity
from sottovoce.pki.invitations import Invitation
from sottovoce.protocol.device_calls import Call

_RENEWAL_SECONDS = 30 * 86_400


def join(state: Path, invitation: Invitation, *, consent: bool, replace: bool = False) -> Enrolment:
    """Redeem an invitation. After any failure, the same command can be run again."""
    digest = hashlib.sha256(invitation.secret.encode(errors="replace")).hexdigest()
    if earlier := _enrolled_by(state, digest):
        if earlier.consent != consent:
            raise SottovoceError(
                f"{state}: was enrolled {'with' if earlier.consent else 'without'} --consent by this "
                "invitation. To change that, have the hub revoke and invite it again, and add --replace."
            )
        return earlier
    if not replace and describe(state):
        raise SottovoceError(
            f"{state}: is already enrolled. To enrol the same wearer again, add --replace. "
            "For another wearer, run `sottovoce edge forget` first."
        )
    check_clock(*_life(invitation.authority))
    state.mkdir(0o700, parents=True, exist_ok=True)
    link_folder(state).mkdir(0o700, exist_ok=True)
    pending = link_folder(state) / "pending.key"
    key = _kept_key(pending)
    pin = invitation.terms.get("root")
    asked = {"secret": invitation.secret, "request": signing_request(key).decode(), "root": pin}
    with closing(Connection(invitation.host, invitation.port, invitation.authority)) as hub:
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
        raise HubError("The hub's answer cannot be read. Upgrade Sottovoce on both.") from error
    if hashlib.sha256(enrolment.root.encode()).hexdigest() != pin:
        raise HubError("The hub sent another signing root than the invitation names. Tell its operator.")
    with locked(state):
        enrolment.save(state)
        pending.unlink(missing_ok=True)
    Contact(last_contact=time.time()).save(state)
    return enrolment


def renew_if_due(state: Path, enrolment: Enrolment, hub: Connection) -> None:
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


def _enrolled_by(state: Path, invitation: str) -> Enrolment | None:
    with suppress(SottovoceError):  # a damaged enrolment is for --replace to cure
        if (enrolment := read_enrolment(state)) and enrolment.invitation == invitation:
            return enrolment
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


def leave(state: Path) -> str | None:
    """Ask the hub to erase this device's flags, then erase the key, the enrolment and the models.

    Return a warning if the hub could not be told.
    """
    if not link_folder(state).exists():
        return None
    warning = None
    try:
        if enrolment := read_enrolment(state):
            with connect(enrolment) as hub:
                hub.leave()
    except SottovoceError as error:
        warning = (
            f"The hub was not told, and keeps this device's flags. ({error}) "
            "Ask its operator to run `sottovoce hub revoke LABEL --erase`."
        )
    with locked(state):
        (link_folder(state) / ENROLMENT).unlink(missing_ok=True)  # first, so that a running link stops
        shutil.rmtree(link_folder(state))
    return warning
