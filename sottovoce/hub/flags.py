"""Flags as staff work with them: finding them, recording an outcome, and counting outcomes by model."""

import math
import time
import unicodedata
from collections import Counter, defaultdict
from typing import Any

from sottovoce.hub import audit
from sottovoce.hub.names import InputError
from sottovoce.hub.reports import MONITORING, STOPPED
from sottovoce.hub.store import Hub

OUTCOMES = {
    "confirmed": "Confirmed",
    "false_alarm": "False alarm",
    "another_voice": "Another voice",
    "test": "Test",
}
MAX_NOTE = 1000
MAX_CORRECTIONS = 100
OPEN = "acknowledged_at IS NULL"
# The device's last report had it, with no end. A replay that is over has no flag up.
UP = (
    "cleared_at IS NULL AND repeated_at >= seen_at AND standing = 'enrolled' "
    f"AND NOT (test AND condition = '{STOPPED}')"
)
_SKEW_SECONDS = 120
_FLAGS = "FROM flags JOIN visible ON device = visible.id"


class AlreadyRecordedError(InputError):
    """Someone else recorded an outcome after this form was opened."""


def find(
    hub: Hub, where: str = "1", *values: Any, order: str = "began DESC", limit: int = -1, offset: int = 0
) -> list[dict[str, Any]]:
    """Return the flags that meet a condition in SQL, of the wards that ``hub`` may see.

    ``raised_at`` and ``cleared_at`` are as the device gave them. ``began`` and ``ended`` are never later
    than the hub heard of them: a replay on a device of the first release dates its flags in the future.
    """
    rows = hub.rows(
        "SELECT label, standing, ward, device, flags.id, raised_at, cleared_at, received_at, "
        f"acknowledged_at, acknowledged_by, outcome, note, test, flags.model, {UP} AS up, "
        "min(coalesce(raised_at, received_at), received_at) AS began, "
        "min(cleared_at - max(coalesce(raised_at, 0) - received_at, 0), repeated_at) AS ended "
        f"{_FLAGS} WHERE {where} ORDER BY {order} LIMIT ? OFFSET ?",
        *(*values, limit, offset),
    )
    return [
        dict(
            row,
            test=bool(row["test"]),
            up=bool(row["up"]),
            ended=row["ended"] and max(row["ended"], row["began"]),
            misdated=(row["raised_at"] or 0) > row["received_at"] + _SKEW_SECONDS,
        )
        for row in rows
    ]


def count_open(hub: Hub) -> int:
    """Return how many flags wait for someone, in the wards that ``hub`` may see."""
    return hub.row(f"SELECT count(*) {_FLAGS} WHERE {OPEN}")[0]


def history(hub: Hub, device: str, flag: str) -> list[Any]:
    """Return a flag's acknowledgement and its corrections, oldest first."""
    return hub.rows("SELECT * FROM outcomes WHERE device = ? AND flag = ? ORDER BY rowid", device, flag)


def acknowledge(
    hub: Hub, device: str, flag: str, name: str, outcome: str | None = None, note: str = "", *, seen: int = 0
) -> None:
    """Record an outcome, or correct one. What was recorded before is kept, and a repeat changes nothing.

    Args:
        outcome: One of ``OUTCOMES``. Without one, as the first release's form is sent, the first to
            acknowledge a flag stands.
        note: Up to ``MAX_NOTE`` characters.
        seen: How much of the flag's ``history`` the person had before them. If there is more by now,
            ``AlreadyRecordedError`` is raised.
    """
    note = note.replace("\r\n", "\n").strip()
    if outcome is not None and outcome not in OUTCOMES:
        raise InputError("That is not an outcome. Choose one of the four.")
    if len(note) > MAX_NOTE or any(unicodedata.category(one) == "Cc" and one not in "\n\t" for one in note):
        raise InputError(f"The note was not saved. Give plain text of at most {MAX_NOTE:,} characters.")
    with hub.changing():
        if not find(hub, "device = ? AND flags.id = ?", device, flag):
            raise InputError("That flag is not in your wards, or has been erased.")
        earlier, now = history(hub, device, flag), time.time()
        if earlier and (outcome is None or (outcome, note) == (earlier[-1]["outcome"], earlier[-1]["note"])):
            return
        if len(earlier) != seen:
            who = earlier[-1]["name"] if earlier else "Someone"
            raise AlreadyRecordedError(
                f"Not saved: {who} has just recorded an outcome. Save again to correct it."
            )
        if len(earlier) > MAX_CORRECTIONS:
            raise InputError(f"This flag has been corrected {MAX_CORRECTIONS} times, which is the limit.")
        hub.rows(
            "INSERT INTO outcomes (device, flag, at, name, outcome, note) VALUES (?, ?, ?, ?, ?, ?)",
            *(device, flag, now, name, outcome, note),
        )
        hub.rows(
            "UPDATE flags SET acknowledged_at = coalesce(acknowledged_at, ?), "
            "acknowledged_by = coalesce(acknowledged_by, ?), outcome = ?, note = ? "
            "WHERE device = ? AND id = ?",
            *(now, name, outcome, note, device, flag),
        )
        action = "corrected an outcome" if earlier else "acknowledged a flag"
        audit.record(hub, action, device, OUTCOMES.get(outcome or "", "No outcome"))


def by_model(hub: Hub, since: float) -> dict[str | None, dict[str, Any]]:
    """Count the outcomes of flags received since a Unix time, by the digest of the model that raised them.

    Returns:
        For each model, the count of each outcome and of flags with ``none``; ``share``, the confirmed among
        confirmed and false, with its 95% Wilson ``interval``; and ``hours`` monitored with consent to flags.
        A replay's flag counts as a test, whatever was recorded for it.
    """
    counts: dict[str | None, Counter[str]] = defaultdict(Counter)
    # Both queries walk an index in its order. The + keeps SQLite from going device by device, and sorting.
    for model, test, outcome, count in hub.rows(
        "SELECT model, test, outcome, count(*) FROM flags WHERE received_at >= ? "
        "AND +device IN (SELECT id FROM visible) GROUP BY model, test, outcome",
        since,
    ):
        counts[model]["test" if test else outcome or "none"] += count
    query = (
        "SELECT model, sum(ended - max(began, ?1)) / 3600 FROM spans WHERE state = ?2 AND ended > ?1 "
        "AND +device IN (SELECT id FROM visible WHERE consent) GROUP BY model"
    )
    hours = dict(map(tuple, hub.rows(query, since, MONITORING)))
    return {model: _figures(counts[model], hours.get(model, 0)) for model in {*counts, *hours}}


def _figures(counts: Counter[str], hours: float) -> dict[str, Any]:
    false = counts["false_alarm"] + counts["another_voice"]
    judged = counts["confirmed"] + false
    return {name: counts[name] for name in (*OUTCOMES, "none")} | {
        "share": counts["confirmed"] / judged if judged else None,
        "interval": _wilson(counts["confirmed"], judged) if judged else None,
        "hours": hours,
        "false_rate": 1000 * false / hours if hours >= 1 else None,
    }


def _wilson(hits: int, count: int, z: float = 1.96) -> tuple[float, float]:
    middle, half = hits + z * z / 2, z * math.sqrt(hits * (count - hits) / count + z * z / 4)
    return max(middle - half, 0) / (count + z * z), (middle + half) / (count + z * z)
