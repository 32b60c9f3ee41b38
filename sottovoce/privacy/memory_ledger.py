"""A simulated site's ledger, held in memory.

A simulation throws its ledgers away, so nothing is gained by flushing each charge to disk. This is the real
ledger's code for charging, refusing and storing replies. It lacks only what guards a file: the lock, the
high-water mark and the check for edits. A real site must never use it, since a crash would lose its charges.
"""

import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from sottovoce.privacy.ledger import Ledger


class MemoryLedger(Ledger):
    """Starts as a copy of a ledger on disk, which it never writes to."""

    def __init__(self, original: Ledger) -> None:
        self.path = original.path
        self.opening = original.opening
        self.key = original.key
        self.privacy_filter = original.privacy_filter
        self.mark = original.mark
        self._state = original.state()
        self._lock = threading.Lock()
        self._database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._database.close)
        with original._verified() as database:
            self._database.executescript("\n".join(database.iterdump()))

    @contextmanager
    def _verified(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            self._database.execute("BEGIN")
            try:
                yield self._database
            finally:
                self._database.rollback()  # of whatever was not committed

    def _move_mark(self) -> None:
        """There is no file of which an older copy could be put back."""
