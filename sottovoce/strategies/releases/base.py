"""What a private release is.

A release is a sum over people, to which each person adds a vector of bounded length, made one or more times.
A kind of release says what a person adds, and what the coordinator does with the noised sum. It never charges
a ledger, draws noise or applies masks: ``client.site`` and the aggregations do that, for every kind.

Importing a kind loads no torch, so that a study's cost can be worked out quickly.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from sottovoce.privacy.budget import Group
from sottovoce.protocol.messages import Arrays, Shapes, SiteCard
from sottovoce.study.schema import Study

if TYPE_CHECKING:
    from sottovoce.methods.ensemble import Ensemble
    from sottovoce.methods.site_data import PreparedPerson, SiteData


class Phase(IntEnum):
    """When a release is made."""

    BEFORE_ROLL_CALL = 0  # by a simulation, for what a real site's operator would declare
    BEFORE_TRAINING = 1
    TRAINING = 2
    CALIBRATION = 3
    AFTER_TRAINING = 4


@dataclass(frozen=True, eq=False)
class NoisedSum:
    """One tensor summed over a round's sites, in multiples of the release's bound.

    Args:
        noise: The standard deviation of the noise in each value.
        people: How many people are expected to be in the sum, going by the sites' declared sizes.
    """

    total: np.ndarray
    noise: float
    people: float


@dataclass(kw_only=True)
class RunState:
    """All that the coordinator knows, which comes from noised sums alone.

    Args:
        weights: The weights that have changed, as ``Ensemble.arrays`` names them.
        kept: What each release keeps between its steps or after them, by the release's name.
    """

    weights: Arrays = field(default_factory=dict)
    kept: dict[str, Arrays] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class SiteStep:
    """What a site has for one step of a release.

    Args:
        inputs: The request's arrays, whose names and shapes have been checked.
        key: This step's secret, from which each person draws their own random numbers.
        on_fault: To be called while handling an error that costs someone their contribution.
    """

    data: "SiteData"
    number: int
    inputs: Arrays
    key: bytes
    on_fault: Callable[[str], None]


@dataclass(frozen=True, kw_only=True, eq=False)
class PrivateRelease(ABC):
    """One part of a study's budget.

    Args:
        name: Unique within the study, for what the coordinator keeps.
        label: How progress and warnings refer to it.
        share: In the training phase, its weight beside the other stages. Otherwise, its fraction of the
            budget. A release on held-out people alone has whatever the others leave them.
    """

    phase: ClassVar[Phase]
    groups: ClassVar[tuple[Group, ...]] = (Group.TRAINING,)
    sent_as_mean: ClassVar[bool] = False  # with local noise, a reply is divided by the declared size

    study: Study
    name: str
    label: str
    share: float
    steps: int = 1
    sample_rate: float = 1.0

    @classmethod
    @abstractmethod
    def of_study(cls, study: Study) -> Sequence[Self]:
        """Return the releases of this kind that a study makes."""

    @property
    def may_share_noise(self) -> bool:
        """Whether it is masked where the study's sites share the noise."""
        return self.study.privacy.shared_releases == "all"

    @abstractmethod
    def bound(self, tasks: Sequence[str]) -> float:
        """Return the greatest length of one person's contribution, in a model with these tasks."""

    @abstractmethod
    def shapes(self, model: "Ensemble", tasks: Sequence[str] | None) -> Shapes:
        """Return the tensors that a site with these tasks adds to, in order. ``None`` gives all of them."""

    def inputs(self, model: "Ensemble", state: RunState) -> Arrays:
        """Return the arrays of the next request. Their names and shapes depend on the study alone."""
        return {}

    def described(self) -> str:
        """Say, for a site's approval screen, what is summed."""
        return self.label

    def contributions(self, step: SiteStep) -> Callable[["PreparedPerson"], Mapping[str, np.ndarray]]:
        """At a site: return the function that gives one person's tensors, before they are clipped."""
        raise NotImplementedError

    def site_sum(self, step: SiteStep, people: Sequence["PreparedPerson"]) -> np.ndarray:
        """At a site: return ``clipped_sum``, which is empty if the site only adds its share of the noise."""
        adds_something = self.shapes(step.data.model, step.data.card.tasks)
        return self.clipped_sum(step, people) if adds_something else np.zeros(0)

    def clipped_sum(self, step: SiteStep, people: Sequence["PreparedPerson"]) -> np.ndarray:
        """At a site: return the flat sum of these people's contributions, each clipped to the bound.

        Someone whose contribution fails or is not finite adds zero, since a refusal would reveal them.
        """
        shapes = self.shapes(step.data.model, step.data.card.tasks)
        bound = self.bound(step.data.model.tasks)
        contribution_of = self.contributions(step)
        total = np.zeros(sum(math.prod(shape) for shape in shapes.values()))
        for person in people:
            try:
                with np.errstate(all="ignore"):
                    tensors = contribution_of(person)
                    parts = [np.reshape(tensors[name], shape) for name, shape in shapes.items()]
                    vector = np.concatenate(parts, axis=None, dtype=np.float64)
                    length = float(np.linalg.norm(vector))
            except Exception:
                step.on_fault(f"A participant's part of {self.label} failed")
                continue
            if np.isfinite(length):
                total += vector * (bound / max(length, bound))
        return total

    def absorb(self, model: "Ensemble", state: RunState, step: int, sums: Mapping[str, NoisedSum]) -> None:
        """At the coordinator: take in one step's sums, of which a lost round has none.

        By default they are kept in the release's own units, for ``kept_sums``.
        """
        bound = self.bound(model.tasks)
        kept = state.kept.setdefault(self.name, {})
        for name, noised in sums.items():
            kept[f"total/{name}"] = noised.total * bound
            kept[f"noise/{name}"] = np.array(noised.noise * bound)

    def kept_sums(self, state: RunState) -> dict[str, tuple[np.ndarray, float]]:
        """Return what ``absorb`` kept: each tensor's sum, and the deviation of its noise."""
        kept = state.kept.get(self.name, {})
        names = [key.removeprefix("total/") for key in kept if key.startswith("total/")]
        return {name: (kept[f"total/{name}"], float(kept[f"noise/{name}"])) for name in names}

    def conclude(self, model: "Ensemble", state: RunState, steps_done: int) -> None:  # noqa: B027
        """At the coordinator: put the result in ``state.weights``. Doing so again changes nothing."""

    def results(self, model: "Ensemble", state: RunState, sites: Sequence[SiteCard]) -> dict[str, Any]:
        """At the coordinator: return what the sums of these sites add to the report, as JSON data."""
        return {}
