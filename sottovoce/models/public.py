"""Public weights: what ``sottovoce pretrain`` writes and a study starts from."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sottovoce.audio.frontend import FrontEnd
from sottovoce.errors import SottovoceError
from sottovoce.runtime.bundle import is_bundle
from sottovoce.stored import Format
from sottovoce.study.schema import Study

# The first release passes over the checksum, so its sites can use these files too.
_FORMAT = Format(version=1, cure="Or it is not a weights file. Give one that sottovoce pretrain wrote.")
# What ``weights: public`` means for the compact backbone, for good. New weights come with a new name.
_SHIPPED_SHA256 = "22950a26e3cf0ce558a856d726efc7c1a7459f601ddff7a4d1b2b8d126f04a33"
SHIPPED = Path(__file__).with_name("public.safetensors")


@dataclass(frozen=True, eq=False)
class PublicWeights:
    """Tensors made from public data alone, and a record of that data."""

    tensors: dict[str, Tensor]
    front_end: FrontEnd
    provenance: dict[str, Any]
    digest: str = ""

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


def public_weights(setting: str) -> PublicWeights:
    """Return the file that ``model.weights`` names.

    A model that starts from nothing still takes its speaker model and sentence bank from the shipped one.
    """
    path = SHIPPED if setting in ("public", "none") else Path(setting)
    return _read(path, path.stat().st_mtime_ns)


def study_weights(study: Study) -> PublicWeights:
    """Return a study's public weights: the shipped ones, unless it names a file that ``pretrain`` wrote."""
    setting = study.model.weights
    shipped = (
        setting in ("public", "none") or study.model.backbone == "pretrained" or is_bundle(Path(setting))
    )
    return public_weights("public" if shipped else setting)


@cache
def _read(path: Path, _modified: int) -> PublicWeights:
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    if path == SHIPPED and digest != _SHIPPED_SHA256:
        raise SottovoceError(f"{path}: is damaged or was replaced. Install Sottovoce again.")
    with _FORMAT.read_arrays(path) as (about, arrays):
        tensors = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
        return PublicWeights(tensors, FrontEnd(**about["front_end"]), about["provenance"], digest)


def write_public_weights(weights: PublicWeights, path: Path) -> None:
    """Store the tensors as FP16."""
    about = {"front_end": weights.front_end.stored(), "provenance": weights.provenance}
    arrays = {name: tensor.detach().half().numpy() for name, tensor in weights.tensors.items()}
    _FORMAT.write_arrays(path, about, arrays, private=False)
