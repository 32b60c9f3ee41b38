"""DeID and the gain of voice distinctiveness, G_VD, from voice similarity matrices.

DeID scores one network's outputs against another's, so two networks that hide nothing can reach 100%. The
control shows that: it is as unprotected as the original, and differs only in its seed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from sottovoce.evaluation.leakage.attributes import fit_quietly, logistic
from sottovoce.evaluation.leakage.plda import Plda
from sottovoce.evaluation.leakage.views import (
    OBSERVATIONS,
    Split,
    View,
    bags_apart,
    bags_to_learn_from,
    first_rows,
)
from sottovoce.evaluation.metrics import Numbers
from sottovoce.evaluation.roster import Roster, Rows
from sottovoce.runtime.codes import STATE_VALUES

_MOST_A_PERSON, _MOST_POINTS = 12, 300
_LEAST_DOMINANCE = 1e-4


def voice_similarity(
    code: View, embeddings: Sequence[np.ndarray], roster: Roster, split: Split
) -> dict[str, dict[str, Any]]:
    """Return DeID and G_VD by observation, for the code and for the control.

    The original is the encoder's output under a random float state head, and the control under another.
    """
    shape = (embeddings[0].shape[1], max(STATE_VALUES, code.width))
    heads = [np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in (0, 1)]
    original, control = (View([own @ head for own in embeddings]) for head in heads)
    found = {}
    for observation in OBSERVATIONS:
        taught = bags_to_learn_from(roster, split.known, observation)
        tried = bags_apart(roster, split.unseen, observation, _MOST_A_PERSON)[:_MOST_POINTS]
        people = roster.person[first_rows(taught)], roster.person[first_rows(tried)]
        before, *others = (
            (view.points(observation, taught), view.points(observation, tried))
            for view in (original, code, control)
        )
        own, other_seed = (de_identification(before, after, people) for after in others)
        found[observation] = own | {"control": other_seed}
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
    taught, tried = (np.pad((own - centre) / scale, ((0, 0), (0, width - own.shape[1]))) for own in points)
    return taught, tried


def _dominance(scores: Numbers, people: Rows) -> float:
    """How far the matrix's diagonal stands out, once scores are calibrated to log-likelihood ratios."""
    members = (people[:, None] == np.unique(people)).astype(np.float64)
    pairs, same = ~np.eye(len(people), dtype=bool), people[:, None] == people
    calibration = fit_quietly(logistic(), scores[pairs][:, None], same[pairs])
    ratios = calibration.decision_function(scores.reshape(-1, 1)).reshape(scores.shape) * pairs
    matrix = expit(members.T @ ratios @ members / (members.T @ pairs @ members).clip(min=1))
    return float(abs(matrix.diagonal().mean() - matrix[~np.eye(len(matrix), dtype=bool)].mean()))
