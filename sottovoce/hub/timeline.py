"""One wearer's days, laid out for the charts: monitoring and its gaps, flags, and the trends."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from itertools import groupby
from typing import NamedTuple

from sottovoce.hub import flags, reports
from sottovoce.hub.database import Hub
from sottovoce.hub.flags import Flag
from sottovoce.hub.overview import CONDITIONS
from sottovoce.hub.reports import MONITORING, REPLAY, SPAN_SECONDS, UNSHARED, Span
from sottovoce.hub.times import DAY, Period, midnight
from sottovoce.hub.wearers import STOPPED, Wearer

LEAST_GAP_MINUTES = 5
_UNHEARD = "unheard"
_REASONS = {**CONDITIONS, _UNHEARD: "The hub did not hear from it.", REPLAY: "Replaying a recording."}
_KINDS = {MONITORING: "monitored", UNSHARED: "unshared"}  # any other state is a gap


@dataclass
class DayColumn:
    """One day. A block is a kind, a top and a height, and a mark a flag and its top, in shares of a day."""

    date: date
    hours: dict[str, float] = field(default_factory=lambda: {"monitored": 0, "unshared": 0, "gap": 0})
    blocks: list[tuple[str, float, float]] = field(default_factory=list)
    marks: list[tuple[Flag, float]] = field(default_factory=list)


class Total(NamedTuple):
    """A day's or a week's figures."""

    first: date
    hours: float  # monitored, with or without consent to flags
    unshared_hours: float  # those without it, in which the hub learns of no flag
    gap_hours: float
    flags: Counter[str]  # by category


class Series(NamedTuple):
    """A task's daily scores: an SVG path with x in days, the axis's ends, and the values by date."""

    path: str
    low: float
    high: float
    values: dict[str, float]


class Timeline:
    """The last ``days`` of one wearer, today included, in the hub's time zone."""

    def __init__(self, hub: Hub, wearer: Wearer, days: int, now: float) -> None:
        self.period = Period.last_days(days, now)
        dates = [date.fromtimestamp(now) + timedelta(offset) for offset in range(1 - days, 2)]
        self._midnights = [midnight(day) for day in dates]
        self.columns = [DayColumn(day) for day in dates[:-1]]
        self.gaps: list[tuple[float, float, str]] = []  # each one's start, end and reason
        start = self.period.start
        for began, ended, state in _whole_record(reports.spans(hub, wearer.id), wearer, start, now):
            self._paint(began, ended, _KINDS.get(state, "gap"))
            if state not in _KINDS and ended - began >= LEAST_GAP_MINUTES * 60:
                self.gaps.append((began, ended, _REASONS.get(state, state)))
        self.flags = flags.in_period(hub, self.period, wearer.id)
        for flag in self.flags:
            shown_at = max(flag.began, start)  # one that was already up stands at the period's start
            self.columns[self._day_of(shown_at)].marks.append((flag, _time_of_day(shown_at)))
        trends = reports.days(hub, wearer.id, dates[0] - timedelta(1))  # the device's zone may differ
        hours = [hour for day in trends for hour in day.hours if start <= hour.start < self._midnights[-1]]
        self.hours = sorted(hours, key=lambda hour: hour.start)
        self._tasks = {day.date: day.tasks for day in trends}

    def totals(self, *, weekly: bool) -> list[Total]:
        """Return the figures by day, or by week from Monday, newest first, where anything is known."""
        totals = []
        for _, group in groupby(self.columns, lambda one: one.date.isocalendar()[: 2 if weekly else 3]):
            days = list(group)
            monitored, unshared, gap = (sum(day.hours[kind] for day in days) for kind in days[0].hours)
            counts = Counter(flag.category for day in days for flag, _ in day.marks)
            if monitored or unshared or gap or counts:
                totals.append(Total(days[0].date, monitored + unshared, unshared, gap, counts))
        return totals[::-1]

    def hourly_points(self, score: str) -> list[tuple[float, float]]:
        """Place each hour's ``agitation`` or ``baseline`` on a chart. x is in days, and y is down from 4."""
        return [
            (
                self._day_of(hour.start) + _time_of_day(hour.start) + 1 / 48,
                4 - min(max(getattr(hour, score), 0), 4),
            )
            for hour in self.hours
        ]

    def daily_agitation(self) -> dict[str, tuple[float, float, float]]:
        """Return each date's mean of its hours, its highest hour, and its last baseline."""
        figures = {}
        for day, group in groupby(self.hours, lambda hour: date.fromtimestamp(hour.start)):
            hours = list(group)
            scores = [hour.agitation for hour in hours]
            figures[str(day)] = sum(scores) / len(scores), max(scores), hours[-1].baseline
        return figures

    def tasks(self) -> dict[str, Series]:
        """Return each other task's daily scores. The axis is 0 to 1 if they fit it."""
        places = {str(column.date): index + 0.5 for index, column in enumerate(self.columns)}
        days = {day: scores for day, scores in self._tasks.items() if day in places}
        series = {}
        for name in dict.fromkeys(name for scores in days.values() for name in scores):
            values = {day: scores[name] for day, scores in days.items() if name in scores}
            low = math.floor(min(0, *values.values()))
            high = math.ceil(max(1, *values.values()))
            points = [(places[day], 4 * (high - value) / (high - low)) for day, value in values.items()]
            series[name] = Series(svg_path(points, 1.5), low, high, values)
        return series

    def _day_of(self, moment: float) -> int:
        return bisect_right(self._midnights, moment) - 1

    def _paint(self, began: float, ended: float, kind: str) -> None:
        for index in range(self._day_of(began), min(self._day_of(ended) + 1, len(self.columns))):
            day_start, day_end = self._midnights[index : index + 2]
            first = max(began, day_start)
            last = min(ended, day_end)
            top = _time_of_day(first)
            bottom = 1 if last == day_end else _time_of_day(last)
            self.columns[index].hours[kind] += (last - first) / 3600
            self.columns[index].blocks.append((kind, top, max(bottom - top, 0)))


def svg_path(points: list[tuple[float, float]], longest_step: float) -> str:
    """Return a line through the points, broken where they are further apart. A lone point shows as a dot."""
    steps = zip([-math.inf, *(x for x, _ in points)], points, strict=False)
    return "".join(
        f"L{x:.3f} {y:.2f}" if x - before < longest_step else f"M{x:.3f} {y:.2f}h0"
        for before, (x, y) in steps
    )


def _whole_record(spans: list[Span], wearer: Wearer, start: float, now: float) -> Iterator[Span]:
    """Yield what a wearer's device was doing from a time on, with no hole, for as long as it was enrolled."""
    device = wearer.device
    end = now if device.enrolled else min(device.ended_at or device.seen_at or 0, now)
    filled = []
    reached = wearer.recorded_since
    for span in spans:
        if reached < span.began:
            filled.append(Span(reached, span.began, _UNHEARD))
        filled.append(span)
        reached = span.ended
    goes_on = spans and (spans[-1].state == STOPPED or end - reached <= SPAN_SECONDS)
    filled.append(Span(reached, end, spans[-1].state if goes_on else _UNHEARD))
    for state, group in groupby(filled, lambda span: span.state):
        run = list(group)
        joined = Span(max(run[0].began, start), min(run[-1].ended, end), state)
        if joined.began < joined.ended:
            yield joined


def _time_of_day(moment: float) -> float:
    """Return the share of the day by the wall clock, so that the axis is right when the clocks change."""
    local = datetime.fromtimestamp(moment)
    return (3600 * local.hour + 60 * local.minute + local.second) / DAY
