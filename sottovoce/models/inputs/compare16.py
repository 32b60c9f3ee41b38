"""openSMILE's 65 frame-level ComParE 2016 descriptors and their deltas. Its licence bars commercial use."""

from collections.abc import Iterable

import numpy as np

from sottovoce.audio.frontend import SAMPLE_RATE, Floats, FrontEnd
from sottovoce.audio.sources import Source
from sottovoce.models.downloads import optional_module
from sottovoce.models.inputs.waveform import WaveformInput, nearest_rows

COLUMNS = 130
_STRIDE = 160
_PADDING = (160, 1600)  # centres row i on sample 160 i, and lets the 60 ms pitch frames reach the end
_PEAK = 0.9  # openSMILE reads 16-bit integers, which wrap round at 1
# The usual size in speech, to the nearest power of ten, of the descriptors whose size is not near 1.
_UNITS = {
    "F0final": 100.0,
    "jitter": 0.01,
    "shimmer": 0.1,
    "logHNR": 100.0,
    "RMSenergy": 0.1,
    "zcr": 0.1,
    "RollOff": 1e3,
    "Centroid": 1e3,
    "Variance": 1e6,
    "Skewness": 10.0,
    "Kurtosis": 100.0,
    "mfcc": 10.0,
}
_DELTA_UNIT = 0.25  # as a share of its descriptor's


class ComParE16(WaveformInput):
    """A recording is brought to a fixed peak before openSMILE gets it, which removes microphone gain."""

    def __init__(self, front_end: FrontEnd) -> None:
        opensmile = optional_module("opensmile", extra="compare16")
        self._smile = opensmile.Smile(
            opensmile.FeatureSet.ComParE_2016, opensmile.FeatureLevel.LowLevelDescriptors
        )
        units = np.array([_unit(name) for name in self._smile.feature_names], np.float32)
        self._units = np.concatenate([units, _DELTA_UNIT * units])
        super().__init__(front_end, columns=COLUMNS, identity=f"compare16 1 {opensmile.__version__}")

    def level(self, windows: np.ndarray) -> np.ndarray:
        """Put each column in its fixed unit, and compress the long tails."""
        return np.arcsinh(windows / self._units, dtype=np.float32)

    def _samples(self, source: Source) -> Iterable[Floats]:
        peak = max((float(np.abs(block).max(initial=0)) for block in source.samples()), default=0) or 1
        return (block / peak * _PEAK for block in source.samples())

    def _describe(self, samples: Floats, centres: np.ndarray) -> np.ndarray:
        descriptors = self._smile.process_signal(np.pad(samples, _PADDING), SAMPLE_RATE).to_numpy()
        return nearest_rows(np.hstack([descriptors, _deltas(descriptors)]), centres, _STRIDE)


def _unit(name: str) -> float:
    return next((unit for family, unit in _UNITS.items() if family in name), 1.0)


def _deltas(rows: np.ndarray) -> np.ndarray:
    """Return the slope over five rows. openSMILE's own voicing deltas shrink as a recording goes on."""
    padded = np.pad(rows, ((2, 2), (0, 0)), mode="edge")
    return (padded[3:-1] - padded[1:-3] + 2 * (padded[4:] - padded[:-4])) / 10
