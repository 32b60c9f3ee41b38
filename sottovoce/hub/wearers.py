"""Wearers and their devices: finding, placing, adjusting, revoking and erasing them.

A wearer is one person, with an id of their own. A label names a bed or a room, which many wearers may have in
turn. Every record belongs to a wearer, and so does every device.
"""

import re
import time
from typing import Any, NamedTuple

from sottovoce.hub import audit, wards
from sottovoce.hub.database import RETENTION_DAYS, Hub
from sottovoce.hub.names import InputError, NotFoundError, checked_name, folded
from sottovoce.hub.times import DAY
from sottovoce.protocol.devices import MAX_EPISODE_MINUTES, MAX_MARGIN, MIN_EPISODE_MINUTES, MIN_MARGIN

# A device's standing. It is discharged when its bed gets a new patient, and has left after ``edge forget``.
ENROLLED, REVOKED, DISCHARGED, LEFT = "enrolled", "revoked", "discharged", "left"
STOPPED = "stopped"  # the condition of a device whose loop has ended
SILENT_MINUTES = 10
SHORT_ID = 8  # how many characters of a wearer's id are shown to people


class Device(NamedTuple):
    """A device, as it last reported. Times are Unix seconds, and models are digests."""

    id: str
    standing: str
    enrolled_at: float
    ended_at: float | None  # when it stopped being enrolled
    erased_open: int  # flags that its leaving deleted unacknowledged
    seen_at: float | None
    condition: str | None
    condition_since: float | None  # when that, or ``update_fault``, last changed
    set_up: bool  # it has run a model for an onboarded wearer at least once
    replay: bool
    model: str | None
    newest: str | None
    software: str | None
    update_fault: str | None
    margin_in_use: float | None  # ``None`` under a fixed threshold
    margin_taken_at: float | None
    episode_in_use: int | None  # the shortest, in minutes; ``None`` under the median rule
    dropped_percent: int | None  # of the last hour's speech, as not the wearer's
    refused_at: (
        float | None
    )  # when it last called with another protocol version, if it has not reported since
    refused_protocol: int | None

    @property
    def enrolled(self) -> bool:
        """Whether the hub accepts its calls."""
        return self.standing == ENROLLED

    @property
    def wrong_protocol(self) -> bool:
        """Whether it belongs here, but runs a release of Sottovoce that the hub cannot work with."""
        return self.enrolled and self.refused_at is not None

    def is_silent(self, now: float) -> bool:
        """Say whether it is enrolled and has not called for too long.

        A last call in the future means that the hub's clock was put back, and proves nothing.
        """
        last_call = self.refused_at or self.seen_at or self.enrolled_at
        return self.enrolled and abs(now - last_call) > SILENT_MINUTES * 60


class Wearer(NamedTuple):
    """One person, with their latest device."""

    id: str
    label: str
    ward: str | None
    enrolled_at: float  # their first device's
    recorded_since: float  # the hub knows of every gap in monitoring after this
    consent: bool  # to flags
    trends_since: float | None  # of the consent to trends
    margin: float  # the sensitivity, as staff have set it
    margin_set_at: float | None
    episode_minutes: int  # the shortest episode, as staff have set it
    device: Device

    @property
    def short_id(self) -> str:
        """The start of the id, by which people and commands can tell two wearers of one label apart."""
        return self.id[:SHORT_ID]


class OpenFlagsError(InputError):
    """An erasure would delete flags that nobody has seen."""


_OWN_COLUMNS = [f"visible.{name}" for name in Wearer._fields[:-1]]
_COLUMNS = ", ".join(_OWN_COLUMNS + [f"devices.{name}" for name in Device._fields])


def every(hub: Hub) -> list[Wearer]:
    """Return the wearers that ``hub`` may see, in the order of their enrolment."""
    return _select(hub, "1")


def get(hub: Hub, wearer: str) -> Wearer:
    """Return the wearer with this id, or raise if ``hub`` may not see them."""
    found = _select(hub, "visible.id = ?", wearer)
    if not found:
        raise NotFoundError
    return found[0]


