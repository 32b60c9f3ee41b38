"""One task's results on held-out people, beside the baselines. They hold no id and no file name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from sottovoce.evaluation import metrics
from sottovoce.evaluation.estimates import FEWEST_PEOPLE, Estimate, as_json, resamplings
from sottovoce.evaluation.measurable import Sample
from sottovoce.evaluation.metadata import AGE_BANDS, Metadata, Rows
from sottovoce.evaluation.metrics import HEADLINE, PRIMARY, Flags, Numbers, class_names
from sottovoce.tasks import Score, Task

_CELLS_AT_ONCE = 500_000
_ROC_POINTS = 51
_LABEL_BANDS = 5

_Estimates = dict[str, Estimate]


class Bootstrap:
    """Measures any scores for some recordings on the same cases and the same resamplings of people."""

    def __init__(self, task: str, metadata: Metadata) -> None:
        self.task, self.cases = metadata.tasks[task], metadata.cases(task)
        first = [rows[0] for rows in self.cases.rows]
        self._person = np.unique(metadata.person[first], return_inverse=True)[1]
        self._class = metrics.class_of(self.task, self.cases.truth)
        by_class = {index: self._people(self._class == index) for index in np.unique(self._class).tolist()}
        self.sample = Sample(self.task.kind, self.cases.people, by_class)

    def estimates(self, scores: Numbers, threshold: float | None = None) -> _Estimates:
        """Return every figure. One that is not measurable has no value."""
        found = self.resampled(scores, threshold)
        return {name: self.sample.measured(name, estimate) for name, estimate in found.items()}

    def figures(self, scores: Numbers) -> metrics.Figures:
        """Return the figures that there are enough people for, without the cost of their intervals."""
        found = metrics.figures(self.task, self.cases.truth, self._pooled(scores))
        return {name: None if self.sample.shortfall(name) else value for name, value in found.items()}

    def resampled(self, scores: Numbers, threshold: float | None = None) -> _Estimates:
        """Return every figure under each resampling, measurable or not, to be averaged with other folds."""
        known = self.task, self.cases.truth, self._pooled(scores)
        found = self._each_resampling(partial(metrics.weighted_figures, *known, threshold=threshold))
        drift = self._each_resampling(partial(metrics.calibration_drift, *known))["drift"]
        return found | {"calibration_error": _either_side(found["calibration_error"], drift)}

    def roc(self, scores: Numbers, index: int = 1) -> list[float]:
        """Return a class's sensitivity at each of some evenly spaced false-alarm rates. No score is shown."""
        pooled, positive = self._pooled(scores), self._class == index
        level = np.unique(-(pooled[:, index] if pooled.ndim > 1 else pooled).round(9), return_inverse=True)[1]
        alarms, hits = (
            np.append(0, np.bincount(level, side).cumsum() / side.sum()) for side in (~positive, positive)
        )
        return np.interp(np.linspace(0, 1, _ROC_POINTS), alarms, hits).round(4).tolist()

    def calibration(self, scores: Numbers) -> list[dict[str, float]]:
        """Return the mean score and mean label in each band of scores that enough people reach."""
        labels, pooled = metrics.calibration_pairs(self.task, self.cases.truth, self._pooled(scores))
        return [
            {
                "score": float(pooled[band].mean()),
                "label": float(labels[band].mean()),
                "people": self._people(band),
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
                cell["figures"] = _shown(found, ("auc", "sensitivity", "specificity", "ppv", "f1"))
            cells.append(cell)
        return cells

    def _each_resampling(self, measure: Callable[[Numbers], dict[str, Numbers]]) -> _Estimates:
        weights = resamplings(self.cases.people).copy()
        if self.cases.people < FEWEST_PEOPLE:
            weights[1:] = np.nan
        batches = min(len(weights), 1 + len(weights) * len(self._person) // _CELLS_AT_ONCE)
        parts = [measure(some[:, self._person]) for some in np.array_split(weights, batches)]
        return {name: Estimate(np.concatenate([part[name] for part in parts])) for name in parts[0]}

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


def task_results(
    name: str,
    metadata: Metadata,
    predictors: Mapping[str, Numbers],
    *,
    sites_alone: Mapping[str, Numbers] = {},
    attributes_alone: Mapping[str, Numbers] = {},
    threshold: float | None = None,
) -> dict[str, Any]:
    """Return JSON data on one task.

    Args:
        predictors: Each one's score, or class probabilities, for each recording. One of them is ``model``.
        sites_alone: The same, of a model that each site made by itself.
        attributes_alone: The same, from each attribute with no audio.
        threshold: The model's stored one. Other predictors are cut at the task's cutoff, or 0.5.
    """
    bootstrap, scores = Bootstrap(name, metadata), predictors["model"]
    task, keys = bootstrap.task, HEADLINE[bootstrap.task.kind]
    each = {
        key: bootstrap.estimates(v, threshold if key == "model" else None) for key, v in predictors.items()
    }
    model = each["model"]
    reasons = {key: bootstrap.sample.reason(key, estimate) for key, estimate in model.items()}
    reasons["roc"] = bootstrap.sample.shortfall("auc")

    def gain(other: _Estimates) -> dict[str, Any]:
        return {key: model[key].against(other[key]) for key in keys}

    def beside(others: Mapping[str, Numbers]) -> list[dict[str, Any]]:
        found = {other: bootstrap.estimates(values) for other, values in others.items()}
        return [
            {
                "name": other,
                "figures": _shown(e, keys),
                "difference": gain(e),
                "beats_chance": beats_chance(e),
            }
            for other, e in found.items()
        ]

    groupings = {"site": metadata.site, **metadata.attributes, "visit": metadata.visit}
    result: dict[str, Any] = {
        "task": description(task, threshold),
        "people": bootstrap.cases.people,
        "recordings": sum(len(rows) for rows in bootstrap.cases.rows),
        "figures": {other: {key: e.value for key, e in found.items()} for other, found in each.items()},
        "intervals": {other: {key: e.interval for key, e in found.items()} for other, found in each.items()},
        "differences": {other: gain(found) for other, found in each.items() if other != "model"},
        "beats_chance": beats_chance(model),
        "start_beats_chance": "public_start" in each and beats_chance(each["public_start"]),
        "not_measurable": {key: reason for key, reason in reasons.items() if reason},
        "sites_alone": beside(sites_alone),
        "attributes_alone": beside(attributes_alone),
        "groups": {
            by: _groups(name, metadata, scores, threshold, by, groups) for by, groups in groupings.items()
        },
        "calibration": bootstrap.calibration(scores),
    }
    if task.kind == "classes":
        cells = bootstrap.by_class(scores)
        curves = {
            c["name"]: bootstrap.roc(scores, class_names(task).index(c["name"]))
            for c in cells
            if "figures" in c
        }
        return result | {"roc": curves, "by_class": cells}
    drawn = {} if reasons["roc"] else predictors
    result["roc"] = {other: bootstrap.roc(values) for other, values in drawn.items() if other != "constant"}
    return result | {"by_label": bootstrap.by_label(scores)} if task.kind == "score" else result


def joining_results(
    name: str, metadata: Metadata, sites: Mapping[str, Mapping[str, Numbers]]
) -> list[dict[str, Any]]:
    """Return, on each site's own tested people, the main figure ``alone``, ``federated`` and ``adapted``."""
    found = []
    for site, ways in sites.items():
        if len(rows := metadata.labelled(np.flatnonzero(metadata.site == site), [name])):
            bootstrap = Bootstrap(name, metadata.take(rows))
            key = PRIMARY[bootstrap.task.kind]
            each = {way: bootstrap.estimates(scores[rows])[key] for way, scores in ways.items()}
            gain = each["adapted"].against(each["alone"])
            found.append(
                {"name": site, "people": bootstrap.cases.people, **as_json(each), "difference": gain}
            )
    return [site for site in found if site["people"] >= FEWEST_PEOPLE]


def description(task: Task, threshold: float | None) -> dict[str, Any]:
    """Return what a reader of a task's figures must know of it."""
    return {
        "kind": task.kind,
        "unit": task.per,
        "range": list(task.bounds),
        "classes": list(class_names(task)) or None,
        "positive_from": task.positive_from if isinstance(task, Score) else None,
        "threshold": None if task.kind == "classes" else task.threshold if threshold is None else threshold,
    }


def beats_chance(found: Mapping[str, Estimate]) -> bool:
    """Say whether scores are shown to rank the labels at all."""
    return found["auc"].exceeds(0.5) or ("spearman" in found and found["spearman"].exceeds(0))


def _shown(found: _Estimates, keys: tuple[str, ...]) -> dict[str, Any]:
    return as_json({key: found[key] for key in keys if key in found})


def _groups(
    task: str, metadata: Metadata, scores: Numbers, threshold: float | None, by: str, groups: np.ndarray
) -> dict[str, Any]:
    labelled = np.flatnonzero(np.isfinite(metadata.labels[task]))
    names = sorted(set(groups[labelled].tolist()) - {""}, key=AGE_BANDS.index if by == "age" else None)
    if not names:
        missing = "visits in a known order" if by == "visit" else by
        return {"not_measurable": f"the corpus gives no {missing} for the people tested"}
    rows = {name: labelled[groups[labelled] == name] for name in names}
    faults = {name: _fault(task, metadata, members) for name, members in rows.items()}
    shown = [name for name in names if not faults[name]]
    left_out = labelled[~np.isin(groups[labelled], shown)]
    # Subtracting the groups that are shown from the whole would give the figures of those who are left.
    if shown and len(left_out) and _fault(task, metadata, left_out):
        covering = min(shown, key=lambda name: len(rows[name]))
        faults[covering] = "showing it would give away the figures of a smaller group"

    def cell(members: Rows) -> dict[str, Any]:
        bootstrap = Bootstrap(task, metadata.take(members))
        keys = (*HEADLINE[bootstrap.task.kind], "sensitivity", "specificity")
        return {
            "people": bootstrap.cases.people,
            "figures": _shown(bootstrap.estimates(scores[members], threshold), keys),
        }

    return {
        "cells": [{"name": n} | ({"not_measurable": f} if f else cell(rows[n])) for n, f in faults.items()]
    }


def _fault(task: str, metadata: Metadata, rows: Rows) -> str | None:
    """Say why a group's figures may not be shown."""
    sample = Bootstrap(task, metadata.take(rows)).sample
    if shortfall := sample.shortfall(PRIMARY[sample.kind]):
        return shortfall
    if sample.rarer_class < 2:  # they would be one person's, or tell everyone's label
        return "one class has fewer than 2 people"
    return None
