"""Notices when the hub cannot store flags, so that the pages, the alerts and ``hub status`` can say so."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sottovoce.hub.database import Hub

_MARKER = "cannot-store"  # an empty file, which needs no room on the disk
_CHECK_SECONDS = 5
_SMALL_BYTES, _LARGE_BYTES = 16, 256_000  # the second is more than any report needs


class StorageMonitor:
    """The state of a serving hub's storage. It is kept in memory, where a full disk cannot hide it."""

    def __init__(self, folder: Path, log: Callable[[str], None]) -> None:
        self.failing_since: float | None = None
        self._marker = folder / _MARKER
        self._log = log
        self._next_check = 0.0

    def failed(self, reason: object) -> None:
        """Record that a write has failed. Any thread may call this."""
        self._next_check = time.monotonic() + _CHECK_SECONDS
        if self.failing_since is None:
            self.failing_since = time.time()
            with suppress(OSError):
                self._marker.touch()
            self._log(f"Warning: {_in_words(reason)}")

    def check(self, hub: Hub) -> None:
        """Try a write every few seconds. After a failure, only a large one counts as a recovery."""
        if time.monotonic() < self._next_check or hub.is_locked():
            return
        self._next_check = time.monotonic() + _CHECK_SECONDS
        reason = hub.write_error(_LARGE_BYTES if self.failing_since else _SMALL_BYTES)
        if reason:
            self.failed(reason)
            return
        if self.failing_since:
            self._log("The hub can store flags again.")
        self.reset()

    def reset(self) -> None:
        """Forget any failure."""
        self.failing_since = None
        with suppress(OSError):
            self._marker.unlink()


def storage_errors(hub: Hub) -> list[str]:
    """Say, from outside the serving process, whether flags cannot be stored."""
    reason = hub.write_error(_LARGE_BYTES)
    if reason is None and (hub.folder / _MARKER).exists():
        reason = "the service's writes are failing"
    return [_in_words(reason)] if reason else []


def _in_words(reason: object) -> str:
    return f"The hub cannot store flags ({reason}). Check the free space and the permissions."
