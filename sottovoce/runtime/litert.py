"""Runs a ``.tflite`` encoder on LiteRT, or on its forerunner where that is all a device has."""

import hashlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from sottovoce.audio.frontend import Floats

_REDIRECTING = threading.RLock()


class LiteEncoder:
    """Turns (windows, frames, columns) into embeddings, one window at a time on the calling thread.

    So no window's embedding depends on any other, not even in its rounding. Several threads may call it at
    once, and each then takes an interpreter of its own.
    """

    def __init__(self, flatbuffer: bytes) -> None:
        self._flatbuffer = flatbuffer
        with without_chatter():  # only a process's first interpreter prints
            self._idle = [self._new_interpreter()]
        self._input = self._idle[0].get_input_details()[0]["index"]
        self._output = self._idle[0].get_output_details()[0]["index"]

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the file."""
        return hashlib.sha256(self._flatbuffer).hexdigest()

    def __call__(self, windows: Floats) -> Floats:
        """Return (windows, 128)."""
        try:
            interpreter = self._idle.pop()
        except IndexError:
            interpreter = self._new_interpreter()
        embeddings = []
        for window in windows:
            interpreter.set_tensor(self._input, window[None])
            interpreter.invoke()
            embeddings.append(interpreter.get_tensor(self._output)[0])
        self._idle.append(interpreter)
        return np.array(embeddings)

    def _new_interpreter(self) -> Any:
        try:
            from ai_edge_litert.interpreter import Interpreter
        except ImportError:
            from tflite_runtime.interpreter import Interpreter
        interpreter = Interpreter(model_content=self._flatbuffer, num_threads=1)
        interpreter.allocate_tensors()
        return interpreter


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
