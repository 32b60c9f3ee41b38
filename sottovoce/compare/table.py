"""From each run's figures to one table, its frontier and its files.

A comparison's ``report.json`` has version 1, ``comparison``, ``cost``, ``columns`` as asked for, those
``shown``, their ``titles``, ``confounds``, ``frontier``, ``data`` and ``variants``. ``data`` has the
``people`` and ``recordings`` that every row uses, and those ``excluded``, as in a simulation's report. A
variant has ``name``, ``private``, ``epsilon``, ``study``, ``encoder``, ``on_frontier``, the ``curve`` that it
is on in a sweep of one setting, ``differences`` from the row that ``against`` names, and ``figures``: the
mean over folds, with each fold's value under ``folds`` if that fold alone is enough to measure it. Each leak
is that of the one attacker who does best over all the folds, and a state wider than INT4 is attacked at its
full width.
"""

import warnings
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np
from scipy.stats import t as student

from sottovoce.compare.columns import bounds_of, column_titles, direction, in_each_fold, shown_columns
from sottovoce.compare.file import Comparison, Variant
from sottovoce.compare.matching import encoder_name
from sottovoce.corpora.exclusions import exclusion_lines
from sottovoce.evaluation import formatting, plots
from sottovoce.evaluation.estimates import DRAWS, Estimate
from sottovoce.evaluation.exports import spreadsheet
from sottovoce.evaluation.formatting import FIGURES
from sottovoce.evaluation.heldout import beats_chance
from sottovoce.evaluation.measurable import Sample
from sottovoce.evaluation.report import render, report_json
from sottovoce.study.load import study_yaml

FRONTIER = "frontier.svg"
_Folds = Sequence[Mapping[str, Estimate]]
_ByFold = Mapping[str, Sequence[Estimate]]  # by column
_ZERO = Estimate(np.zeros(1 + DRAWS))


def table_of(
    comparison: Comparison, figures: Sequence[_Folds], tested: Sample, tested_by_fold: Sequence[Sample]
) -> dict[str, Any]:
    """Return a row for each variant, with every figure and its paired difference from another row's.

    A task's figure is measurable if the people of all folds together are enough for it.
    """
    titles = column_titles(comparison.base.attributes)
    by_fold = {
        variant.name: {name: in_each_fold(name, runs) for name in titles}
        for variant, runs in zip(comparison.variants, figures, strict=True)
    }
    rows = []
    for variant in comparison.variants:
        own = by_fold[variant.name]
        against = variant.entry.against or comparison.variants[0].name
        row = _row(variant) | _figures(own, tested, tested_by_fold)
        row["encoder"] = encoder_name(variant, comparison)
        row["against"] = None if against == variant.name else against
        row["differences"] = _differences(own, by_fold[against], tested) if row["against"] else {}
        rows.append(row)
    shown = shown_columns(comparison.settings.columns, tested.kind)
    useful = next((name for name in shown if name in FIGURES and _any_value(rows, name)), "auc")
    leak = next((name for name in shown if name not in FIGURES and _any_value(rows, name)), "speaker_eer")
    for row in rows:
        row["on_frontier"] = _on_frontier(row, rows, (leak, useful))
    return {
        "columns": list(comparison.settings.columns),
        "shown": shown,
        "titles": titles,
        "frontier": {"x": leak, "y": useful},
        "variants": rows,
    }


def over_folds(folds: Sequence[Estimate], bounds: tuple[float, float] = (-np.inf, np.inf)) -> Estimate:
    """Return the mean over the folds that have a figure, with the wider of two intervals.

    One is from resampling people within each fold. The other is Student's over the folds, which also differ
    in their random start and their noise, so it includes the variation between runs.
    """
    by_people = _by_people(folds)
    values = [fold.value for fold in folds if fold.value is not None]
    if len(values) < 2 or by_people.interval is None:
        return by_people
    error = np.std(values, ddof=1) / np.sqrt(len(values))
    draws = np.mean(values) + error * _student_quantiles(len(values) - 1)
    by_runs = Estimate(np.append(by_people.values[0], draws.clip(*bounds)))
    return max(by_people, by_runs, key=lambda estimate: np.ptp(estimate.interval or 0))


@cache
def _student_quantiles(degrees_of_freedom: int) -> np.ndarray:
    return student.ppf((np.arange(DRAWS) + 0.5) / DRAWS, degrees_of_freedom)


