"""What an aggregation is: a site's half, which noises a clipped sum, and the coordinator's half."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sottovoce.privacy.budget import Group
from sottovoce.privacy.masks import Masks
from sottovoce.privacy.randomness import Randomness
from sottovoce.protocol.messages import Arrays, Shapes, SiteCard
from sottovoce.strategies.plan import Part
from sottovoce.strategies.releases.base import NoisedSum

_PEOPLE_OVER_DECLARED = 2  # a site may train more people than it declared
_HELD_OUT_OVER_DECLARED = 20  # and may hold out nine people in ten
_NOISE_DEVIATIONS = 8

# The tensors that a site with these tasks adds to, in the order of its sum. ``None`` gives all of them.
ShapesFor = Callable[[Sequence[str] | None], Shapes]


class UnusableSumError(Exception):
    """A round's replies add up to something that honest sites cannot have sent."""


@dataclass(frozen=True)
class Aggregation(ABC):
    """The steps of one part of a study. ``bound`` is the greatest length of a person's contribution."""

    part: Part
    bound: float
    shapes_for: ShapesFor

    @abstractmethod
    def sent(self, card: SiteCard) -> Shapes:
        """Return the tensors of this site's reply. A site with none has no part in the release."""

    @abstractmethod
    def reply(self, total: np.ndarray, card: SiteCard, randomness: Randomness, masks: Masks | None) -> Arrays:
        """At a site: return what may leave in place of its flat, clipped sum."""

    @abstractmethod
    def fault(self, reply: Arrays, card: SiteCard) -> str | None:
        """At the coordinator: say why a reply cannot be an honest one, or return ``None``."""

    @abstractmethod
    def combine(self, replies: Mapping[SiteCard, Arrays]) -> dict[str, NoisedSum]:
        """At the coordinator: return the sum of each tensor that one of these sites adds to.

        Raises:
            UnusableSumError: The round must be discarded.
        """

    @abstractmethod
    def noise_in_sum(self, contributing: int, sites: int) -> float:
        """Return the deviation, in bounds, in the sum of a tensor that some of a round's sites add to."""

    def is_explained(self, total: np.ndarray, declared_people: int, noise: float) -> bool:
        """Say whether clipping and noise can explain the length of a sum, which is in bounds."""
        has_held_out = Group.HELD_OUT in self.part.release.groups
        people = declared_people * (_HELD_OUT_OVER_DECLARED if has_held_out else _PEOPLE_OVER_DECLARED)
        return bool(np.linalg.norm(total) <= people + noise * (math.sqrt(total.size) + _NOISE_DEVIATIONS))
