"""The settings of a study, and the default of each. Their docstrings make the study reference.

A few defaults are ``auto``: they depend on other settings. ``sottovoce.resolver`` chooses those, and their
docstrings say how. So make a study with ``load_study`` or ``resolve``, and never use a bare ``Study()``.

A resolved study spells out every setting, so changing a default never changes a study that was stored.
Adding a setting needs a line in ``storage.migrations.study``.
"""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sottovoce.audio.frontend import FrontEnd
from sottovoce.privacy.masks import FEWEST_SITES, MOST_SITES
from sottovoce.storage.migrations.study import version_1_digest
from sottovoce.study.errors import SettingError
from sottovoce.study.section import AUTO, Number, Section, Weight, Whole, as_typed
from sottovoce.study.tasks import AttributeSettings, TaskSettings, Text, attributes_of
from sottovoce.tasks import BUILT_IN, DataSpec, Grouping, Task

STUDY_VERSION = 2
_STATE_VALUES = 32
_MOST_BESIDE_TRAINING = 0.9
MIN_EPSILON = 0.01
MAX_EPSILON = 100
USUAL_LIFETIME_EPSILON = 8.0  # a site's cap, unless its policy sets another


def _sha256(text: object) -> str:
    digest = str(text).strip().lower()
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise ValueError("must be a SHA-256, as 64 hexadecimal digits")
    return digest


def _lower_case(text: object) -> object:
    return text.lower() if isinstance(text, str) else text


Epsilon = Annotated[float, BeforeValidator(as_typed)]
Share = Annotated[Number, Field(ge=0, le=0.5)]
Sha256 = Annotated[str, BeforeValidator(_sha256)]


class FrontEndSettings(Section):
    """The model's input."""

    input: Literal["mel", "raw", "wav2vec2", "compare16"] = "mel"
    """What the encoder is given."""
    fft_samples: Whole = Field(default=400, ge=64, le=4096, multiple_of=2)
    """The FFT's length, at 16 kHz."""
    hann_samples: Whole = Field(default=400, ge=64, le=4096)
    """The Hann window's length."""
    hop_samples: Whole = Field(default=320, ge=32, le=4096)
    """The hop. Bridge2AI-Voice's spectrograms give only the defaults of these three."""
    mels: Whole = Field(default=64, ge=16, le=128)
    """Mel bands."""
    floor_db: Number = Field(default=80.0, ge=20, le=120)
    """The floor, under a window's peak."""
    window_frames: Whole = Field(default=96, ge=16, le=1024)
    """The frames that the encoder scores at once."""
    wav2vec2_model: str = "facebook/wav2vec2-base-960h"
    """For ``input: wav2vec2``, a Hugging Face name or a folder."""
    gate: Literal["speech", "voice", "none"] = "speech"
    """What the VAD passes. ``voice`` adds held vowels."""

    @model_validator(mode="after")
    def _frames_fit(self) -> Self:
        if max(self.hann_samples, self.hop_samples) > self.fft_samples:
            raise ValueError("needs hann_samples and hop_samples to be at most fft_samples")
        return self

    @property
    def frames(self) -> FrontEnd:
        """The settings that the audio code and the bundle use."""
        return FrontEnd(**self.model_dump(exclude={"input", "wav2vec2_model"}))


