"""One task's results on held-out people, beside the baselines. They hold no id and no file name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sottovoce.evaluation.bootstrap import Bootstrap, Estimates, shown
from sottovoce.evaluation.estimates import FEWEST_PEOPLE, Estimate, as_json
from sottovoce.evaluation.metadata import Metadata
from sottovoce.evaluation.metrics import HEADLINE, PRIMARY, Numbers, class_names
from sottovoce.evaluation.subgroups import Subgroups, strata_of
from sottovoce.tasks import Score, Task


def task_results(
    name: str,
    metadata: Metadata,
    predictors: Mapping[str, Numbers],
    *,
    sites_alone: Mapping[str, Numbers] = {},
    attributes_alone: Mapping[str, Numbers] = {},
    threshold: float | None = None,
    own_thresholds: Numbers | None = None,
) -> dict[str, Any]:
    """Return JSON data on one task.

    Args:
        predictors: Each one's score, or class probabilities, for each recording. One of them is ``model``.
        sites_alone: The same, of a model that each site made by itself.
        attributes_alone: The same, from each attribute with no audio.
        threshold: The model's stored one. Other predictors are cut at the task's cutoff, or 0.5.
        own_thresholds: Out of fold, the threshold of the model that scored each recording.
    """
    bootstrap = Bootstrap(name, metadata)
    task = bootstrap.task
    keys = HEADLINE[task.kind]
    scores = predictors["model"]
    if own_thresholds is None:
        own_thresholds = np.full(len(scores), task.threshold if threshold is None else threshold)
    model = bootstrap.estimates(scores, own_thresholds)
    if task.kind == "binary":
        model |= bootstrap.calibration_line(scores)
    others = {other: bootstrap.estimates(values) for other, values in predictors.items() if other != "model"}
    each = {"model": model} | others
    sites = {site: bootstrap.estimates(values) for site, values in sites_alone.items()}
    attributes = {attribute: bootstrap.estimates(values) for attribute, values in attributes_alone.items()}
    reasons = {key: bootstrap.sample.reason(key, estimate) for key, estimate in model.items()}
    reasons["roc"] = bootstrap.sample.shortfall("auc")

    def gain(other: Estimates) -> dict[str, Any]:
        return {key: model[key].against(other[key]) for key in keys}

    def beside(other: str, found: Estimates) -> dict[str, Any]:
        figures = shown(found, keys)
        return {
            "name": other,
            "figures": figures,
            "difference": gain(found),
            "beats_chance": beats_chance(found),
        }

    result: dict[str, Any] = {
        "task": description(task, threshold),
        "people": bootstrap.cases.people,
        "rarer_class": bootstrap.sample.rarer_class,
        "recordings": sum(len(rows) for rows in bootstrap.cases.rows),
        "figures": {other: {key: e.value for key, e in found.items()} for other, found in each.items()},
        "intervals": {other: {key: e.interval for key, e in found.items()} for other, found in each.items()},
        "differences": {other: gain(found) for other, found in others.items()},
        "beats_chance": beats_chance(model),
        "start_beats_chance": "public_start" in each and beats_chance(each["public_start"]),
        "not_measurable": {key: reason for key, reason in reasons.items() if reason},
        "sites_alone": [beside(site, found) for site, found in sites.items()],
        "average_site": beside("The average site", _mean_of(list(sites.values()), keys)) if sites else None,
        "attributes_alone": [beside(attribute, found) for attribute, found in attributes.items()],
        "among_alike": [] if reasons["roc"] else _among_alike(bootstrap, metadata, scores, attributes_alone),
        "groups": Subgroups(name, metadata, scores, own_thresholds).results(),
        "calibration": bootstrap.calibration(scores),
    }
    if task.kind == "classes":
        cells = bootstrap.by_class(scores)
        measured = [cell["name"] for cell in cells if "figures" in cell]
        curves = {one: bootstrap.roc(scores, class_names(task).index(one)) for one in measured}
        return result | {"roc": curves, "by_class": cells}
    drawn = {} if reasons["roc"] else predictors
    result["roc"] = {other: bootstrap.roc(values) for other, values in drawn.items() if other != "constant"}
    result["confusion"] = None if reasons["roc"] else bootstrap.confusion(scores, own_thresholds)
    return result | {"by_label": bootstrap.by_label(scores)} if task.kind == "score" else result


def _mean_of(each: list[Estimates], keys: tuple[str, ...]) -> Estimates:
    """Average within each resampling, so that the mean can be paired with any other estimate."""
    return {key: Estimate(np.mean([found[key].values for found in each], axis=0)) for key in keys}


def _among_alike(
    bootstrap: Bootstrap, metadata: Metadata, scores: Numbers, attributes_alone: Mapping[str, Numbers]
) -> list[dict[str, Any]]:
    """Age varies within its strata, so what age alone still reaches there is given too."""
    found = []
    for name, strata in strata_of(metadata).items():
        auc, people = bootstrap.among_alike(scores, strata)
        row = {"name": name, "people": people, "auc": auc.as_json()}
        if name == "age" and name in attributes_alone:
            row["attribute_alone"] = bootstrap.among_alike(attributes_alone[name], strata)[0].as_json()
        found.append(row)
    return found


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
