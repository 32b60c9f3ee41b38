"""Flags as staff work with them: finding them, recording an outcome, and counting outcomes by model."""

import math
import time
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sottovoce.hub import audit, reports
from sottovoce.hub.database import Hub
from sottovoce.hub.names import ConflictError, InputError, NotFoundError
from sottovoce.hub.times import Period
from sottovoce.hub.wearers import ENROLLED, STOPPED

TEST = "test"
OUTCOMES = {
    "confirmed": "Confirmed",
    "false_alarm": "False alarm",
    "another_voice": "Another voice",
    TEST: "Test",
}
MAX_NOTE = 1000
MAX_CORRECTIONS = 100
_SKEW_SECONDS = 120


class Flag(NamedTuple):
    """One flag, with what staff last recorded for it. Times are Unix seconds."""

    wearer: str
    id: str
    label: str
    ward: str | None
    standing: str  # of the wearer's latest device
    device: str  # the one that raised it
    model: str | None
    replay: bool
    raised_at: float | None  # by the device's clock, as ``cleared_at`` is
    cleared_at: float | None
    received_at: float
    began: float  # never later than the hub heard of it
    until: float  # its end, or else the last time that it was reported as up
    up: bool  # the device's last report had it, with no end
    acknowledged_at: float | None
    acknowledged_by: str | None
    outcome: str | None  # a replay's is always a test
    outcome_at: float | None
    outcome_by: str | None  # whoever acknowledged it, or last corrected the outcome
    note: str
    note_by: str | None

    @property
    def ended(self) -> float | None:
        """When it ended, if the device has said so."""
        return None if self.cleared_at is None else self.until

    @property
    def test(self) -> bool:
        """Whether it came from a replayed recording, or staff recorded it as a test."""
        return bool(self.replay) or self.outcome == TEST

    @property
    def misdated(self) -> bool:
        """Whether the device dated it in the future."""
        return (self.raised_at or 0) > self.received_at + _SKEW_SECONDS

    @property
    def category(self) -> str:
        """What it counts as: an outcome, ``open``, or ``none`` if it was acknowledged without one."""
        if self.test:
            return TEST
        return self.outcome or ("none" if self.acknowledged_at else "open")


class OutcomeEntry(NamedTuple):
    """A flag's acknowledgement, or a correction of it."""

    at: float
    name: str
    outcome: str | None
    note: str


# A replay that is over has no flag up.
_UP = (
    f"cleared_at IS NULL AND repeated_at >= seen_at AND standing = '{ENROLLED}' "
    f"AND NOT (flags.replay AND condition = '{STOPPED}')"
)
_IN_PERIOD = "until >= ? AND began < ?"
_EXPRESSIONS = {"label": "label", "ward": "ward", "standing": "standing", "up": _UP}
_COLUMNS = ", ".join(_EXPRESSIONS.get(name, f"flags.{name}") for name in Flag._fields)
# CROSS JOIN has SQLite start from the flags, whose indexes then pick out the few that are wanted.
_TABLES = "flags CROSS JOIN visible ON flags.wearer = visible.id JOIN devices ON devices.id = visible.device"


def get(hub: Hub, wearer: str, flag: str) -> Flag:
    """Return one flag, or raise if ``hub`` may not see it. All that follows keeps to its wards too."""
    found = _select(hub, "flags.wearer = ? AND flags.id = ?", wearer, flag)
    if not found:
        raise NotFoundError
    return found[0]


def unacknowledged(hub: Hub, wearer: str | None = None, *, limit: int = -1, offset: int = 0) -> list[Flag]:
    """Return the flags that wait for someone, or those of one wearer, newest first."""
    condition = f"{_whose(wearer)} AND acknowledged_at IS NULL"
    return _select(hub, f"{condition} ORDER BY began DESC LIMIT ? OFFSET ?", wearer, limit, offset)


def count_unacknowledged(hub: Hub) -> int:
    """Return how many flags wait for someone."""
    return hub.value(f"SELECT count(*) FROM {_TABLES} WHERE acknowledged_at IS NULL")


def up_now(hub: Hub, wearer: str | None = None) -> list[Flag]:
    """Return the flags that were up at their device's last report, or those of one wearer, newest first."""
    return _select(hub, f"{_whose(wearer)} AND {_UP} ORDER BY began DESC", wearer)


def last_acknowledged(hub: Hub, count: int) -> list[Flag]:
    """Return the flags that were acknowledged last, latest first."""
    return _select(hub, "acknowledged_at IS NOT NULL ORDER BY acknowledged_at DESC LIMIT ?", count)


def in_period(hub: Hub, period: Period, wearer: str | None = None) -> list[Flag]:
    """Return the flags that were up at some time in a period, or those of one wearer, oldest first."""
    return _select(hub, f"{_whose(wearer)} AND {_IN_PERIOD} ORDER BY began", wearer, period.start, period.end)


