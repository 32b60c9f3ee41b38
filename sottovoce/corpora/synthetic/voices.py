"""A source-filter voice that babbles: glottal pulses and breath, shaped by moving formants.

Traits (pitch, vocal tract, habits) stay with a speaker. States move the voice in the directions reported
for real speech: agitation is higher, wider, faster and more pressed; depression is flatter, slower and
breathier, with longer pauses. The sizes of these effects are invented.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.corpora.cohort import Sex

_HOP = 160
_FRAME = 2 * _HOP
_FRAMES_A_SECOND = SAMPLE_RATE // _HOP
_HERTZ = np.fft.rfftfreq(_FRAME, 1 / SAMPLE_RATE).astype(np.float32)
_WINDOW = np.sqrt(np.hanning(_FRAME + 1)[:-1]).astype(np.float32)

# A sound is three formants in Hz, then how much voicing and hiss it has, the hiss's pitch, and its seconds.
_VOWELS = np.array(
    [
        (*formants, 1, 0, 4000, 0.13)
        for formants in [
            (290, 2250, 2950),
            (400, 1950, 2550),
            (530, 1800, 2480),
            (670, 1700, 2400),
            (730, 1150, 2450),
            (570, 880, 2400),
            (440, 1050, 2250),
            (320, 900, 2250),
            (620, 1250, 2400),
            (490, 1350, 1750),
        ]
    ]
)
_CONSONANTS = np.array(
    [
        (260, 1000, 2200, 0.40, 0.00, 4000, 0.07),  # m
        (260, 1600, 2600, 0.40, 0.00, 4000, 0.06),  # n
        (350, 1150, 2800, 0.55, 0.00, 4000, 0.06),  # l
        (310, 700, 2200, 0.50, 0.00, 4000, 0.06),  # w
        (330, 1150, 1600, 0.55, 0.00, 4000, 0.06),  # r
        (200, 900, 2100, 0.08, 0.05, 1200, 0.06),  # b
        (200, 1700, 2600, 0.08, 0.15, 3800, 0.05),  # d
        (300, 1600, 2600, 0.00, 1.00, 6000, 0.10),  # s
        (300, 1850, 2700, 0.00, 0.90, 3300, 0.09),  # sh
        (300, 1750, 2600, 0.00, 0.30, 4200, 0.07),  # t
        (300, 2000, 2500, 0.00, 0.25, 2200, 0.07),  # k
    ]
)
_PAUSE = np.array((500, 1500, 2500, 0, 0, 4000, 0.0))
_BANDWIDTHS = (80, 110, 160, 220, 280)


@dataclass(frozen=True, kw_only=True)
class Voice:
    """What stays the same about a speaker."""

    sex: Sex
    age: float
    pitch_hz: float
    formant_scales: tuple[float, ...]  # the vocal tract: a shorter one has higher formants
    tempo: float
    liveliness: float
    effort: float
    breathiness: float


@dataclass(frozen=True, kw_only=True)
class State:
    """How a speaker is on the day."""

    agitation: float = 0.0  # 0 to 4
    depression: float = 0.0  # 0 to 1


def random_voice(rng: np.random.Generator, sex: Sex | None = None, age: float | None = None) -> Voice:
    """Draw a speaker. With age, women's pitch falls, men's rises, and speech slows."""
    sex = sex or ("female" if rng.random() < 0.5 else "male")
    age = float(rng.integers(19, 80)) if age is None else age
    pitch, tract, drift = (200, 1.15, -0.002) if sex == "female" else (115, 1.0, 0.0015)
    return Voice(
        sex=sex,
        age=age,
        pitch_hz=pitch * float(np.exp(rng.normal(drift * (age - 45), 0.1))),
        formant_scales=tuple(tract * np.exp(rng.normal(0, 0.035) + rng.normal(0, 0.02, len(_BANDWIDTHS)))),
        tempo=float(np.exp(rng.normal(-0.002 * (age - 45), 0.06))),
        liveliness=float(np.exp(rng.normal(0, 0.15))),
        effort=float(rng.normal(0, 0.12)),
        breathiness=float(np.exp(rng.normal(0.005 * (age - 45), 0.25))),
    )


def speak(voice: Voice, state: State, seconds: float, rng: np.random.Generator) -> Floats:
    """Return ``seconds`` of 16 kHz speech in a quiet room, at a random microphone gain."""
    count = round(seconds * SAMPLE_RATE)
    agitation, depression = state.agitation / 4, state.depression
    sounds, accents = _phrases(voice, state, count // _HOP + 3, rng)
    swing = 0.09 * voice.liveliness * (1 + 0.9 * agitation) * (1 - 0.65 * depression)
    pitch = voice.pitch_hz * np.exp(0.35 * agitation - 0.08 * depression + swing * accents)
    effort = voice.effort + rng.normal(0, 0.06) + agitation - 0.6 * depression
    breath = 0.04 * voice.breathiness * (1 + 2 * depression) * (1 - 0.4 * agitation)

    noise = _spectra(rng.standard_normal((len(sounds) + 1) * _HOP, dtype=np.float32))
    loudness = np.exp(2 * swing * accents).astype(np.float32)[:, None]
    glottis = _spectra(_pulses(pitch, rng)) + noise * (breath * _HERTZ / 1500).astype(np.float32)
    voiced = glottis * (_vocal_tract(sounds, voice, effort) * sounds[:, 3:4] * loudness)
    hiss = 0.3 * sounds[:, 4:5] / (1 + ((_HERTZ - sounds[:, 5:6]) / 1100) ** 4)
    speech = _overlapped(voiced + noise * hiss)[_HOP : _HOP + count]
    speech /= max(float(np.abs(speech).max()), 1e-6)
    speech += room_noise(count, rng) * np.float32(10 ** rng.uniform(-0.3, 0.3))
    return speech * np.float32(rng.uniform(0.15, 0.8))


def room_noise(count: int, rng: np.random.Generator) -> Floats:
    """Return a quiet room's hiss, about 60 dB under full scale."""
    return rng.standard_normal(count, dtype=np.float32) * np.float32(1e-3)


