"""Where a run stands after each round, so that it can go on from there to the very same weights.

A checkpoint holds only what was made from noised replies.

``checkpoint.safetensors`` has the weights that have changed, as ``weights:NAME``, and what each release
keeps, as ``RELEASE:NAME``. Its ``sottovoce`` metadata is JSON with ``version`` (3), ``study``, ``tasks``,
``cards``, ``steps_done``, ``lost``, ``replied``, ``used``, ``is_open``, ``roster``, ``is_cut_short`` and
``sha256``.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sottovoce.errors import SottovoceError
from sottovoce.protocol.messages import SiteCard
from sottovoce.storage.formats import Format
from sottovoce.storage.migrations.checkpoint import upgrade_checkpoint
from sottovoce.strategies.plan import Part, plan_of
from sottovoce.strategies.releases.base import Phase, RunState
from sottovoce.strategies.releases.gradients import Gradients
from sottovoce.study.schema import Study

CHECKPOINT = "checkpoint.safetensors"
_FORMAT = Format(version=3, cure="Put back a copy from a backup.")
_FACTS = ("study", "tasks", "steps_done", "lost", "replied", "used", "is_open", "roster", "is_cut_short")
_WEIGHTS = "weights"


class UntrainedError(SottovoceError):
    """The rounds so far make no model."""


@dataclass(frozen=True, kw_only=True)
class RoundCounts:
    """A study's rounds of training. One that is lost was paid for, and gave no sum."""

    planned: int
    trained: int
    lost: int

    def __str__(self) -> str:
        text = f"{self.trained:,} of {self.planned:,} rounds trained"
        return f"{text}, {self.lost:,} lost" if self.lost else text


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
        is_open: The next round has been asked for, so sites may have paid for it.
        roster: The sites' keys in that round, if it is masked.
        is_cut_short: ``server finish`` has ended the training, however far it had come.
    """

    study: str
    tasks: tuple[str, ...]
    cards: list[SiteCard]
    steps_done: dict[str, int] = field(default_factory=dict)
    lost: dict[str, int] = field(default_factory=dict)
    replied: dict[str, list[str]] = field(default_factory=dict)
    used: dict[str, int] = field(default_factory=dict)
    is_open: bool = False
    roster: dict[str, str] = field(default_factory=dict)
    is_cut_short: bool = False
    state: RunState = field(default_factory=RunState)

    def rounds_done(self, study: Study) -> int:
        """Return how many rounds of training are over."""
        return sum(self.steps_done.get(stage.name, 0) for stage in Gradients.of_study(study))

    def rounds(self, study: Study) -> RoundCounts:
        """Return how many rounds of training were planned, gave a sum and were lost."""
        stages = Gradients.of_study(study)
        lost = sum(self.lost.get(stage.name, 0) for stage in stages)
        planned = sum(stage.steps for stage in stages)
        return RoundCounts(planned=planned, trained=self.rounds_done(study) - lost, lost=lost)

    def next_part(self, parts: Sequence[Part]) -> Part | None:
        """Return the part whose round is open or comes next, given the parts in their running order."""
        for part in parts:
            is_skipped = self.is_cut_short and part.release.phase <= Phase.TRAINING
            if not is_skipped and self.steps_done.get(part.release.name, 0) < part.release.steps:
                return part
        return None

    def close_round(self) -> None:
        """Note that no round is open."""
        self.is_open = False
        self.roster = {}

    def usable_members(self, study: Study) -> list[int]:
        """Return the members of the ensemble that belong in the model, or raise if there can be no model.

        A member whose training was cut short is used only if no member's is complete.
        """
        complete: list[int] = []
        begun: list[int] = []
        for member in range(len({run.member for run in study.stage_runs()})):
            stages = [stage for stage in Gradients.of_study(study) if stage.stage_run.member == member]
            for_tasks = [stage for stage in stages if "task" in stage.stage_run.stage.active] or stages
            if any(stage.name in self.replied for stage in for_tasks):
                is_complete = all(self.steps_done.get(stage.name) == stage.steps for stage in stages)
                (complete if is_complete else begun).append(member)
        members = complete or begun
        if not members or members[0] >= study.voting.seeds:
            raise UntrainedError("No round has trained the tasks, so no model was made.")
        learnt = {task for card in self.cards if card.name in self.used for task in card.tasks}
        unlearnt = " or ".join(task for task in self.tasks if task not in learnt)
        if unlearnt:
            raise UntrainedError(
                f"No site that has {unlearnt} labels was in any round, so no model was made."
            )
        return members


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
                facts, arrays = upgrade_checkpoint(facts, arrays, rounds, noise, study.privacy.shares_noise)
            state = RunState()
            for key, value in arrays.items():
                group, name = key.split(":", 1)
                own = state.weights if group == _WEIGHTS else state.kept.setdefault(group, {})
                own[name] = value
            cards = [SiteCard(**card | {"tasks": tuple(card["tasks"])}) for card in facts["cards"]]
            facts |= {"cards": cards, "tasks": tuple(facts["tasks"])}
            return Checkpoint(**facts, state=state)


NOT_KEPT = CheckpointFile()
