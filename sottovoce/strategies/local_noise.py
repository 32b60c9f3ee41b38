"""Each site adds the full noise to its own sum, so its guarantee needs trust in nobody else."""

import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from sottovoce.privacy.randomness import Randomness
from sottovoce.protocol.messages import Arrays, Shapes, SiteCard, array_fault, unflattened
from sottovoce.strategies.aggregation import Aggregation, Average
from sottovoce.strategies.plan import mechanism_for

_PEOPLE_OVER_DECLARED = 2  # a site may hold more people than it declared
_NOISE_DEVIATIONS = 8


class LocalNoise(Aggregation):
    """A reply is the site's noised mean gradient."""

    def reply(self, total: Tensor, card: SiteCard, shapes: Shapes, randomness: Randomness) -> Arrays:
        """Add the noise, and divide by the declared size."""
        return unflattened(mechanism_for(self.stage, self.release, card).release(total, randomness), shapes)

    def fault(self, reply: Arrays, card: SiteCard, shapes: Shapes) -> str | None:
        """Check its form, and its norm against what public facts allow."""
        if fault := array_fault(reply, shapes):
            return fault
        values = np.concatenate([array.ravel() for array in reply.values()], dtype=np.float64)
        noise = self.release.noise_multiplier * (math.sqrt(len(values)) + _NOISE_DEVIATIONS)
        largest = (
            self.stage.clip_norm * (_PEOPLE_OVER_DECLARED + noise / card.size) / self.release.sample_rate
        )
        return (
            "it is larger than clipping and noise can explain" if np.linalg.norm(values) > largest else None
        )

    def average(self, replies: Mapping[SiteCard, Arrays]) -> dict[str, Average]:
        """Average each tensor over the sites that train it, weighted by their declared sizes."""
        cards, averages = sorted(replies, key=lambda card: card.name), {}
        for name in dict.fromkeys(name for card in cards for name in replies[card]):
            sites = [card for card in cards if name in replies[card]]
            people = sum(card.size for card in sites)
            total = sum(replies[c][name].astype(np.float64) * c.size / self.stage.clip_norm for c in sites)
            noise = math.hypot(*[self.release.noise_multiplier / self.release.sample_rate] * len(sites))
            averages[name] = Average(np.asarray(total / people), noise / people)
        return averages
