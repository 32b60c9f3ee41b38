"""How many bits a code holds, and how many of them are about the speaker."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import digamma
from scipy.stats import entropy

from sottovoce.evaluation.leakage.views import View, bags_apart, first_rows
from sottovoce.evaluation.metrics import Numbers
from sottovoce.evaluation.roster import Roster, Rows

_NEIGHBOURS = 3
_MOST_POINTS = 1200


def code_entropy_bits(codes: Sequence[np.ndarray]) -> float:
    """Return the entropy of the codes that were seen. It cannot exceed the logarithm of their number."""
    return float(entropy(np.unique(np.concatenate(codes), axis=0, return_counts=True)[1], base=2))


def speaker_information_bits(view: View, roster: Roster, rows: Rows, observation: str) -> float:
    """Return what one observation says about which of these people is speaking."""
    bags = bags_apart(roster, rows, observation, max(2, _MOST_POINTS // roster.people(rows)))
    return mutual_information_bits(view.points(observation, bags), roster.person[first_rows(bags)])


def mutual_information_bits(points: Numbers, labels: Rows) -> float:
    """Return the nearest-neighbour estimate of Ross (2014). Every label must occur at least twice."""
    jitter = np.random.default_rng(0).normal(0, 1e-6, points.shape)  # integer codes tie
    scaled = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-9) + jitter
    distances, same = cdist(scaled, scaled), labels[:, None] == labels
    np.fill_diagonal(distances, np.inf)
    sizes = same.sum(axis=1)
    neighbours = np.minimum(_NEIGHBOURS, sizes - 1)
    reach = np.sort(np.where(same, distances, np.inf), axis=1)[np.arange(len(labels)), neighbours - 1]
    within = (distances <= reach[:, None]).sum(axis=1)
    nats = digamma(len(labels)) + np.mean(digamma(neighbours) - digamma(sizes) - digamma(within))
    return max(0.0, float(nats / np.log(2)))
