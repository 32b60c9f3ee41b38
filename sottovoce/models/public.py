"""Public weights: what ``sottovoce pretrain`` writes and a study starts from."""

import hashlib
import re
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sottovoce.audio.frontend import FrontEnd
from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.registry import AGITATION_HEAD, COMPACT, ENCODERS, ShippedFile
from sottovoce.models.quantize import weight_levels
from sottovoce.runtime.bundle import is_bundle
from sottovoce.storage.formats import Format
from sottovoce.study.schema import Study
from sottovoce.tasks import AGITATION

# Version 2 adds INT8 tensors.
_FORMAT = Format(version=2, cure="Or it is not a weights file. Give one that sottovoce pretrain wrote.")
_SCALE = " scale"
_KEPT_UNDER_A_READOUT = ("model.encoder.", "sentences")  # all else was fitted to the readout that is replaced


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
    shipped = ENCODERS[backbone].weights or (COMPACT,)
    if setting == "none":
        return _read_shipped(COMPACT)
    if setting == "public":
        return _layered(*map(_read_shipped, shipped))
    own = _read(Path(setting), Path(setting).stat().st_mtime_ns)
    beneath = ENCODERS[own.backbone].weights[:-1] if own.backbone in ENCODERS else ()
    return _layered(*map(_read_shipped, beneath), own)


def study_weights(study: Study) -> PublicWeights:
    """Return a study's public weights: the shipped ones, unless it names a file that ``pretrain`` wrote."""
    setting = study.model.weights
    shipped = setting not in ("public", "none") and (
        study.model.backbone == "pretrained" or is_bundle(Path(setting))
    )
    weights = public_weights("public" if shipped else setting, study.model.backbone)
    return _with_agitation_head(weights) if uses_agitation_head(study) else weights


def uses_agitation_head(study: Study) -> bool:
    """Say whether a study starts from the agitation head that ships in a file of its own."""
    model = study.model
    fits = (model.backbone, model.weights, model.code) == ("whisper-tiny", "public", "narrow")
    return fits and model.agitation_head == "emodb-banglaser" and AGITATION.name in study.task_names


@cache
def _with_agitation_head(weights: PublicWeights) -> PublicWeights:
    return replace(weights, tensors=weights.tensors | _read_shipped(AGITATION_HEAD).tensors)


@cache
def _layered(first: PublicWeights, readout: PublicWeights | None = None) -> PublicWeights:
    """Return an encoder's weights, with another readout if one is given."""
    if readout is None:
        return first
    kept = {name: tensor for name, tensor in first.tensors.items() if name.startswith(_KEPT_UNDER_A_READOUT)}
    return replace(readout, tensors=kept | readout.tensors)


@cache
def _read_shipped(file: ShippedFile) -> PublicWeights:
    return _read(file.path, 0, file.sha256)


@cache
def _read(path: Path, _modified: int, expected_digest: str | None = None) -> PublicWeights:
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    if expected_digest not in (None, digest):
        raise SottovoceError(f"{path}: is damaged or was replaced. Install Sottovoce again.")
    with _FORMAT.read_arrays(path) as (about, arrays):
        tensors = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
        for name in [name for name in tensors if name.endswith(_SCALE)]:
            tensors[name.removesuffix(_SCALE)] *= tensors.pop(name)
        return PublicWeights(tensors, FrontEnd(**about["front_end"]), about["provenance"], digest)


def write_public_weights(weights: PublicWeights, path: Path) -> None:
    """Store the tensors as FP16, but the weights of a Whisper encoder as the INT8 that they are."""
    about = {"front_end": asdict(weights.front_end), "provenance": weights.provenance}
    tensors = {name: tensor.detach().half() for name, tensor in weights.tensors.items()}
    rounded = [
        n
        for n in tensors
        if weights.backbone.startswith("whisper-") and re.fullmatch(r"model\.encoder\..*weight", n)
    ]
    for name in rounded:
        levels, tensors[name + _SCALE] = weight_levels(tensors[name].float(), 8)
        tensors[name] = levels.to(torch.int8)
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    _FORMAT.write_arrays(path, about, arrays, private=False)
