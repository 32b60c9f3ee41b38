"""From the sites' noised histograms to each task's calibration, and to its private results."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sottovoce.evaluation.calibration import fit_calibration
from sottovoce.evaluation.histograms import histogram_shape, private_figures
from sottovoce.protocol.messages import Arrays, Purpose, SiteCard, array_fault
from sottovoce.strategies.plan import histogram_mechanism
from sottovoce.study.schema import Study
from sottovoce.study.tasks import TaskSettings
from sottovoce.tasks import Numbers, Task

_PEOPLE_OVER_DECLARED = 20  # a site may hold out nine people in ten, and have more than it declared
_NOISE_DEVIATIONS = 8


@dataclass(frozen=True)
class Histograms:
    """One release by these sites. Each histogram is kept under its purpose, its task and its site."""

    study: Study
    purpose: Purpose
    cards: Sequence[SiteCard]

    def believed(self, replies: Mapping[str, Arrays | str], warn: Callable[[str], None]) -> Arrays:
        """Return the histograms that could be honest."""
        kept: Arrays = {}
        for card in self.cards:
            reply = replies[card.name]
            if fault := reply if isinstance(reply, str) else self._fault(reply, card):
                warn(f"{card.name} was left out of the private {self.purpose}: {fault}.")
            elif not isinstance(reply, str):
                kept |= {f"{self.purpose}/{task}/{card.name}": counts for task, counts in reply.items()}
        return kept

    def calibrated(self, tasks: Sequence[Task], kept: Arrays) -> tuple[Task, ...]:
        """Return the tasks, each with its calibration if any site replied."""
        fitted = {
            task: fit_calibration(task, counts, noise, self.study.tasks.get(task.name, TaskSettings()).target)
            for task, _, counts, noise in self._sums(tasks, kept)
        }
        return tuple(replace(task, calibration=fitted.get(task)) for task in tasks)

    def results(self, tasks: Sequence[Task], kept: Arrays) -> dict[str, Any]:
        """Return each task's figures."""
        return {
            task.name: {"sites": sites, **private_figures(task, counts, noise)}
            for task, sites, counts, noise in self._sums(tasks, kept)
        }

    def _sums(self, tasks: Sequence[Task], kept: Arrays) -> Iterator[tuple[Task, list[str], Numbers, float]]:
        for task in tasks:
            keys = {card: f"{self.purpose}/{task.name}/{card.name}" for card in self.cards}
            if sites := [card for card, key in keys.items() if key in kept]:
                counts = np.array([kept[keys[card]] for card in sites], np.float64).sum(axis=0)
                yield task, [card.name for card in sites], counts, math.hypot(*map(self._noise, sites))

    def _noise(self, card: SiteCard) -> float:
        mechanism = histogram_mechanism(self.study, self.purpose, card)
        return mechanism.noise_multiplier * mechanism.clip_norm

    def _fault(self, reply: Arrays, card: SiteCard) -> str | None:
        tasks = [task for task in self.study.task_list if task.name in card.tasks]
        if fault := array_fault(reply, {task.name: histogram_shape(task, self.purpose) for task in tasks}):
            return fault
        counts, slack = np.concatenate(list(reply.values()), axis=None), _NOISE_DEVIATIONS * self._noise(card)
        possible = counts.min() >= -slack and counts.max() <= _PEOPLE_OVER_DECLARED * card.size + slack
        return None if possible else "its counts are beyond what its size and noise can explain"
