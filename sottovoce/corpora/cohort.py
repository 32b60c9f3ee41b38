"""What every reader returns: people, their recordings and their labels, with no audio loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from sottovoce.audio.sources import Source
from sottovoce.tasks import BUILT_IN

Sex = Literal["female", "male"]


@dataclass(frozen=True, kw_only=True)
class Recording:
    """One stretch of one person's speech. A label that is not known is ``None``."""

    source: Source
    name: str  # for messages at the site; it never goes in a report or leaves the site
    session: str | None = None
    agitation: float | None = None  # 0 to 4
    depression: int | None = None  # 0 or 1
    transcript: str | None = None
    labels: tuple[tuple[str, float], ...] = ()  # those of a study's other tasks, by name

    def label(self, task: str) -> float | None:
        """Return its label for any task. A class is its index."""
        return getattr(self, task) if task in BUILT_IN else dict(self.labels).get(task)

    def with_labels(self, labels: Mapping[str, float | None]) -> "Recording":
        """Return it with these labels in place of its own. ``None`` blanks one."""
        built_in: dict[str, Any] = {task: value for task, value in labels.items() if task in BUILT_IN}
        others = {
            task: value for task, value in {**dict(self.labels), **labels}.items() if task not in BUILT_IN
        }
        kept = sorted((task, value) for task, value in others.items() if value is not None)
        return replace(self, labels=tuple(kept), **built_in)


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
    attributes: tuple[tuple[str, int], ...] = ()  # those that a study declares, by name

    def attribute(self, name: str) -> int | None:
        """Return the index of their class."""
        return dict(self.attributes).get(name)


@dataclass(frozen=True)
class Skipped:
    """Something that was left out, and why."""

    item: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Cohort:
    """The people of one corpus."""

    name: str
    layout: str
    participants: tuple[Participant, ...]
    skipped: tuple[Skipped, ...] = ()
    warnings: tuple[str, ...] = ()  # no id or file name, but true counts: never sent from a real site
    local_notes: tuple[str, ...] = ()  # these do name ids and files, and like ``skipped`` go in no report
    synthetic: bool = False
    simulated_sites: bool = False  # the reader partitioned people into sites, for want of real ones

    @property
    def recordings(self) -> list[Recording]:
        """Everybody's recordings."""
        return [recording for person in self.participants for recording in person.recordings]

    def warned(self, *warnings: str) -> "Cohort":
        """Return the cohort with more warnings."""
        return replace(self, warnings=(*self.warnings, *warnings))


@dataclass(frozen=True)
class ReadOptions:
    """What a layout is told beside the folder. ``read_corpus`` describes each."""

    sites: Path | None
    time_corrections: bool
