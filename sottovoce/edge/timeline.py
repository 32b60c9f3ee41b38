"""``edge report``: the history as one page, with a chart for each day and a trend for each other task."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import groupby, pairwise
from typing import TypeVar

from jinja2 import Environment, PackageLoader, StrictUndefined

from sottovoce.edge.clock import spelled
from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History, Minute, flags_in
from sottovoce.edge.hub_client.enrolment import describe
from sottovoce.edge.inference import TICK_SECONDS
from sottovoce.edge.status import Status, load_status
from sottovoce.edge.trends import Figure, task_figures
from sottovoce.protocol.devices import Condition, DeviceFlag

T = TypeVar("T")
Placed = list[tuple[int, Minute]]  # each with its minute of the day

_DEAF = (Condition.PAUSED, Condition.NO_MICROPHONE)
_TREND_WEEKS = 26


@dataclass(frozen=True)
class _Day:
    date: date
    minutes: Placed

    @property
    def hours(self) -> range:
        """The hours to draw: those with any record, in four equal parts."""
        first, last = self.minutes[0][0] // 60, self.minutes[-1][0] // 60 + 1
        span = -(-(last - first) // 4) * 4
        first = min(first, 24 - span)
        return range(first, first + span + 1, span // 4)

    @property
    def speech_minutes(self) -> int:
        return round(sum(len(minute.scores) for _, minute in self.minutes) * TICK_SECONDS / 60)

    @property
    def clocks(self) -> set[str]:
        return {minute.clock for _, minute in self.minutes}

    @property
    def tasks(self) -> dict[str, float]:
        """Each other task's mean over the day's speech so far."""
        return {name: days[0].mean for name, days in task_figures(one for _, one in self.minutes).items()}

    def bands(self) -> Iterator[tuple[str, int, int]]:
        """Yield each stretch of running, then each flag, as its kind, its first minute and its length."""
        flagged = (("flag", run) for up, run in self._runs(lambda minute: bool(minute.flag)) if up)
        for kind, run in (*self._runs(_kind), *flagged):
            yield kind, run[0][0], run[-1][0] + 1 - run[0][0]

    def line(self, field: str) -> str:
        """Return an SVG path of the median or the threshold, broken where that is unknown."""
        runs = (run for known, run in self._runs(lambda minute: getattr(minute, field) is not None) if known)
        return "".join(
            "M" + "L".join(f"{at} {4 - getattr(minute, field):.2f}h1" for at, minute in run) for run in runs
        )

    def _runs(self, key: Callable[[Minute], T]) -> Iterator[tuple[T, Placed]]:
        for value, group in groupby(self.minutes, lambda placed: key(placed[1])):
            run: Placed = []
            for placed in group:
                if run and placed[0] - run[-1][0] > 2:
                    yield value, run
                    run = []
                run.append(placed)
            yield value, run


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
    """Return the last days that have a record, newest first. The page runs no script."""
    history = History(folder)
    shown = _by_day(History(folder).minutes(days + 1))[-days:]
    minutes = list(_telling(history.minutes(max(days + 1, 7 * _TREND_WEEKS))))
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
    ids = {minute.flag for day in shown for _, minute in day.minutes}
    page = pages.get_template("timeline.html").render(
        label=(describe(folder.path) or {}).get("label") or folder.path.resolve().name,
        now=time.time(),
        zone=datetime.now().astimezone().strftime("%Z (UTC%z)"),
        oldest=minutes[0].time if minutes else None,
        newest=shown[-1].minutes[-1][1].time if shown else None,
        days=shown[::-1],
        flags=[flag for flag in _flags(minutes, load_status(folder, log)) if flag.id in ids][::-1],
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


def _kind(minute: Minute) -> str:
    return "deaf" if minute.condition in _DEAF or minute.threshold is None else "listening"


def _by_day(minutes: Iterable[Minute]) -> list[_Day]:
    days: dict[date, Placed] = {}
    for minute in sorted(minutes, key=lambda one: one.time):
        local = datetime.fromtimestamp(minute.time)
        days.setdefault(local.date(), []).append((60 * local.hour + local.minute, minute))
    return [_Day(day, sorted(placed, key=lambda one: one[0])) for day, placed in days.items()]
