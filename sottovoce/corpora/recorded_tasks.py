"""Choose recordings by what the person was asked to do: read a passage, hold a vowel, be interviewed."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from sottovoce.corpora.cohort import Cohort, Skipped
from sottovoce.corpora.faults import misfit
from sottovoce.corpora.text import counted, letters_and_digits, nearest, plain, shown
from sottovoce.errors import SottovoceError


def _covers(chosen: str, task: str | None) -> bool:
    """A name covers the tasks that begin with its words: ``cape-v`` covers ``Cape V sentences-2``."""
    return letters_and_digits(chosen) in accumulate(re.findall(r"[^\W\d_]+|\d+", plain(task or "")))


def _named_tasks(cohorts: Sequence[Cohort]) -> list[str]:
    return sorted({recording.task for cohort in cohorts for recording in cohort.recordings if recording.task})


def require_recorded_tasks(cohorts: Sequence[Cohort], place: str) -> None:
    """Refuse a choice that covers nothing in any corpus. ``place`` names the corpora."""
    tasks = _named_tasks(cohorts)
    for chosen in cohorts[0].spec.recorded_tasks or ():
        if not any(_covers(chosen, task) for task in tasks):
            raise SottovoceError(f"{place}: has no recorded task {shown(chosen)}. {_hint(chosen, tasks)}")


def _hint(chosen: str, tasks: list[str]) -> str:
    if not tasks:
        return "It names none. Give a manifest a task column, or remove the choice from the study."
    if close := nearest(chosen, tasks):
        return f"Did you mean {shown(close)}?"
    return f"Choose from {', '.join(map(shown, tasks[:30]))}{', ...' if len(tasks) > 30 else '.'}"


def with_chosen_tasks(cohort: Cohort, path: Path) -> Cohort:
    """Keep the recordings of the tasks that the study chooses, if it chooses any."""
    chosen, tasks = cohort.spec.recorded_tasks, _named_tasks([cohort])
    if not chosen:
        return cohort
    if not cohort.has_recorded_tasks:
        return cohort.warned(f"The {cohort.name} corpus names no recorded tasks, so all of it is used.")
    kept = {task for task in tasks if any(_covers(name, task) for name in chosen)}
    if not kept:
        misfit(SottovoceError(f"{path}: has none of the study's recorded tasks. {_hint(chosen[0], tasks)}"))
    people = (
        replace(person, recordings=tuple(r for r in person.recordings if r.task in kept))
        for person in cohort.participants
    )
    others = [recording.task for recording in cohort.recordings if recording.task not in kept]
    return replace(
        cohort,
        participants=tuple(person for person in people if person.recordings),
        skipped=(*cohort.skipped, *skipped_tasks(others, "the study does not choose it.")),
    )


def skipped_tasks(tasks: Sequence[str | None], reason: str) -> list[Skipped]:
    """Sum up recordings that are left out for their task. ``tasks`` has an item for each."""
    return [
        Skipped(f"task {task[:100] or '(blank)'} ({counted(count, 'recording')})", reason)
        for task, count in sorted(Counter(task or "" for task in tasks).items())
    ]
