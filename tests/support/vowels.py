"""Synthetic held vowels from a source-filter model, healthy and disordered, and sounds that are nobody's."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, signal

RATE = 16_000
FORMANTS = {"a": (730, 1150, 2550), "i": (290, 2250, 2950), "u": (330, 850, 2350)}
HIGHER_FORMANTS = (3500, 4400, 5400, 6400)
BANDWIDTHS = (90, 110, 160, 220, 300, 400, 500)


@dataclass(frozen=True, kw_only=True)
class Voice:
    pitch: float = 130
    jitter: float = 0.004  # the deviation of one cycle's length, as a share of it
    shimmer: float = 0.03
    hnr_db: float = 25  # the harmonics-to-noise ratio
    tilt_hertz: float = 3000  # a breathy voice's harmonics fall away above this
    second_pitch: float = 0  # of the other vocal fold, as a ratio
    damping: float = 1  # an open glottis widens the formants
    seconds: float = 1.5
    snr_db: float = 35  # over the room's noise


VOICES = {
    "healthy": Voice(),
    "very steady, near twice the mains": Voice(pitch=121, jitter=0.0015, shimmer=0.01, hnr_db=30),
    "falsetto": Voice(pitch=480, hnr_db=20),
    "vocal fry": Voice(pitch=45, jitter=0.15, shimmer=0.3, hnr_db=15),
    "severely hoarse": Voice(jitter=0.12, shimmer=0.4, hnr_db=0, damping=1.5),
    "severely breathy": Voice(pitch=210, jitter=0.03, shimmer=0.15, hnr_db=-3, tilt_hertz=200, damping=2),
    "breathy, nearly a sine": Voice(pitch=230, jitter=0.008, hnr_db=25, tilt_hertz=60, damping=2),
    "diplophonic": Voice(pitch=160, jitter=0.04, shimmer=0.2, hnr_db=5, second_pitch=1.37),
    "aphonic whisper": Voice(hnr_db=-60, damping=2),
    "short and hoarse": Voice(jitter=0.12, shimmer=0.4, hnr_db=0, damping=1.5, seconds=0.4),
    "short whisper": Voice(hnr_db=-60, damping=2, seconds=0.4),
    "quiet whisper": Voice(hnr_db=-60, damping=2, snr_db=6),
    "quiet and hoarse": Voice(jitter=0.08, shimmer=0.3, hnr_db=3, damping=1.5, snr_db=6),
}


def held(voice, vowel="a", seed=0, pause=0.0):
    """Return a vowel that is cut to its steady part, with `pause` seconds of the room on each side."""
    rng = np.random.default_rng(seed)
    count = round(voice.seconds * RATE)
    pulses = _pulses(voice, voice.pitch, count, rng)
    if voice.second_pitch:
        pulses += _pulses(voice, voice.pitch * voice.second_pitch, count, rng)
    glottal = signal.lfilter(*signal.butter(1, 100, fs=RATE), pulses - pulses.mean())
    glottal = signal.lfilter(*signal.butter(2, voice.tilt_hertz, fs=RATE), glottal)
    breath = signal.lfilter(*signal.butter(1, (400, 2000), "bandpass", fs=RATE), rng.standard_normal(count))
    formants = np.multiply(FORMANTS[vowel] + HIGHER_FORMANTS, rng.uniform(0.92, 1.15))
    voiced = _through_tract(glottal, formants, voice.damping)
    aspirated = _through_tract(breath, formants, voice.damping)
    sound = _unit(voiced + aspirated * 10 ** (-voice.hnr_db / 20))
    sound = np.pad(sound, round(pause * RATE))
    return _recorded(sound + coloured(len(sound), 1, rng) * 10 ** (-voice.snr_db / 20))


def whispered(sound):
    """Return noise under a real vowel's envelope, found by linear prediction, with widened formants."""
    emphasised = np.diff(signal.resample_poly(sound.astype(float), 1, 2))
    correlation = signal.correlate(emphasised, emphasised)[len(emphasised) - 1 :][:11]
    predictor = linalg.solve_toeplitz(correlation[:-1], correlation[1:]) * 0.97 ** np.arange(1, 11)
    breath = np.random.default_rng(0).standard_normal(len(emphasised))
    return _recorded(signal.resample_poly(signal.lfilter([1], np.append(1, -predictor), breath), 2, 1))