def _phrases(
    voice: Voice, state: State, frames: int, rng: np.random.Generator
) -> tuple[Floats, NDArray[np.float64]]:
    """Return the sound of each frame, and its pitch accent in units of the speaker's range."""
    agitation, depression = state.agitation / 4, state.depression
    tempo = voice.tempo * (1 + 0.3 * agitation) * (1 - 0.25 * depression)
    pause = 0.22 * (1 + 1.5 * depression) * (1 - 0.4 * agitation)
    sounds, lengths, accents = [_PAUSE], [8], [0.0]
    while sum(lengths) < frames:
        syllables = int(rng.integers(6, 13) * (1 - 0.3 * depression))
        for fall in np.linspace(0.8, -1.2, syllables):
            accent = fall + rng.normal()
            for sound in (_CONSONANTS[rng.integers(len(_CONSONANTS))], _VOWELS[rng.integers(len(_VOWELS))]):
                sounds.append(sound)
                lengths.append(max(3, round(sound[6] * rng.uniform(0.65, 1.45) / tempo * _FRAMES_A_SECOND)))
                accents.append(accent)
        sounds.append(_PAUSE)
        lengths.append(round(pause * rng.uniform(0.6, 1.4) * _FRAMES_A_SECOND))
        accents.append(0.0)
    held = np.repeat(sounds, lengths, axis=0)[:frames].T
    gliding = [_smoothed(track, 7 if index < 3 else 3) for index, track in enumerate(held[:6])]
    return np.stack(gliding, axis=1).astype(np.float32), _smoothed(np.repeat(accents, lengths)[:frames], 21)


def _smoothed(track: NDArray[np.float64], frames: int) -> NDArray[np.float64]:
    kernel = np.hanning(frames + 2)[1:-1]
    return np.convolve(np.pad(track, frames // 2, mode="edge"), kernel / kernel.sum(), mode="valid")


def _pulses(pitch: NDArray[np.float64], rng: np.random.Generator) -> Floats:
    """Return a pulse a glottal cycle, with a little jitter, each shared between its two nearest samples."""
    count = (len(pitch) + 1) * _HOP
    steps = pitch * (1 + rng.normal(0, 0.008, len(pitch))) / _FRAMES_A_SECOND
    cycles = np.concatenate([[0], np.cumsum(steps)])
    times = np.interp(np.arange(1, cycles[-1]), cycles, np.arange(len(cycles)) * _HOP + _HOP // 2)
    whole, height = times.astype(int), np.sqrt(SAMPLE_RATE / pitch.mean())
    pulses = np.zeros(count, np.float32)
    pulses[whole], pulses[whole + 1] = height * (1 - times % 1), height * (times % 1)
    return pulses


def _vocal_tract(sounds: Floats, voice: Voice, effort: float) -> NDArray[np.complex64]:
    """Return each frame's response: five resonances in a row, under a tilt that effort flattens."""
    opening = np.array([1 + 0.12 * effort, 1, 1], np.float32)
    upper = np.broadcast_to(np.array((3400, 4400), np.float32), (len(sounds), 2))
    formants = np.hstack([sounds[:, :3] * opening, upper]) * np.array(voice.formant_scales, np.float32)
    damping = np.ones((len(sounds), len(_HERTZ)), np.complex64)
    for formant, bandwidth in zip(formants.T, _BANDWIDTHS, strict=True):
        ratio = _HERTZ / formant[:, None]
        damping *= 1 - ratio**2 + 1j * (ratio * (bandwidth / formant[:, None]))
    higher_poles = 1 + (_HERTZ / (3500 * voice.formant_scales[-1])) ** 7
    fundamental = 1 + 3 * np.exp(-1.5 * effort) / (1 + (_HERTZ / 300) ** 4)  # a lax voice has more of it
    tilt = fundamental * (1 + (_HERTZ / 400) ** 2) ** (-0.5 + 0.25 * effort) * _HERTZ / (_HERTZ + 80)
    return ((tilt * higher_poles).astype(np.float32) / damping).astype(np.complex64)


def _spectra(samples: Floats) -> NDArray[np.complex64]:
    frames = np.lib.stride_tricks.sliding_window_view(samples, _FRAME)[::_HOP]
    return np.fft.rfft(frames * _WINDOW).astype(np.complex64, copy=False)


def _overlapped(spectra: NDArray[np.complex64]) -> Floats:
    frames = np.fft.irfft(spectra) * _WINDOW
    frames[1:, :_HOP] += frames[:-1, _HOP:]
    return frames[:, :_HOP].astype(np.float32).reshape(-1)