def of_device(hub: Hub, device: str) -> Wearer | None:
    """Return the wearer whom a device belongs or belonged to."""
    found = _select(hub, "visible.id = (SELECT wearer FROM devices WHERE id = ?)", device)
    return found[0] if found else None


def named(hub: Hub, name: str) -> list[Wearer]:
    """Return every wearer who has had a label, or else the one whose id, or device's id, starts like this."""
    name = checked_name(name, "a label")
    found = _select(hub, "folded(label) = ?", folded(name))
    if found or not re.fullmatch(f"[0-9a-f]{{{SHORT_ID},}}", name.lower()):
        return found
    by_id = "visible.id GLOB ?1 OR visible.id IN (SELECT wearer FROM devices WHERE id GLOB ?1)"
    return _select(hub, by_id, f"{name.lower()}*")


def enrolled_as(hub: Hub, name: str) -> Wearer:
    """Return the wearer whose device is enrolled now under a label or an id. The nearer spelling wins."""
    enrolled = [wearer for wearer in named(hub, name) if wearer.device.enrolled]
    if not enrolled:
        raise InputError(f"No device is enrolled as {name!r}. Check the list of devices.")
    return max(enrolled, key=lambda wearer: wearer.label == name)


def latest(hub: Hub, name: str) -> Wearer:
    """Return the present or the last wearer of a label, or the wearer with an id."""
    found = named(hub, name)
    if not found:
        raise InputError(f"No wearer has had the label {name!r}. Check the list of devices.")
    return max(found, key=lambda wearer: (wearer.device.enrolled, wearer.device.enrolled_at))


def with_wrong_protocol(hub: Hub) -> list[Wearer]:
    """Return the wearers whose devices are refused because they run another release of Sottovoce."""
    return _select(hub, "refused_at IS NOT NULL AND standing = ?", ENROLLED)


def margins(hub: Hub) -> dict[str, float]:
    """Return the sensitivity of each enrolled device, by the device's id."""
    query = "SELECT device, margin FROM wearers JOIN devices ON devices.id = device WHERE standing = ?"
    return dict(map(tuple, hub.rows(query, ENROLLED)))


def occupied_wards(hub: Hub) -> set[str | None]:
    """Return the wards in which a device is enrolled or invited, with ``None`` for no ward."""
    query = "SELECT DISTINCT ward FROM wearers LEFT JOIN devices ON devices.id = device"
    return {ward for (ward,) in hub.rows(f"{query} WHERE device IS NULL OR standing = ?", ENROLLED)}


def set_ward(hub: Hub, wearer: str, ward: str | None) -> str | None:
    """Move a wearer and all their records to a ward, or to none. Return the ward as the hub spells it."""
    with hub.changing():
        ward = wards.listed_or_none(hub, ward)
        if hub.change("UPDATE wearers SET ward = ?1 WHERE id = ?2 AND ward IS NOT ?1", ward, wearer):
            audit.record(hub, "set the ward", wearer, ward or "none")
    return ward


def set_margin(hub: Hub, wearer: str, margin: float) -> None:
    """Set a wearer's sensitivity: how far above their baseline the threshold is, on the scale of 0 to 4."""
    if not MIN_MARGIN <= margin <= MAX_MARGIN:
        raise InputError(f"The sensitivity's margin must be from {MIN_MARGIN} to {MAX_MARGIN}.")
    with hub.changing():
        statement = "UPDATE wearers SET margin = ?1, margin_set_at = ?2 WHERE id = ?3 AND margin != ?1"
        if hub.change(statement, margin, time.time(), wearer):
            audit.record(hub, "set the sensitivity", wearer, f"margin {margin:g}")


def set_shortest_episode(hub: Hub, wearer: str, minutes: int) -> None:
    """Set the shortest episode that staff want to hear of. The device takes it with its next report."""
    if not MIN_EPISODE_MINUTES <= minutes <= MAX_EPISODE_MINUTES:
        raise InputError(
            f"The shortest episode must be from {MIN_EPISODE_MINUTES} to {MAX_EPISODE_MINUTES} minutes."
        )
    with hub.changing():
        statement = "UPDATE wearers SET episode_minutes = ?1 WHERE id = ?2 AND episode_minutes != ?1"
        if hub.change(statement, minutes, wearer):
            audit.record(hub, "set the shortest episode", wearer, f"{minutes} minutes")


