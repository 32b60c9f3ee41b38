"""Runs a ``.tflite`` encoder on LiteRT, or on its forerunner where that is all a device has."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from sottovoce.audio.frontend import Floats

_REDIRECTING = threading.RLock()


class LiteEncoder:
    """Turns (windows, frames, columns) into embeddings, one window at a time on one thread."""

    def __init__(self, flatbuffer: bytes) -> None:
        try:
            from ai_edge_litert.interpreter import Interpreter
        except ImportError:
            from tflite_runtime.interpreter import Interpreter
        with without_chatter():
            self._interpreter = Interpreter(model_content=flatbuffer, num_threads=1)
            self._interpreter.allocate_tensors()
        self._input = self._interpreter.get_input_details()[0]["index"]
        self._output = self._interpreter.get_output_details()[0]["index"]

    def __call__(self, windows: Floats) -> Floats:
        """Return (windows, 128)."""
        embeddings = []
        for window in windows:
            self._interpreter.set_tensor(self._input, window[None])
            self._interpreter.invoke()
            embeddings.append(self._interpreter.get_tensor(self._output)[0])
        return np.array(embeddings)


@contextmanager
def without_chatter() -> Iterator[None]:
    """The runtime announces its delegate on standard error, from C, and has no switch for that."""
    with _REDIRECTING, open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        sys.stderr.flush()
        original = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
