"""Features on disk, keyed by content and settings, and private to the user.

Speech can be partly rebuilt from log-mels, so the cache is as sensitive as the recordings. It holds no
file name, id or label.
"""

import hashlib
import json
import math
import mmap
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from sottovoce.audio.features import Features, extract, extract_many, refuse_unsuited
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.quality import Quality
from sottovoce.audio.sources import Source
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.progress import SILENT, Progress
from sottovoce.storage.files import PARTIAL_SUFFIX, atomic_writer

# Raise this whenever decoding, the front end, a VAD or the quality meter would give other numbers.
_VERSION = 3
_GATE_VERSIONS = {"speech": "", "voice": "voice 2", "none": "none"}  # or change one, if only that gate would
_FAMILY = 20  # a key starts with this many digits that all entries made from one recording share
_ENTRY = r"[0-9a-f]{40}\.arrays"
_OURS = re.compile(rf"{_ENTRY}|\.{_ENTRY}\.[0-9a-f]+{re.escape(PARTIAL_SUFFIX)}")
_DAMAGE = (OSError, ValueError, OverflowError, LookupError, TypeError, SyntaxError)


@dataclass(frozen=True)
class CacheEntry:
    """One recording's features. It holds no memory and no open file.

    If it knows its source, it computes the features again when the cache has been emptied while in use.
    """

    key: str
    path: Path
    origin: tuple[Source, FrontEnd] | None = field(default=None, compare=False, repr=False)

    def load(self) -> Features:
        """Map the features, read-only."""
        try:
            frames, voiced, times, quality_json = _read(self.path)
            measured = json.loads(quality_json.tobytes())
            quality = Quality(**measured | {"notes": tuple(measured["notes"])})
        except _DAMAGE as error:
            return self._computed_again(error)
        return Features(frames, voiced, float(times[0]), float(times[1]), quality)

    def _computed_again(self, damage: Exception) -> Features:
        if self.origin is None or _features_key(*self.origin) != self.key:
            raise SottovoceError(
                f"{self.path}: this cache entry was removed or damaged while in use, and its recording has "
                "changed. Run the command again."
            ) from damage
        features = extract(*self.origin)
        with suppress(SottovoceError):  # a full disk only makes the next use slow too
            self.store(features)
        return features

    def store(self, features: Features) -> None:
        """Write the features, whole or not at all."""
        times = np.array([features.seconds, features.speech_seconds])
        quality_json = np.frombuffer(json.dumps(asdict(features.quality)).encode(), np.uint8)
        _write(self.path, [features.frames, features.voiced, times, quality_json])


