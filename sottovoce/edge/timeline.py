"""``edge report``: the history as one page, with a chart for each day."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime
from itertools import groupby
from typing import TypeVar

from jinja2 import Environment, PackageLoader, StrictUndefined

from sottovoce.edge.clock import spelled
from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History, Minute, flags_in
from sottovoce.edge.inference import TICK_SECONDS
from sottovoce.edge.trends import summarised
from sottovoce.protocol.devices import Condition

T = TypeVar("T")
Placed = list[tuple[int, Minute]]  # each with its minute of the day

_DEAF = (Condition.PAUSED, Condition.NO_MICROPHONE)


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
        minutes = [minute for _, minute in self.minutes]
        return next((day.tasks for day in summarised(minutes, 0, minutes[-1].time + 2 * 86_400)), {})

    def bands(self) -> Iterator[tuple[str, int, int]]:
        """Yield each stretch of running as its kind, its first minute and its length."""
        for kind, run in self._runs(_kind):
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


def timeline_html(folder: Folder, days: int, log: Callable[[str], None]) -> bytes:
    """Return the last days that have a record, newest first. The page runs no script."""
    history = History(folder.history)
    shown = _by_day(history.minutes(days + 1))[-days:]
    if history.damaged_lines:
        log(f"Warning: {history.damaged_lines} damaged lines of {folder.history} were passed over.")
    pages = Environment(
        loader=PackageLoader("sottovoce.edge"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    flags = flags_in(minute for day in shown for _, minute in day.minutes)
    page = pages.get_template("timeline.html")
    return page.render(
        days=shown[::-1], flags=flags[::-1], damaged=history.damaged_lines, spelled=spelled
    ).encode()


def _kind(minute: Minute) -> str:
    if minute.flag:
        return "flag"
    return "deaf" if minute.condition in _DEAF or minute.threshold is None else "listening"


def _by_day(minutes: Iterable[Minute]) -> list[_Day]:
    days: dict[date, Placed] = {}
    for minute in sorted(minutes, key=lambda one: one.time):
        local = datetime.fromtimestamp(minute.time)
        days.setdefault(local.date(), []).append((60 * local.hour + local.minute, minute))
    return [_Day(day, sorted(placed, key=lambda one: one[0])) for day, placed in days.items()]