def _pulses(voice, pitch, count, rng):
    """Return band-limited pulses, so that a cycle need not last a whole number of samples."""
    cycles = int(2 * count * pitch / RATE) + 2
    drift = 1 + voice.jitter * np.sin(2 * np.pi * 4 * np.arange(cycles) / pitch)
    times = np.cumsum(RATE / pitch * drift * rng.lognormal(0, voice.jitter, cycles))
    fine = np.zeros(16 * count)
    places = (16 * times[times < count]).astype(int)
    fine[places] = rng.lognormal(0, voice.shimmer, len(places))
    return signal.resample_poly(fine, 1, 16)


def _through_tract(source, formants, damping):
    for hertz, bandwidth in zip(formants, BANDWIDTHS, strict=True):
        radius = np.exp(-np.pi * bandwidth * damping / RATE)
        source = signal.lfilter([1], [1, -2 * radius * np.cos(2 * np.pi * hertz / RATE), radius**2], source)
    return _unit(source)


def coloured(count, exponent, rng):
    """Return noise whose power falls as 1 / frequency ** exponent: 0 is white, 1 pink and 2 brown."""
    hertz = np.fft.rfftfreq(count, 1 / RATE).clip(min=30)
    return _unit(np.fft.irfft(np.fft.rfft(rng.standard_normal(count)) / hertz ** (exponent / 2), count))


def mains(count, hertz, levels, rng):
    """Return hum with these levels of its harmonics. Its frequency drifts a little, as a grid's does."""
    time = np.arange(count) / RATE
    phase = 2 * np.pi * np.cumsum(hertz + 0.03 * np.sin(time + rng.uniform(0, 7))) / RATE
    return _unit(sum(level * np.sin(k * phase + rng.uniform(0, 7)) for k, level in enumerate(levels, 1)))


def backgrounds(seed=0, seconds=3.0):
    """Return sounds, by name, in which nobody makes a sound."""
    rng = np.random.default_rng(seed)
    count = round(seconds * RATE)
    white, pink, brown = (coloured(count, exponent, rng) for exponent in range(3))
    hertz = rng.choice([49.9, 50, 60, 60.1])
    harmonics = np.arange(1, 60)
    hum = mains(count, hertz, [1, 0.5, 0.3, 0.1], rng)
    buzz = mains(count, hertz, rng.lognormal(0, 1, len(harmonics)) / harmonics, rng)
    rumble = _unit(signal.sosfilt(signal.butter(4, 250, fs=RATE, output="sos"), white))
    fan = _unit(signal.sosfilt(signal.butter(2, 900, fs=RATE, output="sos"), white))
    telephone = signal.butter(4, (300, 3400), "bandpass", fs=RATE, output="sos")
    sounds = {
        "dither": np.round(0.6 * white),
        "hiss": white,
        "pink noise": pink,
        "brown noise": brown,
        "rumble": rumble + 0.01 * pink,
        "fan": fan,
        "fan with a whine": fan + 0.5 * mains(count, 870, [1, 0.3], rng),
        "telephone line": signal.sosfilt(telephone, pink),
        "hum": hum + 0.001 * white,
        "hum in a room": hum + 0.3 * pink,
        "transformer in a room": mains(count, hertz, [0, 1, 0, 0.5], rng) + 0.4 * brown,
        "buzz": buzz + 0.001 * white,
        "buzz in a room": buzz + 0.3 * pink,
        "buzz on a telephone line": signal.sosfilt(telephone, buzz + 0.1 * white),
    }
    return {name: _recorded(sound) for name, sound in sounds.items()}


def _unit(sound):
    return sound / sound.std()


def _recorded(sound):
    return (0.3 * sound / np.abs(sound).max()).astype(np.float32)
