"""The whisper-tiny backbone as operators of a graph. It follows that backbone's forward pass."""

from collections.abc import Sequence

from sottovoce.models.encoders import whisper
from sottovoce.models.encoders.whisper import HEADS, MODEL, STEP_FRAMES, Layer, WhisperTiny
from sottovoce.models.tflite.graph import Graph, Value, options
from sottovoce.models.tflite.layers import lower
from sottovoce.models.tflite.operators import arithmetic, average_pool, mean, reshape, standardised


def whisper_embedding(graph: Graph, net: WhisperTiny) -> Value:
    """The readout is linear, so here it comes after the mean."""
    frames = reshape(graph, graph.input, (1, *graph.input.shape))
    detail = _gelu(graph, lower(graph, net.stem, frames))
    hidden = _gelu(graph, lower(graph, net.join, detail))
    middle = None if net.reads_first_layer else _middle_frames(graph, detail, hidden.shape)
    hidden = arithmetic(graph, "Add", hidden, graph.floats(whisper.positions(hidden.shape[2]).numpy()))
    hidden, early = (average_pool(graph, value, STEP_FRAMES) for value in _layer(graph, net.first, hidden))
    hidden = arithmetic(graph, "Add", hidden, lower(graph, net.narrow, early))
    _, late = _layer(graph, net.second, hidden)
    weights = _weights(graph, frames)
    lowest = _normed(graph, hidden) if middle is None else average_pool(graph, middle, STEP_FRAMES)
    values = lowest, early, late
    pooled = [mean(graph, arithmetic(graph, "Mul", value, weights)) for value in values]
    shape = (1, 1, 1, net.readout.in_channels)
    joined = graph.apply("CONCATENATION", pooled, shape, options("Concatenation", axis=3))
    return lower(graph, net.readout, joined)


def _middle_frames(graph: Graph, detail: Value, shape: Sequence[int]) -> Value:
    return graph.apply("SLICE", [detail, *map(graph.integers, [(0, 0, 0, MODEL), shape])], shape)


def _weights(graph: Graph, frames: Value) -> Value:
    shape, table = (*frames.shape[:3], 1), options("Reducer", keepDims=True)
    level = graph.apply("REDUCE_MAX", [frames, graph.integers([3])], shape, table)
    above = arithmetic(graph, "Sub", level, graph.floats(whisper.HALF_WEIGHT_LEVEL))
    logits = arithmetic(graph, "Mul", above, graph.floats(whisper.WEIGHT_SLOPE))
    weights = average_pool(graph, graph.apply("LOGISTIC", [logits], shape), STEP_FRAMES)
    return arithmetic(graph, "Div", weights, mean(graph, weights))


def _layer(graph: Graph, layer: Layer, steps: Value) -> tuple[Value, Value]:
    normed, count = _normed(graph, steps), steps.shape[2]
    query, key, value = (
        _swapped(graph, reshape(graph, lower(graph, part, normed), (count, HEADS, MODEL // HEADS)))
        for part in (layer.query, layer.key, layer.value)
    )
    scores = _product(graph, query, key, (HEADS, count, count), transposed=True)
    attention = graph.apply("SOFTMAX", [scores], scores.shape, options("Softmax", beta=1.0))
    mixed = reshape(graph, _swapped(graph, _product(graph, attention, value, value.shape)), steps.shape)
    steps = arithmetic(graph, "Add", steps, lower(graph, layer.merge, mixed))
    return steps, _gelu(graph, lower(graph, layer.widen, _normed(graph, steps)))


def _product(
    graph: Graph, left: Value, right: Value, shape: Sequence[int], *, transposed: bool = False
) -> Value:
    return graph.apply("BATCH_MATMUL", [left, right], shape, options("BatchMatMul", adjY=transposed))


def _swapped(graph: Graph, value: Value) -> Value:
    first, second, third = value.shape
    return graph.apply("TRANSPOSE", [value, graph.integers([1, 0, 2])], (second, first, third))


def _normed(graph: Graph, steps: Value) -> Value:
    return arithmetic(graph, "Mul", *standardised(graph, steps, [3], whisper.NORM_EPSILON))


def _gelu(graph: Graph, value: Value) -> Value:
    return graph.apply("GELU", [value], value.shape, options("Gelu", approximate=False))