def _by_people(folds: Sequence[Estimate]) -> Estimate:
    # Folds of one size get the same draws, so each is put in another order to make them independent.
    apart = [np.append(fold.values[0], np.roll(fold.values[1:], index)) for index, fold in enumerate(folds)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # no fold has a figure
        mean = np.nanmean(apart, axis=0)
    if any(fold.value is not None and np.isnan(fold.values[1:]).all() for fold in folds):
        mean[1:] = np.nan  # the other folds' spread says nothing of this one's
    return Estimate(mean)


def files_of(report: dict[str, Any]) -> dict[str, bytes]:
    """Return what a comparison writes."""
    x, y = report["frontier"]["x"], report["frontier"]["y"]
    points = [
        row | {"number": number, "x": row["figures"][x], "y": row["figures"][y]}
        for number, row in enumerate(report["variants"], 1)
        if row["on_frontier"] is not None
    ]
    safer = "higher" if direction(x) > 0 else "lower"
    frontier = points and plots.frontier(
        points, f"{report['titles'][x]} ({safer} is more private)", report["titles"][y]
    )
    return {
        "report.json": report_json(report),
        "report.html": render("comparison.html", plot=frontier, **report),
        "table.csv": _csv(report),
    } | ({FRONTIER: frontier.files("svg")["svg"]} if frontier else {})


def markdown(report: Mapping[str, Any]) -> str:
    """Return the table, for a terminal or a paper."""
    columns = report["shown"]
    titles = [report["titles"][name] for name in columns]
    lines = []
    differences = []
    for row in report["variants"]:
        name = row["name"] + ("" if row["beats_chance"] else " (leakage inconclusive)")
        cells = [formatting.with_span(row["figures"][name], 3) for name in columns]
        trusted = f" (trusted {row['trusted_epsilon']:g})" if "trusted_epsilon" in row else ""
        lines.append([name, f"{row['epsilon']:g}{trusted}" if row["private"] else "no DP", *cells])
        if row["against"]:
            cells = [formatting.with_span(row["differences"][name], 3, sign="+") for name in columns]
            differences.append([row["name"], row["against"], *cells])
    table = _markdown_table(["Variant", "Epsilon a run", *titles], lines)
    if differences:
        table += ["", *_markdown_table(["Difference of", "From", *titles], differences)]
    data = report["data"]
    people = f"Every row uses the same {data['recordings']:,} recordings of {data['people']:,} people."
    return "\n".join([*table, "", people, *exclusion_lines(data["excluded"])])


def _markdown_table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> list[str]:
    escaped = [
        [cell.replace("|", r"\|") for cell in line] for line in (header, ["---"] * len(header), *lines)
    ]
    return [f"| {' | '.join(line)} |" for line in escaped]


def _measured(sample: Sample, name: str, estimate: Estimate) -> Estimate:
    """Return a task's figure only if there are enough people for it. An attack has checked that itself."""
    return sample.measured(name, estimate) if name in FIGURES else estimate


def _figures(own: _ByFold, tested: Sample, tested_by_fold: Sequence[Sample]) -> dict[str, Any]:
    means = {name: _measured(tested, name, over_folds(folds, bounds_of(name))) for name, folds in own.items()}
    figures = {}
    for name, mean in means.items():
        each = zip(tested_by_fold, own[name], strict=True)
        values = [_measured(sample, name, fold).value for sample, fold in each]
        figures[name] = mean.as_json() | {"folds": values}
    return {"beats_chance": beats_chance(means), "figures": figures}


def _differences(own: _ByFold, other: _ByFold, tested: Sample) -> dict[str, Any]:
    """Return each figure less another row's, paired by fold and by person."""
    differences = {}
    for name, folds in own.items():
        pairs = zip(folds, other[name], strict=True)
        mean = over_folds([Estimate(ours.values - theirs.values) for ours, theirs in pairs])
        differences[name] = _measured(tested, name, mean).against(_ZERO)
    return differences


def _row(variant: Variant) -> dict[str, Any]:
    study = variant.study
    return {
        "name": variant.name,
        "private": variant.is_private,
        "epsilon": study.privacy.epsilon if study and variant.is_private else None,
        "curve": variant.entry.name if variant.is_on_a_curve else None,
        "baseline": None if study else variant.entry.baseline,
        "pooled": variant.entry.pooled or not study,
        "study": study and study_yaml(study.portable()),
    }


def _any_value(rows: Sequence[Mapping[str, Any]], name: str) -> bool:
    return any(row["figures"][name]["value"] is not None for row in rows)


def _on_frontier(
    row: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], axes: tuple[str, str]
) -> bool | None:
    """Say whether no other row is as good on both axes and better on one; ``None`` if it cannot be placed."""

    def place(variant: Mapping[str, Any]) -> np.ndarray:
        return np.array([variant["figures"][name]["value"] for name in axes], float) * [
            direction(n) for n in axes
        ]

    if np.isnan(place(row)).any():
        return None
    return not any((place(other) >= place(row)).all() and (place(other) > place(row)).any() for other in rows)


def table_lines(report: Mapping[str, Any]) -> list[list[Any]]:
    """Return the header and the rows of ``table.csv``, with each end of an interval in a column."""
    ends = {"value": "", "low": "_low", "high": "_high"}
    measured = [name for name in report["titles"] if _any_value(report["variants"], name)]
    names = list(dict.fromkeys([*report["columns"], *measured]))
    data = "synthetic" if report["data"]["synthetic"] else ", ".join(report["data"]["corpora"])
    lines: list[list[Any]] = [
        ["variant", "data", "epsilon", *(name + suffix for name in names for suffix in ends.values())]
    ]
    for row in report["variants"]:
        figures = [row["figures"][name][end] for name in names for end in ends]
        lines.append([row["name"], data, row["epsilon"] or "no DP", *figures])
    return lines


def _csv(report: Mapping[str, Any]) -> bytes:
    header, *rows = table_lines(report)
    lines = [header]
    for name, data, epsilon, *figures in rows:
        cells = [None if value is None else Decimal(f"{value:.4f}") for value in figures]
        lines.append([name, data, epsilon, *cells])
    return spreadsheet(lines, "utf-8-sig")  # the mark lets Excel read accents
