"""One wearer's days, laid out for the charts: monitoring and its gaps, flags, and the trends."""

import json
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from itertools import groupby, pairwise
from typing import Any

from sottovoce.hub import flags
from sottovoce.hub.overview import CONDITIONS
from sottovoce.hub.reports import MONITORING, REPLAY, SPAN_SECONDS, STOPPED
from sottovoce.hub.store import DAY, Hub

LEAST_GAP_MINUTES = 5
_UNHEARD = "unheard"
_REASONS = {**CONDITIONS, _UNHEARD: "The hub did not hear from it.", REPLAY: "Replaying a recording."}


@dataclass
class Column:
    """One day. A block is a kind, a top and a height, and a mark a flag and its top, in shares of a day."""

    date: date
    hours: float = 0
    gap_hours: float = 0
    blocks: list[tuple[str, float, float]] = field(default_factory=list)
    marks: list[tuple[dict[str, Any], float]] = field(default_factory=list)


@dataclass(frozen=True)
class Total:
    """A day's or a week's figures. ``outcomes`` counts flags by ``mark_of``."""

    first: date
    hours: float
    gap_hours: float
    outcomes: Counter[str]


@dataclass(frozen=True)
class Series:
    """A task's daily scores: an SVG path with x in days, the axis's ends, and the values by date."""

    path: str
    low: float
    high: float
    values: dict[str, float]


def mark_of(flag: dict[str, Any]) -> str:
    """Return a flag's outcome, or else ``open`` or, if none was recorded, ``none``."""
    return flag["outcome"] or ("none" if flag["acknowledged_at"] else "open")


class Timeline:
    """The last ``days`` of one device, today included, in the hub's time zone."""

    def __init__(self, hub: Hub, device: dict[str, Any], days: int, now: float) -> None:
        dates = [date.fromtimestamp(now) + timedelta(offset) for offset in range(1 - days, 2)]
        self._midnights = [datetime(day.year, day.month, day.day).timestamp() for day in dates]
        self.columns = [Column(day) for day in dates[:-1]]
        self.gaps: list[tuple[float, float, str]] = []  # each one's start, end and reason
        start = self._midnights[0]
        for began, ended, state in _stretches(hub, device, start, now):
            self._paint(began, ended, "monitored" if state == MONITORING else "gap")
            if state != MONITORING and ended - began >= LEAST_GAP_MINUTES * 60:
                self.gaps.append((began, ended, _REASONS.get(state, state)))
        self.flags = flags.find(
            hub, f"device = ? AND (began >= ? OR {flags.OPEN} OR up)", device["id"], start
        )
        for flag in reversed(self.flags):
            if start <= flag["began"] < self._midnights[-1]:
                self.columns[self._day_of(flag["began"])].marks.append((flag, _time_of_day(flag["began"])))
        query = "SELECT * FROM days WHERE device = ? AND date >= ? ORDER BY date"
        rows = hub.rows(query, device["id"], str(dates[0] - timedelta(1)))  # the device's zone may differ
        hours = sorted(hour for row in rows for hour in json.loads(row["hours"]))
        self.hours = [hour for hour in hours if start <= hour[0] < self._midnights[-1]]
        self._tasks = {row["date"]: json.loads(row["tasks"]) for row in rows}

    def totals(self, *, weekly: bool) -> list[Total]:
        """Return the figures by day, or by week from Monday, newest first, where anything is known."""
        totals = []
        for _, group in groupby(self.columns, lambda one: one.date.isocalendar()[: 2 if weekly else 3]):
            days = list(group)
            outcomes = Counter(mark_of(flag) for day in days for flag, _ in day.marks)
            totals.append(
                Total(days[0].date, sum(d.hours for d in days), sum(d.gap_hours for d in days), outcomes)
            )
        return [total for total in reversed(totals) if total.hours or total.gap_hours or total.outcomes]

    def hourly_path(self, index: int, joined_days: float) -> str:
        """Return an SVG path of the hours' agitation (1) or baseline (2). x is in days, and y down from 4."""
        points = [
            (self._day_of(h[0]) + _time_of_day(h[0]) + 1 / 48, 4.0 - min(max(h[index], 0), 4))
            for h in self.hours
        ]
        return _path(points, joined_days)

    def daily_agitation(self) -> dict[str, tuple[float, float, float]]:
        """Return each date's mean of its hours, its highest hour, and its last baseline."""
        days = groupby(self.hours, lambda hour: str(date.fromtimestamp(hour[0])))
        grouped = {day: list(hours) for day, hours in days}
        return {
            day: (sum(hour[1] for hour in hours) / len(hours), max(hour[1] for hour in hours), hours[-1][2])
            for day, hours in grouped.items()
        }

    def tasks(self) -> dict[str, Series]:
        """Return each other task's daily scores. The axis is 0 to 1 if they fit it."""
        places = {str(column.date): index + 0.5 for index, column in enumerate(self.columns)}
        days = {day: scores for day, scores in self._tasks.items() if day in places}
        series = {}
        for name in dict.fromkeys(name for scores in days.values() for name in scores):
            values = {day: scores[name] for day, scores in days.items() if name in scores}
            low, high = math.floor(min(0, *values.values())), math.ceil(max(1, *values.values()))
            points = [(places[day], 4 * (high - value) / (high - low)) for day, value in values.items()]
            series[name] = Series(_path(points, 1.5), low, high, values)
        return series

    def _day_of(self, moment: float) -> int:
        return bisect_right(self._midnights, moment) - 1

    def _paint(self, began: float, ended: float, kind: str) -> None:
        for index in range(self._day_of(began), min(self._day_of(ended) + 1, len(self.columns))):
            column, (midnight, following) = self.columns[index], self._midnights[index : index + 2]
            first, last = max(began, midnight), min(ended, following)
            column.hours += (last - first) / 3600 * (kind == "monitored")
            column.gap_hours += (last - first) / 3600 * (kind == "gap")
            top, bottom = _time_of_day(first), 1 if last == following else _time_of_day(last)
            column.blocks.append((kind, top, max(bottom - top, 0)))


