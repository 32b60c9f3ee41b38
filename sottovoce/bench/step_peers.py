"""The per-participant step as Opacus takes it, and the same step without DP.

Each takes (people, windows, frames, columns) with its labels, and returns one vector in the order of the
trained weights. ``at_once`` is how many people share a pass.
"""

from collections.abc import Callable
from copy import deepcopy
from threading import Lock

import torch
from opacus.grad_sample import wrap_model
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import binary_cross_entropy_with_logits

from sottovoce.models.voice import VoiceModel
from sottovoce.privacy.layers import LayerGradients
from sottovoce.privacy.step import BATCHES_AT_ONCE, Mechanism
from sottovoce.privacy.threads import thread_pool

TASK = "agitation"
OPACUS_MODES = ("hooks", "functorch", "ew", "no_op")  # ghost clipping cannot join a person's rows

Step = Callable[[Tensor, Tensor, int], Tensor]


class _Logits(nn.Module):
    """A copy of the model, with its encoder and task head to be trained."""

    def __init__(self, model: VoiceModel) -> None:
        super().__init__()
        self.model = deepcopy(model)
        self.model.encoder.requires_grad_()
        self.model.heads.requires_grad_()

    def forward(self, windows: Tensor) -> Tensor:
        model = self.model
        state = model.state(model.adapter(model.encoder(windows).embedding))
        return model.heads[TASK](model.code_of(state))

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}


def opacus_step(model: VoiceModel, mode: str, mechanism: Mechanism) -> Step:
    """Opacus gives a gradient a window. Each person's are added up before its optimiser clips them.

    In ``no_op`` mode it leaves the gradients to functorch, which can take one a person directly.
    """
    net = _Logits(model)
    for layer in net.modules():
        if mode != "no_op" and isinstance(layer, nn.Conv1d):
            layer.__class__ = nn.Conv1d  # Opacus has a quick rule for this, and none for our subclass
    weights, wrapped = net.trained(), wrap_model(net, mode, batch_first=True, loss_reduction="sum")
    optimizer = DPOptimizer(
        torch.optim.SGD(weights.values(), lr=0),
        noise_multiplier=mechanism.noise_multiplier,
        max_grad_norm=mechanism.clip_norm,
        expected_batch_size=mechanism.declared_size,
        loss_reduction="sum",
    )

    def by_window(windows: Tensor, labels: Tensor) -> list[Tensor]:
        _summed_loss(wrapped, windows, labels).backward()
        return [w.grad_sample.unflatten(0, labels.shape).sum(dim=1) for w in weights.values()]  # type: ignore[attr-defined]

    def by_person(windows: Tensor, labels: Tensor) -> list[Tensor]:
        def loss(own: dict[str, Tensor], windows: Tensor, labels: Tensor) -> Tensor:
            return binary_cross_entropy_with_logits(functional_call(net, own, windows), labels)

        own = {name: weight.detach() for name, weight in weights.items()}
        return list(vmap(grad(loss), in_dims=(None, 0, 0))(own, windows, labels).values())

    def step(windows: Tensor, labels: Tensor, at_once: int) -> Tensor:
        for first in range(0, len(windows), at_once):
            optimizer.zero_grad(set_to_none=True)
            some = slice(first, first + at_once)
            gradients = (by_person if mode == "no_op" else by_window)(windows[some], labels[some])
            for weight, gradient in zip(weights.values(), gradients, strict=True):
                weight.grad_sample = gradient  # type: ignore[attr-defined]
            optimizer.signal_skip_step(first + at_once < len(windows))
            optimizer.pre_step()
        return _joined([weight.grad for weight in weights.values()]) / mechanism.declared_size

    return step


def torch_step(model: VoiceModel) -> Step:
    """Plain autograd, channels-last."""
    net = _Logits(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def step(windows: Tensor, labels: Tensor, at_once: int) -> Tensor:
        net.zero_grad()
        for some, own in zip(windows.split(at_once), labels.split(at_once), strict=True):
            _summed_loss(net, some, own).backward()
        return _joined([weight.grad for weight in net.trained().values()]) / len(windows)

    return step


def tuned_step(model: VoiceModel) -> Step:
    """Our kernels and threads with everyone summed together, so that they do not flatter the private step."""
    net = _Logits(model)
    names = list(net.trained())
    net.requires_grad_(False)
    followed = nn.ModuleDict({"encoder": net.model.encoder, "heads": net.model.heads})
    forward = Lock()

    def summed(batch: tuple[Tensor, Tensor]) -> Tensor:
        layers = LayerGradients(followed, people=1, windows=batch[1].numel())
        with forward, layers.following():
            loss = _summed_loss(net, *batch)
        found = layers.backward([loss], [torch.ones(())])
        return _joined([found[name.removeprefix("model.")] for name in names])

    def step(windows: Tensor, labels: Tensor, at_once: int) -> Tensor:
        with thread_pool(BATCHES_AT_ONCE) as spread:
            totals = list(spread(summed, zip(windows.split(at_once), labels.split(at_once), strict=True)))
        return torch.stack(totals).sum(dim=0) / len(windows)

    return step


def _summed_loss(net: nn.Module, windows: Tensor, labels: Tensor) -> Tensor:
    """The sum over people of each one's mean loss."""
    return binary_cross_entropy_with_logits(net(windows.flatten(0, 1)), labels.flatten()) * len(labels)


def _joined(gradients: list[Tensor | None] | list[Tensor]) -> Tensor:
    return torch.cat([gradient.reshape(-1) for gradient in gradients if gradient is not None])
