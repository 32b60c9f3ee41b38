"""Any recording as a stream of 16 kHz mono blocks.

PyAV is loaded with the first file, so that a device at its microphone does without that memory.
"""

import math
import os
import re
import stat
from collections.abc import Generator, Iterable, Iterator
from contextlib import nullcontext
from functools import lru_cache
from io import BufferedReader
from itertools import accumulate, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import soxr

from sottovoce.audio import channels, vad
from sottovoce.audio.channels import Channel, Mix
from sottovoce.audio.frontend import SAMPLE_RATE, Floats, dc_offset, fixed_blocks
from sottovoce.audio.phonation import steady_pitch
from sottovoce.errors import UnusableAudioError

if TYPE_CHECKING:
    from sottovoce.audio.media import AnyTrack

Spans = tuple[tuple[float, float | None], ...]  # start and end in seconds; no end means the file's

AUDIO_SUFFIXES = frozenset(
    re.findall(
        r"\S+",
        ".wav .wave .bwf .rf64 .w64 .aif .aiff .aifc .au .caf .sph .flac .wv .ape .mp2 .mp3 .ogg .oga "
        ".opus .spx .m4a .m4b .aac .ac3 .amr .awb .3gp .3gpp .3g2 .3ga .wma .dss .gsm .mka .weba "
        ".webm .mp4 .m4v .mov .mkv .avi .wmv .asf .flv .ogv .mpg .mpeg .mts .m2ts",
    )
)
SHORTEST_SECONDS = 0.1
LONGEST_SECONDS = 12 * 3600
TOO_LONG = f"it is longer than the limit of {LONGEST_SECONDS // 3600} hours. Split it into shorter files."
SILENT_AUDIO = "it is silent. Check the microphone or the export, and record it again."
DC_OFFSET = "it has a DC offset, which was removed."

_LARGEST_SAMPLE = 1e10  # above 32-bit integers stored as floats, and far below where power overflows
_SMALLEST_SWING = 1e-7
_DC_SECONDS, _DC_RAMP_SECONDS = 5, 0.05  # a stream's tick is as long
_MOST_PROBED_BLOCKS = 120  # 10 minutes of a channel, in search of speech


def is_litter(name: str) -> bool:
    """Say whether a file or folder is hidden, or was left by macOS when it made an archive."""
    return name.startswith(".") or name == "__MACOSX"


def audio_files(folder: Path) -> list[Path]:
    """Return the recordings anywhere under a folder, sorted."""
    return scan(folder)[0]


def scan(folder: Path) -> tuple[list[Path], str | None]:
    """Return the recordings anywhere under a folder, sorted, and a message that names any other files."""
    recordings: list[Path] = []
    others: dict[str, list[str]] = {}
    for path in all_files(folder):
        if path.suffix.lower() in AUDIO_SUFFIXES:
            recordings.append(path)
        else:
            others.setdefault(path.suffix.lower(), []).append(str(path.relative_to(folder)))
    kinds = [
        ", ".join(names[:3]) + f" and {len(names) - 3} more such" * (len(names) > 3)
        for names in others.values()
    ]
    named = "; ".join(kinds[:20]) + "; and others" * (len(kinds) > 20)
    message = f"Passed over in {folder}, since their names are not those of audio or video files: {named}."
    return recordings, message if others else None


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


def decode(
    path: Path,
    spans: Spans = (),
    channel: Channel = None,
    *,
    any_length: bool = False,
    notes: set[str] | None = None,
) -> Generator[Floats, None, None]:
    """Yield a recording as 16 kHz mono blocks of any size, free of DC offset.

    Args:
        spans: The parts to join, in seconds on the file's own clock. By default, all of it.
        channel: Counted from 1, or ``"mix"``. By default, wherever the voice is within the spans.
        any_length: For a caller whose memory does not grow with the recording.
        notes: Gains a sentence for each fault that was mended or passed over.

    Raises:
        UnusableAudioError: Possibly after the last block, since silence shows only at the end.
    """
    from sottovoce.audio.media import open_track

    notes, longest = set() if notes is None else notes, math.inf if any_length else LONGEST_SECONDS
    open_recording(path).close()
    with open_track(path, 0, notes) as track:
        counts = track.channels
        if not spans and (track.stated_seconds or 0) > longest:
            raise UnusableAudioError(TOO_LONG)
        mix = channels.chosen(channel, counts)
        if channel is None and sum(counts) > 1:
            mix = _find_voice(path, spans, counts, longest, notes)
        with open_track(path, mix.track, notes) if mix.track else nullcontext(track) as track:
            mono = map(mix.of, _within(track, spans, longest))
            blocks = _without_dc(_audible(mono, track.rate, spans), track.rate, notes)
            yield from filter(len, _resampled(blocks, track.rate))


