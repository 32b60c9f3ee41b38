"""Which devices belong to the hub, and what they have reported."""

import hashlib
import time

from sottovoce.errors import SottovoceError
from sottovoce.hub.repository import Repository
from sottovoce.hub.store import DAY, Hub, checked_name
from sottovoce.pki.certificates import Authority
from sottovoce.pki.invitations import Invitation
from sottovoce.protocol.devices import Report

_FLAGS_KEPT = 1000  # for each device
_RETENTION_DAYS = 90


def invite(hub: Hub, label: str, hours: float) -> Invitation:
    """Return an invitation for one device. It pins the hub's authority and the signing root."""
    label, address = checked_name(label, "a label"), hub.address
    if not address.enrolment:
        raise SottovoceError(f"{hub.folder}: has not chosen its ports. Start `sottovoce hub serve` first.")
    authority = Authority.load(hub.folder).certificate
    with hub.changing():
        if _enrolled_as(hub, label):
            raise SottovoceError(
                f"A device is already enrolled as {label!r}. Choose another label, or revoke that one first."
            )
        _cancel_invitations(hub, label)
        secret = hub.invitations.issue(label, expires=time.time() + hours * 3600)
        root = hashlib.sha256(Repository(hub).root() or b"").hexdigest()
    return Invitation(
        kind="device",
        host=address.host,
        port=address.enrolment,
        authority=authority,
        secret=secret,
        terms={"root": root, "port": address.devices},
    )


def admit(hub: Hub, secret: str, public_key: bytes, *, consent: bool) -> tuple[str, str]:
    """Redeem an invitation, inside the caller's transaction. Return the device's id and label.

    The same key gets the same answer again, so a lost reply costs nothing.
    """
    device, now = hashlib.sha256(public_key + secret.encode(errors="replace")).hexdigest()[:32], time.time()
    label = hub.invitations.redeem(secret, device, now=now)
    hub.database.execute("DELETE FROM devices WHERE label = ? AND standing = 'left'", (label,))
    hub.database.execute(
        "INSERT INTO devices (id, label, standing, consent, enrolled_at) VALUES (?, ?, 'enrolled', ?, ?) "
        "ON CONFLICT (id) DO UPDATE SET consent = excluded.consent WHERE seen_at IS NULL",
        (device, label, consent, now),
    )
    return device, label


def is_enrolled(hub: Hub, device: str) -> bool:
    """Say whether a device may call. A certificate alone is not enough."""
    return hub.row("SELECT 1 FROM devices WHERE id = ? AND standing = 'enrolled'", device) is not None


def device_labelled(hub: Hub, label: str) -> str:
    """Return the id of the enrolled device with this label."""
    if (device := _enrolled_as(hub, checked_name(label, "a label"))) is None:
        raise SottovoceError(f"No device is enrolled as {label!r}. `sottovoce hub status` lists them.")
    return device


def record(hub: Hub, device: str, report: Report) -> None:
    """Store a report. One that brings flags without consent is refused whole."""
    health, now = report.health, time.time()
    with hub.changing(durable=False) as database:  # the device says it all again within a minute
        if health.flags and not hub.row("SELECT 1 FROM devices WHERE id = ? AND consent", device):
            raise ValueError("no consent to flags was recorded at enrolment")
        database.execute(
            "UPDATE devices SET seen_at = ?, condition = ?, model = ?, newest = ?, software = ?, "
            "update_fault = ? WHERE id = ?",
            (
                now,
                health.condition,
                health.model,
                report.newest,
                report.software,
                report.update_fault,
                device,
            ),
        )
        database.executemany(
            "INSERT INTO flags VALUES (?, ?, ?, ?, ?, ?, NULL, NULL) ON CONFLICT DO UPDATE SET "
            "raised_at = excluded.raised_at, cleared_at = excluded.cleared_at, "
            "repeated_at = excluded.repeated_at",
            [(device, flag.id, flag.raised_at, flag.cleared_at, now, now) for flag in health.flags],
        )
        database.execute(
            "DELETE FROM flags WHERE rowid IN (SELECT rowid FROM flags WHERE device = ? "
            "ORDER BY acknowledged_at IS NULL DESC, received_at DESC LIMIT -1 OFFSET ?)",
            (device, _FLAGS_KEPT),
        )


def acknowledge(hub: Hub, device: str, flag: str, name: str) -> None:
    """Record who saw a flag, and when. The first to say so stands."""
    hub.rows(
        "UPDATE flags SET acknowledged_at = ?, acknowledged_by = ? "
        "WHERE device = ? AND id = ? AND acknowledged_at IS NULL",
        *(time.time(), name, device, flag),
    )


def revoke(hub: Hub, label: str, *, erase: bool = False) -> None:
    """Refuse a device from now on, and cancel its invitation. ``erase`` deletes all that it reported."""
    label = checked_name(label, "a label")
    with hub.changing() as database:
        change = "DELETE FROM devices" if erase else "UPDATE devices SET standing = 'revoked'"
        if (
            not _cancel_invitations(hub, label)
            + database.execute(f"{change} WHERE label = ?", (label,)).rowcount
        ):
            raise SottovoceError(
                f"No device or invitation is labelled {label!r}. See `sottovoce hub status`."
            )
    hub.scrub()


def record_departure(hub: Hub, device: str) -> None:
    """Erase the reports of a device that was told to forget. Its label stays, so that staff see it left."""
    with hub.changing() as database:
        _cancel_invitations(hub, hub.row("SELECT label FROM devices WHERE id = ?", device)["label"])
        database.execute("DELETE FROM flags WHERE device = ?", (device,))
        database.execute(
            "UPDATE devices SET standing = 'left', seen_at = ?, condition = NULL, model = NULL, "
            "newest = NULL, software = NULL, update_fault = NULL WHERE id = ?",
            (time.time(), device),
        )
    hub.scrub()


def drop_old_records(hub: Hub, now: float) -> None:
    """Delete what is past its retention. A flag that nobody has acknowledged is kept."""
    limit = now - _RETENTION_DAYS * DAY
    with hub.changing() as database:
        # While a device still repeats a flag, deleting it would only bring it back as new.
        database.execute("DELETE FROM flags WHERE max(acknowledged_at, repeated_at) < ?", (limit,))
        database.execute(
            "DELETE FROM devices WHERE standing != 'enrolled' AND coalesce(seen_at, enrolled_at) < ? "
            "AND id NOT IN (SELECT device FROM flags)",
            (limit,),
        )
        database.execute("DELETE FROM invitations WHERE expires < ?", (limit,))
        database.execute("DELETE FROM sessions WHERE expires < ?", (now,))
    hub.scrub()


def _enrolled_as(hub: Hub, label: str) -> str | None:
    row = hub.row("SELECT id FROM devices WHERE label = ? AND standing = 'enrolled'", label)
    return row and row["id"]


def _cancel_invitations(hub: Hub, label: str) -> int:
    """Labels ignore case, which the book of invitations does not."""
    guests = hub.rows("SELECT guest FROM invitations WHERE guest = ? COLLATE NOCASE", label)
    for (guest,) in guests:
        hub.invitations.withdraw(guest)
    return len(guests)
