"""What the inputs that read a waveform share: chunks, the log-mel's clock, and the cache."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import ClassVar

import numpy as np

from sottovoce.audio.cache import CacheEntry, FeatureCache
from sottovoce.audio.frontend import SAMPLE_RATE, Floats, FrontEnd, fixed_blocks
from sottovoce.audio.sources import Source
from sottovoce.models.inputs.base import Input

_CHUNK_SAMPLES = 20 * SAMPLE_RATE
_CONTEXT_SAMPLES = SAMPLE_RATE  # heard on each side of a chunk, so that its edges are like its middle


class WaveformInput(Input):
    """An input that is computed from the samples once, a chunk at a time, and then read from the cache."""

    needs_waveform = True
    stored_as: ClassVar[type[np.floating]] = np.float32

    def __init__(self, front_end: FrontEnd, *, columns: int, identity: str) -> None:
        """``identity`` must change whenever the same recording would give other numbers."""
        self.columns = columns
        self._hop = front_end.hop_samples
        self._identity = f"{identity} {_CHUNK_SAMPLES} {_CONTEXT_SAMPLES}"

    def frames(self, source: Source, entry: CacheEntry, cache: FeatureCache) -> np.ndarray:
        """Return (T, columns), read-only: one row for each log-mel frame of ``entry``, at the same time."""
        return cache.derived(entry, self._identity, lambda: self._compute(source, len(entry.load().frames)))

    @abstractmethod
    def _describe(self, samples: Floats, centres: np.ndarray) -> np.ndarray:
        """Return one row for each of these positions in the samples."""

    def _samples(self, source: Source) -> Iterable[Floats]:
        return source.samples()

    def _compute(self, source: Source, count: int) -> np.ndarray:
        rows, centres = np.zeros((count, self.columns), self.stored_as), np.arange(count) * self._hop
        done = 0
        for start, samples, end in _excerpts(self._samples(source)):
            stop = int(np.searchsorted(centres, end, side="right"))
            rows[done:stop] = self._describe(samples, centres[done:stop] - start)
            done = stop
        return rows


def nearest_rows(rows: np.ndarray, centres: np.ndarray, stride: int) -> np.ndarray:
    """Return the row nearest to each position, where row i is centred on sample i * stride."""
    return rows[np.minimum((centres + stride // 2) // stride, len(rows) - 1)]


def standardised(values: np.ndarray, axis: tuple[int, ...] | None = None) -> Floats:
    """Give values a mean of 0 and a deviation of 1 along these axes. Constant ones become zeros."""
    centred = values - values.mean(axis=axis, keepdims=True, dtype=np.float64)
    deviation = np.sqrt(np.square(centred).mean(axis=axis, keepdims=True))
    return (centred / np.where(deviation > 0, deviation, 1)).astype(np.float32)


def _excerpts(blocks: Iterable[Floats]) -> Iterator[tuple[int, Floats, int]]:
    """Yield where each chunk's context starts, the chunk within its context, and where the chunk ends."""
    nothing = np.empty(0, np.float32)
    before, position = nothing, 0
    for chunk, after in pairwise(chain(fixed_blocks(blocks, _CHUNK_SAMPLES), [nothing])):
        samples = np.concatenate([before, chunk, after[:_CONTEXT_SAMPLES]])
        yield position - len(before), samples, position + len(chunk)
        before, position = chunk[-_CONTEXT_SAMPLES:], position + len(chunk)
