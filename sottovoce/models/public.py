"""Public weights: what ``sottovoce pretrain`` writes and a study starts from."""

import hashlib
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sottovoce.audio.frontend import FrontEnd
from sottovoce.errors import SottovoceError
from sottovoce.models.quantize import weight_levels
from sottovoce.runtime.bundle import is_bundle
from sottovoce.storage.formats import Format
from sottovoce.study.schema import Study

# Version 2 adds INT8 tensors. A file without them stays at 1, so that the first release's sites can use it.
_FORMAT = Format(version=2, cure="Or it is not a weights file. Give one that sottovoce pretrain wrote.")
_SCALE = " scale"
SHIPPED = Path(__file__).with_name("public.safetensors")
SHIPPED_FILES = {"whisper-tiny": SHIPPED.with_name("whisper-tiny.safetensors"), "compact": SHIPPED}
# What ``weights: public`` means for each backbone, for good. New weights come with a new backbone's name.
_SHIPPED_SHA256 = {
    SHIPPED_FILES["compact"]: "22950a26e3cf0ce558a856d726efc7c1a7459f601ddff7a4d1b2b8d126f04a33",
    SHIPPED_FILES["whisper-tiny"]: "a9b6487703ad346335837f56454ccffa3f5bb0150bf9a2878de0443808dc79e2",
}
_COMPACT_CREDITS = (
    "Berlin EmoDB, by Burkhardt, Paeschke, Rolfes, Sendlmeier and Weiss (2005), CC0 1.0",
    "Background sounds of ESC-10, by Piczak (2015), CC0 clips of a CC BY 3.0 set",
    "Synthetic speech from Piper's ljspeech and john voices, MIT",
    "Whisper-tiny, by OpenAI, Apache-2.0",
    "Resemblyzer, by Corentin Jemine, Apache-2.0",
    "all-mpnet-base-v2, by Sentence Transformers, Apache-2.0",
)
CREDITS = {  # for the model card. Training with whisper-tiny uses compact's speaker model and sentence bank.
    "compact": _COMPACT_CREDITS,
    "whisper-tiny": (
        "LibriSpeech, by Panayotov, Chen, Povey and Khudanpur (2015), CC BY 4.0",
        "speechocean762, by Zhang and colleagues (2021), CC BY 4.0",
        *_COMPACT_CREDITS,
    ),
}


@dataclass(frozen=True, eq=False)
class PublicWeights:
    """Tensors made from public data alone, and a record of that data."""

    tensors: dict[str, Tensor]
    front_end: FrontEnd
    provenance: dict[str, Any]
    digest: str = ""

    @property
    def backbone(self) -> str:
        """The encoder that they are for."""
        return str(self.provenance.get("backbone", "compact"))

    def under(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors of one part, by their names within it."""
        start = f"{prefix}."
        return {name.removeprefix(start): t for name, t in self.tensors.items() if name.startswith(start)}

    def load_into(self, module: nn.Module, prefix: str) -> bool:
        """Give a module its public weights if they fit it exactly, and say whether they did."""
        stored, wanted = self.under(prefix), module.state_dict()
        fits = {n: t.shape for n, t in stored.items()} == {n: t.shape for n, t in wanted.items()}
        if fits:
            module.load_state_dict(stored)
        return fits


def public_weights(setting: str, backbone: str = "compact") -> PublicWeights:
    """Return the file that ``model.weights`` names.

    A model that starts from nothing still takes its speaker model and sentence bank from the compact one.
    """
    path = {"public": SHIPPED_FILES.get(backbone, SHIPPED), "none": SHIPPED}.get(setting, Path(setting))
    return _read(path, path.stat().st_mtime_ns)


def study_weights(study: Study) -> PublicWeights:
    """Return a study's public weights: the shipped ones, unless it names a file that ``pretrain`` wrote."""
    setting = study.model.weights
    shipped = setting not in ("public", "none") and (
        study.model.backbone == "pretrained" or is_bundle(Path(setting))
    )
    return public_weights("public" if shipped else setting, study.model.backbone)


@cache
def _read(path: Path, _modified: int) -> PublicWeights:
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    if digest != _SHIPPED_SHA256.get(path, digest):
        raise SottovoceError(f"{path}: is damaged or was replaced. Install Sottovoce again.")
    with _FORMAT.read_arrays(path) as (about, arrays):
        tensors = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
        for name in [name for name in tensors if name.endswith(_SCALE)]:
            tensors[name.removesuffix(_SCALE)] *= tensors.pop(name)
        return PublicWeights(tensors, FrontEnd(**about["front_end"]), about["provenance"], digest)


def write_public_weights(weights: PublicWeights, path: Path) -> None:
    """Store the tensors as FP16, but the weights of whisper-tiny's encoder as the INT8 that they are."""
    about = {"front_end": weights.front_end.stored(), "provenance": weights.provenance}
    tensors = {name: tensor.detach().half() for name, tensor in weights.tensors.items()}
    rounded = [
        n
        for n in tensors
        if weights.backbone == "whisper-tiny" and re.fullmatch(r"model\.encoder\..*weight", n)
    ]
    for name in rounded:
        levels, tensors[name + _SCALE] = weight_levels(tensors[name].float(), 8)
        tensors[name] = levels.to(torch.int8)
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    replace(_FORMAT, version=2 if rounded else 1).write_arrays(path, about, arrays, private=False)
