"""``edge report``: the history as one page, with a chart for each day and a trend for each other task."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import groupby, pairwise
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from sottovoce.edge.clock import spelled
from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History, Minute, flags_in
from sottovoce.edge.hub_client.enrolment import describe
from sottovoce.edge.inference import TICK_SECONDS
from sottovoce.edge.status import Status, load_status
from sottovoce.edge.trends import Figure, task_figures
from sottovoce.protocol.devices import Condition, DeviceFlag

_LISTENING = "listening"
_OFF = "off, or locked"
_DEAF = {
    Condition.PAUSED: "paused",
    Condition.NO_MICROPHONE: "no microphone",
    Condition.FAULT: "a fault",
}
_NO_BASELINE = "no model, or not onboarded"
_SLACK_SECONDS = 60  # a hole this short between two records is not a gap
_TREND_WEEKS = 26


class _Stretch(NamedTuple):
    """A time in one state, in Unix seconds."""

    start: float
    end: float
    state: str


@dataclass(frozen=True)
class _Day:
    """One calendar day. Its chart runs in minutes since midnight, so a repeated hour has its own place."""

    date: date
    minutes: list[Minute]
    known: tuple[float, float]  # between these times, having no record means that the loop was not running

    @property
    def start(self) -> float:
        return _midnight(self.date)

    @property
    def end(self) -> float:
        return _midnight(self.date + timedelta(1))

    def x(self, moment: float) -> int:
        return round((moment - self.start) / 60)

    @property
    def axis(self) -> dict[int, str]:
        """Five evenly spaced hours that span the records, each with the time that the clock showed."""
        first = self.x(self.minutes[0].time) // 60
        last = self.x(self.minutes[-1].time) // 60 + 1
        step = math.ceil((last - first) / 4)
        first = max(min(first, self.x(self.end) // 60 - 4 * step), 0)
        hours = range(first, first + 4 * step + 1, step)
        return {60 * hour: self.clock_time(self.start + 3600 * hour) for hour in hours}

    def clock_time(self, moment: float) -> str:
        """Write a time of this day. It names the zone if the clocks changed."""
        if moment == self.end:
            return "24:00"
        form = "%H:%M" if self.end - self.start == 86_400 else "%H:%M %Z"
        return time.strftime(form, time.localtime(moment))

    @property
    def speech_minutes(self) -> int:
        return round(sum(len(minute.scores) for minute in self.minutes) * TICK_SECONDS / 60)

    @property
    def clocks(self) -> set[str]:
        return {minute.clock for minute in self.minutes}

    @property
    def tasks(self) -> dict[str, float]:
        """Each other task's mean over the day's speech so far."""
        return {name: days[0].mean for name, days in task_figures(self.minutes).items()}

    def bands(self) -> Iterator[_Stretch]:
        """Yield each stretch of running, as ``listening`` or ``deaf``, and then each ``flag``."""
        yield from self._stretches(lambda minute: _LISTENING if _state(minute) == _LISTENING else "deaf")
        yield from self._stretches(lambda minute: "flag" if minute.flag else None)

    def gaps(self) -> Iterator[_Stretch]:
        """Yield each time of the day in which nobody was monitored, with the reason."""
        reached = max(self.start, self.known[0])
        end = min(self.end, self.known[1])
        for stretch in self._stretches(_state):
            if stretch.start - reached > _SLACK_SECONDS:
                yield _Stretch(reached, stretch.start, _OFF)
            if stretch.state != _LISTENING:
                yield stretch
            reached = stretch.end
        if end - reached > _SLACK_SECONDS:
            yield _Stretch(reached, end, _OFF)

    def line(self, field: str) -> str:
        """Return an SVG path of the median or the threshold, broken where the device was not listening."""

        def drawn(minute: Minute) -> str | None:
            return field if _state(minute) == _LISTENING and getattr(minute, field) is not None else None

        return "".join(
            "M" + "L".join(f"{self.x(minute.time)} {4 - getattr(minute, field):.2f}h1" for minute in run)
            for _, run in self._runs(drawn)
        )

    def _stretches(self, state_of: Callable[[Minute], str | None]) -> Iterator[_Stretch]:
        for state, run in self._runs(state_of):
            yield _Stretch(run[0].time, min(run[-1].time + 60, self.end), state)

    def _runs(self, state_of: Callable[[Minute], str | None]) -> Iterator[tuple[str, list[Minute]]]:
        """Yield each unbroken run of minutes in one state, leaving out those whose state is ``None``."""
        for state, group in groupby(self.minutes, state_of):
            if state is None:
                continue
            run: list[Minute] = []
            for minute in group:
                if run and minute.time - run[-1].time > 60 + _SLACK_SECONDS:
                    yield state, run
                    run = []
                run.append(minute)
            yield state, run


@dataclass(frozen=True)
class _Trend:
    """One task, drawn over whole weeks."""

    name: str
    days: list[Figure]
    weeks: list[Figure]

    @property
    def last(self) -> date:
        return self.weeks[-1].date + timedelta(6)

    @property
    def bounds(self) -> tuple[int, int]:
        means = [day.mean for day in self.days]
        return math.floor(min(0, *means)), math.ceil(max(1, *means))

    def x(self, day: date) -> int:
        return (day - self.weeks[0].date).days

    def y(self, figure: Figure) -> float:
        low, high = self.bounds
        return round(100 * (high - figure.mean) / (high - low), 1)


def timeline_html(folder: Folder, days: int, log: Callable[[str], None]) -> bytes:
    """Return the last days up to today and up to the last record, newest first. The page runs no script."""
    history = History(folder)
    recent = sorted(History(folder).minutes(days + 1), key=lambda minute: minute.time)
    minutes = list(_telling(history.minutes(max(days + 1, 7 * _TREND_WEEKS))))
    shown = _calendar(recent, days, minutes[0].time) if recent else []
    spoken = [minute for minute in minutes if minute.tasks]
    spoken = [minute for minute in spoken if minute.clock != "replay"] or spoken
    weeks = task_figures(spoken, weekly=True)
    if history.damaged_lines:
        log(f"Warning: {history.damaged_lines} damaged lines of {folder.history} were passed over.")
    pages = Environment(
        loader=PackageLoader("sottovoce.edge"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    ids = {minute.flag for day in shown for minute in day.minutes}
    page = pages.get_template("timeline.html").render(
        label=(describe(folder.path) or {}).get("label") or folder.path.resolve().name,
        now=time.time(),
        zone=datetime.now().astimezone().strftime("%Z (UTC%z)"),
        oldest=minutes[0].time if minutes else None,
        newest=recent[-1].time if recent else None,
        days=shown[::-1],
        flags=[flag for flag in _flags(minutes, load_status(folder, log)) if flag.id in ids][::-1],
        cut_short={old.flag for old, new in pairwise(minutes) if old.clock == "replay" and new.first_of_run},
        trends=[_Trend(name, figures, weeks[name]) for name, figures in task_figures(spoken).items()],
        replayed=any(minute.clock == "replay" for minute in spoken),
        changes={
            date.fromtimestamp(new.time) for old, new in pairwise(spoken) if old.baseline != new.baseline
        },
        damaged=history.damaged_lines,
        spelled=spelled,
    )
    return page.encode()


def _telling(minutes: Iterable[Minute]) -> Iterator[Minute]:
    """Keep those that a trend or a flag needs. Months of them all would not fit a Pi's memory."""
    for _, alike in groupby(minutes, lambda minute: minute.flag):
        yield from (minute for number, minute in enumerate(alike) if minute.tasks or not number)


