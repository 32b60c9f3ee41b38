"""From a study as it is written to a ``Study`` in which every setting is spelt out and checked.

Every party calls the same ``resolve``, and resolving a resolved study changes nothing. It loads torch only
for a study that names a weights file or an outside model.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.registry import ENCODERS, SHIPPED_FRONT_END, check_encoder
from sottovoce.storage.migrations.study import upgrade_study
from sottovoce.study.errors import SettingError, unknown, validated
from sottovoce.study.load import PINNED_WEIGHTS, StudyFile, read_study_file, typed_path
from sottovoce.study.objectives import KNOWN_OBJECTIVES, MODEL_BLOCKS
from sottovoce.study.schema import Stage, Study
from sottovoce.study.section import MOST_WEIGHT
from sottovoce.tasks import AGITATION

_HUB_NAME = re.compile(r"(?!.*\.(sottovoce|safetensors)$)(\w[\w.-]*/)?\w[\w.-]*")
_NO_FILE = ("public", "none")
_FULL_RANK = 32
_HEADS_SCALE = 0.2
# A task's head is a submodule under its name, so it cannot have the name of an attribute of a torch module.
_TORCH_NAMES = """add_module apply bfloat16 buffers call_super_init children clear compile cpu cuda double
    dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu
    items keys load_state_dict modules mtia named_buffers named_children named_modules named_parameters
    parameters pop requires_grad_ set_extra_state set_submodule share_memory state_dict to to_empty train
    training type update values xpu zero_grad"""


def load_study(
    source: str | Mapping[str, Any] | None,
    flags: Mapping[str, object] | None = None,
    *,
    beneath: str | None = None,
) -> Study:
    """Read and resolve a preset, a file or a mapping. An error names its flag, or its file and line."""
    file = read_study_file(source, flags, beneath=beneath)
    try:
        return resolve(parse_file(file))
    except SettingError as error:
        raise file.located(error) from None


def parse_file(file: StudyFile) -> Study:
    """Check a file's settings against the schema, and find any weights file that it names."""
    settings = dict(file.settings)
    pinned = None
    if isinstance(settings.get("model"), dict):
        settings["model"] = dict(settings["model"])
        pinned = settings["model"].pop(PINNED_WEIGHTS, None)
    study = with_weights_found(validated(Study, settings), file.weights_folder)
    if pinned and pinned != study.portable().model.weights:
        message = "is not the file that this study ran with. Put that one back, or remove this line."
        raise SettingError(("model", PINNED_WEIGHTS), f"{study.model.weights} {message}")
    return study


def parse_offered(settings: object) -> Study:
    """Check a resolved study's stored settings against the schema. Nothing that they name is opened."""
    return validated(Study, upgrade_study(settings) if isinstance(settings, dict) else settings)


def resolve(study: Study) -> Study:
    """Choose each setting that is ``auto``, and check all that the schema cannot.

    Raises:
        SettingError: A setting is wrong.
    """
    _check_names(study)
    try:
        study = _with_model_files(study)
        study = _with_stages(study)
        study = _with_hiding(study)
        study = _with_encoder(study)
        study = _with_centring(study)
        study = _with_sound_types(study)
        study = _with_rooms(study)
        study = _with_objective_settings(study)
        _check_encoder(study)
        _check_shrinkage(study)
        if _names_files(study):
            from sottovoce.methods.file_checks import check_files

            check_files(study)
    except SottovoceError as error:
        raise SettingError(("model", "weights"), str(error)) from error
    return study


def with_weights_found(study: Study, folder: Path) -> Study:
    """Take a weights file's path from the study's folder. An outside model moves to ``model.pretrained``."""
    model = study.model
    if model.weights.lower() in _NO_FILE:
        study = study.with_weights(model.weights.lower())
        if model.pretrained and model.backbone != "pretrained":  # inherited from a study with another encoder
            study = study.with_weights(study.model.weights, pretrained=None)
        return study
    path = typed_path(folder, model.weights).absolute()
    is_ours = path.suffix in (".sottovoce", ".safetensors") or (path / "model.sottovoce").is_file()
    if model.backbone == "pretrained" and not path.is_file() and not is_ours:
        name = model.weights if _HUB_NAME.fullmatch(model.weights) and not path.is_dir() else str(path)
        digests = {name if key == model.weights else key: sha for key, sha in study.outside_models.items()}
        return study.with_weights("public", pretrained=name).model_copy(update={"outside_models": digests})
    if not path.is_file():
        raise SettingError(
            ("model", "weights"),
            f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Give public, none, a file that "
            "sottovoce pretrain wrote, or an earlier model.sottovoce. A hub name or a model's folder needs "
            "backbone: pretrained.",
        )
    return study.with_weights(str(path))


