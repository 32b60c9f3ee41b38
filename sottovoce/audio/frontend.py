"""The log-mel front end that training and the device share."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Gate = Literal["speech", "voice", "none"]  # what the VAD passes: speech, held vowels too, or everything

SAMPLE_RATE = 16_000
# Far under anything a microphone records, so that the floor that matters is the one set by a window's peak.
_SMALLEST_POWER = 1e-24
_LEAST_DC = 0.08  # of the signal's RMS; public and synthetic corpora, and 8-bit files, reach about 0.05
_LOG_TO_DECIBELS = 10 / math.log(10)  # the natural logarithm is the quickest


@dataclass(frozen=True, kw_only=True)
class FrontEnd:
    """How 16 kHz samples become frames, and frames become the model's windows."""

    fft_samples: int = 400
    hann_samples: int = 400
    hop_samples: int = 320
    mels: int = 64
    floor_db: float = 80.0
    window_frames: int = 96
    gate: Gate = "speech"

    def __post_init__(self) -> None:
        if self.gate not in get_args(Gate):
            raise ValueError(f"gate must be one of {get_args(Gate)}")

    @property
    def hop_seconds(self) -> float:
        """The time from one frame to the next."""
        return self.hop_samples / SAMPLE_RATE


def mel_edges(mels: int) -> NDArray[np.float64]:
    """Return, in hertz, the first band's lower edge, every band's centre and the last band's upper edge."""
    top = np.log10(1 + SAMPLE_RATE / 2 / 700)
    return 700 * (10 ** np.linspace(0, top, mels + 2) - 1)


@cache
def mel_bank(fft_samples: int, mels: int) -> Floats:
    """Return HTK-scale triangles from 0 Hz to 8 kHz with peaks of 1, as (FFT bins, mels)."""
    edges = mel_edges(mels)
    hertz = np.fft.rfftfreq(fft_samples, 1 / SAMPLE_RATE)[:, None]
    rising = (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
    return np.maximum(0, np.minimum(rising, falling)).astype(np.float32)


@cache
def _hann(hann_samples: int, fft_samples: int) -> Floats:
    """It is multiplied by the length, which a transform with ``norm="forward"`` divides out again."""
    spare, taper = fft_samples - hann_samples, np.hanning(hann_samples + 1)[:-1] * fft_samples
    return np.pad(taper, (spare // 2, spare - spare // 2)).astype(np.float32)


def frame_power(padded: Floats, front_end: FrontEnd) -> Floats:
    """Return the power spectrum of every whole frame of samples that are already padded."""
    size, hop, step = front_end.fft_samples, front_end.hop_samples, padded.strides[0]
    shape = max(0, 1 + (len(padded) - size) // hop), size
    frames = np.lib.stride_tricks.as_strided(padded, shape, (hop * step, step))
    # Only with a norm does NumPy keep to single precision, which is over twice as quick.
    spectrum = np.fft.rfft(frames * _hann(front_end.hann_samples, size), norm="forward")
    return np.square(np.abs(spectrum)).astype(np.float32, copy=False)


def power_spectrogram(samples: Floats, front_end: FrontEnd) -> Floats:
    """Return (frames, FFT bins) of power. Frames are centred, and the ends are reflected."""
    half = front_end.fft_samples // 2
    if len(samples) <= half:  # it must be reflected more than once
        return frame_power(np.pad(samples, half, mode="reflect"), front_end)
    return frame_power(np.concatenate([samples[half:0:-1], samples, samples[-2 : -half - 2 : -1]]), front_end)


def mel_decibels(power: Floats, front_end: FrontEnd) -> Floats:
    """Turn (frames, FFT bins) of power into (frames, mels) of decibels."""
    mel = power @ mel_bank(front_end.fft_samples, front_end.mels)
    return (np.log(np.maximum(mel, _SMALLEST_POWER)) * _LOG_TO_DECIBELS).astype(np.float32, copy=False)


def log_mel(samples: Floats, front_end: FrontEnd) -> Floats:
    """Return (frames, mels) of decibels. The floor and the level come later, a window at a time."""
    return mel_decibels(power_spectrogram(samples, front_end), front_end)


def dc_offset(block: Floats) -> float:
    """Return the constant to take from a few seconds of samples, which is 0 for an ordinary recording.

    A high-pass filter would do too, but would move every score a little.
    """
    mean = float(block.mean(dtype=np.float64))
    return mean if abs(mean) > _LEAST_DC * block.std() else 0.0


def without_dc(tick: Floats) -> Floats:
    """Return a few seconds of a stream with any DC offset removed, as the decoder removes it from a file."""
    return tick - np.float32(offset) if (offset := dc_offset(tick)) else tick


def fixed_blocks(blocks: Iterable[Floats], size: int) -> Iterator[Floats]:
    """Yield the same samples in blocks of ``size``; the last may be shorter."""
    pending = np.empty(0, np.float32)
    for block in blocks:
        pending = np.concatenate([pending, block])
        while len(pending) >= size:
            yield pending[:size]
            pending = pending[size:]
    if len(pending):
        yield pending


class Framer:
    """Gives, piece by piece, what ``power_spectrogram`` gives for the whole signal.

    The first block must be longer than half an FFT, since the start is reflected from it.
    """

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self._margin = front_end.fft_samples // 2
        self._recent = np.empty(0, np.float32)
        self._next = 0  # where in the recent samples the next frame starts

    def add(self, block: Floats) -> Floats:
        """Return the power of the frames that this block completes."""
        if not len(self._recent):
            block = np.pad(block, (self._margin, 0), mode="reflect")
        return self._take(np.concatenate([self._recent, block]))

    def finish(self) -> Floats:
        """Return the power of the last frames, which reach past the end."""
        return self._take(np.pad(self._recent, (0, self._margin), mode="reflect"))

    def _take(self, samples: Floats) -> Floats:
        power = np.empty((0, self._margin + 1), np.float32)
        if len(samples) - self._next >= self._front_end.fft_samples:
            power = frame_power(samples[self._next :], self._front_end)
        self._recent = samples[-self._front_end.fft_samples :]
        self._next += len(power) * self._front_end.hop_samples - (len(samples) - len(self._recent))
        return power
