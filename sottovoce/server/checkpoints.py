"""Where a run stands after each round, so that it can go on from there to the very same weights.

A checkpoint holds only what was made from noised replies.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy

from sottovoce.errors import SottovoceError
from sottovoce.files import write_atomically
from sottovoce.protocol.messages import SiteCard

CHECKPOINT_VERSION = 1


@dataclass(kw_only=True)
class Checkpoint:
    """A run so far. ``round`` is how many rounds of the stage run are done."""

    study: str  # its digest
    tasks: tuple[str, ...]
    cards: list[SiteCard]  # every site that may have been asked for anything
    stage_run: int = 0
    round: int = 0
    used: dict[str, int] = field(default_factory=dict)  # how many of each site's replies are in the model
    heard: list[int] = field(default_factory=list)  # the stage runs that some reply has gone into
    finished: dict[str, np.ndarray] = field(
        default_factory=dict
    )  # what earlier stage runs ended on, by member
    optimizer: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class CheckpointFile:
    """One file, replaced whole after each round. With no path, nothing is kept."""

    path: Path | None = None

    def save(self, position: Checkpoint) -> None:
        """Store the position, so that it survives a power cut."""
        if self.path is None:
            return
        facts = {name: getattr(position, name) for name in ("study", "tasks", "round", "used", "heard")}
        facts |= {
            "leg": position.stage_run,
            "version": CHECKPOINT_VERSION,
            "cards": [asdict(card) for card in position.cards],
        }
        arrays = {
            f"{part}:{name}": np.asarray(value, order="C")
            for part in ("finished", "optimizer")
            for name, value in getattr(position, part).items()
        }
        data = safetensors.numpy.save(arrays, {"sottovoce": json.dumps(facts)})
        write_atomically(self.path, data, private=True)

    def load(self, study: str) -> Checkpoint | None:
        """Return the stored position of the study with this digest, or ``None`` if there is no file."""
        if self.path is None or not self.path.exists():
            return None
        try:
            position = _read(self.path)
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise SottovoceError(f"{self.path}: is damaged. Put back a copy from a backup.") from error
        if position.study != study:
            raise SottovoceError(f"{self.path}: is another study's checkpoint. Put the right one back.")
        return position


NOT_KEPT = CheckpointFile()


def _read(path: Path) -> Checkpoint:
    with safetensors.safe_open(path, "np") as file:
        facts = json.loads(file.metadata()["sottovoce"])
    if (version := facts.pop("version")) != CHECKPOINT_VERSION:
        raise SottovoceError(f"{path}: has format version {version}. Upgrade Sottovoce to read it.")
    facts["stage_run"] = facts.pop("leg")
    cards = [SiteCard(**card | {"tasks": tuple(card["tasks"])}) for card in facts["cards"]]
    position = Checkpoint(**facts | {"cards": cards, "tasks": tuple(facts["tasks"])})
    for key, value in safetensors.numpy.load(path.read_bytes()).items():
        part, name = key.split(":", 1)
        {"finished": position.finished, "optimizer": position.optimizer}[part][name] = value
    return position
