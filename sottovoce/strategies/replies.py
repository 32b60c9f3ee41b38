"""Which of the sites' replies to believe, and their average."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sottovoce.privacy.step import Mechanism
from sottovoce.protocol.messages import Arrays, array_fault

_PEOPLE_OVER_DECLARED = 2  # a site may hold more people than it declared
_NOISE_DEVIATIONS = 8


@dataclass(frozen=True)
class Expectation:
    """What an honest site's reply looks like, from public facts alone."""

    shapes: dict[str, tuple[int, ...]]
    mechanism: Mechanism

    def fault(self, reply: Arrays) -> str | None:
        """Say why a reply cannot be an honest one, or return ``None``."""
        if fault := array_fault(reply, self.shapes):
            return fault
        norm = math.sqrt(sum(float(np.square(array, dtype=np.float64).sum()) for array in reply.values()))
        return "it is larger than clipping and noise can explain" if norm > self._largest_norm() else None

    def _largest_norm(self) -> float:
        mechanism, values = self.mechanism, sum(math.prod(shape) for shape in self.shapes.values())
        noise = mechanism.noise_multiplier * (math.sqrt(values) + _NOISE_DEVIATIONS)
        people = _PEOPLE_OVER_DECLARED * mechanism.declared_size
        return mechanism.clip_norm * (people + noise) / (mechanism.sample_rate * mechanism.declared_size)


@dataclass(frozen=True, eq=False)
class Average:
    """One tensor's mean gradient, and the deviation of the noise in it. Both are in clip norms."""

    gradient: np.ndarray
    noise: float


def average(replies: Mapping[str, Arrays], expected: Mapping[str, Expectation]) -> dict[str, Average]:
    """Average each tensor over the sites that train it, weighted by their declared sizes."""
    averages = {}
    for name in dict.fromkeys(name for site in sorted(replies) for name in replies[site]):
        sites = {site: expected[site].mechanism for site in sorted(replies) if name in replies[site]}
        people = sum(m.declared_size for m in sites.values())
        total = sum(
            replies[site][name].astype(np.float64) * m.declared_size / m.clip_norm
            for site, m in sites.items()
        )
        noise = math.hypot(*(m.noise_multiplier / m.sample_rate for m in sites.values()))
        averages[name] = Average(np.asarray(total / people), noise / people)
    return averages
