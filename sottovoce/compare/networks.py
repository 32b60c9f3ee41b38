"""The neural baselines of MP-IB's tables. They train on pooled data with no DP, and cannot be exported.

All but the CNN are heads on the frozen public encoder, so they differ from a study only in their bottleneck.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sottovoce.models.backbones.base import WIDTH
from sottovoce.models.heads import normed
from sottovoce.models.quantize import rounded_state, straight_through

_BETA = 4.0
_STATE_ENTRIES, _TRAIT_ENTRIES, _COMMITMENT = 32, 512, 0.25
_REVERSAL = 0.1


class Coded(NamedTuple):
    """Some windows' codes, and the network's own loss on them."""

    code: Tensor
    loss: Tensor | float = 0.0


class Network(nn.Module):
    """Makes a code, from which a linear head reads the task."""

    steps, batch = 600, 256

    def __init__(self, values: int) -> None:
        super().__init__()
        self.head = nn.Linear(values, 1)


class Bottleneck(Network):
    """A state of any number of values, at any width."""

    def __init__(self, values: int, bits: int) -> None:
        super().__init__(values)
        self.encoder, self._bits = nn.Linear(WIDTH, values), bits

    def forward(self, inputs: Tensor, speakers: Tensor | None) -> Coded:
        """Round the normalised state."""
        return Coded(rounded_state(normed(self.encoder(inputs)), self._bits))


class GradientReversal(Network):
    """A speaker classifier on the code, whose gradient reaches the encoder with its sign turned."""

    def __init__(self, speakers: int) -> None:
        super().__init__(32)
        self.encoder, self.adversary = _perceptron(WIDTH, 32), _perceptron(32, speakers)

    def forward(self, inputs: Tensor, speakers: Tensor | None) -> Coded:
        """Add the classifier's loss in training."""
        code = normed(self.encoder(inputs))
        if speakers is None:
            return Coded(code)
        return Coded(
            code,
            functional.cross_entropy(self.adversary(straight_through(-_REVERSAL * code, code)), speakers),
        )


class BetaVae(Network):
    """128 latent values that rebuild the input. The first half are the state."""

    def __init__(self) -> None:
        super().__init__(64)
        self.encoder, self.decoder = _perceptron(WIDTH, 256), _perceptron(128, WIDTH)

    def forward(self, inputs: Tensor, speakers: Tensor | None) -> Coded:
        """Sample in training, and otherwise give the mean."""
        mean, log_variance = self.encoder(inputs).chunk(2, dim=1)
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean) if self.training else mean
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        bound = functional.mse_loss(self.decoder(latent), inputs) / 2 + _BETA * divergence  # both a value
        return Coded(latent[:, :64], bound)


class VectorQuantized(Network):
    """A codebook of 32 for the state and one of 512 for the trait, which together rebuild the input."""

    def __init__(self) -> None:
        super().__init__(32)
        self.encoder, self.decoder = _perceptron(WIDTH, 64), _perceptron(64, WIDTH)
        self.books = nn.ParameterList(
            torch.randn(entries, 32) for entries in (_STATE_ENTRIES, _TRAIT_ENTRIES)
        )

    def forward(self, inputs: Tensor, speakers: Tensor | None) -> Coded:
        """Snap each half to its nearest entry, by angle, which keeps the entries in use."""
        codes, loss = [], torch.zeros(())
        for half, book in zip(self.encoder(inputs).chunk(2, dim=1), self.books, strict=True):
            exact, entries = normed(half), normed(book)
            nearest = entries[(exact @ entries.T).argmax(dim=1)]
            loss = loss + functional.mse_loss(nearest, exact.detach())
            loss = loss + _COMMITMENT * functional.mse_loss(exact, nearest.detach())
            codes.append(straight_through(exact, nearest))
        return Coded(codes[0], loss + functional.mse_loss(self.decoder(torch.cat(codes, dim=1)), inputs))


class ShallowCnn(Network):
    """Three 3 x 3 convolutions of 32, 64 and 128 channels on log-mels, then a mean."""

    steps, batch = 400, 32

    def __init__(self) -> None:
        super().__init__(128)
        widths = [(1, 32), (32, 64), (64, 128)]
        self.encoder = nn.Sequential(
            *(layer for a, b in widths for layer in (nn.Conv2d(a, b, 3, 2, 1), nn.GroupNorm(8, b), nn.ReLU()))
        )

    def forward(self, inputs: Tensor, speakers: Tensor | None) -> Coded:
        """Encode (windows, frames, mels)."""
        return Coded(self.encoder(inputs[:, None]).mean(dim=(2, 3)))


def _perceptron(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs))
