"""A party's log of what it did: lines of JSON, each hashed with the one before, as a ledger's entries are.

An altered or removed line breaks the chain. Lines cut from the end, or a chain written anew, show only
against a head that was noted elsewhere.

A line of ``events.jsonl`` has ``version`` (1), ``number``, ``time``, ``kind``, ``facts`` and ``hash``: the
SHA-256 of the previous hash (empty at first), ``number``, ``time``, ``kind`` and ``facts`` as they stand in
the line, joined by newlines. The kinds:

- Both parties: ``started``, ``stopped``, ``restarted``, ``joined``.
- The coordinator: ``certificate``, ``invited``, ``revoked``, ``connected``, ``refused`` (at most five an hour
  for one caller and reason), ``submitted``, ``cancelled``, ``convened``, ``round``, ``left out``,
  ``warning``, ``paused``, ``finished``, ``published``.
- A site: ``approved``, ``declined``, and ``sent`` with the declaration, the refusal's code, or the count and
  SHA-256 of the noised values.
"""

import hashlib
import json
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from sottovoce.errors import SottovoceError
from sottovoce.storage.formats import require_version

EVENTS_VERSION = 1


def link(previous: str, number: int, time: str, subject: str, event: str) -> str:
    """Return the hash of one entry of a chain."""
    return hashlib.sha256(f"{previous}\n{number}\n{time}\n{subject}\n{event}".encode()).hexdigest()


@dataclass(frozen=True)
class EventLog:
    """One file, which any number of processes may add to."""

    path: Path

    def add(self, kind: str, **facts: object) -> None:
        """Record an event."""
        with (
            FileLock(f"{self.path}.lock", mode=0o600),
            os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file,
        ):
            last = self._parsed(line, "its last line") if (line := _last_line(file)) else None
            entry = {
                "version": EVENTS_VERSION,
                "number": last["number"] + 1 if last else 1,
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
                "kind": kind,
                "facts": facts,
            }
            entry["hash"] = _hash(last["hash"] if last else "", entry)
            file.write(json.dumps(entry).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def read(self) -> Iterator[dict[str, Any]]:
        """Yield every event, verified."""
        if not self.path.exists():
            return
        head = ""
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):  # it is being written, or a crash cut it short
                    return
                entry = self._parsed(line, f"line {number:,}")
                if entry["number"] != number or entry["hash"] != (head := _hash(head, entry)):
                    raise self._broken(f"line {number:,}")
                yield entry

    def check_appendable(self) -> None:
        """Raise if ``add`` would refuse, which depends on the last line alone."""
        if self.path.exists():
            with FileLock(f"{self.path}.lock", mode=0o600), self.path.open("r+b") as file:
                if line := _last_line(file):
                    self._parsed(line, "its last line")

    def count(self) -> int:
        """Verify the log, and return how many events it holds."""
        return sum(1 for _ in self.read())

    def _parsed(self, line: bytes, place: str) -> dict[str, Any]:
        try:
            entry = json.loads(line)
            require_version(entry["version"], EVENTS_VERSION, self.path)
            if entry.keys() != {"version", "number", "time", "kind", "facts", "hash"}:
                raise ValueError("other fields")
            return entry | {"number": int(entry["number"])}
        except (ValueError, KeyError, TypeError) as error:
            raise self._broken(place) from error

    def _broken(self, place: str) -> SottovoceError:
        return SottovoceError(
            f"{self.path}: {place} was altered, or a line before it removed. Put back a copy from a backup, "
            "or move the file away as evidence and a new log will begin."
        )


def _hash(previous: str, entry: dict[str, Any]) -> str:
    return link(previous, entry["number"], entry["time"], entry["kind"], json.dumps(entry["facts"]))


def _last_line(file: BinaryIO) -> bytes:
    """Return the last whole line, and leave the file ready for the next, without any that a crash tore."""
    if not os.fstat(file.fileno()).st_size:
        return b""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        line = text[text.rfind(b"\n", 0, max(end - 1, 0)) + 1 : end]
    file.truncate(end)
    file.seek(end)
    return line
