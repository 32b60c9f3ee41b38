"""From a study to its learner, and the checks on a study that need the objectives or the model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from sottovoce.errors import SottovoceError
from sottovoce.methods.learner import Learner, block_of
from sottovoce.methods.objective import OBJECTIVES, Settings, Setup
from sottovoce.models.backbones.base import Backbone
from sottovoce.models.backbones.registry import build_backbone
from sottovoce.models.inputs import input_columns
from sottovoce.models.public import PublicWeights, public_weights
from sottovoce.models.voice import MODEL_BLOCKS, Unchanged, VoiceModel
from sottovoce.study.faults import SettingError, unknown, validated
from sottovoce.study.schema import ModelSettings, Stage, Study


def resolve_study(study: Study) -> Study:
    """Check the names of objectives and blocks, and spell out every objective's settings."""
    for index, stage in enumerate(study.stages):
        _check_stage(stage, index)
    for name in study.methods.keys() - OBJECTIVES.keys():
        raise unknown(("methods", name), "objective", OBJECTIVES)
    for name in filter(partial(hasattr, nn.ModuleDict()), study.tasks):
        raise SettingError(
            ("tasks", name), f"{name} cannot name a task. Choose another, with column: {name}."
        )
    _check_start(study)
    names = dict.fromkeys([*study.objective_names, *study.methods])
    return study.model_copy(update={"methods": {name: _settings(study, name).model_dump() for name in names}})


def build_learner(
    study: Study, tasks: Sequence[str], member: int = 0, public: PublicWeights | None = None
) -> Learner:
    """Return one member's learner at its starting point, which is the same for every party."""
    public = public or public_weights(study.model.weights)
    front_end, text = study.front_end, member >= study.voting.seeds
    columns = input_columns(front_end.input, front_end.frames, front_end.wav2vec2_model)
    setup = Setup(
        model=study.model,
        frames=front_end.window_frames,
        columns=columns,
        public=public,
        tasks=study.tasks,
        attributes=study.data_spec().attributes,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(member)
        if text:
            model = VoiceModel(Unchanged(), ModelSettings(state_width="fp16"), tasks, study.task_list)
        else:
            model = VoiceModel(_encoder(study, columns), study.model, tasks, study.task_list)
        names = ["task"] if text else study.objective_names
        learner = Learner(model, {name: OBJECTIVES[name](_settings(study, name), setup) for name in names})
    if not text and study.model.weights != "none":
        for prefix, part in _parts(learner).items():
            public.load_into(part, prefix)
    return learner


def build_learners(study: Study, tasks: Sequence[str]) -> list[Learner]:
    """Return a learner for every member of the study, speech first and then text."""
    return [build_learner(study, tasks, member) for member in range(study.stage_runs()[-1].member + 1)]


def untrained_blocks(study: Study, learner: Learner) -> list[str]:
    """Return the blocks that keep their random start: no public weights fit them and no stage trains them."""
    public, trained = public_weights(study.model.weights), learner.weights(study.stages)
    stored = {} if study.model.weights == "none" else public.tensors
    random = [
        block_of(name)
        for name, value in learner.named_parameters()
        if name not in trained and value.std(correction=0) > 0 and not _same(stored.get(name), value)
    ]
    return list(dict.fromkeys(random))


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


def _check_stage(stage: Stage, index: int) -> None:
    for name in stage.objectives.keys() - OBJECTIVES.keys():
        raise unknown(("stages", index, "objectives", name), "objective", OBJECTIVES)
    blocks = [*MODEL_BLOCKS, *OBJECTIVES, *(f"{name}.core" for name in OBJECTIVES)]
    for name in stage.train.keys() - set(blocks):
        raise unknown(("stages", index, "train", name), "block", blocks)
    if not any(stage.train.get(block) for block in MODEL_BLOCKS if block != "fusion"):
        raise SettingError(
            ("stages", index, "train"), "this stage trains no part of the model. Add state: 1."
        )


def _check_start(study: Study) -> None:
    front_end = study.front_end
    try:
        with torch.random.fork_rng(devices=[]):
            _encoder(study, input_columns(front_end.input, front_end.frames, front_end.wav2vec2_model))
    except SottovoceError as error:
        raise SettingError(("model", "backbone"), str(error)) from error
    if study.model.weights == "none":
        return
    heard = public_weights(study.model.weights).front_end
    heard = replace(heard, window_frames=front_end.window_frames, gate=front_end.frames.gate)
    cure = "Set model.weights to none and train the encoder, as the papers' presets do."
    if study.model.backbone != "compact":
        raise SettingError(("model", "backbone"), f"only the compact backbone has public weights. {cure}")
    if front_end.input != "mel" or front_end.frames != heard:
        raise SettingError(("front_end",), f"the public weights were trained on another front end. {cure}")
