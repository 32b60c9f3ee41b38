"""What is known about each recording, as columns. People are numbers here, so no id can reach a report."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio.cache import CacheEntry
from sottovoce.corpora.cohort import Participant, Recording
from sottovoce.corpora.speech import Speaker
from sottovoce.evaluation.metrics import Cases, Numbers, cases_of
from sottovoce.tasks import Attribute, DataSpec, Grouping, Task

SEXES = ("female", "male")
AGE_BANDS = ("30 or under", "31 to 45", "46 or over")  # InfoShield's
_AGE_EDGES = (31, 46)
_HEX_ID = re.compile(r"[0-9a-f]{8}[0-9a-f-]*", re.IGNORECASE)
# A count such as 2 or visit-2, or a date that starts with its year.
_ORDERED_SESSION = re.compile(r"\D*\d{1,4}|\d{4}-?\d\d-?\d\d([T ][\d:]+)?")

Rows = NDArray[np.int64]
Strings = NDArray[np.str_]


BySite = Mapping[str, Sequence[Speaker]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Metadata:
    """One row a recording. An unknown group is empty, and an unknown number is NaN."""

    tasks: Mapping[str, Task]  # as declared: a calibration belongs to one model
    person: Rows
    site: Strings
    visit: Strings  # "first" or "later", for people who came more than once
    years: Numbers
    attributes: Mapping[str, Strings]  # sex, the age band, and those that were declared
    labels: Mapping[str, Numbers]  # by task; a class is its index
    report_by: Mapping[str, Strings] = field(default_factory=dict)  # by the column that the study names

    def take(self, rows: Rows) -> "Metadata":
        """Return the metadata of these rows."""
        return replace(
            self,
            **{name: getattr(self, name)[rows] for name in ("person", "site", "visit", "years")},
            attributes={name: column[rows] for name, column in self.attributes.items()},
            labels={name: column[rows] for name, column in self.labels.items()},
            report_by={name: column[rows] for name, column in self.report_by.items()},
        )

    def labelled(self, rows: Rows, tasks: Iterable[str]) -> Rows:
        """Return those of these recordings that have a label for any of the tasks."""
        known = (np.isfinite(self.labels[task][rows]) for task in tasks)
        return rows[sum(known, np.zeros(len(rows))) > 0]

    def cases(self, task: str) -> Cases:
        """Return what is measured for a task."""
        labels = [None if np.isnan(label) else label for label in self.labels[task].tolist()]
        return cases_of(self.tasks[task], self.person.tolist(), labels)

    def people(self, rows: Rows) -> int:
        """Count the people who made these recordings."""
        return len(np.unique(self.person[rows]))

    def by_person(self, rows: Rows) -> list[Rows]:
        """Return these rows a person at a time, in the order of the people's numbers."""
        ordered = rows[np.argsort(self.person[rows], kind="stable")]
        return np.split(ordered, np.flatnonzero(np.diff(self.person[ordered])) + 1) if len(rows) else []


def each_recording(sites: BySite) -> Iterator[tuple[Participant, Recording, CacheEntry]]:
    """Yield the recordings in the order of their rows."""
    for speakers in sites.values():
        for speaker in speakers:
            for recording, entry in zip(speaker.participant.recordings, speaker.entries, strict=True):
                yield speaker.participant, recording, entry


def metadata_of(sites: BySite, spec: DataSpec) -> Metadata:
    """Return these people's labels for the tasks of ``spec``, and their attributes."""
    people = [speaker.participant for speakers in sites.values() for speaker in speakers]
    person = np.repeat(np.arange(len(people)), [len(p.recordings) for p in people])
    labels = {task.name: [r.label(task.name) for p in people for r in p.recordings] for task in spec.tasks}
    groups = [groups_of(one, spec.attributes) for one in people]
    names = ("sex", "age", *(attribute.name for attribute in spec.attributes))
    return Metadata(
        tasks={task.name: uncalibrated(task) for task in spec.tasks},
        person=person,
        site=np.array([site for site, speakers in sites.items() for _ in speakers])[person],
        visit=np.array([visit for p in people for visit in visits_of(p)]),
        years=np.array([p.age for p in people], np.float64)[person],
        attributes={name: np.array([own[name] for own in groups])[person] for name in names},
        labels={name: np.array(column, np.float64) for name, column in labels.items()},
        report_by={grouping.column: _values(people, grouping) for grouping in spec.groupings},
    )


def _values(people: Sequence[Participant], grouping: Grouping) -> Strings:
    indices = (recording.label(grouping.name) for person in people for recording in person.recordings)
    return np.array(["" if index is None else grouping.values[int(index)] for index in indices])


def uncalibrated(task: Task) -> Task:
    """Return the task as a study declares it."""
    return replace(task, calibration=None)


def groups_of(person: Participant, attributes: Sequence[Attribute]) -> dict[str, str]:
    """Return a person's sex, age band and class of each attribute. An unknown one is empty."""
    groups = {"sex": person.sex or "", "age": _age_band(person.age)}
    return groups | {attribute.name: _group(person, attribute) for attribute in attributes}


def _group(person: Participant, attribute: Attribute) -> str:
    index = person.attribute(attribute.name)
    return "" if index is None else attribute.classes[index]


def visits_of(person: Participant) -> list[str]:
    """Say of each recording whether it is from the first visit or a later one.

    Sessions that are numbered or dated go in that order, and any others in the corpus's own. Random ids,
    as in Bridge2AI-Voice, have no order.
    """
    sessions = list(dict.fromkeys(r.session for r in person.recordings if r.session))
    if len(sessions) < 2 or all(map(_is_random, sessions)):
        return [""] * len(person.recordings)
    if all(_ORDERED_SESSION.fullmatch(session) for session in sessions):
        sessions.sort(key=lambda session: [int(digits) for digits in re.findall(r"\d+", session)])
    return [{None: "", "": "", sessions[0]: "first"}.get(r.session, "later") for r in person.recordings]


def _is_random(session: str) -> bool:
    return bool(_HEX_ID.fullmatch(session)) and not _ORDERED_SESSION.fullmatch(session)


def _age_band(age: float | None) -> str:
    return "" if age is None else AGE_BANDS[np.searchsorted(_AGE_EDGES, age, side="right")]


@dataclass(frozen=True, eq=False)
class Split:
    """The recordings that an attacker learns from, and those of other people on which it is tried."""

    known: Rows
    unseen: Rows


def sampled(rows: Rows | Sequence[int], most: int) -> Rows:
    """Return up to ``most`` of these rows, in order, and the same ones every time."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])
