"""Features on disk, keyed by content and settings, and private to the user.

Speech can be partly rebuilt from log-mels, so the cache is as sensitive as the recordings. It holds no
file name, id or label.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from sottovoce.audio import arrayfile
from sottovoce.audio.features import Features, extract, refuse_unsuited
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.sources import Source
from sottovoce.audio.workers import parallel_map
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.files import PARTIAL_SUFFIX
from sottovoce.progress import SILENT, Progress

_VERSION = 1  # raise it whenever decoding, the front end or a VAD would give other numbers
_FAMILY = 20  # a key starts with this many digits that all entries made from one recording share
_ENTRY = r"[0-9a-f]{40}\.arrays"
_OURS = re.compile(rf"{_ENTRY}|\.{_ENTRY}\.[0-9a-f]+{re.escape(PARTIAL_SUFFIX)}")


@dataclass(frozen=True)
class CacheEntry:
    """One recording's features. It holds no memory and no open file."""

    key: str
    path: Path

    def load(self) -> Features:
        """Map the features, read-only."""
        try:
            frames, voiced, times = arrayfile.read(self.path)
        except (OSError, ValueError) as error:
            raise SottovoceError(
                f"{self.path}: this cache entry was removed or damaged while in use. Run the command again."
            ) from error
        return Features(frames, voiced, float(times[0]), float(times[1]))


class FeatureCache:
    """The cache under ``root``: by default ``$SOTTOVOCE_CACHE``, else the user's cache folder."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = (root or _default_root()).absolute()
        self._folder = self.root / "features"
        self.unfinished = self.root / "unfinished"  # the checkpoints of simulations that were cut short

    def fill(
        self, sources: Iterable[Source], front_end: FrontEnd, progress: Progress = SILENT
    ) -> list[CacheEntry | UnusableAudioError]:
        """Return each source's entry, or why it has none. What is missing is computed on all cores."""
        listed = list(sources)
        refuse_unsuited(listed, front_end)
        results: list[CacheEntry | UnusableAudioError] = []
        missing: dict[CacheEntry, Source] = {}
        for source in progress.track(listed, "Looking in the cache", len(listed)):
            results.append(entry := self._entry_for(source, front_end))
            if isinstance(entry, CacheEntry) and not arrayfile.is_intact(entry.path):
                missing.setdefault(entry, source)
        failures = _compute(missing, front_end, progress) if missing else {}
        return [failures.get(entry, entry) if isinstance(entry, CacheEntry) else entry for entry in results]

    def derived(self, entry: CacheEntry, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return another array for a recording, read-only, computing it the first time.

        ``name`` must change whenever ``compute`` would give other numbers.
        """
        path = self._entry(entry.key[:_FAMILY], f"{entry.key} {name}").path
        if not arrayfile.is_intact(path):
            _store(path, [np.asarray(compute())])
        return arrayfile.read(path)[0]

    def usage(self) -> tuple[int, int]:
        """Return the number of entries and their size in bytes."""
        sizes = [size for _, size in self._files()]
        return len(sizes), sum(sizes)

    def purge(self, sources: Iterable[Source] | None = None) -> tuple[int, int]:
        """Remove every entry, or all that were made from these sources under any settings.

        Unfinished simulations go too, and nothing else. Return the entries' number and size in bytes.
        """
        for checkpoint in self.unfinished.glob("*/checkpoint.safetensors"):
            checkpoint.unlink(missing_ok=True)
        families = "" if sources is None else tuple(_family(source.digest()) for source in sources)
        files = [(path, size) for path, size in self._files() if path.name.lstrip(".").startswith(families)]
        for path, _ in files:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise SottovoceError(
                    f"{path}: cannot be removed ({error.strerror}). Check the folder's permissions."
                ) from error
        for folder in [*{path.parent for path, _ in files}, self._folder]:
            with suppress(OSError):  # it holds something that is not ours
                folder.rmdir()
        return len(files), sum(size for _, size in files)

    def _entry_for(self, source: Source, front_end: FrontEnd) -> CacheEntry | UnusableAudioError:
        settings = (front_end.fft_samples, front_end.hann_samples, front_end.hop_samples, front_end.mels)
        try:
            digest = source.digest()
        except UnusableAudioError as error:
            return error
        return self._entry(_family(digest), f"{_VERSION} {settings} {digest}")

    def _entry(self, family: str, identity: str) -> CacheEntry:
        key = (family + hashlib.sha256(identity.encode()).hexdigest())[:40]
        return CacheEntry(key, self._folder / key[:2] / f"{key}.arrays")

    def _files(self) -> Iterator[tuple[Path, int]]:
        for path in self._folder.glob("[0-9a-f][0-9a-f]/*"):
            if _OURS.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    yield path, path.lstat().st_size


def _family(digest: str) -> str:
    """All spans of one audio file are one family, so a purge also finds those cut under older times."""
    return hashlib.sha256(digest.partition("-")[0].encode()).hexdigest()[:_FAMILY]


def _default_root() -> Path:
    if chosen := os.environ.get("SOTTOVOCE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sottovoce"


def _compute(
    missing: dict[CacheEntry, Source], front_end: FrontEnd, progress: Progress
) -> dict[CacheEntry, UnusableAudioError]:
    jobs = sorted(missing.items(), key=lambda job: job[1].reading_order())
    reasons = parallel_map(partial(_extract_and_store, front_end=front_end), jobs)
    tracked = progress.track(reasons, "Computing features", len(missing))
    return {entry: UnusableAudioError(why) for why, (entry, _) in zip(tracked, jobs, strict=True) if why}


def _extract_and_store(job: tuple[CacheEntry, Source], front_end: FrontEnd) -> str | None:
    entry, source = job
    try:
        features = extract(source, front_end)
    except UnusableAudioError as error:
        return str(error)
    _store(
        entry.path, [features.frames, features.voiced, np.array([features.seconds, features.speech_seconds])]
    )
    return None


def _store(path: Path, arrays: Sequence[np.ndarray]) -> None:
    shard, features, root = path.parents[:3]
    try:
        if not shard.is_dir():
            for folder in (root, features, shard):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        arrayfile.write(path, arrays)
    except OSError as error:
        raise SottovoceError(
            f"{root}: the feature cache cannot be written ({error.strerror}). "
            "Free some space, or set SOTTOVOCE_CACHE to a folder that you can write to."
        ) from error
