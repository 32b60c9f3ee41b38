"""Each site adds the full noise to its own sum, so its guarantee needs trust in nobody else."""

import math
from collections.abc import Mapping

import numpy as np

from sottovoce.privacy.masks import Masks
from sottovoce.privacy.randomness import Randomness
from sottovoce.protocol.messages import Arrays, Shapes, SiteCard, array_fault, unflattened
from sottovoce.strategies.aggregation import Aggregation
from sottovoce.strategies.releases.base import NoisedSum


class LocalNoise(Aggregation):
    """A reply is the site's noised sum or, for gradients, its noised mean."""

    def sent(self, card: SiteCard) -> Shapes:
        """Return the tensors that the site adds to."""
        return self.shapes_for(card.tasks)

    def reply(self, total: np.ndarray, card: SiteCard, randomness: Randomness, masks: Masks | None) -> Arrays:
        """Add the noise. Any divisor is a declared constant, and never the true number of people."""
        noised = total + self._noise(len(total), randomness)
        return unflattened((noised / self._divisor(card)).astype(np.float32), self.sent(card))

    def fault(self, reply: Arrays, card: SiteCard) -> str | None:
        """Check the reply's form, and its length against what public facts allow."""
        fault = array_fault(reply, self.sent(card))
        if fault:
            return fault
        total = self._in_bounds(np.concatenate(list(reply.values()), axis=None), card)
        if self.is_explained(total, card.size, self.part.noise_multiplier):
            return None
        return "it is larger than clipping and noise can explain"

    def combine(self, replies: Mapping[SiteCard, Arrays]) -> dict[str, NoisedSum]:
        """Add up each tensor over the sites that send it."""
        cards = sorted(replies, key=lambda card: card.name)
        sums = {}
        for name in dict.fromkeys(name for card in cards for name in replies[card]):
            sites = [card for card in cards if name in replies[card]]
            sums[name] = NoisedSum(
                total=np.sum([self._in_bounds(replies[card][name], card) for card in sites], axis=0),
                noise=self.noise_in_sum(len(sites), len(cards)),
                people=self.part.release.sample_rate * sum(card.size for card in sites),
            )
        return sums

    def noise_in_sum(self, contributing: int, sites: int) -> float:
        """Return the noise in a sum to which each site that sends the tensor brings the full noise."""
        return self.part.noise_multiplier * math.sqrt(contributing)

    def _noise(self, count: int, randomness: Randomness) -> np.ndarray | float:
        if not self.part.noise_multiplier:
            return 0.0
        return randomness.normal(count) * (self.part.noise_multiplier * self.bound)

    def _divisor(self, card: SiteCard) -> float:
        release = self.part.release
        return release.sample_rate * card.size if release.sent_as_mean else 1.0

    def _in_bounds(self, sent: np.ndarray, card: SiteCard) -> np.ndarray:
        return sent.astype(np.float64) * (self._divisor(card) / self.bound)
