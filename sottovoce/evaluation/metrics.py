"""How well some scores match held-out labels.

Every figure takes a weight for each case, so that a thousand resamplings of the people cost one pass.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sottovoce.tasks import Classes, Task, logit, sigmoid

CALIBRATION_BANDS = 10
# By kind of task: the figures of a summary, and the one by which two predictors are compared.
HEADLINE = {
    "binary": ("auc", "sensitivity", "specificity", "macro_f1", "brier"),
    "score": ("auc", "spearman", "rmse"),
    "classes": ("auc", "balanced_accuracy", "macro_f1"),
}
PRIMARY = {"binary": "auc", "score": "spearman", "classes": "auc"}

Figures = dict[str, float | None]  # None where a figure cannot be measured
Numbers = NDArray[np.float64]
Flags = NDArray[np.bool_]
Threshold = float | Numbers | None  # one for all, one each, or the task's own
_MOST_NEWTON_STEPS = 25
_CONVERGED = 1e-3


@dataclass(frozen=True, eq=False)
class Cases:
    """One task's labelled recordings, grouped into the cases that are measured."""

    task: Task
    rows: list[list[int]]  # the recordings of each case
    truth: Numbers  # a class is its index
    people: int

    def pooled(self, scores: Sequence[float] | Numbers) -> Numbers:
        """Turn a score, or a row of class probabilities, for each recording into the mean for each case."""
        values = np.asarray(scores, dtype=np.float64)
        return np.array([values[rows].mean(axis=0) for rows in self.rows])


def cases_of(task: Task, people: Sequence[object], labels: Sequence[float | None]) -> Cases:
    """Make a case of each labelled recording or, as the task says, of each person while their label holds."""
    groups: dict[object, list[int]] = defaultdict(list)
    for row, (person, label) in enumerate(zip(people, labels, strict=True)):
        if label is not None:
            groups[(person, label) if task.per == "person" else row].append(row)
    rows = list(groups.values())
    truth = np.array([labels[group[0]] for group in rows], dtype=np.float64)
    return Cases(task, rows, truth, len({people[group[0]] for group in rows}))


def class_names(task: Task) -> tuple[str, ...]:
    """Return a task's declared classes, if it has any."""
    return task.classes if isinstance(task, Classes) else ()


def scores_of(task: Task, by_output: Mapping[str, Any]) -> Any:
    """Pick a task's scores out of a scorer's. Those of classes are stacked along a last axis."""
    if task.kind == "classes":
        return np.stack([by_output[name] for name in task.outputs], axis=-1)
    return by_output[task.name]


def class_of(task: Task, truth: Numbers) -> NDArray[np.int64]:
    """Return each case's class: its declared one, or else 1 for a positive case and 0 for a negative."""
    return (truth if task.kind == "classes" else task.is_positive(truth)).astype(np.int64)


def shares_of(task: Task, labels: Numbers) -> Numbers:
    """Return labels from 0 to 1, or for a task of classes a one-hot row each. Unknown ones stay NaN."""
    if task.kind == "classes":
        return np.where(np.isnan(labels)[:, None], np.nan, labels[:, None] == np.arange(len(task.outputs)))
    return task.share(labels)


def within_scale(task: Task, scores: Numbers) -> Numbers:
    """Clip scores to the task's scale, but for a trace of their slope, so that their ranking is kept."""
    inside = scores.clip(*task.bounds)
    return inside + (scores - inside) * 1e-4


def figures(task: Task, truth: Numbers, scores: Numbers, threshold: float | None = None) -> Figures:
    """Return what ``weighted_figures`` does, with each case counted once."""
    found = weighted_figures(task, truth, scores, np.ones((1, len(truth))), threshold)
    return {name: float(value) if np.isfinite(value) else None for name, (value,) in found.items()}


