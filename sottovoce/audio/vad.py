"""Voice activity detection (VAD), blind to microphone gain, for audio and for spectrograms.

Silero finds speech. It drops held vowels, which ``phonation`` finds instead.
"""

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sottovoce.audio.frontend import SAMPLE_RATE, Floats, Gate
from sottovoce.audio.phonation import held_vowel
from sottovoce.audio.silero import CHUNK_SAMPLES, speech_odds

BLOCK_SAMPLES = 160 * CHUNK_SAMPLES  # 5.12 s
_PEAK = 0.5
_THRESHOLD = 0.5
_FEW_CHUNKS = 25  # 0.8 s: a block with less speech than this gets a second pass,
_DOUBT = 0.15  # unless no chunk of it reached even these odds
_SLOWER, _SLOWER_THRESHOLD = 0.65, 0.7

_STEADY_CHUNKS, _SYLLABLE_CHUNKS = 125, 8  # 4 s and 0.26 s
_STEADY_RISE = 2.0  # in power, over a band's median
_BAND_EDGES = (3, 16, 28, 40, 56, 72, 96, 128, 192)  # in bins of 31 Hz
_TAPER = np.hanning(CHUNK_SAMPLES).astype(np.float32)


def voiced_chunks(block: Floats, gate: Gate = "speech") -> NDArray[np.bool_]:
    """Say whether each 32 ms chunk of a block passes. A last partial chunk is filled with zeros.

    A recording is cut into blocks of ``BLOCK_SAMPLES``. Each is scaled to the same peak and judged
    afresh, so neither gain nor what came before changes a decision.
    """
    if gate == "none":
        return np.ones(-(-len(block) // CHUNK_SAMPLES), bool)
    odds = _speech_odds(block)
    voiced = odds > _THRESHOLD
    if voiced.sum() < _FEW_CHUNKS and odds.max(initial=0) > _DOUBT:
        voiced |= _shouted(block, len(voiced))
    return voiced | held_vowel(block) if gate == "voice" else voiced


def voiced_frames(chunks: NDArray[np.bool_], count: int, hop_samples: int) -> NDArray[np.bool_]:
    """Give each of ``count`` frames the decision on the chunk that holds its centre."""
    centres = np.arange(count) * hop_samples // CHUNK_SAMPLES
    return chunks[np.minimum(centres, len(chunks) - 1)]


def _shouted(block: Floats, count: int) -> NDArray[np.bool_]:
    """Silero misses shouting, which is what agitation sounds like, but knows it when it is played slower."""
    odds = _speech_odds(soxr.resample(block, SAMPLE_RATE * _SLOWER, SAMPLE_RATE))
    same_time = ((np.arange(count) + 0.5) / _SLOWER).astype(np.int64)
    return odds[np.minimum(same_time, len(odds) - 1)] > _SLOWER_THRESHOLD


def _speech_odds(block: Floats) -> Floats:
    chunks = np.pad(block, (0, -len(block) % CHUNK_SAMPLES)).reshape(-1, CHUNK_SAMPLES)
    if peak := float(np.abs(block).max(initial=0)):
        scaled = (chunks.astype(np.float64) * (_PEAK / peak)).astype(np.float32)
        if not _is_background(scaled[: len(block) // CHUNK_SAMPLES]):
            return speech_odds(scaled)
    return np.zeros(len(chunks), np.float32)


def _is_background(chunks: Floats) -> bool:
    """Say whether every band keeps one level for seconds on end, as in a quiet room. That needs no model."""
    if len(chunks) < _STEADY_CHUNKS:
        return False
    power = np.square(np.abs(np.fft.rfft(chunks * _TAPER, norm="forward")))
    bands = np.add.reduceat(power, _BAND_EDGES, axis=1)
    levels = sliding_window_view(bands, _SYLLABLE_CHUNKS, axis=0).sum(axis=2)
    return bool((levels.max(axis=0) < _STEADY_RISE * np.median(levels, axis=0)).all())


# The framing of a recording that survives only as a spectrogram.
FFT_SAMPLES = 400
HOP_SAMPLES = 320
_HALF_HOP = HOP_SAMPLES // 2
_BINS = np.arange(FFT_SAMPLES // 2 + 1)
_WINDOW = np.hanning(FFT_SAMPLES + 1)[:-1].astype(np.float32)
BLOCK_FRAMES = BLOCK_SAMPLES // HOP_SAMPLES


def voiced_chunks_of_power(power: Floats, gate: Gate = "speech") -> NDArray[np.bool_]:
    """Say whether each 32 ms chunk passes, for up to ``BLOCK_FRAMES`` frames of power.

    Silero needs samples, so the frames are given plausible phases and turned into a rough sound, which
    exists only in memory. Audio and spectrograms then share one idea of what speech is.
    """
    magnitude = np.repeat(np.sqrt(power / power.max()), 2, axis=0)
    magnitude[1:-1:2] = (magnitude[:-2:2] + magnitude[2::2]) / 2  # frames must overlap to join smoothly
    phases = _phases(magnitude)
    frames = np.fft.irfft(magnitude * (np.cos(phases) + 1j * np.sin(phases))) * _WINDOW
    samples = np.zeros((len(frames) + 2, _HALF_HOP), np.float32)
    for step, start in enumerate(range(0, FFT_SAMPLES, _HALF_HOP)):
        part = frames[:, start : start + _HALF_HOP]
        samples[step : step + len(frames), : part.shape[1]] += part
    return voiced_chunks(samples.reshape(-1)[FFT_SAMPLES // 2 :][: len(power) * HOP_SAMPLES], gate)


def _phases(magnitude: Floats) -> Floats:
    """Let each spectral peak run on at its own frequency, and lock the bins around it to it."""
    level = np.log(magnitude + 1e-20)
    below, here, above = level[:, :-2], level[:, 1:-1], level[:, 2:]
    edges = ((0, 0), (1, 1))
    is_peak = np.pad((here > below) & (here >= above), edges)
    vertex = np.pad((below - above) / np.minimum(2 * (below - 2 * here + above), -1e-9), edges)
    advance = (_BINS + vertex * is_peak) * (2 * np.pi * _HALF_HOP / FFT_SAMPLES)

    lower = np.maximum.accumulate(np.where(is_peak, _BINS, 0), axis=1)
    upper = np.minimum.accumulate(np.where(is_peak, _BINS, _BINS[-1])[:, ::-1], axis=1)[:, ::-1]
    nearest_peak = np.where(_BINS - lower <= upper - _BINS, lower, upper)

    phases = np.empty(magnitude.shape)
    phase = 2.4 * _BINS**2  # scattered, so that the sound does not start with a click
    for frame in range(len(phases)):
        phase = phases[frame] = (phase + advance[frame])[nearest_peak[frame]]
    return ((phases + np.pi * _BINS) % (2 * np.pi)).astype(np.float32)  # pi a bin centres each frame
