"""``report.html``, ``report.json`` and the other files of a run, all from the same data."""

import json
import platform
import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sottovoce import __version__
from sottovoce.evaluation import formatting, plots
from sottovoce.evaluation.estimates import FEWEST_PEOPLE
from sottovoce.evaluation.exports import Prediction, metrics_jsonl, predictions_csv
from sottovoce.evaluation.metrics import HEADLINE, PRIMARY
from sottovoce.evaluation.run_folder import METRICS, PREDICTIONS
from sottovoce.evaluation.summary import confound_lines, is_held_out, summary_of
from sottovoce.runtime.bundle import MODEL
from sottovoce.study.load import study_yaml
from sottovoce.study.schema import Study

REPORT_VERSION = 1
# What only some kinds of report have: a deployment's has no exact figure, and an evaluation's no training.
_OPTIONAL = ("simulation", "evaluation", "leakage", "maps", "curves", "comparisons", "conditions")


def report_json(report: dict[str, Any]) -> bytes:
    """Return strict JSON: no NaN and no infinity."""
    whole = {"version": REPORT_VERSION, **report, "versions": library_versions()}
    return json.dumps(whole, indent=1, allow_nan=False).encode() + b"\n"


def report_html(report: dict[str, Any], study_yaml: str) -> bytes:
    """Return one page that needs no network and runs no script."""
    whole: dict[str, Any] = dict.fromkeys(_OPTIONAL) | {"private_results": {}, "confounds": []} | report
    drawn = {task: plots.task_plots(whole, task) for task in whole["results"]}
    facts = {
        "summary": summary_of(whole),
        "confounded": confound_lines(whole),
        "held_out": is_held_out(whole),
        "plots": drawn,
    }
    return render("report.html", study_yaml=study_yaml, **facts, **whole)


def render(template: str, **data: Any) -> bytes:
    """Fill one of the package's pages. Every name in ``data`` is escaped, so it stays text."""
    pages = Environment(
        loader=PackageLoader("sottovoce.evaluation"), autoescape=True, undefined=StrictUndefined
    )
    pages.globals |= {
        "formatting": formatting,
        "headline": HEADLINE,
        "primary": PRIMARY,
        "fewest": FEWEST_PEOPLE,
    }
    page = pages.get_template(template).render(data, versions=library_versions())
    return re.sub(r"\n\s*\n", "\n", page).encode(errors="replace")


def study_files(study: Study, report: dict[str, Any], bundle: bytes | None) -> dict[str, bytes]:
    """Return the files that a simulated or a deployed study ends with, by name."""
    mark = "# This study was run on synthetic data.\n" if report["data"]["synthetic"] else ""
    return ({MODEL: bundle} if bundle else {}) | {
        "study.yaml": (mark + study_yaml(study)).encode(),
        "report.json": report_json(report),
        "report.html": report_html(report, mark + study_yaml(study.portable())),
    }


def export_files(report: dict[str, Any], predictions: Sequence[Prediction]) -> dict[str, bytes]:
    """Return what is written beside a report where people were tested, by name."""
    if not predictions:
        return {}
    tables = {PREDICTIONS: predictions_csv(predictions), METRICS: metrics_jsonl(report)}
    return tables | dict(plots.figure_files(report))


_LIBRARIES = ("torch", "flwr", "opacus", "ai-edge-litert", "numpy", "scipy", "scikit-learn")


@cache
def library_versions() -> dict[str, str]:
    """Return the version of Sottovoce, Python and each library that can move a figure."""
    return {"sottovoce": __version__, "python": platform.python_version()} | {
        name: _version(name) for name in _LIBRARIES
    }


def _version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "not installed"
