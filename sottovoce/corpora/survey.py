"""What a corpus really holds, once every recording has been opened. For the site's eyes only.

``check --json`` has:

- ``layout``: ``manifest``, ``bridge2ai-voice``, ``androids``, ``daic-woz``, ``e-daic`` or ``crema-d``. A
  folder of corpora gives ``several``, totals, and each one under ``corpora``.
- ``participants``, ``recordings``, ``seconds``: those with usable audio, and its length before the VAD.
- ``depressed``: people with a positive label at any visit, out of ``depression_labelled``.
- ``tasks``: by name, ``kind``, labelled ``people`` and ``recordings``, and either ``classes`` with both
  counts or the ``lowest``, ``mean`` and ``highest`` of people's means.
- ``attributes``: by name, the people in each of ``classes``, and ``missing``.
- ``quality``, ``quality_by_site``, ``quality_by_label``: counts of ``recordings``, ``clipped``, ``telephone``
  and ``noisy``. A score is split at its cutoff.
- ``skipped``: a list of ``item`` and ``reason``.
- ``excluded``: by task and label, ``recordings``, ``excluded_recordings``, ``people`` and
  ``excluded_people``, for each task that would lose a recording to the decoder or the VAD.
- ``unused_columns``: a list of ``name``, ``table``, ``line`` and the ``nearest`` known column.
- ``columns``: for each label and attribute, its ``name``, ``table`` and ``column``. Under ``read``,
  ``missing`` and ``not_understood`` are a count of ``rows`` and the commonest ``values``.
- ``mapping``: what the data dictionary declares, in words.
- ``suspect_ids``: groups of ids that a spreadsheet may have damaged.
- ``agitation``, ``sex``, ``age``, ``splits``, ``sites``, ``transcribed``, ``recorded_tasks``: the balance.
- ``synthetic``, ``simulated_sites``, ``warnings``, ``notes``: how to read the rest.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from sottovoce.audio import vad
from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.features import Features
from sottovoce.audio.frontend import FrontEnd, fixed_blocks
from sottovoce.audio.phonation import held_vowel
from sottovoce.audio.sources import AudioFile, Source
from sottovoce.audio.windows import window_starts
from sottovoce.corpora.cohort import Cohort, Participant, Recording, Skipped
from sottovoce.corpora.confounds import label_warnings
from sottovoce.corpora.exclusions import excluded_from, exclusion_warnings, label_name
from sottovoce.corpora.text import counted
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.progress import SILENT, Progress
from sottovoce.tasks import Attribute, Binary, Classes, DataSpec, Task

_FAULTS = {"clipped": "clipping", "telephone": "telephone bandwidth", "noisy": "very low SNR"}
_MISHAPS = {
    "mended": "The decoder mended or passed over something in {}; the notes say what.",
    "short": "The file ends over a second before the end that is given for {}.",
    "vowel": "The VAD's gate leaves out {}, probably held vowels. "
    "To use them, set front_end: {{gate: voice}}.",
    "no voice": "The VAD's gate leaves out {}, in which it finds too little of a voice.",
}


@dataclass(frozen=True)
class _Measure:
    seconds: float
    digest: bytes  # of its log-mels, so that a copy in another container or with other tags is seen
    faults: frozenset[str]  # keys of _FAULTS and _MISHAPS
    notes: tuple[str, ...]


_Heard = tuple[Participant, Recording, _Measure]


def survey(
    cohorts: Sequence[Cohort],
    progress: Progress = SILENT,
    front_end: FrontEnd | None = None,
    *,
    to_cache: Sequence[Cohort] = (),
) -> dict[str, Any]:
    """Read every recording, and describe it all as plain data. Several corpora give totals and ``corpora``.

    Args:
        front_end: The study's, whose VAD decides which recordings are excluded.
        to_cache: The people whose features are left in the cache, so that a study need not read them again.
    """
    kept = {recording.source for cohort in to_cache for recording in cohort.recordings}
    measures = _measure_all(cohorts, progress, front_end or FrontEnd(), kept)
    described = [_describe([cohort], measures) for cohort in cohorts]
    return described[0] if len(cohorts) == 1 else _describe(cohorts, measures) | {"corpora": described}


def _measure_all(
    cohorts: Sequence[Cohort], progress: Progress, front_end: FrontEnd, kept: set[Source]
) -> dict[Source, _Measure | str]:
    listed = (r.source for cohort in cohorts for r in cohort.recordings)
    sources = sorted(dict.fromkeys(listed), key=lambda source: source.reading_order())
    measures: dict[Source, _Measure | str] = {}
    for reading, source in zip(FeatureCache().read(sources, front_end, progress), sources, strict=True):
        if isinstance(reading, UnusableAudioError):
            measures[source] = str(reading)
            continue
        if source in kept and not reading.is_cached:
            with suppress(SottovoceError):  # a cache that cannot be written only makes the next command slow
                reading.entry.store(reading.features)
        measures[source] = _measure(source, reading.features, front_end)
    return measures


def _measure(source: Source, features: Features, front_end: FrontEnd) -> _Measure:
    quality = features.quality
    seconds = features.seconds
    found = {}
    if quality.notes:
        found["mended"] = " ".join(quality.notes)
    asked = sum((end or start) - start for start, end in source.spans) if isinstance(source, AudioFile) else 0
    if asked > seconds + 1:
        found["short"] = f"it lasts {seconds:.1f} s, not the {asked:.1f} s that its times give."
    if not len(window_starts(features.voiced, front_end)):
        is_vowel = front_end.gate == "speech" and _has_held_vowel(source)
        found["vowel" if is_vowel else "no voice"] = "the VAD's gate leaves it out."
    found |= quality.faults
    digest = hashlib.sha256(features.frames.tobytes()).digest()
    return _Measure(seconds, digest, frozenset(found), tuple(found.values()))


def _has_held_vowel(source: Source) -> bool:
    if not source.has_waveform:
        return False
    with suppress(UnusableAudioError):  # the file has changed since it was read
        blocks = fixed_blocks(source.samples(), vad.BLOCK_SAMPLES)
        return any(held_vowel(block).mean() > 0.5 for block in blocks)
    return False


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


def _gated(person: Participant, measures: dict[Source, _Measure | str]) -> Participant:
    """Return a person with only the recordings that a study would use."""
    kept = []
    for recording in person.recordings:
        measure = measures[recording.source]
        if isinstance(measure, _Measure) and not measure.faults & {"vowel", "no voice"}:
            kept.append(recording)
    return replace(person, recordings=tuple(kept))


def _describe(as_read: Sequence[Cohort], measures: dict[Source, _Measure | str]) -> dict[str, Any]:
    cohorts = [_usable(cohort, measures) for cohort in as_read]
    people = [person for cohort in cohorts for person in cohort.participants]
    excluded = excluded_from(as_read, (_gated(person, measures) for person in people))
    heard = [
        (person, r, m)
        for person in people
        for r in person.recordings
        if isinstance(m := measures[r.source], _Measure)
    ]
    site_of = {id(p): p.site or cohort.name for cohort in cohorts for p in cohort.participants}
    copies, copy_notes = _duplicates(heard)
    several, spec = len(cohorts) > 1, cohorts[0].spec
    return {
        "name": ", ".join(cohort.name for cohort in cohorts),
        "layout": "several" if several else cohorts[0].layout,
        "synthetic": any(cohort.synthetic for cohort in cohorts),
        **_balance(people, spec),
        "recordings": len(heard),
        "seconds": round(sum(measure.seconds for _, _, measure in heard), 3),
        "transcribed": sum(recording.transcript is not None for _, recording, _ in heard),
        "splits": dict(sorted(Counter(person.split for person in people if person.split).items())),
        "sites": [site for cohort in cohorts for site in _sites(cohort, named=several)],
        "simulated_sites": any(cohort.simulated_sites for cohort in cohorts),
        "quality": _quality([measure for *_, measure in heard]),
        "quality_by_site": _quality_by((site_of[id(person)], measure) for person, _, measure in heard),
        "quality_by_label": {
            task.name: _quality_by(
                (label_name(task, label), measure)
                for _, r, measure in heard
                if (label := r.label(task.name)) is not None
            )
            for task in spec.tasks
        },
        "recorded_tasks": dict(sorted(Counter(r.task for _, r, _ in heard if r.task).items())),
        "unused_columns": [asdict(column) for cohort in cohorts for column in cohort.unused_columns],
        "columns": [account.facts() for cohort in cohorts for account in cohort.accounts],
        "mapping": [line for cohort in cohorts for line in cohort.mapping],
        "suspect_ids": [list(group) for cohort in cohorts for group in cohort.suspect_ids],
        "skipped": [{"item": s.item, "reason": s.reason} for cohort in cohorts for s in cohort.skipped],
        "excluded": excluded,
        "warnings": [
            *(
                f"{cohort.name}: {text}" if several else text
                for cohort in cohorts
                for text in (*cohort.passed_over, *cohort.warnings)
            ),
            *copies,
            *_sound_warnings(heard),
            *exclusion_warnings(excluded),
            *label_warnings(
                cohorts, {name: partial(_mostly, fault, measures) for fault, name in _FAULTS.items()}
            ),
        ],
        "notes": [
            *(note for cohort in cohorts for note in cohort.local_notes),
            *copy_notes,
            *(f"{r.name}: {note}" for _, r, measure in heard for note in measure.notes),
        ],
    }


def _balance(people: Sequence[Participant], spec: DataSpec) -> dict[str, Any]:
    depression = [max(values) for person in people if (values := person.labels("depression"))]
    agitation = [fmean(values) for person in people if (values := person.labels("agitation"))]
    if any(task.name == "depression" and task.kind != "binary" for task in spec.tasks):
        depression = []
    sexes = Counter(person.sex or "unknown" for person in people)
    return {
        "participants": len(people),
        "depressed": int(sum(depression)),
        "depression_labelled": len(depression),
        "agitation": _spread(agitation, "mean", fmean),
        "sex": {sex: sexes[sex] for sex in ("female", "male", "unknown")},
        "age": _spread([person.age for person in people if person.age is not None], "median", np.median),
        "tasks": {task.name: _task_balance(people, task) for task in spec.tasks},
        "attributes": {
            attribute.name: _attribute_balance(people, attribute) for attribute in spec.attributes
        },
    }


def _task_balance(people: Sequence[Participant], task: Task) -> dict[str, Any]:
    """A person counts in each class that any of their recordings has."""
    labels = [known for person in people if (known := person.labels(task.name))]
    found: dict[str, Any] = {"kind": task.kind, "people": len(labels), "recordings": sum(map(len, labels))}
    if not isinstance(task, Binary | Classes):
        return found | (_spread([fmean(known) for known in labels], "mean", fmean) or {})
    recordings = Counter(label for known in labels for label in known)
    holders = Counter(label for known in labels for label in set(known))
    names = enumerate(task.classes if isinstance(task, Classes) else "01")
    return found | {
        "classes": {name: {"people": holders[n], "recordings": recordings[n]} for n, name in names}
    }


def _attribute_balance(people: Sequence[Participant], attribute: Attribute) -> dict[str, Any]:
    counts = Counter(person.attribute(attribute.name) for person in people)
    return {"classes": {name: counts[n] for n, name in enumerate(attribute.classes)}, "missing": counts[None]}


def _spread(values: list[float], name: str, centre: Callable[[list[float]], Any]) -> dict[str, float] | None:
    if not values:
        return None
    figures = {"lowest": min(values), name: centre(values), "highest": max(values)}
    return {"people": len(values)} | {key: round(float(value), 3) for key, value in figures.items()}


def _sites(cohort: Cohort, *, named: bool) -> list[dict[str, Any]]:
    sites: dict[str, list[Participant]] = defaultdict(list)
    for person in cohort.participants:
        sites[person.site or ""].append(person)
    spec = cohort.spec
    if list(sites) == [""]:
        return [{"name": cohort.name, **_balance(sites[""], spec)}] if named else []
    return [{"name": site or "(no site)", **_balance(people, spec)} for site, people in sorted(sites.items())]


def _duplicates(heard: list[_Heard]) -> tuple[list[str], list[str]]:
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


def _quality(measures: list[_Measure]) -> dict[str, int]:
    counts = Counter(fault for measure in measures for fault in measure.faults)
    return {"recordings": len(measures), **{fault: counts[fault] for fault in _FAULTS}}


def _quality_by(grouped: Iterable[tuple[str, _Measure]]) -> dict[str, dict[str, int]]:
    groups: dict[str, list[_Measure]] = defaultdict(list)
    for name, measure in grouped:
        groups[name].append(measure)
    return {name: _quality(groups[name]) for name in sorted(groups)}


def _mostly(fault: str, measures: dict[Source, _Measure | str], person: Participant) -> bool:
    found = [measures[recording.source] for recording in person.recordings]
    return fmean(isinstance(measure, _Measure) and fault in measure.faults for measure in found) > 0.5


def _sound_warnings(heard: list[_Heard]) -> list[str]:
    counts = Counter(fault for *_, measure in heard for fault in measure.faults)
    texts = {fault: f"There is {name} in {{}}, which can move a score." for fault, name in _FAULTS.items()}
    return [
        text.format(counted(counts[kind], "recording"))
        for kind, text in (texts | _MISHAPS).items()
        if counts[kind]
    ]
