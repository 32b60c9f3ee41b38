"""Figures of one task with their intervals, from resampling the people who were tested."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from sottovoce.evaluation import metrics
from sottovoce.evaluation.estimates import FEWEST_PEOPLE, Estimate, as_json, resamplings
from sottovoce.evaluation.measurable import Sample
from sottovoce.evaluation.metadata import Metadata, Rows, Strings
from sottovoce.evaluation.metrics import Flags, Numbers, Threshold, class_names

_CELLS_AT_ONCE = 500_000
_ROC_POINTS = 51
_LABEL_BANDS = 5

Estimates = dict[str, Estimate]


class Bootstrap:
    """Measures any scores for some recordings on the same cases and the same resamplings of people."""

    def __init__(self, task: str, metadata: Metadata) -> None:
        self.task, self.cases = metadata.tasks[task], metadata.cases(task)
        self._first_rows = [rows[0] for rows in self.cases.rows]
        self._person = np.unique(metadata.person[self._first_rows], return_inverse=True)[1]
        self._class = metrics.class_of(self.task, self.cases.truth)
        by_class = {index: self._people(self._class == index) for index in np.unique(self._class).tolist()}
        self.sample = Sample(self.task.kind, self.cases.people, by_class)

    def estimates(self, scores: Numbers, threshold: Threshold = None) -> Estimates:
        """Return every figure. One that is not measurable has no value."""
        found = self.resampled(scores, threshold)
        return {name: self.sample.measured(name, estimate) for name, estimate in found.items()}

    def figures(self, scores: Numbers) -> metrics.Figures:
        """Return the figures that there are enough people for, without the cost of their intervals."""
        found = metrics.figures(self.task, self.cases.truth, self._pooled(scores))
        return {name: None if self.sample.shortfall(name) else value for name, value in found.items()}

    def resampled(self, scores: Numbers, threshold: Threshold = None) -> Estimates:
        """Return every figure under each resampling, measurable or not, to be averaged with other folds."""
        known = self.task, self.cases.truth, self._pooled(scores)
        threshold = self._of_cases(threshold)
        found = self._each_resampling(partial(metrics.weighted_figures, *known, threshold=threshold))
        drift = self._each_resampling(partial(metrics.calibration_drift, *known))["drift"]
        return found | {"calibration_error": _either_side(found["calibration_error"], drift)}

    def calibration_line(self, scores: Numbers) -> Estimates:
        """Return a binary task's calibration slope and intercept."""
        found = self._each_resampling(
            partial(metrics.calibration_line, self.cases.truth, self._pooled(scores))
        )
        return {name: self.sample.measured(name, estimate) for name, estimate in found.items()}

    def confusion(self, scores: Numbers, threshold: Threshold) -> list[list[int]]:
        """Count the cases by label, negative first, and then likewise by call."""
        called = self._pooled(scores).round(9) > self._of_cases(threshold)
        return np.bincount(2 * self._class + called, minlength=4).reshape(2, 2).tolist()

    def among_alike(self, scores: Numbers, strata: Strings) -> tuple[Estimate, int]:
        """Return the AUC within strata, and the number of people in strata that have more than one class."""
        own = strata[self._first_rows]
        groups = [own == name for name in sorted(set(own.tolist()) - {""})]
        mixed = [members for members in groups if len(np.unique(self._class[members])) > 1]
        compared = np.logical_or.reduce([np.zeros(len(own), bool), *mixed])
        by_class = {index: self._people(compared & (self._class == index)) for index in set(self._class)}
        sample = Sample(self.task.kind, self._people(compared), by_class)
        measure = partial(metrics.stratified_auc, self._class, self._pooled(scores), mixed)
        return sample.measured("auc", self._each_resampling(measure)["auc"]), sample.people

    def roc(self, scores: Numbers, index: int = 1) -> list[float]:
        """Return a class's sensitivity at each of some evenly spaced false-alarm rates. No score is shown."""
        pooled, positive = self._pooled(scores), self._class == index
        level = np.unique(-(pooled[:, index] if pooled.ndim > 1 else pooled).round(9), return_inverse=True)[1]
        alarms, hits = (
            np.append(0, np.bincount(level, side).cumsum() / side.sum()) for side in (~positive, positive)
        )
        return np.interp(np.linspace(0, 1, _ROC_POINTS), alarms, hits).round(4).tolist()

    def calibration(self, scores: Numbers) -> list[dict[str, float]]:
        """Return the mean score and mean label, with its interval, in each band that enough people reach."""
        labels, pooled = metrics.calibration_pairs(self.task, self.cases.truth, self._pooled(scores))
        return [
            {
                "score": float(pooled[band].mean()),
                "label": float(labels[band].mean()),
                "people": self._people(band),
                **self._mean_interval(labels, band),
            }
            for band in self._large(metrics.score_bands(self.task, pooled))
        ]

    def by_label(self, scores: Numbers) -> list[dict[str, float]]:
        """Return the mean label, and the scores' mean and deviation, in each fifth of the scale."""
        truth, pooled = self.cases.truth, self._pooled(scores)
        bands = metrics.score_bands(self.task, truth) * _LABEL_BANDS // metrics.CALIBRATION_BANDS
        return [
            {"label": float(truth[band].mean()), "score": float(pooled[band].mean())}
            | {"deviation": float(pooled[band].std()), "people": self._people(band)}
            for band in self._large(bands)
        ]

    def by_class(self, scores: Numbers) -> list[dict[str, Any]]:
        """Return each class that has a case: its figures against the rest, and what it is taken for."""
        pooled, cells = self._pooled(scores), []
        for index in np.unique(self._class).tolist():
            cell: dict[str, Any] = {"name": class_names(self.task)[index]}
            members = self._class == index
            against_the_rest = Sample(
                "binary", self.cases.people, {0: self._people(~members), 1: self._people(members)}
            )
            if against_the_rest.shortfall("auc"):
                cell["not_measurable"] = f"it or the other classes have fewer than {FEWEST_PEOPLE} people"
            else:
                found = self._each_resampling(
                    partial(metrics.one_class_figures, index, self.cases.truth, pooled)
                )
                calls = np.bincount(pooled[members].round(9).argmax(axis=1), minlength=pooled.shape[1])
                cell["people"], cell["confusion"] = (
                    self._people(members),
                    (calls / calls.sum()).round(4).tolist(),
                )
                found = {name: against_the_rest.measured(name, estimate) for name, estimate in found.items()}
                cell["figures"] = shown(found, ("auc", "sensitivity", "specificity", "ppv", "f1"))
            cells.append(cell)
        return cells

    def _each_resampling(self, measure: Callable[[Numbers], dict[str, Numbers]]) -> Estimates:
        weights = resamplings(self.cases.people).copy()
        if self.cases.people < FEWEST_PEOPLE:
            weights[1:] = np.nan
        batches = min(len(weights), 1 + len(weights) * len(self._person) // _CELLS_AT_ONCE)
        parts = [measure(some[:, self._person]) for some in np.array_split(weights, batches)]
        return {name: Estimate(np.concatenate([part[name] for part in parts])) for name in parts[0]}

    def _of_cases(self, threshold: Threshold) -> float | Numbers:
        if isinstance(threshold, np.ndarray):
            return threshold[self._first_rows]
        return self.task.threshold if threshold is None else threshold

    def _mean_interval(self, labels: Numbers, band: Flags) -> dict[str, float]:
        """For a share it is Wilson's interval, since resampling would give none around 0 or 1."""
        mean = float(labels[band].mean())
        if self.task.kind == "score":
            weights = resamplings(self.cases.people)[1:, self._person[band]]
            weights = weights[weights.any(axis=1)]
            low, high = np.quantile(weights @ labels[band] / weights.sum(axis=1), [0.025, 0.975]).tolist()
        else:
            pull = 1.96**2 / self._people(band)
            margin = (pull * mean * (1 - mean) + pull**2 / 4) ** 0.5
            low = (mean + pull / 2 - margin) / (1 + pull)
            high = (mean + pull / 2 + margin) / (1 + pull)
        return {"low": min(low, mean), "high": max(high, mean)}

    def _large(self, bands: Rows) -> list[Flags]:
        return [bands == band for band in np.unique(bands) if self._people(bands == band) >= FEWEST_PEOPLE]

    def _pooled(self, scores: Numbers) -> Numbers:
        return metrics.within_scale(self.task, self.cases.pooled(scores))

    def _people(self, chosen: Flags) -> int:
        return len(np.unique(self._person[chosen]))


def _either_side(error: Estimate, drift: Estimate) -> Estimate:
    """Return a calibration error whose draws lie as far to each side as resampling moves the bands' gaps.

    The error adds up absolute gaps, so resampling raises it on average, and a percentile interval would lie
    too high. By the triangle inequality it can be wrong by no more than the gaps' summed movement.
    """
    below = np.arange(len(drift.values)) <= len(drift.values) // 2
    return Estimate((error.values[0] + np.where(below, -drift.values, drift.values)).clip(min=0))


def shown(found: Estimates, keys: Iterable[str]) -> dict[str, Any]:
    """Return those of these figures that were measured, as JSON data."""
    return as_json({key: found[key] for key in keys if key in found})
