"""Secure aggregation with distributed noise: each site adds a share, and only the sum can be read.

Guarantee: the sum holds the study's full noise even without the shares of ``privacy.colluders`` sites, and
each reply holds the share that its ledger records even without its masks. The unit is one participant.

Not covered: one site can shift the sum unseen or waste a round, and nothing proves that a peer adds noise.
"""

import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from sottovoce.privacy.masks import Masks, decoded, encoded, shares_trusted
from sottovoce.privacy.randomness import Randomness
from sottovoce.protocol.messages import Arrays, Shapes, SiteCard, SiteKeys, array_fault, unflattened
from sottovoce.strategies.aggregation import Aggregation, Average, UnusableSumError, is_explained


class SecureAggregation(Aggregation):
    """A reply is the site's clipped sum and its share of the noise, as masked integers."""

    def sent(self, card: SiteCard) -> Shapes:
        """Return every tensor of the stage. Other sites' people need this site's noise on their heads."""
        return self.trains(None)

    def reply(self, total: Tensor, card: SiteCard, randomness: Randomness, masks: Masks | None) -> Arrays:
        """Add the share to the sum, never to a mean, then round it and mask it."""
        if masks is None:
            raise ValueError("A share of the noise never leaves a site unmasked.")
        values = self._in_clip_norms(total, card)
        values += self._noise(len(values), len(masks.roster), randomness)
        return unflattened(masks.applied(encoded(values)), self.sent(card))

    def fault(self, reply: Arrays, card: SiteCard) -> str | None:
        """Check its form. Under its masks, any value is as likely as another."""
        return array_fault(reply, self.sent(card), np.uint64)

    def average(self, replies: Mapping[SiteCard, Arrays]) -> dict[str, Average]:
        """Add up a whole roster's replies. Divide each tensor by the people of the sites that train it."""
        if not replies:
            return {}
        shapes, noise = self.trains(None), self.noise_in_sum(len(replies), len(replies))
        rows = (np.concatenate([reply[name] for name in shapes], axis=None) for reply in replies.values())
        total = decoded(sum(rows, np.zeros(1, np.uint64)))
        if not is_explained(total, sum(card.size for card in replies), noise):
            raise UnusableSumError("the sum is larger than clipping and noise can explain")
        trained, averages = {card: self.trains(card.tasks) for card in replies}, {}
        for name, values in unflattened(total, shapes).items():
            if people := self.release.sample_rate * sum(c.size for c in replies if name in trained[c]):
                averages[name] = Average(np.asarray(values / np.float64(people)), noise / people)
        return averages

    def noise_in_sum(self, training: int, sites: int) -> float:
        """Every site of the round adds its share to every tensor."""
        return self._share(sites) * math.sqrt(sites)

    def _share(self, sites: int) -> float:
        return self.release.noise_multiplier / math.sqrt(shares_trusted(sites, self.privacy.colluders))

    def _noise(self, count: int, sites: int, randomness: Randomness) -> np.ndarray:
        return randomness.normal(count) * self._share(sites)

    def _in_clip_norms(self, total: Tensor, card: SiteCard) -> np.ndarray:
        """Lay the sum out over the whole stage, with zeros for the tensors that this site does not train."""
        trained = self.trains(card.tasks)
        parts = unflattened(total.numpy(), trained) if trained else {}
        laid_out = [parts.get(name, np.zeros(shape)) for name, shape in self.sent(card).items()]
        return np.concatenate(laid_out, axis=None, dtype=np.float64) / self.stage.clip_norm


def agreed_roster(
    declared: Mapping[str, SiteKeys], sizes: Mapping[str, int], largest: int
) -> tuple[dict[str, str], dict[str, str]]:
    """At the coordinator: choose sites that have all pinned each other, so that no refusal wastes a round.

    Returns:
        The public key of each site in the roster, and why each other site is left out.
    """
    sites, left_out = sorted(declared), {}

    def strangers(site: str) -> list[str]:
        one = declared[site]
        return [
            name
            for name in sites
            if name != site
            and not (
                one.key != (other := declared[name]).key and one.key in other.peers and other.key in one.peers
            )
        ]

    while sites:
        site = max(sites, key=lambda name: (len(strangers(name)), -sizes[name], name))
        if names := ", ".join(strangers(site)):
            left_out[site] = f"it and {names} have not both pinned each other's keys with sottovoce site pin"
        elif len(sites) > largest:
            left_out[site] = f"the study's largest_roster of {largest} is full"
        else:
            break
        sites.remove(site)
    return {site: declared[site].key for site in sites}, left_out
