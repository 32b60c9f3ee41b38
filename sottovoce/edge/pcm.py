"""Raw PCM of any rate, width and number of channels, as the 16 kHz mono that the loop hears."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import soxr

from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.audio.vad import voiced_chunks

# By ALSA's names: a sample's bytes, and how many of the lowest hold it.
_WIDTHS = {
    "U8": (1, 1),
    "S16_LE": (2, 2),
    "S24_3LE": (3, 3),
    "S24_LE": (4, 3),
    "S32_LE": (4, 4),
    "FLOAT_LE": (4, 4),
}
_MEMORY_SECONDS, _LOUDER = 10, 2
_PACE_SECONDS, _PACE_SPELLS, _PACE_SLACK, _STEADY_PACE = 10, 3, 0.2, 0.05
_TRIAL_TICKS, _TRIAL_SPEED, _TRIAL_SHARE, _TRIAL_WINS = 120, 3, 0.3, 3


@dataclass(frozen=True)
class Pcm:
    """How a pipe's bytes are laid out."""

    rate: int = SAMPLE_RATE
    channels: int = 1
    format: str = "S16_LE"

    @property
    def frame_bytes(self) -> int:
        """The size of one sample of every channel."""
        return _WIDTHS[self.format][0] * self.channels

    def decoded(self, data: bytes) -> Floats:
        """Turn whole frames into (frames, channels) from -1 to 1."""
        if self.format == "FLOAT_LE":
            return np.frombuffer(data, "<f4").reshape(-1, self.channels)
        width, used = _WIDTHS[self.format]
        words = np.zeros((len(data) // width, 4), np.uint8)
        words[:, 4 - used :] = np.frombuffer(data, np.uint8).reshape(-1, width)[:, :used]
        words[:, 3] ^= 0x80 * (self.format == "U8")
        return (words.view("<i4").astype(np.float32) / np.float32(2**31)).reshape(-1, self.channels)


class Mono:
    """Takes the liveliest channel, since an I2S microphone fills one of two, and resamples it."""

    def __init__(self, rate: float, channels: int) -> None:
        self._rate, self._power, self._channel = rate, np.zeros(channels), 0
        self._resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1, dtype="float32")

    def of(self, frames: Floats, *, last: bool = False) -> Floats:
        """Convert the next (frames, channels)."""
        rows = np.nan_to_num(frames.T.clip(-1e6, 1e6), copy=False)
        if len(frames) and len(rows) > 1:
            self._power *= np.exp(-len(frames) / self._rate / _MEMORY_SECONDS)
            self._power += [len(row) * row.var() for row in rows]
            if self._power.max() > _LOUDER * self._power[self._channel]:
                self._channel = int(self._power.argmax())
        samples = np.ascontiguousarray(rows[self._channel])
        return samples if self._rate == SAMPLE_RATE else self._resampler.resample_chunk(samples, last)


class RateCheck:
    """Notices a pipe that is not what it was said to be: by its pace if it is live, else by its sound."""

    def __init__(self, pcm: Pcm, now: Callable[[], float] = time.monotonic) -> None:
        self._pcm, self._now = pcm, now
        self._paces: deque[float] = deque(maxlen=_PACE_SPELLS)
        self._began, self._bytes, self._reads, self._waits = now(), 0, 0, 0
        self._ticks = self._wins = 0

    def arrived(self, count: int, *, waited: bool) -> None:
        """Count some bytes. Only a sender that keeps the loop waiting has a pace of its own."""
        self._bytes, self._reads, self._waits = self._bytes + count, self._reads + 1, self._waits + waited
        if (seconds := self._now() - self._began) >= _PACE_SECONDS:
            if self._waits >= max(self._reads / 4, seconds):
                self._paces.append(self._bytes / self._pcm.frame_bytes / seconds)
            else:
                self._paces.clear()
            self._began, self._bytes, self._reads, self._waits = self._now(), 0, 0, 0

    def check_speed(self, samples: Floats) -> None:
        """Try whether one of the first ticks is more like speech when it is played faster."""
        self._ticks += 1
        if self._ticks <= _TRIAL_TICKS and self._wins < _TRIAL_WINS:
            faster = voiced_chunks(soxr.resample(samples, SAMPLE_RATE * _TRIAL_SPEED, SAMPLE_RATE)).mean()
            self._wins += faster > _TRIAL_SHARE and faster > voiced_chunks(samples).mean()

    @property
    def issue(self) -> str | None:
        """What seems wrong."""
        paces = np.array(self._paces) / self._pcm.rate
        steady = len(paces) == _PACE_SPELLS and np.ptp(paces) < _STEADY_PACE * paces.mean()
        if steady and abs(np.log(paces.mean())) > _PACE_SLACK:
            symptom = f"arrives {'faster' if paces.mean() > 1 else 'slower'} than it would if it were"
        elif self._wins >= _TRIAL_WINS:
            symptom = "sounds like speech played too slowly, so it is probably not"
        else:
            return None
        return (
            f"Standard input {symptom} {self._pcm.rate} Hz, {self._pcm.channels}-channel {self._pcm.format}. "
            "Scores cannot be trusted. Give its true --rate, --channels and --format."
        )