class ModelSettings(Section):
    """The shape and precision of the model."""

    backbone: Annotated[str, BeforeValidator(_lower_case), AUTO] = "whisper-tiny"
    """The [encoder](backbones.md). ``auto`` is usually ``whisper-tiny``, or ``whisper-clinical`` for a
    study's own tasks."""
    weights: str = "public"
    """``public``, ``none``, a file from ``pretrain`` or an earlier bundle, relative to the study. For the
    ``pretrained`` backbone, a Hugging Face name or a folder."""
    pretrained: str | None = Field(default=None, max_length=1000)
    """A resolved study keeps the pretrained encoder's name here, if ``weights`` is a file."""
    layer: Whole | None = Field(default=None, ge=0, le=100)
    """The layer of a pretrained encoder; by default, a third of the way up."""
    init_seed: Whole = Field(default=0, ge=0, le=1_000_000)
    """Chooses the random start of the weights that have no public one. It has no part in the noise."""
    agitation_head: Literal["emodb-banglaser", "emodb"] = "emodb-banglaser"
    """The [public head](pretraining.md#the-agitation-head) that agitation starts from, in a narrow code on
    the shipped ``whisper-tiny``."""
    adapter_rank: Whole = Field(default=4, ge=1, le=128)
    """The rank of the linear adapter."""
    code: Literal["narrow", "shared"] = "narrow"
    """``narrow`` has one state value a task or class; ``shared`` gives all 32 to every task."""
    code_values: Whole = Field(default=4, ge=1, le=4)
    """The most values that one score has in a narrow code. They are dithered copies, to round it finely."""
    code_rank: Annotated[Whole, AUTO] = Field(default=8, ge=1, le=_STATE_VALUES)
    """The dimensions that a shared code spans. Each one more tells more of the speaker. ``auto`` is 8 with
    ``whisper-tiny``, and 32 with any other encoder."""
    state_width: Literal["int2", "int3", "int4", "int5", "int6", "int7", "int8", "fp16"] = "int4"
    """The precision of the state's weights and values."""
    state_norm: bool = False
    """LayerNorm before the rounding. It needs ``code: shared``."""
    state_dropout: Number = Field(default=0.0, ge=0, le=0.9)
    """Dropout after the rounding. It needs ``code: shared``."""
    head_gain: Number = Field(default=2.0, gt=0, le=100)
    """In a narrow code, the logit that one unit of state stands for, in a study's own tasks. The code spans
    -4 to 3.5, so at 1 it would give every confident case the same score."""
    head_width: Whole = Field(default=0, ge=0, le=1024)
    """A hidden layer in each task head."""
    state_quantization: Literal["qat", "ptq"] = "qat"
    """``qat`` rounds in training, straight-through; ``ptq`` rounds only at export."""
    encoder_quantization: Literal["ptq", "qat"] = "ptq"
    """The same choice, for a trained encoder's INT8 weights."""
    fusion: bool = False
    """Attention over the last 1, 3 and 16 windows. Add ``fusion`` to ``train``."""
    dynamic_precision: bool = False
    """Scores uncertain windows at INT6."""

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.code == "narrow" and (self.state_norm or self.state_dropout):
            raise ValueError(
                "needs code: shared for state_norm or state_dropout, which would erase a narrow code"
            )
        if self.dynamic_precision and self.state_width not in ("int2", "int3", "int4", "int5"):
            raise ValueError("needs a state_width under int6 for dynamic_precision, which widens it to int6")
        return self

    @property
    def state_bits(self) -> int:
        """Bits in each value of the state code; 16 means floating point."""
        return 16 if self.state_width == "fp16" else int(self.state_width[3:])


