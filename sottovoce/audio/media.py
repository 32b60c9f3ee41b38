"""One audio track of any media file, through PyAV: at its native rate, and on the file's own clock.

Whatever can be decoded is kept. Each kind of damage that was passed over adds a note.
"""

import os
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np

from sottovoce.audio.frontend import Floats
from sottovoce.errors import UnusableAudioError

RATES = range(2_000, 768_001)
MOST_CHANNELS = 64  # over all tracks
MOST_PARTS = 1000
MOST_GAP_SECONDS = 3600  # in all

DAMAGED = "part of it is damaged, and was left out. Copy or download it again, if there is a better copy."
WRONG_LENGTH = "it was cut short or never closed, so all that it holds was read. Check its length."
JOINED = "it is several files joined, and all were read. Check that they are of one person."
GAP = "its sound has gaps, which count as silence so that times still hold."
_RUINED = "too much of the file is damaged. Copy or download it again."

# No playlist or network format is among them: a recording must not make FFmpeg open anything else.
_FORMATS = (
    "wav,w64,aiff,au,caf,voc,ircam,nistsphere,flac,wv,ape,tta,mp3,aac,loas,ac3,eac3,dts,amr,dss,gsm,g722,oma,"
    "ogg,mov,matroska,asf,avi,flv,mpeg,mpegts,mxf,rm"
)
_OPTIONS = {"protocol_whitelist": "file,subfile", "format_whitelist": _FORMATS, "max_pixels": "1"}
# FFmpeg searches a WAV's first 32 packets for a compressed stream, which takes longer than decoding a short
# file. One large packet is enough for that search, and large packets are quicker to decode too.
_WAV_OPTIONS = {"max_size": "32768", "max_probe_packets": "1"}
# PyAV 18 fails on a tag that is not UTF-8, unless it is told not to. Later ones neither fail nor take this.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
_BEGINNINGS = (
    rb"RIFF....WAVE",
    rb"fLaC[\0\x80]\0\0\x22",
    rb"OggS\0\x02\0{8}",
    rb"\0\0\0.ftyp(M4A |3gp.|isom|mp42)",
)
_SMALLEST_PART_BYTES = 512  # the tracks of one Ogg file each begin as a file does
_JITTER_SECONDS = 0.1  # the timestamps of Vorbis and WMA stray this far, and come back
_BLOCK_VALUES = 1 << 17


