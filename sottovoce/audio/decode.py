"""Any recording as a stream of 16 kHz mono blocks."""

import math
import os
import stat
from collections.abc import Generator, Iterable, Iterator
from io import BufferedReader
from pathlib import Path

import numpy as np
import soxr

from sottovoce.audio import containers, ffmpeg, sndfile
from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.errors import UnusableAudioError

Spans = tuple[tuple[float, float | None], ...]  # start and end in seconds; no end means the file's

AUDIO_SUFFIXES = frozenset(
    {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".m4a", ".aac", ".webm"}
)
SHORTEST_SECONDS = 0.1
LONGEST_SECONDS = 12 * 3600
TOO_LONG = f"it is longer than the limit of {LONGEST_SECONDS // 3600} hours. Split it into shorter files."
SILENT_AUDIO = "it is silent. Check the microphone or the export, and record it again."

_RATES = range(2_000, 768_001)
_LARGEST_SAMPLE = 1e10  # above 32-bit integers stored as floats, and far below where power overflows
_SMALLEST_SWING = 1e-7


def is_litter(name: str) -> bool:
    """Say whether a file or folder is hidden, or was left by macOS when it made an archive."""
    return name.startswith(".") or name == "__MACOSX"


def audio_files(folder: Path) -> list[Path]:
    """Return the recordings anywhere under a folder, sorted."""
    return [path for path in all_files(folder) if path.suffix.lower() in AUDIO_SUFFIXES]


def all_files(folder: Path) -> list[Path]:
    """Return the files anywhere under a folder, sorted, without litter. A linked folder is read once."""
    found: list[Path] = []
    seen: set[Path] = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        if (real := here.resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_litter(name))
        found += [here / name for name in names if not is_litter(name)]
    return sorted(found, key=lambda path: path.parts)


def open_recording(path: Path) -> BufferedReader:
    """Open a regular file, or say why that cannot be done."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise UnusableAudioError("it is not a regular file. Give the path of a recording on disk.")
        return path.open("rb")
    except FileNotFoundError as error:
        raise UnusableAudioError("the file does not exist. Check the path.") from error
    except ValueError as error:
        raise UnusableAudioError(
            "its name cannot be encoded here. Use a UTF-8 locale, or rename it."
        ) from error
    except OSError as error:
        raise UnusableAudioError(
            f"the file cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error


def decode(path: Path, spans: Spans = (), *, any_length: bool = False) -> Generator[Floats, None, None]:
    """Yield a recording, or the given spans of it joined, as 16 kHz mono blocks of any size.

    Raises ``UnusableAudioError``, possibly after the last block: silence shows only at the end.
    ``any_length`` is for a caller whose memory does not grow with the recording.
    """
    count, longest = 0, math.inf if any_length else LONGEST_SECONDS
    for block in _blocks(path, spans, longest):
        if len(block):
            count += len(block)
            if count > longest * SAMPLE_RATE:
                raise UnusableAudioError(TOO_LONG)
            yield block
    if count < SHORTEST_SECONDS * SAMPLE_RATE:
        raise UnusableAudioError(_too_short(count, spans))


def stated_seconds(path: Path) -> float | None:
    """Return the length in a recording's header, if it has one, without decoding it."""
    with open_recording(path) as file:
        container = containers.inspect(file)
    if container.kind == "ffmpeg":
        return None
    with sndfile.Reader(path, container) as reader:
        return reader.stated_seconds


def _too_short(count: int, spans: Spans) -> str:
    if spans:
        return "its start and end times cover too little of the file, or lie past its end. Check the times."
    if count == 0:
        return containers.NO_SAMPLES
    return f"it is too short: {count / SAMPLE_RATE:.3f} s, under {SHORTEST_SECONDS} s. Record it again."


def _blocks(path: Path, spans: Spans, longest: float) -> Iterator[Floats]:
    with open_recording(path) as file:
        container = containers.inspect(file)
    if container.kind == "ffmpeg":
        yield from _audible(_within(ffmpeg.blocks(path), _ranges(spans, SAMPLE_RATE), 0), SAMPLE_RATE)
        return
    with sndfile.Reader(path, container) as reader:
        if reader.rate not in _RATES:
            raise UnusableAudioError(
                f"its header gives a rate of {reader.rate} Hz. Export it again at 16 kHz."
            )
        if not spans and (reader.stated_seconds or 0) > longest:
            raise UnusableAudioError(TOO_LONG)
        ranges = _ranges(spans, reader.rate)
        reader.skip_towards(ranges[0][0])
        blocks = _within(reader.blocks(), ranges, reader.position)
        yield from _resampled(_audible(blocks, reader.rate), reader.rate)


def _ranges(spans: Spans, rate: int) -> list[tuple[int, int]]:
    """Turn spans into sample ranges that are in order and do not overlap."""
    ranges: list[tuple[int, int]] = []
    for start, end in sorted(spans or ((0.0, None),), key=lambda span: span[0]):
        first, last = max(round(start * rate), 0), 2**62 if end is None else round(end * rate)
        if ranges and first <= ranges[-1][1]:
            first, earlier = ranges.pop()
            last = max(last, earlier)
        ranges.append((first, max(first, last)))
    return ranges


def _within(blocks: Iterable[Floats], ranges: list[tuple[int, int]], position: int) -> Iterator[Floats]:
    waiting = ranges[::-1]
    for block in blocks:
        end = position + len(block)
        while waiting and waiting[-1][0] < end:
            first, last = waiting[-1]
            yield block[max(first - position, 0) : last - position]
            if last > end:
                break
            waiting.pop()
        if not waiting:
            return
        position = end


def _audible(blocks: Iterable[Floats], rate: int) -> Iterator[Floats]:
    """Pass on blocks, refusing samples that are not numbers and a signal that never moves."""
    count, lowest, highest = 0, math.inf, -math.inf
    for block in filter(len, blocks):
        low, high = float(block.min()), float(block.max())
        if not -_LARGEST_SAMPLE < low <= high < _LARGEST_SAMPLE:
            raise UnusableAudioError(
                "some of its samples are NaN, infinite or absurdly large. Export it again."
            )
        count, lowest, highest = count + len(block), min(lowest, low), max(highest, high)
        yield block
    if count >= SHORTEST_SECONDS * rate and highest - lowest < _SMALLEST_SWING:
        raise UnusableAudioError(SILENT_AUDIO)


def _resampled(blocks: Iterable[Floats], rate: int) -> Iterator[Floats]:
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1, dtype="float32")
    for block in blocks:
        yield resampler.resample_chunk(np.ascontiguousarray(block))
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
