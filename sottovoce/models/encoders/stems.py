"""First layers that USSD's backbones share. Each takes (windows, frames, columns) and puts channels first."""

from torch import Tensor, nn

from sottovoce.models.encoders.registry import WAVEFORM_STRIDE

_WAVEFORM_KERNEL = 1024


class FrameStem(nn.Sequential):
    """Runs layers along the frames, with the columns as channels."""

    def forward(self, windows: Tensor) -> Tensor:
        """Return (windows, channels, steps)."""
        return super().forward(windows.mT)


class WaveformStem(nn.Sequential):
    """Runs layers along the waveform that a window's rows make, end to end."""

    def forward(self, windows: Tensor) -> Tensor:
        """Return (windows, channels, steps)."""
        return super().forward(windows.flatten(1).unsqueeze(1))


def filter_bank(channels: int) -> nn.Conv1d:
    """Return learnt filters of 64 ms that give one step for every 512 samples."""
    return nn.Conv1d(
        1, channels, _WAVEFORM_KERNEL, WAVEFORM_STRIDE, (_WAVEFORM_KERNEL - WAVEFORM_STRIDE) // 2
    )
