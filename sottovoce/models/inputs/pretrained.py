"""A frozen pretrained encoder as an input: it runs on each window once, and the cache keeps what it gave."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio.cache import CacheEntry, FeatureCache
from sottovoce.audio.frontend import Floats, FrontEnd
from sottovoce.audio.sources import Source
from sottovoce.audio.windows import window_starts
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.inputs.base import Input
from sottovoce.models.inputs.networks import Description, load_network, pooled_states
from sottovoce.models.inputs.projection import Projection, refuse_if_unsuited
from sottovoce.runtime.bundle import PretrainedEncoder

STEPS = 4  # of each window, for the objectives that look within one
_WINDOWS_AT_ONCE = 8


class Pretrained(Input):
    """Row t holds the steps of the window that starts at frame t, and zeros where none does.

    The network gets each window alone, at a fixed level. So microphone gain changes nothing, and neither
    does where in a recording the window lies, which a network with a position code would otherwise show.
    """

    needs_waveform = is_slow = True
    columns = STEPS * WIDTH

    def __init__(self, front_end: FrontEnd, model: Description, layer: int, projection: Projection) -> None:
        self.stored = PretrainedEncoder(
            name=model.name, sha256=model.sha256, layer=layer, projection=projection
        )
        self._front_end, self._network = front_end, load_network(model, layer)
        self._length = front_end.window_frames * front_end.hop_samples
        refuse_if_unsuited(projection, self._network, model.name)
        axes = hashlib.sha256(projection["mean"].tobytes() + projection["matrix"].tobytes()).hexdigest()
        self._identity = f"pretrained 1 {model.identity} {layer} {self._length} {axes}"

    def frames(self, source: Source, entry: CacheEntry, cache: FeatureCache) -> np.ndarray:
        """Return (T, 512). The cache holds only the rows in use, a kilobyte a window."""
        voiced = entry.load().voiced
        starts = window_starts(voiced, self._front_end)
        name = f"{self._identity} {hashlib.sha256(starts.tobytes()).hexdigest()}"
        return self._spread(cache.derived(entry, name, lambda: self._steps(source, starts)), starts, voiced)

    def uncached(self, source: Source, voiced: NDArray[np.bool_]) -> np.ndarray:
        """Return what ``frames`` does, and store nothing."""
        starts = window_starts(voiced, self._front_end)
        return self._spread(self._steps(source, starts), starts, voiced)

    def level(self, windows: np.ndarray) -> np.ndarray:
        """Return (windows, 4, 128): each window's steps, which are on the model's scale already."""
        return windows[:, 0].reshape(-1, STEPS, WIDTH).copy()

    def encoded(self, samples: Floats) -> Floats:
        """Turn (windows, samples) into (windows, 4, 128)."""
        projection = self.stored.projection
        return (pooled_states(self._network, samples, STEPS) - projection["mean"]) @ projection["matrix"]

    def _steps(self, source: Source, starts: NDArray[np.int64]) -> np.ndarray:
        windows = _cut(source.samples(), starts * self._front_end.hop_samples, self._length)
        parts = [np.empty((0, STEPS, WIDTH), np.float32)]
        while some := list(islice(windows, _WINDOWS_AT_ONCE)):
            parts.append(self.encoded(np.array(some)))
        return np.concatenate(parts).reshape(-1, self.columns).astype(np.float16)

    def _spread(self, steps: np.ndarray, starts: NDArray[np.int64], voiced: NDArray[np.bool_]) -> np.ndarray:
        rows = np.zeros((len(voiced), self.columns), np.float16)
        rows[starts] = steps
        rows.flags.writeable = False
        return rows


def _cut(blocks: Iterable[Floats], firsts: NDArray[np.int64], length: int) -> Iterator[Floats]:
    """Yield windows of a stream, holding little more than one. A short one is repeated, as log-mels are."""
    stream, held, position = iter(blocks), np.empty(0, np.float32), 0
    for first in firsts.tolist():
        while position + len(held) < first + length and (block := next(stream, None)) is not None:
            passed = min(first - position, len(held))
            held, position = np.concatenate([held[passed:], block]), position + passed
        yield np.resize(held[first - position :][:length], length)
