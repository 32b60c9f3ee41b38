"""The part of resolving a study that opens what it names: a bundle, a weights file or an outside model."""

from dataclasses import replace
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.methods.build import SHARED_ROWS, build_learner
from sottovoce.methods.model_digests import check_named_digests
from sottovoce.models.encoders.registry import check_encoder
from sottovoce.models.inputs import input_columns
from sottovoce.models.inputs.networks import describe
from sottovoce.models.public import study_weights
from sottovoce.models.warm_start import earlier_model, shaped_as_earlier
from sottovoce.study.errors import SettingError
from sottovoce.study.schema import Study

_SHORTEST_PRETRAINED_SECONDS = 0.25
_LONGEST_PRETRAINED_SECONDS = 30  # Whisper takes no more


def shaped_as_files(study: Study) -> Study:
    """Fill in the settings that the study's bundle, weights file or pretrained encoder decides."""
    study = _shaped_as_weights(shaped_as_earlier(study))
    return _with_pretrained(study) if study.model.backbone == "pretrained" else study


def check_files(study: Study) -> None:
    """Raise unless all that a resolved study names suits it."""
    front_end = study.front_end
    try:
        columns = input_columns(front_end.input, front_end.frames, front_end.wav2vec2_model)
        check_encoder(
            study.model.backbone, input=front_end.input, frames=front_end.window_frames, columns=columns
        )
    except SottovoceError as error:
        raise SettingError(("model", "backbone"), str(error)) from error
    if earlier_model(study):
        build_learner(study, study.task_names)
    elif _has_weights_file(study):
        _check_weights_file(study)
    check_named_digests(study)


def _has_weights_file(study: Study) -> bool:
    model = study.model
    return (
        model.weights not in ("public", "none")
        and model.backbone != "pretrained"
        and not earlier_model(study)
    )


def _shaped_as_weights(study: Study) -> Study:
    """Give a study that names a file of ``pretrain`` the file's encoder, and its code's rank."""
    model = study.model
    if not model.is_auto("backbone") or not _has_weights_file(study):
        return study
    public = study_weights(study)
    shape: dict[str, Any] = {"backbone": public.backbone}
    rows = public.under(SHARED_ROWS)
    if rows and model.is_auto("code_rank"):
        shape["code_rank"] = len(rows["bias"])
    return study.with_weights(model.weights, **shape)


def _check_weights_file(study: Study) -> None:
    public = study_weights(study)
    front_end = study.front_end
    if study.model.backbone != public.backbone:
        message = f"these weights are for {public.backbone}. Set it so, or leave it out."
        raise SettingError(("model", "backbone"), message)
    trained_on = replace(public.front_end, window_frames=front_end.window_frames, gate=front_end.frames.gate)
    if front_end.input != "mel" or front_end.frames != trained_on:
        hint = "Set model.weights to none and train the encoder, as the papers' presets do."
        raise SettingError(("front_end",), f"the public weights were trained on another front end. {hint}")


def _with_pretrained(study: Study) -> Study:
    """Check a study of the pretrained backbone, and spell out its layer and the hash of its weights."""
    model = study.model
    if not model.pretrained or model.weights == "none":
        raise SottovoceError(
            "the pretrained backbone needs a hub name or a folder, as in weights: openai/whisper-base."
        )
    seconds = study.front_end.window_frames * study.front_end.frames.hop_seconds
    if not _SHORTEST_PRETRAINED_SECONDS <= seconds <= _LONGEST_PRETRAINED_SECONDS:
        limits = f"{_SHORTEST_PRETRAINED_SECONDS} to {_LONGEST_PRETRAINED_SECONDS} s"
        raise SettingError(("front_end", "window_frames"), f"a pretrained encoder takes windows of {limits}.")
    found = describe(model.pretrained)
    layer = -(-found.depth // 3) if model.layer is None else model.layer
    if layer > found.depth:
        raise SettingError(("model", "layer"), f"{found.name} has no layer {layer}. Give 0 to {found.depth}.")
    named = study.with_outside_models({found.name: study.outside_models.get(found.name, found.sha256)})
    return named.with_weights(model.weights, layer=layer)
