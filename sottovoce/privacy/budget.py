"""What a step costs and whether a cohort can afford it. Nothing here touches a file.

A coordinator may choose each study after seeing the last one's results, and the usual accountants do not
allow for that. A *filter* does: it adds up one cost a step, and stops at a capacity that was fixed in
advance. Both filters here guarantee (epsilon, delta) over a cohort's whole life, for adding or removing one
participant.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache

import numpy as np
from scipy.special import gammaln, logsumexp

from sottovoce.privacy.accounting import Release, epsilon_of, gaussian_epsilon, gaussian_noise

_ORDERS = range(2, 1025)


class Group(StrEnum):
    """Nobody is ever in both groups, so each has the whole cap."""

    TRAINING = "training"
    HELD_OUT = "held_out"


@dataclass(frozen=True, kw_only=True)
class Charge:
    """One release, of one part of one study.

    ``noise_multiplier`` is the least noise that the site itself adds. Where the sites share the noise, their
    sum has ``trusted_noise_multiplier`` as long as at most ``colluders`` other sites give theirs away.
    """

    study: str  # its digest
    name: str
    group: Group
    part: int
    noise_multiplier: float
    sample_rate: float
    seeded: bool
    colluders: int | None = None
    trusted_noise_multiplier: float | None = None

    @property
    def private(self) -> bool:
        """Whether it has noise that nobody can reproduce."""
        return self.noise_multiplier > 0 and not self.seeded


ChargeCounts = Mapping[Charge, int]  # how many times each was charged


@dataclass(frozen=True, kw_only=True)
class Cap:
    """The most that a cohort may ever spend. Test data may also be released with no guarantee.

    ``epsilon`` caps the total that needs no trust. ``trusted_epsilon`` caps the total that holds against the
    coordinator and up to ``colluders`` other sites.
    """

    epsilon: float
    delta: float
    test_data: bool = False
    trusted_epsilon: float | None = None
    colluders: int = 1

    def totals(self, charges: ChargeCounts) -> dict[str, tuple[ChargeCounts, "Cap"]]:
        """Return, under the name of each cap, the charges as it counts them and the cap by itself."""
        totals = {"lifetime epsilon": (charges, self)}
        if self.trusted_epsilon is not None:
            trusted = replace(self, epsilon=self.trusted_epsilon)
            totals["trusted lifetime epsilon"] = (trusted_charges(charges, self.colluders), trusted)
        return totals


@dataclass(frozen=True)
class PrivacyFilter:
    """How costs add up. It is chosen once, since switching after seeing results would void the bound.

    With no order it is the Gaussian filter (Smith and Thakurta, 2022), which is exact for steps on everyone
    and gives no credit for sampling. With one it is the Renyi filter (Feldman and Zrnic, 2021) at that
    order, which credits sampling and is a little loose.
    """

    order: int | None = None

    @classmethod
    def renyi(cls, cap: Cap) -> "PrivacyFilter":
        """Return the Renyi filter that fits the most Gaussian releases under this cap."""
        return cls(max(_ORDERS, key=lambda order: cls(order)._capacity(cap) / order))

    @property
    def name(self) -> str:
        """The word by which a site chooses it."""
        return "renyi" if self.order else "gaussian"

    def share(self, charges: ChargeCounts, group: Group, cap: Cap) -> float:
        """Return how much of a group's budget its private charges take; 1 is all of it."""
        cost = self._cost(charges, group)
        if not cost:
            return 0.0
        capacity = self._capacity(cap)
        return cost / capacity if capacity > 0 else math.inf

    def room(self, charges: ChargeCounts, group: Group, cap: Cap) -> float:
        """Return the epsilon of the largest study with local noise and no sampling that still fits."""
        return min(self._room(counted, group, limit) for counted, limit in cap.totals(charges).values())

    def _room(self, charges: ChargeCounts, group: Group, cap: Cap) -> float:
        left = self._capacity(cap) - self._cost(charges, group)
        if left <= 0 or (is_exposed(charges) and not cap.test_data):
            return 0.0
        precision = 2 * left / self.order if self.order else left
        return math.inf if math.isinf(left) else gaussian_epsilon(precision**-0.5, cap.delta)

    def refusal(self, spent: ChargeCounts, more: ChargeCounts, cap: Cap) -> str | None:
        """Say why these further charges cannot be allowed, or return ``None``."""
        after = Counter(spent) + Counter(more)
        if is_exposed(after) and not cap.test_data:
            return "a release with no noise, or with seeded noise, uses up a cohort's whole budget"
        for group in sorted({charge.group for charge in more}):
            for name, (counted, limit) in cap.totals(after).items():
                if self.share(counted, group, limit) > 1:
                    people = group.replace("_", "-")
                    return f"it would take the {people} participants past their {name} of {limit.epsilon:g}"
        return None

    def _cost(self, charges: ChargeCounts, group: Group) -> float:
        """Return the sum of the steps' precisions (1 / noise squared), or of their Renyi divergences."""
        return math.fsum(
            steps * _step_cost(charge.noise_multiplier, charge.sample_rate, self.order)
            for charge, steps in charges.items()
            if charge.group == group and charge.private
        )

    def _capacity(self, cap: Cap) -> float:
        """Return the largest cost that stays within the cap."""
        if math.isinf(cap.epsilon):
            return math.inf
        if self.order is None:
            return gaussian_noise(cap.epsilon, cap.delta) ** -2
        # From Renyi DP to (epsilon, delta), by Canonne, Kamath and Steinke (2020).
        return cap.epsilon - math.log1p(-1 / self.order) + math.log(cap.delta * self.order) / (self.order - 1)


