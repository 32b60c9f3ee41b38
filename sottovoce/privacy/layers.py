"""Each person's weight gradients from one ordinary pass over everybody's windows.

A layer's weight gradient is a sum over windows of what went in times the gradient that came back. Summing
each person's windows apart costs little more than summing them all. It is sound only for a network in
which no window's output depends on another window, and whose layers all keep the windows on the first axis.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv1d_weight, conv2d_weight

_NARROW = 32  # a product with fewer columns than this, and more rows, is quicker transposed
_MOST_POSITION_PAIRS = 2400  # up to here, comparing every input position with every output one is quicker

Rule = Callable[[Tensor], dict[str, Tensor]]  # from a layer's output gradient to its weights' gradients


class LayerGradients:
    """Follows one pass of ``people`` x ``windows`` inputs, in that order, through a frozen network."""

    def __init__(self, network: nn.Module, *, people: int, windows: int) -> None:
        self._network = network
        self._people = people
        self._rows = people * windows
        self._starts: list[Tensor] = []
        self._found: dict[str, Tensor] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        """Run the network inside this block."""
        with ExitStack() as hooks, torch.enable_grad():
            for name, layer in self._network.named_modules():
                if next(layer.parameters(recurse=False), None) is not None:
                    hooks.enter_context(layer.register_forward_hook(partial(self._follow, name)))
                if isinstance(layer, nn.Conv2d) and layer.in_channels == 1:
                    hooks.enter_context(layer.register_forward_pre_hook(_channels_last))
            yield

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return (people, *shape) for each weight that the pass used, given its outputs' gradients."""
        torch.autograd.grad(outputs, self._starts, gradients, allow_unused=True)
        return self._found

    def _follow(self, name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if len(inputs[0]) != self._rows:
            raise ValueError(f"{name} does not keep one row a window, so people cannot be told apart.")
        if not output.requires_grad:  # a first layer: the backward pass can stop here
            self._starts.append(output.requires_grad_())
        rule = _rule(layer, inputs[0].detach(), output, self._people)
        output.register_hook(partial(_add, self._found, name, rule))  # holding self would leak the graph
        return output


def _channels_last(_: nn.Module, images: tuple[Tensor, ...]) -> Tensor:
    """Put the channels last in memory. Later layers keep that layout, in which small ones are quicker."""
    return images[0].clone(memory_format=torch.channels_last)


def _add(found: dict[str, Tensor], layer: str, rule: Rule, gradient: Tensor) -> None:
    for kind, part in rule(gradient).items():
        name = f"{layer}.{kind}"
        found[name] = found[name] + part if name in found else part


def _rule(layer: nn.Module, activations: Tensor, output: Tensor, people: int) -> Rule:
    match layer:
        case nn.Linear():
            return partial(_linear, activations, people)
        case nn.Conv1d(padding_mode="zeros") | nn.Conv2d(padding_mode="zeros"):
            return partial(_convolution, layer, activations, people)
        case nn.GroupNorm(num_groups=1):
            saved: Any = output.grad_fn  # its forward pass has found each window's mean and scale already
            mean = saved._saved_result1.detach()
            scale = saved._saved_result2.detach()
            return partial(_group_norm, activations, mean, scale, people)
        case nn.LayerNorm(normalized_shape=(_,)):
            return partial(_layer_norm, layer, activations, people)
    raise TypeError(f"{layer} has no rule for a person's gradient. Add one to {__name__}.")


def _by_person(values: Tensor, people: int) -> Tensor:
    return values.reshape(people, -1, values.shape[-1])


def _linear(activations: Tensor, people: int, gradient: Tensor) -> dict[str, Tensor]:
    activations = _by_person(activations, people)
    gradient = _by_person(gradient, people)
    is_narrow = activations.shape[-1] < min(_NARROW, gradient.shape[-1])
    weight = (activations.mT @ gradient).mT if is_narrow else gradient.mT @ activations
    return {"weight": weight, "bias": gradient.sum(dim=1)}


def _layer_norm(layer: nn.LayerNorm, activations: Tensor, people: int, gradient: Tensor) -> dict[str, Tensor]:
    products = gradient * functional.layer_norm(activations, layer.normalized_shape, eps=layer.eps)
    return {
        "weight": _by_person(products, people).sum(dim=1),
        "bias": _by_person(gradient, people).sum(dim=1),
    }


def _group_norm(
    activations: Tensor, mean: Tensor, scale: Tensor, people: int, gradient: Tensor
) -> dict[str, Tensor]:
    """The weight's gradient is the sum of gradient x (activations - mean) x scale, in fewer passes."""
    if activations.is_contiguous():  # channels first: sum along each channel's own row
        sums = gradient.flatten(2).sum(dim=2)
        products = (gradient * activations).flatten(2).sum(dim=2)
        weight = (products - mean * sums) * scale
        return {"weight": _by_person(weight, people).sum(dim=1), "bias": _by_person(sums, people).sum(dim=1)}
    channels = activations.shape[1]
    by_window = (people, len(activations) // people, -1)
    activations = activations.movedim(1, -1).reshape(by_window)
    gradient = gradient.movedim(1, -1).reshape(by_window)
    mean = mean.view(people, 1, -1)
    scale = scale.view(people, 1, -1)
    by_position = torch.baddbmm(scale @ (gradient * activations), mean * scale, gradient, alpha=-1)
    return {
        "weight": by_position.view(people, -1, channels).sum(dim=1),
        "bias": gradient.reshape(people, -1, channels).sum(dim=1),
    }


def _convolution(layer: Any, activations: Tensor, people: int, gradient: Tensor) -> dict[str, Tensor]:
    is_pointwise = layer.groups == 1 and {*layer.kernel_size, *layer.stride} == {1} and not any(layer.padding)
    if is_pointwise:
        found = _linear(_positions_first(activations, people), people, _positions_first(gradient, people))
        return found | {"weight": found["weight"].reshape(people, *layer.weight.shape)}
    pairs = activations.shape[2:].numel() * gradient.shape[2:].numel()
    weight = _small_depthwise if _is_depthwise(layer) and pairs <= _MOST_POSITION_PAIRS else _one_by_one
    return {
        "weight": weight(layer, activations, people, gradient),
        "bias": gradient.unflatten(0, (people, -1)).sum(dim=(1, *range(3, gradient.dim() + 1))),
    }


def _positions_first(maps: Tensor, people: int) -> Tensor:
    """Return (people, windows x positions, channels). Any copy moves whole rows, never single values."""
    if maps.stride(1) == 1:
        return _by_person(maps.movedim(1, -1), people)
    return maps.unflatten(0, (people, -1)).transpose(1, 2).flatten(2).mT


def _is_depthwise(layer: Any) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels == layer.out_channels


def _small_depthwise(layer: Any, activations: Tensor, people: int, gradient: Tensor) -> Tensor:
    """Return each person's gradient of a depthwise filter, on a map that is hardly larger than it.

    Torch's own kernel is some twenty times slower there.
    """

    def by_channel(maps: Tensor) -> Tensor:  # (people, channels, windows, positions)
        moved = _transposed(_by_person(maps.movedim(1, -1), people))
        return moved.unflatten(2, (len(maps) // people, -1))

    geometry = layer.kernel_size, layer.dilation, layer.padding, layer.stride
    pairs = by_channel(activations).mT @ by_channel(gradient)
    taps = _taps(activations.shape[2:], geometry, activations.device).to(activations.dtype)
    return (pairs.flatten(2) @ taps).view(people, *layer.weight.shape)


def _transposed(matrices: Tensor) -> Tensor:
    """Return ``matrices.mT.contiguous()``. A channel shuffle is the same move, with a vectorised kernel."""
    count, rows, columns = matrices.shape
    as_channels = matrices.reshape(1, count, 1, -1).movedim(-1, 1)
    return functional.channel_shuffle(as_channels, rows).movedim(1, -1).reshape(count, columns, rows)


@cache
def _taps(size: torch.Size, geometry: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return (input positions x output positions, taps): 1 where a filter's tap joins the two."""
    impulses = torch.eye(size.numel(), device=device).reshape(-1, 1, *size)
    return functional.unfold(impulses, *geometry).mT.flatten(0, 1)


def _one_by_one(layer: Any, activations: Tensor, people: int, gradient: Tensor) -> Tensor:
    weight_gradient = conv2d_weight if isinstance(layer, nn.Conv2d) else conv1d_weight
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    pairs = zip(activations.chunk(people), gradient.chunk(people), strict=True)
    return torch.stack([weight_gradient(seen, layer.weight.shape, back, *geometry) for seen, back in pairs])