class PrivacySettings(Section):
    """The budget of the whole study, at each site."""

    # The shares of the budget that training does not get.
    SHARES: ClassVar[tuple[str, ...]] = (
        "calibration",
        "centring",
        "cohort_table",
        "site_counts",
        "sound_types",
    )

    epsilon: Epsilon = 3.0
    """Each site's budget for the whole study, from 0.01 to 100. ``inf`` clips and adds no noise. Where the
    sites share the noise, this is the trusted epsilon."""
    no_trust_epsilon: Epsilon | None = None
    """Where the sites share the noise, the most that the study may cost if nobody else is honest. By default
    it is the larger of 8 and ``epsilon``. The noise meets both bounds."""
    delta: Number = Field(default=1e-5, ge=1e-10, le=1e-2)
    """The delta of that budget."""
    max_sites_per_participant: Whole = Field(default=1, ge=1, le=20)
    """How many sites one person may attend. The reported epsilon allows for it."""
    aggregation: Literal["auto", "local", "secure"] = "auto"
    """With ``local`` each site adds the full noise, and with ``secure`` the sites share it. ``auto`` shares
    it among three or more sites that have pinned each other's keys, as simulated sites always have."""
    colluders: Whole = Field(default=1, ge=1, le=MOST_SITES - 2)
    """Where the sites share the noise, how many of them may side with the coordinator."""
    largest_roster: Whole | None = Field(default=None, ge=FEWEST_SITES, le=MOST_SITES)
    """Where the sites share the noise, the most sites in a round. By default it is all of them."""
    shared_releases: Literal["all", "gradients"] = "all"
    """Where the sites share the noise, whether they do so for means and histograms too."""
    private_evaluation: bool = True
    """Held-out people release noised histograms of their scores, at the same epsilon."""
    calibration: Share = 0.06
    """The share of the budget that calibrates the scores."""
    centring: Annotated[Share, AUTO] = 0.04
    """The share that finds the mean and the spread of the cohort's embeddings, before training. ``auto`` is
    0.04 where a frozen encoder and a narrow code serve only the study's own tasks, and otherwise 0."""
    cohort_table: Share = 0.04
    """The share that counts people by label, sex, age band and each attribute. Held-out people pay it too."""
    site_counts: Share = 0.01
    """In a simulation, the share that counts each site's people. A real site declares its size instead."""
    sound_types: Annotated[Share, AUTO] = 0.03
    """The share that counts who gave speech, held vowels or other sounds, so that the model can flag input
    that is unlike its training data. ``auto`` is 0.03, but 0 behind the speech gate."""

    @field_validator("epsilon", "no_trust_epsilon")
    @classmethod
    def _usable(cls, epsilon: float | None) -> float | None:
        if epsilon is None or epsilon == math.inf:
            return epsilon
        if not MIN_EPSILON <= epsilon <= MAX_EPSILON:
            raise ValueError(f"must be from {MIN_EPSILON} to {MAX_EPSILON}, or inf to train without privacy")
        return epsilon

    @model_validator(mode="after")
    def _leaves_some_for_training(self) -> Self:
        if sum(getattr(self, name) for name in self.SHARES) > _MOST_BESIDE_TRAINING:
            raise ValueError(f"must have shares that add up to at most {_MOST_BESIDE_TRAINING}")
        return self

    @property
    def no_trust_limit(self) -> float:
        """The most that the study may cost at a site that trusts nobody."""
        return self.no_trust_epsilon or max(USUAL_LIFETIME_EPSILON, self.epsilon)

    @property
    def shares_noise(self) -> bool:
        """Whether ``epsilon`` is the trusted one, which holds while at most ``colluders`` sites collude."""
        return self.aggregation == "secure"


class Stage(Section):
    """Some rounds that train the same blocks on the same objectives."""

    name: str = "tasks"
    """A label for the stage."""
    share: Number = Field(default=1.0, ge=1e-3, le=1e3)
    """Its part of the budget beside the other stages, counted in squared signal-to-noise."""
    rounds: Whole = Field(default=60, ge=1, le=100_000)
    """DP-SGD steps. Each is one noised gradient from each site."""
    sample_rate: Number = Field(default=1.0, ge=0.01, le=1)
    """Each person's chance of taking part in a round. It saves time, not noise."""
    windows_per_person: Whole = Field(default=64, ge=2, le=512)
    """Drawn each round, from at most 512 spread over a person's speech. A stage that trains only ``state`` on
    ``task`` uses them all."""
    clip_norm: Number = Field(default=0.15, ge=1e-6, le=1e3)  # far below, a gradient's norm underflows to 0
    """The bound on one person's whole gradient."""
    optimizer: Literal["sgd", "adam"] = "sgd"
    """The coordinator's optimiser."""
    learning_rate: Number = Field(default=1.5, ge=0, le=1e3)
    """The step size, for gradients measured in clip norms."""
    noise_drift: Number = Field(default=0.075, gt=0, le=1e6)
    """How far noise alone may move a weight over the stage. The learning rate is lowered to hold this, so one
    study suits small and large federations."""
    momentum: Number = Field(default=0.5, ge=0, lt=1)
    """The optimiser's momentum."""
    tail: Number = Field(default=0.25, ge=0, le=1)
    """The stage ends on the mean weights of this last share of its rounds."""
    train: Annotated[dict[str, Weight], AUTO] = {"state": 1.0}
    """The blocks to train, each with a scale. ``auto`` is ``{state: 1}``, with ``heads: 0.2`` as well for a
    shared code or a ``head_width``."""
    objectives: dict[str, Weight] = {"task": 1.0}
    """The objectives' weights. 0 turns one off."""

    @field_validator("objectives")
    @classmethod
    def _some_objective(cls, objectives: dict[str, float]) -> dict[str, float]:
        if not any(objectives.values()):
            raise ValueError("must give at least one objective a weight above 0")
        return objectives

    @property
    def active(self) -> dict[str, float]:
        """The objectives that have a weight above 0."""
        return {name: weight for name, weight in self.objectives.items() if weight}


