"""MP-IB's multi-scale temporal fusion: attention over the state at three time scales."""

import torch
from torch import Tensor, nn

from sottovoce.runtime.codes import STATE_VALUES
from sottovoce.runtime.heads import FUSION_HEADS, FUSION_SPANS

_WIDTH = 64


def trailing_means(values: Tensor, follows: Tensor) -> Tensor:
    """Return (windows, spans, values): each window averaged with those just before it in its recording."""
    chain, position = (~follows).cumsum(dim=0), torch.arange(len(values))
    behind = position[:, None] - position
    near = torch.stack([(behind >= 0) & (behind < span) for span in FUSION_SPANS])
    weights = (near & (chain[:, None] == chain)).float()
    return (weights @ values / weights.sum(dim=-1, keepdim=True)).transpose(0, 1)


class Fusion(nn.Module):
    """Starts as the plain mean of the three scales, and learns what to add to it."""

    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(STATE_VALUES, _WIDTH)
        self.key = nn.Linear(STATE_VALUES, _WIDTH)
        self.value = nn.Linear(STATE_VALUES, _WIDTH)
        self.out = nn.Linear(_WIDTH, STATE_VALUES)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, state: Tensor, follows: Tensor, live: Tensor) -> Tensor:
        """Fuse (windows, 32). ``follows`` says which windows carry on from the one before."""
        scales = trailing_means(state, follows)
        query, key, value = (
            layer(scales).unflatten(-1, (FUSION_HEADS, -1)) for layer in (self.query, self.key, self.value)
        )
        attention = ((query[:, :1] * key).sum(dim=-1, keepdim=True) / key.shape[-1] ** 0.5).softmax(dim=1)
        return scales.mean(dim=1) + self.out((attention * value).sum(dim=1).flatten(1)) * live
