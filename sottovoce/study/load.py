"""From a preset or a YAML file, and the command line's flags, to a checked ``Study``."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from sottovoce.errors import SottovoceError
from sottovoce.study.document import Document, Place, read_document
from sottovoce.study.faults import SettingError, unknown, validated
from sottovoce.study.schema import STUDY_VERSION, Study

_PRESETS = Path(__file__).parent / "presets"
_FLAGS: dict[str, Place] = {
    "epsilon": ("privacy", "epsilon"),
    "sites": ("sites",),
    "holdout": ("holdout",),
    "seed": ("seed",),
}


def presets() -> dict[str, Path]:
    """Return the studies that come with the package, by name."""
    return {path.stem: path for path in sorted(_PRESETS.glob("*.yaml"))}


def load_study(
    source: str | None,
    flags: Mapping[str, float | None] | None = None,
    resolve: Callable[[Study], Study] = lambda study: study,
) -> Study:
    """Read a preset or a file. Flags beat the file, and the file beats the preset that it names.

    ``resolve`` checks what this layer cannot know, such as the objectives, by raising ``SettingError``.
    """
    document = read_document(_find(source or "default"))
    given = {_FLAGS[flag]: value for flag, value in (flags or {}).items() if value is not None}
    try:
        data = _with_preset(document)
        for place, value in given.items():
            data = _merged(data, {str(place[0]): {place[1]: value} if place[1:] else value})
        return resolve(with_weights_found(validated(Study, data), document.path.parent))
    except SettingError as error:
        where = f"--{error.place[-1]}" if error.place in given else document.locate(error.place)
        raise SottovoceError(f"{where or document.path}: {error}") from None


def study_yaml(study: Study) -> str:
    """Write out every setting, so that the text gives the same study whatever the defaults become."""
    data = study.model_dump() | {"stages": [stage.model_dump() for stage in study.stages]}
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


def _with_preset(document: Document) -> dict[str, Any]:
    data, known = dict(document.data), presets()
    if str(data.get("version", "")).isdecimal() and int(data["version"]) > STUDY_VERSION:
        raise SettingError(("version",), "this study was written for a newer Sottovoce. Upgrade to read it.")
    name = str(data.pop("preset", "default")).lower()
    if name not in known:
        raise unknown(("preset",), "preset", known, name)
    return _merged(read_document(known[name]).data, data)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(merged.get(key), dict) and isinstance(value, dict | None):
            value = _merged(merged[key], value or {})
        merged[key] = value
    return merged


def with_weights_found(study: Study, folder: Path) -> Study:
    """Take a weights file's path from the study's own folder."""
    weights = study.model.weights.lower()
    if weights not in ("public", "none"):
        path = (folder / Path(study.model.weights.replace("\\", "/")).expanduser()).absolute()
        if not path.is_file():
            raise SettingError(
                ("model", "weights"),
                f"{path} does not exist. Give public, none, or a file that sottovoce pretrain wrote.",
            )
        weights = str(path)
    return study.model_copy(update={"model": study.model.model_copy(update={"weights": weights})})
