"""Which devices belong to the hub: inviting, placing, adjusting, revoking and erasing them."""

import hashlib
import time
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.hub import audit
from sottovoce.hub.accounts import ward_named
from sottovoce.hub.names import InputError, checked_name, folded
from sottovoce.hub.repository import Repository
from sottovoce.hub.store import DAY, RETENTION_DAYS, Hub
from sottovoce.net.pki.certificates import Authority
from sottovoce.net.pki.invitations import Invitation
from sottovoce.protocol.devices import MAX_MARGIN, MIN_MARGIN


class OpenFlagsError(InputError):
    """An erasure would delete flags that nobody has seen."""


def invite(hub: Hub, label: str, hours: float, ward: str | None = None) -> Invitation:
    """Return an invitation for one device. It pins the hub's authority and the signing root."""
    label, address = checked_name(label, "a label"), hub.address
    if not address.enrolment:
        raise SottovoceError(f"{hub.folder}: has not chosen its ports. Start `sottovoce hub serve` first.")
    authority = Authority.load(hub.folder).certificate
    with hub.changing():
        if _enrolled_as(hub, label):
            raise InputError(
                f"A device is already enrolled as {label!r}. Choose another label, or revoke that one first."
            )
        _cancel_invitations(hub, label)
        secret, ward = hub.invitations.issue(label, expires=time.time() + hours * 3600), ward_named(hub, ward)
        hub.rows("INSERT INTO invited_wards (label, ward) VALUES (?, ?)", label, ward)
        (subject,) = hub.row("SELECT hash FROM invitations WHERE guest = ?", label)
        audit.record(hub, "invited a device", subject, ward or "")
        root = hashlib.sha256(Repository(hub).root() or b"").hexdigest()
    return Invitation(
        kind="device",
        host=address.host,
        port=address.enrolment,
        authority=authority,
        secret=secret,
        terms={"root": root, "port": address.devices},
    )


def pending_invitations(hub: Hub, now: float) -> list[dict[str, Any]]:
    """Return the label, ward and end of each invitation that can still be used."""
    query = (
        "SELECT guest AS label, expires, ward FROM invitations LEFT JOIN invited_wards ON guest = label "
        "WHERE used_by IS NULL AND expires > ?"
    )
    return [dict(row) for row in hub.rows(query, now)]


def cancel_invitation(hub: Hub, label: str) -> bool:
    """Cancel a label's invitation, and say whether it had one that was not used yet."""
    with hub.changing():
        query = "SELECT hash FROM invitations WHERE folded(guest) = ? AND used_by IS NULL"
        for (subject,) in (unused := hub.rows(query, folded(label))):
            audit.record(hub, "cancelled an invitation", subject)
        _cancel_invitations(hub, label)
    return bool(unused)


def admit(hub: Hub, secret: str, public_key: bytes, *, consent: bool) -> tuple[str, str]:
    """Redeem an invitation, inside the caller's transaction. Return the device's id and label.

    The same key gets the same answer again, so a lost reply costs nothing.
    """
    device, now = hashlib.sha256(public_key + secret.encode(errors="replace")).hexdigest()[:32], time.time()
    label = hub.invitations.redeem(secret, device, now=now)
    hub.rows("DELETE FROM devices WHERE folded(label) = ? AND standing = 'left'", folded(label))
    hub.rows(
        "INSERT INTO devices (id, label, standing, consent, enrolled_at, ward) "
        "VALUES (?, ?, 'enrolled', ?, ?, (SELECT ward FROM invited_wards WHERE label = ?)) "
        "ON CONFLICT (id) DO UPDATE SET consent = excluded.consent WHERE seen_at IS NULL",
        *(device, label, consent, now, label),
    )
    audit.record(hub, "enrolled", device, f"flags {'' if consent else 'not '}shared")
    return device, label


def device_labelled(hub: Hub, label: str) -> str:
    """Return the id of the enrolled device with this label."""
    if (device := _enrolled_as(hub, checked_name(label, "a label"))) is None:
        raise SottovoceError(f"No device is enrolled as {label!r}. `sottovoce hub status` lists them.")
    return device


def devices_labelled(hub: Hub, label: str) -> list[str]:
    """Return every device that has had a label, but for a second one that is enrolled under it now."""
    query = "SELECT id FROM devices WHERE folded(label) = ? AND (standing != 'enrolled' OR id = ?)"
    return [device for (device,) in hub.rows(query, folded(label), _enrolled_as(hub, label))]


def set_ward(hub: Hub, device: str, ward: str | None) -> str | None:
    """Move a device and all its records to a ward, or to none. Return the ward as the hub spells it."""
    with hub.changing():
        ward = ward_named(hub, ward)
        if hub.change("UPDATE devices SET ward = ? WHERE id = ? AND ward IS NOT ?", ward, device, ward):
            audit.record(hub, "set the ward", device, ward or "none")
    return ward


