"""The smallest encoder: a convolutional net over time, distilled from public models."""

from torch import Tensor, nn
from torch.nn import functional

from sottovoce.models.encoders.base import WIDTH, Backbone, Encoded

_HIDDEN = 384


class Compact(Backbone):
    """Gives one step for every four frames. It has no normalisation layer, so it exports exactly."""

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.stem = Convolution(columns, WIDTH, 3, padding=1)
        self.reduce = nn.Sequential(
            Convolution(WIDTH, WIDTH, 4, stride=2, padding=1),
            nn.ReLU(),
            Convolution(WIDTH, WIDTH, 4, stride=2, padding=1),
        )
        self.blocks = nn.ModuleList(_block(dilation) for dilation in (1, 2, 4))
        self.expand = Convolution(WIDTH, _HIDDEN, 1)
        self.project = Convolution(_HIDDEN, WIDTH, 1)
        self.shortcut = Convolution(WIDTH, WIDTH, 1)  # keeps fine spectral detail within reach of the heads
        for layer in self.modules():
            if isinstance(layer, nn.Conv1d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")

    def forward(self, windows: Tensor) -> Encoded:
        """Encode (windows, frames, columns)."""
        detail = self.stem(windows.mT).relu()
        hidden = self.reduce(detail)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        steps = self.project(self.expand(hidden).relu()) + self.shortcut(_pooled(detail))
        return Encoded(steps.mT, steps.mean(dim=-1))


class Convolution(nn.Conv1d):
    """Keeps each step's channels side by side in memory, which is a quarter quicker than torch's layout."""

    def forward(self, steps: Tensor) -> Tensor:
        """Convolve (windows, channels, steps)."""
        if self.kernel_size == (1,):
            return functional.linear(steps.mT, self.weight[..., 0], self.bias).mT
        geometry = (1, *self.stride), (0, *map(int, self.padding)), (1, *self.dilation)
        return functional.conv2d(_as_image(steps), self.weight.unsqueeze(2), self.bias, *geometry).squeeze(2)


def _pooled(steps: Tensor) -> Tensor:
    return functional.avg_pool2d(_as_image(steps), (1, 4)).squeeze(2)


def _as_image(steps: Tensor) -> Tensor:
    """Return (windows, channels, 1, steps), with the strides by which torch knows channels-last."""
    return steps.mT.unsqueeze(1).movedim(-1, 1)


def _block(dilation: int) -> nn.Module:
    return nn.Sequential(
        nn.ReLU(),
        Convolution(WIDTH, WIDTH, 3, padding=dilation, dilation=dilation),
        nn.ReLU(),
        Convolution(WIDTH, WIDTH, 1),
    )
