"""What the engine's process is given.

It travels pickled, as Ray's own messages do, and only between the processes of one user's simulation.
"""

from dataclasses import dataclass
from pathlib import Path

from sottovoce.client.folder import SiteFolder
from sottovoce.client.gradients import People
from sottovoce.server.checkpoints import CheckpointFile
from sottovoce.simulations.engine import Engine
from sottovoce.study.schema import Study


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that an actor needs to open one site. Its folder and features are on a disk that all can reach."""

    name: str
    folder: Path
    marks: Path
    people: People

    @classmethod
    def of(cls, folder: SiteFolder, people: People) -> "Recipe":
        """Return the recipe for these people's site."""
        return cls(
            name=folder.policy().cohort, folder=folder.path, marks=folder.ledger.mark.folder, people=people
        )

    @property
    def faults(self) -> Path:
        """Where an actor leaves the site's log if a computation fails."""
        return self.folder / "faults.txt"


@dataclass(frozen=True, kw_only=True)
class Job:
    """The study, and how to run it."""

    study: Study
    tasks: tuple[str, ...]
    engine: Engine
    checkpoints: CheckpointFile
