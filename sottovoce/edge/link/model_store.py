"""The models that a device has been sent. The link stocks the shelf, and the loop takes from it.

A model's file is complete before the index names it, and the index is replaced in one step. So the
loop sees the shelf as it was before an update or as it is after, wherever the update is cut off.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sottovoce.edge.link.records import link_folder, read_record, write_record
from sottovoce.errors import SottovoceError

_DAMAGE = (SottovoceError, OSError, ValueError, KeyError, TypeError)


@dataclass(frozen=True)
class Release:
    """A bundle that passed its signatures and its known answer. ``digest`` is the file's SHA-256."""

    path: Path
    digest: str
    number: int


class ModelStore:
    """The shelf in one state folder. It is empty on a device that was never enrolled."""

    def __init__(self, state: Path) -> None:
        self.folder = link_folder(state) / "models"
        self._index = link_folder(state) / "shelf.json"
        self._held = link_folder(state) / "held.json"

    def usable(self) -> list[Release]:
        """Return the releases that may be run, newest first. The next update rebuilds a damaged index."""
        try:
            numbers = (read_record(self._index) or {"releases": {}})["releases"]
            releases = [Release(self.path_of(digest), digest, numbers[digest]) for digest in numbers]
            return sorted((one for one in releases if one.path.is_file()), key=lambda one: -one.number)
        except _DAMAGE:
            return []

    def hold(self, digest: str) -> None:
        """Say which model the loop runs. It stays on the shelf, and so does the one before it."""
        held = self.held()
        if held[:1] != [digest]:
            with suppress(OSError):  # not enrolled, or the card is full: neither may stop the loop
                write_record(self._held, {"digests": [digest, *held[:1]]})

    def held(self) -> list[str]:
        """Return the digest of the model in use, then that of the last good one."""
        try:
            return list((read_record(self._held) or {"digests": []})["digests"])
        except _DAMAGE:
            return []

    def path_of(self, digest: str) -> Path:
        """Return where a model is kept."""
        return self.folder / f"{digest}.sottovoce"

    def stock(self, numbers: dict[str, int]) -> None:
        """Make exactly these usable, given by digest with their release numbers."""
        if numbers != {release.digest: release.number for release in self.usable()}:
            write_record(self._index, {"releases": numbers})

    def sweep(self) -> None:
        """Delete every file that is neither usable nor in use."""
        digests = [*(release.digest for release in self.usable()), *self.held()[:1]]
        for path in set(self.folder.iterdir()) - {self.path_of(digest) for digest in digests}:
            path.unlink()