class Voting(Section):
    """How windows, and models from several seeds, come to one answer."""

    seeds: Whole = Field(default=1, ge=1, le=9)
    """Models trained apart, as an ensemble. Each is charged, so they split the budget."""
    rule: Literal["mean", "majority"] = "mean"
    """Over a recording's windows, and then over the models."""
    text_model: str | None = None
    """A sentence-transformers model, which needs the ``text`` extra. It adds one
    [text member](tasks.md#transcripts) for each seed, and each is charged too."""


# The methods start from public weights that they have already shaped, so short stages are enough.
_FOUR_METHODS = (
    Stage(
        name="t-mae", share=0.02, rounds=2, noise_drift=0.02, train={"adapter": 0.1}, objectives={"tmae": 1.0}
    ),
    Stage(
        name="disentangle",
        share=0.08,
        rounds=4,
        noise_drift=0.01,
        train={"adapter": 0.1, "state": 1.0},
        objectives={
            "task": 1.0,
            "vib": 0.001,
            "mine": 0.003,
            "ussd": 0.01,
            "opl": 0.001,
            "stability": 0.01,
            "smoothness": 0.003,
        },
    ),
    Stage(),
)
# A text member is a head on a frozen sentence embedding, so the speech objectives have no part in it.
_TEXT_STAGE = Stage(
    name="text", rounds=40, learning_rate=0.3, noise_drift=0.07, tail=0.5, train={"state": 1.0, "heads": 1.0}
)


@dataclass(frozen=True)
class StageRun:
    """One stage of one member, which is one part of the budget."""

    member: int
    text: bool
    stage: Stage
    share: float


