"""A linear head on a frozen public encoder, fitted with no noise and no clipping.

It is what a site could make alone, or the sites could make by pooling their recordings. It has no privacy,
and only its figures are kept.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from threadpoolctl import threadpool_limits

from sottovoce.evaluation.leakage.attributes import fit_quietly
from sottovoce.evaluation.listening import Outputs
from sottovoce.evaluation.metrics import Numbers
from sottovoce.evaluation.roster import Roster, Rows
from sottovoce.tasks import TASK_RANGES

_FREEDOMS = (0.03, 0.3, 3.0, 30.0)  # inverse penalties, where each person has a weight of 1
_PARTS = 3


def linear_heads(
    roster: Roster, embeddings: Sequence[np.ndarray], training: Rows, tasks: Sequence[str]
) -> Outputs:
    """Score every recording, for each task whose labels vary among the ``training`` rows."""
    points, scores = np.array([own.mean(axis=0) for own in embeddings], np.float64), {}
    for task in tasks:
        shares = roster.labels(task) / TASK_RANGES[task]
        rows = roster.labelled(training, [task])
        if len(np.unique(shares[rows])) > 1:
            with threadpool_limits(1):
                weight, bias = _tuned(points[rows], shares[rows], roster.person[rows])
            scores[task] = [expit(own @ weight + bias) * TASK_RANGES[task] for own in embeddings]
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