class Reading(NamedTuple):
    """A recording's features, and the entry in which they are or would be cached."""

    features: Features
    entry: CacheEntry
    is_cached: bool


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
            if isinstance(entry, CacheEntry) and not _is_intact(entry.path):
                missing.setdefault(entry, source)
        failures: dict[CacheEntry, UnusableAudioError] = {}
        mended: Counter[str] = Counter()
        order = sorted(missing, key=lambda entry: missing[entry].reading_order())
        computed = extract_many([missing[entry] for entry in order], front_end, progress) if order else []
        for features, entry in zip(computed, order, strict=True):
            if isinstance(features, UnusableAudioError):
                failures[entry] = features
            else:
                entry.store(features)
                mended.update(features.quality.notes)
        for text, count in mended.items():  # without names, some of which give away a diagnosis
            progress.note(f"Of {count} of the recordings, which `sottovoce check` names: {text}")
        return [failures.get(entry, entry) if isinstance(entry, CacheEntry) else entry for entry in results]

    def read(
        self, sources: Sequence[Source], front_end: FrontEnd, progress: Progress = SILENT
    ) -> Iterator[Reading | UnusableAudioError]:
        """Yield each source's features in order, from the cache where it has them. Nothing is written."""
        refuse_unsuited(sources, front_end)
        looked_up = progress.track(sources, "Looking in the cache", len(sources))
        entries = [self._entry_for(source, front_end) for source in looked_up]
        is_missing = [isinstance(entry, CacheEntry) and not _is_intact(entry.path) for entry in entries]
        computed = extract_many(compress(sources, is_missing), front_end)
        pairs = zip(entries, is_missing, strict=True)
        for entry, missing in progress.track(pairs, "Reading audio", len(entries)):
            if isinstance(entry, UnusableAudioError):
                yield entry
                continue
            features = next(computed) if missing else entry.load()
            if isinstance(features, UnusableAudioError):
                yield features
            else:
                yield Reading(features, entry, is_cached=not missing)

    def derived(self, entry: CacheEntry, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return another array for a recording, read-only, computing it the first time.

        ``name`` must change whenever ``compute`` would give other numbers.
        """
        stored = self.find_derived(entry, name)
        if stored is not None:
            return stored
        path = self._derived_path(entry, name)
        _write(path, [np.asarray(compute())])
        return _read(path)[0]

    def find_derived(self, entry: CacheEntry, name: str) -> np.ndarray | None:
        """Return what ``derived`` has stored under this name, if anything."""
        try:
            return _read(self._derived_path(entry, name), verify=True)[0]
        except _DAMAGE:
            return None

    def usage(self) -> tuple[int, int]:
        """Return the number of entries and their size in bytes."""
        sizes = [size for _, size in self._files()]
        return len(sizes), sum(sizes)

    def purge(self, sources: Iterable[Source] | None = None) -> tuple[int, int]:
        """Remove every entry, or all that were made from these sources under any settings.

        Entries that an earlier Sottovoce wrote are among them, since a source's family never changes.
        Unfinished simulations go too, and nothing else. Return the entries' number and size in bytes.
        """
        if sources is None:
            return self.purge_families(lambda _: True)
        families = {family_of(source.digest()) for source in sources}
        return self.purge_families(families.__contains__)

    def purge_families(self, is_chosen: Callable[[str], bool]) -> tuple[int, int]:
        """Do as ``purge`` does, for the chosen families. ``family_of`` gives a recording's family."""
        for checkpoint in self.unfinished.glob("*/checkpoint.safetensors"):
            checkpoint.unlink(missing_ok=True)
        files = [(path, size) for path, size in self._files() if is_chosen(path.name.lstrip(".")[:_FAMILY])]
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
        try:
            return replace(self._entry(_features_key(source, front_end)), origin=(source, front_end))
        except UnusableAudioError as error:
            return error

    def _derived_path(self, entry: CacheEntry, name: str) -> Path:
        return self._entry(_key(entry.key[:_FAMILY], f"{entry.key} {name}")).path

    def _entry(self, key: str) -> CacheEntry:
        return CacheEntry(key, self._folder / key[:2] / f"{key}.arrays")

    def _files(self) -> Iterator[tuple[Path, int]]:
        for path in self._folder.glob("[0-9a-f][0-9a-f]/*"):
            if _OURS.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    yield path, path.lstat().st_size


def _features_key(source: Source, front_end: FrontEnd) -> str:
    settings = (front_end.fft_samples, front_end.hann_samples, front_end.hop_samples, front_end.mels)
    digest = source.digest()
    gate = _GATE_VERSIONS[front_end.gate]
    return _key(family_of(digest), f"{_VERSION} {settings} {digest} {gate}".rstrip())


def _key(family: str, identity: str) -> str:
    return (family + hashlib.sha256(identity.encode()).hexdigest())[:40]


def family_of(digest: str) -> str:
    """All spans of one audio file are one family, so a purge also finds those cut under older times."""
    return hashlib.sha256(digest.partition("-")[0].encode()).hexdigest()[:_FAMILY]


def _default_root() -> Path:
    if chosen := os.environ.get("SOTTOVOCE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sottovoce"


def _write(path: Path, arrays: Sequence[np.ndarray]) -> None:
    if any(array.dtype.kind not in "biuf" for array in arrays):
        raise TypeError("Only arrays of numbers can be stored.")
    arrays = [np.asarray(array, array.dtype.newbyteorder("<"), order="C") for array in arrays]
    about = {"version": 2, "types": [array.dtype.str for array in arrays], "crc32": _checksum(arrays)}
    data = safetensors.numpy.save({str(n): a for n, a in enumerate(arrays)}, {"sottovoce": json.dumps(about)})
    shard, features, root = path.parents[:3]
    try:
        for folder in (root, features, shard):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Not flushed to disk: what a power cut damages fails its checksum, and is computed again.
        with atomic_writer(path, private=True, durable=False) as file:
            file.write(data)
    except OSError as error:
        raise SottovoceError(
            f"{root}: the feature cache cannot be written ({error.strerror}). "
            "Free some space, or set SOTTOVOCE_CACHE to a folder that you can write to."
        ) from error


def _read(path: Path, *, verify: bool = False) -> list[np.ndarray]:
    """Map an entry's arrays, read-only. safetensors' own reader would copy an hour to give one window."""
    with path.open("rb", buffering=0) as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    about = json.loads(header["__metadata__"]["sottovoce"])
    arrays = []
    for number, dtype in enumerate(about["types"]):
        shape = header[str(number)]["shape"]
        offset = start + header[str(number)]["data_offsets"][0]
        arrays.append(np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape))
    if verify and (about["version"], about["crc32"]) != (2, _checksum(arrays)):
        raise ValueError("the checksum differs")
    return arrays


def _checksum(arrays: Sequence[np.ndarray]) -> int:
    crc32 = zlib.crc32(str([(array.dtype.str, array.shape) for array in arrays]).encode())
    for array in arrays:
        crc32 = zlib.crc32(array.reshape(-1).data, crc32)
    return crc32


def _is_intact(path: Path) -> bool:
    try:
        return bool(_read(path, verify=True))
    except _DAMAGE:
        return False
