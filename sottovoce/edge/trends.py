"""The history in summary: agitation by the hour, and every other task by the day."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, timedelta

from sottovoce.edge.history import Minute
from sottovoce.edge.inference import TICK_SECONDS
from sottovoce.protocol.devices import MAX_TASKS, Day, Hour


class _Mean:
    def __init__(self) -> None:
        self.ticks, self._total = 0, 0.0

    def add(self, mean: float, ticks: int) -> None:
        self.ticks, self._total = self.ticks + ticks, self._total + mean * ticks

    def value(self, digits: int) -> float:
        return round(self._total / self.ticks, digits)


def summarised(minutes: Iterable[Minute], since: float, until: float) -> list[Day]:
    """Summarise the wearer's speech between two Unix times, by days in the device's zone, oldest first.

    Only hours and days that are over by ``until`` are given, since the changes of a running mean would
    show more than the mean does. Replays, and minutes dated by guess, are left out.
    """
    hours: dict[str, dict[float, tuple[_Mean, _Mean]]] = defaultdict(dict)
    tasks: dict[str, dict[str, _Mean]] = defaultdict(lambda: defaultdict(_Mean))
    for minute in minutes:
        if minute.clock != "set" or minute.time < since or not minute.scores or minute.baseline is None:
            continue
        local, ticks = datetime.fromtimestamp(minute.time), len(minute.scores)
        day, start = local.date().isoformat(), local.replace(minute=0, second=0, microsecond=0).timestamp()
        if start + 3600 <= until:
            agitation, baseline = hours[day].setdefault(start, (_Mean(), _Mean()))
            agitation.add(sum(minute.scores) / ticks, ticks)
            baseline.add(minute.baseline, ticks)
        if local.date() < datetime.fromtimestamp(until).date():
            for name, score in minute.tasks.items():
                tasks[day][name].add(score, ticks)
    return [
        Day(
            day,
            tuple(
                Hour(
                    start,
                    agitation.value(2),
                    baseline.value(2),
                    round(agitation.ticks * TICK_SECONDS / 60, 1),
                )
                for start, (agitation, baseline) in sorted(hours[day].items())
            ),
            {name: mean.value(3) for name, mean in list(tasks[day].items())[:MAX_TASKS]},
        )
        for day in sorted(hours)
    ]


@dataclass(frozen=True)
class Figure:
    """A task's mean over the speech of a day, or of the week that begins on it."""

    date: date
    mean: float
    speech_minutes: float


def task_figures(minutes: Iterable[Minute], *, weekly: bool = False) -> dict[str, list[Figure]]:
    """Return each task's figures, oldest first, for the device's own report: today counts so far."""
    means: dict[str, dict[date, _Mean]] = defaultdict(lambda: defaultdict(_Mean))
    for minute in minutes:
        day = date.fromtimestamp(minute.time)
        for name, score in minute.tasks.items() if minute.scores else ():
            means[name][day - timedelta(day.weekday() * weekly)].add(score, len(minute.scores))
    return {
        name: [Figure(day, days[day].value(3), days[day].ticks * TICK_SECONDS / 60) for day in sorted(days)]
        for name, days in means.items()
    }
