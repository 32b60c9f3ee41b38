"""The timeline: a line of JSON a minute, in a file for each day of running.

Files are only appended to, so damage costs the lines that it touches and no more. They are numbered and
counted, not dated, so no jump of the clock can erase or keep any.
"""

import json
import math
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from sottovoce.edge.folder import Folder, LockedError
from sottovoce.errors import SottovoceError
from sottovoce.protocol.devices import Condition, DeviceFlag
from sottovoce.storage.formats import require_version
from sottovoce.storage.migrations import device_store

MINUTES_A_FILE = 24 * 60
KEEP_DAYS = 90
_VERSION = 3
_LONGEST_LINE = 100_000


@dataclass(frozen=True, kw_only=True)
class Minute:
    """One minute of running. It has scores, and never audio, traits or codes."""

    time: float  # of its start, in Unix seconds
    clock: str  # "set", "unset" where the time is a guess, or "replay"
    condition: Condition
    scores: list[float]  # one for each tick with the wearer's speech
    median: float | None
    threshold: float | None
    flag: str | None  # the id of the flag that was up
    baseline: float | None = None
    tasks: dict[str, float] = field(default_factory=dict)  # each other task's mean over those ticks
    first_of_run: bool = False  # the loop started in this minute


class History:
    """Reads and appends minutes. Those that cannot be written wait in memory, up to a day of them."""

    def __init__(self, folder: Folder, keep_days: int = KEEP_DAYS) -> None:
        self.damaged_lines = 0  # met while reading
        self._folder = folder
        self._keep_days = keep_days
        self._waiting: deque[Minute] = deque(maxlen=MINUTES_A_FILE)
        self._place: tuple[int, int] | None = None  # the open file's number, and the lines in it

    def minutes(self, days: int | None = None) -> Iterator[Minute]:
        """Yield the minutes of the last files, or of all, in the order they were written."""
        for path in self._files()[-days if days else 0 :]:
            newer, lines = [], 0
            for line in self._lines(path):
                lines += 1
                try:
                    yield _minute(self._folder.plaintext(line), path)
                except LockedError:
                    raise
                except SottovoceError as error:
                    newer.append(error)
                except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                    self.damaged_lines += 1
            if newer and len(newer) >= min(2, lines):  # one among others is a flipped bit
                raise newer[0]
            self.damaged_lines += len(newer)

    def add(self, minute: Minute) -> None:
        """Queue a minute for ``flush``."""
        self._waiting.append(minute)

    def flush(self) -> bool:
        """Write the minutes that wait, or raise ``OSError`` and keep them. Say whether old days went."""
        dropped = False
        while self._waiting:
            number, count = self._place or self._find_place()
            if count >= MINUTES_A_FILE:
                number, count = number + 1, 0
            if count == 0 or self._place is None:
                dropped |= self._drop_before(number - self._keep_days + 1)
            self._append(self._folder.history / f"{number:06}.jsonl", self._waiting[0])
            self._waiting.popleft()
            self._place = number, count + 1
        return dropped

    def _files(self) -> list[Path]:
        return sorted(self._folder.history.glob("[0-9]" * 6 + ".jsonl"))

    def _lines(self, path: Path) -> Iterator[bytes]:
        try:
            with path.open("rb") as file:
                yield from filter(bytes.strip, iter(lambda: file.readline(_LONGEST_LINE), b""))
        except OSError:
            self.damaged_lines += 1

    def _find_place(self) -> tuple[int, int]:
        files = self._files()
        return (int(files[-1].stem), sum(1 for _ in self._lines(files[-1]))) if files else (1, 0)

    def _drop_before(self, number: int) -> bool:
        old = [path for path in self._files() if int(path.stem) < number]
        for path in old:
            path.unlink()
        return bool(old)

    def _append(self, path: Path, minute: Minute) -> None:
        line = self._folder.stored_form(_line(minute), device_store.MINUTE_PADDING)
        self._folder.history.mkdir(mode=0o700, exist_ok=True)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
            size = os.fstat(file.fileno()).st_size
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write((b"\n" if torn else b"") + line + b"\n")
            file.flush()
            if minute.clock != "replay":
                os.fsync(file.fileno())


def flags_in(minutes: Iterable[Minute]) -> list[DeviceFlag]:
    """Return the flags that some minutes show, to the minute, oldest first."""
    flags: list[DeviceFlag] = []
    for minute in minutes:
        if flags and flags[-1].cleared_at is None and flags[-1].id != minute.flag:
            flags[-1] = replace(flags[-1], cleared_at=minute.time)
        if minute.flag and not (flags and flags[-1].id == minute.flag):
            flags.append(DeviceFlag(minute.flag, minute.time, None))
    return flags


def _line(minute: Minute) -> bytes:
    fields = {"version": _VERSION, **asdict(minute)}
    return json.dumps(fields | {"crc": _crc(fields)}, separators=(",", ":"), allow_nan=False).encode()


def _crc(fields: dict[str, object]) -> int:
    return zlib.crc32(json.dumps(fields).encode())


def _minute(line: bytes, path: Path) -> Minute:
    fields: Any = device_store.upgraded_minute(json.loads(line))
    require_version(fields["version"], _VERSION, path)
    if fields.pop("crc") != _crc(fields):
        raise ValueError("the checksum differs")
    fields = device_store.with_first_of_run(fields)
    del fields["version"]
    minute = Minute(**fields | {"condition": Condition(fields["condition"])})
    DeviceFlag(minute.flag or "none", minute.time, None)  # raises for an id or a time that is out of range
    if not all(map(math.isfinite, [minute.time, *minute.scores, minute.median or 0, minute.threshold or 0])):
        raise ValueError("not a number")
    return minute