def decode_array(samples: Floats, rate: int) -> Iterator[Floats]:
    """Yield (samples, channels) at any rate as ``decode`` would yield a file that held them."""

    def has_speech(channel: int) -> bool:
        return _has_speech(decode_array(samples[:, channel - 1, None], rate))

    if len(samples) > LONGEST_SECONDS * rate:
        raise UnusableAudioError(TOO_LONG)
    if not np.abs(samples).max(initial=0) < _LARGEST_SAMPLE:
        raise UnusableAudioError("some of its samples are NaN, infinite or absurdly large.")
    mix = Mix(0, (1,))
    if samples.shape[1] > 1:
        mix = channels.find_voice([channels.levels([samples], rate, samples.shape[1])], has_speech, set())
    yield from filter(len, _resampled(_without_dc(_audible([mix.of(samples)], rate, ()), rate, set()), rate))


def stated_seconds(path: Path) -> float:
    """Return a recording's length. Where its header may be wrong, as any compressed file's may, decode it."""
    with open_recording(path) as file:
        return _seconds(path.absolute(), os.fstat(file.fileno()).st_ctime_ns)


@lru_cache(maxsize=256)
def _seconds(path: Path, _changed: int) -> float:
    from sottovoce.audio.media import open_track

    with open_track(path, 0, set()) as track:
        if track.is_exact and track.stated_seconds:
            return track.stated_seconds
        return sum(map(len, _within(track, (), math.inf))) / track.rate


def _find_voice(path: Path, spans: Spans, counts: list[int], longest: float, notes: set[str]) -> Mix:
    """Only the spans are measured, so that one person's audio never depends on another's in the same file."""
    from sottovoce.audio.media import open_track

    def measured(number: int) -> channels.Levels:
        if not counts[number]:  # a codec that FFmpeg lacks, such as a phone's spatial audio
            return channels.levels([], SAMPLE_RATE, 0)
        with open_track(path, number, set()) as track:
            return channels.levels(_within(track, spans, longest), track.rate, counts[number])

    def has_speech(channel: int) -> bool:
        return _has_speech(decode(path, spans, channel, any_length=True))

    return channels.find_voice([measured(number) for number in range(len(counts))], has_speech, notes)


def _has_speech(samples: Iterable[Floats]) -> bool:
    blocks = islice(fixed_blocks(samples, vad.BLOCK_SAMPLES), _MOST_PROBED_BLOCKS)
    # The voice gate is too generous here: a noisy channel that passed would count as a second speaker.
    passed = (int((vad.voiced_chunks(block) | steady_pitch(block)).sum()) for block in blocks)
    return any(total * vad.CHUNK_SAMPLES > SAMPLE_RATE / 2 for total in accumulate(passed))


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


def _within(track: "AnyTrack", spans: Spans, longest: float) -> Iterator[Floats]:
    """Yield the spans' (samples, channels), refusing too many, and any that are not numbers."""
    waiting, count = _ranges(spans, track.rate)[::-1], 0
    for position, block in track.blocks(waiting[-1][0]):
        end = position + len(block)
        while waiting and waiting[-1][0] < end:
            first, last = waiting[-1]
            piece = block[max(first - position, 0) : max(last - position, 0)]
            if (count := count + len(piece)) > longest * track.rate:
                raise UnusableAudioError(TOO_LONG)
            if not np.abs(piece).max(initial=0) < _LARGEST_SAMPLE:
                raise UnusableAudioError(
                    "some of its samples are NaN, infinite or absurdly large. Export it again."
                )
            yield piece
            if last > end:
                break
            waiting.pop()
        if not waiting:
            return


def _audible(blocks: Iterable[Floats], rate: int, spans: Spans) -> Iterator[Floats]:
    """Pass on blocks, refusing a signal that is too short or never moves."""
    count, lowest, highest = 0, math.inf, -math.inf
    for block in filter(len, blocks):
        count, lowest, highest = count + len(block), min(lowest, block.min()), max(highest, block.max())
        yield block
    if round(count / rate, 4) < SHORTEST_SECONDS:
        if spans:
            raise UnusableAudioError(
                "its start and end times cover too little of the file, or lie past its end. Check the times."
            )
        raise UnusableAudioError(
            f"it is too short: {count / rate:.3f} s, under {SHORTEST_SECONDS} s. Record it again."
            if count
            else "the file has a header but no samples. Record or export it again."
        )
    if highest - lowest < _SMALLEST_SWING:
        raise UnusableAudioError(SILENT_AUDIO)


def _without_dc(blocks: Iterable[Floats], rate: int, notes: set[str]) -> Iterator[Floats]:
    """It comes before resampling, which would make a click of an offset's first and last sample."""
    earlier: float | None = None
    for block in fixed_blocks(blocks, _DC_SECONDS * rate):
        offset = dc_offset(block) if earlier is None or len(block) >= rate else earlier
        if offset or earlier:
            notes.add(DC_OFFSET)
            ramp = np.maximum(1 - np.arange(len(block), dtype=np.float32) / (_DC_RAMP_SECONDS * rate), 0)
            block = block - offset - ramp * (0 if earlier is None else earlier - offset)
        earlier = offset
        yield block


def _resampled(blocks: Iterable[Floats], rate: int) -> Iterator[Floats]:
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1, dtype="float32")
    for block in blocks:
        yield resampler.resample_chunk(np.ascontiguousarray(block))
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
