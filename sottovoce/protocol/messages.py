"""Everything that passes between the coordinator and a site: arrays and constants, never code."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from sottovoce.errors import SottovoceError
from sottovoce.protocol.sites import is_hash

Arrays = dict[str, NDArray[Any]]  # float32, but for a masked reply, which is uint64
Shapes = dict[str, tuple[int, ...]]

CONSTANTS = "constants"  # the one record of a Flower message
PACKED = "packed"  # holds every array, since over a network Flower makes several calls for each of its own


@dataclass(frozen=True, kw_only=True)
class SiteCard:
    """What a site declares before a study. All of it is treated as public."""

    name: str
    size: int
    tasks: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class SiteKeys:
    """What a site also declares for secure aggregation: its public key, and those that it has pinned."""

    key: str
    peers: tuple[str, ...]


def site_keys(declared: Mapping[str, Any]) -> SiteKeys:
    """Read what a site declares. One that declares no usable key is one that no peer has pinned."""
    key = declared.get("key")
    peers = declared.get("peers")
    if is_hash(key) and isinstance(peers, list):
        return SiteKeys(key=str(key), peers=tuple(peer for peer in peers if is_hash(peer)))
    return SiteKeys(key="", peers=())


@dataclass(frozen=True, kw_only=True)
class RoundRequest:
    """Asks for one step of one release. It names no noise: the site works that out from its own study."""

    study: str  # the study's digest
    part: int  # the release's number in the study's plan
    round: int
    weights: Arrays
    roster: tuple[str, ...] = ()  # for secure aggregation, the public key of each site in the round


class Refusal(IntEnum):
    """All that the coordinator learns of a failure. The reason stays in the site's log."""

    OTHER_STUDY = 101
    MALFORMED = 102
    OVER_BUDGET = 103
    SITE_ERROR = 104
    OUTSIDE_POLICY = 105
    NOT_APPROVED = 106
    ROUND_SPENT = 107
    BAD_ROSTER = 108
    PREPARING = 109
    CANNOT_WORK = 110


class RefusedError(SottovoceError):
    """A site will not answer a request. The reason is for its own log and operator."""

    def __init__(self, refusal: Refusal, reason: str) -> None:
        super().__init__(reason)
        self.refusal = refusal


def of_member(member: int, weights: Arrays) -> Arrays:
    """Name one member's weights as an ensemble does, with its number and a slash before each."""
    return {f"{member}/{name}": value for name, value in weights.items()}


def under(member: int, weights: Arrays) -> Arrays:
    """Return one member's weights out of an ensemble's, under their own names."""
    return {name.partition("/")[2]: value for name, value in weights.items() if name.startswith(f"{member}/")}


def unflattened(values: np.ndarray, shapes: Shapes) -> Arrays:
    """Cut a vector into tensors of these shapes, in their order."""
    parts = np.split(values, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def packed(arrays: Arrays) -> bytes:
    """Return arrays as one block, in the safetensors format."""
    return safetensors.numpy.save({name: np.asarray(value, order="C") for name, value in arrays.items()})


def unpacked(block: object) -> Arrays:
    """Return the arrays of a block, by name. Anything else raises."""
    if not isinstance(block, bytes):
        raise TypeError("not a block of arrays")
    return dict(sorted(safetensors.numpy.load(block).items()))


def array_fault(arrays: Arrays, shapes: Shapes, kind: type[np.number] = np.float32) -> str | None:
    """Say why these are not exactly the expected finite arrays, or return ``None``."""
    if arrays.keys() != shapes.keys():
        return "it holds other tensors than expected"
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.shape != shapes[name] or array.dtype != kind:
            return f"{name} has the wrong shape or type"
        if not np.isfinite(array).all():
            return f"{name} is not finite"
    return None
