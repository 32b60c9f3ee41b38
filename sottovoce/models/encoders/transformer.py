"""The encoder of InfoShield: four Transformer layers, 256 wide, with eight heads."""

import torch
from torch import Tensor, nn

from sottovoce.models.encoders.base import WIDTH, Backbone, Encoded

_LAYERS = 4
_HEADS = 8
_MODEL = 256
_FEED_FORWARD = 4 * _MODEL


class Transformer(Backbone):
    """Gives one step for every frame, and their mean as the embedding."""

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.stem = nn.Linear(columns, _MODEL)
        self.layers = nn.Sequential(*(_Layer() for _ in range(_LAYERS)))
        self.project = nn.Sequential(nn.LayerNorm(_MODEL), nn.Linear(_MODEL, WIDTH))

    def forward(self, windows: Tensor) -> Encoded:
        """Encode (windows, frames, columns)."""
        hidden = self.stem(windows)
        steps = self.project(self.layers(hidden + _positions(hidden)))
        return Encoded(steps, steps.mean(dim=1))


class SelfAttention(nn.Module):
    """Multi-head attention in plain products: torch's fused kernel runs one person at a time under vmap."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.split = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)

    def forward(self, steps: Tensor) -> Tensor:
        """Mix (windows, steps, width) over time."""
        queries, keys, values = self.split(steps).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = (queries @ keys.mT / keys.shape[-1] ** 0.5).softmax(dim=-1)
        return self.merge((weights @ values).transpose(1, 2).flatten(2))


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(_MODEL), SelfAttention(_MODEL, _HEADS))
        self.feed = nn.Sequential(
            nn.LayerNorm(_MODEL),
            nn.Linear(_MODEL, _FEED_FORWARD),
            nn.ReLU(),
            nn.Linear(_FEED_FORWARD, _MODEL),
        )

    def forward(self, steps: Tensor) -> Tensor:
        steps = steps + self.attend(steps)
        return steps + self.feed(steps)


def _positions(like: Tensor) -> Tensor:
    rates = torch.logspace(0, -4, _MODEL // 2, dtype=like.dtype, device=like.device)
    angles = torch.arange(like.shape[1], device=like.device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=-1)
