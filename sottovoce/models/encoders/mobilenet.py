"""MobileNetV3-Small at half width (Howard et al., 2019): the encoder of MP-IB."""

from typing import NamedTuple

from torch import Tensor, nn

from sottovoce.models.encoders.base import WIDTH, Backbone, Encoded


class _Shape(NamedTuple):
    kernel: int
    stride: int
    expanded: int
    outputs: int
    gated: bool = True
    activation: type[nn.Module] = nn.Hardswish


# The published widths, halved and brought to multiples of 8.
_STEM = 8
_BLOCKS = (
    _Shape(3, 2, 8, 8, activation=nn.ReLU),
    _Shape(3, 2, 40, 16, gated=False, activation=nn.ReLU),
    _Shape(3, 1, 48, 16, gated=False, activation=nn.ReLU),
    _Shape(5, 2, 48, 24),
    _Shape(5, 1, 120, 24),
    _Shape(5, 1, 120, 24),
    _Shape(5, 1, 64, 24),
    _Shape(5, 1, 72, 24),
    _Shape(5, 2, 144, 48),
    _Shape(5, 1, 288, 48),
    _Shape(5, 1, 288, 48),
)
_LAST = 288


class MobileNetV3(Backbone):
    """Reads a window as an image, and gives one step for every 32 frames."""

    cells_at_once = 1_600_000  # its many small layers make each pass dear and each window cheap

    @classmethod
    def for_input(cls, kind: str, columns: int) -> "MobileNetV3":
        """Return the encoder, which takes frames of any width."""
        return cls()

    def __init__(self) -> None:
        super().__init__()
        inputs = [_STEM, *(shape.outputs for shape in _BLOCKS)]
        self.layers = nn.Sequential(
            _normed(1, _STEM, kernel=3, stride=2),
            nn.Hardswish(),
            *map(InvertedResidual, inputs, _BLOCKS),
            _normed(inputs[-1], _LAST),
            nn.Hardswish(),
            nn.Conv2d(_LAST, WIDTH, 1),
        )

    def forward(self, windows: Tensor) -> Encoded:
        """Encode (windows, frames, mels)."""
        steps = self.layers(windows.unsqueeze(1)).mean(dim=-1).mT
        return Encoded(steps, steps.mean(dim=1))


class InvertedResidual(nn.Module):
    """Widens, filters each channel by itself, and narrows. It adds its input where the shapes agree."""

    def __init__(self, inputs: int, shape: _Shape) -> None:
        super().__init__()
        wide = shape.expanded
        self.residual = shape.stride == 1 and inputs == shape.outputs
        self.layers = nn.Sequential(
            *([_normed(inputs, wide), shape.activation()] if wide != inputs else []),
            _normed(wide, wide, kernel=shape.kernel, stride=shape.stride, groups=wide),
            shape.activation(),
            *([ChannelGate(wide)] if shape.gated else []),
            _normed(wide, shape.outputs),
        )

    def forward(self, image: Tensor) -> Tensor:
        """Transform (windows, channels, time, frequency)."""
        return image + self.layers(image) if self.residual else self.layers(image)


class ChannelGate(nn.Module):
    """Squeeze and excitation: scales each channel by what the whole window holds."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = 8 * -(-channels // 32)  # a quarter, rounded up to a multiple of 8
        self.layers = nn.Sequential(
            nn.Conv2d(channels, squeezed, 1), nn.ReLU(), nn.Conv2d(squeezed, channels, 1), nn.Hardsigmoid()
        )

    def forward(self, image: Tensor) -> Tensor:
        """Scale (windows, channels, time, frequency)."""
        return image * self.layers(image.mean(dim=(-2, -1), keepdim=True))


def _normed(inputs: int, outputs: int, *, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    # Without the bias, a window of zeros has no variance at any layer, and its gradient overflows.
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
    return nn.Sequential(convolution, nn.GroupNorm(1, outputs))
