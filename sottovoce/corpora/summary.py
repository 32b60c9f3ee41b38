"""A survey as text for people."""

from collections import defaultdict
from typing import Any

from sottovoce.corpora.labels import counted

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
        "Depression": _depression(found),
        "Agitation": _spread(found["agitation"], "mean"),
        "Sex": _counts(found["sex"]),
        "Age": _spread(found["age"], "median"),
        "Split": _counts(found["splits"]) or "no official split",
    }
    lines = [
        f"{found['name']} (layout {found['layout']})" + (": synthetic data" if found["synthetic"] else "")
    ]
    lines += [f"  {name:<12}{text}" for name, text in facts.items()]
    if found["sites"]:
        lines.append("  Sites" + (" (simulated)" if found["simulated_sites"] else ""))
        lines += _some([_site(site) for site in found["sites"]], "    ", 5 * _MOST_SHOWN)
    if found["notes"]:
        lines += ["  Notes", *_some(found["notes"], "    ")]
    return lines + _skipped(found["skipped"])


def _depression(found: dict[str, Any]) -> str:
    depressed, labelled = found["depressed"], found["depression_labelled"]
    return (
        f"{depressed:,} of {labelled:,} labelled people ({depressed / labelled:.0%})"
        if labelled
        else "none given"
    )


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
    if site["depression_labelled"]:
        parts.append(f"{site['depressed']:,} of {site['depression_labelled']:,} depressed")
    if site["agitation"]:
        parts.append(f"mean agitation {site['agitation']['mean']:.2f}")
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
    return [indent + item for item in items[:most] + more]
