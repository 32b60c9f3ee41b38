"""The 23 prosodic features of MP-IB's forest baseline.

They are taken from log-mel frames, which is all that some corpora release. So jitter and shimmer are from
one frame to the next, where the usual definitions go from one glottal cycle to the next.
"""

import numpy as np
from scipy.fft import dct
from scipy.signal import find_peaks

from sottovoce.audio.features import Features
from sottovoce.audio.frontend import SAMPLE_RATE, FrontEnd, mel_bank
from sottovoce.evaluation.metrics import Numbers

_HIGHEST_HERTZ = 400  # the lowest is set by the frame: 80 Hz for the default
_SYLLABLE_DB = 3.0
_CEPSTRA = 13


def prosody(features: Features, front_end: FrontEnd) -> Numbers:
    """Return pitch and energy (mean, deviation, range), rate, jitter, shimmer, HNR and 13 cepstral means."""
    decibels = features.frames[features.voiced].astype(np.float64)
    power = 10 ** (decibels / 10)
    energy = 10 * np.log10(power.sum(axis=1))
    pitch, clarity = pitch_of(power, front_end)
    pitch = pitch[clarity >= np.median(clarity)]
    syllables = len(find_peaks(energy, prominence=_SYLLABLE_DB)[0])
    return np.array(
        [
            *(summary(track) for track in (pitch, energy) for summary in (np.mean, np.std, np.ptp)),
            syllables / (len(energy) * front_end.hop_seconds),
            np.abs(np.diff(pitch, prepend=pitch[0])).mean() / pitch.mean(),
            np.abs(np.diff(energy, prepend=energy[0])).mean(),
            10 * np.log10(clarity / (1 - clarity)).mean(),
            *dct(decibels.mean(axis=0), norm="ortho")[1 : _CEPSTRA + 1],
        ]
    )


def pitch_of(power: Numbers, front_end: FrontEnd) -> tuple[Numbers, Numbers]:
    """Return each frame's pitch in hertz, and how periodic it is from 0 to 1, by autocorrelation."""
    bank = mel_bank(front_end.fft_samples, front_end.mels)
    correlation = np.fft.irfft(power / bank.sum(axis=0).clip(min=1e-3) @ bank.T)
    lags = np.arange(SAMPLE_RATE // _HIGHEST_HERTZ, front_end.fft_samples // 2)
    likeness = correlation[:, lags] / correlation[:, :1]
    return SAMPLE_RATE / lags[likeness.argmax(axis=1)], likeness.max(axis=1).clip(0.01, 0.99)