def _stretches(
    hub: Hub, device: dict[str, Any], start: float, now: float
) -> Iterator[tuple[float, float, str]]:
    """Yield what the device was doing, with no hole, from its first span on. Before that nothing is known."""
    query = "SELECT began, ended, state FROM spans WHERE device = ? ORDER BY began"
    spans = [tuple(row) for row in hub.rows(query, device["id"])]
    if spans and device["standing"] == "enrolled":
        began, ended, state = spans[-1]
        current = state == STOPPED or now - ended <= SPAN_SECONDS
        spans[-1:] = [(began, now, state)] if current else [spans[-1], (ended, now, _UNHEARD)]
    holes = [(before[1], after[0], _UNHEARD) for before, after in pairwise(spans) if before[1] < after[0]]
    for state, run in groupby(sorted(spans + holes), lambda span: span[2]):
        joined = list(run)
        if (began := max(joined[0][0], start)) < (ended := min(joined[-1][1], now)):
            yield began, ended, state


def _time_of_day(moment: float) -> float:
    """By the clock on the wall, so that the axis is right on the days when that changes."""
    local = datetime.fromtimestamp(moment)
    return (3600 * local.hour + 60 * local.minute + local.second) / DAY


def _path(points: list[tuple[float, float]], longest_step: float) -> str:
    """A line through the points, broken where they are further apart. A lone point shows as a dot."""
    steps = zip([-math.inf, *(x for x, _ in points)], points, strict=False)
    return "".join(
        f"L{x:.3f} {y:.2f}" if x - before < longest_step else f"M{x:.3f} {y:.2f}h0"
        for before, (x, y) in steps
    )
