"""A device's small JSON files, and the locks on its folders."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.storage.files import flush
from sottovoce.storage.formats import Format

_FORMAT = Format(version=2, cure="It will be written afresh.")
_LOCK_WAIT_SECONDS = 600


def read_record(path: Path) -> dict[str, Any]:
    """Return a file's fields, or none if there is no such file. Raise ``DamagedError`` for a damaged one."""
    with suppress(FileNotFoundError, NotADirectoryError), _FORMAT.read(path) as fields:
        return fields
    return {}


def write_or_empty(path: Path, fields: dict[str, Any]) -> bool:
    """Replace a file whose damage is read in the safe way. On a full card, empty it and return ``False``."""
    try:
        write_record(path, fields)
    except OSError:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        return False
    return True


def write_record(path: Path, fields: dict[str, Any]) -> None:
    """Replace a file, so that a power cut leaves the old one or the new one."""
    _FORMAT.write(path, fields)
    flush(path.parent)


def link_folder(state: Path) -> Path:
    """Return the folder that holds everything the link stores."""
    return state / "link"


@contextmanager
def locked(state: Path) -> Iterator[None]:
    """Keep other processes from changing the models or the enrolment. It writes nothing."""
    with folder_lock(link_folder(state), _LOCK_WAIT_SECONDS) as won:
        if not won:
            raise SottovoceError(f"{link_folder(state)}: an update holds it. Stop the loop, and try again.")
        yield


@contextmanager
def folder_lock(folder: Path, seconds: float) -> Iterator[bool]:
    """Try for this long, and yield whether the lock was won. It dies with its holder.

    The folder itself is locked, so a full card needs no room for a lock file.
    """
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + seconds
    try:
        while not (won := _took(descriptor)) and time.monotonic() < deadline:
            time.sleep(0.05)
        yield won
    finally:
        os.close(descriptor)


def _took(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
