"""Results to take into a notebook or a spreadsheet: ``predictions.csv`` and ``metrics.jsonl``.

- ``predictions.csv`` has ``participant,path,site,task,label,score`` for each tested recording and task. A
  task of classes has a row for each class, named as ``emotion.ANG``, with a label of 0 or 1. An unknown label
  is empty. Text that a spreadsheet would run as a formula gets a ``'`` before it. Cross-validation adds
  ``fold``.
- ``metrics.jsonl`` has one figure a line: ``section``, ``task``, ``predictor``, ``group``, ``round``,
  ``metric``, ``value``, ``low``, ``high`` and ``synthetic``. ``section`` is the figure's key in
  ``report.json``. Under ``leakage``, ``task`` is the attack, ``predictor`` the view and ``group`` the
  observation.
"""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sottovoce.evaluation.formatting import figure_of
from sottovoce.storage.files import csv_text

_Data = Mapping[str, Any]
METRICS_COLUMNS = ("section", "task", "predictor", "group", "round", "metric", "value", "low", "high")


class Prediction(NamedTuple):
    """One tested recording's score for one task. A task of classes has one a class, as ``emotion.ANG``."""

    participant: str
    path: str
    site: str
    task: str
    label: float | None
    score: float
    fold: str | None = None

    def as_row(self) -> dict[str, Any]:
        """Return its columns, which include the fold only if it has one."""
        return {key: value for key, value in self._asdict().items() if key != "fold" or value}


def predictions_csv(predictions: Sequence[Prediction]) -> bytes:
    """Return ``predictions.csv``. It names people and their labels, so it must be stored privately."""
    rows = [prediction.as_row() for prediction in predictions]
    return spreadsheet([list(rows[0]), *(list(row.values()) for row in rows)])


def spreadsheet(rows: Iterable[Sequence[object]], encoding: str = "utf-8") -> bytes:
    """Return CSV in which no text runs as a formula, also where a spreadsheet splits lines at semicolons."""
    file = io.StringIO()
    csv.writer(file).writerows([_as_text(c) if isinstance(c, str) else c for c in row] for row in rows)
    return file.getvalue().encode(encoding, errors="replace")


def _as_text(cell: str) -> str:
    return csv_text(" ".join(cell.replace("\t", "\n").splitlines()))


def metrics_jsonl(report: _Data) -> bytes:
    """Return the report's figures, one a line, all with the same keys."""
    lines = [
        dict.fromkeys(METRICS_COLUMNS)
        | {"predictor": "model"}
        | {k: v for k, v in line.items() if k in METRICS_COLUMNS}
        for line in (*_utility(report), *_leakage(report))
    ]
    synthetic = {"synthetic": report["data"]["synthetic"]}
    return "".join(json.dumps(line | synthetic, allow_nan=False) + "\n" for line in lines).encode()


def _utility(report: _Data) -> Iterator[_Data]:
    for task, result in report["results"].items():
        for name, keys in result["figures"].items():
            yield from _lines("results", task, {k: figure_of(result, name, k) for k in keys}, predictor=name)
        for section in ("sites_alone", "attributes_alone"):
            for other in result[section]:
                yield from _lines(section, task, other["figures"], predictor=other["name"])
        for cell in result.get("by_class", ()):
            yield from _lines("by_class", task, cell.get("figures", {}), group=cell["name"])
        for grouping, found in result["groups"].items():
            for cell in found.get("cells", ()):
                yield from _lines("groups", task, cell.get("figures", {}), group=f"{grouping}={cell['name']}")
    for task, points in (report.get("curves") or {}).items():
        for point in points:
            figures = {key: {"value": value} for key, value in point.items() if key != "round"}
            yield from _lines("curves", task, figures, round=point["round"])
    for condition in (report.get("conditions") or {}).get("each", ()):
        for task, found in condition["tasks"].items():
            yield from _lines("conditions", task, found["figures"], group=condition["name"])
    for task, result in report.get("private_results", {}).items():
        yield from _lines("private_results", task, result["figures"])


def _leakage(report: _Data) -> Iterator[_Data]:
    for name, attack in (report.get("leakage") or {}).get("attacks", {}).items():
        for when, seen in attack.get("observations", {}).items():
            for view, finding in seen["views"].items():
                yield from _lines(
                    "leakage", name, {attack["metric"]: finding["figure"]}, predictor=view, group=when
                )


def _lines(section: str, task: str, figures: Mapping[str, _Data], **where: Any) -> Iterator[_Data]:
    return (
        {"section": section, "task": task, "metric": key, **where, **figure}
        for key, figure in figures.items()
    )
