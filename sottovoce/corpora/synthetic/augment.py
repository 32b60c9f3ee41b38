"""One public clip as another voice, room, microphone and background would give it."""

from collections.abc import Sequence

import numpy as np
import soxr
from scipy.signal import fftconvolve

from sottovoce.audio.frontend import SAMPLE_RATE, Floats

# Playing a clip faster raises its pitch and formants together, so each speed makes one more voice.
SPEEDS = (0.82, 0.88, 0.94, 1.0, 1.06, 1.13, 1.2)
_MARGIN_SAMPLES = SAMPLE_RATE // 3


def augmented(
    clip: Floats, *, speed: float, length: int, noises: Sequence[Floats], rng: np.random.Generator
) -> Floats:
    """Return ``length`` samples of the clip at this speed, in a random room, channel, noise and gain."""
    voice = soxr.resample(clip, SAMPLE_RATE * speed, SAMPLE_RATE, quality="MQ")
    sound = _crop(np.pad(voice, max(_MARGIN_SAMPLES, length - len(voice))), length, len(voice), rng)
    if rng.random() < 0.8:
        sound = _in_a_room(sound, rng)
    sound = _mix(sound, _hum(length, rng), rng.uniform(8, 45))
    if noises and rng.random() < 0.25:
        noise = noises[int(rng.integers(len(noises)))]
        sound = _mix(sound, np.resize(np.roll(noise, rng.integers(len(noise))), length), rng.uniform(8, 35))
    sound = _through_a_microphone(sound, rng)
    # A gain past full scale clips, as it does in a recorder.
    peak = 10 ** (rng.uniform(-25, 3) / 20)
    return np.clip(sound * peak / (np.abs(sound).max() + 1e-12), -1, 1).astype(np.float32)


def _crop(padded: Floats, length: int, voice_length: int, rng: np.random.Generator) -> Floats:
    reach = abs(voice_length - length) // 2 + _MARGIN_SAMPLES // 2
    start = np.clip((len(padded) - length) // 2 + rng.integers(-reach, reach + 1), 0, len(padded) - length)
    return padded[start : start + length]


def _in_a_room(sound: Floats, rng: np.random.Generator) -> Floats:
    decay_seconds = rng.uniform(0.1, 0.7)
    time = np.arange(int(decay_seconds * SAMPLE_RATE)) / SAMPLE_RATE
    echo = rng.normal(size=len(time)) * 10 ** (-3 * time / decay_seconds)
    echo *= 10 ** (rng.uniform(-15, 3) / 20) / np.linalg.norm(echo)
    echo[0] = 1
    return fftconvolve(sound, echo.astype(np.float32))[: len(sound)]


def _hum(length: int, rng: np.random.Generator) -> Floats:
    """Steady noise, from white to brown."""
    hertz = np.fft.rfftfreq(length, 1 / SAMPLE_RATE)
    spectrum = np.fft.rfft(rng.normal(size=length)) / (hertz + 60) ** rng.uniform(0, 1.3)
    return np.fft.irfft(spectrum, length).astype(np.float32)


def _mix(sound: Floats, noise: Floats, snr_db: float) -> Floats:
    return sound + noise * (sound.std() / (noise.std() + 1e-12) * 10 ** (-snr_db / 20))


def _through_a_microphone(sound: Floats, rng: np.random.Generator) -> Floats:
    hertz = np.fft.rfftfreq(len(sound), 1 / SAMPLE_RATE)
    octaves = np.log2(np.maximum(hertz, 50) / 1000)
    bumps = np.interp(octaves, np.linspace(-4.3, 3, 9), rng.normal(0, 2.5, 9))
    response = 10 ** ((bumps + rng.normal(-0.5, 1) * octaves) / 20)
    response /= 1 + (rng.uniform(20, 150) / (hertz + 1)) ** 4
    if rng.random() < 0.4:
        response /= 1 + (hertz / rng.uniform(3400, 8000)) ** 12
    return np.fft.irfft(np.fft.rfft(sound) * response, len(sound)).astype(np.float32)
