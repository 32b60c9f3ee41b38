"""``report.html``, ``report.json`` and the other files of a run, all from the same data.

``report.json`` has version 1. A *figure* is ``value``, ``low`` and ``high``. ``null`` is not measurable, and
a whole part that is missing has ``not_measurable`` with the reason. A deployment's report has ``simulation:
false``, an empty ``results``, and none of the exact parts. ``private-report.json`` is the same, except that
``results.TASK`` holds each figure of ``private_results.TASK.figures``.

- ``data``: corpora, counts, ``synthetic``, and each site's declared ``size`` and ``tasks``.
- ``data.excluded.TASK.LABEL``: ``recordings``, ``excluded_recordings``, ``people`` and ``excluded_people``,
  for each task that lost a recording to the decoder or the VAD.
- ``data.flow``: the flow of participants. Each ``step`` has ``people``, ``recordings``, both by label under
  ``labels``, and ``excluded`` if it is an exclusion. ``data.before_the_flow`` counts what the readers
  left out.
- ``cohort_table``: ``everyone``, and lists ``by_outcome`` and ``by_site``. Each has ``name``, ``people``,
  ``recordings``, ``age_quartiles`` and ``counts``.
- ``folds``: the number of folds, ``site``, or ``null`` for a held-out set.
- ``privacy``: the privacy statement.
- ``rounds``, in a deployment: how many rounds of training were ``planned``, ``trained`` and ``lost``.
- ``model``: the backbone, objectives, public models and number of trained weights.
- ``bundle``: ``bytes``, and ``correlation_with_torch`` for the worst task, on up to 40 recordings; or
  ``null``.
- ``results.TASK.figures.PREDICTOR``: ``auc``, ``spearman``, ``rmse``, ``macro_f1``, ``f1``, ``accuracy``,
  ``sensitivity``, ``specificity``, ``ppv``, ``npv``, ``calibration_error`` and, for a binary task,
  ``brier``, with the model's ``calibration_slope`` and ``calibration_intercept``. Classes
  have ``auc``, ``balanced_accuracy``, ``macro_f1``, ``accuracy``, ``calibration_error`` and ``brier``. Text
  members add the predictor ``with_text``.
- ``results.TASK.intervals``: the same keys, each ``[low, high]``.
- ``results.TASK.task``: ``kind``, ``unit``, ``range``, ``classes``, ``positive_from`` and the model's
  ``threshold``.
- ``results.TASK.differences.PREDICTOR``: the model less that predictor, as figures with ``p``.
- ``results.TASK.sites_alone``, ``.attributes_alone``: ``name``, ``figures``, ``difference`` and
  ``beats_chance``. ``average_site`` is the same for the mean over the sites.
- ``results.TASK.confusion``, ``.rarer_class``: cases by label and then by call, negative first; the people in
  the rarer class.
- ``results.TASK.among_alike``: for sex, age, site and each attribute, ``name``, the stratified ``auc`` and
  the ``people`` compared.
- ``results.TASK.by_class``: ``name``, ``people``, ``figures`` against the rest, and ``confusion``, the share
  taken for each class.
- ``results.TASK.by_label``: ``label``, ``score``, ``deviation`` and ``people`` in each fifth of a score's
  range.
- ``results.TASK.groups``: for ``site``, ``sex``, ``age``, each attribute, ``visit`` and each column of
  ``report_by``, ``cells`` with ``name``, ``people`` and ``figures``.
- ``results.TASK.roc``, ``.calibration``: sensitivity at 51 evenly spaced false-alarm rates; ``score``,
  ``label`` with its ``low`` and ``high``, and ``people`` by band.
- ``results.TASK.beats_chance``, ``.not_measurable``: whether AUC or Spearman is clear of chance; the reason
  for each missing figure.
- ``results.TASK.start_beats_chance``: the same test of the model before its first round.
- ``private_results.TASK``: ``sites``, ``people`` (noised), ``noise``, ``counts``, ``threshold``, ``roc``,
  ``calibration``, ``groups``, and the ``figures`` ``auc``, ``sensitivity``, ``specificity`` and ``macro_f1``.
  A task of classes has ``auc``, ``accuracy`` and ``macro_f1``.
- ``cohort``, ``cohort_sites``: in a deployment, the noised cohort table and the sites that are in it. A row
  has ``variable``, ``value``, ``count``, ``low``, ``high`` and ``swamped``.
- ``leakage.attacks.ATTACK``: for each attribute, ``speaker`` and ``membership``, its ``metric``, ``chance``,
  ``people`` and ``observations``. Each of those (``window``, ``clip``, ``long``) has ``verdict``, ``reason``
  and ``views``. A view has ``figure``, ``attacker``, ``attackers``, ``luck`` and ``found``. Attributes add
  ``auc``; speaker adds ``top1``, ``top5``, ``eer_same_sex_and_site`` and ``information_bits``.
- ``leakage.voice_similarity.WHEN``: ``deid``, ``gvd_db``, and the same under ``control``.
- ``leakage.code_entropy_bits``, ``.inconclusive``: the entropy of the codes; the reason, if the model is
  useless.
- ``curves.TASK``: ``round``, ``auc`` and ``rmse`` (for classes ``brier``; a score adds ``spearman``) of the
  first member's uncalibrated weights, on up to 2,000 held-out recordings.
- ``maps``: for ``code`` and ``unprotected``, cells with ``x``, ``y``, ``people``, and the mean ``label`` and
  share ``female``.
- ``comparisons.kind``: how the rows without DP were made.
- ``codes``: in the demo, for the plain and the private code, its ``name``, ``objectives`` and ``rounds``,
  and the ``metric`` and ``figure`` of each of its ``tasks`` and ``attacks``.
- ``conditions``, ``evaluation``: from ``evaluate``, ``each`` condition's ``coverage``, and each task's
  figures and ``coverage_by_label``; whether the training people were given, and whether the people tested are
  ``held_out``.
- ``warnings``, ``confounds``, ``versions``: what the run warned of; those warnings that say something else
  predicts a label; Sottovoce, Python and the libraries.
"""

