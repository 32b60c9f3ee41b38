"""From noise to epsilon and back, for releases that were planned in advance.

Steps on everyone compose into one Gaussian release, whose epsilon is known exactly (Balle and Wang, 2018).
Sampled steps go through the PRV accountant (Gopi, Lee and Wutschitz, 2021).
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

ACCOUNTANT = "Exact Gaussian composition; the PRV accountant (Opacus) where participants are sampled."
_MARGIN = 1e-6  # keeps a root finder's error and rounding on the safe side
_TOLERANCE = 0.002  # how far under the asked epsilon a calibrated study may land, as a share of it


@dataclass(frozen=True, kw_only=True)
class Release:
    """Some steps of the Gaussian mechanism, each on a Poisson sample of participants."""

    noise_multiplier: float
    sample_rate: float
    steps: int


@dataclass(frozen=True, kw_only=True)
class Spending:
    """Some steps that are still to be given their noise. Only the ratio between shares matters."""

    share: float
    sample_rate: float
    steps: int


def epsilon_of(releases: Sequence[Release], delta: float) -> float:
    """Return an upper bound on the epsilon of all these releases together.

    It holds for adding or removing one participant whose contribution to each step is clipped.
    """
    made = tuple(release for release in releases if release.steps)
    if any(release.noise_multiplier == 0 for release in made):
        return math.inf
    return _epsilon_of(made, delta) if made else 0.0


def calibrate(plan: Sequence[Spending], *, epsilon: float, delta: float) -> tuple[Release, ...]:
    """Return the least noise for each part of the plan that keeps the whole within ``epsilon``."""
    if math.isinf(epsilon):
        return _with_noise(plan, 0.0)
    return _calibrate(tuple(plan), epsilon, delta)


@cache
def gaussian_noise(epsilon: float, delta: float) -> float:
    """Return the noise multiplier at which one release on everyone costs exactly ``epsilon``."""
    return float(brentq(lambda noise: _gaussian_delta(epsilon, noise) - delta, 1e-3, 1e12))


def gaussian_epsilon(noise: float, delta: float) -> float:
    """Return the epsilon of one release on everyone."""
    if _gaussian_delta(0, noise) <= delta:
        return 0.0
    upper_limit = 1 / noise**2 + 10 / noise
    return float(brentq(lambda epsilon: _gaussian_delta(epsilon, noise) - delta, 0, upper_limit)) + 1e-10


@cache
def _calibrate(plan: tuple[Spending, ...], epsilon: float, delta: float) -> tuple[Release, ...]:
    def spent(noise: float) -> float:
        return epsilon_of(_with_noise(plan, noise), delta)

    low = gaussian_noise(epsilon, delta)
    if all(part.sample_rate == 1 for part in plan):
        return _with_noise(plan, low * (1 + _MARGIN))
    # Sampling only raises the noise that a whole run needs, so the unsampled answer is a lower limit.
    # The search still starts high, because the accountant is slow where there is very little noise.
    high = max(low * 1.02, 0.7 / min(part.noise_multiplier for part in _with_noise(plan, 1.0)))
    while spent(high) > epsilon:
        low = high
        high *= 1.5
    while spent(high) < epsilon * (1 - _TOLERANCE) and high > low * 1.0001:
        guess = max(math.sqrt(low * high), high * 0.7)
        if spent(guess) > epsilon:
            low = guess
        else:
            high = guess
    return _with_noise(plan, high)


def _with_noise(plan: Sequence[Spending], noise: float) -> tuple[Release, ...]:
    """Share out the noise of a whole run. Without sampling, the squares of 1 / noise add up exactly."""
    total = sum(part.share for part in plan)
    return tuple(
        Release(
            noise_multiplier=noise * part.sample_rate * math.sqrt(part.steps * total / part.share),
            sample_rate=part.sample_rate,
            steps=part.steps,
        )
        for part in plan
    )


def _gaussian_delta(epsilon: float, noise: float) -> float:
    """Return the exact delta of one Gaussian release (Balle and Wang, 2018)."""
    centre = -epsilon * noise
    half = 0.5 / noise
    return float(ndtr(centre + half) - math.exp(epsilon + log_ndtr(centre - half)))


@cache
def _epsilon_of(releases: tuple[Release, ...], delta: float) -> float:
    sampled = [(r.noise_multiplier, r.sample_rate, r.steps) for r in releases if r.sample_rate < 1]
    precision = sum(r.steps / r.noise_multiplier**2 for r in releases if r.sample_rate == 1)
    if not sampled:
        return gaussian_epsilon(precision**-0.5, delta)

    from opacus.accountants import PRVAccountant  # it takes seconds to import

    accountant = PRVAccountant()
    accountant.history = sampled
    if precision:  # the steps on everyone are one Gaussian release
        accountant.history.append((precision**-0.5, 1.0, 1))
    rough_epsilon = 3 * math.sqrt(sum(r.steps * (r.sample_rate / r.noise_multiplier) ** 2 for r in releases))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # log(0) at a sample rate of 1, and advice meant for the RDP bound
        return float(accountant.get_epsilon(delta, eps_error=max(rough_epsilon * 0.003, 1e-5)))
