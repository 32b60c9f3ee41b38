"""The recurrent encoders of USSD: its CNN-LSTM, and the wider one that it calls LSTM-only."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sottovoce.models.encoders.base import WIDTH, Backbone, Encoded
from sottovoce.models.encoders.stems import FrameStem, WaveformStem, filter_bank

POOL = 3
_WIDE = 256


class Recurrent(Backbone):
    """A stem, the largest of every three steps, and LSTM layers. The last step is the embedding."""

    def __init__(self, stem: nn.Module, *, channels: int, width: int, layers: int) -> None:
        super().__init__()
        self.stem = stem
        self.layers = nn.Sequential(
            *(LSTMLayer(width if depth else channels, width) for depth in range(layers))
        )
        self.project = nn.Identity() if width == WIDTH else nn.Linear(width, WIDTH)

    def forward(self, windows: Tensor) -> Encoded:
        """Encode (windows, frames, columns)."""
        steps = self.project(self.layers(functional.max_pool1d(self.stem(windows), POOL).mT))
        return Encoded(steps, steps[:, -1])


class LSTMLayer(nn.Module):
    """What one layer of ``nn.LSTM`` computes, unrolled so that vmap can take a gradient for each person."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(inputs, 4 * width)
        self.from_state = nn.Linear(width, 4 * width)
        # With torch's starting values, a deep stack gives nearly the same output for every window.
        nn.init.kaiming_normal_(self.from_input.weight)
        nn.init.ones_(self.from_input.bias[width : 2 * width])  # the forget gate starts open

    def forward(self, steps: Tensor) -> Tensor:
        """Return the state after each of (windows, steps, inputs)."""
        drives, weight, bias = self.from_input(steps), self.from_state.weight, self.from_state.bias
        if not (torch.is_grad_enabled() and drives.requires_grad):
            return _unroll(drives, weight, bias)
        # Autograd would make a whole weight gradient for each person at each step. With the states known
        # beforehand, one product over all steps gives their sum. Second derivatives are not preserved.
        fixed = weight.detach(), bias.detach()
        earlier = functional.pad(_unroll(drives.detach(), *fixed), (0, 0, 1, -1))
        feedback = self.from_state(earlier)
        return _unroll(drives + (feedback - feedback.detach()), *fixed)


def cnn_lstm(kind: str, columns: int) -> Recurrent:
    """Return two LSTM layers of 128 behind one convolution, or behind two for a waveform."""
    stem = (
        WaveformStem(_block(filter_bank(WIDTH)), _block(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)))
        if kind == "raw"
        else FrameStem(_block(nn.Conv1d(columns, WIDTH, 3, padding=1)))
    )
    return Recurrent(stem, channels=WIDTH, width=WIDTH, layers=2)


def wide_lstm(kind: str, columns: int) -> Recurrent:
    """Return two LSTM layers of 256 behind a convolution, or for wav2vec 2.0 states six with none."""
    if kind == "wav2vec2":
        return Recurrent(FrameStem(), channels=columns, width=_WIDE, layers=6)
    stem = FrameStem(_block(nn.Conv1d(columns, _WIDE, 3, padding=1)))
    return Recurrent(stem, channels=_WIDE, width=_WIDE, layers=2)


def _block(convolution: nn.Conv1d) -> nn.Module:
    return nn.Sequential(convolution, nn.GroupNorm(1, convolution.out_channels), nn.ReLU())


def _unroll(drives: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    state = cell = drives.new_zeros(len(drives), weight.shape[1])
    states = []
    for drive in (drives + bias).unbind(dim=1):
        admit, keep, candidate, emit = (drive + state @ weight.mT).chunk(4, dim=-1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        state = emit.sigmoid() * cell.tanh()
        states.append(state)
    return torch.stack(states, dim=1)
