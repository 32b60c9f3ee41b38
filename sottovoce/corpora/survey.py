"""What a corpus really holds, once every recording has been opened. For the site's eyes only."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from sottovoce.audio.frontend import SAMPLE_RATE
from sottovoce.audio.sources import Source
from sottovoce.audio.vad import HOP_SAMPLES
from sottovoce.audio.workers import parallel_map
from sottovoce.corpora.cohort import Cohort, Participant, Recording, Skipped
from sottovoce.corpora.labels import counted
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.progress import SILENT, Progress

_MOST_SHOWN = 10
_SITE_EXPLAINS = 0.15  # the share of a label's variance above which the site is a shortcut
_LEAST_F_RATIO = 4.0  # and how far that must stand above chance


@dataclass(frozen=True)
class _Measure:
    seconds: float
    digest: bytes  # of what was decoded, so that a copy in another container or with other tags is seen


def survey(cohorts: Sequence[Cohort], progress: Progress = SILENT) -> dict[str, Any]:
    """Decode everything, and describe it as plain data. Several corpora give totals and ``corpora``."""
    measures = _measure_all(cohorts, progress)
    usable = [_usable(cohort, measures) for cohort in cohorts]
    described = [_describe([cohort], measures) for cohort in usable]
    return described[0] if len(usable) == 1 else _describe(usable, measures) | {"corpora": described}


def site_warnings(cohorts: Sequence[Cohort]) -> list[str]:
    """Warn of a label that the site alone predicts: a model could learn the room and not the person."""
    warnings = []
    for label in ("agitation", "depression"):
        sites: dict[tuple[str, str | None], list[float]] = defaultdict(list)
        for cohort in cohorts:
            for person in cohort.participants:
                if values := _known(person, label):
                    sites[cohort.name, person.site].append(fmean(values))
        if (share := _explained(list(sites.values()))) >= _SITE_EXPLAINS:
            warnings.append(
                f"The site alone predicts {label}: it explains {share:.0%} of the variance between people. "
                "A model can score well by recognising a site's microphone, so judge it within each site."
            )
    return warnings


def _explained(groups: list[list[float]]) -> float:
    """Return the share of variance between groups, less what chance gives; 0 where it could be chance."""
    people = sum(map(len, groups))
    if not 1 < len(groups) < people or (total := float(np.var(np.concatenate(groups))) * people) < 1e-12:
        return 0.0
    within = sum(float(np.var(group)) * len(group) for group in groups)
    noise = within / (people - len(groups))
    if (total - within) / (len(groups) - 1) < _LEAST_F_RATIO * noise:
        return 0.0
    return 1 - noise / (total / (people - 1))


def _known(person: Participant, label: str) -> list[float]:
    return [value for recording in person.recordings if (value := getattr(recording, label)) is not None]


def _measure_all(cohorts: Sequence[Cohort], progress: Progress) -> dict[Source, _Measure | str]:
    listed = (r.source for cohort in cohorts for r in cohort.recordings)
    sources = sorted(dict.fromkeys(listed), key=lambda source: source.reading_order())
    measures = progress.track(parallel_map(_measure, sources), "Opening recordings", len(sources))
    return {source: measure for measure, source in zip(measures, sources, strict=True)}


def _measure(source: Source) -> _Measure | str:
    digest, count = hashlib.sha256(), 0
    try:
        for block in source.samples() if source.has_waveform else [source.power()]:
            digest.update(block.tobytes())
            count += len(block) if source.has_waveform else (len(block) - 1) * HOP_SAMPLES
    except UnusableAudioError as error:
        return str(error)
    return _Measure(count / SAMPLE_RATE, digest.digest())


def _usable(cohort: Cohort, measures: dict[Source, _Measure | str]) -> Cohort:
    people, skipped = [], []
    for person in cohort.participants:
        skipped += [
            Skipped(r.name, why) for r in person.recordings if isinstance(why := measures[r.source], str)
        ]
        if kept := tuple(r for r in person.recordings if isinstance(measures[r.source], _Measure)):
            people.append(replace(person, recordings=kept))
    if not people:
        raise SottovoceError(
            f"{cohort.name}: none of its {counted(len(skipped), 'recording')} can be used. "
            f"For example, {skipped[0].item}: {skipped[0].reason}"
        )
    return replace(cohort, participants=tuple(people), skipped=(*cohort.skipped, *skipped))


def _describe(cohorts: Sequence[Cohort], measures: dict[Source, _Measure | str]) -> dict[str, Any]:
    people = [person for cohort in cohorts for person in cohort.participants]
    heard = [
        (person, r, m)
        for person in people
        for r in person.recordings
        if isinstance(m := measures[r.source], _Measure)
    ]
    copies, copy_notes = _duplicates(heard)
    several = len(cohorts) > 1
    return {
        "name": ", ".join(cohort.name for cohort in cohorts),
        "layout": "several" if several else cohorts[0].layout,
        "synthetic": any(cohort.synthetic for cohort in cohorts),
        **_balance(people),
        "recordings": len(heard),
        "seconds": round(sum(measure.seconds for _, _, measure in heard), 3),
        "transcribed": sum(recording.transcript is not None for _, recording, _ in heard),
        "splits": dict(sorted(Counter(person.split for person in people if person.split).items())),
        "sites": [site for cohort in cohorts for site in _sites(cohort, named=several)],
        "simulated_sites": any(cohort.simulated_sites for cohort in cohorts),
        "skipped": [{"item": s.item, "reason": s.reason} for cohort in cohorts for s in cohort.skipped],
        "warnings": [
            *(
                f"{cohort.name}: {text}" if several else text
                for cohort in cohorts
                for text in cohort.warnings
            ),
            *copies,
            *site_warnings(cohorts),
        ],
        "notes": [*(note for cohort in cohorts for note in cohort.local_notes), *copy_notes],
    }


def _balance(people: Sequence[Participant]) -> dict[str, Any]:
    depression = [max(values) for person in people if (values := _known(person, "depression"))]
    agitation = [fmean(values) for person in people if (values := _known(person, "agitation"))]
    sexes = Counter(person.sex or "unknown" for person in people)
    return {
        "participants": len(people),
        "depressed": int(sum(depression)),
        "depression_labelled": len(depression),
        "agitation": _spread(agitation, "mean", fmean),
        "sex": {sex: sexes[sex] for sex in ("female", "male", "unknown")},
        "age": _spread([person.age for person in people if person.age is not None], "median", np.median),
    }


def _spread(values: list[float], name: str, centre: Callable[[list[float]], Any]) -> dict[str, float] | None:
    if not values:
        return None
    figures = {"lowest": min(values), name: centre(values), "highest": max(values)}
    return {"people": len(values)} | {key: round(float(value), 3) for key, value in figures.items()}


def _sites(cohort: Cohort, *, named: bool) -> list[dict[str, Any]]:
    sites: dict[str, list[Participant]] = defaultdict(list)
    for person in cohort.participants:
        sites[person.site or ""].append(person)
    if list(sites) == [""]:
        return [{"name": cohort.name, **_balance(sites[""])}] if named else []
    return [{"name": site or "(no site)", **_balance(people)} for site, people in sorted(sites.items())]


def _duplicates(heard: list[tuple[Participant, Recording, _Measure]]) -> tuple[list[str], list[str]]:
    """Return warnings of identical audio, and notes that name it."""
    by_sound: dict[bytes, list[tuple[Participant, Recording]]] = defaultdict(list)
    for person, recording, measure in heard:
        by_sound[measure.digest].append((person, recording))
    groups = [group for group in by_sound.values() if len(group) > 1]
    warnings = []
    if groups:
        warnings.append(f"Duplicate audio: {counted(len(groups), 'recording')} found more than once.")
    if shared := sum(len({id(person) for person, _ in group}) > 1 for group in groups):
        warnings.append(
            f"{counted(shared, 'duplicate is', 'duplicates are')} under different participants. "
            "If that is one person with two ids, the privacy guarantee does not hold for them: "
            "give them one id."
        )
    return warnings, ["Same audio: " + " and ".join(r.name for _, r in group) + "." for group in groups]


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
        "Agitation": _spread_text(found["agitation"], "mean"),
        "Sex": _counts(found["sex"]),
        "Age": _spread_text(found["age"], "median"),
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


def _spread_text(figures: dict[str, float] | None, centre: str) -> str:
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
