"""One public clip as another voice, room, microphone and background would give it."""

import io
from collections.abc import Sequence
from typing import cast

import numpy as np
import soundfile
import soxr

from sottovoce.audio.frontend import SAMPLE_RATE, Floats

# Playing a clip faster raises its pitch and formants together, so each speed makes one more voice.
SPEEDS = (0.82, 0.88, 0.94, 1.0, 1.06, 1.13, 1.2)
_MARGIN_SAMPLES = SAMPLE_RATE // 3
_NARROW_RATE = 8000
_CODECS = (  # container, codec and sample rate
    ("WAV", "ULAW", SAMPLE_RATE),
    ("WAV", "IMA_ADPCM", SAMPLE_RATE),
    ("MP3", "MPEG_LAYER_III", SAMPLE_RATE),
    ("WAV", "ULAW", _NARROW_RATE),
    ("WAV", "GSM610", _NARROW_RATE),
)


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
        sound = _mix(sound, _background(noises, length, rng), rng.uniform(8, 35))
    sound = _through_a_microphone(sound, rng)
    # A gain past full scale clips, as it does in a recorder.
    peak = 10 ** (rng.uniform(-25, 3) / 20)
    return np.clip(sound * peak / (np.abs(sound).max() + 1e-12), -1, 1).astype(np.float32)


def degraded(
    sound: Floats, *, by_telephone: bool, noises: Sequence[Floats], rng: np.random.Generator
) -> Floats:
    """Return the same stretch of speech after some of: a room, noise, a microphone, a telephone, a codec."""
    if rng.random() < 0.6:
        sound = _in_a_room(sound, rng, longest_seconds=0.9, loudest_db=6)
    sound = _mix(sound, _hum(len(sound), rng, darkest=1.0 * (rng.random() < 0.7)), rng.uniform(12, 55))
    if noises and rng.random() < 0.15:
        sound = _mix(sound, _background(noises, len(sound), rng), rng.uniform(10, 35))
    if rng.random() < 0.6:
        sound = _through_a_microphone(sound, rng)
    if by_telephone:
        hertz, order = np.fft.rfftfreq(len(sound), 1 / SAMPLE_RATE) + 1, rng.uniform(3, 8)
        band = (1 + (rng.uniform(150, 400) / hertz) ** order) * (1 + (hertz / rng.uniform(3000, 4200)) ** 8)
        sound = cast(Floats, np.fft.irfft(np.fft.rfft(sound) / band, len(sound)))
    sound = np.clip(sound * 10 ** (rng.uniform(-15, 2) / 20) / (np.abs(sound).max() + 1e-12), -1, 1)
    if rng.random() < (0.8 if by_telephone else 0.25):
        sound = _through_a_codec(sound, *_CODECS[rng.choice((0, 3, 4) if by_telephone else range(4))])
    return sound.astype(np.float32)


def _through_a_codec(sound: Floats, container: str, codec: str, rate: int) -> Floats:
    file = io.BytesIO()
    sent = soxr.resample(0.9 * sound, SAMPLE_RATE, rate, quality="MQ").clip(-1, 1)
    soundfile.write(file, sent, rate, codec, format=container)
    file.seek(0)
    heard = soundfile.read(file, frames=len(sent), dtype="float32")[0]
    return np.resize(soxr.resample(heard, rate, SAMPLE_RATE, quality="MQ"), len(sound))


def _background(noises: Sequence[Floats], length: int, rng: np.random.Generator) -> Floats:
    noise = noises[int(rng.integers(len(noises)))]
    return np.resize(np.roll(noise, rng.integers(len(noise))), length)


def _crop(padded: Floats, length: int, voice_length: int, rng: np.random.Generator) -> Floats:
    reach = abs(voice_length - length) // 2 + _MARGIN_SAMPLES // 2
    start = np.clip((len(padded) - length) // 2 + rng.integers(-reach, reach + 1), 0, len(padded) - length)
    return padded[start : start + length]


def _in_a_room(
    sound: Floats, rng: np.random.Generator, *, longest_seconds: float = 0.7, loudest_db: float = 3
) -> Floats:
    decay_seconds = rng.uniform(0.1, longest_seconds)
    time = np.arange(int(decay_seconds * SAMPLE_RATE)) / SAMPLE_RATE
    echo = rng.normal(size=len(time)) * 10 ** (-3 * time / decay_seconds)
    echo *= 10 ** (rng.uniform(-15, loudest_db) / 20) / np.linalg.norm(echo)
    echo[0] = 1
    from scipy.signal import fftconvolve  # it takes most of a second to import

    return fftconvolve(sound, echo.astype(np.float32))[: len(sound)]


def _hum(length: int, rng: np.random.Generator, *, darkest: float = 1.3) -> Floats:
    """Steady noise, from white to brown."""
    hertz = np.fft.rfftfreq(length, 1 / SAMPLE_RATE)
    spectrum = np.fft.rfft(rng.normal(size=length)) / (hertz + 60) ** rng.uniform(0, darkest)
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
