"""A site's own page: its people, and on them the federated model beside one that it could have trained alone.

Every figure is exact, so the page stays at the site.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sottovoce.evaluation.baselines import fit_probe
from sottovoce.evaluation.bootstrap import Bootstrap, shown
from sottovoce.evaluation.dataset import Dataset
from sottovoce.evaluation.formatting import FIGURES
from sottovoce.evaluation.metadata import Metadata, Rows, Split
from sottovoce.evaluation.metrics import HEADLINE, PRIMARY, Numbers
from sottovoce.evaluation.report import render
from sottovoce.evaluation.report_tables import cohort_columns
from sottovoce.evaluation.tables import Row, Table
from sottovoce.runtime.scorer import Scorer

_FOLDS = 5
_PEOPLE = {"held_out": "Held-out people", "everyone": "Everyone"}


def site_results(dataset: Dataset, scorer: Scorer, split: Split, tasks: Sequence[str]) -> dict[str, Any]:
    """Return JSON data for each task that has a label here.

    ``people`` and ``figures`` are the federated model's on the held-out people. ``held_out`` and ``everyone``
    each have ``people``, the figures of the ``federated`` model and of the one ``alone``, and the ``gain``.
    """
    metadata = dataset.metadata
    federated = dataset.outputs(scorer, dataset.everyone)
    embeddings = dataset.embeddings(scorer.members[0].encode, dataset.everyone)
    points = np.array([windows.mean(axis=0) for windows in embeddings], np.float64)
    results = {}
    for task in tasks:
        if not len(metadata.labelled(dataset.everyone, [task])):
            continue
        scores = federated.scores[task]
        threshold = federated.thresholds[task]
        probe = fit_probe(metadata, task, points, split.known)
        held_out = _compared(
            task, metadata, split.unseen, scores, probe(points) if probe else None, threshold
        )
        cross_validated = _cross_validated(task, metadata, points, scores.shape)
        results[task] = {
            "kind": metadata.tasks[task].kind,
            "people": held_out["people"],
            "figures": {name: figure["value"] for name, figure in held_out.get("federated", {}).items()},
            "held_out": held_out,
            "everyone": _compared(task, metadata, dataset.everyone, scores, cross_validated, threshold),
        }
    return results


def _cross_validated(
    task: str, metadata: Metadata, points: Numbers, shape: tuple[int, ...]
) -> Numbers | None:
    """Score each person by a linear head that the other folds trained, if every fold's labels vary."""
    first_rows = np.unique(metadata.person, return_index=True)[1]
    fold_of = np.empty(len(first_rows), int)
    fold_of[np.argsort(metadata.labels[task][first_rows], kind="stable")] = (
        np.arange(len(first_rows)) % _FOLDS
    )
    folds = fold_of[metadata.person]
    scores = np.zeros(shape)
    for fold in np.unique(folds):
        probe = fit_probe(metadata, task, points, np.flatnonzero(folds != fold))
        if probe is None:
            return None
        scores[folds == fold] = probe(points[folds == fold])
    return scores


def _compared(
    task: str, metadata: Metadata, rows: Rows, federated: Numbers, alone: Numbers | None, threshold: float
) -> dict[str, Any]:
    rows = metadata.labelled(rows, [task])
    if not len(rows):
        return {"people": 0, "not_measurable": "nobody has a label"}
    bootstrap = Bootstrap(task, metadata.take(rows))
    main = PRIMARY[bootstrap.task.kind]
    ours = bootstrap.estimates(federated[rows], threshold)
    found: dict[str, Any] = {"people": bootstrap.cases.people, "federated": shown(ours, ours)}
    if reason := bootstrap.sample.reason(main, ours[main]):
        return found | {"not_measurable": reason}
    if alone is not None:
        own = bootstrap.estimates(alone[rows])
        found |= {"alone": shown(own, own), "gain": ours[main].against(own[main])}
    return found


def site_page(report: Mapping[str, Any]) -> bytes:
    """Return the page for a report that has ``study``, ``site``, ``cohort_table`` and ``results``."""
    people = report["cohort_table"]
    cohort = cohort_columns([people["everyone"], *people["by_site"], *people["by_outcome"]])
    tables = {task: _table(result) for task, result in report["results"].items()}
    data = {"synthetic": report["synthetic"]}
    return render("site.html", report=report, cohort=cohort, tables=tables, data=data, warnings=())


def _table(result: Mapping[str, Any]) -> Table:
    main = PRIMARY[result["kind"]]
    others = [key for key in HEADLINE[result["kind"]] if key != main]
    rows = []
    for group, name in _PEOPLE.items():
        found = result[group]
        note = f"{found['people']:,} people"
        if "not_measurable" in found:
            rows.append(Row(name, note=note, reason=found["not_measurable"]))
            continue
        for way in ("federated", "alone"):
            if way in found:
                gain = found.get("gain") if way == "federated" else None
                cells = [found[way][main], gain, *(found[way][key] for key in others)]
                rows.append(Row(f"{name}: {way}", cells, note, is_main=way == "federated"))
    return Table("Tested on", [FIGURES[main], "Gain over alone", *(FIGURES[key] for key in others)], rows)
