"""Where a run stands after each round, so that it can go on from there to the very same weights.

A checkpoint holds only what was made from noised replies.

``checkpoint.safetensors`` has the weights and the optimiser's state. Its ``sottovoce`` metadata is JSON with
``version`` (2; 1 still opens), ``study``, ``tasks``, ``cards``, ``leg`` (the stage run), ``round``, ``used``,
``heard``, ``sha256`` and, with secure aggregation, ``roster``.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from sottovoce.errors import SottovoceError
from sottovoce.protocol.messages import Purpose, SiteCard
from sottovoce.storage.formats import Format
from sottovoce.study.schema import Study

CHECKPOINT = "checkpoint.safetensors"
_FORMAT = Format(version=2, cure="Put back a copy from a backup.")
_ARRAYS = ("finished", "optimizer", "histograms")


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
    roster: dict[str, str] = field(default_factory=dict)  # the sites' keys in a masked round that may be open
    finished: dict[str, np.ndarray] = field(default_factory=dict)  # the weights of earlier stage runs
    optimizer: dict[str, np.ndarray] = field(default_factory=dict)
    histograms: dict[str, np.ndarray] = field(default_factory=dict)  # so that none is released twice

    def holds(self, purpose: Purpose) -> bool:
        """Say whether these histograms have come."""
        return any(name.startswith(f"{purpose}/") for name in self.histograms)

    def rounds_done(self, study: Study) -> list[int]:
        """Return the finished rounds of each stage run so far."""
        return [*(run.stage.rounds for run in study.stage_runs()[: self.stage_run]), self.round]


@dataclass(frozen=True)
class CheckpointFile:
    """One file, replaced whole after each round. With no path, nothing is kept."""

    path: Path | None = None

    def save(self, at: Checkpoint) -> None:
        """Store a checkpoint, so that it survives a power cut."""
        if self.path:
            facts = {name: getattr(at, name) for name in ("study", "tasks", "round", "used", "heard")}
            facts |= {"leg": at.stage_run, "cards": [asdict(card) for card in at.cards]}
            facts |= {"roster": at.roster} if at.roster else {}
            arrays = {
                f"{part}:{name}": value for part in _ARRAYS for name, value in getattr(at, part).items()
            }
            _FORMAT.write_arrays(self.path, facts, arrays)

    def load(self, study: Study) -> Checkpoint | None:
        """Return the study's checkpoint, or ``None`` if there is no file."""
        if self.path is None or not self.path.exists():
            return None
        with _FORMAT.read_arrays(self.path) as (facts, arrays):
            facts["cards"] = [SiteCard(**card | {"tasks": tuple(card["tasks"])}) for card in facts["cards"]]
            facts["stage_run"], facts["tasks"] = facts.pop("leg"), tuple(facts["tasks"])
            at = Checkpoint(**facts)
            if at.study != study.digest():
                raise SottovoceError(f"{self.path}: is another study's checkpoint. Put the right one back.")
            for key, value in arrays.items():
                part, name = key.split(":", 1)
                getattr(at, part)[name] = value
            # Version 1 has no checksum, and a round that reads too low would be trained again unaccounted.
            if max(at.used.values(), default=0) > sum(at.rounds_done(study)):
                raise ValueError("more replies than rounds")
            return at


NOT_KEPT = CheckpointFile()
