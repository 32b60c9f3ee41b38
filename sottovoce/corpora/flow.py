"""The flow of participants: how many were listed, why any were left out, and how many were analysed.

The counts name nobody, but they are exact. They may go in a local report, and never leave a real site.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sottovoce.audio.sources import Source
from sottovoce.corpora.cohort import Cohort, Participant, Recording, Skipped
from sottovoce.corpora.exclusions import label_name
from sottovoce.corpora.speech import NO_SPEECH
from sottovoce.corpora.units import privacy_units
from sottovoce.tasks import Task

NO_LABEL = "no label"


def participant_flow(
    listed: Sequence[Cohort],
    remaining: Sequence[Cohort],
    skipped: Sequence[Skipped],
    analysed: Mapping[str, Sequence[Participant]],
) -> list[dict[str, Any]]:
    """Return JSON data with a row for each step.

    A step has ``people``, ``recordings`` and, for each task, ``people`` and ``recordings`` by label. An
    exclusion counts the recordings that it takes, and the people whom it leaves with none.

    Args:
        listed: The corpora as they were read.
        remaining: The same, without those who have withdrawn.
        skipped: What was then set aside.
        analysed: The people who are left, by what was done with them.
    """
    tasks = listed[0].spec.tasks
    everyone = _people(listed)
    people = _people(remaining)
    staying: set[Source | None] = {recording.source for person in people for recording in person.recordings}
    listed_sources: set[Source | None] = {recording.source for recording in _recordings(everyone)}
    steps = [_step("Listed with a recording", everyone, _recordings(everyone), tasks)]
    reasons: dict[str, set[Source | None]] = {
        "Withdrawn": listed_sources - staying,
        "Audio could not be read": {one.source for one in skipped if one.reason != NO_SPEECH},
        "The VAD found no speech": {one.source for one in skipped if one.reason == NO_SPEECH},
    }
    people = everyone
    for reason, sources in reasons.items():
        lost = [recording for recording in _recordings(people) if recording.source in sources]
        kept = [
            replace(person, recordings=tuple(one for one in person.recordings if one.source not in sources))
            for person in people
        ]
        gone = [person for person, left in zip(people, kept, strict=True) if not left.recordings]
        people = [person for person in kept if person.recordings]
        if lost:
            steps.append(_step(reason, gone, lost, tasks) | {"excluded": True})
    return steps + [
        _step(name, group, _recordings(group), tasks) for name, group in analysed.items() if group
    ]


def before_the_flow(listed: Sequence[Cohort]) -> dict[str, int]:
    """Count what the readers left out, which has no usable recording and so no place in the flow."""
    return {
        "people_without_recordings": sum(len(cohort.without_recordings) for cohort in listed),
        "skipped_items": sum(len(cohort.skipped) for cohort in listed),
        "merged_ids": sum(len(person.other_ids) for person in _people(listed)),
    }


def _people(cohorts: Sequence[Cohort]) -> list[Participant]:
    return [
        person for cohort in cohorts for person in privacy_units(cohort.participants, cohort.distinct_ids)
    ]


def _recordings(people: Iterable[Participant]) -> list[Recording]:
    return [recording for person in people for recording in person.recordings]


def _step(
    name: str, people: Sequence[Participant], recordings: Sequence[Recording], tasks: Sequence[Task]
) -> dict[str, Any]:
    def label_of(recording: Recording, task: Task) -> str:
        label = recording.label(task.name)
        return NO_LABEL if label is None else label_name(task, label)

    by_label = {}
    for task in tasks:
        with_label = Counter(name for one in people for name in {label_of(r, task) for r in one.recordings})
        counts = Counter(label_of(recording, task) for recording in recordings)
        by_label[task.name] = {
            label: {"people": with_label[label], "recordings": counts[label]}
            for label in sorted({*with_label, *counts})
        }
    return {"step": name, "people": len(people), "recordings": len(recordings), "labels": by_label}