def _check_names(study: Study) -> None:
    blocks = [*MODEL_BLOCKS, *KNOWN_OBJECTIVES, *(f"{name}.core" for name in KNOWN_OBJECTIVES)]
    for index, stage in enumerate(study.stages):
        _refuse_unknown(("stages", index, "objectives"), "objective", stage.objectives, [*KNOWN_OBJECTIVES])
        _refuse_unknown(("stages", index, "train"), "block", stage.train, blocks)
        if not any(stage.train.get(block) for block in MODEL_BLOCKS if block != "fusion"):
            message = "this stage trains no part of the model. Add state: 1."
            raise SettingError(("stages", index, "train"), message)
    _refuse_unknown(("methods",), "objective", study.methods, [*KNOWN_OBJECTIVES])
    if study.model.backbone not in ENCODERS:
        raise unknown(("model", "backbone"), "backbone", ENCODERS, study.model.backbone)
    for name in study.tasks:
        if name in _TORCH_NAMES.split() or name.startswith("register_"):
            message = f"{name} cannot name a task. Choose another, with column: {name}."
            raise SettingError(("tasks", name), message)


def _refuse_unknown(
    place: tuple[str | int, ...], kind: str, names: Mapping[str, Any], known: list[str]
) -> None:
    for name in names:
        if name not in known:
            raise unknown((*place, name), kind, known)


def _names_files(study: Study) -> bool:
    model = study.model
    is_outside = (
        model.backbone == "pretrained" or study.front_end.input != "mel" or bool(study.outside_models)
    )
    return is_outside or model.weights not in _NO_FILE


def _with_model_files(study: Study) -> Study:
    """Take the model's shape from the bundle, weights file or pretrained encoder that the study names."""
    if study.model.weights not in _NO_FILE or study.model.backbone == "pretrained":
        from sottovoce.methods.file_checks import shaped_as_files

        study = shaped_as_files(study)
    if study.model.backbone != "pretrained":
        for name in ("layer", "pretrained"):
            if getattr(study.model, name) is not None:
                raise SettingError(("model", name), f"{name} is only for backbone: pretrained. Remove it.")
    return study


def _with_stages(study: Study) -> Study:
    """Choose the stages, and the blocks that each trains."""
    model = study.model
    stages = _usual_stages(study) if study.is_auto("stages") else study.stages
    blocks = Stage().train
    if model.code == "shared" or model.head_width:  # any other head has nothing to learn
        blocks = blocks | {"heads": _HEADS_SCALE}
    chosen = []
    for index, stage in enumerate(stages):
        if stage.is_auto("train"):
            stage = stage.model_copy(update={"train": blocks})
        if model.backbone == "pretrained":
            stage = _for_frozen_encoder(stage, index)
        chosen.append(stage)
    return study.model_copy(update={"stages": tuple(chosen)})


def _usual_stages(study: Study) -> tuple[Stage, ...]:
    """Return the schema's three stages, less those that cannot affect this model."""
    model = study.model
    only_fits_tasks = study.has_only_own_tasks and model.code == "narrow" and not study.attributes
    if only_fits_tasks or model.backbone == "whisper-clinical":
        return (Stage(),)
    if model.backbone == "pretrained":
        return tuple(stage for stage in study.stages if "tmae" not in stage.active)
    return study.stages


def _for_frozen_encoder(stage: Stage, index: int) -> Stage:
    """Turn T-MAE off. It masks the encoder's input, and a pretrained encoder has been run already."""
    if stage.train.get("encoder"):
        raise SettingError(
            ("stages", index, "train", "encoder"), "a pretrained encoder is frozen. Remove this."
        )
    if stage.active.keys() == {"tmae"}:
        raise SettingError(("stages", index, "objectives"), "tmae cannot train on a pretrained encoder.")
    objectives = {name: 0.0 if name == "tmae" else weight for name, weight in stage.objectives.items()}
    return stage.model_copy(update={"objectives": objectives})


def _with_hiding(study: Study) -> Study:
    """Multiply the hiding objectives' weights by ``hiding``, which then becomes 1."""
    if study.hiding == 1:
        return study
    scaled = [name for name in study.objective_names if KNOWN_OBJECTIVES[name].hides]
    if not scaled:
        message = "this study has no objective for hiding to scale. Remove it, or add extends: private-code."
        raise SettingError(("hiding",), message)
    stages = []
    for stage in study.stages:
        objectives = {
            name: weight * study.hiding if name in scaled else weight
            for name, weight in stage.objectives.items()
        }
        if not 0 < max(objectives.values()) <= MOST_WEIGHT:
            message = f"the stage {stage.name} needs a weight above 0, and none over {MOST_WEIGHT:g}."
            raise SettingError(("hiding",), f"{message} Change hiding.")
        stages.append(stage.model_copy(update={"objectives": objectives}))
    return study.model_copy(update={"stages": tuple(stages), "hiding": 1.0})


