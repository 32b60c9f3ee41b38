"""Sound classification: whether a recording holds running speech, held vowels, or no voice at all.

Two tests are made on each segment that the gate passed. A small network says whether its spectra are those of
a voice. If they are, the rate at which the spectral envelope changes tells running speech from a held vowel.
A rate between the two thresholds could be an unsteady vowel or speech in an echoing room, so it has no type.
Both tests use only the telephone's band of the log-mels, so they work for any encoder and ignore the
microphone's gain. ``pretraining.sound_types`` fits the network and the thresholds to public and synthetic
audio.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sottovoce.audio.features import Features
from sottovoce.audio.frontend import Floats, FrontEnd, Gate, mel_edges
from sottovoce.audio.windows import speech_stretches
from sottovoce.storage.formats import Format

WEIGHTS = Path(__file__).with_name("sound_types.safetensors")
FORMAT = Format(version=1, cure="Install Sottovoce again.")

BANDS = 44
_BAND_HERTZ = mel_edges(FrontEnd().mels)[3 : 3 + BANDS]  # the default front end's, from 86 Hz to 3.4 kHz
_BANDS_IN_ENVELOPE_BAND = 4
_SEGMENT_SECONDS = 2.0
_MOST_SEGMENTS = 100  # of a long recording, evenly spread
_SMOOTHING_SECONDS = 0.06
_LAG_SECONDS = 0.12  # about half a syllable
_LOUD_DB = 12.0  # frames within this much of a segment's loudest are given to the network
_SPECTRUM_RANGE_DB = 60.0
_ENVELOPE_RANGE_DB = 40.0
_UNIT_DB = 20.0
_FEWEST_MELS = 40
_SHORTEST_HANN_SAMPLES = 320
_LONGEST_HANN_SAMPLES = 1024


class SoundType(StrEnum):
    """What a segment of audio holds."""

    SPEECH = "speech"
    VOWEL = "vowel"
    OTHER = "other"

    @property
    def described(self) -> str:
        """Its name in a sentence."""
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    SoundType.SPEECH: "running speech",
    SoundType.VOWEL: "held vowels",
    SoundType.OTHER: "sound other than a voice",
}
PASSED_BY_GATE: dict[Gate, tuple[SoundType, ...]] = {  # what each gate is meant to pass
    "speech": (SoundType.SPEECH,),
    "voice": (SoundType.SPEECH, SoundType.VOWEL),
    "none": tuple(SoundType),
}


@dataclass(frozen=True, eq=False)
class SoundClassifier:
    """A multilayer perceptron on one spectrum, and the thresholds, by their names in the weights file."""

    tensors: Mapping[str, Floats]

    def classify(self, segment: Floats, front_end: FrontEnd) -> SoundType | None:
        """Return the type of one of ``voiced_segments``, unless it is unclear."""
        if self.voice_logit(segment) < self.tensors["least voice logit"]:
            return SoundType.OTHER
        change = envelope_change(segment, front_end)
        if change < self.tensors["most vowel change"]:
            return SoundType.VOWEL
        return SoundType.SPEECH if change >= self.tensors["least speech change"] else None

    def voice_logit(self, segment: Floats) -> float:
        """Return the median log odds that a segment's loud frames are a voice's."""
        values = loud_spectra(segment)
        for layer in ("first", "second"):
            values = np.maximum(self._linear(layer, values), 0)
        return float(np.median(self._linear("last", values)))

    def _linear(self, layer: str, values: Floats) -> Floats:
        return values @ self.tensors[f"{layer}.weight"].T + self.tensors[f"{layer}.bias"]


def sound_type_of(features: Features, front_end: FrontEnd) -> SoundType | None:
    """Return the type that fills most of the time that the gate passed.

    It is ``None`` if the gate passed nothing, if most of that is unclear, or if the front end is too coarse.
    """
    if not can_classify(front_end):
        return None
    frames: Counter[SoundType | None] = Counter()
    for segment in voiced_segments(features, front_end):
        frames[_shipped_classifier().classify(segment, front_end)] += len(segment)
    return max(frames, key=frames.__getitem__, default=None)


def can_classify(front_end: FrontEnd) -> bool:
    """Say whether a front end lies within the range of those that the network was trained on."""
    has_usual_window = _SHORTEST_HANN_SAMPLES <= front_end.hann_samples <= _LONGEST_HANN_SAMPLES
    return has_usual_window and front_end.mels >= _FEWEST_MELS


def voiced_segments(features: Features, front_end: FrontEnd) -> list[Floats]:
    """Cut what the gate passed into segments of up to two seconds, each as ``smoothed_bands`` gives it."""
    pieces: list[Floats] = []
    for first, end in speech_stretches(features.voiced, front_end):
        count = int(np.ceil((end - first) * front_end.hop_seconds / _SEGMENT_SECONDS))
        pieces += np.array_split(features.frames[first:end], count)
    kept = np.linspace(0, len(pieces) - 1, min(len(pieces), _MOST_SEGMENTS)).round().astype(int)
    return [smoothed_bands(pieces[index], front_end) for index in kept]


def smoothed_bands(frames: Floats, front_end: FrontEnd) -> Floats:
    """Turn log-mels into (frames, ``BANDS``) decibels under their peak, averaged over a few frames."""
    bands = frames @ _interpolation(front_end.mels)
    power = 10 ** ((bands - bands.max()) / 10)
    width = round(_SMOOTHING_SECONDS / front_end.hop_seconds)
    smoothed = sliding_window_view(power, width, axis=0).mean(axis=-1)
    return 10 * np.log10(np.maximum(smoothed, np.finfo(np.float32).tiny))


def loud_spectra(segment: Floats) -> Floats:
    """Return the network's input for each of a segment's loud frames. Each has its own floor and level."""
    peaks = segment.max(axis=1, keepdims=True)
    is_loud = peaks[:, 0] > peaks.max() - _LOUD_DB
    return np.maximum(segment - peaks, -_SPECTRUM_RANGE_DB)[is_loud] / _UNIT_DB + 1


def envelope_change(segment: Floats, front_end: FrontEnd) -> float:
    """Return how far the spectral envelope typically moves in half a syllable, as RMS decibels."""
    power = 10 ** (segment / 10)
    envelope = 10 * np.log10(power.reshape(len(power), -1, _BANDS_IN_ENVELOPE_BAND).sum(axis=2))
    envelope = np.maximum(envelope, envelope.max() - _ENVELOPE_RANGE_DB)
    lag = round(_LAG_SECONDS / front_end.hop_seconds)
    change = envelope[lag:] - envelope[:-lag]
    return float(np.median(np.sqrt(np.mean(change**2, axis=1))))


@cache
def _interpolation(mels: int) -> Floats:
    """Return the (mels, ``BANDS``) matrix that interpolates between the centres of a front end's bands."""
    centres = mel_edges(mels)[1:-1]
    return np.array([np.interp(_BAND_HERTZ, centres, band) for band in np.eye(mels)], np.float32)


@cache
def _shipped_classifier() -> SoundClassifier:
    with FORMAT.read_arrays(WEIGHTS) as (_, tensors):
        return SoundClassifier(tensors)
