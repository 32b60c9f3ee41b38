"""What the engine's process is given.

It travels pickled, as Ray's own messages do, and only between the processes of one user's simulation.
"""

from dataclasses import dataclass
from pathlib import Path

from sottovoce.client.folder import SiteFolder
from sottovoce.client.prepare import People
from sottovoce.progress import Progress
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


def failed_sites(recipes: list[Recipe], progress: Progress) -> list[str]:
    """Name the sites at which a computation has failed, and show why."""
    faulty = [recipe for recipe in recipes if recipe.faults.exists()]
    for text in dict.fromkeys(recipe.faults.read_text() for recipe in faulty):
        progress.note(text)
    return [recipe.name for recipe in faulty]


@dataclass(frozen=True, kw_only=True)
class RayJob:
    """The study, and how to run it."""

    study: Study
    tasks: tuple[str, ...]
    engine: Engine
    checkpoints: CheckpointFile
