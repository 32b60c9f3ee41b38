"""TimeAwareMINE's estimator of how much a sequence says about which sentence goes with it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from sottovoce.models.heads import BIAS_GAIN
from sottovoce.tasks import Attribute

_GAIN = 16.0  # the critic's Lipschitz constant; at 1 it could not express a likelihood ratio of even a nat
_SENTENCE_LENGTH = 2.0


def sentence_coordinates(embeddings: Tensor, width: int) -> Tensor:
    """Bring a bank's embeddings to the code's width, on their own principal axes, without distorting them."""
    left, sizes, _ = torch.linalg.svd(embeddings - embeddings.mean(dim=0), full_matrices=False)
    largest = left.gather(0, left.abs().argmax(dim=0, keepdim=True))
    left = left * largest.sign()  # so that the signs are the same on any machine
    coordinates = functional.pad(left * sizes, (0, width - len(sizes)))
    return _SENTENCE_LENGTH * coordinates / coordinates.norm(dim=1).mean()


def class_coordinates(attributes: Sequence[Attribute], width: int) -> Tensor:
    """Give each class an axis, from the last backwards, as long as a sentence's. It needs no text model."""
    classes = sum(len(attribute.classes) for attribute in attributes)
    return _SENTENCE_LENGTH * torch.eye(width).flip(0)[torch.arange(classes) % width]


class Critic(nn.Module):
    """Scores a pooled sequence against each sentence of a bank. A subclass gives the scoring function."""

    def __init__(self, *, time_aware: bool) -> None:
        super().__init__()
        self._time_aware = time_aware

    def estimate(self, sequences: Tensor, bank: Tensor, fitting: Tensor, *, frozen: bool = False) -> Tensor:
        """Return, for each sequence, a term whose mean is a lower bound on the mutual information in nats.

        The prior is uniform. The sum over the bank is exact, so there are no negatives from other people
        and no moving average.

        Args:
            sequences: (N, time, width).
            bank: (S, width).
            fitting: (N, S), true for the sentences that may be each sequence's.
            frozen: No gradient reaches the critic's own weights.
        """
        scores = self._scores(self._contexts(sequences, bank), bank, frozen)
        of_fitting = scores.masked_fill(~fitting, -torch.inf).logsumexp(dim=-1)
        log_prior = fitting.float().mean(dim=-1).log()
        return of_fitting - log_prior - scores.logsumexp(dim=-1)

    def _contexts(self, sequences: Tensor, bank: Tensor) -> Tensor:
        """Pool each sequence anew for every sentence. Reusing the true one's pooling would give it away."""
        if not self._time_aware:
            return sequences.mean(dim=1, keepdim=True).expand(-1, len(bank), -1)
        return self._attention(sequences, bank) @ sequences

    def _attention(self, sequences: Tensor, bank: Tensor) -> Tensor:
        return (bank @ sequences.mT / bank.shape[1] ** 0.5).softmax(dim=-1)

    def _scores(self, contexts: Tensor, bank: Tensor, frozen: bool) -> Tensor:
        """Return (N, S) for contexts of shape (N, S, width)."""
        raise NotImplementedError


class MlpCritic(Critic):
    """The paper's critic. Every layer's spectral norm is held at 1 or less."""

    def __init__(self, width: int, hidden: Sequence[int], *, time_aware: bool) -> None:
        super().__init__(time_aware=time_aware)
        self.core = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([2 * width, *hidden]))
        self.last = nn.Parameter(torch.zeros(1, hidden[-1]))

    def _scores(self, contexts: Tensor, bank: Tensor, frozen: bool) -> Tensor:
        hidden = torch.cat([contexts, bank.expand_as(contexts)], dim=-1)
        for layer in cast(Sequence[nn.Linear], self.core):
            weight = spectrally_normed(_held(layer.weight, frozen))
            hidden = functional.linear(hidden, weight, _held(layer.bias, frozen)).relu()
        return _GAIN * functional.linear(hidden, spectrally_normed(_held(self.last, frozen)))[..., 0]


class BilinearCritic(Critic):
    """A critic with no hidden layer. Its loss is convex, so it can be learnt from nothing in a few rounds."""

    def __init__(self, width: int, *, time_aware: bool) -> None:
        super().__init__(time_aware=time_aware)
        self.last = nn.Parameter(torch.zeros(width, width))
        self.bias = nn.Parameter(torch.zeros(width))  # learns how common each sentence is in the cohort

    def _attention(self, sequences: Tensor, bank: Tensor) -> Tensor:
        """Pass no gradient, or the model learns to misdirect the attention instead of hiding anything."""
        return super()._attention(sequences.detach(), bank)

    def _scores(self, contexts: Tensor, bank: Tensor, frozen: bool) -> Tensor:
        projected = contexts @ _held(self.last, frozen) + BIAS_GAIN * _held(self.bias, frozen)
        return (projected * bank).sum(dim=-1)


def spectrally_normed(weight: Tensor) -> Tensor:
    """Shrink a matrix to a spectral norm of 1. It is exact, since a power iteration would keep state."""
    norm = torch.linalg.vector_norm(weight) if len(weight) == 1 else torch.linalg.svdvals(weight)[0]
    return weight / norm.clamp(min=1)


def _held(parameter: Tensor, frozen: bool) -> Tensor:
    return parameter.detach() if frozen else parameter