class Study(Section):
    """Everything that decides what is trained and what it costs."""

    version: Literal[1, 2] = 2
    """The file's format. A study that was resolved in version 1 keeps that number, and its hash."""
    name: str = Field(default="default", min_length=1, max_length=100)
    """The report's title."""
    front_end: FrontEndSettings = FrontEndSettings()
    """The model's input."""
    model: ModelSettings = ModelSettings()
    """The model's shape and precision."""
    privacy: PrivacySettings = PrivacySettings()
    """The budget."""
    stages: Annotated[tuple[Stage, ...], AUTO] = Field(default=_FOUR_METHODS, min_length=1, max_length=20)
    """They run in order. ``auto`` is usually three stages: T-MAE, the other methods, and the tasks alone."""
    hiding: Number = Field(default=1.0, ge=0, le=100)
    """Trades accuracy for a code that says less about the speaker. It multiplies the weights of ``vib``,
    ``mine``, ``ussd``, ``adversary`` and ``opl``, so 0 turns them off. A resolved study holds the products,
    and 1 here."""
    rooms: Annotated[Number, AUTO] = Field(default=0.1, ge=0, le=1)
    """The share of a person's windows with an agitation label that they also train on as heard across a
    noisy room. It costs no privacy. ``auto`` is 0.1 for a narrow code on ``whisper-tiny``, and else 0."""
    methods: dict[str, dict[str, Any]] = {}
    """Each [objective's](methods.md) own settings, by its name."""
    voting: Voting = Voting()
    """Ensembles."""
    tasks: dict[str, TaskSettings] = Field(default={}, max_length=16)
    """What to predict. With none, agitation and depression."""
    attributes: dict[str, AttributeSettings] = Field(default={}, max_length=8)
    """What to hide and to attack, beside sex and age."""
    recorded_tasks: tuple[Text, ...] | None = Field(default=None, min_length=1, max_length=200)
    """Keep only the recordings of these tasks."""
    report_by: tuple[Text, ...] = Field(default=(), max_length=8)
    """For a simulation: columns, such as a diagnosis, by which results are also given."""
    outside_models: dict[str, Sha256] = Field(default={}, max_length=8)
    """By name, the SHA-256 of each outside model's weights."""
    sites: Whole | None = Field(default=None, ge=1)
    """For a simulation: partition one corpus into this many sites."""
    holdout: Number | None = Field(default=None, ge=0, le=0.9)
    """For a simulation: the share of people kept for evaluation."""
    seed: Whole | None = Field(default=None, ge=0, lt=2**63)
    """Makes a simulation repeatable, which voids the DP guarantee."""
    dropped: dict[Literal["trait_noise"], Number] = {}
    """Settings of version 1 that no longer exist. They are kept only because they are part of its hash."""

    @model_validator(mode="after")
    def _tasks_fit(self) -> Self:
        spec = self.data_spec()
        for name in self.attributes:
            if name in self.task_names:
                message = f"{name} cannot be both predicted and hidden. Remove one."
                raise SettingError(("attributes", name), message)
        outputs = sum(len(task.outputs) for task in spec.tasks)
        if self.model.code == "narrow" and outputs > _STATE_VALUES:
            raise SettingError(("tasks",), f"over {_STATE_VALUES} tasks and classes need model.code: shared.")
        return self

    @property
    def task_list(self) -> tuple[Task, ...]:
        """The study's tasks, in order. A study that names none has agitation and depression."""
        if not self.tasks:
            return tuple(BUILT_IN.values())
        return tuple(settings.task(name) for name, settings in self.tasks.items())

    @property
    def task_names(self) -> tuple[str, ...]:
        """The names of the study's tasks, in order."""
        return tuple(self.tasks or BUILT_IN)

    def data_spec(self, labels: Path | None = None) -> DataSpec:
        """Return what the study reads from a corpus, and from any second table of labels."""
        return DataSpec(
            tasks=self.task_list,
            attributes=attributes_of(self.attributes),
            labels=labels,
            recorded_tasks=self.recorded_tasks,
            groupings=tuple(map(Grouping.of_column, dict.fromkeys(self.report_by))),
        )

    @property
    def objective_names(self) -> list[str]:
        """Every objective that some stage trains on."""
        return list(dict.fromkeys(name for stage in self.stages for name in stage.active))

    @property
    def has_frozen_encoder(self) -> bool:
        """Whether the encoder is a public one that no stage changes."""
        return self.model.weights != "none" and not any(stage.train.get("encoder") for stage in self.stages)

    @property
    def has_only_own_tasks(self) -> bool:
        """Whether no task has a head in the public weights."""
        return set(self.task_names).isdisjoint(BUILT_IN)

    def stage_runs(self) -> list[StageRun]:
        """Return the study's parts in the order they run. Every member gets an equal share of the budget."""
        total = sum(stage.share for stage in self.stages)
        seeds = self.voting.seeds
        stage_runs = [
            StageRun(member, False, stage, stage.share / total)
            for member in range(seeds)
            for stage in self.stages
        ]
        if self.voting.text_model:
            stage_runs += [StageRun(seeds + member, True, _TEXT_STAGE, 1.0) for member in range(seeds)]
        return stage_runs

    def stages_of(self, member: int) -> list[Stage]:
        """Return the stages that one member goes through."""
        return [stage_run.stage for stage_run in self.stage_runs() if stage_run.member == member]

    def digest(self) -> str:
        """Return a hash by which a site and the coordinator know that they mean the same study.

        It is the SHA-256 of the settings as canonical JSON, in which only the tasks keep their order.
        """
        settings = self.portable().model_dump()
        if self.version == 1:
            return version_1_digest(settings)
        settings["tasks"] = list(settings["tasks"].items())
        canonical = json.dumps(settings, sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(canonical.encode()).hexdigest()

    def portable(self) -> "Study":
        """Return the study with any weights file named by its SHA-256, the same wherever it is kept."""
        if re.fullmatch("public|none|[0-9a-f]{64}", self.model.weights):  # a file's path is absolute
            return self
        return self.with_weights(hashlib.sha256(Path(self.model.weights).read_bytes()).hexdigest())

    def with_privacy(self, **changes: Any) -> "Study":
        """Return the study with other privacy settings, which are not checked."""
        return self.model_copy(update={"privacy": self.privacy.model_copy(update=changes)})

    def with_weights(self, weights: str, **others: Any) -> "Study":
        """Return the study with another ``model.weights``, and any other settings of the model."""
        return self.model_copy(update={"model": self.model.model_copy(update={"weights": weights, **others})})

    def with_outside_models(self, digests: dict[str, str]) -> "Study":
        """Return the study with these hashes as well."""
        return self.model_copy(update={"outside_models": self.outside_models | digests})
