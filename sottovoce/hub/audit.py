"""The audit log: who did what, and when. It is only ever appended to.

An entry holds the id of a device or an invitation, and never a label or a note, so an erasure leaves
the log whole and anonymous. Each entry's hash covers the one before, so a change to any is noticed.
"""

import hashlib
import json
import time
from collections.abc import Iterator
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.hub.store import DATABASE, Hub

_FACTS = ("id", "at", "via", "name", "action", "subject", "detail")


def record(hub: Hub, action: str, subject: str = "", detail: str = "") -> None:
    """Add what ``hub.actor`` has done, inside the transaction that does it.

    Args:
        action: What was done, as a verb in the past tense and its object.
        subject: The id of the device or the hash of the invitation that it was done to, if any.
        detail: More about it, with nothing that names a wearer.
    """
    # SQLite remembers the highest id, so entries cut from the end leave a gap.
    (number,) = hub.row("SELECT seq FROM sqlite_sequence WHERE name = 'audit'") or (0,)
    (before,) = hub.row("SELECT chain FROM audit ORDER BY id DESC LIMIT 1") or ("",)
    facts = [number + 1, time.time(), *hub.actor, action, subject, detail]
    hub.rows("INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *facts, _chained(before, facts))


def record_view(hub: Hub, action: str, subject: str = "", *, once_in_seconds: float = 0) -> None:
    """Add that a page was seen. One that renews itself is recorded once in a while."""
    query = (
        "SELECT 1 FROM audit WHERE at > ? AND via = ? AND name = ? AND action = ? ORDER BY at DESC LIMIT 1"
    )
    if not (once_in_seconds and hub.row(query, time.time() - once_in_seconds, *hub.actor, action)):
        with hub.changing(durable=False):
            record(hub, action, subject)


def latest(hub: Hub, count: int, *, before: int | None = None, subject: str = "") -> list[dict[str, Any]]:
    """Return the newest entries below an id, perhaps of one device alone."""
    only = "AND subject != '' AND subject = ?" if subject else "AND ? = ''"
    query = f"SELECT * FROM audit WHERE id < ? {only} ORDER BY id DESC LIMIT ?"
    return list(_labelled(hub, hub.rows(query, before or 2**62, subject, count)))


def entries(hub: Hub, since: float = 0) -> Iterator[dict[str, Any]]:
    """Yield the entries from a Unix time on, oldest first."""
    return _labelled(hub, hub.database.execute("SELECT * FROM audit WHERE at >= ? ORDER BY id", (since,)))


def verify(hub: Hub) -> None:
    """Raise if an entry was changed or removed."""
    before, count = "", 0
    (last,) = hub.row("SELECT seq FROM sqlite_sequence WHERE name = 'audit'") or (0,)
    for row in hub.database.execute("SELECT * FROM audit ORDER BY id"):
        if (row["id"], row["chain"]) != (count + 1, _chained(before, [row[name] for name in _FACTS])):
            last = row["id"]
            break
        before, count = row["chain"], count + 1
    if count < last:
        raise SottovoceError(
            f"{hub.folder / DATABASE}: the audit log was damaged or altered at entry {count + 1}. "
            "Compare it with a backup or an earlier export."
        )


def _chained(before: str, facts: list[Any]) -> str:
    return hashlib.sha256(json.dumps([before, *facts], default=repr).encode()).hexdigest()


def _labelled(hub: Hub, rows: Any) -> Iterator[dict[str, Any]]:
    labels = dict(
        map(tuple, hub.rows("SELECT id, label FROM devices UNION SELECT hash, guest FROM invitations"))
    )
    return (dict(row, label=labels.get(row["subject"], "")) for row in rows)
