"""What every reader returns: people, their recordings and their labels, with no audio loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from sottovoce.audio.sources import Source
from sottovoce.corpora.accounts import Account
from sottovoce.corpora.dictionary import NO_DICTIONARY, Dictionary
from sottovoce.tasks import BUILT_IN, DataSpec

Sex = Literal["female", "male"]


@dataclass(frozen=True, kw_only=True)
class Recording:
    """One stretch of one person's speech. A label that is not known is ``None``."""

    source: Source
    name: str = field(compare=False)  # for messages at the site; it never goes in a report or leaves it
    session: str | None = None
    agitation: float | None = None  # 0 to 4
    depression: int | None = None  # 0 or 1
    transcript: str | None = None
    task: str | None = None  # what the person was asked to do, such as read a passage
    labels: tuple[tuple[str, float], ...] = ()  # of a study's other tasks; see ``label``

    def label(self, task: str) -> float | None:
        """Return the label of the task with this name: 0 or 1, a score, or the index of a class."""
        return getattr(self, task) if task in BUILT_IN else dict(self.labels).get(task)

    def with_labels(self, labels: Mapping[str, float | None]) -> "Recording":
        """Return the recording with these tasks' labels replaced. ``None`` blanks one."""
        merged: dict[str, Any] = {**dict(self.labels), **labels}
        fields = {task: merged.pop(task) for task in BUILT_IN if task in merged}
        others = sorted((task, label) for task, label in merged.items() if label is not None)
        return replace(self, labels=tuple(others), **fields)


@dataclass(frozen=True, kw_only=True)
class Participant:
    """The unit of privacy: one person, with everything they recorded."""

    id: str
    recordings: tuple[Recording, ...]
    sex: Sex | None = None
    age: float | None = None
    site: str | None = None
    split: Literal["train", "test"] | None = None  # only where the corpus has an official split
    fold: int | None = None  # 1 to 5, only where the corpus has official folds
    attributes: tuple[tuple[str, int], ...] = ()  # by name; use ``attribute``
    other_ids: tuple[str, ...] = ()  # those that were merged into this person

    @property
    def ids(self) -> tuple[str, ...]:
        """Every id under which the corpus lists this person."""
        return (self.id, *self.other_ids)

    def attribute(self, name: str) -> int | None:
        """Return the index of the person's class of an attribute that the study declares."""
        return dict(self.attributes).get(name)

    def labels(self, task: str) -> list[float]:
        """Return the labels of those recordings that have one for this task."""
        return [label for recording in self.recordings if (label := recording.label(task)) is not None]


@dataclass(frozen=True)
class Skipped:
    """Something that was left out, and why."""

    item: str
    reason: str
    source: Source | None = field(default=None, compare=False)  # where it is a recording


@dataclass(frozen=True)
class UnusedColumn:
    """A column of a user's table that nothing reads."""

    name: str
    table: str
    nearest: str | None  # an absent column that it may be meant for
    line: int


@dataclass(frozen=True, kw_only=True)
class Cohort:
    """The people of one corpus."""

    name: str
    layout: str
    participants: tuple[Participant, ...]
    skipped: tuple[Skipped, ...] = ()
    warnings: tuple[str, ...] = ()  # no id or file name, but true counts: never sent from a real site
    local_notes: tuple[str, ...] = ()  # these do name ids and files, and like ``skipped`` go in no report
    passed_over: tuple[str, ...] = ()  # warnings that quote the tables, and so go in no report either
    accounts: tuple[Account, ...] = ()  # how each label's and attribute's column was read; in no report
    mapping: tuple[str, ...] = ()  # what the data dictionaries declare, in words; in no report
    synthetic: bool = False
    simulated_sites: bool = False  # the reader partitioned people into sites, for want of real ones
    has_recorded_tasks: bool = False  # by its layout or its header, whatever the rows hold
    spec: DataSpec = field(default_factory=DataSpec)  # what the corpus was read for
    columns: tuple[str, ...] = ()  # those from which a task or an attribute could be read
    found_columns: tuple[str, ...] = ()  # the names, of those asked for, that a table has a column for
    unused_columns: tuple[UnusedColumn, ...] = ()
    suspect_ids: tuple[tuple[str, ...], ...] = ()  # groups that a spreadsheet may have damaged; in no report
    without_recordings: tuple[str, ...] = ()  # the ids of people who are listed, but have no usable row
    distinct_ids: tuple[str, ...] = ()  # the operator has confirmed that each is another person's

    @property
    def recordings(self) -> list[Recording]:
        """Everybody's recordings."""
        return [recording for person in self.participants for recording in person.recordings]

    def warned(self, *warnings: str) -> "Cohort":
        """Return the cohort with more warnings."""
        return replace(self, warnings=(*self.warnings, *warnings))

    def passing_over(self, *messages: str) -> "Cohort":
        """Return the cohort with more that was passed over."""
        return replace(self, passed_over=tuple(dict.fromkeys((*self.passed_over, *messages))))


@dataclass(frozen=True)
class ReadOptions:
    """What a layout is told beside the folder. ``read_corpus`` describes each."""

    spec: DataSpec
    sites: Path | None
    time_corrections: bool
    dictionary: Dictionary = NO_DICTIONARY