def is_exposed(charges: ChargeCounts) -> bool:
    """Say whether anything was released with no guarantee."""
    return not all(charge.private for charge in charges)


def shares_noise(charges: ChargeCounts) -> bool:
    """Say whether any release relied on other sites' noise."""
    return any(charge.colluders for charge in charges)


def trusted_charges(charges: ChargeCounts, colluders: int = 1, sites: int = 1) -> Counter[Charge]:
    """Return the charges as they count against a coordinator with so many colluding sites.

    A charge that allowed for fewer colluders counts with the site's noise alone.

    Args:
        sites: How many such sites a person attends. They are in each local release once for each site, but
            they move one shared sum that many times as far.
    """
    counted: Counter[Charge] = Counter()
    if not sites:
        return counted
    for charge, steps in charges.items():
        if charge.trusted_noise_multiplier and (charge.colluders or 0) >= colluders:
            rate = charge.sample_rate
            if sites > 1:
                rate = 1 - (1 - rate) ** sites  # the chance of being sampled at any of them
            noise = charge.trusted_noise_multiplier / sites
            counted[replace(charge, noise_multiplier=noise, sample_rate=rate)] += steps
        else:
            counted[charge] += steps * sites
    return +counted


def releases_in(charges: ChargeCounts, group: Group) -> tuple[Release, ...]:
    """Return a group's charges in the form that an accountant takes."""
    return tuple(
        Release(noise_multiplier=charge.noise_multiplier, sample_rate=charge.sample_rate, steps=steps)
        for charge, steps in charges.items()
        if charge.group == group
    )


def epsilon_spent(charges: ChargeCounts, group: Group, delta: float, sites: int = 1) -> float:
    """Return the epsilon of a group's charges, taken as one plan, for someone at this many such sites."""
    repeated = {charge: steps * sites for charge, steps in charges.items() if charge.group == group}
    return math.inf if is_exposed(repeated) else epsilon_of(releases_in(repeated, group), delta)


@cache
def _step_cost(noise: float, rate: float, order: int | None) -> float:
    if order is None:
        return noise**-2
    if rate == 1:
        return order / (2 * noise**2)
    # The sampled Gaussian's Renyi divergence at a whole order (Mironov, Talwar and Zhang, 2019).
    drawn = np.arange(order + 1)
    log_ways = gammaln(order + 1) - gammaln(drawn + 1) - gammaln(order - drawn + 1)
    log_chance = drawn * math.log(rate) + (order - drawn) * math.log1p(-rate)
    log_moment = drawn * (drawn - 1) / (2 * noise**2)
    return float(logsumexp(log_ways + log_chance + log_moment)) / (order - 1)
