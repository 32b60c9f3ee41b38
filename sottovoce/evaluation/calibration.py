"""Platt scaling and an operating point, from a noised histogram of the training people's scores.

A person's entries are not negative and add up to at most 1. Everything after the noise is post-processing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
from scipy.optimize import least_squares, minimize
from scipy.special import ndtr, softmax

from sottovoce.protocol.messages import Arrays
from sottovoce.tasks import Binary, Calibration, Classes, Numbers, Score, Task, logit, sigmoid

# A logit is shared between the two knots beside it, so a mean is kept however close the scores lie.
KNOTS = np.array([-6, -4.5, -3.5, -2.75, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 2.75, 3.5, 4.5, 6])
_GRID = np.linspace(KNOTS[0], KNOTS[-1], 601)
# The end cells reach to infinity, so that they hold the tails of a distribution.
_CELL_EDGES = np.concatenate([[-np.inf], (_GRID[1:] + _GRID[:-1]) / 2, [np.inf]])
# Prior deviations of the log of the slope and of the offset. Pure noise so leaves the scores as they are.
_SLOPE_PRIOR, _OFFSET_PRIOR = 1.0, 2.0
# A device's margin is measured on a score's own scale, which noise must not move. So a score's priors are
# multiplied by the trust in its counts, but by no less than this.
_NARROWEST_PRIOR = 0.2
_CHANCE_PEOPLE = 2  # noise alone can pass for a sample of this size
_MISFIT = 0.25  # how far a knot's true count may be from a binormal one, as a share of it
_LEAST_SPREAD = 0.05
# With fewer people than this for each unit of noise, a threshold often puts nearly everybody on one side.
_PEOPLE_FOR_A_THRESHOLD = 9


@dataclass(frozen=True, eq=False)
class PersonCases:
    """One person's (cases,) labels and (cases, outputs) scores for a task."""

    labels: Numbers
    scores: Numbers

    @property
    def weight(self) -> float:
        """What each case counts for, so that the person counts once."""
        return 1 / max(len(self.labels), 1)


def person_cases(
    task: Task, labels: Sequence[float | None], scores: Sequence[Mapping[str, float]]
) -> PersonCases:
    """Return a person's usable cases, given the label and the scores of each of their recordings."""
    truth = np.array(labels, np.float64)
    given = np.array([[one.get(name, np.nan) for name in task.outputs] for one in scores])
    given = given.reshape(-1, len(task.outputs))
    if task.per == "person":
        distinct = np.unique(truth[np.isfinite(truth)])
        means = [given[truth == label].mean(axis=0) for label in distinct]
        truth = distinct
        given = np.reshape(means, (-1, len(task.outputs)))
    usable = np.isfinite(truth) & np.isfinite(given).all(axis=1)
    return PersonCases(truth[usable], given[usable])


@dataclass(frozen=True, eq=False)
class ScoreDistribution:
    """How many training people have each outcome, at each uncalibrated logit of a fine grid.

    Args:
        noise: The deviation of the noise in each cell of the histogram that it was fitted to.
    """

    no: Numbers
    yes: Numbers
    noise: float

    @property
    def rarer_class(self) -> float:
        """The number of people with the rarer outcome."""
        return float(min(self.no.sum(), self.yes.sum()))

    def share_below(self, task: Task, score: float) -> float:
        """Return the share under a calibrated score, where the two outcomes count equally."""
        return float(np.interp(score, _grid_scores(task), self._cumulative()))

    def quantiles(self, task: Task, shares: Numbers) -> Numbers:
        """Undo ``share_below``."""
        return np.interp(shares, self._cumulative(), _grid_scores(task))

    def _cumulative(self) -> Numbers:
        return (self.no.cumsum() / self.no.sum() + self.yes.cumsum() / self.yes.sum()) / 2


def _grid_scores(task: Task) -> Numbers:
    return task.calibrated(task.from_share(sigmoid(_GRID)))


def score_distribution(counts: Numbers, noise: float) -> ScoreDistribution:
    """Return the distribution behind summed ``calibration_counts`` that have noise of this deviation."""
    no, yes = _denoised(counts, noise)
    return ScoreDistribution(no, yes, noise)


def calibration_counts(task: Task, labels: Numbers, scores: Numbers) -> Numbers:
    """Return (2, knots) for some cases, given (cases,) labels and (cases, outputs) scores.

    The second row holds the outcome: the label's share of its range or, for classes, a right call.
    """
    if isinstance(task, Classes):
        outcomes, logits = scores.argmax(axis=1) == labels, logit(scores.max(axis=1)) + _chance(task)
    else:
        outcomes, logits = task.share(labels).clip(0, 1), logit(task.share(scores[:, 0]))
    return np.stack([1.0 - outcomes, 1.0 * outcomes]) @ _spread(logits)


