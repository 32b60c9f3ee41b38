"""Synthetic sounds for the sound classifier: held vowels made from real speech, tones, music and noise."""

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, signal

from sottovoce.audio.frontend import SAMPLE_RATE

Samples = NDArray[np.floating]

_NYQUIST = SAMPLE_RATE / 2
_VOWEL_SAMPLES = 640  # of real speech, from which a held vowel takes its envelope
_LPC_ORDER = 18
_PRE_EMPHASIS = (1, -0.95)
_HIGHEST_PARTIAL_HERTZ = 4200  # the classifier uses nothing above


def held_vowel(speech: Samples, count: int, rng: np.random.Generator) -> Samples:
    """Hold a loud moment of real speech, by linear prediction, in a voice from healthy to aphonic."""
    frames = speech[: len(speech) // _VOWEL_SAMPLES * _VOWEL_SAMPLES].reshape(-1, _VOWEL_SAMPLES)
    loudest = np.argsort(frames.std(axis=1))[-max(1, len(frames) // 5) :]
    frame = signal.lfilter(_PRE_EMPHASIS, 1, frames[rng.choice(loudest)]) * np.hanning(_VOWEL_SAMPLES)
    correlation = signal.correlate(frame, frame)[_VOWEL_SAMPLES - 1 :][: _LPC_ORDER + 1]
    correlation[0] *= 1.0001  # keeps the filter stable
    predictor = linalg.solve_toeplitz(correlation[:-1], correlation[1:])
    predictor *= rng.uniform(0.98, 1) ** np.arange(1, _LPC_ORDER + 1)

    pitch = _log_uniform(75, 400, rng) * (1 + _wander(count, 5, rng) * _log_uniform(0.002, 0.04, rng))
    pitch *= 1 + _wander(count, 100, rng) * _log_uniform(0.002, 0.08, rng)  # jitter
    closures = np.diff(np.cumsum(pitch / SAMPLE_RATE) // 1, prepend=0)
    pulses = _unit(signal.lfilter([1], [1, -rng.uniform(0, 0.8)], closures - closures.mean()))
    breath = _unit(signal.lfilter(_PRE_EMPHASIS, [1, -rng.uniform(0.5, 0.9)], rng.normal(size=count)))
    harmonics_to_noise_db = rng.uniform(-15, 35)
    source = pulses + breath * 10 ** (-harmonics_to_noise_db / 20)
    source *= 10 ** (_wander(count, 5, rng) * _log_uniform(0.2, 2, rng) / 20)
    return signal.lfilter([1], np.convolve(np.append(1, -predictor), _PRE_EMPHASIS), source)


def tone(count: int, rng: np.random.Generator) -> Samples:
    """Return one note of an oscillator, such as a sine, sawtooth, square, triangle or pulse wave."""
    return _note(_log_uniform(50, 1500, rng), _timbre(rng), count, rng)


def music(count: int, rng: np.random.Generator) -> Samples:
    """Return two to five parts on one scale. Each plays notes of one length, which may die away."""
    scale = _log_uniform(55, 260, rng) * 2 ** (np.array([0, 2, 4, 5, 7, 9, 11, 12, 14, 16, 19, 24, 28]) / 12)
    sound = np.zeros(count)
    for _ in range(rng.integers(2, 6)):
        timbre = _timbre(rng)
        length = min(count, int(_log_uniform(0.15, 4, rng) * SAMPLE_RATE))
        decay = np.exp(-np.arange(length) / SAMPLE_RATE * rng.choice([0, 2, 6]))
        notes = [_note(rng.choice(scale), timbre, length, rng) * decay for _ in range(count // length + 1)]
        sound += np.concatenate(notes)[:count] * rng.uniform(0.5, 1)
    return sound


def noise(count: int, rng: np.random.Generator) -> Samples:
    """Return noise of any colour. Half of the time it is also limited to one band."""
    hertz = np.fft.rfftfreq(count, 1 / SAMPLE_RATE) + 20
    gain = hertz ** rng.uniform(-1.3, 0.5)
    if rng.random() < 0.5:
        low, high = np.sort([_log_uniform(50, _NYQUIST, rng) for _ in range(2)])
        order = rng.uniform(1, 8)
        gain /= (1 + (low / hertz) ** order) * (1 + (hertz / high) ** order)
    return np.fft.irfft(np.fft.rfft(rng.normal(size=count)) * gain, count)


def _timbre(rng: np.random.Generator) -> Samples:
    """Return the amplitudes of an oscillator's harmonics."""
    numbers = np.arange(1.0, 85)
    amplitudes = numbers ** -rng.choice([0, 1, 1, 1, 2, rng.uniform(0.3, 3)])
    shape = rng.choice(["every harmonic", "pulse", "few harmonics"], p=[0.5, 0.3, 0.2])
    if shape == "pulse":  # at a width of one half, it is a square or a triangle wave
        width = rng.choice([0.5, 0.5, rng.uniform(0.2, 0.5)])
        return amplitudes * np.sin(np.pi * width * numbers)
    if shape == "few harmonics":
        return amplitudes * (numbers <= rng.integers(1, 12))
    return amplitudes


def _note(hertz: float, timbre: Samples, count: int, rng: np.random.Generator) -> Samples:
    """Play a timbre from a wavetable. Some notes have vibrato."""
    harmonics = timbre[: int(_HIGHEST_PARTIAL_HERTZ / hertz)]
    wavetable = np.fft.irfft(np.append(0, 1j * harmonics), 2**14)
    depth = rng.choice([0, _log_uniform(0.002, 0.04, rng)])
    vibrato = 1 + depth * np.sin(2 * np.pi * rng.uniform(1, 7) * np.arange(count) / SAMPLE_RATE)
    cycles = np.cumsum(hertz * vibrato / SAMPLE_RATE)
    return _unit(wavetable[(cycles % 1 * len(wavetable)).astype(int)])


def _wander(count: int, hertz: float, rng: np.random.Generator) -> Samples:
    """Return a random line of about unit deviation, which turns this many times a second."""
    turns = rng.normal(size=2 + int(hertz * count / SAMPLE_RATE))
    return np.interp(np.linspace(0, len(turns) - 1, count), np.arange(len(turns)), turns)


def _log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _unit(sound: Samples) -> Samples:
    return sound / sound.std()
