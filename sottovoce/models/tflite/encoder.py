"""A backbone as the file that a device runs: INT8 weights, float arithmetic, no calibration data."""

from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.base import WIDTH, Backbone
from sottovoce.models.encoders.compact import Compact
from sottovoce.models.encoders.mobilenet import MobileNetV3
from sottovoce.models.encoders.registry import ENCODERS
from sottovoce.models.tflite.graph import Graph, Value
from sottovoce.models.tflite.layers import lower
from sottovoce.models.tflite.operators import arithmetic, average_pool, mean, relu, reshape


def can_export(backbone: Backbone) -> bool:
    """Say whether this backbone can go to a device."""
    return bool(backbone.spec and backbone.spec.exporter)


def encoder_tflite(
    backbone: Backbone, frames: int, columns: int, *, graph_type: type[Graph] = Graph
) -> bytes:
    """Return a file that takes float32 (1, frames, columns) and gives the float32 (1, 128) embedding.

    Each output channel's weights are rounded to the nearest multiple of max|w| / 127. The same backbone
    always gives the same bytes.
    """
    if backbone.spec is None or not can_export(backbone):
        able = ", ".join(name for name, spec in ENCODERS.items() if spec.exporter)
        raise SottovoceError(
            f"The {type(backbone).__name__} backbone cannot go to a device. "
            f"Set model.backbone to one of: {able}."
        )
    _refuse_non_finite(backbone)
    graph = graph_type((1, frames, columns))
    steps = backbone.spec.write_graph(graph, backbone)
    return graph.to_bytes(reshape(graph, mean(graph, steps), (1, WIDTH)))


def _refuse_non_finite(backbone: Backbone) -> None:
    for name, parameter in backbone.named_parameters():
        if not parameter.isfinite().all():
            raise SottovoceError(
                f"The encoder's {name} is not finite, so training diverged. Lower the learning rate."
            )


def compact_steps(graph: Graph, net: Compact) -> Value:
    """Follow the compact encoder's forward pass, as far as the map whose mean is the embedding."""
    detail = relu(graph, lower(graph, net.stem, reshape(graph, graph.input, (1, *graph.input.shape))))
    hidden = lower(graph, net.reduce, detail)
    for block in net.blocks:
        hidden = arithmetic(graph, "Add", hidden, lower(graph, block, hidden))
    deep = lower(graph, net.project, relu(graph, lower(graph, net.expand, hidden)))
    return arithmetic(graph, "Add", deep, lower(graph, net.shortcut, average_pool(graph, detail, 4)))


def mobilenet_steps(graph: Graph, net: MobileNetV3) -> Value:
    """Do the same for MobileNetV3."""
    return lower(graph, net.layers, reshape(graph, graph.input, (*graph.input.shape, 1)))