@np.errstate(divide="ignore", invalid="ignore")
def weighted_figures(
    task: Task, truth: Numbers, scores: Numbers, weights: Numbers, threshold: Threshold = None
) -> dict[str, Numbers]:
    """Return each of a task's figures for each row of weights, and NaN where one cannot be measured.

    Args:
        truth: (cases,) labels on the task's scale, or class indices.
        scores: (cases,) on that scale, or (cases, classes) probabilities.
        weights: (resamplings, cases), how often each case counts.
        threshold: A score above it is a positive call. The default is the task's.
    """
    scores = scores.round(9)  # keeps a constant constant, however many recordings it was averaged over
    total = weights.sum(axis=1)
    calibration = {"calibration_error": np.abs(_calibration_gaps(task, truth, scores, weights)).sum(axis=1)}
    if task.kind == "classes":
        brier = weights @ ((scores - shares_of(task, truth)) ** 2).sum(axis=1) / total
        accuracy = weights @ (scores.argmax(axis=1) == truth) / total
        return (
            _macro_figures(truth, scores, weights) | {"accuracy": accuracy} | calibration | {"brier": brier}
        )
    positive, ranks = class_of(task, truth) > 0, mid_ranks(scores, weights)
    squared_error = weights @ (scores - truth) ** 2 / total
    found = {
        "auc": _auc(positive, ranks, weights),
        "spearman": _correlation(ranks, mid_ranks(truth, weights), weights),
        "rmse": np.sqrt(squared_error),
        **_decisions(positive, scores > (task.threshold if threshold is None else threshold), weights),
        **calibration,
    }
    return found | {"brier": squared_error} if task.kind == "binary" else found


@np.errstate(divide="ignore", invalid="ignore")
def one_class_figures(index: int, truth: Numbers, scores: Numbers, weights: Numbers) -> dict[str, Numbers]:
    """Return the figures of one class against the rest, where the likeliest class is the call."""
    auc = _auc(truth == index, mid_ranks(scores[:, index].round(9), weights), weights)
    return {"auc": auc} | _decisions(truth == index, scores.round(9).argmax(axis=1) == index, weights)


def calibration_drift(task: Task, truth: Numbers, scores: Numbers, weights: Numbers) -> dict[str, Numbers]:
    """Return, as ``drift``, how far each row of weights moves the gaps that make up the calibration error."""
    scores = scores.round(9)
    observed = _calibration_gaps(task, truth, scores, np.ones((1, len(truth))))
    return {"drift": np.abs(_calibration_gaps(task, truth, scores, weights) - observed).sum(axis=1)}


def _calibration_gaps(task: Task, truth: Numbers, scores: Numbers, weights: Numbers) -> Numbers:
    """Return (resamplings, bands): each band's mean score less its mean label, times its share of cases."""
    label, score = calibration_pairs(task, truth, scores)
    bands = np.eye(CALIBRATION_BANDS)[score_bands(task, score)]
    return weights @ (bands * (score - label)[:, None]) / weights.sum(axis=1, keepdims=True)


def calibration_line(truth: Numbers, probabilities: Numbers, weights: Numbers) -> dict[str, Numbers]:
    """Return the slope of a logistic regression on the scores' logits, and its intercept at a slope of 1."""
    logits = logit(probabilities)
    with_slope = _logistic_fit(np.column_stack([np.ones(len(truth)), logits]), logits, truth, weights)
    alone = _logistic_fit(np.ones((len(truth), 1)), logits, truth, weights)
    return {"calibration_slope": 1 + with_slope[:, 1], "calibration_intercept": alone[:, 0]}


def _logistic_fit(design: Numbers, offsets: Numbers, truth: Numbers, weights: Numbers) -> Numbers:
    """Return (resamplings, coefficients) by Newton's method, and NaN where it finds no optimum."""
    count = design.shape[1]
    products = (design[:, :, None] * design[:, None, :]).reshape(len(design), -1)
    fitted = np.zeros((len(weights), count))
    step = fitted
    for _ in range(_MOST_NEWTON_STEPS):
        expected = sigmoid(fitted @ design.T + offsets)
        gradient = (weights * (truth - expected)) @ design
        hessian = ((weights * expected * (1 - expected)) @ products).reshape(-1, count, count)
        step = (np.linalg.pinv(np.nan_to_num(hessian), 1e-10) @ gradient[..., None])[..., 0]
        # Damping keeps scores that are far too confident from overshooting.
        fitted = fitted + step / (1 + np.abs(step).max(axis=1, keepdims=True))
        if not (np.abs(step) >= _CONVERGED).any():
            break
    has_converged = (np.abs(step).max(axis=1) < _CONVERGED) & (np.linalg.matrix_rank(design) == count)
    return np.where(has_converged[:, None], fitted, np.nan)


