"""A figure with its uncertainty, from resampling people: recordings of one person are not independent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from sottovoce.evaluation.metrics import Numbers

DRAWS = 1000
FEWEST_PEOPLE = 4  # behind any interval, subgroup, grid cell or attack
_TAILS = (0.025, 0.975)
_LEAST_SHARE_DEFINED = 0.8
FALSE_ALARM_RATE = 0.01  # low, because one report tries a dozen attacks


class NotMeasurableError(Exception):
    """The data cannot give this figure. The message is the reason, and goes in the report."""


def require_people(count: int, who: str) -> None:
    """Raise unless there are enough people for a figure that neither misleads nor singles anyone out."""
    if count < FEWEST_PEOPLE:
        raise NotMeasurableError(f"there are fewer than {FEWEST_PEOPLE} {who}")


@lru_cache(maxsize=2)
def resamplings(people: int) -> Numbers:
    """Return (1 + DRAWS, people): how often each person counts, as observed and then in each resampling.

    The same number of people always gets the same draws, so estimates on the same people are paired.
    """
    drawn = np.random.default_rng(people).multinomial(people, np.full(people, 1 / people), DRAWS)
    weights = np.vstack([np.ones(people), drawn])
    weights.flags.writeable = False
    return weights


def shuffles(labels: np.ndarray) -> np.ndarray:
    """Return (DRAWS, people): the people's labels permuted at random."""
    return np.random.default_rng(0).permuted(np.tile(labels, (DRAWS, 1)), axis=1)


@dataclass(frozen=True, eq=False)
class Estimate:
    """A figure under each row of ``resamplings``, and NaN where it has no value."""

    values: Numbers

    @property
    def value(self) -> float | None:
        """The figure as observed."""
        return float(self.values[0]) if np.isfinite(self.values[0]) else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% percentile interval, unless too many resamplings have no figure.

        Resampling biases some figures, so the interval is widened if it would leave out the one observed.
        """
        drawn = self._drawn()
        if self.value is None or len(drawn) < _LEAST_SHARE_DEFINED * DRAWS:
            return None
        low, high = np.quantile(drawn, _TAILS).tolist()
        return min(low, self.value), max(high, self.value)

    def exceeds(self, level: float) -> bool:
        """Say whether the whole interval is above ``level``."""
        return (interval := self.interval) is not None and interval[0] > level

    def against(self, other: "Estimate") -> dict[str, float | None]:
        """Return this figure less another on the same people, with a two-sided bootstrap p-value."""
        difference = Estimate(self.values - other.values)
        drawn = difference._drawn()
        p = 2 * (1 + min((drawn <= 0).sum(), (drawn >= 0).sum())) / (1 + len(drawn))
        return difference.as_json() | {"p": min(1.0, float(p)) if difference.interval else None}

    def as_json(self) -> dict[str, float | None]:
        """Return ``value``, ``low`` and ``high``."""
        low, high = self.interval or (None, None)
        return {"value": self.value, "low": low, "high": high}

    def _drawn(self) -> Numbers:
        return self.values[1:][np.isfinite(self.values[1:])]


@dataclass(frozen=True, eq=False)
class Strongest(Estimate):
    """The best attacker's figure. It keeps the others', so that the pick can be made again over folds."""

    among: Mapping[str, Estimate]


def strongest(estimates: Mapping[str, Estimate], *, lower_is_stronger: bool = False) -> dict[str, Any]:
    """Return the best attacker's name and estimate, and what each one reached."""
    each = {name: float(estimate.values[0]) for name, estimate in estimates.items()}
    best = (min if lower_is_stronger else max)(each, key=each.__getitem__)
    return {"figure": Strongest(estimates[best].values, estimates), "attacker": best, "attackers": each}


def permutation_test(estimates: Mapping[str, Estimate], shuffled: Sequence[Numbers]) -> dict[str, Any]:
    """Return the best attacker, and whether it beats what the best of them reaches on ``shuffled`` labels."""
    best, luck = strongest(estimates), float(np.quantile(np.max(shuffled, axis=0), 1 - FALSE_ALARM_RATE))
    return best | {"luck": luck, "found": best["figure"].value > luck + 1e-9}


def as_json(data: Any) -> Any:
    """Return nested results with every ``Estimate`` written out."""
    if isinstance(data, dict):
        return {key: as_json(value) for key, value in data.items()}
    if isinstance(data, list):
        return [as_json(value) for value in data]
    return data.as_json() if isinstance(data, Estimate) else data