class Track:
    """An open audio track, counted from 0. Close it after use."""

    def __init__(self, path: Path, number: int, notes: set[str]) -> None:
        status = path.stat()
        self._parts = _parts(path.absolute(), status.st_size, status.st_ctime_ns)
        self._path, self._number, self._notes = path.absolute(), number, notes
        self._open(*self._parts[0])
        codecs = [stream.codec_context for stream in self._container.streams.audio]
        self.channels = [codec.channels if codec else 0 for codec in codecs]  # of each track
        self.rate: int = self._stream.codec_context.sample_rate
        self._layout = self._stream.codec_context.layout
        self._position = self._filled = 0  # in samples

    def close(self) -> None:
        """Close the file."""
        self._container.close()

    @property
    def stated_seconds(self) -> float | None:
        """The length in the open part's header, where FFmpeg has not guessed it from the bit rate."""
        stream, kind = self._stream, self._container.format.name.split(",")[0]
        if self._unbounded:
            return None
        if stream.duration and stream.time_base:
            stated = kind in ("wav", "aiff", "flac", "mov") or (kind == "mp3" and stream.start_time)
            return float(stream.duration * stream.time_base) if stated else None
        alone = kind == "matroska" and len(self._container.streams) == 1
        return self._container.duration / av.time_base if alone and self._container.duration else None

    @property
    def is_exact(self) -> bool:
        """Whether any sample can be reached without decoding those before it."""
        lossless = self._stream.codec_context.name.startswith(("pcm_", "flac"))
        simple = self._container.format.name in ("wav", "aiff", "flac")
        return lossless and simple and len(self._parts) == 1 and bool(self.stated_seconds)

    def blocks(self, start: int = 0) -> Iterator[tuple[int, Floats]]:
        """Yield each block's first sample number and its (samples, channels), from ``start`` or before."""
        waiting: list[Floats] = []
        for piece in self._pieces(start):
            if not waiting:
                first = self._position
            waiting.append(piece)
            self._position += len(piece)
            if (self._position - first) * piece.shape[1] >= _BLOCK_VALUES:
                yield first, np.concatenate(waiting)
                waiting = []
        if waiting:
            yield first, np.concatenate(waiting)

    def _open(self, start: int, end: int, **options: str) -> None:
        url = f"subfile,,start,{start},end,{end},,:" * (len(self._parts) > 1) + f"file:{self._path}"
        is_wav = _read(self._path, start, start + 4) == b"RIFF"
        usual = _OPTIONS | _WAV_OPTIONS if is_wav else _OPTIONS
        self._container = av.open(url, options=usual | options, **_LENIENT_TAGS)
        tracks = self._container.streams.audio
        if fault := _fault(tracks, self._number):
            self.close()
            raise UnusableAudioError(fault)
        self._stream, self._unbounded = tracks[self._number], bool(options)
        kind = self._container.format.name
        if kind == "wav" and not options and self._runs_on(start, end):
            self.close()
            self._open(start, end, ignore_length="1")
            self._notes.add(WRONG_LENGTH)
        elif kind == "ogg":
            tail = _read(self._path, max(start, end - (1 << 16)), end)
            flags = tail[tail.rfind(b"OggS\0") + 5 :][:1]
            self._notes.update([] if flags and flags[0] & 4 else [WRONG_LENGTH])

    def _runs_on(self, start: int, end: int) -> bool:
        """Say whether samples, and not tags or padding, follow the end that a WAV's header gives."""
        if not (self._stream.codec_context.name.startswith("pcm_") and self.stated_seconds):
            return False
        if (first := next(self._container.demux(self._stream)).pos) is None:
            return True  # it says that there are none
        self._container.seek(0)
        start += first + round(self.stated_seconds * (self._stream.codec_context.bit_rate or 0) / 8)
        rest = _read(self._path, start, min(end, start + (1 << 20)))
        chunk = re.match(rb"(?s)\0?[ -~]{4}(....)", rest)
        tagged = rest.startswith((b"TAG", b"ID3")) or (
            chunk and int.from_bytes(chunk[1], "little") < end - start
        )
        return not tagged and len(rest.strip(b"\0")) > _SMALLEST_PART_BYTES

    def _pieces(self, start: int) -> Iterator[Floats]:
        if start and self.is_exact and start < (self.stated_seconds or 0) * self.rate:
            with suppress(av.FFmpegError):
                self._container.seek(start, stream=self._stream)
                self._position = -1  # the next timestamp will tell
        yield from self._timed()
        for part in self._parts[1:]:
            self.close()
            try:
                self._open(*part)
            except (av.FFmpegError, UnusableAudioError):
                self._notes.add(DAMAGED)
                continue
            self._notes.add(JOINED)
            yield from self._timed()

    def _timed(self) -> Iterator[Floats]:
        """Yield one part's samples, with silence wherever its timestamps skip."""
        began = max(self._position, 0)
        origin = began - (self._container.start_time or 0) * self.rate / av.time_base
        jitter = 0.001 if self._container.format.name == "flac" else _JITTER_SECONDS
        untimed = self._container.format.name in ("mp3", "aac", "amr")  # FFmpeg makes their timestamps up
        resampler, shape = av.AudioResampler(), None
        for frame, after_damage in self._frames():
            due = self._position if frame.time is None or untimed else round(origin + frame.time * self.rate)
            if self._position < 0:
                self._position = max(due, 0)
            gap = due - self._position
            if gap < -_JITTER_SECONDS * self.rate or self._filled + gap > MOST_GAP_SECONDS * self.rate:
                origin -= gap  # the clock was set anew
                self._notes.add(JOINED)
            elif gap > (0 if after_damage else jitter * self.rate):
                if self._position > began:
                    self._notes.add(DAMAGED if after_damage or jitter < _JITTER_SECONDS else GAP)
                self._filled += gap
                for done in range(0, gap, self.rate):
                    yield np.zeros((min(gap - done, self.rate), self._layout.nb_channels), np.float32)
            if shape != (shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
                layout = (
                    frame.layout if frame.layout.nb_channels == self._layout.nb_channels else self._layout
                )
                # With nothing to change it builds no filter graph, whose threads only the collector frees.
                unchanged = (layout, self.rate) == (frame.layout, frame.sample_rate)
                resampler = av.AudioResampler(frame.format if unchanged else "flt", layout, self.rate)
            frame.pts = None
            yield from map(_samples, resampler.resample(frame))
        yield from map(_samples, resampler.resample(None))
        if (self._position - began) / self.rate < (self.stated_seconds or 0) - 3 * _JITTER_SECONDS:
            self._notes.add(WRONG_LENGTH)

    def _frames(self) -> Iterator[tuple[av.AudioFrame, bool]]:
        """Yield each frame that can be decoded, and whether the one before could not."""
        good = bad = 0
        failed = False
        try:
            for packet in self._container.demux(self._stream):
                if packet.is_corrupt:
                    self._notes.add(WRONG_LENGTH if self._container.format.name == "wav" else DAMAGED)
                try:
                    frames = self._stream.decode(packet)
                except av.FFmpegError:
                    bad, failed = bad + 1, True
                    continue
                for frame in frames:
                    if failed:  # at the very end, what fails is a tag
                        self._notes.add(DAMAGED)
                    yield frame, failed
                    good, failed = good + 1, False
        except av.FFmpegError:
            self._notes.add(DAMAGED)
        if bad > good:
            raise UnusableAudioError(_RUINED)


class _BigEndianWav:
    """A RIFX file, which FFmpeg declines or garbles, read through libsndfile."""

    is_exact = True

    def __init__(self, path: Path) -> None:
        import soundfile

        self._file = soundfile.SoundFile(os.fsencode(path))
        self.rate: int = self._file.samplerate
        self.channels = [self._file.channels]
        if self.rate not in RATES or self._file.channels > MOST_CHANNELS:
            self.close()
            raise RuntimeError("its header is out of range")
        self.stated_seconds = self._file.frames / self.rate

    def close(self) -> None:
        self._file.close()

    def blocks(self, start: int = 0) -> Iterator[tuple[int, Floats]]:
        try:
            position = self._file.seek(min(start, self._file.frames)) if start else 0
            while len(block := self._file.read(_BLOCK_VALUES // self.channels[0], "float32", always_2d=True)):
                yield position, block
                position += len(block)
        except RuntimeError as error:
            raise UnusableAudioError(_RUINED) from error


AnyTrack = Track | _BigEndianWav


def open_track(path: Path, number: int, notes: set[str]) -> "closing[AnyTrack]":
    """Open a track for a ``with`` block, or say why that cannot be done. Damage is added to ``notes``."""
    head = _read(path, 0, 64)
    with suppress(av.FFmpegError, RuntimeError):  # the second is libsndfile's
        return closing(_BigEndianWav(path) if head.startswith(b"RIFX") else Track(path, number, notes))
    if not head:
        raise UnusableAudioError("the file is empty. Copy or record it again.")
    if head.startswith(b"version https://git-lfs"):
        raise UnusableAudioError("the file is a Git LFS pointer, not audio. Run `git lfs pull` in its clone.")
    raise UnusableAudioError(
        "the file is not audio in a known format, or is damaged or cut short. "
        "Copy it again, or export it as WAV."
    )


def _samples(frame: av.AudioFrame) -> Floats:
    """Return (samples, channels), with full scale at 1."""
    if frame.format.name == "fltp" and len(frame.planes) == 1:  # most lossy mono, in many small frames
        return np.frombuffer(frame.planes[0], np.float32, frame.samples)[:, None]  # type: ignore[call-overload]
    raw = frame.to_ndarray()
    raw = raw.T if frame.format.is_planar else raw.reshape(frame.samples, -1)
    with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses what is not finite
        samples = raw.astype(np.float32)
    if raw.dtype.kind == "f":
        return samples
    return samples / np.float32(2 ** (frame.format.bits - 1)) - np.float32(raw.dtype.kind == "u")


def _fault(tracks: tuple[av.AudioStream, ...], number: int) -> str | None:
    codecs = [track.codec_context for track in tracks]
    if number >= len(codecs):
        return "the file has no audio track. Export it again with its sound."
    if codecs[number] is None or not codecs[number].channels or not codecs[number].sample_rate:
        return "its sound is damaged, or in a codec that cannot be read. Export it as WAV."
    if codecs[number].sample_rate not in RATES:
        return f"its header gives a rate of {codecs[number].sample_rate} Hz. Export it again at 16 kHz."
    counts: list[int] = [codec.channels for codec in codecs if codec]
    if sum(counts) > MOST_CHANNELS:
        return f"it has more than the limit of {MOST_CHANNELS} channels. Export the one with the voice."
    return None


@lru_cache(maxsize=256)
def _parts(path: Path, size: int, _changed: int) -> list[tuple[int, int]]:
    """Return the bytes of each file that was joined into this one. FFmpeg would stop after the first."""
    starts, step = [0], 1 << 20
    for beginning in (re.compile(pattern, re.DOTALL) for pattern in _BEGINNINGS):
        for at in range(0, size if beginning.match(_read(path, 0, 16)) else 0, step):
            for match in islice(beginning.finditer(_read(path, at, at + step + 16)), 4 * MOST_PARTS):
                if at + match.start() >= starts[-1] + _SMALLEST_PART_BYTES:
                    starts.append(at + match.start())
            if len(starts) > MOST_PARTS:
                raise UnusableAudioError(
                    f"it joins more than the limit of {MOST_PARTS} files. Export it as WAV."
                )
    return list(zip(starts, [*starts[1:], size], strict=True))


def _read(path: Path, start: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(max(end - start, 0))