def set_margin(hub: Hub, device: str, margin: float) -> None:
    """Set a wearer's sensitivity: how far above their baseline the threshold is, on the scale of 0 to 4."""
    if not MIN_MARGIN <= margin <= MAX_MARGIN:
        raise InputError(f"The sensitivity's margin must be from {MIN_MARGIN} to {MAX_MARGIN}.")
    with hub.changing():
        query = "UPDATE devices SET margin = ?, margin_set_at = ? WHERE id = ? AND margin != ?"
        if hub.change(query, margin, time.time(), device, margin):
            audit.record(hub, "set the sensitivity", device, f"margin {margin:g}")


def revoke(hub: Hub, device: str) -> None:
    """Refuse a device from now on. Its records stay."""
    with hub.changing():
        query = "UPDATE devices SET standing = 'revoked', ended_at = ? WHERE id = ? AND standing = 'enrolled'"
        if hub.change(query, time.time(), device):
            _cancel_invitations(hub, hub.row("SELECT label FROM devices WHERE id = ?", device)["label"])
            audit.record(hub, "revoked a device", device)


def erase(hub: Hub, devices: list[str], *, discard_open: bool = False) -> int:
    """Delete devices with all their records, or none of them. Return how many open flags went.

    Raises:
        OpenFlagsError: If there is such a flag, without ``discard_open``.
    """
    with hub.changing():
        counts = {device: _open_flags(hub, device) for device in devices}
        if (total := sum(counts.values())) and not discard_open:
            flags = "1 flag has" if total == 1 else f"{total} flags have"
            raise OpenFlagsError(f"Nothing was erased, because {flags} not been acknowledged.")
        for device, count in counts.items():
            hub.rows("DELETE FROM devices WHERE id = ?", device)
            audit.record(hub, "erased a wearer", device, f"open flags deleted: {count}")
    hub.scrub()
    return total


def record_departure(hub: Hub, device: str) -> None:
    """Erase the records of a device that was told to forget. Its label stays, so that staff see it left."""
    with hub.changing():
        _cancel_invitations(hub, hub.row("SELECT label FROM devices WHERE id = ?", device)["label"])
        count = _open_flags(hub, device)
        for table in ("flags", "spans", "days", "alerts"):
            hub.rows(f"DELETE FROM {table} WHERE device = ?", device)
        hub.rows(
            "UPDATE devices SET standing = 'left', seen_at = ?1, ended_at = ?1, erased_open = ?2, "
            "condition = NULL, model = NULL, newest = NULL, software = NULL, update_fault = NULL, "
            "trends_since = NULL, margin = 0.4, margin_set_at = NULL, margin_in_use = NULL WHERE id = ?3",
            *(time.time(), count, device),
        )
        audit.record(hub, "erased a wearer", device, f"open flags deleted: {count}")
    hub.scrub()


def drop_old_records(hub: Hub, now: float) -> None:
    """Delete what is past its retention. A flag that nobody has acknowledged is kept, as is the audit log."""
    limit = now - RETENTION_DAYS * DAY
    with hub.changing():
        # While a device still repeats a flag, deleting it would only bring it back as new.
        hub.rows("DELETE FROM flags WHERE acknowledged_at < ?1 AND repeated_at < ?1", limit)
        hub.rows("DELETE FROM spans WHERE ended < ?", limit)
        hub.rows("DELETE FROM days WHERE date < date(?, 'unixepoch')", limit)
        hub.rows(
            "DELETE FROM devices WHERE standing != 'enrolled' AND id NOT IN (SELECT device FROM flags) "
            "AND coalesce(ended_at, seen_at, enrolled_at) < ?",
            limit,
        )
        hub.rows("DELETE FROM invitations WHERE expires < ?", limit)
        hub.rows("DELETE FROM invited_wards WHERE label NOT IN (SELECT guest FROM invitations)")
        hub.rows("DELETE FROM sessions WHERE expires < ?", now)
    hub.scrub()


def _open_flags(hub: Hub, device: str) -> int:
    return hub.row("SELECT count(*) FROM flags WHERE device = ? AND acknowledged_at IS NULL", device)[0]


def _enrolled_as(hub: Hub, label: str) -> str | None:
    """The first release let Süd and SÜD be two labels, so the nearer spelling wins."""
    query = "SELECT id FROM devices WHERE standing = 'enrolled' AND folded(label) = ? ORDER BY label = ? DESC"
    row = hub.row(query, folded(label), label)
    return row and row["id"]


def _cancel_invitations(hub: Hub, label: str) -> None:
    """Labels ignore case, which the book of invitations does not."""
    for (guest,) in hub.rows("SELECT guest FROM invitations WHERE folded(guest) = ?", folded(label)):
        hub.invitations.withdraw(guest)
    hub.rows("DELETE FROM invited_wards WHERE folded(label) = ?", folded(label))
