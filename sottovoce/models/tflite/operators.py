"""Operators with no weights. Activations are (1, height, width, channels); a sequence has height 1."""

from collections.abc import Sequence

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType, Padding

from sottovoce.models.tflite.graph import Graph, Value, options


def arithmetic(graph: Graph, name: str, left: Value, right: Value) -> Value:
    """Apply ``Add``, ``Sub``, ``Mul`` or ``Div``, with broadcasting."""
    shape = np.broadcast_shapes(left.shape, right.shape)
    return graph.apply(name.upper(), [left, right], shape, options(name))


def reshape(graph: Graph, value: Value, shape: Sequence[int]) -> Value:
    """Give the same numbers another shape."""
    return graph.apply("RESHAPE", [value, graph.integers(shape)], shape)


def pad(graph: Graph, value: Value, height: int, width: int) -> Value:
    """Add this many zeros on both sides. The runtime's own padding is lopsided at a stride of 2."""
    if not height and not width:
        return value
    margins = (0, height, width, 0)
    shape = [size + 2 * margin for size, margin in zip(value.shape, margins, strict=True)]
    return graph.apply("PAD", [value, graph.integers([(margin, margin) for margin in margins])], shape)


def mean(graph: Graph, value: Value, axes: Sequence[int] = (1, 2)) -> Value:
    """Average over these axes, which stay with a size of 1."""
    shape = [1 if axis in axes else size for axis, size in enumerate(value.shape)]
    return graph.apply("MEAN", [value, graph.integers(axes)], shape, options("Reducer", keepDims=True))


def standardised(graph: Graph, value: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value]:
    """Return the value less its mean over these axes, and one over its deviation."""
    centred = arithmetic(graph, "Sub", value, mean(graph, value, axes))
    variance = mean(graph, arithmetic(graph, "Mul", centred, centred), axes)
    return centred, graph.apply(
        "RSQRT", [arithmetic(graph, "Add", variance, graph.floats(epsilon))], variance.shape
    )


def average_pool(graph: Graph, sequence: Value, span: int) -> Value:
    """Average each whole run of ``span`` steps."""
    table = options(
        "Pool2D", padding=Padding.VALID, strideH=1, strideW=span, filterHeight=1, filterWidth=span
    )
    _, _, steps, channels = sequence.shape
    return graph.apply("AVERAGE_POOL_2D", [sequence], (1, 1, steps // span, channels), table)


def relu(graph: Graph, value: Value) -> Value:
    """Apply max(x, 0)."""
    return graph.apply("RELU", [value], value.shape)


def hard_sigmoid(graph: Graph, value: Value) -> Value:
    """Apply clip(x + 3, 0, 6) / 6."""
    table = options("Add", fusedActivationFunction=ActivationFunctionType.RELU6)
    clipped = graph.apply("ADD", [value, graph.floats(3)], value.shape, table)
    return arithmetic(graph, "Mul", clipped, graph.floats(1 / 6))
