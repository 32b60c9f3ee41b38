"""Each table of a report, from its JSON data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sottovoce.evaluation.cohort_table import UNKNOWN
from sottovoce.evaluation.formatting import (
    FIGURES,
    MEANINGS,
    METRICS,
    OBSERVATIONS,
    PREDICTORS,
    VIEWS,
    attack_title,
    figure_of,
    title,
)
from sottovoce.evaluation.metrics import HEADLINE, PRIMARY
from sottovoce.evaluation.subgroups import YEARS_ALIKE
from sottovoce.evaluation.tables import Count, Recorded, Row, Table

_Data = Mapping[str, Any]
_Named = Iterator[tuple[str, Table]]


def tables_of(report: _Data) -> dict[str, Table]:
    """Return every table that has a row, by the name of its CSV file."""
    tables = dict(_people(report))
    for task, result in report["results"].items():
        tables |= {f"{task}-{name}": table for name, table in _results(result)}
        if (report.get("conditions") or {}).get("each"):
            tables[f"{task}-conditions"] = _conditions(task, result["task"]["kind"], report["conditions"])
    for task, result in report.get("private_results", {}).items():
        tables[f"{task}-private"] = _private(result)
    tables["leakage"] = _leakage((report.get("leakage") or {}).get("attacks", {}))
    if report.get("codes"):
        tables["codes"] = _codes(report["codes"])
    tables["budget"] = _budget(report)
    return {name: table for name, table in tables.items() if table.rows}


def _people(report: _Data) -> _Named:
    if report.get("cohort"):
        yield "cohort", _noised_cohort(report["cohort"])
    if exact := report.get("cohort_table"):
        yield "cohort", cohort_columns([exact["everyone"], *exact["by_outcome"]])
        if exact["by_site"]:
            yield "cohort-by-site", cohort_columns(exact["by_site"])
    if report["data"].get("flow"):
        yield "flow", _flow(report["data"]["flow"])


def cohort_columns(groups: Sequence[_Data]) -> Table:
    """Return the exact cohort table, with a column for each of these groups."""

    def ages(quartiles: Sequence[float] | None) -> dict[str, float] | None:
        return dict(zip(("low", "value", "high"), quartiles, strict=True)) if quartiles else None

    rows = [
        Row("People", [group["people"] for group in groups], is_main=True),
        Row("Recordings", [group["recordings"] for group in groups]),
    ]
    for variable, values in groups[0]["counts"].items():
        if variable == "age" and any(group["age_quartiles"] for group in groups):
            rows.append(
                Row("Age", [ages(group["age_quartiles"]) for group in groups], "median and quartiles")
            )
        is_known = any(group["counts"][variable][UNKNOWN] < group["people"] for group in groups)
        for value in values:
            counts = [Count(group["counts"][variable][value], group["people"]) for group in groups]
            if any(count.number for count in counts) or (is_known and value != UNKNOWN):
                rows.append(Row(f"{title(variable)}: {value}", counts))
    return Table("", [title(group["name"]) for group in groups], rows, digits=0)


def _noised_cohort(cells: Sequence[_Data]) -> Table:
    everyone = cells[0]["count"]
    rows = []
    for cell in cells:
        is_total = cell is cells[0]
        name = "Everyone" if is_total else f"{title(cell['variable'])}: {cell['value']}"
        if cell["swamped"] and cell["high"]:
            rows.append(Row(name, reason=f"the noise swamps it; at most {cell['high']:,}"))
        else:
            count = cell["count"] if is_total else Count(cell["count"], max(everyone, cell["count"]))
            rows.append(Row(name, [count, f"{cell['low']:,} to {cell['high']:,}"], is_main=is_total))
    return Table("", ["People", "95% interval"], rows)


def _flow(steps: Sequence[_Data]) -> Table:
    """A task for which nobody has a label gets no columns."""
    labels = [(task, label) for task, own in steps[0]["labels"].items() if len(own) > 1 for label in own]
    nobody = {"people": 0, "recordings": 0}

    def both(counts: _Data) -> Recorded:
        return Recorded(counts["people"], counts["recordings"])

    rows = [
        Row(
            f"Excluded: {step['step'][0].lower()}{step['step'][1:]}"
            if step.get("excluded")
            else step["step"],
            [both(step), *(both(step["labels"][task].get(label, nobody)) for task, label in labels)],
        )
        for step in steps
    ]
    return Table(
        "People (recordings)", ["Everyone", *(f"{title(task)} {label}" for task, label in labels)], rows
    )


def _results(result: _Data) -> _Named:
    kind = result["task"]["kind"]
    yield "figures", _figures(result)
    yield "alternatives", _alternatives(result)
    yield "among-alike", _among_alike(result)
    yield "sites", _joining(result.get("joining", ()), PRIMARY[kind])
    yield "calibration", _calibration(result["calibration"])
    if result.get("confusion"):
        negative, positive = result["confusion"]
        rows = [Row("Positive", positive[::-1]), Row("Negative", negative[::-1])]
        yield "confusion", Table("Label", ["Called positive", "Called negative"], rows)
    if kind == "classes":
        yield "by-class", _cells("Class", result["by_class"], ("auc", "sensitivity", "specificity", "ppv"))
        rows = [Row(cell["name"], cell["confusion"]) for cell in result["by_class"] if "confusion" in cell]
        yield "confusion", Table("Share of the label that is called", result["task"]["classes"], rows)
    usual = []
    for grouping, found in result["groups"].items():
        if found.get("requested"):
            yield f"by-{grouping}", _requested(grouping, found["cells"], kind)
        else:
            for cell in found.get("cells", [found]):
                name = ": ".join(filter(None, [title(grouping), cell.get("name")]))
                usual.append({**cell, "name": name})
    yield "groups", _cells("Group", usual, HEADLINE[kind])


def _figures(result: _Data) -> Table:
    rows = []
    for key in result["figures"]["model"]:
        if key in MEANINGS:
            reason = result["not_measurable"].get(key, "")
            rows.append(
                Row(FIGURES[key], [] if reason else [figure_of(result, "model", key)], MEANINGS[key], reason)
            )
    return Table("Figure", ["This model"], rows)


def _alternatives(result: _Data) -> Table:
    """The main figure and the gain in it come first, so that a phone shows both."""
    kind = result["task"]["kind"]
    main = PRIMARY[kind]
    others = [key for key in HEADLINE[kind] if key != main]

    def row(name: str, figures: _Data, difference: _Data | None) -> Row:
        cells = [figures[main], difference and difference[main], *(figures[key] for key in others)]
        return Row(name, cells, is_main=difference is None)

    rows = [
        row(
            name, {key: figure_of(result, one, key) for key in HEADLINE[kind]}, result["differences"].get(one)
        )
        for one, name in PREDICTORS.items()
        if one in result["figures"]
    ]
    sites = [*filter(None, [result["average_site"]]), *result["sites_alone"]]
    rows += [row(f"{site['name']} alone, no DP", site["figures"], site["difference"]) for site in sites]
    rows += [
        row(f"Only {one['name']}, no audio", one["figures"], one["difference"])
        for one in result["attributes_alone"]
    ]
    return Table("Predictor", [FIGURES[main], "The model's gain", *(FIGURES[key] for key in others)], rows)


def _among_alike(result: _Data) -> Table:
    rows = []
    for found in result["among_alike"]:
        name = f"Age, in bands of {YEARS_ALIKE} years" if found["name"] == "age" else title(found["name"])
        rows.append(Row(name, [found["people"], found["auc"], found.get("attribute_alone")]))
    return Table("Alike in", ["People compared", "The model's AUC", "AUC of age alone"], rows)


def _joining(sites: Sequence[_Data], main: str) -> Table:
    ways = ("alone", "federated", "adapted", "difference")
    rows = [Row(site["name"], [site[way] for way in ways], f"{site['people']} people") for site in sites]
    columns = ["Alone, no DP", "Federated", "Federated, then adapted", "Its gain over alone"]
    return Table(f"{FIGURES[main]} on the site's own people", columns, rows)


def _calibration(bands: Sequence[_Data]) -> Table:
    rows = [Row(f"{band['score']:.3f}", [band["people"], {"value": band["label"], **band}]) for band in bands]
    return Table("Mean score", ["People", "Mean label"], rows)


def _cells(corner: str, cells: Sequence[_Data], keys: Sequence[str], about: str = "") -> Table:
    rows = []
    for cell in cells:
        figures = [cell["figures"].get(key) for key in keys] if "figures" in cell else []
        note = f"{about}{cell['people']:,} people" if cell.get("people") else ""
        rows.append(Row(cell["name"], figures, note, cell.get("not_measurable", "")))
    return Table(corner, [FIGURES[key] for key in keys], rows)


def _requested(column: str, cells: Sequence[_Data], kind: str) -> Table:
    """A figure that a group of one class cannot have is left blank."""
    keys = (
        HEADLINE[kind] if kind == "classes" else ("auc_against_others", "auc", "sensitivity", "specificity")
    )
    measured = []
    for cell in cells:
        figures = {**cell["figures"], "auc_against_others": cell.get("auc_against_others", {"value": None})}
        measured.append(
            {**cell, "figures": {k: one for k, one in figures.items() if one["value"] is not None}}
        )
    used = [key for key in keys if any(key in cell["figures"] for cell in measured)]
    return _cells(title(column), measured, used)


def _private(result: _Data) -> Table:
    cells = [{**result, "name": "Everyone"}]
    for variable, own in result["groups"].items():
        cells += [{**cell, "name": f"{title(variable)}: {cell['name']}"} for cell in own]
    table = _cells("People", cells, list(result["figures"]), about="about ")
    return Table(table.corner, table.columns, table.rows, digits=2)


def _conditions(task: str, kind: str, conditions: _Data) -> Table:
    main = PRIMARY[kind]
    others = [key for key in HEADLINE[kind] if key != main]
    rows = []
    for condition in conditions["each"]:
        note = f"{condition['coverage']:.0%} scored"
        if not (found := condition["tasks"].get(task)):
            rows.append(Row(condition["name"], note=note, reason="the VAD found no speech"))
            continue
        if condition["coverage"] < 1:
            note += "".join(
                f"; label {label}: {share:.0%}" for label, share in found["coverage_by_label"].items()
            )
        change = found["change"] if rows else None
        rows.append(
            Row(condition["name"], [found["figures"][main], change, *map(found["figures"].get, others)], note)
        )
    return Table("Condition", [FIGURES[main], "Change", *(FIGURES[key] for key in others)], rows)


def _codes(codes: Sequence[_Data]) -> Table:
    columns = [f"{title(name)}, {FIGURES[one['metric']]}" for name, one in codes[0]["tasks"].items()]
    columns += [f"{title(name)}, {METRICS[one['metric']]}" for name, one in codes[0]["attacks"].items()]
    rows = []
    for code in codes:
        cells = [one["figure"] for one in (*code["tasks"].values(), *code["attacks"].values())]
        rows.append(Row(code["name"], cells, note=", ".join(code["objectives"])))
    return Table("Preset", columns, rows)


def _leakage(attacks: Mapping[str, _Data]) -> Table:
    rows = []
    for name, attack in attacks.items():
        for when, seen in attack.get("observations", {}).items():
            figures = [seen["views"].get(view, {}).get("figure") for view in VIEWS]
            cells = [METRICS[attack["metric"]], attack["chance"], seen["verdict"], *figures]
            rows.append(Row(f"{attack_title(name)}, {OBSERVATIONS[when].lower()}", cells))
    return Table("Attack", ["Measure", "Chance", "Verdict", *VIEWS.values()], rows)


def _budget(report: _Data) -> Table:
    rows = []
    for site in report["privacy"].get("sites", ()):
        epsilons = [site.get("trusted_epsilon"), site.get("epsilon"), site.get("held_out", {}).get("epsilon")]
        steps = sum(release["steps"] for release in site["releases"])
        rows.append(Row(site["name"], [steps, *(epsilons if site["guarantee"] else ["no guarantee"] * 3)]))
    return Table("Site", ["Steps", "Trusted epsilon", "Epsilon", "Held-out people's epsilon"], rows)
