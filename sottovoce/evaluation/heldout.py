"""One task's results on held-out people, beside the baselines. They hold no id and no file name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sottovoce.evaluation.estimates import FEWEST_PEOPLE, Estimate, as_json, resamplings
from sottovoce.evaluation.metadata import AGE_BANDS, Metadata, Rows
from sottovoce.evaluation.metrics import Numbers, is_positive, score_bands, weighted_figures, within_scale
from sottovoce.tasks import TASK_RANGES

HEADLINE = {"agitation": ("auc", "spearman", "rmse"), "depression": ("auc", "macro_f1", "brier")}
_GROUPINGS = {"site": "site", "sex": "sex", "age": "age", "visit": "visits in a known order"}
_OF_NO_CLASS = {
    "agitation": {"spearman", "rmse", "calibration_error"},
    "depression": {"brier", "rmse", "calibration_error"},
}
_CELLS_AT_ONCE = 500_000
_ROC_POINTS = 51


class Bootstrap:
    """Measures any scores for some recordings on the same cases and the same resamplings of people."""

    def __init__(self, task: str, metadata: Metadata) -> None:
        self.task, self.cases = task, metadata.cases(task)
        first = [rows[0] for rows in self.cases.rows]
        self._person = np.unique(metadata.person[first], return_inverse=True)[1]
        self._positive = is_positive(task, self.cases.truth)

    @property
    def rarer_class(self) -> int:
        """How many people have a case in the class that fewer have."""
        return min(self._people(self._positive), self._people(~self._positive))

    def estimates(self, scores: Numbers) -> dict[str, Estimate]:
        """Return every figure. One that rests on a class of a few people has no interval."""
        found = self.resampled(scores)
        if self.rarer_class < FEWEST_PEOPLE:
            for name in found.keys() - _OF_NO_CLASS[self.task]:
                found[name].values[1:] = np.nan
        return found

    def resampled(self, scores: Numbers) -> dict[str, Estimate]:
        """Return every figure under each resampling. With too few people in all, there are none."""
        pooled, weights = self._pooled(scores), resamplings(self.cases.people)
        if self.cases.people < FEWEST_PEOPLE:
            weights[1:] = np.nan
        parts = [
            weighted_figures(self.task, self.cases.truth, pooled, some[:, self._person])
            for some in np.array_split(
                weights, min(len(weights), 1 + len(weights) * len(pooled) // _CELLS_AT_ONCE)
            )
        ]
        return {name: Estimate(np.concatenate([part[name] for part in parts])) for name in parts[0]}

    def roc(self, scores: Numbers) -> list[float]:
        """Return the sensitivity at each of some evenly spaced false-alarm rates. No score is shown."""
        level = np.unique(-self._pooled(scores).round(9), return_inverse=True)[1]
        alarms, hits = (
            np.append(0, np.bincount(level, side).cumsum() / side.sum())
            for side in (~self._positive, self._positive)
        )
        return np.interp(np.linspace(0, 1, _ROC_POINTS), alarms, hits).round(4).tolist()

    def calibration(self, scores: Numbers) -> list[dict[str, float]]:
        """Return the mean score and mean label in each band of scores that enough people reach."""
        pooled = self._pooled(scores)
        bands = score_bands(self.task, pooled)
        return [
            {
                "score": float(pooled[in_band].mean()),
                "label": float(self.cases.truth[in_band].mean()),
                "people": count,
            }
            for in_band in (bands == band for band in np.unique(bands))
            if (count := self._people(in_band)) >= FEWEST_PEOPLE
        ]

    def _pooled(self, scores: Numbers) -> Numbers:
        return within_scale(self.task, self.cases.pooled(scores))

    def _people(self, chosen: np.ndarray) -> int:
        return len(np.unique(self._person[chosen]))


def task_results(
    task: str, metadata: Metadata, predictors: Mapping[str, Numbers], alone: Mapping[str, Numbers]
) -> dict[str, Any]:
    """Return JSON data from each predictor's score for each recording. One of them is ``model``.

    ``alone`` has the scores of a model that each site made by itself.
    """
    bootstrap = Bootstrap(task, metadata)
    each = {name: bootstrap.estimates(scores) for name, scores in predictors.items()}
    model, drawable = each["model"], bootstrap.rarer_class >= FEWEST_PEOPLE
    by_site = {site: bootstrap.estimates(scores) for site, scores in alone.items()}
    return {
        "people": bootstrap.cases.people,
        "recordings": sum(len(rows) for rows in bootstrap.cases.rows),
        "figures": {name: {key: e.value for key, e in found.items()} for name, found in each.items()},
        "intervals": {name: {key: e.interval for key, e in found.items()} for name, found in each.items()},
        "differences": {name: _gain(task, model, found) for name, found in each.items() if name != "model"},
        "beats_chance": beats_chance(model),
        "not_measurable": _reasons(bootstrap, model),
        "sites_alone": [
            {"name": site, "figures": _headline(task, found), "difference": _gain(task, model, found)}
            for site, found in by_site.items()
        ],
        "groups": {name: _groups(task, metadata, predictors["model"], name) for name in _GROUPINGS},
        "roc": {name: bootstrap.roc(s) for name, s in predictors.items() if drawable and name != "constant"},
        "calibration": bootstrap.calibration(predictors["model"]),
    }


def beats_chance(found: Mapping[str, Estimate]) -> bool:
    """Say whether scores are shown to rank the labels at all."""
    return found["auc"].exceeds(0.5) or found["spearman"].exceeds(0)


def _headline(task: str, found: Mapping[str, Estimate]) -> dict[str, Any]:
    return {key: found[key].as_json() for key in HEADLINE[task]}


def _gain(task: str, model: Mapping[str, Estimate], other: Mapping[str, Estimate]) -> dict[str, Any]:
    return {key: model[key].against(other[key]) for key in HEADLINE[task]}


def _reasons(bootstrap: Bootstrap, model: Mapping[str, Estimate]) -> dict[str, str]:
    """Say why each of the model's missing figures is missing."""
    middle = TASK_RANGES[bootstrap.task] / 2
    varied = np.ptp(bootstrap.cases.truth) > 0
    particular = {"spearman": f"the {'scores' if varied else 'labels'} are all alike"}
    if bootstrap.rarer_class:
        particular["ppv"] = f"no score is above {middle:g}"
    reasons = {
        key: particular.get(key, "the labels are all in one class")
        for key, estimate in model.items()
        if estimate.value is None
    }
    if bootstrap.cases.people < FEWEST_PEOPLE:
        reasons["intervals"] = f"fewer than {FEWEST_PEOPLE} people were tested"
    elif bootstrap.rarer_class < FEWEST_PEOPLE:
        reasons["roc"] = f"one class has fewer than {FEWEST_PEOPLE} people"
    return reasons


