"""Builds a study's learners, at their starting weights."""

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
from sottovoce.study.errors import validated
from sottovoce.study.objectives import MODEL_BLOCKS
from sottovoce.study.schema import ModelSettings, Study

SHARED_ROWS = "shared.model.state.rows.shared"  # what was trained beside a shared code is under "shared."
_SEEDS_A_STUDY = 100  # more than it can have members
_TEXT_MODEL = ModelSettings(state_width="fp16", code_values=1, head_gain=1)


def build_learner(
    study: Study, tasks: Sequence[str], member: int = 0, public: PublicWeights | None = None
) -> Learner:
    """Return one member's learner at its starting point, which is the same for every party."""
    public = public or study_weights(study)
    is_text = member >= study.voting.seeds
    front_end = study.front_end
    columns = input_columns(front_end.input, front_end.frames, front_end.wav2vec2_model)
    is_pretrained = study.model.backbone == "pretrained"
    setup = Setup(
        model=study.model,
        frames=STEPS if is_pretrained else front_end.window_frames,
        columns=WIDTH if is_pretrained else columns,
        public=public,
        tasks=study.tasks,
        attributes=study.data_spec().attributes,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(study.model.init_seed * _SEEDS_A_STUDY + member)
        if is_text:
            model = VoiceModel(Unchanged(), _TEXT_MODEL, tasks, study.task_list)
        else:
            model = VoiceModel(_encoder(study, columns), study.model, tasks, study.task_list)
        names = ["task"] if is_text else study.objective_names
        learner = Learner(model, {name: OBJECTIVES[name](_settings(study, name), setup) for name in names})
    if not is_text and study.model.weights != "none":
        _load_starting_weights(learner, study, public, member)
    return learner


def _load_starting_weights(learner: Learner, study: Study, public: PublicWeights, member: int) -> None:
    """Load the public weights, then any earlier model's."""
    model = learner.model
    for prefix, part in _parts(learner).items():
        public.load_into(part, prefix)
    if "shared" in model.state.rows and public.load_into(model.state.rows["shared"], SHARED_ROWS):
        for task, head in model.heads.items():
            public.load_into(head, f"shared.model.heads.{task}")
        for name, objective in learner.terms.items():
            public.load_into(objective, f"shared.objectives.{name}")
    earlier = earlier_model(study)
    if earlier:
        start_from(earlier, model, member)
    # Pretrained state weights are valid only with the encoder that they were fitted on.
    may_have_another_encoder = earlier or study.model.backbone == "pretrained"
    if may_have_another_encoder and not _is_public(model.encoder, public):
        inherited_tasks = earlier.settings.tasks if earlier else ()
        for task in model.tasks:
            if task in model.state.rows and task not in inherited_tasks:
                for parameter in model.state.rows[task].parameters():
                    nn.init.zeros_(parameter)


def _is_public(encoder: Backbone, public: PublicWeights) -> bool:
    """Say whether an encoder is the public one, but for a bundle's rounding to eight bits."""
    stored = public.under("model.encoder")
    held = encoder.state_dict()
    if stored.keys() != held.keys():
        return False
    for name, value in stored.items():
        rounding_step = value.abs().max() / 127
        if held[name].shape != value.shape or (held[name] - value).abs().max() > rounding_step:
            return False
    return True


def build_learners(study: Study, tasks: Sequence[str]) -> list[Learner]:
    """Return a learner for every member of the study, speech first and then text."""
    members = study.stage_runs()[-1].member + 1
    return [build_learner(study, tasks, member) for member in range(members)]


def untrained_blocks(study: Study, learner: Learner) -> list[str]:
    """Return the blocks that keep their random start: no public weights fit them and no stage trains them."""
    public = {} if study.model.weights == "none" else study_weights(study).tensors
    trained = learner.weights(study.stages)
    ignored = set(MODEL_BLOCKS) if earlier_model(study) else set()
    if {"opl", "stability"}.isdisjoint(study.objective_names):
        ignored.add("trait")  # nothing reads it
    if not study.model.head_width:
        ignored.add("heads")  # the state layer can learn all that a linear head could
    blocks = []
    for name, value in learner.named_parameters():
        if name in trained or block_of(name) in ignored:
            continue
        is_constant = value.std(correction=0) == 0
        is_public = any(torch.equal(public[key], value) for key in (name, f"shared.{name}") if key in public)
        if not (is_constant or is_public):
            blocks.append(block_of(name))
    return list(dict.fromkeys(blocks))


def _encoder(study: Study, columns: int) -> Backbone:
    front_end = study.front_end
    return build_backbone(
        study.model.backbone, input=front_end.input, frames=front_end.window_frames, columns=columns
    )


def _parts(learner: Learner) -> dict[str, nn.Module]:
    """Return the modules that take public weights whole or not at all."""
    model = learner.model
    parts: dict[str, Any] = {
        f"model.{name}": getattr(model, name) for name in ("encoder", "adapter", "trait")
    }
    parts |= {f"model.state.rows.{name}": row for name, row in model.state.rows.items()}
    return parts | {f"objectives.{name}": objective for name, objective in learner.terms.items()}


def _settings(study: Study, name: str) -> Settings:
    return validated(OBJECTIVES[name].settings_type, study.methods.get(name), ("methods", name))
