"""What every kind of input offers."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from sottovoce.audio.cache import CacheEntry, FeatureCache
from sottovoce.audio.sources import Source
from sottovoce.corpora.cohort import Recording
from sottovoce.corpora.speech import Speaker
from sottovoce.errors import SottovoceError
from sottovoce.privacy.threads import thread_pool
from sottovoce.progress import Progress

_AT_ONCE = 1024  # fixed, so that no recording's rounding depends on how many others there are


class Input(ABC):
    """What a backbone is given in place of audio.

    Microphone gain changes nothing once ``level`` is applied, and nothing depends on any other recording.
    """

    columns: int
    needs_waveform: bool
    is_slow = False

    @abstractmethod
    def frames(self, source: Source, entry: CacheEntry, cache: FeatureCache) -> np.ndarray:
        """Return (T, columns), read-only: one row for each log-mel frame of ``entry``, at the same time."""

    def prepare(self, speakers: Sequence[Speaker], cache: FeatureCache, progress: Progress) -> None:
        """Fill the cache ahead of the first round, if this input is slow. An error is left for later."""
        if not self.is_slow:
            return

        def fill(recording: tuple[Recording, CacheEntry]) -> None:
            with suppress(SottovoceError):
                self._fill(recording[0].source, recording[1], cache)

        each = [pair for s in speakers for pair in zip(s.participant.recordings, s.entries, strict=True)]
        with thread_pool(_AT_ONCE) as spread, torch.random.fork_rng(devices=[]):
            deque(progress.track(spread(fill, each), "Encoding recordings", len(each)), maxlen=0)

    def _fill(self, source: Source, entry: CacheEntry, cache: FeatureCache) -> None:
        self.frames(source, entry, cache)

    @abstractmethod
    def level(self, windows: np.ndarray) -> np.ndarray:
        """Bring float32 (windows, frames, columns) to the model's scale, each window by itself."""
