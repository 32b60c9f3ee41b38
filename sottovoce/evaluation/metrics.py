"""How well some scores match held-out labels.

Every figure takes a weight for each case, so that a thousand resamplings of the people cost one pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sottovoce.tasks import TASK_RANGES

AGITATED_FROM = 2.0  # on the 0-4 scale
CALIBRATION_BANDS = 10

Figures = dict[str, float | None]  # None where a figure cannot be measured
Numbers = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Cases:
    """One task's labelled recordings, and how they are grouped into the cases that are judged."""

    task: str
    rows: list[list[int]]  # the recordings of each case
    truth: Numbers
    people: int

    def pooled(self, scores: Sequence[float] | Numbers) -> Numbers:
        """Turn a score for each recording into the mean for each case."""
        values = np.asarray(scores, dtype=np.float64)
        return np.array([values[rows].mean() for rows in self.rows])


def cases_of(task: str, people: Sequence[object], labels: Sequence[float | None]) -> Cases:
    """Agitation is judged a recording at a time; depression a person at a time, while their label holds."""
    groups: dict[object, list[int]] = defaultdict(list)
    for row, (person, label) in enumerate(zip(people, labels, strict=True)):
        if label is not None:
            groups[row if task == "agitation" else (person, label)].append(row)
    rows = list(groups.values())
    truth = np.array([labels[group[0]] for group in rows], dtype=np.float64)
    return Cases(task, rows, truth, len({people[group[0]] for group in rows}))


def is_positive(task: str, truth: Numbers) -> Flags:
    """Say which cases count as agitated, or as depressed."""
    return truth >= AGITATED_FROM if task == "agitation" else truth > 0


def figures(task: str, truth: Numbers, scores: Numbers) -> Figures:
    """Return a task's figures for one score a case."""
    found = weighted_figures(task, truth, scores, np.ones((1, len(truth))))
    return {name: float(value) if np.isfinite(value) else None for name, (value,) in found.items()}


@np.errstate(divide="ignore", invalid="ignore")
def weighted_figures(task: str, truth: Numbers, scores: Numbers, weights: Numbers) -> dict[str, Numbers]:
    """Return each figure for each row of ``weights``, which says how often each case counts.

    A figure is NaN where it cannot be measured. A score above the middle of the scale is a positive call.
    """
    scores = scores.round(9)  # keeps a constant constant, however many recordings it was averaged over
    positive, total, ranks = is_positive(task, truth), weights.sum(axis=1), _mid_ranks(scores, weights)
    squared_error = weights @ (scores - truth) ** 2 / total
    bands = np.eye(CALIBRATION_BANDS)[score_bands(task, scores)]
    found = {
        "auc": _auc(positive, ranks, weights),
        "spearman": _correlation(ranks, _mid_ranks(truth, weights), weights),
        "rmse": np.sqrt(squared_error),
        **_decisions(positive, scores > TASK_RANGES[task] / 2, weights),
        "calibration_error": np.abs(weights @ (bands * (scores - truth)[:, None])).sum(axis=1) / total,
    }
    return found | {"brier": squared_error} if task == "depression" else found


def score_bands(task: str, scores: Numbers) -> NDArray[np.int64]:
    """Return which of the scale's equal bands each score falls in."""
    return (scores / TASK_RANGES[task] * CALIBRATION_BANDS).astype(np.int64).clip(0, CALIBRATION_BANDS - 1)


def _mid_ranks(values: Numbers, weights: Numbers) -> Numbers:
    """Return, for each row of weights, the weight below each value plus half of that tied with it."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    tied = np.add.reduceat(weights[:, np.argsort(group)], sizes.cumsum() - sizes, axis=1)
    return (tied.cumsum(axis=1) - tied / 2)[:, group]


def _auc(positive: Flags, ranks: Numbers, weights: Numbers) -> Numbers:
    """Return the chance that a positive case outranks a negative one."""
    yes, no = weights @ positive, weights @ ~positive
    return np.where(yes * no > 0, ((weights * ranks) @ positive - yes**2 / 2) / (yes * no), np.nan)


def _correlation(first: Numbers, second: Numbers, weights: Numbers) -> Numbers:
    middle = weights.sum(axis=1, keepdims=True) / 2  # the mean of any mid-ranks
    first, second = first - middle, second - middle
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
    }


def within_scale(task: str, scores: Numbers) -> Numbers:
    """Clip scores to the task's scale, but for a trace of their slope, so that their ranking is kept."""
    inside = scores.clip(0, TASK_RANGES[task])
    return inside + (scores - inside) * 1e-4
