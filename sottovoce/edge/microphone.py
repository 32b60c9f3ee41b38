"""The microphone, through PortAudio. It may be missing, unplugged, muted or plugged in again."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.edge.inference import TICK_SAMPLES, TICK_SECONDS
from sottovoce.edge.pcm import Mono
from sottovoce.edge.sources import WAIT_SECONDS, Sound, TickSource
from sottovoce.errors import SottovoceError

_USUAL_RATE = 48_000
_BLOCK_SECONDS = 0.25
_MOST_BLOCKS = 120  # if the loop falls 30 s behind, the oldest audio is dropped
_STALL_SECONDS = 3
_RETRY_SECONDS = 5
_DEAD_TICKS = 12
_CURE = "Check that it is plugged in and that nothing else is using it, or choose another with --microphone."


class _Capture:
    """One open stream, as 16 kHz mono."""

    def __init__(self, device: str | None) -> None:
        try:
            import sounddevice
        except (ImportError, OSError) as error:
            raise SottovoceError(
                "The microphone needs sounddevice and PortAudio. Install them: `pip install sounddevice` "
                "and `sudo apt install libportaudio2`."
            ) from error
        self._blocks: deque[Floats] = deque(maxlen=_MOST_BLOCKS)
        try:
            # PortAudio lists devices only as it starts, so a restart is how it finds one that is new.
            with suppress(sounddevice.PortAudioError):
                sounddevice._terminate()
            sounddevice._initialize()
            self._stream = self._opened(sounddevice, int(device) if device and device.isdecimal() else device)
        except (sounddevice.PortAudioError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise SottovoceError(f"The microphone cannot be opened ({reason}). {_CURE}") from error
        self._mono = Mono(self._stream.samplerate, self._stream.channels)

    def take(self) -> Floats:
        """Return the samples that have arrived."""
        blocks = [self._mono.of(self._blocks.popleft()) for _ in range(len(self._blocks))]
        return np.concatenate([np.empty(0, np.float32), *blocks])

    def close(self) -> None:
        """Stop recording."""
        self._stream.close(ignore_errors=True)

    def _opened(self, sounddevice: Any, device: int | str | None) -> Any:
        """Ask for both channels, or the sound system could hand over an I2S microphone's dead one."""
        native = sounddevice.query_devices(device, "input")
        channels = min(native["max_input_channels"], 2)
        for rate in (_USUAL_RATE, native["default_samplerate"]):
            with suppress(sounddevice.PortAudioError):
                return self._started(sounddevice, device, rate, channels)
        return self._started(sounddevice, device, SAMPLE_RATE, 1)

    def _started(self, sounddevice: Any, device: int | str | None, rate: float, channels: int) -> Any:
        stream = sounddevice.InputStream(
            device=device,
            samplerate=rate,
            channels=channels,
            dtype="float32",
            blocksize=round(rate * _BLOCK_SECONDS),
            callback=lambda block, *_: self._blocks.append(block.copy()),
        )
        stream.start()
        return stream


class Microphone(TickSource):
    """Gives a tick every five seconds whatever happens: one with no samples while it cannot listen."""

    live = True

    def __init__(
        self,
        device: str | None,
        now: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._device, self._now, self._sleep = device, now, sleep
        self._began = now()
        self._capture: _Capture | None = None
        self._pending = np.empty(0, np.float32)
        self._last_data = self._last_tick = self._next_try = 0.0
        self._dead_ticks = 0

    @property
    def seconds(self) -> float:
        """The time since it was made, on a clock that never jumps."""
        return self._now() - self._began

    def read(self, *, listening: bool) -> Sound | None:
        """Return the next tick. When it is not ``listening``, the microphone is closed."""
        if not listening:
            self.close()
            self.issue = None
        elif self._capture is None and self.seconds >= self._next_try:
            self._open()
        if len(self._pending) < TICK_SAMPLES:
            self._sleep(WAIT_SECONDS)
            self._gather()
        if len(self._pending) >= TICK_SAMPLES:
            samples, self._pending = np.split(self._pending, [TICK_SAMPLES])
            self._dead_ticks = 0 if np.ptp(samples) else self._dead_ticks + 1
            dead = "The microphone gives only digital silence. Check that it is not muted."
            self.issue = dead if self._dead_ticks >= _DEAD_TICKS else None
            return self._sound(samples)
        overdue = self.seconds - self._last_tick >= TICK_SECONDS
        return self._sound(None) if self._capture is None and overdue else None

    def close(self) -> None:
        """Stop recording, and drop what has not been heard."""
        if self._capture:
            self._capture.close()
        self._capture, self._pending = None, np.empty(0, np.float32)

    def recording(self, ticks: int) -> Iterator[Floats]:
        """Yield this many ticks, then close. Raise if the microphone fails."""
        self._next_try, self.issue = 0, None
        try:
            while ticks:
                sound = self.read(listening=True)
                if self.issue:
                    raise SottovoceError(self.issue)
                if sound and sound.samples is not None:
                    ticks -= 1
                    yield sound.samples
        finally:
            self.close()

    def _open(self) -> None:
        try:
            self._capture, self._last_data = _Capture(self._device), self.seconds
        except SottovoceError as error:
            self.issue, self._next_try = str(error), self.seconds + _RETRY_SECONDS

    def _gather(self) -> None:
        if self._capture is None:
            return
        if len(samples := self._capture.take()):
            self._pending, self._last_data = np.concatenate([self._pending, samples]), self.seconds
        elif self.seconds - self._last_data > _STALL_SECONDS:
            self.close()
            self.issue = f"The microphone has stopped sending audio. {_CURE}"
            self._next_try = self.seconds + _RETRY_SECONDS

    def _sound(self, samples: Floats | None) -> Sound:
        self._last_tick = self.seconds
        return Sound(max(self._last_tick - TICK_SECONDS, 0), samples)
