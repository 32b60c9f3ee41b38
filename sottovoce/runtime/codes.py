"""The state code's number formats, which training and the device must agree on."""

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio.frontend import Floats

STATE_VALUES = 32
STATE_RANGE = 4.0  # every width spans the same fixed range, so no scale is ever fitted to data
FLOAT_BITS = 16


def state_step(bits: int) -> float:
    """Return the distance between neighbouring values of an integer code."""
    return STATE_RANGE / 2 ** (bits - 1)


def state_levels(state: Floats, bits: int) -> NDArray[np.int8]:
    """Round a state to an integer code: -8 to 7 at four bits."""
    half = 2 ** (bits - 1)
    return np.minimum(np.maximum(np.rint(state / state_step(bits)), -half), half - 1).astype(np.int8)


def quantized_state(state: Floats, bits: int) -> Floats:
    """Return the state as the task heads see it, once it has passed through a code of this width."""
    if bits == FLOAT_BITS:
        return state.astype(np.float16).astype(np.float32)
    return state_levels(state, bits).astype(np.float32) * state_step(bits)


def hex_code(levels: NDArray[np.int8]) -> str:
    """Write INT4 values as one two's-complement hex digit each."""
    return "".join("0123456789abcdef"[level & 15] for level in levels.tolist())


def pack_nibbles(levels: NDArray[np.int8]) -> NDArray[np.uint8]:
    """Pack INT4 values two to a byte along the last axis: two's complement, low nibble first."""
    nibbles = levels.astype(np.uint8) & 15
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).astype(np.uint8)


def unpack_nibbles(packed: NDArray[np.uint8]) -> NDArray[np.int8]:
    """Undo ``pack_nibbles``."""
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
    return ((nibbles.astype(np.int8) ^ 8) - 8).astype(np.int8)
