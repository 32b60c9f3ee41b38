"""MP-IB's device pipeline from stock parts: SciPy's STFT, and a full-INT8 encoder on LiteRT."""

from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools.flatbuffer_utils import convert_bytearray_to_object, convert_object_to_bytearray
from ai_edge_quantizer import Quantizer, recipe
from scipy import signal

from sottovoce.audio.frontend import Floats, FrontEnd, mel_bank
from sottovoce.audio.windows import levelled
from sottovoce.models.encoders.base import Backbone
from sottovoce.models.tflite.encoder import encoder_tflite
from sottovoce.models.tflite.graph import Graph, Value
from sottovoce.runtime.litert import without_chatter

_SIGNATURE = "serving_default"


class StockFrontEnd:
    """Gives one window of the model's input."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end, spare = front_end, front_end.fft_samples - front_end.hann_samples
        self._hann = np.pad(signal.get_window("hann", front_end.hann_samples), spare // 2).astype(np.float32)

    def __call__(self, samples: Floats) -> Floats:
        """Return (1, frames, mels)."""
        size, hop = self._front_end.fft_samples, self._front_end.hop_samples
        spectrum = signal.stft(
            samples, window=self._hann, nperseg=size, noverlap=size - hop, boundary="even"
        )[2]
        mel = np.abs(spectrum.T) ** 2 @ mel_bank(size, self._front_end.mels)
        return levelled(10 * np.log10(mel + 1e-30)[None], self._front_end)


class StockEncoder:
    """INT8 weights and activations, calibrated on the true range of some windows."""

    def __init__(self, backbone: Backbone, windows: Floats) -> None:
        model = _with_signature(encoder_tflite(backbone, *windows.shape[1:], graph_type=_FloatGraph))
        with without_chatter():
            quantizer = Quantizer(bytearray(model), recipe.static_wi8_ai8())
            ranges = quantizer.calibrate({_SIGNATURE: [{"window": windows[:1]}]}, num_threads=1)
            for name, (low, high) in _true_ranges(model, windows).items():
                if limits := ranges.get(name):  # the quantizer's own moving average would clip
                    limits["min"], limits["max"] = (
                        np.full_like(limits["min"], low),
                        np.full_like(limits["max"], high),
                    )
            quantized = quantizer.quantize(ranges, enable_progress_report=False).quantized_model
            self._interpreter = Interpreter(model_content=bytes(quantized), num_threads=1)
            self._interpreter.allocate_tensors()
        (self._input,), (self._output,) = (
            self._interpreter.get_input_details(),
            self._interpreter.get_output_details(),
        )

    def __call__(self, window: Floats) -> Floats:
        """Return (1, 128)."""
        scale, zero = self._input["quantization"]
        self._interpreter.set_tensor(
            self._input["index"], np.clip(np.rint(window / scale + zero), -128, 127).astype(np.int8)
        )
        self._interpreter.invoke()
        scale, zero = self._output["quantization"]
        return (self._interpreter.get_tensor(self._output["index"]).astype(np.float32) - zero) * scale


class _FloatGraph(Graph):
    def weight(self, values: np.ndarray, order: Sequence[int]) -> Value:
        return self._stored(np.ascontiguousarray(values.transpose(order), np.float32))

    def floats(self, values: np.ndarray | float) -> Value:
        return self._stored(np.atleast_1d(np.asarray(values, np.float32)))  # each use gets a scale of its own


def _with_signature(flatbuffer: bytes) -> bytes:
    model, signature = convert_bytearray_to_object(flatbuffer), schema.SignatureDefT()
    into, out = schema.TensorMapT(), schema.TensorMapT()
    into.name, into.tensorIndex = "window", model.subgraphs[0].inputs[0]
    out.name, out.tensorIndex = "embedding", model.subgraphs[0].outputs[0]
    signature.signatureKey, signature.inputs, signature.outputs = _SIGNATURE, [into], [out]
    model.signatureDefs = [signature]
    return bytes(convert_object_to_bytearray(model))


def _true_ranges(model: bytes, windows: Floats) -> dict[str, tuple[float, float]]:
    interpreter = Interpreter(model_content=model, experimental_preserve_all_tensors=True, num_threads=1)
    interpreter.allocate_tensors()
    count = len(convert_bytearray_to_object(model).subgraphs[0].tensors)
    low, high = np.full(count, np.inf), np.full(count, -np.inf)
    for window in windows:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], window[None])
        interpreter.invoke()
        values = [interpreter.get_tensor(slot) for slot in range(count)]
        low, high = np.minimum(low, [v.min() for v in values]), np.maximum(high, [v.max() for v in values])
    return {str(slot): (low[slot], high[slot]) for slot in range(count)}
