"""From an exported encoder back to its backbone. The file is read as data, and never run."""

from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor, nn

from sottovoce.models.encoders.base import Backbone

_OPERATORS = schema.BuiltinOperator
_AFTER_RSQRT = {"weight": 1, "bias": 3}  # how many operators later a norm uses each of its parameters


@torch.no_grad()
def load_tflite(backbone: Backbone, flatbuffer: bytes) -> None:
    """Give a backbone the weights that ``encoder_tflite`` stored, as they were rounded.

    Exporting it again gives the same bytes. Raises ``ValueError``, or worse, for any other file.
    """
    model = schema.Model.GetRootAs(flatbuffer)
    graph = model.Subgraphs(0)
    operators = [graph.Operators(index) for index in range(min(graph.OperatorsLength(), 10_000))]
    codes = [model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode() for operator in operators]
    rounded = {o.Outputs(0): o.Inputs(0) for o in operators}

    def stored(slot: int, dtype: str) -> np.ndarray:
        tensor = graph.Tensors(slot)
        return model.Buffers(tensor.Buffer()).DataAsNumpy().view(dtype).reshape(tensor.ShapeAsNumpy())

    def layers(*kinds: type) -> list[Any]:
        return [layer for layer in backbone.modules() if isinstance(layer, kinds)]

    def places(*wanted: int) -> list[int]:
        return [index for index, code in enumerate(codes) if code in wanted]

    convolutions = places(_OPERATORS.CONV_2D, _OPERATORS.DEPTHWISE_CONV_2D)
    for layer, place in zip(layers(nn.Conv1d, nn.Conv2d), convolutions, strict=True):
        slot = rounded[operators[place].Inputs(1)]
        grid = stored(slot, "i1").transpose((0, 3, 1, 2) if layer.groups == 1 else (3, 0, 1, 2))
        _fill(layer.weight, grid * graph.Tensors(slot).Quantization().ScaleAsNumpy()[:, None, None, None])
        _fill(layer.bias, stored(operators[place].Inputs(2), "<f4"))
    norms = layers(nn.GroupNorm)  # any other kind has no weights of its own
    for layer, place in zip(norms, places(_OPERATORS.RSQRT), strict=bool(norms)):
        for name, later in _AFTER_RSQRT.items():
            _fill(getattr(layer, name), stored(operators[place + later].Inputs(1), "<f4"))


def _fill(parameter: Tensor, values: np.ndarray) -> None:
    parameter.copy_(torch.tensor(values.reshape(parameter.shape)))
