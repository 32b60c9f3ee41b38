"""Optional libraries and outside models: where their files are, their hashes, and what to do without one."""

import hashlib
import importlib
import json
import os
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import torch

from sottovoce.audio.sources import file_digest
from sottovoce.errors import SottovoceError

WEIGHTS = "model.safetensors"
_SHARDS = "model.safetensors.index.json"
_LOADING = threading.RLock()


def optional_module(name: str, *, extra: str) -> ModuleType:
    """Import a library that comes with one of the package's extras."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise SottovoceError(
            f"This needs the library {name}, which cannot be imported ({error}). "
            f'Run pip install ".[{extra}]" in the Sottovoce folder.'
        ) from error


@contextmanager
def fetching(name: str, kind: str = "model") -> Iterator[None]:
    """Turn a failed download or load of a public model into advice. Meanwhile no pickle can be opened."""
    try:
        with _without_pickles(name):
            yield
    except SottovoceError:
        raise
    except Exception as error:  # each hub client has errors of its own, with no common base
        raise SottovoceError(
            f"Cannot load the {kind} {name}: {_reason(error)} Check the name and the connection to "
            "huggingface.co, or download the model elsewhere and give its folder in place of its name. "
            "Where a study or a model fixes the name, put that folder in $SOTTOVOCE_MODELS."
        ) from error


@contextmanager
def _without_pickles(name: str) -> Iterator[None]:
    """Take ``torch.load`` away. A model's own files tell a library what to open, so no flag is enough."""
    asked = False

    def refuse(*_: object, **__: object) -> NoReturn:
        nonlocal asked
        asked = True
        raise OSError("a pickle is never loaded")

    # Otherwise transformers asks a service on the hub to convert the model, in the background.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    with _LOADING:
        load = torch.load
        torch.load = refuse
        try:
            yield
        finally:
            torch.load = load
            if asked:  # the library may have hidden the refusal in an error of its own
                raise SottovoceError(
                    f"Only safetensors weights are read, and {name} has a pickle. {_convert(name)}"
                )


def _convert(name: str) -> str:
    return f"To convert a pickle (pytorch_model.bin), run: sottovoce convert-model {shlex.quote(name)}"


def _reason(error: Exception) -> str:
    """Return the first sentence of a library's error."""
    first_line = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return first_line.partition(". ")[0][:200].rstrip(".") + "."


def models_folder() -> Path:
    """Return where this machine keeps outside models: ``$SOTTOVOCE_MODELS``, else the user's data folder."""
    if chosen := os.environ.get("SOTTOVOCE_MODELS"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "sottovoce/models"


def local_folder(name: str) -> Path | None:
    """Return the folder that a name stands for: itself, or it or its last part under ``models_folder``."""
    folders = [Path(name), models_folder() / name, models_folder() / Path(name).name]
    return next((folder for folder in folders if folder.is_dir()), None)


def held_folder(name: str) -> Path | None:
    """Return where this machine has a model, if it does: a folder, or the hub's cache. Nothing is fetched."""
    if folder := local_folder(name):
        return folder
    with suppress(ValueError):  # it is not a name that the hub could have
        config = optional_module("huggingface_hub", extra="pretrained").try_to_load_from_cache(
            name, "config.json"
        )
        return Path(config).parent if isinstance(config, str) else None
    return None


def model_file(name: str, file: str) -> Path:
    """Return a model's file. The hub is asked only for what this machine lacks. Use it in ``fetching``."""
    if (folder := held_folder(name)) and (folder / file).is_file():
        return folder / file
    if local_folder(name) or Path(name).is_absolute():
        raise FileNotFoundError(f"It has no {file}." if folder else "There is no such folder here.")
    return Path(optional_module("huggingface_hub", extra="pretrained").hf_hub_download(name, file))


def safetensors_files(name: str) -> list[Path]:
    """Return a model's weights, whole or in shards. A pickle is never taken. Use it in ``fetching``."""
    folder = held_folder(name)
    held_in_shards = folder and (folder / _SHARDS).is_file() and not (folder / WEIGHTS).is_file()
    if not held_in_shards:
        try:
            return [model_file(name, WEIGHTS)]
        except Exception as error:
            try:
                model_file(name, _SHARDS)
            except Exception:
                raise SottovoceError(
                    f"Only safetensors weights are read, and none were found for {name}: {_reason(error)} "
                    + _convert(name)
                ) from error
    shards = set(json.loads(model_file(name, _SHARDS).read_bytes())["weight_map"].values())
    return [model_file(name, Path(shard).name) for shard in sorted(shards)]


def weights_in(folder: Path) -> list[Path]:
    """Return the weights that sentence-transformers would load from a folder and its numbered modules."""
    parts = [folder, *sorted(folder.glob("[0-9]*_*/"))]
    return [file for part in parts for file in sorted(part.glob("model*.safetensors"))]


def weights_digest(files: list[Path]) -> str:
    """Return one file's SHA-256 or, for several, the SHA-256 of theirs, a line each."""
    digests = [file_digest(file) for file in files]
    joined = "".join(f"{digest}\n" for digest in digests)
    return digests[0] if len(digests) == 1 else hashlib.sha256(joined.encode()).hexdigest()


class OtherWeightsError(SottovoceError):
    """An outside model is not the one that a study, an approval or a bundle names."""


def require_digest(name: str, found: str, wanted: str | None) -> None:
    """Refuse an outside model whose weights do not have the ``wanted`` SHA-256, if one is wanted."""
    if wanted not in (None, found):
        raise OtherWeightsError(
            f"{name} has other weights here: their SHA-256 is {found}, not {wanted}. Put the right ones in "
            f"its place, or in a folder called {Path(name).name} under $SOTTOVOCE_MODELS."
        )
