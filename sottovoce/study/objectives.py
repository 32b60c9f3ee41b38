"""The settings of each objective, which a study gives under ``methods``.

They are kept apart from the objectives' code in ``sottovoce.methods``, so that a study can be checked,
submitted and approved without loading torch.
"""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from sottovoce.study.section import Number, Section, Weight, Whole

DEFAULT_TEXT_MODEL = "sentence-transformers/all-mpnet-base-v2"
MODEL_BLOCKS = ("encoder", "adapter", "centre", "trait", "state", "fusion", "heads")


class Settings(Section):
    """An objective's own settings, as pydantic fields. A study gives them under ``methods``."""


class TaskLossSettings(Settings):
    """The built-in tasks' weights, and the loss for agitation. MP-IB uses the squared error."""

    agitation: Weight = 1.0
    # Small enough that many gradients escape clipping. If all were clipped, a near miss and a gross error
    # would count equally, and the head would rank people well but put its threshold anywhere.
    depression: Weight = 0.055
    agitation_loss: Literal["cross-entropy", "squared"] = "cross-entropy"
    # The weight of a study's own task that is judged by person, chosen as depression's is.
    per_person: Weight = 0.07
    # For such a task, take the loss of the mean logit of the windows that share a label.
    pooled: bool = True


class TmaeSettings(Settings):
    """The masking, and the size of the decoder."""

    patch: Whole = Field(default=16, ge=2, le=64)
    masked: Number = Field(default=0.75, gt=0, lt=1)
    layers: Whole = Field(default=2, ge=1, le=8)
    width: Whole = Field(default=64, ge=8, le=512, multiple_of=2)
    heads: Whole = Field(default=4, ge=1, le=16)

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % self.heads:
            raise ValueError("needs width to be a multiple of heads")
        return self


class VibSettings(Settings):
    """The coordinator's part of VIB, for a shared code with linear heads.

    After each round, what no task head reads of the state layer is divided by 1 + ``shrinkage`` times VIB's
    weight.
    """

    shrinkage: Number = Field(default=0.0, ge=0, le=1e9)


class MineSettings(Settings):
    """What the state should say nothing about, and the critic that estimates how much it does say.

    ``critic`` lists the widths of its hidden layers; with none it is bilinear. ``decay`` is the share of its
    last layer that it loses each round. ``segments`` is how many parts of a window it attends over, by
    default every step. ``ramp`` is the share of a stage in which its weight grows to the full size.
    """

    source: Literal["attributes", "transcripts"] = "attributes"
    text_model: str = DEFAULT_TEXT_MODEL
    time_aware: bool = True
    critic: list[Annotated[Whole, Field(ge=1, le=1024)]] = Field(default=[64, 32], max_length=8)
    decay: Number = Field(default=0.0, ge=0, lt=1)
    segments: Whole | None = Field(default=None, ge=1, le=1024)
    ramp: Number = Field(default=0.25, ge=0, le=1)


class UssdSettings(Settings):
    """The frozen speaker model whose embeddings the state should differ from.

    ``centred`` leaves a shared code's bias out of its cosine with the person's own voice.
    """

    speaker_model: Literal["shipped", "resemblyzer", "ecapa"] = "shipped"
    centred: bool = True


class OplSettings(Settings):
    """The rank of the running estimate."""

    rank: Whole = Field(default=2, ge=1, le=32)


class StabilitySettings(Settings):
    """The contrastive loss's temperature."""

    temperature: Number = Field(default=0.07, ge=0.01, le=10)


class AdversarySettings(Settings):
    """The size of the speaker head, and the share of its weights that it loses each round."""

    classes: Whole = Field(default=107, ge=2, le=4096)
    decay: Number = Field(default=0.0, ge=0, lt=1)


@dataclass(frozen=True)
class ObjectiveSpec:
    """An objective's settings, and its purpose as a site's approval screen gives it.

    Args:
        hides: A study's ``hiding`` multiplies its weight.
    """

    settings: type[Settings]
    purpose: str
    hides: bool = False


BUILT_IN_OBJECTIVES = {
    "task": ObjectiveSpec(TaskLossSettings, "learn to score the labels"),
    "tmae": ObjectiveSpec(TmaeSettings, "learn from speech itself, by filling in masked patches"),
    "vib": ObjectiveSpec(VibSettings, "keep the state code small", hides=True),
    "mine": ObjectiveSpec(MineSettings, "hide from the state code who speaks or what is said", hides=True),
    "ussd": ObjectiveSpec(UssdSettings, "move the model away from each speaker's voiceprint", hides=True),
    "opl": ObjectiveSpec(OplSettings, "keep lasting traits apart from passing states", hides=True),
    "stability": ObjectiveSpec(StabilitySettings, "keep a person's traits steady between visits"),
    "smoothness": ObjectiveSpec(Settings, "keep neighbouring moments alike"),
    "adversary": ObjectiveSpec(
        AdversarySettings, "keep a trained classifier from naming the speaker", hides=True
    ),
    "cohort_mean": ObjectiveSpec(Settings, "find the cohort's mean embedding, with noise"),
}
KNOWN_OBJECTIVES = dict(BUILT_IN_OBJECTIVES)  # a plug-in adds its own when it is loaded