def _with_encoder(study: Study) -> Study:
    """Choose the encoder, and the rank of a shared code that its public weights fit."""
    model = study.model
    backbone = _usual_backbone(study) if model.is_auto("backbone") else model.backbone
    code_rank = model.code_rank
    if model.is_auto("code_rank") and backbone != "whisper-tiny":
        code_rank = _FULL_RANK
    return study.with_weights(model.weights, backbone=backbone, code_rank=code_rank)


def _usual_backbone(study: Study) -> str:
    if not study.has_frozen_encoder:
        return "compact"
    if study.has_only_own_tasks and study.model.code == "narrow" and study.objective_names == ["task"]:
        return "whisper-clinical"
    return "whisper-tiny"


def _with_centring(study: Study) -> Study:
    """Choose whether to centre. That moves every embedding, which would spoil a trained head."""
    from_bundle = False
    if study.model.weights not in _NO_FILE:
        from sottovoce.runtime.bundle import is_bundle

        from_bundle = is_bundle(Path(study.model.weights))
    can_centre = study.has_frozen_encoder and not from_bundle
    if study.privacy.is_auto("centring"):
        is_needed = study.has_only_own_tasks and study.model.code == "narrow"
        return study.with_privacy(centring=study.privacy.centring if can_centre and is_needed else 0.0)
    if study.privacy.centring and not can_centre:
        message = "centring needs a frozen encoder, and no earlier model. Set it to 0."
        raise SettingError(("privacy", "centring"), message)
    return study


def _with_sound_types(study: Study) -> Study:
    """Choose whether to count the types of sound. Behind the speech gate there is only one."""
    if not study.privacy.is_auto("sound_types"):
        return study
    is_needed = study.front_end.gate != "speech"
    return study.with_privacy(sound_types=study.privacy.sound_types if is_needed else 0.0)


def _with_rooms(study: Study) -> Study:
    """Choose whether to train on far speech too. The model that is meant for a device does."""
    if study.is_auto("rooms"):
        is_for_devices = study.model.backbone == "whisper-tiny" and study.model.code == "narrow"
        is_needed = is_for_devices and AGITATION.name in study.task_names
        return study.model_copy(update={"rooms": study.rooms if is_needed else 0.0})
    if study.rooms and (study.front_end.input != "mel" or study.model.backbone == "pretrained"):
        raise SettingError(("rooms",), "rooms needs an encoder of log-mels. Set it to 0.")
    return study


def _with_objective_settings(study: Study) -> Study:
    """Spell out the settings of each objective that is used, and check those of the others."""
    methods = {}
    for name in dict.fromkeys([*study.objective_names, *study.methods]):
        settings = validated(KNOWN_OBJECTIVES[name].settings, study.methods.get(name), ("methods", name))
        if name in study.objective_names or study.version == 1:  # version 1 hashed the unused ones too
            methods[name] = settings.model_dump()
    return study.model_copy(update={"methods": methods})


def _check_shrinkage(study: Study) -> None:
    """Only linear heads on a shared code have a null space that is known without any data."""
    model = study.model
    if "vib" not in study.objective_names or not study.methods["vib"]["shrinkage"]:
        return
    if model.code != "shared" or model.head_width or model.state_norm or model.fusion:
        message = (
            "shrinkage needs code: shared, with no head_width, state_norm or fusion. "
            "Change the model, or set methods.vib.shrinkage to 0."
        )
        raise SettingError(("methods", "vib", "shrinkage"), message)


def _check_encoder(study: Study) -> None:
    model = study.model
    front_end = study.front_end
    if front_end.input == "mel":  # any other input's width is checked with the files
        try:
            check_encoder(model.backbone, input="mel", frames=front_end.window_frames, columns=front_end.mels)
        except SottovoceError as error:
            raise SettingError(("model", "backbone"), str(error)) from error
    if model.weights != "public" or model.backbone == "pretrained":
        return
    hint = "Set model.weights to none and train the encoder, as the papers' presets do."
    if not ENCODERS[model.backbone].weights:
        shipped = ", ".join(name for name, spec in ENCODERS.items() if spec.weights)
        raise SettingError(("model", "backbone"), f"only these have public weights: {shipped}. {hint}")
    trained_on = replace(SHIPPED_FRONT_END, window_frames=front_end.window_frames, gate=front_end.frames.gate)
    if front_end.input != "mel" or front_end.frames != trained_on:
        raise SettingError(("front_end",), f"the public weights were trained on another front end. {hint}")
