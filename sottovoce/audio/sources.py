"""Where a recording is kept, without loading it."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from sottovoce.audio.channels import Channel
from sottovoce.audio.decode import Spans, decode, decode_array, open_recording
from sottovoce.audio.frontend import Floats, FrontEnd
from sottovoce.errors import UnusableAudioError

_WORTH_REMEMBERING_BYTES = 1 << 20


class Source(ABC):
    """One recording: a waveform, or a stored spectrogram. Sources are hashable and can be pickled.

    Reading one that is missing or damaged raises ``UnusableAudioError``.
    """

    has_waveform: ClassVar[bool]

    @abstractmethod
    def digest(self) -> str:
        """Return a hash of the content, which does not depend on the file's name or place."""

    def power_floor(self) -> float:
        """Return the power to which quieter FFT bins of a waveform are raised. Normally there is none."""
        return 0.0

    def samples(self) -> Iterator[Floats]:
        """Yield 16 kHz mono blocks. Only a source that ``has_waveform`` can."""
        raise UnusableAudioError("it is a spectrogram with no waveform. Use the corpus's raw audio.")

    def samples_noting(self, notes: set[str]) -> Iterator[Floats]:
        """Do as ``samples`` does, and add a sentence to ``notes`` for each fault that was met."""
        return self.samples()

    def power(self) -> Floats:
        """Return (frames, 201) of power, 20 ms apart. Only a source with no waveform can."""
        raise UnusableAudioError("it is a waveform with no stored spectrogram. Read its samples.")

    def refusal(self, front_end: FrontEnd) -> str | None:
        """Say why this source cannot give a front end's frames, with the cure; ``None`` if it can."""
        return None

    def reading_order(self) -> tuple[str, int]:
        """Return a sort key for reading many sources. Rows of one file are far cheaper in order."""
        return "", 0


@dataclass(frozen=True)
class AudioFile(Source):
    """An audio file, or the given spans of it joined end to end."""

    path: Path
    spans: Spans = ()
    channel: Channel = None  # counted from 1, or "mix"; by default, wherever the voice is

    has_waveform: ClassVar[bool] = True

    def digest(self) -> str:
        """Return a hash of the file's bytes, a hyphen, and a hash of the spans and the channel."""
        spans = [(float(start), None if end is None else float(end)) for start, end in self.spans]
        part = f"{spans}{self.channel or ''}"
        return f"{file_digest(self.path)}-{hashlib.sha256(part.encode()).hexdigest()[:32]}"

    def samples(self) -> Iterator[Floats]:
        """Yield 16 kHz mono blocks."""
        return decode(self.path, self.spans, self.channel)

    def samples_noting(self, notes: set[str]) -> Iterator[Floats]:
        """Yield 16 kHz mono blocks, and note what the decoder mended or passed over."""
        return decode(self.path, self.spans, self.channel, notes=notes)


class AudioArray(Source):
    """Samples in memory, at any scale: one channel, or several along the shorter axis."""

    has_waveform: ClassVar[bool] = True

    def __init__(self, samples: ArrayLike, rate: float | None) -> None:
        from sottovoce.audio.media import MOST_CHANNELS, RATES

        if not isinstance(rate, int | float | np.number) or rate not in RATES:
            raise UnusableAudioError(
                f"its rate must be a whole number of hertz from {RATES[0]:,} to {RATES[-1]:,}, not {rate}."
            )
        array = np.asarray(samples)
        array = array[:, None] if array.ndim == 1 else array
        if array.dtype.kind not in "iuf" or array.ndim != 2 or not 1 <= min(array.shape) <= MOST_CHANNELS:
            raise UnusableAudioError(
                f"it must be real numbers, as (samples,) or (samples, channels), "
                f"not {array.dtype} {np.shape(samples)}."
            )
        self._samples = (array if len(array) >= array.shape[1] else array.T).astype(np.float32, copy=False)
        self._rate = int(rate)

    def digest(self) -> str:
        """Return a hash of the samples, their shape and their rate."""
        return hashlib.sha256(
            f"{self._rate} {self._samples.shape}".encode() + self._samples.tobytes()
        ).hexdigest()

    def samples(self) -> Iterator[Floats]:
        """Yield 16 kHz mono blocks."""
        return decode_array(self._samples, self._rate)


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file. A large one that many sources share is read once."""
    with open_recording(path) as file:
        status = os.fstat(file.fileno())
        if status.st_size < _WORTH_REMEMBERING_BYTES:
            return hashlib.sha256(file.read()).hexdigest()
    return _large_digest(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=4096)
def _large_digest(path: Path, _version: tuple[int, ...]) -> str:
    with open_recording(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