def history(hub: Hub, flag: Flag) -> list[OutcomeEntry]:
    """Return a flag's acknowledgement and its corrections, oldest first."""
    query = "SELECT at, name, outcome, note FROM outcomes WHERE wearer = ? AND flag = ? ORDER BY rowid"
    return list(map(OutcomeEntry._make, hub.rows(query, flag.wearer, flag.id)))


def acknowledge(
    hub: Hub, wearer: str, flag_id: str, name: str, outcome: str, note: str = "", *, seen: int = 0
) -> None:
    """Record an outcome, or correct one. What was recorded before is kept, and a repeat changes nothing.

    Args:
        outcome: One of ``OUTCOMES``.
        note: Up to ``MAX_NOTE`` characters.
        seen: How much of the flag's ``history`` the person had before them. If there is more by now,
            ``ConflictError`` is raised.
    """
    note = note.replace("\r\n", "\n").strip()
    if outcome not in OUTCOMES:
        raise InputError("That is not an outcome. Choose what you found.")
    if len(note) > MAX_NOTE or any(unicodedata.category(one) == "Cc" and one not in "\n\t" for one in note):
        raise InputError(f"The note was not saved. Give plain text of at most {MAX_NOTE:,} characters.")
    with hub.changing():
        flag = get(hub, wearer, flag_id)
        entries = history(hub, flag)
        outcome = TEST if flag.replay else outcome
        if (outcome, note) == (flag.outcome, flag.note):
            return
        if len(entries) != seen:
            who = entries[-1].name if entries else "Someone"
            raise ConflictError(f"Not saved: {who} has just recorded an outcome. Save again to correct it.")
        if len(entries) > MAX_CORRECTIONS:
            raise InputError(f"This flag has been corrected {MAX_CORRECTIONS} times, which is the limit.")
        now = time.time()
        hub.insert("outcomes", wearer=wearer, flag=flag.id, at=now, name=name, outcome=outcome, note=note)
        changes: dict[str, Any] = {}
        if flag.acknowledged_at is None:
            changes |= {"acknowledged_at": now, "acknowledged_by": name}
        if outcome != flag.outcome:
            changes |= {"outcome": outcome, "outcome_at": now, "outcome_by": name}
        if note != flag.note:
            changes |= {"note": note, "note_by": name if note else None}
        assignments = ", ".join(f"{column} = ?" for column in changes)
        hub.change(
            f"UPDATE flags SET {assignments} WHERE wearer = ? AND id = ?", *changes.values(), wearer, flag.id
        )
        audit.record(
            hub, "corrected an outcome" if entries else "acknowledged a flag", wearer, OUTCOMES[outcome]
        )


@dataclass
class ModelFigures:
    """How one model did in a period. ``counts`` is by outcome, with ``none`` for a flag that has none."""

    counts: Counter[str] = field(default_factory=Counter)
    hours: float = 0  # monitored, with consent to flags

    @property
    def false_flags(self) -> int:
        """False alarms and other voices."""
        return self.counts["false_alarm"] + self.counts["another_voice"]

    def share_confirmed(self, z: float = 1.96) -> tuple[float, float, float] | None:
        """Return the share of confirmed among confirmed and false flags, and its 95% Wilson interval."""
        hits = self.counts["confirmed"]
        count = hits + self.false_flags
        if not count:
            return None
        middle = hits + z * z / 2
        half = z * math.sqrt(hits * (count - hits) / count + z * z / 4)
        return hits / count, max(middle - half, 0) / (count + z * z), (middle + half) / (count + z * z)


def by_model(hub: Hub, period: Period) -> dict[str | None, ModelFigures]:
    """Count the flags that ``in_period`` gives, by the digest of the model that raised them."""
    figures: dict[str | None, ModelFigures] = defaultdict(ModelFigures)
    # This walks an index in its order. The + keeps SQLite from going wearer by wearer, and sorting.
    query = (
        f"SELECT model, replay, outcome, count(*) FROM flags WHERE {_IN_PERIOD} "
        "AND +wearer IN (SELECT id FROM visible) GROUP BY model, replay, outcome"
    )
    for model, replay, outcome, count in hub.rows(query, period.start, period.end):
        figures[model].counts[TEST if replay else outcome or "none"] += count
    for model, hours in reports.hours_by_model(hub, period).items():
        figures[model].hours = hours
    return dict(figures)


def _whose(wearer: str | None) -> str:
    return "flags.wearer = ?" if wearer else "? IS NULL"


def _select(hub: Hub, clauses: str, *values: Any) -> list[Flag]:
    return list(map(Flag._make, hub.rows(f"SELECT {_COLUMNS} FROM {_TABLES} WHERE {clauses}", *values)))
