"""Inviting a device for a new wearer, for a bed's next patient, or in place of a wearer's present device."""

import hashlib
import secrets
import time
from typing import NamedTuple

from sottovoce.errors import SottovoceError
from sottovoce.hub import audit, wards, wearers
from sottovoce.hub.database import Hub
from sottovoce.hub.names import ConflictError, InputError, checked_name, folded, natural
from sottovoce.hub.repository import Repository
from sottovoce.hub.wearers import Wearer
from sottovoce.net.pki.certificates import Authority
from sottovoce.net.pki.invitations import Invitation, InvitationBook, secret_hash


class OpenInvitation(NamedTuple):
    """An invitation that no device has used. It may have expired."""

    wearer: str
    label: str
    ward: str | None
    expires: float
    hash: str


def unused(hub: Hub) -> list[OpenInvitation]:
    """Return the unused invitations of the wards that ``hub`` may see, in the order of their labels."""
    query = "SELECT id, label, ward, expires, hash FROM invitations JOIN visible ON id = guest"
    rows = hub.rows(f"{query} WHERE used_by IS NULL")
    return sorted(map(OpenInvitation._make, rows), key=lambda one: natural(one.label))


def unused_for(hub: Hub, label: str) -> list[OpenInvitation]:
    """Return the unused invitations for a label."""
    return [one for one in unused(hub) if folded(one.label) == folded(label)]


def with_secret(hub: Hub, secret: str) -> OpenInvitation | None:
    """Return the unused invitation that has this secret."""
    return next((one for one in unused(hub) if one.hash == secret_hash(secret)), None)


def invite(
    hub: Hub, label: str, hours: float, ward: str | None = None, secret: str | None = None
) -> Invitation:
    """Add a wearer, and return the invitation for their device. Any unused one for the label is cancelled."""
    label = checked_name(label, "a label")
    wearer = secrets.token_hex(16)
    with hub.changing():
        _require_vacant(hub, label, wearer)
        hub.insert("wearers", id=wearer, label=label, ward=wards.listed_or_none(hub, ward))
        return _issue(hub, wearer, label, hours, secret)


def invite_next_patient(hub: Hub, wearer: Wearer, hours: float, secret: str | None = None) -> Invitation:
    """End a wearer's stay, and invite a device for a new wearer with the same label and ward."""
    with hub.changing():
        wearers.revoke(hub, wearer.id, wearers.DISCHARGED)
        return invite(hub, wearer.label, hours, wearer.ward, secret)


def invite_replacement(hub: Hub, wearer: Wearer, hours: float, secret: str | None = None) -> Invitation:
    """Invite another device for the same wearer. Their present one is revoked when the new one enrols."""
    with hub.changing():
        _require_vacant(hub, wearer.label, wearer.id)
        return _issue(hub, wearer.id, wearer.label, hours, secret)


def cancel(hub: Hub, wearer: str) -> None:
    """Cancel a wearer's unused invitation. A wearer who never had a device goes with it."""
    with hub.changing():
        if not hub.change("DELETE FROM invitations WHERE guest = ? AND used_by IS NULL", wearer):
            if hub.row("SELECT 1 FROM devices WHERE wearer = ? AND standing = ?", wearer, wearers.ENROLLED):
                raise ConflictError(
                    "Nothing was cancelled: the invitation has been used, and its device is enrolled. "
                    "To cut the device off, revoke it on the wearer's page."
                )
            raise ConflictError("That invitation was already cancelled or replaced. Check the list again.")
        hub.change("DELETE FROM wearers WHERE id = ? AND device IS NULL", wearer)
        audit.record(hub, "cancelled an invitation", wearer)


def admit(hub: Hub, secret: str, public_key: bytes, *, consent: bool) -> Wearer:
    """Redeem an invitation, inside the caller's transaction, and return the wearer with their new device.

    The same key gets the same answer again, so a lost reply costs nothing.
    """
    device = hashlib.sha256(public_key + secret.encode(errors="replace")).hexdigest()[:32]
    now = time.time()
    wearer = InvitationBook(hub.database).redeem(secret, device, now=now)
    if wearers.of_device(hub, device) is None:
        statement = "UPDATE devices SET standing = ?, ended_at = ? WHERE wearer = ? AND standing = ?"
        hub.change(statement, wearers.REVOKED, now, wearer, wearers.ENROLLED)
        hub.insert("devices", id=device, wearer=wearer, standing=wearers.ENROLLED, enrolled_at=now)
        statement = (
            "UPDATE wearers SET enrolled_at = ?1, recorded_since = ?1 WHERE id = ?2 AND device IS NULL"
        )
        hub.change(statement, now, wearer)
        hub.update("wearers", wearer, device=device)
        _require_vacant(hub, wearers.get(hub, wearer).label, wearer)
    if wearers.get(hub, wearer).device.seen_at is None:
        hub.update("wearers", wearer, consent=consent)
    audit.record(hub, "enrolled", wearer, "flags shared" if consent else "flags not shared")
    return wearers.get(hub, wearer)


def invitation_for(hub: Hub, secret: str) -> Invitation:
    """Return the invitation that carries a secret. It pins the hub's authority and the signing root."""
    address = hub.address
    if not address.enrolment:
        raise SottovoceError(f"{hub.folder}: has not chosen its ports. Start `sottovoce hub serve` first.")
    invited = with_secret(hub, secret)
    bed = wearers.named(hub, invited.label) if invited else []
    # A device that still holds an earlier patient of the bed must be erased before it uses this invitation.
    left = [
        one
        for one in bed
        if one.device.standing == wearers.DISCHARGED and invited and one.id != invited.wearer
    ]
    root = hashlib.sha256(Repository(hub).root() or b"").hexdigest()
    return Invitation(
        kind="device",
        host=address.host,
        port=address.enrolment,
        authority=Authority.load(hub.folder).certificate,
        secret=secret,
        terms={
            "root": root,
            "port": address.devices,
            "wearer": invited and invited.wearer,
            "erase_first": [one.device.id for one in left[-1:]],
        },
    )


def _issue(hub: Hub, wearer: str, label: str, hours: float, secret: str | None) -> Invitation:
    for other in unused_for(hub, label):
        cancel(hub, other.wearer)
    secret = InvitationBook(hub.database).issue(wearer, expires=time.time() + hours * 3600, secret=secret)
    audit.record(hub, "invited a device", wearer)
    return invitation_for(hub, secret)


def _require_vacant(hub: Hub, label: str, wearer: str) -> None:
    """Raise if another wearer's device is enrolled under a label, in any ward."""
    query = "SELECT 1 FROM wearers JOIN devices ON wearer = wearers.id WHERE standing = ? AND wearer != ?"
    if hub.row(f"{query} AND folded(label) = ?", wearers.ENROLLED, wearer, folded(label)):
        raise InputError(
            f"A device is already enrolled as {label!r}. Choose another label, or say whether this is for "
            "a new patient in that bed or for the same wearer."
        )
