"""The device's speaker model: a speaker embedding for each short segment of speech.

It is Resemblyzer's LSTM (Resemble AI, Apache-2.0) with INT8 weights, then a projection that takes out most
of what a room or anger does to a voice. ``pretraining.speaker`` builds that file.
A second file, from ``pretraining.raised_voices``, adapts the comparison of two embeddings to raised voices.
"""

import hashlib
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import numpy as safetensors

from sottovoce.audio.frontend import SAMPLE_RATE, Floats, FrontEnd, power_spectrogram
from sottovoce.audio.phonation import pitch_track
from sottovoce.audio.vad import CHUNK_SAMPLES, voiced_frames
from sottovoce.audio.windows import speech_stretches
from sottovoce.runtime.litert import LiteEncoder

WEIGHTS = Path(__file__).with_name("speaker.safetensors")
ADAPTATION = Path(__file__).with_name("raised-voices.safetensors")
FRAMING = FrontEnd(hop_samples=160, mels=40)
WIDTH, LAYERS = 256, 3
_LONGEST_FRAMES = 260  # so that a tick of unbroken talk makes two segments
_INPUT_FRAMES = 200  # of each, from its middle
_LEVEL = 10**-2.4 * 30_000  # a frame's power at 24 dB under full scale
_SYLLABLE_FRAMES, _EVENING, _PAUSE = 15, 0.6, 0.05
_LOUDEST_CHUNKS = 8
_NEAREST = 30


@dataclass(frozen=True, eq=False)
class Segment:
    """Up to 2.6 s of speech with no long pause, so most often one person's. Its voice is a biometric."""

    first: int  # in samples
    end: int
    voice: Floats  # the speaker embedding, of unit length
    periodicity: float  # about 0 to 1; a whisper has little
    pitch: float  # in hertz
    raw: Floats  # the embedding before the projection, which still holds the room and the microphone

    @property
    def seconds(self) -> float:
        """Its length."""
        return (self.end - self.first) / SAMPLE_RATE


class Limits(NamedTuple):
    """The speaker filter's thresholds. A normalised score is a cosine less the cohort score."""

    alike: float  # the cosine above which two segments are pooled
    alike_pool: float  # and a segment stays in the pool
    sure: float  # a normalised score that others rarely reach
    strict: float  # one that few others reach
    moderate: float  # one that the wearer usually reaches
    lenient: float  # one that they nearly always reach


class SpeakerEncoder:
    """Runs the tensors of a weights file.

    Args:
        adaptation: A whitening and its thresholds. It changes no stored embedding, so ``digest`` omits it.
    """

    def __init__(
        self, tensors: dict[str, np.ndarray], adaptation: dict[str, np.ndarray] | None = None
    ) -> None:
        self._step = LiteEncoder(tensors["step"].tobytes())
        self._tensors = {name: values for name, values in tensors.items() if name != "step"}
        self._tensors |= adaptation or {}
        self.digest = hashlib.sha256(
            b"".join(tensors[name].tobytes() for name in sorted(tensors))
        ).hexdigest()

    @cached_property
    def limits(self) -> Limits:
        """The thresholds that go with the adaptation."""
        return Limits(*self._tensors["limits"].tolist())

    def segments(self, samples: Floats, chunks: NDArray[np.bool_]) -> list[Segment]:
        """Cut the speech that the VAD passed into segments, and describe each."""
        segments = []
        for first, end in spans(chunks, len(samples)):
            raw = self.raw(input_power(samples[first:end]))
            periodicity, pitch = _voicing(samples[first:end])
            segments.append(Segment(first, end, self.projected(raw), periodicity, pitch, raw))
        return segments

    def raw(self, power: Floats) -> Floats:
        """Return Resemblyzer's own embedding of a power spectrogram. Gain does not change it.

        Its input is not logarithmic, so the syllables are evened out, or it would hear only the loudest.
        """
        power = power / (power.sum(axis=1).mean() + np.finfo(np.float32).tiny)
        level = np.convolve(power.sum(axis=1), np.full(_SYLLABLE_FRAMES, 1 / _SYLLABLE_FRAMES), "same")
        power /= (level[:, None] + _PAUSE) ** _EVENING
        mels = power @ self._tensors["bank"] * (_LEVEL / (power.sum(axis=1).mean() + 1e-9))
        state = np.zeros((1, 2 * LAYERS * WIDTH), np.float32)
        for frame in mels.astype(np.float32)[:, None]:
            state = self._step(np.concatenate([frame, state], axis=1))
        return unit(np.maximum(self._tensors["weight"] @ state[0, -WIDTH:] + self._tensors["bias"], 0))

    def projected(self, raw: Floats) -> Floats:
        """Turn Resemblyzer's embeddings into ours."""
        return unit((raw - self._tensors["mean"]) @ self._tensors["projection"])

    def adapted(self, voices: Floats) -> Floats:
        """Return our embeddings as they are compared, with less of what raising a voice changes."""
        return unit(voices @ self._tensors["whitening"]) if "whitening" in self._tensors else voices

    def cohort_score(self, voice: Floats) -> float:
        """Return an adapted voice's mean cosine with the nearest public voices, for score normalisation."""
        return float(np.partition(self._cohort @ voice, -_NEAREST)[-_NEAREST:].sum()) / _NEAREST

    @cached_property
    def _cohort(self) -> Floats:
        return self.adapted(self._tensors["cohort"])


@cache
def speaker_model() -> SpeakerEncoder:
    """Load the model that comes with the package."""
    return SpeakerEncoder(safetensors.load_file(WEIGHTS), safetensors.load_file(ADAPTATION))


def reverberant(sound: Floats, rng: np.random.Generator) -> Floats:
    """Return a sound as it might be heard across a room, with a synthetic echo."""
    length = round(SAMPLE_RATE * rng.uniform(0.2, 0.8))
    echo = rng.normal(size=length) * 1000 ** -np.linspace(0, 1, length)
    echo *= 10 ** (rng.uniform(-6, 10) / 20) / np.linalg.norm(echo)
    size = 1 << (len(sound) + length).bit_length()
    echoed = np.fft.irfft(np.fft.rfft(sound, size) * np.fft.rfft(np.r_[1, echo], size))
    return echoed[: len(sound)].astype(np.float32)


def spans(chunks: NDArray[np.bool_], samples: int) -> list[tuple[int, int]]:
    """Return each segment's first sample and end."""
    hop, found = FRAMING.hop_samples, list[tuple[int, int]]()
    for first, end in speech_stretches(voiced_frames(chunks, samples // hop, hop), FRAMING):
        edges = np.linspace(first, end, 1 + -(-(end - first) // _LONGEST_FRAMES)).astype(int) * hop
        found += pairwise(edges.tolist())
    return found


def input_power(segment: Floats) -> Floats:
    """Return the power spectrogram of as much of a segment as the model hears."""
    spare = max(len(segment) - _INPUT_FRAMES * FRAMING.hop_samples, 0) // 2
    return power_spectrogram(segment[spare : len(segment) - spare], FRAMING)


def unit(vectors: Floats) -> Floats:
    """Scale to unit length along the last axis."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


def _voicing(segment: Floats) -> list[float]:
    """Return the periodicity and the pitch, taken where the vowels are."""
    chunks = segment[: len(segment) // CHUNK_SAMPLES * CHUNK_SAMPLES].reshape(-1, CHUNK_SAMPLES)
    loudest = np.argsort(chunks.var(axis=1))[-_LOUDEST_CHUNKS:]
    return np.median(pitch_track(segment, loudest)[:2], axis=1).tolist()
