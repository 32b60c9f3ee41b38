"""From recordings to a model's embeddings: out of the feature cache where it has them, else on all cores."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from sottovoce.audio.cache import FeatureCache, Reading
from sottovoce.audio.features import Features
from sottovoce.audio.frontend import Floats, FrontEnd
from sottovoce.audio.sources import Source
from sottovoce.audio.windows import window_starts
from sottovoce.audio.workers import worker_count
from sottovoce.errors import UnusableAudioError
from sottovoce.progress import SILENT, Progress
from sottovoce.runtime.litert import LiteEncoder
from sottovoce.runtime.scorer import Scored, Scorer

_WINDOWS_A_BATCH = 16
_MOST_THREADS = 16  # each holds a copy of the encoder
_BATCHES_AHEAD = 4  # for each thread; it bounds the recordings that wait in memory
_BATCHES_WORTH_A_BAR = 20


@dataclass(frozen=True, eq=False)
class EncodedRecording:
    """One recording's features, and its (members, windows, 128) embeddings if it has speech."""

    features: Features
    embeddings: Floats | None

    def scored_by(self, scorer: Scorer) -> Scored:
        """Return the scores, given the scorer that made the embeddings."""
        return scorer.score(self.features.frames, self.features.voiced, self.embeddings)


def embeddings_name(encoder: LiteEncoder, front_end: FrontEnd) -> str:
    """Return the name under which the cache holds this encoder's output for a recording."""
    return f"embeddings 1 {encoder.digest} {front_end.floor_db}"


def encode_recordings(
    scorer: Scorer, sources: Sequence[Source], progress: Progress = SILENT, *, keep: bool = False
) -> Iterator[EncodedRecording | UnusableAudioError]:
    """Yield each recording in order, or why it cannot be read. The cache changes no result.

    Args:
        keep: Add the features and embeddings to the cache. Otherwise nothing is written to it.
    """
    cache = FeatureCache()
    threads = min(worker_count(), _MOST_THREADS)
    encoder = _Encoder(scorer, cache, ThreadPoolExecutor(threads), progress, keep)
    jobs: deque[_Job] = deque()
    try:
        for reading, source in zip(cache.read(sources, scorer.front_end, progress), sources, strict=True):
            jobs.append(encoder.start(source, reading))
            while sum(1 + len(job.batches) for job in jobs) > _BATCHES_AHEAD * threads:
                yield encoder.finish(jobs.popleft())
        while jobs:
            yield encoder.finish(jobs.popleft())
    finally:
        encoder.pool.shutdown(cancel_futures=True)


@dataclass(frozen=True, eq=False)
class _Job:
    reading: Reading | UnusableAudioError
    cached: Floats | None = None
    batches: list[Future[Floats]] = field(default_factory=list)


@dataclass(frozen=True)
class _Encoder:
    scorer: Scorer
    cache: FeatureCache
    pool: ThreadPoolExecutor
    progress: Progress
    keep: bool

    def start(self, source: Source, reading: Reading | UnusableAudioError) -> _Job:
        """Find a recording's embeddings in the cache, or hand its windows to the threads."""
        if isinstance(reading, UnusableAudioError):
            return _Job(reading)
        starts = window_starts(reading.features.voiced, self.scorer.front_end)
        if not len(starts):
            return _Job(reading)
        found = [self.cache.find_derived(reading.entry, name) for name in self._names()]
        cached = [embeddings for embeddings in found if embeddings is not None]
        if len(cached) == len(self.scorer.members):
            return _Job(reading, cached=np.stack(cached))
        frames = self.scorer.frames(source, reading.features)
        batches = np.split(starts, range(_WINDOWS_A_BATCH, len(starts), _WINDOWS_A_BATCH))
        return _Job(reading, batches=[self.pool.submit(self.scorer.embed, frames, some) for some in batches])

    def finish(self, job: _Job) -> EncodedRecording | UnusableAudioError:
        """Wait for a recording's embeddings."""
        reading = job.reading
        if isinstance(reading, UnusableAudioError):
            return reading
        if self.keep and not reading.is_cached:
            reading.entry.store(reading.features)
        if not job.batches:
            return EncodedRecording(reading.features, job.cached)
        progress = self.progress if len(job.batches) >= _BATCHES_WORTH_A_BAR else SILENT
        batches = progress.track(job.batches, "Encoding a long recording", len(job.batches))
        embeddings = np.concatenate([batch.result() for batch in batches], axis=1)
        if self.keep:
            for name, own in zip(self._names(), embeddings, strict=False):
                self.cache.derived(reading.entry, name, own.copy)
        return EncodedRecording(reading.features, embeddings)

    def _names(self) -> list[str]:
        """Return each member's name in the cache. A pretrained encoder, which is no ``.tflite``, has none."""
        encoders = [member.encode for member in self.scorer.members]
        front_end = self.scorer.front_end
        return [
            embeddings_name(encoder, front_end) for encoder in encoders if isinstance(encoder, LiteEncoder)
        ]
