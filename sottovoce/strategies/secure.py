"""Secure aggregation with distributed noise: each site adds a share, and only the sum can be read.

Guarantee: the sum holds the study's full noise even without the shares of ``privacy.colluders`` sites, and
each reply holds the share that its ledger records even without its masks. The unit is one participant.

Not covered: one site can shift the sum unseen or waste a round, and nothing proves that a peer adds noise.
"""

import math
from collections.abc import Mapping

import numpy as np

from sottovoce.privacy.masks import Masks, decoded, encoded, shares_trusted
from sottovoce.privacy.randomness import Randomness
from sottovoce.protocol.messages import Arrays, Shapes, SiteCard, array_fault, unflattened
from sottovoce.strategies.aggregation import Aggregation, UnusableSumError
from sottovoce.strategies.releases.base import NoisedSum


class SecureAggregation(Aggregation):
    """A reply is the site's clipped sum and its share of the noise, as masked integers."""

    def sent(self, card: SiteCard) -> Shapes:
        """Return every tensor of the release. Other sites' people need this site's noise on theirs."""
        return self.shapes_for(None)

    def reply(self, total: np.ndarray, card: SiteCard, randomness: Randomness, masks: Masks | None) -> Arrays:
        """Add the share to the sum, never to a mean, then round it and mask it."""
        if masks is None:
            raise ValueError("A share of the noise never leaves a site unmasked.")
        values = self._in_bounds(total, card)
        values += self._noise(len(values), len(masks.roster), randomness)
        return unflattened(masks.applied(encoded(values)), self.sent(card))

    def fault(self, reply: Arrays, card: SiteCard) -> str | None:
        """Check the reply's form. Under its masks, any value is as likely as another."""
        return array_fault(reply, self.sent(card), np.uint64)

    def combine(self, replies: Mapping[SiteCard, Arrays]) -> dict[str, NoisedSum]:
        """Add up a whole roster's replies, so that the masks cancel."""
        if not replies:
            return {}
        shapes = self.shapes_for(None)
        noise = self.noise_in_sum(len(replies), len(replies))
        rows = (np.concatenate([reply[name] for name in shapes], axis=None) for reply in replies.values())
        total = decoded(sum(rows, np.zeros(1, np.uint64)))
        if not self.is_explained(total, sum(card.size for card in replies), noise):
            raise UnusableSumError("the sum is larger than clipping and noise can explain")
        sums = {}
        for name, values in unflattened(total, shapes).items():
            declared = sum(card.size for card in replies if name in self.shapes_for(card.tasks))
            if declared:
                sums[name] = NoisedSum(values, noise, self.part.release.sample_rate * declared)
        return sums

    def noise_in_sum(self, contributing: int, sites: int) -> float:
        """Return the noise in a sum to which every site of the round has added its share."""
        return self._share(sites) * math.sqrt(sites)

    def _share(self, sites: int) -> float:
        """Return the deviation of one site's noise, so that the honest sites' add up to the full noise."""
        colluders = self.part.release.study.privacy.colluders
        return self.part.noise_multiplier / math.sqrt(shares_trusted(sites, colluders))

    def _noise(self, count: int, sites: int, randomness: Randomness) -> np.ndarray:
        return randomness.normal(count) * self._share(sites)

    def _in_bounds(self, total: np.ndarray, card: SiteCard) -> np.ndarray:
        """Lay the sum out over the whole release, with zeros for the tensors of other sites."""
        own = self.shapes_for(card.tasks)
        parts = unflattened(total, own) if own else {}
        laid_out = [parts.get(name, np.zeros(shape)) for name, shape in self.sent(card).items()]
        return np.concatenate(laid_out, axis=None, dtype=np.float64) / self.bound
