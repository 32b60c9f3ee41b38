"""Where the loop's audio comes from: a file or a pipe here, and ``microphone`` beside it."""

import os
import select
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sottovoce.audio.frontend import SAMPLE_RATE, Floats, fixed_blocks
from sottovoce.edge.inference import TICK_SAMPLES, TICK_SECONDS
from sottovoce.edge.pcm import Mono, Pcm, RateCheck
from sottovoce.errors import SottovoceError, UnusableAudioError

WAIT_SECONDS = 0.5  # the longest that a source keeps the loop from its other duties
_LEAST_SAMPLES = SAMPLE_RATE // 2  # in the last tick of a stream
_STALL_SECONDS = 120
_READ_BYTES = 65_536
_CONTAINERS = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"FORM", b"ID3\x03", b"ID3\x04")


@dataclass(frozen=True, eq=False)
class Sound:
    """One tick's audio, and when it began on the source's clock. Without samples, nothing was heard."""

    time: float
    samples: Floats | None


class TickSource(ABC):
    """A supply of ticks."""

    live = False  # whether its clock is the world's
    ended = False
    issue: str | None = None

    @property
    @abstractmethod
    def seconds(self) -> float:
        """The time on its clock."""

    @abstractmethod
    def read(self, *, listening: bool) -> Sound | None:
        """Return the next tick, or ``None`` if it is not complete after a short wait."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the input."""


class _Stream(TickSource):
    """Audio whose clock is the count of its own samples."""

    _ticks = 0

    @property
    def seconds(self) -> float:
        return float(self._ticks * TICK_SECONDS)

    def _sound(self, samples: Floats, listening: bool) -> Sound | None:
        if len(samples) < _LEAST_SAMPLES:
            return None
        sound = Sound(self.seconds, samples if listening else None)
        self._ticks += 1
        return sound


class FileSource(_Stream):
    """A recording in any format that ``score`` reads, of any length."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        from sottovoce.audio.decode import decode  # a loop at the microphone does without its memory

        self._path, self._warn, self._notes = path, warn, set[str]()
        self._decoded = decode(path, any_length=True, notes=self._notes)
        self._blocks = fixed_blocks(self._audible(), TICK_SAMPLES)
        self._first = [next(self._blocks, None)]  # a bad file is refused before the store is touched

    def read(self, *, listening: bool) -> Sound | None:
        """Return the next tick."""
        samples = self._first.pop() if self._first else next(self._blocks, None)
        self.ended = samples is None
        return None if samples is None else self._sound(samples, listening)

    def close(self) -> None:
        """Close the file."""
        self._decoded.close()

    def _audible(self) -> Iterator[Floats]:
        from sottovoce.audio.decode import SILENT_AUDIO

        try:
            yield from self._decoded
        except UnusableAudioError as error:
            if str(error) != SILENT_AUDIO:  # to the loop, silence is an ordinary input
                raise SottovoceError(f"{self._path}: {error}") from error
        for note in sorted(self._notes):
            self._warn(f"{self._path}: {note}")


class PipeSource(_Stream):
    """Raw PCM, until the pipe closes."""

    def __init__(self, descriptor: int, pcm: Pcm) -> None:
        self._descriptor, self._pcm = descriptor, pcm
        self._mono, self._check = Mono(pcm.rate, pcm.channels), RateCheck(pcm)
        self._bytes, self._samples = b"", np.empty(0, np.float32)
        self._last_data, self._fresh = time.monotonic(), True

    def read(self, *, listening: bool) -> Sound | None:
        """Return the next tick, if the rest of it arrives soon."""
        if len(self._samples) < TICK_SAMPLES and not self._gathered():
            return None
        samples, self._samples = np.split(self._samples, [TICK_SAMPLES])
        if listening and len(samples) == TICK_SAMPLES:
            self._check.check_speed(samples)
        self.issue = self._check.issue
        return self._sound(samples, listening)

    def close(self) -> None:
        """Drop what has not been heard."""
        self._bytes, self._samples = b"", np.empty(0, np.float32)

    def _gathered(self) -> bool:
        """Read once, and say whether a tick is complete."""
        waited = not select.select([self._descriptor], [], [], 0)[0]
        if waited and not select.select([self._descriptor], [], [], WAIT_SECONDS)[0]:
            if time.monotonic() - self._last_data > _STALL_SECONDS:
                self.issue = "No audio is arriving on standard input. Check the program that sends it."
            return False
        data = os.read(self._descriptor, _READ_BYTES)
        if self._fresh and data.startswith(_CONTAINERS):
            raise SottovoceError(
                "standard input holds an audio file, and must be raw PCM. Give the file's path to --input, "
                "or record with `arecord -t raw -f S16_LE -r 16000 -c 1`."
            )
        self._check.arrived(len(data), waited=waited)
        self._last_data, self.ended, self._fresh = time.monotonic(), not data, False
        self._bytes += data
        whole = len(self._bytes) - len(self._bytes) % self._pcm.frame_bytes
        frames, self._bytes = self._pcm.decoded(self._bytes[:whole]), self._bytes[whole:]
        self._samples = np.concatenate([self._samples, self._mono.of(frames, last=self.ended)])
        return self.ended or len(self._samples) >= TICK_SAMPLES
