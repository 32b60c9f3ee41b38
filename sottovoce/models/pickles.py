"""Turns weights that are published only as a PyTorch pickle into safetensors.

This is the only place where Sottovoce opens a weights pickle. It uses torch's restricted loader, which builds
tensors and calls nothing that the file names. A site's service refuses even that.
"""

import os
import shutil
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.sources import file_digest
from sottovoce.errors import SottovoceError
from sottovoce.models.downloads import WEIGHTS, fetching, local_folder, models_folder, optional_module
from sottovoce.storage.files import write_atomically

_PICKLES = "pytorch_model*.bin"
_OTHER_FILES = ("*.json", "*.txt", "*.model", "model*.safetensors", "*/model*.safetensors")


def convert_model(name: str) -> Path:
    """Give a model safetensors weights, and return its folder. The same weights always give the same file.

    A folder on this machine gains the file beside its pickle. A model on the hub is downloaded, and stored
    without its pickle where studies will find it by the same name.
    """
    if folder := local_folder(name):
        _convert_all(folder, folder)
        return folder

    hub = optional_module("huggingface_hub", extra="pretrained")
    with fetching(name):
        patterns = [_PICKLES, f"*/{_PICKLES}", *_OTHER_FILES]
        download = Path(hub.snapshot_download(name, allow_patterns=patterns))
    folder = models_folder() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        copy = Path(scratch) / "model"
        shutil.copytree(download, copy, ignore=shutil.ignore_patterns("pytorch_model*"))
        _convert_all(download, copy)
        copy.rename(folder)
    return folder


def _convert_all(source: Path, target: Path) -> None:
    """Convert each part of a model that lacks safetensors. The shards of one part become one file."""
    for part in sorted({pickle.parent for pickle in source.rglob(_PICKLES)}):
        if any(part.glob("model*.safetensors")):
            continue
        tensors: dict[str, Tensor] = {}
        for shard in sorted(part.glob(_PICKLES)):
            tensors |= _unpickled(shard)
        _save(tensors, target / part.relative_to(source) / WEIGHTS)
    if not any(target.rglob("model*.safetensors")):
        raise SottovoceError(f"{source}: has no pytorch_model.bin to convert. Give a model's name or folder.")


def converted_weights(pickle: Path, key: str | None = None) -> dict[str, Tensor]:
    """Return the tensors of a pickle that Sottovoce itself names, from a copy that the first call makes.

    The copy is named by the pickle's hash, which is what a study pins.

    Args:
        key: Where the tensors are, in a checkpoint that holds other things too.
    """
    copy = FeatureCache().root / "converted" / f"{file_digest(pickle)}.safetensors"
    try:
        return safetensors.torch.load_file(copy)
    except (FileNotFoundError, safetensors.SafetensorError):
        tensors = _unpickled(pickle, key)
    for folder in (copy.parent.parent, copy.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _save(tensors, copy)
    return tensors


def _unpickled(path: Path, key: str | None = None) -> dict[str, Tensor]:
    if os.environ.get("SOTTOVOCE_NO_PICKLES"):
        raise SottovoceError(
            f"{path}: is a pickle, which a site's service never opens. Approve the study again as the "
            "service's user, which converts it."
        )
    try:
        stored = torch.load(path, "cpu", weights_only=True)
        tensors = stored[key] if key else stored
        # Tied weights share their memory, which safetensors does not allow.
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise SottovoceError(
            f"{path}: is damaged, or holds something other than tensors, so it was not loaded. "
            "Download it again, or choose another model."
        ) from error


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    write_atomically(path, safetensors.torch.save(tensors, {"format": "pt"}))
