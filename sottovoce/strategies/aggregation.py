"""What an aggregation is: a site's half, which noises a clipped sum, and the coordinator's half."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sottovoce.privacy.accounting import Release
from sottovoce.privacy.randomness import Randomness
from sottovoce.protocol.messages import Arrays, Shapes, SiteCard
from sottovoce.study.schema import Stage


@dataclass(frozen=True, eq=False)
class Average:
    """One tensor's mean gradient, and the deviation of the noise in it. Both are in clip norms."""

    gradient: np.ndarray
    noise: float


@dataclass(frozen=True)
class Aggregation(ABC):
    """The rounds of one stage. ``shapes`` are those of the tensors that a site trains, in order."""

    stage: Stage
    release: Release

    @abstractmethod
    def reply(self, total: Tensor, card: SiteCard, shapes: Shapes, randomness: Randomness) -> Arrays:
        """At a site: return what may leave in place of its flat, clipped sum."""

    @abstractmethod
    def fault(self, reply: Arrays, card: SiteCard, shapes: Shapes) -> str | None:
        """At the coordinator: say why a reply cannot be an honest one, or return ``None``."""

    @abstractmethod
    def average(self, replies: Mapping[SiteCard, Arrays]) -> dict[str, Average]:
        """At the coordinator: return the mean gradient of each tensor that some reply holds."""