import json
import platform
import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sottovoce import __version__
from sottovoce.corpora.exclusions import exclusion_warnings
from sottovoce.evaluation import formatting, plots
from sottovoce.evaluation.estimates import FEWEST_PEOPLE
from sottovoce.evaluation.exports import Prediction, metrics_jsonl, predictions_csv
from sottovoce.evaluation.methods_text import methods_paragraph
from sottovoce.evaluation.metrics import HEADLINE, PRIMARY
from sottovoce.evaluation.private.plots import private_plots
from sottovoce.evaluation.report_tables import tables_of
from sottovoce.evaluation.run_folder import METHODS, METRICS, PREDICTIONS, PRIVATE_JSON, PRIVATE_PAGE
from sottovoce.evaluation.summary import Answer, confound_lines, is_held_out, summary_of
from sottovoce.evaluation.tables import Count, csv_files
from sottovoce.runtime.bundle import MODEL
from sottovoce.study.load import study_yaml
from sottovoce.study.schema import Study

REPORT_VERSION = 1
# What only some kinds of report have: a deployment's has no exact figure, and an evaluation's no training.
_OPTIONAL = (
    "simulation",
    "preview",
    "folds",
    "cohort",
    "evaluation",
    "leakage",
    "maps",
    "curves",
    "comparisons",
    "codes",
    "conditions",
)


def report_json(report: dict[str, Any]) -> bytes:
    """Return strict JSON: no NaN and no infinity."""
    whole = {"version": REPORT_VERSION, **report, "versions": library_versions()}
    return json.dumps(whole, indent=1, allow_nan=False).encode() + b"\n"


def report_html(report: dict[str, Any], study_yaml: str, methods: str = "") -> bytes:
    """Return one page that needs no network and runs no script."""
    whole = _with_every_part(report)
    drawn = {task: plots.task_plots(whole, task) for task in whole["results"]}
    facts = {
        "summary": summary_of(whole),
        "confounded": confound_lines(whole),
        "held_out": is_held_out(whole),
        "plots": drawn,
        "tables": tables_of(whole),
        "methods": methods,
    }
    return render("report.html", study_yaml=study_yaml, **facts, **whole)


