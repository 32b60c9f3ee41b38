"""What an aggregation is: a site's half, which noises a clipped sum, and the coordinator's half."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sottovoce.privacy.accounting import Release
from sottovoce.privacy.masks import Masks
from sottovoce.privacy.randomness import Randomness
from sottovoce.protocol.messages import Arrays, Shapes, SiteCard
from sottovoce.study.schema import PrivacySettings, Stage

_PEOPLE_OVER_DECLARED = 2  # a site may hold more people than it declared
_NOISE_DEVIATIONS = 8

# The tensors of a stage that a site with these tasks trains, in the order of its sum; all, for ``None``.
Trains = Callable[[Sequence[str] | None], Shapes]


@dataclass(frozen=True, eq=False)
class Average:
    """One tensor's mean gradient, and the deviation of the noise in it. Both are in clip norms."""

    gradient: np.ndarray
    noise: float


class UnusableSumError(Exception):
    """A round's replies add up to something that honest sites cannot have sent."""


@dataclass(frozen=True)
class Aggregation(ABC):
    """The rounds of one stage. ``release`` has the noise that a sum needs for the study's epsilon."""

    stage: Stage
    release: Release
    privacy: PrivacySettings
    trains: Trains

    @abstractmethod
    def sent(self, card: SiteCard) -> Shapes:
        """Return the tensors of this site's reply. With none, it has no part in the stage."""

    @abstractmethod
    def reply(self, total: Tensor, card: SiteCard, randomness: Randomness, masks: Masks | None) -> Arrays:
        """At a site: return what may leave in place of its flat, clipped sum."""

    @abstractmethod
    def fault(self, reply: Arrays, card: SiteCard) -> str | None:
        """At the coordinator: say why a reply cannot be an honest one, or return ``None``."""

    @abstractmethod
    def average(self, replies: Mapping[SiteCard, Arrays]) -> dict[str, Average]:
        """At the coordinator: return the mean gradient of each tensor that one of these sites trains.

        Raises:
            UnusableSumError: The round must be discarded.
        """

    @abstractmethod
    def noise_in_sum(self, training: int, sites: int) -> float:
        """Return the deviation, in clip norms, in the sum of a tensor that some of a round's sites train."""


def is_explained(total: np.ndarray, people: int, noise: float) -> bool:
    """Say whether clipping and noise can explain the length of a sum, which is in clip norms."""
    longest = _PEOPLE_OVER_DECLARED * people + noise * (math.sqrt(total.size) + _NOISE_DEVIATIONS)
    return bool(np.linalg.norm(total) <= longest)
