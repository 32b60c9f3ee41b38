"""ECAPA-TDNN (Desplanques et al., 2020) at the size that USSD trains: 128 channels."""

import torch
from torch import Tensor, nn

from sottovoce.models.encoders.base import WIDTH, Backbone, Encoded
from sottovoce.models.encoders.stems import FrameStem, WaveformStem, filter_bank

_DILATIONS = (2, 3, 4)
_SCALE = 8
_BOTTLENECK = 64
_SMALLEST_VARIANCE = 1e-6  # the square root has no finite gradient at zero


class EcapaTdnn(Backbone):
    """The steps are the last block's output; the embedding pools all three blocks by attention."""

    @classmethod
    def for_input(cls, kind: str, columns: int) -> "EcapaTdnn":
        """Return the encoder for frames or for a waveform."""
        return cls(columns, waveform=kind == "raw")

    def __init__(self, columns: int, *, waveform: bool) -> None:
        super().__init__()
        joined = WIDTH * len(_DILATIONS)
        self.stem = (
            WaveformStem(_block(filter_bank(WIDTH)))
            if waveform
            else FrameStem(_block(nn.Conv1d(columns, WIDTH, 5, padding=2)))
        )
        self.blocks = nn.ModuleList(_gated_res2(dilation) for dilation in _DILATIONS)
        self.join = nn.Sequential(nn.Conv1d(joined, joined, 1), nn.ReLU())
        self.pool = _AttentiveStatistics(joined)
        self.project = nn.Sequential(nn.LayerNorm(2 * joined), nn.Linear(2 * joined, WIDTH))

    def forward(self, windows: Tensor) -> Encoded:
        """Encode (windows, frames, columns)."""
        earlier, outputs = self.stem(windows), []
        for block in self.blocks:
            outputs.append(earlier + block(earlier))
            earlier = earlier + outputs[-1]
        return Encoded(outputs[-1].mT, self.project(self.pool(self.join(torch.cat(outputs, dim=1)))))


class _Res2(nn.Module):
    """Splits the channels into groups, each of which also takes the one before, and so a longer span."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        width = WIDTH // _SCALE
        self.filters = nn.ModuleList(
            _block(nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation)) for _ in range(_SCALE - 1)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        untouched, *groups = hidden.chunk(_SCALE, dim=1)
        outputs: list[Tensor] = []
        for group, layer in zip(groups, self.filters, strict=True):
            outputs.append(layer(group + outputs[-1] if outputs else group))
        return torch.cat([untouched, *outputs], dim=1)


class _ChannelGate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(WIDTH, _BOTTLENECK), nn.ReLU(), nn.Linear(_BOTTLENECK, WIDTH), nn.Sigmoid()
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden * self.layers(hidden.mean(dim=-1)).unsqueeze(-1)


class _AttentiveStatistics(nn.Module):
    """Each channel's mean and deviation over time, under weights that it chooses for itself."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weigh = nn.Sequential(
            nn.Conv1d(channels, _BOTTLENECK, 1),
            nn.Tanh(),
            nn.Conv1d(_BOTTLENECK, channels, 1),
            nn.Softmax(dim=-1),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        weights = self.weigh(hidden)
        mean = (weights * hidden).sum(dim=-1)
        variance = (weights * (hidden - mean.unsqueeze(-1)).square()).sum(dim=-1)
        return torch.cat([mean, (variance + _SMALLEST_VARIANCE).sqrt()], dim=-1)


def _gated_res2(dilation: int) -> nn.Module:
    return nn.Sequential(
        _block(nn.Conv1d(WIDTH, WIDTH, 1)),
        _Res2(dilation),
        _block(nn.Conv1d(WIDTH, WIDTH, 1)),
        _ChannelGate(),
    )


def _block(convolution: nn.Conv1d) -> nn.Module:
    return nn.Sequential(convolution, nn.ReLU(), nn.GroupNorm(1, convolution.out_channels))
