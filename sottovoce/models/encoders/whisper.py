"""The default encoder: Whisper-tiny's stem and first two layers, on our log-mel frames."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sottovoce.models.encoders.base import WIDTH, Backbone, Encoded
from sottovoce.models.encoders.compact import Convolution

MODEL, HEADS, HIDDEN = 384, 6, 1536
STEP_FRAMES = 2  # the second layer takes pairs of frames, which halves its cost and loses nothing measurable
NORM_EPSILON = 1e-5
# A step counts half where its loudest band is 30 dB under the window's peak, so that pauses count little.
HALF_WEIGHT_LEVEL, WEIGHT_SLOPE = 0.5, 5.0


class Activations(NamedTuple):
    """The readout's input for some windows."""

    values: Tensor  # (windows, steps, MODEL + 2 x HIDDEN): the stem's activations, then each layer's
    weights: Tensor  # (windows, steps, 1), with a mean of 1


class WhisperTiny(Backbone):
    """Gives one step for every two frames. The readout is linear, and weighs each step by its level."""

    cells_at_once = 100_000
    reads_first_layer = False

    def __init__(self, columns: int) -> None:
        super().__init__()
        # Whisper's two convolutions at a 10 ms hop: the first gives the three frames that the second joins.
        self.stem = Convolution(columns, 3 * MODEL, 3, padding=1)
        self.join = Convolution(3 * MODEL, MODEL, 1)
        self.first = Layer()
        self.narrow = Convolution(HIDDEN, MODEL, 1)
        self.second = Layer()
        self.readout = Convolution(MODEL + 2 * HIDDEN, WIDTH, 1)

    def forward(self, windows: Tensor) -> Encoded:
        """Encode (windows, frames, columns)."""
        values, weights = self.activations(windows)
        steps = _pointwise(self.readout, values) * weights
        return Encoded(steps, steps.mean(dim=1))

    def activations(self, windows: Tensor) -> Activations:
        """Run all but the readout."""
        detail = functional.gelu(self.stem(windows.mT))
        hidden = functional.gelu(self.join(detail)).mT
        hidden, early = map(_paired, self.first(hidden + positions(hidden.shape[1]).to(hidden)))
        hidden = hidden + _pointwise(self.narrow, early)
        _, late = self.second(hidden)
        weights = _paired(((windows.amax(dim=2, keepdim=True) - HALF_WEIGHT_LEVEL) * WEIGHT_SLOPE).sigmoid())
        lowest = _normed(hidden) if self.reads_first_layer else _paired(detail.mT[..., MODEL : 2 * MODEL])
        values = torch.cat([lowest, early, late], dim=-1)
        return Activations(values, weights / weights.mean(dim=1, keepdim=True))


class WhisperClinical(WhisperTiny):
    """The same layers, with a readout that takes the first layer's output in place of the stem's."""

    reads_first_layer = True


class Layer(nn.Module):
    """A Transformer layer up to its feed-forward activations. Each norm's gain is in the next weights."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.merge = (Convolution(MODEL, MODEL, 1) for _ in range(4))
        self.widen = Convolution(MODEL, HIDDEN, 1)

    def forward(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Return (windows, steps, MODEL) after attention, and the activations."""
        normed = _normed(steps)
        query, key, value = (
            _pointwise(part, normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (self.query, self.key, self.value)
        )
        mixed = (query @ key.mT).softmax(dim=-1) @ value  # the usual scale is in the query's weights
        steps = steps + _pointwise(self.merge, mixed.transpose(1, 2).flatten(2))
        return steps, functional.gelu(_pointwise(self.widen, _normed(steps)))


def positions(frames: int) -> Tensor:
    """Return Whisper's position code, as (frames, MODEL), rounded so that it deflates well in a bundle."""
    angles = torch.arange(frames)[:, None] * 1e-4 ** (torch.arange(MODEL // 2).double() / (MODEL // 2 - 1))
    return (torch.cat([angles.sin(), angles.cos()], dim=1) * 128).round() / 128


def _pointwise(layer: Convolution, steps: Tensor) -> Tensor:
    return layer(steps.mT).mT


def _normed(steps: Tensor) -> Tensor:
    return functional.layer_norm(steps, (MODEL,), eps=NORM_EPSILON)


def _paired(steps: Tensor) -> Tensor:
    whole = steps.shape[1] // STEP_FRAMES * STEP_FRAMES
    return (steps[:, 0:whole:2] + steps[:, 1:whole:2]) / 2
