"""Clipping, telephone bandwidth and noise: faults that move a score, and that often differ by site."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sottovoce.audio import vad
from sottovoce.audio.frontend import SAMPLE_RATE, Floats, FrontEnd, fixed_blocks, power_spectrogram
from sottovoce.audio.phonation import steady_pitch
from sottovoce.audio.sources import Source

_FRAMING = FrontEnd(
    fft_samples=vad.FFT_SAMPLES, hop_samples=vad.HOP_SAMPLES
)  # as stored spectrograms have it
_HERTZ = np.fft.rfftfreq(vad.FFT_SAMPLES, 1 / SAMPLE_RATE)
_VOICE_BAND = (_HERTZ > 100) & (_HERTZ < 4000)
_UNDER_EDGE, _OVER_EDGE = (_HERTZ > 2300) & (_HERTZ < 3300), (_HERTZ > 4600) & (_HERTZ < 7000)
_FRAMES_AVERAGED = 5

_MOST_CLIPPED = 0.005
_TELEPHONE_DROP_DB = 30.0
_LEAST_SNR_DB = 8.0


@dataclass(frozen=True, kw_only=True)
class Quality:
    """How well a recording was made. A figure is ``None`` where it cannot be told."""

    clipped: float | None  # the share of samples that lie against a ceiling
    drop_db: float  # how far the spectrum falls across 4 kHz, where a telephone's band ends
    snr_db: float | None  # the sound against its pauses; a held vowel has none
    notes: tuple[str, ...] = ()  # what the decoder mended or passed over, a sentence each

    @property
    def faults(self) -> dict[str, str]:
        """A sentence for each of ``clipped``, ``telephone`` and ``noisy`` that holds."""
        faults = {}
        if self.clipped and self.clipped > _MOST_CLIPPED:
            faults["clipped"] = f"it is clipped ({self.clipped:.1%} of its samples). Record with less gain."
        if self.drop_db > _TELEPHONE_DROP_DB:
            faults["telephone"] = (
                "it has a telephone's narrow bandwidth, with nothing above 4 kHz. Record at 16 kHz or more."
            )
        if self.snr_db is not None and self.snr_db < _LEAST_SNR_DB:
            faults["noisy"] = (
                f"it is very noisy (an SNR of about {self.snr_db:.0f} dB). Record in a quieter room."
            )
        return faults


class QualityMeter:
    """Measures a source while it is read for another purpose, so that it is decoded once."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._notes: set[str] = set()
        self._spectrum = np.zeros(len(_HERTZ))
        self._levels: list[np.ndarray] = []
        self._count = self._clipped = self._held = 0

    def blocks(self) -> Iterator[Floats]:
        """Yield the source's ``samples()`` in blocks of 5.12 s or, if it has no waveform, its ``power()``."""
        if not self._source.has_waveform:
            yield (power := self._source.power())
            self._add(power)
            return
        for block in fixed_blocks(self._source.samples_noting(self._notes), vad.BLOCK_SAMPLES):
            self._add(power_spectrogram(block, _FRAMING))
            self._count += len(block)
            ordered = np.sort(block)
            clipped = _against_ceiling(ordered) + _against_ceiling(-ordered[::-1])
            snr_db = _snr_db(self._levels[-1])
            # A held vowel has no pauses, and its even crests pile up too.
            if (clipped or (snr_db or math.inf) < 2 * _LEAST_SNR_DB) and steady_pitch(block).mean() > 0.6:
                self._held += len(block)
                flat = np.abs(block) >= min(0.995 * np.abs(block).max(), 0.98)
                clipped = min(clipped, int(flat.sum()))
            self._clipped += clipped
            yield block

    def quality(self) -> Quality:
        """Return the result, once ``blocks`` has run to its end."""
        under, over = (self._spectrum[band].mean() + 1e-30 for band in (_UNDER_EDGE, _OVER_EDGE))
        return Quality(
            clipped=self._clipped / self._count if self._count else None,
            drop_db=float(10 * np.log10(under / over)),
            snr_db=None if self._held > 0.4 * self._count else _snr_db(np.concatenate(self._levels)),
            notes=tuple(sorted(self._notes)),
        )

    def _add(self, power: Floats) -> None:
        self._spectrum += power.sum(axis=0, dtype=np.float64)
        whole = power[: len(power) // _FRAMES_AVERAGED * _FRAMES_AVERAGED, _VOICE_BAND]
        self._levels.append(whole.sum(axis=1, dtype=np.float64).reshape(-1, _FRAMES_AVERAGED).mean(axis=1))


def _against_ceiling(ordered: Floats) -> int:
    """Count the sorted samples that pile up at the top, at whatever gain. In a clean voice they thin out.

    Resampling and lossy codecs blur a flat top, so this looks for a pile and not for equal values.
    """
    top = float(ordered[round(0.999 * (len(ordered) - 1))])
    if not top > 0:
        return 0
    edges = np.linspace(0.4 * top, 1.0001 * top, 13, dtype=np.float32)
    counts = np.diff(np.searchsorted(ordered, edges))
    fewest = np.minimum.accumulate(counts)  # it is 0 in a recording so faint that it has few values
    return int((counts - fewest).sum()) if ((counts > 2.5 * fewest + 25) & (fewest > 0)).any() else 0


def _snr_db(levels: np.ndarray) -> float | None:
    """Take the quietest tenths of a second for noise, and those well above them for sound plus noise."""
    levels = levels[levels > levels.max(initial=0) * 1e-10]  # digital silence says nothing of the noise
    if len(levels) < 10:
        return None
    noise = np.percentile(levels, 5)
    active = levels[levels >= min(2 * noise, levels.max())]
    return float(10 * np.log10(max(active.mean() / noise - 1, 0.1)))
