"""What a model has to beat: a constant, a loudness meter, and a linear probe on the frozen encoder.

All are fitted with no noise and no clipping. They have no privacy, and only their figures are kept.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from threadpoolctl import threadpool_limits

from sottovoce.evaluation.dataset import Outputs
from sottovoce.evaluation.leakage.attributes import fit_quietly
from sottovoce.evaluation.metadata import Metadata, Rows
from sottovoce.evaluation.metrics import Cases, Numbers
from sottovoce.tasks import TASK_RANGES


def baseline_scores(training: Cases, training_db: Numbers, held_out_db: Numbers) -> dict[str, Numbers]:
    """Return each baseline's score for each held-out recording, given each recording's loudness."""
    mean, levels = training.truth.mean(), training.pooled(training_db)
    centred = levels - levels.mean()
    slope = centred @ training.truth / max(centred @ centred, 1e-9)
    line = mean + slope * (held_out_db - levels.mean())
    return {"loudness": line, "constant": np.full(len(line), mean)}


_FREEDOMS = (0.03, 0.3, 3.0, 30.0)  # inverse penalties, where each person has a weight of 1
_PARTS = 3


def linear_heads(
    metadata: Metadata, embeddings: Sequence[np.ndarray], training: Rows, tasks: Sequence[str]
) -> Outputs:
    """Score every recording, for each task whose labels vary among the ``training`` rows."""
    points, scores = np.array([windows.mean(axis=0) for windows in embeddings], np.float64), {}
    for task in tasks:
        shares = metadata.labels(task) / TASK_RANGES[task]
        rows = metadata.labelled(training, [task])
        if len(np.unique(shares[rows])) > 1:
            with threadpool_limits(1):
                weight, bias = _tuned(points[rows], shares[rows], metadata.person[rows])
            scores[task] = [expit(windows @ weight + bias) * TASK_RANGES[task] for windows in embeddings]
    return Outputs.averaged(embeddings, scores)


def _tuned(points: Numbers, shares: Numbers, person: Rows) -> tuple[Numbers, float]:
    """Choose the penalty by leaving out some of the training people."""
    centre, scale = points.mean(axis=0), np.sqrt(points.var(axis=0).mean()) + 1e-9
    points, weights = (points - centre) / scale, 1 / np.bincount(person)[person]
    losses = np.zeros(len(_FREEDOMS))
    if len(np.unique(person)) >= _PARTS:
        for taught, tried in GroupKFold(_PARTS).split(points, groups=person):
            for index, freedom in enumerate(_FREEDOMS):
                weight, bias = _fit(points[taught], shares[taught], weights[taught], freedom)
                logits = points[tried] @ weight + bias
                losses[index] += weights[tried] @ (np.logaddexp(0, logits) - logits * shares[tried])
    weight, bias = _fit(points, shares, weights, _FREEDOMS[losses.argmin()])
    return weight / scale, bias - centre @ weight / scale


def _fit(points: Numbers, shares: Numbers, weights: Numbers, freedom: float) -> tuple[Numbers, float]:
    """A label between 0 and 1 is a positive and a negative case, weighted by it."""
    both, weighted = np.vstack([points, points]), np.concatenate([weights * shares, weights * (1 - shares)])
    head = LogisticRegression(C=freedom, max_iter=60, tol=1e-3)
    fit_quietly(head, both, np.repeat([1, 0], len(points)), sample_weight=weighted + 1e-9)
    return head.coef_[0], float(head.intercept_[0])