def fit_calibration(task: Task, counts: Numbers, noise: float, target: str) -> Calibration | None:
    """Fit summed ``calibration_counts`` that have noise of this deviation in each cell.

    Args:
        target: ``balanced``, or such as ``sensitivity 0.8``.

    Returns:
        ``None`` if the task needs a threshold and the noise swamps the counts.
    """
    no, yes = _denoised(counts, noise)
    people = (no + yes).sum()
    if isinstance(task, Binary) and people < _PEOPLE_FOR_A_THRESHOLD * noise:
        return None
    # The noise leaves as much doubt as a smaller sample would, so the prior counts for more.
    trust = max(0, people / (people + counts.size * noise**2 + 1e-9) - _CHANCE_PEOPLE / people)

    priors = np.array([_SLOPE_PRIOR, _OFFSET_PRIOR])
    if isinstance(task, Score):
        priors *= max(trust, _NARROWEST_PRIOR)

    def offset_of(fitted: Numbers) -> float:
        return -_chance(task) if isinstance(task, Classes) else float(fitted[1])

    def loss(fitted: Numbers) -> float:
        logits = np.exp(fitted[0]) * _GRID + offset_of(fitted)
        surprise = yes @ np.logaddexp(0, -logits) + no @ np.logaddexp(0, logits)
        return trust * surprise + ((fitted / priors) ** 2).sum() / 2

    fitted = minimize(loss, np.zeros(2), bounds=[(-3, 3), (-30, 30)]).x
    slope, offset = float(np.exp(fitted[0])), offset_of(fitted)
    if isinstance(task, Classes):
        return Calibration(slope=slope)
    if isinstance(task, Score):  # the chance of a positive label is not in the counts, so the cutoff stands
        return Calibration(slope=slope, offset=offset, threshold=float(task.share(task.positive_from)))
    return Calibration(
        slope=slope, offset=offset, threshold=float(sigmoid(slope * cut_for(no, yes, _GRID, target) + offset))
    )


def calibration_array(task: str, fitted: Calibration | None) -> Arrays:
    """Return a task's calibration as it travels to a site. One that has none is sent as zeros."""
    return {f"calibration/{task}": np.array(astuple(fitted) if fitted else (0, 0, 0), np.float32)}


def with_calibration(task: Task, arrays: Arrays) -> Task:
    """Undo ``calibration_array``."""
    slope, offset, threshold = map(float, arrays.get(f"calibration/{task.name}", (0, 0, 0)))
    fitted = Calibration(slope=slope, offset=offset, threshold=threshold)
    return replace(task, calibration=fitted if slope else None)


def _chance(task: Classes) -> float:
    return float(np.log(len(task.classes) - 1))


def _spread(logits: Numbers) -> Numbers:
    return np.stack([np.interp(logits, KNOTS, one) for one in np.eye(len(KNOTS))], axis=1)


@dataclass(frozen=True, eq=False)
class _BinormalFit:
    cost: float
    counts: Numbers  # (2, grid)


def _denoised(counts: Numbers, noise: float) -> Numbers:
    """Return (2, grid) counts: a binormal fit, corrected wherever the noise lets better show."""
    spread, people = _spread(_GRID), max(float(counts.sum()), noise, 1.0)

    def binormal(guess: Numbers, censored: bool) -> Numbers:
        """A censored fit counts the tails at the grid's ends. Any other is truncated there."""
        total, middle, width, slope, offset = guess
        width, slope = _LEAST_SPREAD + np.exp(width), np.exp(slope)
        means = middle + np.array([[-0.5], [0.5]]) * slope * width**2
        if censored:
            shapes = np.diff(ndtr((_CELL_EDGES - means) / width))
        else:
            shapes = softmax(-0.5 * ((_GRID - means) / width) ** 2, axis=1)
        share = sigmoid(slope * middle + offset)
        return people * np.exp(total) * np.array([[1 - share], [share]]) * shapes

    def misfit(guess: Numbers, censored: bool) -> Numbers:
        errors = (binormal(guess, censored) @ spread - counts) / np.sqrt(noise**2 + 1 + people / len(KNOTS))
        return np.append(errors, guess / (1, 3, 1, _SLOPE_PRIOR, _OFFSET_PRIOR))

    def fitted(middle: float, log_width: float, log_slope: float, *, censored: bool) -> _BinormalFit:
        start = [0, middle, log_width, log_slope, 0]
        fit = least_squares(misfit, start, bounds=([-5, -7, -5, -3, -30], [5, 7, 2, 3, 30]), args=(censored,))
        return _BinormalFit(fit.cost, binormal(fit.x, censored))

    fullest = KNOTS[np.convolve(counts.sum(axis=0), [1, 2, 1], "same").argmax()]
    fits = [
        fitted(fullest, log_width=-1, log_slope=0, censored=False),
        fitted(fullest, log_width=0, log_slope=0, censored=False),
        fitted(0, log_width=1, log_slope=-1, censored=True),  # for scores that fill the whole range
    ]
    best = min(fits, key=lambda fit: fit.cost)
    smooth = best.counts + 1e-9
    expected = smooth @ spread
    doubt = expected + (_MISFIT * expected) ** 2
    ratios = 1 + doubt / (doubt + noise**2) * (counts.clip(min=0) / expected - 1).clip(max=100)
    return smooth * (ratios @ spread.T) + 1e-12  # a class with nobody in it must still have a distribution


def cut_for(no: Numbers, yes: Numbers, logits: Numbers, target: str) -> float:
    """Return the logit that meets a target, given the negatives and positives at some rising logits."""
    specificity, missed = no.cumsum() / no.sum(), yes.cumsum() / yes.sum()
    match target.split():
        case ["sensitivity", wanted]:
            return float(np.interp(1 - float(wanted), missed, logits))
        case ["specificity", wanted]:
            return float(np.interp(float(wanted), specificity, logits))
    return float(np.interp(1, specificity + missed, logits))
