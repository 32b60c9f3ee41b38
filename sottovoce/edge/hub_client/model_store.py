"""The models that a device has been sent. The link writes them, and the loop reads them.

A model's file is complete before the index names it, and the index is replaced in one step. So the
loop sees the store as it was before an update or as it is after, wherever the update is cut off.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sottovoce.edge.records import link_folder, read_record, write_record
from sottovoce.errors import SottovoceError

_DAMAGE = (SottovoceError, OSError, KeyError, TypeError)


@dataclass(frozen=True)
class StoredModel:
    """A bundle that passed its signatures and its known answer. ``digest`` is the file's SHA-256."""

    path: Path
    digest: str
    number: int


class ModelStore:
    """The models in one state folder. It is empty on a device that was never enrolled."""

    def __init__(self, state: Path) -> None:
        self.folder = link_folder(state) / "models"
        self._index = link_folder(state) / "shelf.json"
        self._held = link_folder(state) / "held.json"

    def usable(self) -> list[StoredModel]:
        """Return the releases that may be run, newest first. The next update rebuilds a damaged index."""
        try:
            numbers = read_record(self._index)["releases"]
            releases = [StoredModel(self.path_of(digest), digest, numbers[digest]) for digest in numbers]
            return sorted((one for one in releases if one.path.is_file()), key=lambda one: -one.number)
        except _DAMAGE:
            return []

    def mark_in_use(self, digest: str) -> None:
        """Say which model the loop runs. It is kept, and so does the one before it."""
        held = self.in_use()
        if held[:1] != [digest]:
            with suppress(OSError):  # not enrolled, or the card is full: neither may stop the loop
                write_record(self._held, {"digests": [digest, *held[:1]]})

    def in_use(self) -> list[str]:
        """Return the digest of the model in use, then that of the last good one."""
        try:
            return list(read_record(self._held)["digests"])
        except _DAMAGE:
            return []

    def path_of(self, digest: str) -> Path:
        """Return where a model is kept."""
        return self.folder / f"{digest}.sottovoce"

    def set_usable(self, numbers: dict[str, int]) -> None:
        """Make exactly these usable, given by digest with their release numbers."""
        if numbers != {release.digest: release.number for release in self.usable()}:
            write_record(self._index, {"releases": numbers})

    def prune(self) -> None:
        """Delete every file that is neither usable nor in use."""
        digests = [*(release.digest for release in self.usable()), *self.in_use()[:1]]
        for path in set(self.folder.iterdir()) - {self.path_of(digest) for digest in digests}:
            path.unlink()