def _groups(task: str, metadata: Metadata, scores: Numbers, grouping: str) -> dict[str, Any]:
    groups, labelled = getattr(metadata, grouping), np.flatnonzero(np.isfinite(metadata.labels(task)))
    names = sorted(set(groups[labelled].tolist()) - {""}, key=AGE_BANDS.index if grouping == "age" else None)
    if not names:
        return {"not_measurable": f"the corpus gives no {_GROUPINGS[grouping]} for the people tested"}
    rows = {name: labelled[groups[labelled] == name] for name in names}
    faults = {name: _fault(task, metadata, members) for name, members in rows.items()}
    shown = [name for name in names if not faults[name]]
    left_out = labelled[~np.isin(groups[labelled], shown)]
    # Subtracting the groups that are shown from the whole would give the figures of those who are left.
    if shown and len(left_out) and _fault(task, metadata, left_out):
        covering = min(shown, key=lambda name: len(rows[name]))
        faults[covering] = "showing it would give away the figures of a smaller group"
    return {
        "cells": [
            {"name": name}
            | ({"not_measurable": fault} if fault else _cell(task, metadata, scores, rows[name]))
            for name, fault in faults.items()
        ]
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


def _cell(task: str, metadata: Metadata, scores: Numbers, rows: Rows) -> dict[str, Any]:
    bootstrap = Bootstrap(task, metadata.take(rows))
    found = bootstrap.estimates(scores[rows])
    shown = (*HEADLINE[task], "sensitivity", "specificity")
    return {"people": bootstrap.cases.people, "figures": as_json({key: found[key] for key in shown})}
