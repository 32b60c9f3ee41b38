"""Log-mels: the default input, and the only one that a device computes."""

import functools
import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from sottovoce.audio.cache import CacheEntry, FeatureCache
from sottovoce.audio.frontend import Floats, FrontEnd
from sottovoce.audio.sources import Source
from sottovoce.audio.windows import cut, levelled, window_starts
from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.inputs.base import Input
from sottovoce.runtime.litert import LiteEncoder
from sottovoce.runtime.recordings import embeddings_name


class Mel(Input):
    """The front end's own frames."""

    needs_waveform = False

    def __init__(self, front_end: FrontEnd) -> None:
        self.columns = front_end.mels
        self._front_end = front_end

    def frames(self, source: Source, entry: CacheEntry, cache: FeatureCache) -> np.ndarray:
        """Return (T, mels) of decibels."""
        return entry.load().frames

    def level(self, windows: np.ndarray) -> np.ndarray:
        """Set each window's floor and level from its own peak."""
        return levelled(windows, self._front_end)


class EncodedMel(Mel):
    """Log-mels for a frozen, costly encoder. Training, calibration and the report share one cached pass."""

    is_slow = True

    def __init__(self, front_end: FrontEnd, encoder: LiteEncoder) -> None:
        super().__init__(front_end)
        self.encode = encoder
        self._name = embeddings_name(encoder, front_end)

    def embeddings(self, entry: CacheEntry, cache: FeatureCache) -> Floats:
        """Return (windows, 128) for every window of a recording."""

        def compute() -> Floats:
            features = entry.load()
            starts = window_starts(features.voiced, self._front_end)
            width = self._front_end.window_frames
            each = [self.encode(self.level(cut(features.frames, start, width))) for start in starts[:, None]]
            return np.array(each, np.float32).reshape(-1, WIDTH)

        return _derived(cache, entry, self._name, compute)

    def embeddings_of(self, entries: Sequence[CacheEntry], windows: Floats, cache: FeatureCache) -> Floats:
        """Return (windows, 128) for windows that were made from recordings, each cached with its own."""
        each = []
        for entry, window in zip(entries, windows, strict=True):
            name = f"{self._name} of {hashlib.sha256(window.tobytes()).hexdigest()}"
            each.append(_derived(cache, entry, name, functools.partial(self.encode, window[None])))
        return np.array(each, np.float32).reshape(-1, WIDTH)

    def steps(
        self,
        entries: Sequence[CacheEntry],
        windows: Floats,
        steps_of: Callable[[Floats], Floats],
        cache: FeatureCache,
    ) -> Floats:
        """Return the steps before pooling of a few of one person's windows, each cached with its recording.

        Args:
            steps_of: Runs this same encoder in torch, since its exported form gives only the mean step.
        """
        computed = functools.cache(lambda: steps_of(windows))

        def cached(index: int) -> Floats:
            name = f"steps of {self._name} {hashlib.sha256(windows[index].tobytes()).hexdigest()}"
            return _derived(cache, entries[index], name, lambda: computed()[index])

        return np.stack([cached(index) for index in range(len(windows))])

    def _fill(self, source: Source, entry: CacheEntry, cache: FeatureCache) -> None:
        self.embeddings(entry, cache)


def _derived(cache: FeatureCache, entry: CacheEntry, name: str, compute: Callable[[], Floats]) -> Floats:
    try:
        return cache.derived(entry, name, compute)
    except SottovoceError:  # a full disk: one person's data must never cost another their part
        return compute()
