"""A simulated site's size and tasks, from noised counts.

A real site's operator declares them, and they are public. A simulation has only the corpus, and reading them
from it exactly would let one person change every sum's divisor, or which heads the model has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from sottovoce.protocol.messages import Shapes, SiteCard
from sottovoce.strategies.releases.base import Phase, PrivateRelease
from sottovoce.study.schema import Study

if TYPE_CHECKING:
    from sottovoce.corpora.cohort import Participant
    from sottovoce.methods.ensemble import Ensemble

# A site drops a task if its count is both near nobody and far from everybody, in deviations of the noise.
_NEAR_NOBODY = 3
_FAR_FROM_EVERYBODY = 6


@dataclass(frozen=True, kw_only=True, eq=False)
class SiteCounts(PrivateRelease):
    """A person adds 1 to the count of people, and 1 to that of each task for which they have a label."""

    phase = Phase.BEFORE_ROLL_CALL

    @classmethod
    def of_study(cls, study: Study) -> Sequence[Self]:
        """Return the release, if the study gives it a share."""
        if not study.privacy.site_counts:
            return []
        return [
            cls(study=study, name="site counts", label="the site's size", share=study.privacy.site_counts)
        ]

    @property
    def may_share_noise(self) -> bool:
        """Each site's own count is needed, so each adds the full noise."""
        return False

    def bound(self, tasks: Sequence[str]) -> float:
        """Return the length of a contribution that adds 1 to every count."""
        return math.sqrt(1 + len(_counted(tasks)))

    def shapes(self, model: "Ensemble", tasks: Sequence[str] | None) -> Shapes:
        """Return no tensors, since the coordinator never asks for this release."""
        return {}

    def exact_counts(self, people: Sequence["Participant"], tasks: Sequence[str]) -> np.ndarray:
        """Return the counts before noise, for a site whose corpus has a column for each of these tasks."""
        labelled = [sum(bool(person.labels(task)) for person in people) for task in _counted(tasks)]
        return np.array([len(people), *labelled], np.float64)

    def card(self, name: str, tasks: Sequence[str], counts: np.ndarray, noise: float) -> SiteCard:
        """Return what the site declares, given its noised counts and the deviation of their noise."""
        people, *labelled = counts.tolist()
        absent = {
            task
            for task, count in zip(_counted(tasks), labelled, strict=True)
            if count <= _NEAR_NOBODY * noise and people - count > _FAR_FROM_EVERYBODY * noise
        }
        declared_tasks = tuple(task for task in tasks if task not in absent)
        return SiteCard(name=name, size=max(1, round(people)), tasks=declared_tasks)


def _counted(tasks: Sequence[str]) -> Sequence[str]:
    """Return the tasks to count. A site's only task is never dropped, so it needs no count."""
    return tasks if len(tasks) > 1 else ()
