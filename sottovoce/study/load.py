"""A study as it is written: a preset or a YAML file, what it extends, and the command line's flags.

``sottovoce.resolver`` turns that into a ``Study``.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sottovoce.errors import SottovoceError
from sottovoce.storage.document import Document, Place, read_document
from sottovoce.storage.migrations.study import upgrade_study
from sottovoce.study.errors import SettingError, unknown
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
        if not self.documents:
            return SottovoceError(f"{'.'.join(map(str, error.place))}: {error}")
        document = self._nearest_document(error.place)
        return SottovoceError(f"{document.locate(error.place) or document.path}: {error}")

    def _nearest_document(self, place: Place) -> Document:
        """Return the file that gives a setting, or else the smallest section around it."""
        if place[:1] == ("stages",):  # one file gives them all
            place = place[:1]
        for length in range(len(place), 0, -1):
            if document := self._document_with(place[:length]):
                return document
        return self.documents[0]

    def _document_with(self, place: Place) -> Document | None:
        """Return the user's file that sets something. A preset is never the file to correct."""
        own = (document for document in self.documents if document.path.parent != _PRESETS)
        return next((document for document in own if place in document.lines), None)


def presets() -> dict[str, Path]:
    """Return the studies that come with the package, by name."""
    return {path.stem: path for path in sorted(_PRESETS.glob("*.yaml"))}


def read_study_file(
    source: str | Mapping[str, Any] | None,
    flags: Mapping[str, object] | None = None,
    *,
    beneath: str | None = None,
) -> StudyFile:
    """Read a preset, a file or a mapping. Flags override the file, which overrides what it extends.

    Args:
        beneath: A preset that gives whatever none of those does.
    """
    if isinstance(source, Mapping):
        file = StudyFile(settings=dict(source))
    else:
        document = read_document(_find(source or "default"))
        file = StudyFile(settings=document.data, documents=(document,))
    file = _with_parents(file)
    settings = file.settings
    if beneath:
        settings = _merged(read_study_file(beneath).settings, settings)
    flagged = {_FLAGS[flag]: value for flag, value in (flags or {}).items() if value is not None}
    for place, value in flagged.items():
        settings = _merged(settings, _nested(place, value))
    return StudyFile(settings=settings, documents=file.documents, flagged=frozenset(flagged))


def study_yaml(study: Study) -> str:
    """Return a resolved study as YAML, which means the same for good, whatever the defaults become."""
    data = study.model_dump()
    if not study.dropped:
        del data["dropped"]
    digest = study.portable().model.weights
    if digest != study.model.weights:
        data["model"][PINNED_WEIGHTS] = digest
    elif study.model.pretrained and digest == "public":
        data["model"]["weights"] = data["model"].pop("pretrained")
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)


def typed_path(folder: Path, text: str) -> Path:
    """Return the path that a study in this folder names, as typed on Windows too."""
    # Path.expanduser would raise for a user who has no account on this machine.
    return folder / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111


def _nested(place: Place, value: Any) -> dict[str, Any]:
    """Return the settings that give one value at this place."""
    for key in reversed(place):
        value = {key: value}
    return value


def _find(source: str) -> Path:
    known = presets()
    if Path(source).is_file():
        return Path(source)
    if source.lower() in known:
        return known[source.lower()]
    if Path(source).is_dir():
        raise SottovoceError(f"{source}: is a folder, not a study. To train on it, write --corpus {source}.")
    raise SottovoceError(f"{source}: is not a study file, and {unknown((source,), 'preset', known)}")


def _with_parents(file: StudyFile, children: tuple[Path, ...] = ()) -> StudyFile:
    """Merge a study over the preset or the file that it extends.

    Args:
        children: The files through which this one was reached.
    """
    own_path = file.documents[0].path if file.documents else None
    chain = (*children, own_path.resolve()) if own_path else children
    try:
        settings = _in_todays_terms(file.settings)
        parent_path = _take_parent(settings, own_path.parent if own_path else Path())
        if parent_path is None:
            return StudyFile(settings=settings, documents=file.documents)
        _check_chain(chain, parent_path)
    except SettingError as error:
        raise file.located(error) from None
    document = read_document(parent_path)
    parent = _with_parents(StudyFile(settings=document.data, documents=(document,)), chain)
    inherited = {key: value for key, value in parent.settings.items() if key not in ("version", "dropped")}
    if isinstance(settings.get("model"), dict) and "weights" in settings["model"]:
        inherited = _without_pinned_weights(inherited)
    return StudyFile(settings=_merged(inherited, settings), documents=(*file.documents, *parent.documents))


def _check_chain(chain: tuple[Path, ...], parent: Path) -> None:
    if parent.resolve() in chain:
        message = f"extends leads back to {parent}, which makes a circle. Name another study, or remove this."
        raise SettingError(("extends",), message)
    if len(chain) > _MOST_PARENTS:
        message = f"extends goes through more than {_MOST_PARENTS} files. Merge some of them."
        raise SettingError(("extends",), message)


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
    (key,) = keys
    name = settings.pop(key)
    if not isinstance(name, str) or not name.isprintable():
        raise SettingError((key,), f"{key} must name one preset or one study file.")
    if name.lower() in presets():
        return presets()[name.lower()]
    path = typed_path(folder, name)
    if path.is_file():
        return path
    if path.is_dir():
        raise SettingError((key,), f"{path} is a folder. Name a file, such as {path / 'study.yaml'}.")
    if path.suffix:
        raise SettingError((key,), f"{path} does not exist. Give its path from this file's folder.")
    raise unknown((key,), "preset", presets(), name)


def _without_pinned_weights(settings: dict[str, Any]) -> dict[str, Any]:
    model = settings.get("model")
    if not isinstance(model, dict):
        return settings
    return settings | {"model": {key: value for key, value in model.items() if key != PINNED_WEIGHTS}}


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with these changes. Sections merge key by key, and lists are replaced whole."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(merged.get(key), dict) and isinstance(value, dict | None):
            value = _merged(merged[key], value or {})
        merged[key] = value
    return merged
