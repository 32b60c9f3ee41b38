"""Everything that passes between the coordinator and a site: arrays and constants, never code."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from sottovoce.errors import SottovoceError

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


@dataclass(frozen=True, kw_only=True)
class RoundRequest:
    """Asks for one noised gradient. It names no noise level: the site works that out from its own study."""

    study: str  # the study's digest
    stage_run: int
    round: int
    weights: Arrays
    roster: tuple[str, ...] = ()  # for secure aggregation, the public key of each site in the round


class Purpose(StrEnum):
    """Why a site is asked for histograms of scores."""

    EVALUATION = "evaluation"  # of its held-out people
    CALIBRATION = "calibration"  # of its training people


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest:
    """Asks for noised histograms of scores. A weight's name starts with its member's and a slash."""

    study: str
    weights: Arrays
    purpose: Purpose = Purpose.EVALUATION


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


class RefusedError(SottovoceError):
    """A site will not answer a request. The reason is for its own log and operator."""

    def __init__(self, refusal: Refusal, reason: str) -> None:
        super().__init__(reason)
        self.refusal = refusal


def ensemble_weights(weights: Sequence[Arrays]) -> Arrays:
    """Put several members' weights under one set of names."""
    return {
        f"{member}/{name}": value for member, arrays in enumerate(weights) for name, value in arrays.items()
    }


def under(member: int, weights: Arrays) -> Arrays:
    """Return one member's part of ``ensemble_weights``."""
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