def revoke(hub: Hub, wearer: str, standing: str = REVOKED) -> None:
    """Refuse a wearer's device from now on, and any invitation of theirs. Their records stay."""
    with hub.changing():
        hub.change("DELETE FROM invitations WHERE guest = ?", wearer)
        statement = "UPDATE devices SET standing = ?, ended_at = ? WHERE wearer = ? AND standing = ?"
        if hub.change(statement, standing, time.time(), wearer, ENROLLED):
            audit.record(hub, "ended a stay" if standing == DISCHARGED else "revoked a device", wearer)


def erase(hub: Hub, wearer: str, *, discard_open: bool = False) -> int:
    """Delete a wearer with all their records, and return how many open flags went. ``hub.scrub`` comes next.

    Raises:
        OpenFlagsError: If there is such a flag, without ``discard_open``.
    """
    with hub.changing():
        count = _open_flags(hub, wearer)
        if count and not discard_open:
            flags = "1 flag has" if count == 1 else f"{count} flags have"
            raise OpenFlagsError(f"Nothing was erased, because {flags} not been acknowledged.")
        hub.change("DELETE FROM invitations WHERE guest = ?", wearer)
        hub.change("DELETE FROM wearers WHERE id = ?", wearer)
        hub.mark_erasure()
        audit.record(hub, "erased a wearer", wearer, f"open flags deleted: {count}")
    return count


def record_departure(hub: Hub, wearer: Wearer) -> None:
    """Erase the records of a wearer whose device was told to forget. The label stays, for staff to see."""
    now = time.time()
    device = wearer.device
    with hub.changing():
        count = erase(hub, wearer.id, discard_open=True)
        placed = {"label": wearer.label, "ward": wearer.ward, "enrolled_at": wearer.enrolled_at}
        hub.insert("wearers", id=wearer.id, device=device.id, recorded_since=now, **placed)
        times = {"enrolled_at": device.enrolled_at, "seen_at": now, "ended_at": now}
        hub.insert("devices", id=device.id, wearer=wearer.id, standing=LEFT, erased_open=count, **times)


def drop_old_records(hub: Hub, now: float) -> None:
    """Delete what is past its retention. A flag that nobody has acknowledged is kept, as is the audit log."""
    limit = now - RETENTION_DAYS * DAY
    with hub.changing():
        hub.change("DELETE FROM sessions WHERE expires < ?", now)
        # While a device still repeats a flag, deleting it would only bring it back as new.
        hub.change("DELETE FROM flags WHERE acknowledged_at < ?1 AND repeated_at < ?1", limit)
        hub.change("DELETE FROM spans WHERE ended < ?", limit)
        hub.change("DELETE FROM days WHERE date < date(?, 'unixepoch')", limit)
        hub.change("DELETE FROM invitations WHERE expires < ?", limit)
        recent = (
            "SELECT wearer FROM devices WHERE standing = ? OR coalesce(ended_at, seen_at, enrolled_at) >= ?"
        )
        kept = f"{recent} UNION SELECT wearer FROM flags UNION SELECT guest FROM invitations"
        hub.change(f"DELETE FROM wearers WHERE id NOT IN ({kept})", ENROLLED, limit)
    hub.empty_log()


def _select(hub: Hub, condition: str, *values: Any) -> list[Wearer]:
    tables = "visible JOIN devices ON devices.id = visible.device"
    rows = hub.rows(
        f"SELECT {_COLUMNS} FROM {tables} WHERE {condition} ORDER BY visible.enrolled_at", *values
    )
    split = len(_OWN_COLUMNS)
    return [Wearer._make((*row[:split], Device._make(row[split:]))) for row in rows]


def _open_flags(hub: Hub, wearer: str) -> int:
    return hub.value("SELECT count(*) FROM flags WHERE wearer = ? AND acknowledged_at IS NULL", wearer)
