"""What a backbone hears: log-mels, the waveform, wav2vec 2.0 states or ComParE 2016 descriptors."""

from sottovoce.audio.frontend import FrontEnd
from sottovoce.errors import SottovoceError
from sottovoce.models.inputs import compare16
from sottovoce.models.inputs.base import Input
from sottovoce.models.inputs.mel import Mel
from sottovoce.models.inputs.raw import Raw
from sottovoce.models.inputs.wav2vec2 import Wav2Vec2, wav2vec2_columns
from sottovoce.study.schema import Study

__all__ = ["DEFAULT_WAV2VEC2", "Input", "input_columns", "open_input"]

DEFAULT_WAV2VEC2 = "facebook/wav2vec2-base-960h"


def open_input(kind: str, front_end: FrontEnd, *, wav2vec2_model: str = DEFAULT_WAV2VEC2) -> Input:
    """Return an input that is ready to use. A missing library or model is a ``SottovoceError`` now."""
    match kind:
        case "mel":
            return Mel(front_end)
        case "raw":
            return Raw(front_end)
        case "wav2vec2":
            return Wav2Vec2(front_end, wav2vec2_model)
        case "compare16":
            return compare16.ComParE16(front_end)
    raise SottovoceError(
        f"There is no input called {kind!r}. Set front_end.input to mel, raw, wav2vec2 or compare16."
    )


def input_columns(kind: str, front_end: FrontEnd, wav2vec2_model: str = DEFAULT_WAV2VEC2) -> int:
    """Return the width of an input's frames, without loading any weights or openSMILE."""
    match kind:
        case "wav2vec2":
            return wav2vec2_columns(wav2vec2_model)
        case "compare16":
            return compare16.COLUMNS
    return open_input(kind, front_end).columns


def study_input(study: Study) -> Input:
    """Return what the study's model hears, ready to use."""
    front_end = study.front_end
    return open_input(front_end.input, front_end.frames, wav2vec2_model=front_end.wav2vec2_model)
