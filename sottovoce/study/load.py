"""A study as it is written: a preset or a YAML file, what it extends, and the command line's flags.

``sottovoce.resolver`` turns that into a ``Study``.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sottovoce.errors import SottovoceError
from sottovoce.storage.document import Document, Place, read_document
from sottovoce.storage.migrations.study import upgrade_study
from sottovoce.study.faults import SettingError, unknown
from sottovoce.study.schema import STUDY_VERSION, Study

PINNED_WEIGHTS = "weights_sha256"
_PRESETS = Path(__file__).parent / "presets"
_PARENT_KEYS = ("extends", "preset")
_MOST_PARENTS = 10
_FLAGS: dict[str, Place] = {
    "epsilon": ("privacy", "epsilon"),
    "aggregation": ("privacy", "aggregation"),
    "sites": ("sites",),
    "holdout": ("holdout",),
    "seed": ("seed",),
}


@dataclass(frozen=True, kw_only=True)
class StudyFile:
    """The settings that were written, with no default filled in.

    Args:
        documents: The file, then each that it extends.
        flagged: The settings that came from flags.
    """

    settings: dict[str, Any]
    documents: tuple[Document, ...] = ()
    flagged: frozenset[Place] = frozenset()

    @property
    def weights_folder(self) -> Path:
        """The folder from which a relative ``model.weights`` is taken: that of the file that sets it."""
        document = self._document_with(("model", "weights"))
        return document.path.parent if document else Path()

    def located(self, error: SettingError) -> SottovoceError:
        """Return the error for a user, which names the flag or the file and line."""
        if error.place in self.flagged:
            return SottovoceError(f"--{error.place[-1]}: {error}")
        document = self._document_with(error.place) or next(iter(self.documents), None)
        if document is None:
            return SottovoceError(f"{'.'.join(map(str, error.place))}: {error}")
        return SottovoceError(f"{document.locate(error.place) or document.path}: {error}")

    def _document_with(self, place: Place) -> Document | None:
        """Return the user's file that sets something. A fault in a preset's setting lies in their own."""
        own = (document for document in self.documents if document.path.parent != _PRESETS)
        return next((document for document in own if place in document.lines), None)


def presets() -> dict[str, Path]:
    """Return the studies that come with the package, by name."""
    return {path.stem: path for path in sorted(_PRESETS.glob("*.yaml"))}


def read_study_file(
    source: str | Mapping[str, Any] | None, flags: Mapping[str, object] | None = None
) -> StudyFile:
    """Read a preset, a file or a mapping. Flags override the file, which overrides what it extends."""
    if isinstance(source, Mapping):
        file = StudyFile(settings=dict(source))
    else:
        document = read_document(_find(source or "default"))
        file = StudyFile(settings=document.data, documents=(document,))
    file = _with_parents(file)
    settings = file.settings
    flagged = {_FLAGS[flag]: value for flag, value in (flags or {}).items() if value is not None}
    for place, value in flagged.items():
        settings = _merged(settings, {str(place[0]): {place[1]: value} if place[1:] else value})
    return StudyFile(settings=settings, documents=file.documents, flagged=frozenset(flagged))


def study_yaml(study: Study) -> str:
    """Write a resolved study, which means the same for good, whatever the defaults become."""
    data = study.model_dump()
    digest = study.portable().model.weights
    if digest != study.model.weights:
        data["model"][PINNED_WEIGHTS] = digest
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


def _with_parents(file: StudyFile, depth: int = 0) -> StudyFile:
    """Merge a study over the preset or the file that it extends."""
    try:
        settings = _in_todays_terms(file.settings)
        parent_path = _take_parent(settings, file.documents[0].path.parent if file.documents else Path())
        if parent_path and depth >= _MOST_PARENTS:
            fault = f"extends goes through more than {_MOST_PARENTS} files. Check that it makes no circle."
            raise SettingError(("extends",), fault)
    except SettingError as error:
        raise file.located(error) from None
    if parent_path is None:
        return StudyFile(settings=settings, documents=file.documents)
    document = read_document(parent_path)
    parent = _with_parents(StudyFile(settings=document.data, documents=(document,)), depth + 1)
    inherited = {key: value for key, value in parent.settings.items() if key not in ("version", "dropped")}
    if isinstance(settings.get("model"), dict) and "weights" in settings["model"]:
        inherited = _without_pinned_weights(inherited)
    return StudyFile(settings=_merged(inherited, settings), documents=(*file.documents, *parent.documents))


def _in_todays_terms(settings: Mapping[str, Any]) -> dict[str, Any]:
    version = str(settings.get("version", ""))
    if version.isdecimal() and int(version) > STUDY_VERSION:
        raise SettingError(("version",), "this study was written for a newer Sottovoce. Upgrade to read it.")
    if not str(settings.get("name", "")).isprintable():
        raise SettingError(("name",), "name must be one line of plain text.")
    return upgrade_study(settings)


def _take_parent(settings: dict[str, Any], folder: Path) -> Path | None:
    """Remove ``extends`` from the settings, and return the file that it names."""
    keys = [key for key in _PARENT_KEYS if key in settings]
    if len(keys) > 1:
        raise SettingError(("preset",), "preset and extends mean the same. Keep only extends.")
    if not keys:
        return None
    name = settings.pop(keys[0])
    if not isinstance(name, str):
        raise SettingError((keys[0],), f"{keys[0]} must name one preset or one study file.")
    if name.lower() in presets():
        return presets()[name.lower()]
    path = folder / Path(name.replace("\\", "/")).expanduser()
    if path.is_file():
        return path
    if path.suffix:
        raise SettingError((keys[0],), f"{path} does not exist. Give its path from this file's folder.")
    raise unknown((keys[0],), "preset", presets(), name)


def _without_pinned_weights(settings: dict[str, Any]) -> dict[str, Any]:
    model = settings.get("model")
    if not isinstance(model, dict):
        return settings
    return settings | {"model": {key: value for key, value in model.items() if key != PINNED_WEIGHTS}}


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(merged.get(key), dict) and isinstance(value, dict | None):
            value = _merged(merged[key], value or {})
        merged[key] = value
    return merged
