"""What a model has to beat: a constant, a loudness meter, an attribute, and a linear probe on the encoder.

All are fitted with no noise and no clipping. They have no privacy, and only their figures are kept.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from threadpoolctl import threadpool_limits

from sottovoce.evaluation.dataset import Outputs
from sottovoce.evaluation.leakage.attributes import fit_quietly
from sottovoce.evaluation.metadata import Metadata, Rows
from sottovoce.evaluation.metrics import Numbers, shares_of
from sottovoce.tasks import Task

_INVERSE_PENALTIES = (0.03, 0.3, 3.0, 30.0)  # where each person has a weight of 1
_FOLDS = 3
_NEVER = -30.0  # the logit of a class that no training recording has


def baseline_scores(
    metadata: Metadata, name: str, loudness_db: Numbers, training: Rows
) -> dict[str, Numbers]:
    """Return the loudness meter's and the constant's score for every recording."""
    cases, task = metadata.take(training).cases(name), metadata.tasks[name]
    if task.kind == "classes":
        prior = np.tile(shares_of(task, cases.truth).mean(axis=0), (len(loudness_db), 1))
        probe = fit_probe(metadata, name, loudness_db[:, None], training)
        return {"loudness": probe(loudness_db[:, None]) if probe else prior, "constant": prior}
    mean, levels = cases.truth.mean(), cases.pooled(loudness_db[training])
    centred = levels - levels.mean()
    slope = centred @ cases.truth / max(centred @ centred, 1e-9)
    return {
        "loudness": mean + slope * (loudness_db - levels.mean()),
        "constant": np.full(len(loudness_db), mean),
    }


def attribute_scores(metadata: Metadata, task: str, training: Rows) -> dict[str, Numbers]:
    """Return every recording's score from each attribute alone, with no audio. It shows a confound."""
    scores = {}
    for name, groups in metadata.attributes.items():
        if name == "age" and len(known := np.unique(metadata.years[training][groups[training] != ""])) > 1:
            points = np.nan_to_num((metadata.years - known.mean()) / known.std())[:, None] ** [1, 2]
        elif len(known := np.setdiff1d(groups[training], [""])) > 1:
            points = (groups[:, None] == known).astype(np.float64)
        else:
            continue
        if probe := fit_probe(metadata, task, points, training):
            scores[name] = probe(points)
    return scores


def linear_heads(
    metadata: Metadata, embeddings: Sequence[np.ndarray], training: Rows, tasks: Iterable[str]
) -> Outputs:
    """Score every recording's windows, for each task whose labels vary among the ``training`` rows."""
    points = np.array([windows.mean(axis=0) for windows in embeddings], np.float64)
    probes = {task: fit_probe(metadata, task, points, training) for task in tasks}
    scores = {task: [probe(windows) for windows in embeddings] for task, probe in probes.items() if probe}
    return Outputs.averaged(embeddings, scores)


@dataclass(frozen=True, eq=False)
class Probe:
    """Logistic regression, with a logit for each class where a task has classes."""

    task: Task
    weight: Numbers
    bias: Numbers

    def __call__(self, points: Numbers) -> Numbers:
        """Return (points,) scores on the task's scale, or (points, classes) probabilities."""
        return self.task.scores(points @ self.weight + self.bias)  # type: ignore[return-value]

    def losses(self, points: Numbers, shares: Numbers) -> Numbers:
        """Return each point's cross-entropy."""
        logits = points @ self.weight + self.bias
        if self.task.kind == "classes":
            return -(shares * log_softmax(logits, axis=1)).sum(axis=1)
        return np.logaddexp(0, logits) - logits * shares


def fit_probe(metadata: Metadata, name: str, points: Numbers, training: Rows) -> Probe | None:
    """Fit on the labelled ``training`` rows, unless their labels are all alike.

    The penalty is chosen by cross-validation over the training people.
    """
    rows, task = metadata.labelled(training, [name]), metadata.tasks[name]
    if len(np.unique(metadata.labels[name][rows])) < 2:
        return None
    points, shares, person = points[rows], shares_of(task, metadata.labels[name][rows]), metadata.person[rows]
    centre, scale = points.mean(axis=0), np.sqrt(points.var(axis=0).mean()) + 1e-9
    points, weights = (points - centre) / scale, 1 / np.bincount(person)[person]
    folds = GroupKFold(_FOLDS).split(points, groups=person) if len(np.unique(person)) >= _FOLDS else ()
    losses = np.zeros(len(_INVERSE_PENALTIES))
    with threadpool_limits(1):
        for known, unseen in folds:
            for index, inverse in enumerate(_INVERSE_PENALTIES):
                probe = _fit(task, points[known], shares[known], weights[known], inverse)
                losses[index] += weights[unseen] @ probe.losses(points[unseen], shares[unseen])
        best = _fit(task, points, shares, weights, _INVERSE_PENALTIES[losses.argmin()])
    return Probe(task, best.weight / scale, best.bias - centre @ best.weight / scale)


def _fit(task: Task, points: Numbers, shares: Numbers, weights: Numbers, inverse_penalty: float) -> Probe:
    head = LogisticRegression(C=inverse_penalty, max_iter=60, tol=1e-3)
    if task.kind != "classes":  # a label between 0 and 1 is a positive and a negative case, weighted by it
        both, weighted = (
            np.vstack([points, points]),
            np.concatenate([weights * shares, weights * (1 - shares)]),
        )
        fit_quietly(head, both, np.repeat([1, 0], len(points)), sample_weight=weighted + 1e-9)
        return Probe(task, head.coef_[0], head.intercept_[0])
    seen = np.flatnonzero(shares.any(axis=0))
    weight, bias = np.zeros((points.shape[1], shares.shape[1])), np.where(shares.any(axis=0), 0, _NEVER)
    if len(seen) > 1:
        fit_quietly(head, points, shares.argmax(axis=1), sample_weight=weights)
        fitted = seen[-len(head.coef_) :]  # of two classes, only the second gets a logit
        weight[:, fitted], bias[fitted] = head.coef_.T, head.intercept_
    return Probe(task, weight, bias)
