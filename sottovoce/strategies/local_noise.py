"""Each site adds the full noise to its own sum, so its guarantee needs trust in nobody else."""

import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from sottovoce.privacy.masks import Masks
from sottovoce.privacy.randomness import Randomness
from sottovoce.protocol.messages import Arrays, Shapes, SiteCard, array_fault, unflattened
from sottovoce.strategies.aggregation import Aggregation, Average, is_explained
from sottovoce.strategies.plan import mechanism_for


class LocalNoise(Aggregation):
    """A reply is the site's noised mean gradient."""

    def sent(self, card: SiteCard) -> Shapes:
        """Return the tensors that the site trains."""
        return self.trains(card.tasks)

    def reply(self, total: Tensor, card: SiteCard, randomness: Randomness, masks: Masks | None) -> Arrays:
        """Add the noise, and divide by the declared size."""
        mean = mechanism_for(self.stage, self.release, card).release(total, randomness)
        return unflattened(mean, self.sent(card))

    def fault(self, reply: Arrays, card: SiteCard) -> str | None:
        """Check its form, and its norm against what public facts allow."""
        if fault := array_fault(reply, self.sent(card)):
            return fault
        mean = np.concatenate([array.ravel() for array in reply.values()], dtype=np.float64)
        total = mean * (card.size * self.release.sample_rate / self.stage.clip_norm)
        explained = is_explained(total, card.size, self.release.noise_multiplier)
        return None if explained else "it is larger than clipping and noise can explain"

    def average(self, replies: Mapping[SiteCard, Arrays]) -> dict[str, Average]:
        """Average each tensor over the sites that train it, weighted by their declared sizes."""
        cards, averages = sorted(replies, key=lambda card: card.name), {}
        for name in dict.fromkeys(name for card in cards for name in replies[card]):
            sites = [card for card in cards if name in replies[card]]
            people = sum(card.size for card in sites)
            total = sum(replies[c][name].astype(np.float64) * c.size / self.stage.clip_norm for c in sites)
            noise = self.noise_in_sum(len(sites), len(cards)) / self.release.sample_rate
            averages[name] = Average(np.asarray(total / people), noise / people)
        return averages

    def noise_in_sum(self, training: int, sites: int) -> float:
        """Each site that trains the tensor brings the full noise."""
        return math.hypot(*[self.release.noise_multiplier] * training)
