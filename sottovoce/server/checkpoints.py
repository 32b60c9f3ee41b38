"""Where a run stands after each round, so that it can go on from there to the very same weights.

A checkpoint holds only what was made from noised replies.

``checkpoint.safetensors`` has the weights that have changed, as ``weights:NAME``, and what each release
keeps, as ``RELEASE:NAME``. Its ``sottovoce`` metadata is JSON with ``version`` (3), ``study``, ``tasks``,
``cards``, ``steps_done``, ``lost``, ``replied``, ``used``, ``roster`` and ``sha256``.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from sottovoce.errors import SottovoceError
from sottovoce.protocol.messages import SiteCard
from sottovoce.storage.formats import Format
from sottovoce.storage.migrations.checkpoint import upgrade_checkpoint
from sottovoce.strategies.plan import plan_of
from sottovoce.strategies.releases.base import RunState
from sottovoce.strategies.releases.gradients import Gradients
from sottovoce.study.schema import Study

CHECKPOINT = "checkpoint.safetensors"
_FORMAT = Format(version=3, cure="Put back a copy from a backup.")
_FACTS = ("study", "tasks", "steps_done", "lost", "replied", "used", "roster")
_WEIGHTS = "weights"


@dataclass(kw_only=True)
class Checkpoint:
    """A run so far.

    Args:
        study: Its digest.
        cards: Every site that may have been asked for anything.
        steps_done: For each release by name, how many of its rounds are over.
        lost: Likewise, how many of those gave no sum.
        replied: Likewise, the sites that are in any of its sums.
        used: For each site, how many of its gradients are in the model.
        roster: The sites' keys in a masked round that may be open.
    """

    study: str
    tasks: tuple[str, ...]
    cards: list[SiteCard]
    steps_done: dict[str, int] = field(default_factory=dict)
    lost: dict[str, int] = field(default_factory=dict)
    replied: dict[str, list[str]] = field(default_factory=dict)
    used: dict[str, int] = field(default_factory=dict)
    roster: dict[str, str] = field(default_factory=dict)
    state: RunState = field(default_factory=RunState)

    def rounds_done(self, study: Study) -> int:
        """Return how many rounds of training are over."""
        return sum(self.steps_done.get(stage.name, 0) for stage in Gradients.of_study(study))


@dataclass(frozen=True)
class CheckpointFile:
    """One file, replaced whole after each round. With no path, nothing is kept."""

    path: Path | None = None

    def save(self, checkpoint: Checkpoint) -> None:
        """Store a checkpoint, so that it survives a power cut."""
        if self.path is None:
            return
        facts = {name: getattr(checkpoint, name) for name in _FACTS}
        facts["cards"] = [asdict(card) for card in checkpoint.cards]
        groups = {_WEIGHTS: checkpoint.state.weights, **checkpoint.state.kept}
        arrays = {f"{group}:{name}": value for group, own in groups.items() for name, value in own.items()}
        _FORMAT.write_arrays(self.path, facts, arrays)

    def load(self, study: Study) -> Checkpoint | None:
        """Return the study's checkpoint, or ``None`` if there is no file."""
        if self.path is None or not self.path.exists():
            return None
        with _FORMAT.read_arrays(self.path) as (facts, arrays):
            if facts["study"] != study.digest():
                raise SottovoceError(f"{self.path}: is another study's checkpoint. Put the right one back.")
            if "leg" in facts:
                rounds = [stage.steps for stage in Gradients.of_study(study)]
                noise = {part.release.name: part.noise_multiplier for part in plan_of(study)}
                facts, arrays = upgrade_checkpoint(facts, arrays, rounds, noise)
            state = RunState()
            for key, value in arrays.items():
                group, name = key.split(":", 1)
                own = state.weights if group == _WEIGHTS else state.kept.setdefault(group, {})
                own[name] = value
            cards = [SiteCard(**card | {"tasks": tuple(card["tasks"])}) for card in facts["cards"]]
            facts |= {"cards": cards, "tasks": tuple(facts["tasks"])}
            return Checkpoint(**facts, state=state)


NOT_KEPT = CheckpointFile()
