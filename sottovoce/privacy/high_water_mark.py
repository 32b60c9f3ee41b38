"""The high-water mark: how far a cohort's ledger has come, kept apart from it.

An older copy of a ledger is a valid chain, so only a record that was not restored with it can expose it.

It is JSON: ``version`` (1), ``cohort``, ``entries`` and ``head``.
"""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sottovoce.storage.files import flush
from sottovoce.storage.formats import DamagedError, Format

_FORMAT = Format(version=1, cure="Put it back.")


def default_marks() -> Path:
    """Return the folder of marks: under ``$SOTTOVOCE_STATE``, else in the user's state folder."""
    if chosen := os.environ.get("SOTTOVOCE_STATE"):
        return Path(chosen).expanduser() / "marks"
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "sottovoce" / "marks"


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

    def read(self) -> tuple[int, str] | None:
        """Return the number and hash of the last entry marked, or ``None`` if there is no sound mark."""
        with suppress(OSError, DamagedError), _FORMAT.read(self.path) as stored:
            if 0 < int(stored["entries"]) < 2**63:
                return int(stored["entries"]), str(stored["head"])
        return None

    def write(self, entries: int, head: str) -> None:
        """Move the mark, so that it survives a power cut."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _FORMAT.write(self.path, {"cohort": self.cohort, "entries": entries, "head": head})
        flush(self.folder)