@np.errstate(divide="ignore", invalid="ignore")
def stratified_auc(
    classes: NDArray[np.int64], scores: Numbers, strata: Sequence[Flags], weights: Numbers
) -> dict[str, Numbers]:
    """Return, as ``auc``, the AUC among cases of one stratum, with van Elteren's weights for the strata.

    With a column of scores for each class, it is the mean over the classes of each against the rest.
    """
    columns = {1: scores} if scores.ndim == 1 else {index: scores[:, index] for index in np.unique(classes)}
    aucs = []
    for index, column in columns.items():
        total, precision = np.zeros((2, len(weights)))
        for members in strata:
            positive, own = classes[members] == index, weights[:, members]
            auc = _auc(positive, mid_ranks(column[members].round(9), own), own)
            weight = (own @ positive) * (own @ ~positive) / (own.sum(axis=1) + 1)
            total += weight * np.nan_to_num(auc)
            precision += weight
        aucs.append(total / precision)
    is_known = np.isfinite(aucs)
    return {"auc": np.where(is_known, aucs, 0).sum(axis=0) / is_known.sum(axis=0)}


def calibration_pairs(task: Task, truth: Numbers, scores: Numbers) -> tuple[Numbers, Numbers]:
    """Return labels and the scores that should match them. Of classes, only the likeliest is checked."""
    if task.kind == "classes":
        return (scores.argmax(axis=1) == truth).astype(np.float64), scores.max(axis=1)
    return truth, scores


def score_bands(task: Task, scores: Numbers) -> NDArray[np.int64]:
    """Return which of the scale's equal bands each score falls in."""
    return (task.share(scores) * CALIBRATION_BANDS).astype(np.int64).clip(0, CALIBRATION_BANDS - 1)


def _macro_figures(truth: Numbers, scores: Numbers, weights: Numbers) -> dict[str, Numbers]:
    """Average over the classes that have a case. With only one, there is nothing to tell apart."""
    each = [one_class_figures(int(index), truth, scores, weights) for index in np.unique(truth)]
    present = np.isfinite([figures["auc"] for figures in each])
    return {
        name: np.where(present, [figures[key] for figures in each], 0).sum(axis=0) / present.sum(axis=0)
        for name, key in (("auc", "auc"), ("balanced_accuracy", "sensitivity"), ("macro_f1", "f1"))
    }


def mid_ranks(values: Numbers, weights: Numbers) -> Numbers:
    """Return, for each row of weights, the weight below each value plus half of that tied with it."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    tied = np.add.reduceat(weights[:, np.argsort(group)], sizes.cumsum() - sizes, axis=1)
    return (tied.cumsum(axis=1) - tied / 2)[:, group]


def _auc(positive: Flags, ranks: Numbers, weights: Numbers) -> Numbers:
    """Return the chance that a positive case outranks a negative one."""
    yes, no = weights @ positive, weights @ ~positive
    return np.where(yes * no > 0, ((weights * ranks) @ positive - yes**2 / 2) / (yes * no), np.nan)


def _correlation(first: Numbers, second: Numbers, weights: Numbers) -> Numbers:
    mean = weights.sum(axis=1, keepdims=True) / 2  # the mean of any mid-ranks
    first, second = first - mean, second - mean
    spreads = (weights * first**2).sum(axis=1) * (weights * second**2).sum(axis=1)
    return (weights * first * second).sum(axis=1) / np.sqrt(spreads)


def _decisions(positive: Flags, called: Flags, weights: Numbers) -> dict[str, Numbers]:
    hits, misses = weights @ (positive & called), weights @ (positive & ~called)
    alarms, passes = weights @ (~positive & called), weights @ (~positive & ~called)
    both = np.where((hits + misses) * (alarms + passes) > 0, 1.0, np.nan)
    f1 = both * 2 * hits / (2 * hits + misses + alarms)
    return {
        "macro_f1": (f1 + 2 * passes / (2 * passes + misses + alarms)) / 2,
        "f1": f1,
        "accuracy": (hits + passes) / weights.sum(axis=1),
        "sensitivity": hits / (hits + misses),
        "specificity": passes / (passes + alarms),
        "ppv": both * hits / (hits + alarms),
        "npv": both * passes / (passes + misses),
    }
