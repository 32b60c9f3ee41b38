"""Private evaluation: one histogram a person at the site, and figures from their noised sum.

A task's histogram has a row for each class and a column for each band of scores. A person's entries are not
negative and add up to at most 1, so adding or removing them moves it by a norm of at most 1.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sottovoce.evaluation.metrics import AGITATED_FROM, Numbers, cases_of
from sottovoce.tasks import TASK_RANGES

# As shares of the task's range. Each band adds noise, so there are few; the middle edge is the threshold.
EDGES = (0.15, 0.25, 0.35, 0.43, 0.5, 0.57, 0.65, 0.75, 0.85)
SHAPE = (2, len(EDGES) + 1)

_DRAWS = 4000
_TAIL = 0.025
_DEVIATIONS_TO_MEASURE = 2  # a class whose total is within this of zero may not be there at all


def person_histogram(task: str, labels: Sequence[float | None], scores: Sequence[float]) -> Numbers:
    """Return one person's histogram from a label and a score for each of their recordings."""
    histogram, cases = np.zeros(SHAPE), cases_of(task, [0] * len(labels), labels)
    pooled = cases.pooled(scores) / TASK_RANGES[task]
    usable = np.isfinite(pooled) & np.isfinite(cases.truth)
    positive = cases.truth >= AGITATED_FROM if task == "agitation" else cases.truth > 0
    np.add.at(histogram, (positive[usable].astype(int), np.searchsorted(EDGES, pooled[usable])), 1)
    return histogram / max(histogram.sum(), 1)


def private_figures(counts: Numbers, noise: float) -> dict[str, Any]:
    """Return JSON data from a sum of histograms with noise of this deviation in each cell.

    The 95% intervals hold both that noise and the chance of who was held out. They come from redrawing
    the counts, which is post-processing and costs nothing.
    """
    spread = np.sqrt(noise**2 + counts.clip(min=0))
    draws = counts + spread * np.random.default_rng(0).standard_normal((_DRAWS, *SHAPE))
    measurable = (counts.sum(axis=1) > _DEVIATIONS_TO_MEASURE * noise * SHAPE[1] ** 0.5).all()
    unknown = {"value": None, "low": 0.0, "high": 1.0}
    return {
        "people": max(0, round(float(counts.sum()))),
        "noise": noise,
        "counts": counts.round(3).tolist(),
        "figures": {
            name: _with_interval(figure, counts, draws) if measurable else unknown
            for name, figure in (("auc", _auc), ("macro_f1", _macro_f1))
        },
    }


def _with_interval(figure: Callable[[Numbers], Numbers], counts: Numbers, draws: Numbers) -> dict[str, float]:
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


def _macro_f1(counts: Numbers) -> Numbers:
    low, high = (half.sum(axis=-1) for half in np.split(counts, 2, axis=-1))
    wrong = high[..., 0] + low[..., 1]
    right = np.stack([low[..., 0], high[..., 1]])
    return (right / np.maximum(2 * right + wrong, 1e-9)).sum(axis=0)