def _with_every_part(report: dict[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(_OPTIONAL) | {"private_results": {}, "confounds": []} | report


def short_summary(report: dict[str, Any]) -> list[Answer]:
    """Return the page's opening answers, the privacy statement and the warnings, each under a heading."""
    whole = _with_every_part(report)
    lines = (
        [Answer("Synthetic data.", "These figures say nothing about patients.")]
        if whole["data"]["synthetic"]
        else []
    )
    for question, answers in summary_of(whole).items():
        lines.append(Answer(question, " ".join(f"{answer.verdict} {answer.detail}" for answer in answers)))
    if not is_held_out(whole):
        lines.append(Answer("Warning.", "If these people trained the model, the figures flatter it."))
    lines += [Answer("Warning.", line) for line in whole["warnings"]]
    privacy = whole["privacy"].get("summary", "The model states no DP guarantee.")
    return [
        *lines,
        Answer("Privacy.", f"{privacy} These figures are exact, so they are not a private release."),
    ]


def evaluation_files(report: dict[str, Any], predictions: Sequence[Prediction]) -> dict[str, bytes]:
    """Return the files of an evaluation, by name."""
    files = {"report.json": report_json(report), "report.html": report_html(report, "")}
    return files | export_files(report, predictions)


def render(template: str, **data: Any) -> bytes:
    """Fill one of the package's pages. Every name in ``data`` is escaped, so it stays text."""
    pages = Environment(
        loader=PackageLoader("sottovoce.evaluation"), autoescape=True, undefined=StrictUndefined
    )
    pages.tests["count"] = lambda cell: isinstance(cell, Count)
    pages.globals |= {
        "formatting": formatting,
        "private_plots": private_plots,
        "headline": HEADLINE,
        "primary": PRIMARY,
        "fewest": FEWEST_PEOPLE,
        "exclusion_warnings": exclusion_warnings,
    }
    page = pages.get_template(template).render(data, versions=library_versions())
    return re.sub(r"\n\s*\n", "\n", page).encode(errors="replace")


def study_files(study: Study, report: dict[str, Any], bundle: bytes | None) -> dict[str, bytes]:
    """Return the files that a simulated or a deployed study ends with, by name."""
    mark = _synthetic_mark(report)
    methods = methods_paragraph(study, report)
    return ({MODEL: bundle} if bundle else {}) | {
        METHODS: f"{methods}\n".encode(errors="replace"),
        "study.yaml": (mark + study_yaml(study)).encode(),
        "report.json": report_json(report),
        "report.html": report_html(report, mark + study_yaml(study.portable()), methods),
    }


def private_json(report: dict[str, Any]) -> dict[str, bytes]:
    """Return a deployment's report with its private figures under ``results``, by file name."""
    results = {task: result["figures"] for task, result in report["private_results"].items()}
    return {PRIVATE_JSON: report_json(report | {"results": results})}


def preview_files(study: Study, report: dict[str, Any]) -> dict[str, bytes]:
    """Return the report that a deployment of a simulated study would have had, by file name."""
    settings = _synthetic_mark(report) + study_yaml(study.portable())
    page = report_html(report, settings, methods_paragraph(study, report))
    return {PRIVATE_PAGE: page} | private_json(report)


def _synthetic_mark(report: dict[str, Any]) -> str:
    return "# This study was run on synthetic data.\n" if report["data"]["synthetic"] else ""


def export_files(report: dict[str, Any], predictions: Sequence[Prediction]) -> dict[str, bytes]:
    """Return what is written beside a report, by name: its tables and, where people were tested, more."""
    files = dict(csv_files(tables_of(report), synthetic=report["data"]["synthetic"]))
    if predictions:
        files |= {PREDICTIONS: predictions_csv(predictions), METRICS: metrics_jsonl(report)}
        files |= dict(plots.figure_files(report))
    return files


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
