"""The high-water mark: how far a cohort's ledger has come, kept apart from it.

An older copy of a ledger is a valid chain, so only a record that was not restored with it can expose it. The
mark also repeats the ledger's totals, from which ``site recover`` rebuilds a ledger that is lost.

It is JSON with ``version`` (2), ``cohort``, ``entries``, ``head`` and ``sha256``. Its ``totals`` hold the
``opening``, the ``key`` of the pseudonyms, and the ``events`` with how often each occurred.
"""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sottovoce.privacy.chain import LedgerState, Opening, event_fields, event_from
from sottovoce.storage.files import flush
from sottovoce.storage.formats import DamagedError, Format

_FORMAT = Format(version=2, cure="Put it back.")


def default_marks() -> Path:
    """Return the folder of marks: under ``$SOTTOVOCE_STATE``, else in the user's state folder."""
    chosen = os.environ.get("SOTTOVOCE_STATE")
    if chosen:
        return Path(chosen).expanduser() / "marks"
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "sottovoce" / "marks"


@dataclass(frozen=True)
class Totals:
    """All that a ledger must never forget."""

    opening: Opening
    key: bytes
    state: LedgerState

    def stored(self) -> dict[str, Any]:
        """Return the totals as JSON data."""
        events = [[event_fields(event), count] for event, count in self.state.events().items()]
        return {"opening": event_fields(self.opening), "key": self.key.hex(), "events": events}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Totals":
        """Undo ``stored``."""
        state = LedgerState()
        for fields, count in stored["events"]:
            state.apply(event_from(fields), count)
        return cls(event_from(stored["opening"]), bytes.fromhex(stored["key"]), state)


@dataclass(frozen=True)
class Mark:
    """The number and hash of a ledger's last entry. A mark of version 1 has no totals."""

    entries: int
    head: str
    totals: Totals | None


@dataclass(frozen=True)
class HighWaterMark:
    """One cohort's mark. It is named after the cohort, so a second ledger for the same one is noticed."""

    folder: Path
    cohort: str

    @property
    def path(self) -> Path:
        """Where it is stored."""
        name = " ".join(self.cohort.casefold().split())
        return self.folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.json"

    def read(self) -> Mark | None:
        """Return the mark, or ``None`` if it is missing or damaged."""
        return read_mark(self.path)

    def write(self, totals: Totals) -> None:
        """Move the mark, so that it survives a power cut."""
        state = totals.state
        fields = {"cohort": self.cohort, "entries": state.entries, "head": state.head}
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _FORMAT.write(self.path, fields | {"totals": totals.stored()})
        flush(self.folder)


def read_mark(path: Path) -> Mark | None:
    """Return the mark in a file, or ``None`` if it is missing or damaged."""
    with suppress(OSError, DamagedError), _FORMAT.read(path) as stored:
        entries = int(stored["entries"])
        totals = Totals.from_stored(stored["totals"]) if "totals" in stored else None
        if 0 < entries < 2**63:
            return Mark(entries, str(stored["head"]), totals)
    return None
