"""One histogram a person at the site, and the figures of private evaluation from their noised sum.

A task's histogram has a row for each class of label. Its columns are bands of scores or, for a task of
classes, the class that was called. A person's entries are not negative and add up to at most 1, so adding or
removing them moves it by a norm of at most 1.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from sottovoce.evaluation.calibration import KNOTS, calibration_counts
from sottovoce.protocol.messages import Purpose
from sottovoce.tasks import Classes, Numbers, Task, logit, sigmoid

# As shares of the range, once the threshold is moved to the middle. Each band adds noise, so there are few.
EDGES = (0.15, 0.25, 0.35, 0.43, 0.5, 0.57, 0.65, 0.75, 0.85)

_DRAWS = 4000
_TAIL = 0.025
_DEVIATIONS_TO_MEASURE = 2  # a class whose total is within this of zero may not be there at all

Figure = Callable[[Numbers], Numbers]


def histogram_shape(task: Task, purpose: Purpose) -> tuple[int, int]:
    """Return the rows and columns of a task's histogram."""
    if purpose is Purpose.CALIBRATION:
        return 2, len(KNOTS)
    return (len(task.classes),) * 2 if isinstance(task, Classes) else (2, len(EDGES) + 1)


def person_histogram(
    task: Task, purpose: Purpose, labels: Sequence[float | None], scores: Sequence[Mapping[str, float]]
) -> Numbers:
    """Return one person's histogram from a label and the scores of each of their recordings."""
    truth = np.array(labels, np.float64)
    given = np.array([[one.get(name, np.nan) for name in task.outputs] for one in scores]).reshape(
        -1, len(task.outputs)
    )
    if task.per == "person":
        cases = np.unique(truth[np.isfinite(truth)])
        truth, given = (
            cases,
            np.array([given[truth == label].mean(axis=0) for label in cases]).reshape(-1, len(task.outputs)),
        )
    usable = np.isfinite(truth) & np.isfinite(given).all(axis=1)
    counts = (calibration_counts if purpose is Purpose.CALIBRATION else _counts)(
        task, truth[usable], given[usable]
    )
    return counts / max(counts.sum(), 1)


def _counts(task: Task, labels: Numbers, scores: Numbers) -> Numbers:
    counts = np.zeros(histogram_shape(task, Purpose.EVALUATION))
    if isinstance(task, Classes):
        np.add.at(counts, (labels.clip(0, len(counts) - 1).astype(int), scores.argmax(axis=1)), 1)
    else:
        edges = task.from_share(sigmoid(logit(EDGES) + logit(task.share(task.threshold))))
        np.add.at(counts, (task.is_positive(labels).astype(int), np.searchsorted(edges, scores[:, 0])), 1)
    return counts


def private_figures(task: Task, counts: Numbers, noise: float) -> dict[str, Any]:
    """Return JSON data from a sum of histograms with noise of this deviation in each cell.

    The 95% intervals hold both that noise and the chance of who was held out. They come from redrawing
    the counts, which is post-processing and costs nothing.
    """
    spread = np.sqrt(noise**2 + counts.clip(min=0))
    draws = counts + spread * np.random.default_rng(0).standard_normal((_DRAWS, *counts.shape))
    measurable = (counts.sum(axis=1) > _DEVIATIONS_TO_MEASURE * noise * counts.shape[1] ** 0.5).all()
    unknown = {"value": None, "low": 0.0, "high": 1.0}
    return {
        "people": max(0, round(float(counts.sum()))),
        "noise": noise,
        "counts": counts.round(3).tolist(),
        "figures": {
            name: _with_interval(figure, counts, draws) if measurable else unknown
            for name, figure in _figures(task).items()
        },
    }


def _figures(task: Task) -> dict[str, Figure]:
    if isinstance(task, Classes):
        return {"accuracy": _accuracy, "macro_f1": _macro_f1}
    return {
        "auc": _auc,
        "sensitivity": partial(_recall, 1),
        "specificity": partial(_recall, 0),
        "macro_f1": lambda counts: _macro_f1(_calls(counts)),
    }


def _with_interval(figure: Figure, counts: Numbers, draws: Numbers) -> dict[str, float]:
    sound = (draws.sum(axis=-1) > 0).all(axis=-1)  # any other draw counts against both ends
    with np.errstate(divide="ignore", invalid="ignore"):
        values = figure(draws)
    ends = np.quantile(np.where(sound, values, 0), _TAIL), np.quantile(np.where(sound, values, 1), 1 - _TAIL)
    value, low, high = np.clip([figure(counts), *ends], 0, 1).tolist()
    return {"value": value, "low": low, "high": high}


def _auc(counts: Numbers) -> Numbers:
    """Two scores in one band count as a tie. Negative cells are kept, since dropping them would bias it."""
    negative, positive = counts[..., 0, :], counts[..., 1, :]
    beaten = negative.cumsum(axis=-1) - negative / 2
    return (positive * beaten).sum(axis=-1) / (positive.sum(axis=-1) * negative.sum(axis=-1))


def _calls(counts: Numbers) -> Numbers:
    """Return the confusion matrix at the middle edge."""
    return np.stack([half.sum(axis=-1) for half in np.split(counts, 2, axis=-1)], axis=-1)


def _recall(row: int, counts: Numbers) -> Numbers:
    return _calls(counts)[..., row, row] / counts[..., row, :].sum(axis=-1)


def _accuracy(confusion: Numbers) -> Numbers:
    return np.einsum("...ii", confusion) / confusion.sum(axis=(-1, -2))


def _macro_f1(confusion: Numbers) -> Numbers:
    both = np.maximum(confusion.sum(axis=-1) + confusion.sum(axis=-2), 1e-9)
    return (2 * np.einsum("...ii->...i", confusion) / both).mean(axis=-1)
