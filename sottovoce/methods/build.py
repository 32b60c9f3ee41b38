"""From a study to its learners, at their starting weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from sottovoce.methods.learner import Learner, block_of
from sottovoce.methods.objective import OBJECTIVES, Settings, Setup
from sottovoce.models.encoders.base import WIDTH, Backbone
from sottovoce.models.encoders.registry import build_backbone
from sottovoce.models.inputs import input_columns
from sottovoce.models.inputs.pretrained import STEPS
from sottovoce.models.public import PublicWeights, study_weights
from sottovoce.models.voice import Unchanged, VoiceModel
from sottovoce.models.warm_start import earlier_model, start_from
from sottovoce.study.faults import validated
from sottovoce.study.objectives import MODEL_BLOCKS
from sottovoce.study.schema import ModelSettings, Study

SHARED_ROWS = "shared.model.state.rows.shared"  # what was trained beside a shared code is under "shared."


def build_learner(
    study: Study, tasks: Sequence[str], member: int = 0, public: PublicWeights | None = None
) -> Learner:
    """Return one member's learner at its starting point, which is the same for every party."""
    public = public or study_weights(study)
    front_end, text = study.front_end, member >= study.voting.seeds
    columns = input_columns(front_end.input, front_end.frames, front_end.wav2vec2_model)
    pretrained = study.model.backbone == "pretrained"
    setup = Setup(
        model=study.model,
        frames=STEPS if pretrained else front_end.window_frames,
        columns=WIDTH if pretrained else columns,
        public=public,
        tasks=study.tasks,
        attributes=study.data_spec().attributes,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(member)
        if text:
            model = VoiceModel(
                Unchanged(),
                ModelSettings(state_width="fp16", code_values=1, head_gain=1),
                tasks,
                study.task_list,
            )
        else:
            model = VoiceModel(_encoder(study, columns), study.model, tasks, study.task_list)
        names = ["task"] if text else study.objective_names
        learner = Learner(model, {name: OBJECTIVES[name](_settings(study, name), setup) for name in names})
    if not text and study.model.weights != "none":
        _start(learner, study, public, member)
    return learner


def _start(learner: Learner, study: Study, public: PublicWeights, member: int) -> None:
    """Load the public weights, then any earlier model's.

    Pretrained state weights are valid only with the encoder that they were fitted on.
    """
    model = learner.model
    earlier = earlier_model(study)
    for prefix, part in _parts(learner).items():
        public.load_into(part, prefix)
    if "shared" in model.state.rows and public.load_into(model.state.rows["shared"], SHARED_ROWS):
        for name, part in [*model.heads.items(), *learner.terms.items()]:
            public.load_into(part, f"shared.{'model.heads' if name in model.heads else 'objectives'}.{name}")
    if earlier:
        start_from(earlier, model, member)
    if (earlier or study.model.backbone == "pretrained") and not _is_public(model.encoder, public):
        for task in set(model.state.rows) & set(model.tasks) - set(earlier.settings.tasks if earlier else ()):
            for parameter in model.state.rows[task].parameters():
                nn.init.zeros_(parameter)


def _is_public(encoder: Backbone, public: PublicWeights) -> bool:
    """Say whether an encoder is the public one, but for a bundle's rounding to eight bits."""
    stored, held = public.under("model.encoder"), encoder.state_dict()
    return stored.keys() == held.keys() and all(
        held[name].shape == value.shape and (held[name] - value).abs().max() <= value.abs().max() / 127
        for name, value in stored.items()
    )


def build_learners(study: Study, tasks: Sequence[str]) -> list[Learner]:
    """Return a learner for every member of the study, speech first and then text."""
    return [build_learner(study, tasks, member) for member in range(study.stage_runs()[-1].member + 1)]


def untrained_blocks(study: Study, learner: Learner) -> list[str]:
    """Return the blocks that keep their random start: no public weights fit them and no stage trains them."""
    public, trained = study_weights(study), learner.weights(study.stages)
    stored = {} if study.model.weights == "none" else public.tensors
    random = [
        block_of(name)
        for name, value in learner.named_parameters()
        if name not in trained
        and value.std(correction=0) > 0
        and not any(_same(stored.get(known), value) for known in (name, f"shared.{name}"))
    ]
    inherited = MODEL_BLOCKS if earlier_model(study) else ()
    unused = ("trait",) if study.objective_names == ["task"] else ()
    return [block for block in dict.fromkeys(random) if block not in (*inherited, *unused)]


def _same(stored: torch.Tensor | None, value: torch.Tensor) -> bool:
    return stored is not None and torch.equal(stored, value)


def _encoder(study: Study, columns: int) -> Backbone:
    front_end = study.front_end
    return build_backbone(
        study.model.backbone, input=front_end.input, frames=front_end.window_frames, columns=columns
    )


def _parts(learner: Learner) -> dict[str, nn.Module]:
    """The modules that take public weights whole or not at all."""
    model = learner.model
    parts: dict[str, Any] = {
        f"model.{name}": getattr(model, name) for name in ("encoder", "adapter", "trait")
    }
    parts |= {f"model.state.rows.{name}": row for name, row in model.state.rows.items()}
    return parts | {f"objectives.{name}": objective for name, objective in learner.terms.items()}


def _settings(study: Study, name: str) -> Settings:
    return validated(OBJECTIVES[name].settings_type, study.methods.get(name), ("methods", name))
