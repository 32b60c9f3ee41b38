"""Learned speaker scoring: two-covariance PLDA (Ioffe, 2006)."""

import numpy as np
from scipy.linalg import eigh

from sottovoce.evaluation.metrics import Numbers
from sottovoce.evaluation.roster import Rows

_FLOOR = 1e-4  # of the mean variance; it keeps columns that move together solvable


class Plda:
    """Finds the directions in which people differ most, next to how much one person varies."""

    def __init__(self, points: Numbers, people: Rows) -> None:
        _, person, counts = np.unique(people, return_inverse=True, return_counts=True)
        self._centre, width = points.mean(axis=0), points.shape[1]
        centred, means = points - self._centre, np.zeros((len(counts), width))
        np.add.at(means, person, centred / counts[person, None])
        spare, freedom = centred - means[person], max(len(points) - len(counts), 1)
        within, doubt = spare.T @ spare / freedom, width / (width + freedom)
        within = (1 - doubt) * within + doubt * np.diag(within.diagonal())
        within += np.eye(width) * (_FLOOR * centred.var(axis=0).mean() + 1e-12)
        between, directions = eigh(means.T @ means / len(means), within)
        kept = max(1, min(width, len(counts) - 1))
        self._between, self._directions = between[-kept:].clip(min=1e-9), directions[:, -kept:]

    def project(self, points: Numbers) -> Numbers:
        """Return the points in those directions, scaled so that one person varies by 1 in each."""
        return (points - self._centre) @ self._directions

    def log_ratios(self, probes: Numbers, models: Numbers, enrolled: float = 1) -> Numbers:
        """Return (probes, models): the log-likelihood ratio that they are one person.

        Each model is the mean of ``enrolled`` points.
        """
        between, probes = self._between, self.project(probes)
        expected = self.project(models) * enrolled * between / (enrolled * between + 1)
        same, other = 1 + between / (enrolled * between + 1), 1 + between
        of_probe = probes**2 @ (1 / other - 1 / same) + np.log(other / same).sum()
        return (of_probe[:, None] + 2 * (probes / same) @ expected.T - expected**2 @ (1 / same)) / 2
