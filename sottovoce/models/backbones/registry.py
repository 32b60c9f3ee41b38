"""Backbones by name, with the inputs and windows that each can take."""

from collections.abc import Callable
from typing import NamedTuple

from sottovoce.errors import SottovoceError
from sottovoce.models.backbones.base import Backbone
from sottovoce.models.backbones.compact import Compact
from sottovoce.models.backbones.ecapa import EcapaTdnn
from sottovoce.models.backbones.mobilenet import MobileNetV3
from sottovoce.models.backbones.pooled import Pooled
from sottovoce.models.backbones.recurrent import POOL, cnn_lstm, wide_lstm
from sottovoce.models.backbones.stems import WAVEFORM_STRIDE
from sottovoce.models.backbones.transformer import Transformer
from sottovoce.models.backbones.whisper import STEP_FRAMES, WhisperTiny


class _Choice(NamedTuple):
    build: Callable[[str, int], Backbone]  # from the input's kind and columns
    inputs: tuple[str, ...]
    shortest: int = 1  # in frames, or for a waveform in strides of its filters


# A device computes only log-mels, so a backbone that can be exported takes nothing else.
_MEL = ("mel",)
_FRAMES = (*_MEL, "wav2vec2", "compare16")
_ALL = (*_FRAMES, "raw")
_CHOICES = {
    "whisper-tiny": _Choice(lambda _, columns: WhisperTiny(columns), _MEL, STEP_FRAMES),
    "compact": _Choice(lambda _, columns: Compact(columns), _MEL, 4),
    "mobilenetv3": _Choice(lambda *_: MobileNetV3(), _MEL),
    "transformer": _Choice(lambda _, columns: Transformer(columns), _FRAMES),
    "cnn-lstm": _Choice(lambda kind, columns: cnn_lstm(columns, waveform=kind == "raw"), _ALL, POOL),
    "ecapa-tdnn": _Choice(lambda kind, columns: EcapaTdnn(columns, waveform=kind == "raw"), _ALL, 2),
    "lstm": _Choice(lambda kind, columns: wide_lstm(columns, deep=kind == "wav2vec2"), _FRAMES, POOL),
    "pretrained": _Choice(lambda *_: Pooled(), _MEL),  # the log-mels only say where the speech is
}


def build_backbone(name: str, *, input: str, frames: int, columns: int) -> Backbone:
    """Return an untrained backbone for windows of (frames, columns) of this input."""
    if name not in _CHOICES:
        raise SottovoceError(
            f"There is no backbone called {name!r}. Set model.backbone to one of: {', '.join(_CHOICES)}."
        )
    _refuse_other_input(name, input)
    _refuse_small_window(name, input, frames, columns)
    return _CHOICES[name].build(input, columns)


def _refuse_other_input(name: str, kind: str) -> None:
    if kind not in _CHOICES[name].inputs:
        able = [other for other, choice in _CHOICES.items() if kind in choice.inputs]
        alternative = f", or model.backbone to {' or '.join(able)}" if able else ""
        raise SottovoceError(
            f"The {name} backbone cannot take the input {kind!r}. "
            f"Set front_end.input to {' or '.join(_CHOICES[name].inputs)}{alternative}."
        )


def _refuse_small_window(name: str, kind: str, frames: int, columns: int) -> None:
    if columns < 1:
        raise SottovoceError(f"A frame of {kind} input has {columns} columns. Give the front end at least 1.")
    shortest = _CHOICES[name].shortest
    if kind == "raw":
        shortest = -(-shortest * WAVEFORM_STRIDE // columns)
    if frames < shortest:
        raise SottovoceError(
            f"A window of {frames} frames is too short for the {name} backbone on {kind} input. "
            f"Set front_end.window_frames to {shortest} or more."
        )
