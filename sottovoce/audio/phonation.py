"""Finding a person's held vowel, however disordered, among silence, mains hum and room noise.

A voice has a source and a filter, and evidence of either is enough. The vocal folds give a pitch that wavers
more than a machine's. The vocal tract gives formants to whatever passes through it, even breath. Severe
hoarseness and aphonia destroy the first and leave the second, so a test of pitch alone would drop the sickest
people. Neither test needs the sound to start or stop, because clinical vowels are often cut to their middle.

The tests are generous: a noise that passes costs one meaningless score, and a voice that fails costs a
patient their place in the study.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.audio.silero import CHUNK_SAMPLES

_Flags = NDArray[np.bool_]
_Numbers = NDArray[np.float64]

_HELD_CHUNKS = 15  # 0.48 s
_LOWEST_HERTZ = 65
_FALSETTO_HERTZ = 420
_HIGHEST_HERTZ = 800
_PERIODIC = 0.33
_MAINS_HERTZ = (50, 60)
_HIGHEST_HUM_HERTZ = 400
# How far a spectral line, and a pitch, may be from a harmonic of the mains, as a share of it.
_LINE_TOLERANCE = 0.005
_PITCH_TOLERANCE = 0.012
# Waver is the pitch's median departure from its median, as a share of it.
_MACHINE_WAVER = 0.0005
_MOST_WAVER = 0.05
# Purity is the share of the power that lies in one spectral peak.
_WHINE_PURITY = 0.9
_TONE_PURITY = 0.995
_QUIETEST = 1e-3  # of the block's loudest chunk, in power

_SPECTRUM_SAMPLES = 4096  # 0.26 s, which is long enough to part the harmonics of the mains
_FINE_HERTZ = np.fft.rfftfreq(_SPECTRUM_SAMPLES, 1 / SAMPLE_RATE)
_ENVELOPE_CHUNKS = 9  # 0.29 s
_BAND_CENTRES = 300 * 2 ** (np.arange(29) / 8)  # up to 3.4 kHz, so that a telephone's band is enough
_BAND_HALF_WIDTHS = np.maximum(75, 0.09 * _BAND_CENTRES)
# The envelope's RMS departure from a polynomial of degree 2, and of degree 4. Chance alone gives about 0.6.
_BROAD_RIPPLE_DB = 2.0
_NARROW_RIPPLE_DB = 1.3
# The noise's share of the power. Under the first, the envelope is only what leaks from harmonics.
# Over the second, there are no harmonics to speak of.
_LEAST_NOISE_SHARE = 0.01
_MOSTLY_NOISE_SHARE = 0.25
_FAINTEST_NOISE = 1e-5  # of the spectrum's peak; a codec's or a converter's errors lie lower
_LEAST_EVENNESS = 0.25  # the median power of some chunks, over their mean
_QUIETEST_HELD = 0.01  # of the block's loudest held sound, in power


def held_vowel(block: Floats) -> _Flags:
    """Say whether each 32 ms chunk is part of a sustained sound that a person could have made."""
    spectra = _fine_spectra(block)
    noise, total = _band_powers(spectra)

    # Room noise makes a low hum's pitch waver like a voice's, but a voice has harmonics in most bands too.
    typical_share = _running_median(np.median(noise / total, axis=1), _ENVELOPE_CHUNKS)
    hum = _peaks_on_mains(spectra) & (typical_share > _MOSTLY_NOISE_SHARE)

    overall_share = _running_median(noise.sum(axis=1) / total.sum(axis=1), _ENVELOPE_CHUNKS)
    has_noise = overall_share > _LEAST_NOISE_SHARE
    has_noise &= noise.max(axis=1) > _FAINTEST_NOISE * spectra.max(axis=1)
    return (steady_pitch(block) & ~hum) | (has_noise & _has_formants(noise) & _is_sustained(block))


def steady_pitch(block: Floats) -> _Flags:
    """Say whether each chunk lies in half a second of steady pitch that is a voice's and not a machine's.

    Mains hum and tones are periodic too, but their pitch wavers far less than anyone can hold a note.
    """
    strength, pitch, purity, level = pitch_track(block)
    usual = _running_median(pitch, _HELD_CHUNKS)
    waver = _running_median(np.abs(pitch / usual - 1), _HELD_CHUNKS)
    # Noise makes any pitch seem to waver, so a weak pitch must waver more.
    rigid = waver * _running_median(strength, _HELD_CHUNKS) ** 2 < _MACHINE_WAVER
    buzz = rigid & (_off_mains(usual) < _PITCH_TOLERANCE)
    whine = rigid & ((purity > _WHINE_PURITY) | (usual > _FALSETTO_HERTZ))
    machine = buzz | whine | (purity > _TONE_PURITY)
    audible = level > level.max() * _QUIETEST
    in_range = (usual > _LOWEST_HERTZ) & (usual < _HIGHEST_HERTZ)
    voice = audible & in_range & (strength > _PERIODIC) & (waver < _MOST_WAVER) & ~machine
    return audible & (_running_median(voice, _HELD_CHUNKS) > 0.5)


def pitch_track(block: Floats, chunks: NDArray[np.int64] | None = None) -> tuple[_Numbers, ...]:
    """Return each chunk's periodicity (about 0 to 1), pitch in hertz, share of power in one peak, and power.

    It is Boersma's autocorrelation method, on magnitudes so that a strong formant is not taken for the pitch.
    ``chunks`` limits it to some of them.
    """
    taper = np.hanning(2 * CHUNK_SAMPLES)
    size = 2 * len(taper)
    lags = np.arange(SAMPLE_RATE // 1200, SAMPLE_RATE // 47)
    hertz = np.fft.rfftfreq(size, 1 / SAMPLE_RATE)
    frames = _frames(block, len(taper))
    frames = frames if chunks is None else frames[chunks]
    magnitude = np.abs(np.fft.rfft(frames * taper, size)) * ((hertz > 40) & (hertz < 3500)) + 1e-15
    correlation = np.fft.irfft(magnitude)[:, : lags[-1] + 2]
    correlation /= np.fft.irfft(np.abs(np.fft.rfft(taper, size)) ** 2)[: lags[-1] + 2]
    before, here, after = (correlation[:, lags + step] / correlation[:, :1] for step in (-1, 0, 1))
    # Every multiple of the period is a peak too, so a longer lag must do a little better.
    best = np.where((here > before) & (here >= after), here - 0.04 * np.log2(lags), -9).argmax(axis=1)
    before, here, after = (values[np.arange(len(best)), best] for values in (before, here, after))
    pitch = SAMPLE_RATE / (lags[best] + _vertex(before, here, after))
    power = magnitude**2
    in_peak = np.sum(power, axis=1, where=np.abs(hertz - hertz[power.argmax(axis=1), None]) < 50)
    return here, pitch, in_peak / power.sum(axis=1), power.sum(axis=1)


def _off_mains(hertz: _Numbers) -> _Numbers:
    """Return how far each frequency is from the nearest harmonic of the mains, as a share of that."""
    ratios = hertz[:, None] / _MAINS_HERTZ
    harmonics = np.maximum(np.round(ratios), 1)
    return np.abs(ratios / harmonics - 1).min(axis=1)


def _peaks_on_mains(spectra: _Numbers) -> _Flags:
    """Say whether the strongest line around each chunk stays on a low harmonic of the mains."""
    level = np.log(spectra)
    lowest = int(np.searchsorted(_FINE_HERTZ, _LOWEST_HERTZ))
    peak = lowest + level[:, lowest:-1].argmax(axis=1)
    before, here, after = (level[np.arange(len(peak)), peak + step] for step in (-1, 0, 1))
    hertz = (peak + _vertex(before, here, after)) * _FINE_HERTZ[1]
    on_mains = (hertz < _HIGHEST_HUM_HERTZ) & (_off_mains(hertz) < _LINE_TOLERANCE)
    return _running_median(on_mains, _HELD_CHUNKS) > 0.5


def _vertex(before: _Numbers, here: _Numbers, after: _Numbers) -> _Numbers:
    """Return how far from the middle of three points the top of a parabola through them lies."""
    return np.clip((before - after) / np.minimum(2 * (before - 2 * here + after), -1e-9), -0.5, 0.5)


def _fine_spectra(block: Floats) -> _Numbers:
    """Return the power spectrum around each chunk, as (chunks, bins).

    Frames are kept inside the block, because a cut would smear the lines of a hum into noise.
    """
    length = min(_SPECTRUM_SAMPLES, len(block))
    centres = np.arange(0, len(block), CHUNK_SAMPLES) + CHUNK_SAMPLES // 2
    starts = np.clip(centres - length // 2, 0, len(block) - length)
    frames = sliding_window_view(block / (np.abs(block).max() or 1), length)[starts]
    return np.abs(np.fft.rfft(frames * np.hanning(length), _SPECTRUM_SAMPLES)) ** 2 + 1e-20


def _band_powers(spectra: _Numbers) -> tuple[_Numbers, _Numbers]:
    """Return each band's median power, which passes over harmonics, and its mean, as (chunks, bands)."""
    members = np.abs(_FINE_HERTZ - _BAND_CENTRES[:, None]) < _BAND_HALF_WIDTHS[:, None]
    bands = [spectra[:, bins] for bins in members]
    medians = np.column_stack([np.median(band, axis=1) for band in bands])
    means = np.column_stack([band.mean(axis=1) for band in bands])
    return medians, means


