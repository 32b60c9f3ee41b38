"""What an objective is, and all that it may see.

The privacy guarantee needs each person's gradient to depend on nobody else's data. So an objective is
handed one person at a time and must keep nothing between calls: what it learns goes in its parameters,
which are trained from the same clipped and noised gradient as the model.
"""

import runpy
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from sottovoce.audio.cache import FeatureCache
from sottovoce.corpora.cohort import Participant
from sottovoce.errors import SottovoceError
from sottovoce.models.public import PublicWeights
from sottovoce.models.voice import VoiceModel
from sottovoce.protocol.messages import Arrays
from sottovoce.study.objectives import (
    BUILT_IN_OBJECTIVES,
    KNOWN_OBJECTIVES,
    MODEL_BLOCKS,
    ObjectiveSpec,
    Settings,
)
from sottovoce.study.schema import ModelSettings
from sottovoce.study.tasks import TaskSettings
from sottovoce.tasks import TASKS, Attribute

OBJECTIVES: dict[str, type["Objective"]] = {}


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The public facts that an objective is built from."""

    model: ModelSettings
    frames: int
    columns: int
    public: PublicWeights
    tasks: Mapping[str, TaskSettings] = field(default_factory=dict)
    attributes: Sequence[Attribute] = ()


@dataclass(frozen=True)
class ParticipantAudio:
    """One participant, with only the recordings that hold speech."""

    participant: Participant
    cache: FeatureCache


@dataclass(frozen=True, kw_only=True)
class Person:
    """Some windows of one participant, and what the model makes of them. Rows are windows."""

    embedding: Tensor  # (K, 128), after the adapter
    trait: Tensor  # (K, 64)
    code: Tensor  # (K, 32), rounded, with straight-through gradients
    state: Tensor  # (K, 32), before any sampling or rounding
    logits: dict[str, Tensor]  # (K,) for each task of the model; (K, classes) for a task of classes
    labels: dict[str, Tensor]  # (K,) from 0 to 1, or a class's index; 0 where not known
    known: dict[str, Tensor]  # (K,) 1 where the label is known, else 0
    recording: Tensor  # (K,) which of this person's recordings
    visit: Tensor  # (K,) which of this person's sessions
    follows: Tensor  # (K,) true where a window carries on from the row before
    windows: Tensor  # (D, frames, columns): the input itself, for the first few rows only
    steps: Tensor  # (D, time steps, 128): those rows after the adapter, before pooling
    facts: Tensor  # (K, n): this objective's ``describe`` rows, for each window's recording
    noise: Tensor  # (noise_size,) standard normal numbers, fresh each round
    progress: float  # through the stage, from 0 to 1
    model: VoiceModel
    masked: tuple[Tensor, ...] = ()  # with a costly frozen encoder: a window, T-MAE's mask, and its steps

    def detached(self) -> "Person":
        """Return the same values, cut off from the model's gradient."""
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        changes: dict[str, Any] = {
            name: value.detach() for name, value in values.items() if isinstance(value, Tensor)
        }
        changes["logits"] = {task: logits.detach() for task, logits in self.logits.items()}
        return replace(self, **changes)


class Objective(nn.Module):
    """One term of the loss. A subclass with a ``name`` can be used in any study by that name.

    Its parameters are a block with that name. Those under ``self.core`` are the block ``<name>.core``,
    which is frozen unless a stage trains it.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[Settings]] = Settings
    needs_neighbours: ClassVar[bool] = False  # it is idle unless some recording has two windows
    # Setting either of these to false allows a quicker step. A subclass does not inherit that.
    uses_encoder: ClassVar[bool] = True  # whether it calls the encoder itself
    uses_steps: ClassVar[bool] = True  # whether it reads ``Person.windows`` or ``Person.steps``

    def __init_subclass__(cls) -> None:
        """Register a subclass that has a name of its own."""
        name = cls.__dict__.get("name")
        if not name:
            return
        is_taken = name in (*MODEL_BLOCKS, *TASKS, "core") or hasattr(nn.ModuleDict(), name)
        if is_taken or not (name.isidentifier() and name.islower()):
            raise SottovoceError(f"{name!r} cannot name an objective. Choose another lower-case word.")
        if name in OBJECTIVES and OBJECTIVES[name].__module__ != cls.__module__:
            raise SottovoceError(f"There is already an objective named {name}. Choose another name.")
        OBJECTIVES[name] = cls
        if name not in BUILT_IN_OBJECTIVES:
            KNOWN_OBJECTIVES[name] = ObjectiveSpec(cls.settings_type, "a plug-in of your own")

    def __init__(self, settings: Any, setup: Setup) -> None:
        super().__init__()
        self.settings = settings

    def loss(self, person: Person) -> Tensor:
        """Return this person's term, which the stage multiplies by the objective's weight."""
        raise NotImplementedError

    def helper_loss(self, person: Person) -> Tensor | float:
        """Return an unweighted term that trains a critic or the like. No gradient reaches the model."""
        return 0.0

    def perturb(self, state: Tensor, embedding: Tensor, noise: Tensor) -> Tensor:
        """Change the state in training, before it is rounded."""
        return state

    def proximal_step(self, model: VoiceModel, weights: Arrays, weight: float) -> Arrays:
        """Return new values for some of the ``weights`` that a round has just trained.

        It runs at the coordinator, on no data, so it costs no privacy. ``weight`` is this objective's.
        """
        return {}

    def noise_size(self, windows: int) -> int:
        """Return how many random numbers the loss needs for this many windows; it may draw none itself."""
        return 0

    def describe(self, audio: ParticipantAudio) -> np.ndarray:
        """Return a row of numbers for each of one person's recordings. It runs once, before training."""
        return np.empty((len(audio.participant.recordings), 0), np.float32)

    def preparation(self) -> object:
        """Return all of this objective's settings that can change how a person is prepared for it."""
        return self.settings

    def lacks(self, people: Sequence[Participant]) -> str | None:
        """Say what a site is missing altogether, and how to correct that. The study is then refused."""
        return None

    def idle(self, people: Sequence[Participant]) -> str | None:
        """Say why this term has nothing to work on at a site. The study goes on, and tells the user."""
        return None

    def sources(self) -> dict[str, str]:
        """Name the public models that this objective uses, for the report and the bundle."""
        return {}


def unit_vectors(rows: Tensor, *, shortest: float = 1e-12) -> Tensor:
    """Return what ``functional.normalize`` would, with a much cheaper gradient."""
    return rows * (rows * rows).sum(dim=-1, keepdim=True).clamp(min=shortest**2).rsqrt()


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean where the mask is set, or zero if it is set nowhere."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def decayed(weights: Arrays, name: str, decay: float) -> Arrays:
    """Return one weight of an opponent after a round's weight decay, if the stage trains it.

    An opponent that forgets nothing chases the model round in circles: the model overshoots, the opponent
    reverses, and the code ends up revealing as much as before. Decay damps that.
    """
    return {name: weights[name] * np.float32(1 - decay)} if name in weights else {}


def load_plugins(paths: Iterable[str | Path] | None) -> None:
    """Run Python files, so that each ``Objective`` in them becomes known by its name.

    Only the person at the keyboard can name such a file; a study cannot.
    """
    for path in map(Path, paths or ()):
        if not path.is_file():
            raise SottovoceError(f"{path}: does not exist. Give a Python file that defines an Objective.")
        try:
            runpy.run_path(str(path), run_name=f"sottovoce_plugin_{path.stem}")
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(path)]
            place = f"{path}, line {lines[-1]}" if lines else path
            raise SottovoceError(f"{place}: {type(error).__name__}: {error}") from error
