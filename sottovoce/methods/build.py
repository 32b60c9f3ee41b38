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
from sottovoce.methods.outside import check_named_digests
from sottovoce.models.backbones.base import WIDTH, Backbone
from sottovoce.models.backbones.registry import build_backbone
from sottovoce.models.earlier import earlier_model, shaped_as_earlier, start_from
from sottovoce.models.inputs import input_columns
from sottovoce.models.inputs.networks import describe
from sottovoce.models.inputs.pretrained import STEPS
from sottovoce.models.public import SHIPPED_FILES, PublicWeights, study_weights
from sottovoce.models.voice import MODEL_BLOCKS, Unchanged, VoiceModel
from sottovoce.study.faults import SettingError, unknown, validated
from sottovoce.study.schema import ModelSettings, Stage, Study

_PRETRAINED_SECONDS = (0.25, 30)  # of a window; Whisper takes no more
_SHARED_ROWS = "shared.model.state.rows.shared"  # what was trained beside a shared code is under "shared."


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
    try:
        study = _with_pretrained(_shaped_as_weights(shaped_as_earlier(study)))
        _check_start(study)
    except SottovoceError as error:
        raise SettingError(("model", "weights"), str(error)) from error
    check_named_digests(study)
    names = dict.fromkeys([*study.objective_names, *study.methods])
    return study.model_copy(update={"methods": {name: _settings(study, name).model_dump() for name in names}})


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
            model = VoiceModel(Unchanged(), ModelSettings(state_width="fp16"), tasks, study.task_list)
        else:
            model = VoiceModel(_encoder(study, columns), study.model, tasks, study.task_list)
        names = ["task"] if text else study.objective_names
        learner = Learner(model, {name: OBJECTIVES[name](_settings(study, name), setup) for name in names})
    if not text and study.model.weights != "none":
        _start(learner, study, public, member)
    return learner


def _start(learner: Learner, study: Study, public: PublicWeights, member: int) -> None:
    """Load the public weights, then any earlier model's. A public row suits only the public encoder."""
    model, earlier = learner.model, earlier_model(study)
    for prefix, part in _parts(learner).items():
        public.load_into(part, prefix)
    if "shared" in model.state.rows and public.load_into(model.state.rows["shared"], _SHARED_ROWS):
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
    return [block for block in dict.fromkeys(random) if block not in inherited]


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


def _shaped_as_weights(study: Study) -> Study:
    """A study that names a file of ``pretrain`` and no backbone takes the file's, and its code's rank."""
    model = study.model
    if "backbone" in model.model_fields_set or model.weights in ("public", "none") or earlier_model(study):
        return study
    public = study_weights(study)
    shape: dict[str, Any] = {"backbone": public.backbone}
    if "code_rank" not in model.model_fields_set and (rows := public.under(_SHARED_ROWS)):
        shape["code_rank"] = len(rows["bias"])
    return study.with_weights(model.weights, **shape)


def _with_pretrained(study: Study) -> Study:
    """Check a study of the pretrained backbone, and spell out its layer and the hash of its weights."""
    model, front_end = study.model, study.front_end
    if model.backbone != "pretrained":
        for name in ("layer", "pretrained"):
            if getattr(model, name) is not None:
                raise SettingError(("model", name), f"{name} is only for backbone: pretrained. Remove it.")
        return study
    if not model.pretrained or model.weights == "none":
        raise SottovoceError(
            "the pretrained backbone needs a hub name or a folder, as in weights: openai/whisper-base."
        )
    shortest, longest = _PRETRAINED_SECONDS
    if not shortest <= front_end.window_frames * front_end.frames.hop_seconds <= longest:
        raise SettingError(
            ("front_end", "window_frames"),
            f"a pretrained encoder takes windows of {shortest} to {longest} s.",
        )
    stages = tuple(_frozen(stage, index) for index, stage in enumerate(study.stages))
    found = describe(model.pretrained)
    layer = -(-found.depth // 3) if model.layer is None else model.layer
    if layer > found.depth:
        raise SettingError(("model", "layer"), f"{found.name} has no layer {layer}. Give 0 to {found.depth}.")
    named = study.with_outside_models({found.name: study.outside_models.get(found.name, found.sha256)})
    return named.with_weights(model.weights, layer=layer).model_copy(update={"stages": stages})


def _frozen(stage: Stage, index: int) -> Stage:
    """T-MAE masks the encoder's input, which a pretrained one has heard already. So its weight becomes 0."""
    if stage.train.get("encoder"):
        raise SettingError(
            ("stages", index, "train", "encoder"), "a pretrained encoder is frozen. Remove this."
        )
    if stage.active.keys() == {"tmae"}:
        raise SettingError(("stages", index, "objectives"), "tmae cannot train on a pretrained encoder.")
    objectives = {name: 0.0 if name == "tmae" else weight for name, weight in stage.objectives.items()}
    return stage.model_copy(update={"objectives": objectives})


def _check_start(study: Study) -> None:
    front_end = study.front_end
    try:
        with torch.random.fork_rng(devices=[]):
            _encoder(study, input_columns(front_end.input, front_end.frames, front_end.wav2vec2_model))
    except SottovoceError as error:
        raise SettingError(("model", "backbone"), str(error)) from error
    if earlier_model(study):
        build_learner(study, study.task_names)
    if study.model.weights == "none" or study.model.backbone == "pretrained" or earlier_model(study):
        return
    heard = study_weights(study).front_end
    heard = replace(heard, window_frames=front_end.window_frames, gate=front_end.frames.gate)
    cure = "Set model.weights to none and train the encoder, as the papers' presets do."
    if study.model.backbone not in SHIPPED_FILES:
        raise SettingError(
            ("model", "backbone"), f"only {' and '.join(SHIPPED_FILES)} have public weights. {cure}"
        )
    if study.model.backbone != (theirs := study_weights(study).backbone):
        raise SettingError(
            ("model", "backbone"), f"these weights are for {theirs}. Set it so, or leave it out."
        )
    if front_end.input != "mel" or front_end.frames != heard:
        raise SettingError(("front_end",), f"the public weights were trained on another front end. {cure}")