def _has_formants(noise: _Numbers) -> _Flags:
    """Say whether the noise around each chunk has been shaped by resonances, given its power in each band.

    In decibels against octaves, most hiss, rumble and fan noise is close to a parabola. Steeply filtered
    noise is not, but is still too smooth to have formants, and a quartic follows it.
    """
    envelope = _running_windows(10 * np.log10(noise), _ENVELOPE_CHUNKS).mean(axis=-1)
    return (_ripple_db(envelope, 2) > _BROAD_RIPPLE_DB) & (_ripple_db(envelope, 4) > _NARROW_RIPPLE_DB)


def _ripple_db(envelope: _Numbers, degree: int) -> _Numbers:
    """Return how far each chunk's envelope is from the nearest polynomial in octaves."""
    curves = np.vander(np.log2(_BAND_CENTRES / 1000), degree + 1)
    smooth = envelope @ (curves @ np.linalg.pinv(curves))
    return (envelope - smooth).std(axis=1)


def _is_sustained(block: Floats) -> _Flags:
    """Say whether each chunk is in a lasting sound, unlike a knock, and is no pause beside a louder one."""
    # Taking differences weakens rumble, which could otherwise hide where a quiet voice starts and stops.
    level = np.diff(_frames(block, CHUNK_SAMPLES), axis=1).var(axis=1)
    around = _running_windows(level, _ENVELOPE_CHUNKS)
    held = np.median(around, axis=-1)
    return (held > _LEAST_EVENNESS * around.mean(axis=-1)) & (held > _QUIETEST_HELD * held.max())


def _frames(block: Floats, samples: int) -> Floats:
    """Return a frame of this length centred on each chunk, scaled so that gain changes nothing."""
    margin = (samples - CHUNK_SAMPLES) // 2
    scaled = block / (np.abs(block).max() or 1)
    padded = np.pad(scaled, (margin, margin + -len(block) % CHUNK_SAMPLES))
    return sliding_window_view(padded, samples)[::CHUNK_SAMPLES]


def _running_windows(values: np.ndarray, chunks: int) -> np.ndarray:
    """Return the values around each chunk, along a new last axis."""
    margins = [(chunks // 2, chunks // 2)] + [(0, 0)] * (values.ndim - 1)
    return sliding_window_view(np.pad(values, margins, "reflect"), chunks, axis=0)


def _running_median(values: np.ndarray, chunks: int) -> _Numbers:
    return np.median(_running_windows(values, chunks), axis=-1)
