"""What every reader returns: people, their recordings and their labels, with no audio loaded."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sottovoce.audio.sources import Source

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
