"""From a preset or a YAML file, and the command line's flags, to a checked ``Study``."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import yaml

from sottovoce.errors import SottovoceError
from sottovoce.storage.document import Place, read_document
from sottovoce.study.faults import SettingError, unknown, validated
from sottovoce.study.schema import STUDY_VERSION, Study
from sottovoce.tasks import BUILT_IN

_PRESETS = Path(__file__).parent / "presets"
_DEFAULT_BACKBONE = "whisper-tiny"
_PINNED = "weights_sha256"
_HUB_NAME = re.compile(r"(?!.*\.(sottovoce|safetensors)$)(\w[\w.-]*/)?\w[\w.-]*")
_FLAGS: dict[str, Place] = {
    "epsilon": ("privacy", "epsilon"),
    "aggregation": ("privacy", "aggregation"),
    "sites": ("sites",),
    "holdout": ("holdout",),
    "seed": ("seed",),
}


def presets() -> dict[str, Path]:
    """Return the studies that come with the package, by name."""
    return {path.stem: path for path in sorted(_PRESETS.glob("*.yaml"))}


def load_study(
    source: str | Mapping[str, Any] | None,
    flags: Mapping[str, object] | None = None,
    resolve: Callable[[Study], Study] = lambda study: study,
) -> Study:
    """Read a preset, a file or a mapping. Flags beat the file, and the file beats the preset that it names.

    ``resolve`` checks what this layer cannot know, such as the objectives, by raising ``SettingError``.
    """
    document = None if isinstance(source, Mapping) else read_document(_find(source or "default"))
    given = {_FLAGS[flag]: value for flag, value in (flags or {}).items() if value is not None}
    try:
        data = with_defaults(document.data if document else cast(Mapping[str, Any], source))
        for place, value in given.items():
            data = _merged(data, {str(place[0]): {place[1]: value} if place[1:] else value})
        return resolve(_checked(data, document.path.parent if document else Path()))
    except SettingError as error:
        where = (
            (document.locate(error.place) or document.path) if document else ".".join(map(str, error.place))
        )
        raise SottovoceError(
            f"{f'--{error.place[-1]}' if error.place in given else where}: {error}"
        ) from None


def study_yaml(study: Study) -> str:
    """Write a resolved study, which means the same for good, whatever the defaults become."""
    data: dict[str, Any] = study.model_dump() | {"stages": [stage.model_dump() for stage in study.stages]}
    if (digest := study.portable().model.weights) != study.model.weights:
        data["model"][_PINNED] = digest
    elif study.model.pretrained and digest == "public":
        data["model"]["weights"] = data["model"].pop("pretrained")
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)


def _find(source: str) -> Path:
    known = presets()
    if Path(source).is_file():
        return Path(source)
    if source.lower() in known:
        return known[source.lower()]
    if Path(source).is_dir():
        raise SottovoceError(f"{source}: is a folder, not a study. To train on it, write --corpus {source}.")
    raise SottovoceError(f"{source}: is not a study file, and {unknown((source,), 'preset', known)}")


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Fill a hand-written study from its preset and the defaults of the day. A resolved one is whole."""
    data, known = dict(settings), presets()
    if str(data.get("version", "")).isdecimal() and int(data["version"]) > STUDY_VERSION:
        raise SettingError(("version",), "this study was written for a newer Sottovoce. Upgrade to read it.")
    if data.keys() >= Study().model_dump().keys() and "preset" not in data:
        return data
    if not str(data.get("name", "")).isprintable():
        raise SettingError(("name",), "name must be one line of plain text.")
    name = str(data.pop("preset", _usual_preset(data))).lower()
    if name not in known:
        raise unknown(("preset",), "preset", known, name)
    preset = read_document(known[name]).data
    if name in ("default", "vowels"):
        drop_default_backbone(preset.get("model", {}), data)
    return _merged(preset, data)


def _usual_preset(data: Mapping[str, Any]) -> str:
    """Moving the centre would shift any head that the study starts from, so it is only for new heads."""
    front_end, model, tasks = (data.get(key) for key in ("front_end", "model", "tasks"))
    vowels = isinstance(front_end, dict) and str(front_end.get("gate")).lower() == "voice"
    from_bundle = isinstance(model, dict) and str(model.get("weights")).endswith(".sottovoce")
    new_heads = isinstance(tasks, dict) and tasks and not tasks.keys() & BUILT_IN.keys() and not from_bundle
    return "vowels" if vowels and new_heads and "stages" not in data else "default"


def drop_default_backbone(defaults: dict[str, Any], data: Mapping[str, Any]) -> None:
    """Take it out of a model's settings, if a study names other weights or another, or trains the encoder.

    Such a study has the backbone that it or its weights name, or else ``compact``, which suits training.
    """
    if defaults.get("backbone") == _DEFAULT_BACKBONE and _brings_an_encoder(data, _DEFAULT_BACKBONE):
        del defaults["backbone"]
        defaults.pop("code_rank", None)


def _brings_an_encoder(data: Mapping[str, Any], default: str) -> bool:
    model, stages = data.get("model"), data.get("stages")
    blocks = (
        [s.get("train") for s in stages if isinstance(s, dict)] if isinstance(stages, list | tuple) else []
    )
    named = {key: str(value).lower() for key, value in model.items()} if isinstance(model, dict) else {}
    return (named.get("weights", "public"), named.get("backbone", default)) != ("public", default) or any(
        isinstance(train, dict) and "encoder" in train for train in blocks
    )


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(merged.get(key), dict) and isinstance(value, dict | None):
            value = _merged(merged[key], value or {})
        merged[key] = value
    return merged


def with_weights_found(study: Study, folder: Path) -> Study:
    """Take a weights file's path from the study's folder. An outside model moves to ``model.pretrained``."""
    if (weights := study.model.weights.lower()) in ("public", "none"):
        unused = study.model.backbone != "pretrained" and study.model.pretrained
        return study.with_weights(weights, pretrained=None) if unused else study.with_weights(weights)
    path = (folder / Path(study.model.weights.replace("\\", "/")).expanduser()).absolute()
    if study.model.backbone == "pretrained" and not path.is_file():
        written = study.model.weights
        name = str(path) if path.is_dir() or not _HUB_NAME.fullmatch(written) else written
        if path.suffix not in (".sottovoce", ".safetensors") and not (path / "model.sottovoce").is_file():
            digests = {name if key == written else key: sha for key, sha in study.outside_models.items()}
            return study.with_weights("public", pretrained=name).model_copy(
                update={"outside_models": digests}
            )
    if not path.is_file():
        raise SettingError(
            ("model", "weights"),
            f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Give public, none, a file that "
            "sottovoce pretrain wrote, or an earlier model.sottovoce. A hub name or a model's folder needs "
            "backbone: pretrained.",
        )
    return study.with_weights(str(path))


def _checked(data: dict[str, Any], folder: Path) -> Study:
    model, pinned = data.get("model"), None
    if isinstance(model, dict) and _PINNED in model:
        data, pinned = data | {"model": {key: model[key] for key in model if key != _PINNED}}, model[_PINNED]
    study = with_weights_found(validated(Study, data), folder)
    if pinned and pinned != study.portable().model.weights:
        fault = "is not the file that this study ran with. Put that one back, or remove this line."
        raise SettingError(("model", _PINNED), f"{study.model.weights} {fault}")
    return study
