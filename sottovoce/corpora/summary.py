"""A survey as text for people."""

from collections import defaultdict
from typing import Any

from sottovoce.corpora.exclusions import exclusion_lines
from sottovoce.corpora.text import counted, printable, shown

_MOST_SHOWN = 10


def summary(found: dict[str, Any]) -> str:
    """Lay out what ``survey`` found, a corpus at a time. Warnings are left to the caller."""
    text = "\n\n".join("\n".join(_corpus(corpus)) for corpus in found.get("corpora", [found]))
    return text.encode(errors="backslashreplace").decode()  # a file's name need not be valid UTF-8


def _corpus(found: dict[str, Any]) -> list[str]:
    hours = found["seconds"] / 3600
    length = f"{hours:,.1f} hours" if hours >= 1 else f"{found['seconds'] / 60:.1f} minutes"
    facts = {
        "People": f"{found['participants']:,}",
        "Recordings": f"{found['recordings']:,}, {length} before the VAD",
        "Transcripts": f"{found['transcribed']:,}",
        **{_title(name): _task(task) for name, task in found["tasks"].items()},
        **{
            _title(name): _counts(attribute["classes"] | {"missing": attribute["missing"]})
            for name, attribute in found["attributes"].items()
        },
        "Sex": _counts(found["sex"]),
        "Age": _spread(found["age"], "median"),
        "Split": _counts(found["splits"]) or "no official split",
    }
    lines = [
        f"{found['name']} (layout {found['layout']})" + (": synthetic data" if found["synthetic"] else "")
    ]
    lines += [f"  {name:<11} {text}" for name, text in facts.items()]
    if tasks := found["recorded_tasks"]:
        lines += [
            "  Recorded tasks",
            *_some([f"{name}: {n:,}" for name, n in tasks.items()], "    ", 5 * _MOST_SHOWN),
        ]
    if found["mapping"]:
        lines += ["  Data dictionary", *_some(found["mapping"], "    ", 10 * _MOST_SHOWN)]
    if found["columns"]:
        lines.append("  Columns that were read")
        lines += [f"    {line}" for account in found["columns"] for line in account_lines(account)]
    if found["unused_columns"]:
        lines += [
            "  Columns that nothing uses",
            *_some(list(map(_unused, found["unused_columns"])), "    ", 5 * _MOST_SHOWN),
        ]
    if found["sites"]:
        lines.append("  Sites" + (" (simulated)" if found["simulated_sites"] else ""))
        lines += _some([_site(site) for site in found["sites"]], "    ", 5 * _MOST_SHOWN)
    lines += _quality(found)
    lines += _some(list(exclusion_lines(found["excluded"])), "  ", 10 * _MOST_SHOWN)
    if found["notes"]:
        lines += ["  Notes", *_some(found["notes"], "    ")]
    return lines + _skipped(found["skipped"])


def account_lines(account: dict[str, Any]) -> list[str]:
    """Say where a label was read, and how many of each value were read, missing or not understood."""
    lines = [printable(f"{account['name']}, from {account['column']} in {account['table']}", 500)]
    for status in ("read", "missing", "not_understood"):
        values = account[status]["values"]
        if values:
            some = [_value(value) for value in values[:_MOST_SHOWN]]
            more = ", and others" if len(values) > _MOST_SHOWN else ""
            lines.append(f"  {account[status]['rows']:,} {status.replace('_', ' ')}: {', '.join(some)}{more}")
    return lines


def _value(value: dict[str, Any]) -> str:
    written = shown(value["value"]) if value["value"] else "blank"
    meaning = f" as {value['as']}" if value["as"] not in ("", value["value"]) else ""
    return f"{written}{meaning} ({value['rows']:,})"


def _title(name: str) -> str:
    return name.capitalize() if name in ("agitation", "depression") else f"{name}:"


def _task(task: dict[str, Any]) -> str:
    if not task["people"]:
        return "none given"
    if "mean" in task:
        return _spread(task, "mean")
    if task["kind"] == "binary":
        positive = task["classes"]["1"]["people"]
        return f"{positive:,} of {task['people']:,} labelled people ({positive / task['people']:.0%})"
    counts = ", ".join(f"{found['recordings']:,} {name}" for name, found in task["classes"].items())
    return f"{counts} (recordings), for {counted(task['people'], 'person', 'people')}"


def _quality(found: dict[str, Any]) -> list[str]:
    """Tabulate the share of recordings with each fault, by site and by label."""
    faults = [key for key in found["quality"] if key != "recordings"]
    if not any(found["quality"][fault] for fault in faults):
        return [f"  {'Quality':<12}no clipping, telephone bandwidth or very low SNR"]
    groups = {"all": found["quality"]}
    if len(found["quality_by_site"]) > 1:
        groups |= {f"site {site}": counts for site, counts in found["quality_by_site"].items()}
    for task, labels in found["quality_by_label"].items():
        groups |= {f"{task} {label}": counts for label, counts in labels.items()}
    width = min(max(map(len, groups)), 40)
    rows = [
        f"{name[:width]:<{width}}{counts['recordings']:>12,}"
        + "".join(f"{counts[fault] / counts['recordings']:>12.1%}" for fault in faults)
        for name, counts in groups.items()
    ]
    head = "".join(f"{key:>12}" for key in found["quality"])
    return [f"  {'Quality':<{width + 2}}{head}", *_some(rows, "    ", 10 * _MOST_SHOWN)]


def _unused(column: dict[str, Any]) -> str:
    hint = f", perhaps meant for {column['nearest']}" if column["nearest"] else ""
    return f"{shown(column['name'])} in {column['table']}{hint}"


def _spread(figures: dict[str, float] | None, centre: str) -> str:
    if figures is None:
        return "none given"
    people = counted(int(figures["people"]), "person", "people")
    limits = f"from {figures['lowest']:.3g} to {figures['highest']:.3g}"
    return f"{centre} {figures[centre]:.3g}, {limits}, for {people}"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def _site(site: dict[str, Any]) -> str:
    parts = [f"{counted(site['participants'], 'person', 'people')} ({_counts(site['sex'])})"]
    for name, task in site["tasks"].items():
        if task["people"] and "mean" in task:
            parts.append(f"mean {name} {task['mean']:.2f}")
        elif task["people"] and task["kind"] == "binary":
            state = "depressed" if name == "depression" else f"with {name}"
            parts.append(f"{task['classes']['1']['people']:,} of {task['people']:,} {state}")
    return f"{site['name']}: {', '.join(parts)}"


def _skipped(skipped: list[dict[str, str]]) -> list[str]:
    by_reason = defaultdict(list)
    for skip in skipped:
        by_reason[skip["reason"]].append(skip["item"])
    lines = [f"  {'Skipped':<12}{len(skipped):,}"]
    for reason, items in list(by_reason.items())[: 2 * _MOST_SHOWN]:
        lines += [f"    Because {reason}", *_some(items, "      ")]
    return lines + (
        ["    ... and for other reasons (--json lists all)"] if len(by_reason) > 2 * _MOST_SHOWN else []
    )


def _some(items: list[str], indent: str, most: int = _MOST_SHOWN) -> list[str]:
    more = [f"... and {len(items) - most:,} more (--json lists all)"] if len(items) > most else []
    return [indent + printable(item, 500) for item in items[:most] + more]
