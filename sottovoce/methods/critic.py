"""TimeAwareMINE's estimator of how much a sequence says about which sentence goes with it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from sottovoce.tasks import Attribute

_GAIN = 16.0  # the critic's Lipschitz constant; at 1 it could not express a likelihood ratio of even a nat


def sentence_coordinates(embeddings: Tensor, width: int) -> Tensor:
    """Bring a bank's embeddings to the code's width, on their own principal axes, without distorting them."""
    left, sizes, _ = torch.linalg.svd(embeddings - embeddings.mean(dim=0), full_matrices=False)
    left = (
        left * left.gather(0, left.abs().argmax(dim=0, keepdim=True)).sign()
    )  # the same signs on any machine
    coordinates = functional.pad(left * sizes, (0, width - len(sizes)))
    return 2 * coordinates / coordinates.norm(dim=1).mean()


def class_coordinates(attributes: Sequence[Attribute], width: int) -> Tensor:
    """Give each class an axis, from the last backwards, as long as a sentence's. It needs no text model."""
    return 2 * torch.eye(width).flip(0)[torch.arange(sum(len(one.classes) for one in attributes)) % width]


class Critic(nn.Module):
    """Scores a pooled sequence against a sentence. Every layer's spectral norm is held at 1 or less."""

    def __init__(self, width: int, hidden: Sequence[int], *, time_aware: bool) -> None:
        super().__init__()
        self._time_aware = time_aware
        self.core = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([2 * width, *hidden]))
        self.last = nn.Parameter(torch.zeros(1, hidden[-1]))

    def estimate(self, sequences: Tensor, bank: Tensor, fitting: Tensor, *, frozen: bool = False) -> Tensor:
        """Return, for each sequence, a term whose mean is a lower bound on the mutual information in nats.

        ``sequences`` is (N, time, width), ``bank`` is (S, width) and ``fitting`` is (N, S), true for the
        sentences that may be each sequence's. The prior is uniform. The sum over the bank is exact, so
        there are no negatives from other people and no moving average.
        """
        scores = self._scores(self._contexts(sequences, bank), bank, frozen)
        among_fitting = (
            scores.masked_fill(~fitting, -torch.inf).logsumexp(dim=-1) - fitting.float().mean(dim=-1).log()
        )
        return among_fitting - scores.logsumexp(dim=-1)

    def _contexts(self, sequences: Tensor, bank: Tensor) -> Tensor:
        """Pool each sequence anew for every sentence. Reusing the true one's pooling would give it away."""
        if not self._time_aware:
            return sequences.mean(dim=1, keepdim=True).expand(-1, len(bank), -1)
        return (bank @ sequences.mT / bank.shape[1] ** 0.5).softmax(dim=-1) @ sequences

    def _scores(self, contexts: Tensor, bank: Tensor, frozen: bool) -> Tensor:
        def held(parameter: Tensor) -> Tensor:
            return parameter.detach() if frozen else parameter

        hidden = torch.cat([contexts, bank.expand_as(contexts)], dim=-1)
        for layer in cast(Sequence[nn.Linear], self.core):
            hidden = functional.linear(hidden, spectrally_normed(held(layer.weight)), held(layer.bias)).relu()
        return _GAIN * functional.linear(hidden, spectrally_normed(held(self.last)))[..., 0]


def spectrally_normed(weight: Tensor) -> Tensor:
    """Shrink a matrix to a spectral norm of 1. It is exact, since a power iteration would keep state."""
    norm = torch.linalg.vector_norm(weight) if len(weight) == 1 else torch.linalg.svdvals(weight)[0]
    return weight / norm.clamp(min=1)
