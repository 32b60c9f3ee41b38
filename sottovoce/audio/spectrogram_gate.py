"""The VAD for a recording that survives only as a spectrogram.

Silero needs samples, so each block is given plausible phases and turned into a rough sound, which exists
only in memory and only for the gate. Audio and spectrograms then share one idea of what speech is.
"""

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio import gate
from sottovoce.audio.frontend import Floats

FFT_SAMPLES = 400
HOP_SAMPLES = 320
_HALF_HOP = HOP_SAMPLES // 2
_BINS = np.arange(FFT_SAMPLES // 2 + 1)
_WINDOW = np.hanning(FFT_SAMPLES + 1)[:-1].astype(np.float32)
BLOCK_FRAMES = gate.BLOCK_SAMPLES // HOP_SAMPLES


def voiced_chunks(power: Floats) -> NDArray[np.bool_]:
    """Say whether each 32 ms chunk is speech, for up to ``BLOCK_FRAMES`` frames of power."""
    magnitude = np.repeat(np.sqrt(power / power.max()), 2, axis=0)
    magnitude[1:-1:2] = (magnitude[:-2:2] + magnitude[2::2]) / 2  # frames must overlap to join smoothly
    phases = _phases(magnitude)
    frames = np.fft.irfft(magnitude * (np.cos(phases) + 1j * np.sin(phases))) * _WINDOW
    samples = np.zeros((len(frames) + 2, _HALF_HOP), np.float32)
    for step, start in enumerate(range(0, FFT_SAMPLES, _HALF_HOP)):
        part = frames[:, start : start + _HALF_HOP]
        samples[step : step + len(frames), : part.shape[1]] += part
    return gate.voiced_chunks(samples.reshape(-1)[FFT_SAMPLES // 2 :][: len(power) * HOP_SAMPLES])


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
