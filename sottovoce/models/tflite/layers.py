"""Torch's layers as operators of a graph."""

import numpy as np
from ai_edge_litert.schema_py_generated import Padding
from torch import Tensor, nn

from sottovoce.models.encoders.mobilenet import ChannelGate, InvertedResidual
from sottovoce.models.tflite import operators
from sottovoce.models.tflite.graph import Graph, Value, options
from sottovoce.models.tflite.operators import arithmetic, mean


def lower(graph: Graph, layer: nn.Module, value: Value) -> Value:
    """Add a layer, or a sequence of layers, and return its output."""
    match layer:
        case nn.Sequential():
            for child in layer:
                value = lower(graph, child, value)
            return value
        case InvertedResidual():
            output = lower(graph, layer.layers, value)
            return arithmetic(graph, "Add", value, output) if layer.residual else output
        case ChannelGate():
            return arithmetic(graph, "Mul", value, lower(graph, layer.layers, mean(graph, value)))
        case nn.Conv1d() | nn.Conv2d():
            return _convolution(graph, layer, value)
        case nn.GroupNorm(num_groups=1):
            return _one_group_norm(graph, layer, value)
        case nn.ReLU():
            return operators.relu(graph, value)
        case nn.Hardswish():
            return graph.apply("HARD_SWISH", [value], value.shape)
        case nn.Hardsigmoid():
            return operators.hard_sigmoid(graph, value)
    raise TypeError(f"{layer} has no TensorFlow Lite form. Add one to {__name__}.")


def _convolution(graph: Graph, layer: nn.Conv1d | nn.Conv2d, value: Value) -> Value:
    kernel, stride, dilation = (
        _pair(sizes, 1) for sizes in (layer.kernel_size, layer.stride, layer.dilation)
    )
    padded = operators.pad(graph, value, *_pair(tuple(map(int, layer.padding)), 0))
    height, width = (
        (size - gap * (taps - 1) - 1) // step + 1
        for size, taps, step, gap in zip(padded.shape[1:3], kernel, stride, dilation, strict=True)
    )
    geometry = {
        "padding": Padding.VALID,
        "strideH": stride[0],
        "strideW": stride[1],
        "dilationHFactor": dilation[0],
        "dilationWFactor": dilation[1],
    }
    if layer.groups == 1:
        name, order, table = "CONV_2D", (0, 2, 3, 1), options("Conv2D", **geometry)
    else:
        name, order = "DEPTHWISE_CONV_2D", (1, 2, 3, 0)
        table = options("DepthwiseConv2D", depthMultiplier=1, **geometry)
    weight = graph.weight(_array(layer.weight).reshape(layer.out_channels, -1, *kernel), order)
    bias = graph.floats(np.zeros(layer.out_channels) if layer.bias is None else _array(layer.bias))
    return graph.apply(name, [padded, weight, bias], (1, height, width, layer.out_channels), table)


def _one_group_norm(graph: Graph, layer: nn.GroupNorm, value: Value) -> Value:
    centred, inverse = operators.standardised(graph, value, (1, 2, 3), layer.eps)
    gain = arithmetic(graph, "Mul", inverse, graph.floats(_array(layer.weight)))
    return arithmetic(graph, "Add", arithmetic(graph, "Mul", centred, gain), graph.floats(_array(layer.bias)))


def _pair(sizes: tuple[int, ...], height: int) -> tuple[int, ...]:
    return (height, *sizes)[-2:]


def _array(parameter: Tensor) -> np.ndarray:
    return parameter.detach().cpu().float().numpy()
