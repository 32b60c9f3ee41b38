"""The audit log: who did what, and when. It is only ever appended to.

An entry holds a wearer's id, and never a label or a note, so an erasure leaves the log whole and anonymous.
Each entry's hash covers the one before, so a change to any is noticed.
"""

import hashlib
import json
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from sottovoce.errors import SottovoceError
from sottovoce.hub.database import DATABASE, Hub
from sottovoce.hub.names import folded
from sottovoce.hub.times import Period

REFUSED = "was refused"
_FACTS = ("id", "at", "via", "name", "action", "subject", "detail")


class AuditEntry(NamedTuple):
    """One entry. ``label`` is that of the wearer in ``subject``, for as long as the hub holds them."""

    id: int
    at: float
    via: str
    name: str
    action: str
    subject: str
    detail: str
    chain: str
    label: str


class AuditFilter(NamedTuple):
    """Which entries are wanted: those of a period, by one person, and about one wearer. A blank is any."""

    period: Period = Period()
    name: str = ""
    subject: str = ""


def record(hub: Hub, action: str, subject: str = "", detail: str = "") -> None:
    """Add what ``hub.actor`` has done, inside the transaction that does it.

    Args:
        action: What was done, as a verb in the past tense and its object.
        subject: The id of the wearer that it was done to, if any.
        detail: More about it, with nothing that names a wearer.
    """
    previous = hub.value("SELECT chain FROM audit ORDER BY id DESC LIMIT 1") or ""
    facts = [_highest_id(hub) + 1, time.time(), *hub.actor, action, subject, detail]
    hub.change("INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *facts, _chained(previous, facts))


def record_request(
    hub: Hub, action: str, subject: str = "", detail: str = "", *, once_in_seconds: float = 0
) -> None:
    """Add a request that changed nothing, unless the same was added within some seconds."""
    # The + keeps SQLite on the index of times.
    query = "SELECT 1 FROM audit WHERE at > ? AND (via, +name, action, +subject, detail) = (?, ?, ?, ?, ?)"
    facts = (*hub.actor, action, subject, detail)
    if once_in_seconds and hub.row(
        f"{query} ORDER BY at DESC LIMIT 1", time.time() - once_in_seconds, *facts
    ):
        return
    with hub.changing(durable=False):
        record(hub, action, subject, detail)


def entries(hub: Hub, wanted: AuditFilter, *, newest: int = 0, before: int = 0) -> Iterator[AuditEntry]:
    """Yield the wanted entries, oldest first; or only so many of the ``newest`` below an id, newest first."""
    conditions = ["audit.id < ?", "+at >= ?", "+at < ?"]
    values: list[Any] = [before or _highest_id(hub) + 1, wanted.period.start, wanted.period.end]
    if wanted.name:
        known = [name for (name,) in hub.rows("SELECT DISTINCT name FROM audit")]
        names = [name for name in known if folded(name) == folded(wanted.name)]
        conditions.append(f"name IN ({', '.join('?' * len(names))})")
        values += names
    if wanted.subject:
        conditions.append("subject != '' AND subject = ?")
        values.append(wanted.subject)
    order = f"DESC LIMIT {newest}" if newest else ""
    # A subject may also be the hash of an invitation, whose guest is the wearer.
    query = (
        "SELECT audit.*, coalesce(label, '') FROM audit LEFT JOIN invitations ON hash = subject "
        "LEFT JOIN wearers ON wearers.id = coalesce(guest, subject) "
        f"WHERE {' AND '.join(conditions)} ORDER BY audit.id {order}"
    )
    return map(AuditEntry._make, hub.database.execute(query, values))


def verify(hub: Hub) -> None:
    """Raise if an entry was changed or removed."""
    highest = _highest_id(hub)
    previous = ""
    count = 0
    for row in hub.database.execute("SELECT * FROM audit ORDER BY id"):
        if row["id"] != count + 1 or row["chain"] != _chained(previous, [row[name] for name in _FACTS]):
            highest = row["id"]
            break
        previous = row["chain"]
        count += 1
    if count < highest:
        raise SottovoceError(
            f"{hub.folder / DATABASE}: the audit log was damaged or altered at entry {count + 1}. "
            "Compare it with a backup or an earlier export."
        )


def _highest_id(hub: Hub) -> int:
    """Return the highest id that was ever used. SQLite remembers it, so entries cut from the end show."""
    return hub.value("SELECT seq FROM sqlite_sequence WHERE name = 'audit'") or 0


def _chained(previous: str, facts: list[Any]) -> str:
    return hashlib.sha256(json.dumps([previous, *facts], default=repr).encode()).hexdigest()
