"""The 23 prosodic features of MP-IB's forest baseline.

They are taken from log-mel frames, which is all that some corpora release. So jitter and shimmer are from
one frame to the next, where the usual definitions go from one glottal cycle to the next.
"""

from functools import cache

import numpy as np
from scipy.fft import dct
from scipy.signal import find_peaks

from sottovoce.audio.features import Features
from sottovoce.audio.frontend import SAMPLE_RATE, FrontEnd, mel_bank
from sottovoce.evaluation.metadata import Rows
from sottovoce.evaluation.metrics import Numbers

_HIGHEST_HERTZ = 400  # the lowest is set by the frame: 80 Hz for the default
_RESOLVED_HERTZ = (50, 1000)  # higher up, mel bands are too wide to part harmonics
_OCTAVE_COST = 1 / 3000  # for each sample of lag, so that one period beats two
_SYLLABLE_DB = 3.0
_CEPSTRA = 13


def prosody(features: Features, front_end: FrontEnd) -> Numbers:
    """Return pitch and energy (mean, deviation, range), rate, jitter, shimmer, HNR and 13 cepstral means."""
    decibels = features.frames[features.voiced].astype(np.float64)
    power = 10 ** (decibels / 10)
    energy = 10 * np.log10(power.sum(axis=1))
    pitch, clarity = pitch_of(power, front_end)
    pitch = pitch[energy >= np.median(energy)]  # the louder frames are the vowels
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
    """Return each frame's pitch in hertz, and how periodic it is from 0 to 1.

    It is the peak of the low band's autocorrelation, once the window's own has been divided out.
    """
    unmel, lags, taper = _constants(front_end)
    correlation = np.fft.irfft((power @ unmel).clip(min=0))
    likeness = correlation[:, lags] / correlation[:, :1].clip(min=1e-30) / taper
    best = (likeness * (1 - lags * _OCTAVE_COST)).argmax(axis=1)
    return SAMPLE_RATE / lags[best], likeness.max(axis=1).clip(0.01, 0.99)


@cache
def _constants(front_end: FrontEnd) -> tuple[Numbers, Rows, Numbers]:
    size = front_end.fft_samples
    hertz, (low, high) = np.fft.rfftfreq(size, 1 / SAMPLE_RATE), _RESOLVED_HERTZ
    unmel = np.linalg.pinv(mel_bank(size, front_end.mels), 1e-3) * ((low < hertz) & (hertz < high))
    window = np.fft.irfft(np.abs(np.fft.rfft(np.hanning(front_end.hann_samples), size)) ** 2)
    lags = np.arange(SAMPLE_RATE // _HIGHEST_HERTZ, size // 2)
    return unmel, lags, window[lags] / window[0]
