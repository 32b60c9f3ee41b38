"""One task's results on held-out people, beside the baselines. They hold no id and no file name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from sottovoce.evaluation import metrics
from sottovoce.evaluation.estimates import FEWEST_PEOPLE, Estimate, as_json, resamplings
from sottovoce.evaluation.metadata import AGE_BANDS, Metadata, Rows
from sottovoce.evaluation.metrics import HEADLINE, PRIMARY, Flags, Numbers, class_names
from sottovoce.tasks import Score, Task

_OF_NO_CLASS = {  # by kind of task, the figures that do not rest on having people in each class
    "binary": {"brier", "rmse", "calibration_error"},
    "score": {"spearman", "rmse", "calibration_error"},
    "classes": {"brier", "calibration_error"},
}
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

    @property
    def rarer_class(self) -> int:
        """How many people have a case in the smaller of the two largest classes."""
        return sorted([0, 0, *(self._people(self._class == index) for index in np.unique(self._class))])[-2]

    def estimates(self, scores: Numbers, threshold: float | None = None) -> _Estimates:
        """Return every figure. One that rests on a class of a few people has no interval."""
        found = self.resampled(scores, threshold)
        if self.rarer_class < FEWEST_PEOPLE:
            for name in found.keys() - _OF_NO_CLASS[self.task.kind]:
                found[name].values[1:] = np.nan
        return found

    def resampled(self, scores: Numbers, threshold: float | None = None) -> _Estimates:
        """Return every figure under each resampling. With too few people in all, there are none."""
        known = self.task, self.cases.truth, self._pooled(scores)
        return self._each_resampling(partial(metrics.weighted_figures, *known, threshold=threshold))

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
            if min(self._people(members), self._people(~members)) < FEWEST_PEOPLE:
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
    model, drawable = each["model"], bootstrap.rarer_class >= FEWEST_PEOPLE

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

    about = description(task, threshold)
    groupings = {"site": metadata.site, **metadata.attributes, "visit": metadata.visit}
    result: dict[str, Any] = {
        "task": about,
        "people": bootstrap.cases.people,
        "recordings": sum(len(rows) for rows in bootstrap.cases.rows),
        "figures": {other: {key: e.value for key, e in found.items()} for other, found in each.items()},
        "intervals": {other: {key: e.interval for key, e in found.items()} for other, found in each.items()},
        "differences": {other: gain(found) for other, found in each.items() if other != "model"},
        "beats_chance": beats_chance(model),
        "not_measurable": _reasons(bootstrap, model, about["threshold"]),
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
    result["roc"] = {
        other: bootstrap.roc(s) for other, s in predictors.items() if drawable and other != "constant"
    }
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


def _reasons(bootstrap: Bootstrap, model: _Estimates, threshold: float | None) -> dict[str, str]:
    """Say why each of the model's missing figures is missing."""
    varied = np.ptp(bootstrap.cases.truth) > 0
    particular = {"spearman": f"the {'scores' if varied else 'labels'} are all alike"}
    if bootstrap.rarer_class and threshold is not None:
        particular["ppv"] = f"no score is above {threshold:.3g}"
    missing = [key for key, estimate in model.items() if estimate.value is None]
    reasons = {key: particular.get(key, "the labels are all in one class") for key in missing}
    if bootstrap.cases.people < FEWEST_PEOPLE:
        reasons["intervals"] = f"fewer than {FEWEST_PEOPLE} people were tested"
    elif bootstrap.rarer_class < FEWEST_PEOPLE:
        reasons["roc"] = f"one class has fewer than {FEWEST_PEOPLE} people"
    return reasons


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
    if metadata.people(rows) < FEWEST_PEOPLE:
        return f"there are fewer than {FEWEST_PEOPLE} people in it"
    if (
        Bootstrap(task, metadata.take(rows)).rarer_class < 2
    ):  # they would be one person's, or tell everyone's label
        return "one class has fewer than 2 people in it"
    return None