def _flags(minutes: list[Minute], status: Status) -> list[DeviceFlag]:
    """The status reaches back further than the history, and has the true time of a flag dated by guess."""
    known = {} if status.replay else {flag.id: flag for flag in status.flags}
    return [known.get(flag.id, flag) for flag in flags_in(minutes)]


def _state(minute: Minute) -> str:
    """Return ``listening``, or why the device was not."""
    return _DEAF.get(minute.condition, _NO_BASELINE if minute.threshold is None else _LISTENING)


def _calendar(minutes: list[Minute], days: int, first_record: float) -> list[_Day]:
    """Return the days to show, oldest first, with or without a record. ``minutes`` are in order of time."""
    last = minutes[-1]
    until = last.time if last.clock == "replay" else max(last.time, time.time())
    first = min(first_record, minutes[0].time)
    ends = {date.fromtimestamp(last.time), date.fromtimestamp(until)}
    count = min(days, (max(ends) - date.fromtimestamp(first)).days + 1)
    dates = {end - timedelta(back) for end in ends for back in range(count)}
    by_date = {day: list(group) for day, group in groupby(minutes, lambda one: date.fromtimestamp(one.time))}
    return [
        _Day(day, by_date.get(day, []), (first, until))
        for day in sorted(dates)
        if day >= date.fromtimestamp(first)
    ]


def _midnight(day: date) -> float:
    return datetime(day.year, day.month, day.day).timestamp()
