"""Two-covariance PLDA (Ioffe, 2006), and the voice similarity metrics that it scores: DeID and G_VD.

DeID scores one network's outputs against another's, so two networks that hide nothing can reach 100%. The
control shows that: it is as unprotected as the original, and differs only in its seed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import eigh
from scipy.special import expit

from sottovoce.evaluation.leakage.attributes import fit_quietly, logistic
from sottovoce.evaluation.leakage.views import OBSERVATIONS, View, bags_apart, bags_to_learn_from, first_rows
from sottovoce.evaluation.metadata import Metadata, Rows, Split
from sottovoce.evaluation.metrics import Numbers
from sottovoce.runtime.codes import STATE_VALUES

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


_MOST_A_PERSON, _MOST_POINTS = 12, 300
_LEAST_DOMINANCE = 1e-4


def voice_similarity(
    code: View, embeddings: Sequence[np.ndarray], metadata: Metadata, split: Split
) -> dict[str, dict[str, Any]]:
    """Return DeID and G_VD by observation, for the code and for the control.

    The original is the encoder's output under a random float state head, and the control under another.
    """
    shape = (embeddings[0].shape[1], max(STATE_VALUES, code.width))
    heads = [np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in (0, 1)]
    original, control = (View([windows @ head for windows in embeddings]) for head in heads)
    found = {}
    for observation in OBSERVATIONS:
        taught = bags_to_learn_from(metadata, split.known, observation)
        tried = bags_apart(metadata, split.unseen, observation, _MOST_A_PERSON)[:_MOST_POINTS]
        people = metadata.person[first_rows(taught)], metadata.person[first_rows(tried)]
        before, *others = (
            (view.points(observation, taught), view.points(observation, tried))
            for view in (original, code, control)
        )
        protected, other_seed = (de_identification(before, after, people) for after in others)
        found[observation] = protected | {"control": other_seed}
    return found


def de_identification(
    original: tuple[Numbers, Numbers], protected: tuple[Numbers, Numbers], people: tuple[Rows, Rows]
) -> dict[str, float | None]:
    """Each argument is a pair: what the scoring is learnt from, and what it is tried on."""
    width = max(original[0].shape[1], protected[0].shape[1])
    original, protected = _comparable(original, width), _comparable(protected, width)
    scoring, refitted = Plda(original[0], people[0]), Plda(protected[0], people[0])
    before = _dominance(scoring.log_ratios(original[1], original[1]), people[1])
    if before < _LEAST_DOMINANCE:
        return {"deid": None, "gvd_db": None}
    across = _dominance(scoring.log_ratios(protected[1], original[1]), people[1])
    after = _dominance(refitted.log_ratios(protected[1], protected[1]), people[1])
    return {
        "deid": 1 - across / before,
        "gvd_db": float(10 * np.log10(max(after, _LEAST_DOMINANCE) / before)),
    }


def _comparable(points: tuple[Numbers, Numbers], width: int) -> tuple[Numbers, Numbers]:
    centre, scale = points[0].mean(axis=0), np.sqrt(points[0].var(axis=0).mean()) + 1e-9
    taught, tried = (np.pad((part - centre) / scale, ((0, 0), (0, width - part.shape[1]))) for part in points)
    return taught, tried


def _dominance(scores: Numbers, people: Rows) -> float:
    """How far the matrix's diagonal stands out, once scores are calibrated to log-likelihood ratios."""
    members = (people[:, None] == np.unique(people)).astype(np.float64)
    pairs, same = ~np.eye(len(people), dtype=bool), people[:, None] == people
    calibration = fit_quietly(logistic(), scores[pairs][:, None], same[pairs])
    ratios = calibration.decision_function(scores.reshape(-1, 1)).reshape(scores.shape) * pairs
    matrix = expit(members.T @ ratios @ members / (members.T @ pairs @ members).clip(min=1))
    return float(abs(matrix.diagonal().mean() - matrix[~np.eye(len(matrix), dtype=bool)].mean()))
