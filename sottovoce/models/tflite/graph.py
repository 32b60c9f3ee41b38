"""A TensorFlow Lite graph, built one operator at a time. It knows the file format and nothing of torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

_LARGEST_INT8 = 127
_SCHEMA_VERSION = 3
_LARGEST_OLD_OPERATOR_CODE = 127
_TYPES = {
    "float32": schema.TensorType.FLOAT32,
    "int32": schema.TensorType.INT32,
    "int8": schema.TensorType.INT8,
}
# The oldest version of each operator that has what we use: scales by channel, and dilation. The rest are 1.
_VERSIONS = {"DEQUANTIZE": 5, "DEPTHWISE_CONV_2D": 2}


class Value(NamedTuple):
    """A tensor of the graph."""

    slot: int
    shape: tuple[int, ...]


def int8_rows(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a weight on the grid -127..127, and the scale of each output channel (the first axis)."""
    rows = weight.reshape(len(weight), -1).astype(np.float32)
    scales = np.abs(rows).max(axis=1) / np.float32(_LARGEST_INT8)
    scales[scales < np.finfo(np.float32).tiny] = 1  # the runtime refuses a scale of zero
    return np.rint(rows / scales[:, None]).astype(np.int8).reshape(weight.shape), scales


def options(name: str, **fields: object) -> Any:
    """Return the schema's ``<name>Options`` table with these fields set."""
    table = getattr(schema, f"{name}OptionsT")()
    for field, value in fields.items():
        setattr(table, field, value)
    return table


class Graph:
    """A graph with one float input and one float output. The same calls always give the same bytes."""

    def __init__(self, input_shape: Sequence[int]) -> None:
        self._buffers = [schema.BufferT()]  # the format reserves the first for tensors with no data
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._operator_names: list[str] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Value] = {}
        self.input = self._tensor(input_shape)

    def floats(self, values: np.ndarray | float) -> Value:
        """Return a float32 constant."""
        return self._constant(np.atleast_1d(np.asarray(values, "<f4")))

    def integers(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Value:
        """Return an int32 constant."""
        return self._constant(np.asarray(values, "<i4"))

    def weight(self, values: np.ndarray, order: Sequence[int]) -> Value:
        """Store a weight as INT8 with its axes in this order, and return it as floats.

        The first axis of ``values`` is the output channel. Feeding INT8 straight to a convolution would
        select kernels that quantize activations too, and that older runtimes get wrong.
        """
        stored = self.int8(values, order)
        return self.apply("DEQUANTIZE", [stored], stored.shape)

    def int8(self, values: np.ndarray, order: Sequence[int]) -> Value:
        """Store a weight as ``weight`` does, and return it as it is stored."""
        grid, scales = int8_rows(values)
        stored = self._stored(grid.transpose(order))
        quantization = self._tensors[stored.slot].quantization = schema.QuantizationParametersT()
        quantization.scale, quantization.zeroPoint = scales, np.zeros(len(scales), np.int64)
        quantization.quantizedDimension = list(order).index(0)
        return stored

    def apply(self, name: str, inputs: Sequence[Value], shape: Sequence[int], table: Any = None) -> Value:
        """Add a builtin operator with its ``options`` table, and return its float output."""
        if name not in self._operator_names:
            self._operator_names.append(name)
        output, operator = self._tensor(shape), schema.OperatorT()
        operator.opcodeIndex = self._operator_names.index(name)
        operator.inputs, operator.outputs = [value.slot for value in inputs], [output.slot]
        if table is not None:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(table).__name__[:-1])
            operator.builtinOptions = table
        self._operators.append(operator)
        return output

    def to_bytes(self, output: Value) -> bytes:
        """Return the file."""
        subgraph, model = schema.SubGraphT(), schema.ModelT()
        subgraph.tensors, subgraph.operators = self._tensors, self._operators
        subgraph.inputs, subgraph.outputs = [self.input.slot], [output.slot]
        model.version, model.subgraphs, model.buffers = _SCHEMA_VERSION, [subgraph], self._buffers
        model.operatorCodes = [_operator_code(name) for name in self._operator_names]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _constant(self, values: np.ndarray) -> Value:
        key = (values.dtype.name, values.shape, values.tobytes())
        if key not in self._constants:
            self._constants[key] = self._stored(values)
        return self._constants[key]

    def _stored(self, values: np.ndarray) -> Value:
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(values.tobytes(), np.uint8)
        self._buffers.append(buffer)
        return self._tensor(values.shape, values.dtype.name, len(self._buffers) - 1)

    def _tensor(self, shape: Sequence[int], dtype: str = "float32", buffer: int = 0) -> Value:
        value, tensor = Value(len(self._tensors), tuple(shape)), schema.TensorT()
        tensor.name, tensor.shape, tensor.type, tensor.buffer = str(value.slot), shape, _TYPES[dtype], buffer
        self._tensors.append(tensor)
        return value


def _operator_code(name: str) -> Any:
    code = schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, name)
    code.deprecatedBuiltinCode = min(code.builtinCode, _LARGEST_OLD_OPERATOR_CODE)
    code.version = _VERSIONS.get(name, 1)
    return code
