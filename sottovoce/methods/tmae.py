"""T-MAE: rebuild masked patches of the input. It needs no labels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from sottovoce.methods.objective import Objective, Person, Setup, masked_mean
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.heads import normed
from sottovoce.study.objectives import TmaeSettings


class Tmae(Objective):
    """A convolutional encoder cannot drop patches, so they are zeroed, and the decoder reads its steps."""

    name = "tmae"
    settings_type = TmaeSettings

    def __init__(self, settings: TmaeSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self._shape = (setup.frames, setup.columns)
        self._grid = (math.ceil(setup.frames / settings.patch), math.ceil(setup.columns / settings.patch))
        self.core = _Decoder(settings, math.prod(self._grid))
        self.level = nn.Parameter(torch.zeros(setup.columns))  # takes up a cohort's own microphones

    def noise_size(self, windows: int) -> int:
        """Ask for one number a patch. Their order picks the mask."""
        return math.prod(self._grid)

    def loss(self, person: Person) -> Tensor:
        """Return the error on one of the person's windows."""
        model = person.model
        if person.masked:
            window, hidden, steps = person.masked
            return self.error_of(model.adapter(steps), window, hidden)
        return self.error(
            person.windows[:1], person.noise[None], lambda x: model.adapter(model.encoder(x).steps)
        )

    def error(self, windows: Tensor, noise: Tensor, encode: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the mean squared error on the masked cells. ``noise`` is (windows, patches)."""
        hidden = self.mask(noise)
        return self.error_of(encode(windows * (1 - hidden)), windows, hidden)

    def error_of(self, steps: Tensor, windows: Tensor, hidden: Tensor) -> Tensor:
        """Return that error, given the steps of the masked windows."""
        rebuilt = self._cells(self.core(steps)) + self.level
        return masked_mean((rebuilt - windows).square(), hidden.float())

    def mask(self, noise: Tensor) -> Tensor:
        """Return (windows, frames, columns), with 1 in each hidden cell."""
        count = max(1, int(self.settings.masked * noise.shape[-1]))
        hidden = noise.argsort(dim=-1).argsort(dim=-1) < count
        return self._cells(hidden.float()[..., None].expand(-1, -1, self.settings.patch**2))

    def _cells(self, patches: Tensor) -> Tensor:
        """Lay patches out as (windows, frames, columns)."""
        side = self.settings.patch
        frames, columns = self._shape
        tiles = patches.reshape(-1, *self._grid, side, side).transpose(2, 3)
        return tiles.reshape(-1, self._grid[0] * side, self._grid[1] * side)[:, :frames, :columns]


class _Decoder(nn.Module):
    """A Transformer decoder with one query a patch."""

    def __init__(self, settings: TmaeSettings, patches: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(patches, settings.width))
        self.memory = nn.Linear(WIDTH, settings.width)
        self.layers = nn.ModuleList(
            _DecoderLayer(settings.width, settings.heads) for _ in range(settings.layers)
        )
        self.cells = nn.Linear(settings.width, settings.patch**2)

    def forward(self, steps: Tensor) -> Tensor:
        memory = self.memory(steps) + _positions(steps.shape[1], self.memory.out_features, steps.device)
        tokens = self.queries.expand(len(steps), -1, -1)
        for layer in self.layers:
            tokens = layer(tokens, memory)
        return self.cells(normed(tokens))


class _DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        # Public weights are stored under these names.
        self.among = _Attention(width, heads)  # self-attention
        self.across = _Attention(width, heads)  # cross-attention to the encoder's steps
        self.widen = nn.Linear(width, 2 * width)
        self.narrow = nn.Linear(2 * width, width)

    def forward(self, tokens: Tensor, memory: Tensor) -> Tensor:
        tokens = tokens + self.across(normed(tokens), memory)
        scaled = normed(tokens)
        tokens = tokens + self.among(scaled, scaled)
        return tokens + self.narrow(functional.gelu(self.widen(normed(tokens))))


class _Attention(nn.Module):
    """Multi-head attention, written out because torch's fused form has no rule for ``vmap`` on a CPU."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Tensor, memory: Tensor) -> Tensor:
        query = self._by_head(self.query(tokens))
        key = self._by_head(self.key(memory))
        value = self._by_head(self.value(memory))
        attention = (query @ key.mT / key.shape[-1] ** 0.5).softmax(dim=-1)
        return self.out((attention @ value).transpose(1, 2).flatten(2))

    def _by_head(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (self._heads, -1)).transpose(1, 2)


def _positions(steps: int, width: int, device: torch.device) -> Tensor:
    # Once transformers has loaded a model, linspace may no longer follow torch's default device.
    rates = torch.linspace(0.5, 8, width // 2, device=device)
    angles = torch.linspace(0, math.pi, steps, device=device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)
