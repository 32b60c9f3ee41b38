"""A lock on a folder. It needs no space on the card, and dies with its holder."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def folder_lock(folder: Path, seconds: float) -> Iterator[bool]:
    """Try for this long, and yield whether the lock was won."""
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + seconds
    try:
        while not (won := _took(descriptor)) and time.monotonic() < deadline:
            time.sleep(0.05)
        yield won
    finally:
        os.close(descriptor)


def _took(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
