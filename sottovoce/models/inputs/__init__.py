"""What a backbone hears: log-mels, the waveform, wav2vec 2.0 states, ComParE or a pretrained encoder."""

from functools import lru_cache
from pathlib import Path

import torch

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import FrontEnd
from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.registry import ENCODERS
from sottovoce.models.inputs import compare16
from sottovoce.models.inputs.base import Input
from sottovoce.models.inputs.mel import EncodedMel, Mel
from sottovoce.models.inputs.networks import Description, describe
from sottovoce.models.inputs.pretrained import Pretrained
from sottovoce.models.inputs.projection import projection_file, read_projection
from sottovoce.models.inputs.raw import Raw
from sottovoce.models.inputs.wav2vec2 import Wav2Vec2, wav2vec2_columns
from sottovoce.models.public import PublicWeights, study_weights
from sottovoce.models.tflite.encoder import encoder_tflite
from sottovoce.models.warm_start import earlier_model, load_encoder
from sottovoce.runtime.litert import LiteEncoder
from sottovoce.study.schema import Study

__all__ = ["DEFAULT_WAV2VEC2", "Input", "input_columns", "open_input", "study_input", "with_projection"]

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
    if ENCODERS[study.model.backbone].caches_embeddings and study.has_frozen_encoder:
        earlier = earlier_model(study)
        start, *others = {member.encoder for member in earlier.members} if earlier else {study_weights(study)}
        if not others:
            return _encoded_mel(study.model.backbone, front_end.frames, start)
    if study.model.backbone != "pretrained":
        return open_input(front_end.input, front_end.frames, wav2vec2_model=front_end.wav2vec2_model)
    if (earlier := earlier_model(study)) and earlier.pretrained:
        projection = earlier.pretrained.projection
    else:
        projection = read_projection(Path(with_projection(study, FeatureCache().root / "axes").model.weights))
    return Pretrained(front_end.frames, *_network_of(study), projection)


@lru_cache(maxsize=2)
def _encoded_mel(backbone: str, front_end: FrontEnd, start: PublicWeights | bytes) -> EncodedMel:
    """An earlier bundle's encoder is written afresh from its weights, since its own graph is never run."""
    with torch.random.fork_rng(devices=[]):
        encoder = ENCODERS[backbone].build("mel", front_end.mels)
    if isinstance(start, bytes):
        load_encoder(encoder, start)
    else:
        encoder.load_state_dict(start.under("model.encoder"))
    return EncodedMel(
        front_end, LiteEncoder(encoder_tflite(encoder, front_end.window_frames, front_end.mels))
    )


def with_projection(study: Study, folder: Path) -> Study:
    """Give a study of a pretrained encoder a weights file in ``folder``, if it has none: its projection."""
    if study.model.backbone != "pretrained" or study.model.weights != "public":
        return study
    samples = study.front_end.window_frames * study.front_end.hop_samples
    return study.with_weights(str(projection_file(*_network_of(study), samples, folder.absolute())))


def _network_of(study: Study) -> tuple[Description, int]:
    name, layer = study.model.pretrained, study.model.layer
    if name is None or layer is None:
        raise SottovoceError("This study's pretrained encoder is not resolved. Open it with load_study.")
    return describe(name, study.outside_models.get(name)), layer
