"""One step of participant-level DP-SGD.

Guarantee: adding or removing one participant, whatever their data, moves ``clipped_sum`` by at most the
clip norm, so adding noise to it is the Gaussian mechanism that ``accounting`` accounts for. This rests on the
loss being a function of one person's data and of public values. ``vmap`` gives it one person at a time
and refuses a loss that draws random numbers; ``grad`` refuses one that changes a tensor that outlives it.
A trained encoder runs outside both, on the terms that ``layers`` states.

Not covered: how long a step takes, and the low bits of floating-point sums. Nor, where people share a
batch, that its shape changes the rounding of each one's gradient; ``methods.batches`` sees to that.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from threading import Lock

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import grad, vmap

from sottovoce.privacy.layers import LayerGradients
from sottovoce.privacy.threads import thread_pool

Tensors = dict[str, Tensor]
PersonLoss = Callable[[Tensors, Tensors], Tensor]  # (trainable weights, one person's data) to a scalar

PRESENT = "is present"  # in a batch with padding, which rows are people
BATCHES_AT_ONCE = 2  # with a trained encoder
_VALUES_AT_ONCE = 300_000  # are clipped together, so that they stay in the processor's cache


@dataclass(frozen=True, kw_only=True)
class BatchedEncoder:
    """A trained network that encodes each window by itself, so that one pass can serve a whole batch.

    ``encode`` runs it with the given weights on a batch's ``windows``, and returns what the loss would
    otherwise work out for itself, a row a person. Its weights' names start with ``prefix``.
    """

    network: nn.Module
    prefix: str
    encode: Callable[[Tensors, Tensor], Tensors]
    reused: bool  # the loss may use the network's weights again, on its own


def clipped_sum(
    loss: PersonLoss,
    weights: Tensors,
    batches: Iterable[Tensors],
    *,
    clip_norm: float,
    scales: Mapping[str, float],
    encoder: BatchedEncoder | None = None,
    stateless_loss: bool = False,
) -> Tensor:
    """Return the sum of one clipped gradient a person, as a float64 vector in the order of ``weights``.

    Each batch holds tensors with one row a person. A weight's gradient is multiplied by its scale before
    the one clip, so scales decide how the weights share the norm and cannot weaken the bound. An ``encoder``
    changes the speed and not the result. So does ``stateless_loss``, which drops the guard against a loss
    that keeps state, and is only for one known to keep none.
    """
    sizes = [weight.numel() for weight in weights.values()]
    scale = torch.from_numpy(np.repeat(np.array([scales[name] for name in weights], np.float64), sizes))
    scale = scale.to(next(iter(weights.values())).device)
    if encoder:
        gradients_of = _by_batched_encoder(loss, encoder)
    elif stateless_loss:
        gradients_of = partial(_by_copies, loss)
    else:
        gradients_of = vmap(grad(loss), in_dims=(None, 0), randomness="error")

    def summed(batch: Tensors) -> Tensor:
        gradients = gradients_of(weights, batch)
        rows = torch.cat([gradients[name].reshape(len(gradients[name]), -1) for name in weights], dim=1)
        if PRESENT in batch:
            rows = rows[batch[PRESENT]]
        rows_at_once = min(len(rows), max(1, _VALUES_AT_ONCE // len(scale)))
        buffer = scale.new_empty(rows_at_once, len(scale))  # in float64
        total = torch.zeros_like(scale)
        for some in rows.split(rows_at_once):
            scaled = buffer[: len(some)].copy_(some).mul_(scale)
            add_clipped(total, scaled, clip_norm)
        return total

    may_overlap = encoder and not encoder.reused and scale.is_cpu
    with thread_pool(BATCHES_AT_ONCE if may_overlap else 1) as spread:
        return sum(spread(summed, batches), torch.zeros_like(scale))


@torch.enable_grad()
def _by_copies(loss: PersonLoss, weights: Tensors, batch: Tensors) -> Tensors:
    """Return what ``vmap(grad(loss))`` would, by giving each person a copy of the weights.

    It runs no Python on the way back, so other sites' threads can go on.
    """
    people = len(next(iter(batch.values())))
    copies = {name: w.detach().expand(people, *w.shape).requires_grad_() for name, w in weights.items()}
    total = vmap(loss, randomness="error")(copies, batch).sum()
    if not total.requires_grad:
        return {name: torch.zeros_like(copy) for name, copy in copies.items()}
    found = torch.autograd.grad(total, list(copies.values()), materialize_grads=True)
    return dict(zip(copies, found, strict=True))


def _by_batched_encoder(loss: PersonLoss, encoder: BatchedEncoder) -> Callable[[Tensors, Tensors], Tensors]:
    """Return what ``vmap(grad(loss))`` would. One batch may go forward while another comes back."""
    forward = Lock()  # a forward pass borrows the network's hooks and weights

    def after_encoder(learnt: Tensors, encoded: Tensors, data: Tensors) -> Tensor:
        return loss(learnt, data | encoded)

    def gradients_of(weights: Tensors, batch: Tensors) -> Tensors:
        people, windows = batch["windows"].shape[:2]
        layers = LayerGradients(encoder.network, people=people, windows=windows)
        learnt = {n: w for n, w in weights.items() if encoder.reused or not n.startswith(encoder.prefix)}
        with forward:
            with layers.following():
                encoded = encoder.encode(weights, batch["windows"])
            detached = {name: value.detach() for name, value in encoded.items()}
            per_person = vmap(grad(after_encoder, (0, 1)), in_dims=(None, 0, 0), randomness="error")
            gradients, at_outputs = per_person(learnt, detached, batch)
        in_encoder = layers.backward(list(encoded.values()), [at_outputs[name] for name in encoded])
        for name, part in in_encoder.items():
            name = encoder.prefix + name
            gradients[name] = part + gradients[name] if name in gradients else part
        return gradients

    return gradients_of


def add_clipped(total: Tensor, rows: Tensor, clip_norm: float) -> None:
    """Clip each row and add it to the total. A row that is not finite adds zero, as an error would leak."""
    norms = torch.linalg.vector_norm(rows, dim=1)
    finite = norms.isfinite()
    if not finite.all():
        rows = rows[finite]
        norms = norms[finite]
    total.addmv_(rows.T, clip_norm / norms.clamp(min=clip_norm))
