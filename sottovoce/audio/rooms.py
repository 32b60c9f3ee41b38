"""Speech as a microphone across a noisy room would give it, worked out from its log-mel frames.

No waveform is needed, so a site that holds only spectrograms can use it too.
"""

import numpy as np

from sottovoce.audio.frontend import Floats, FrontEnd, mel_bank, mel_edges
from sottovoce.audio.windows import UNIT_DB, levelled

_DECAY_SECONDS = (0.25, 0.8)  # in which the echo falls by 60 dB
_ECHO_DB = (-3.0, 14.0)  # over the direct sound
_NOISE_DB = (-28.0, -7.0)  # over the voice
_SLOPE_DB = (-5.0, 1.0)  # of the noise, in an octave
_BUMP_DB = 4.0
_BUMPS = 8
_BINS_A_DEGREE = 1.5  # under a Hann window, neighbouring FFT bins vary together


def across_a_room(window: Floats, front_end: FrontEnd, rng: np.random.Generator) -> Floats:
    """Return a levelled window of (frames, mels) with the echo and the background noise of a random room."""
    direct = 10 ** (window.astype(np.float64) * UNIT_DB / 10)
    direct /= direct.max()
    bins = mel_bank(front_end.fft_samples, front_end.mels).sum(axis=0)
    echo = _echo(direct, front_end, rng)
    noise = _noise_spectrum(front_end, rng) * bins
    voice_power = (direct + echo).sum(axis=1).mean()
    noise *= voice_power / noise.sum() * 10 ** (rng.uniform(*_NOISE_DB) / 10)
    # Echo and noise have random phases, so a band's power varies about its mean, and a narrow band's most.
    mean = direct + echo + noise
    variance = (mean**2 - direct**2) / np.maximum(bins / _BINS_A_DEGREE, 1)
    power = rng.gamma(mean**2 / (variance + 1e-40), (variance + 1e-40) / (mean + 1e-20))
    return levelled(10 * np.log10(power + 1e-20)[None], front_end)[0]


def _echo(direct: np.ndarray, front_end: FrontEnd, rng: np.random.Generator) -> np.ndarray:
    """Return the mean power of an echo that decays exponentially."""
    kept = 10 ** (-6 * front_end.hop_seconds / rng.uniform(*_DECAY_SECONDS))
    strength = 10 ** (rng.uniform(*_ECHO_DB) / 10)
    lags = np.subtract.outer(np.arange(len(direct)), np.arange(len(direct)))
    response = np.tril(kept ** np.abs(lags)) * (1 - kept)
    return strength * response @ direct


def _noise_spectrum(front_end: FrontEnd, rng: np.random.Generator) -> np.ndarray:
    """Return each band's power density, with a random slope and random bumps."""
    octaves = np.log2(mel_edges(front_end.mels)[1:-1].clip(min=100))
    knots = np.linspace(octaves[0], octaves[-1], _BUMPS)
    decibels = np.interp(octaves, knots, rng.normal(0, _BUMP_DB, _BUMPS)) + rng.uniform(*_SLOPE_DB) * octaves
    return 10 ** (decibels / 10)
