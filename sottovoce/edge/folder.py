"""The device's folder: what is in it, who is using it, a pause, and erasure."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from sottovoce.edge.history import HISTORY
from sottovoce.edge.records import folder_lock, read_record, write_or_empty
from sottovoce.errors import SottovoceError
from sottovoce.storage.files import PARTIAL_SUFFIX

_STOP_SECONDS = 60
_LOAN_SECONDS = 30 * 60


class Folder:
    """One wearer's state. It never holds audio."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise SottovoceError(f"{path}: is a file. Give --state a folder.")
        self.path = path
        self.onboarding = path / "onboarding.safetensors"
        self.history = path / HISTORY
        self.status = path / "status.json"
        self.report = path / "timeline.html"
        self._pause = path / "pause.json"
        self._erasing = path / "erasing"

    def create(self) -> None:
        """Make the folder, for its owner alone."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def require(self) -> None:
        """Refuse a folder that is not there, since a mistyped name must not pass for a done job."""
        if not self.path.is_dir():
            raise SottovoceError(
                f"{self.path}: no such device folder. Check --state, or run `sottovoce edge onboard` first."
            )

    def claimed(self, seconds: float = 1) -> AbstractContextManager[bool]:
        """Try for this long to become the one loop here."""
        return folder_lock(self.path, seconds)

    def in_use(self) -> bool:
        """Say whether a loop is running here."""
        with self.claimed(0.1) as mine:
            return not mine

    def pause(self, until: float | None) -> bool:
        """Stop listening until a Unix time, or until ``resume``. Say whether it will end by itself.

        It will not if the card is too full to hold the time.
        """
        return write_or_empty(self._pause, {"until": until}) and until is not None

    def resume(self) -> None:
        """End a pause."""
        self._pause.unlink(missing_ok=True)

    def paused(self, now: float) -> bool:
        """Say whether listening is paused. A pause that cannot be read holds until ``resume``."""
        try:
            return not read_record(self._pause).get("until", now) <= now
        except (SottovoceError, OSError, TypeError):
            return True

    @contextmanager
    def microphone_lent(self) -> Iterator[None]:
        """Pause a running loop meanwhile, since most microphones serve one program at a time."""
        lent = self.path.is_dir() and self.in_use() and not self.paused(time.time())
        if lent:
            self.pause(time.time() + _LOAN_SECONDS)  # it ends by itself if the borrower is killed
            time.sleep(1)
        try:
            yield
        finally:
            if lent:
                self.resume()

    @property
    def being_erased(self) -> bool:
        """Whether ``erase`` has begun and not finished. No loop runs meanwhile."""
        return self._erasing.exists()

    def erase(self) -> str | None:
        """Stop the loop, then delete all that the device knows of the wearer, and its enrolment.

        Return a warning if the hub could not be asked to do the same.
        """
        from sottovoce.edge.hub_client.joining import leave  # the loop does without its memory

        self._erasing.touch()
        with self.claimed(_STOP_SECONDS) as mine:
            if not mine:
                raise SottovoceError(
                    f"{self.path}: the loop has not stopped, so nothing was erased. Stop it, and run "
                    "`sottovoce edge forget` again."
                )
            for path in (self.onboarding, self.status, self.report, self._pause):
                path.unlink(missing_ok=True)
                for partial in self.path.glob(f".{path.name}.*{PARTIAL_SUFFIX}"):
                    partial.unlink()
            for day in self.history.glob("*.jsonl"):
                day.unlink()
            with suppress(OSError):  # anything else in it is not ours
                self.history.rmdir()
            warning = leave(self.path)
            self._erasing.unlink()
            os.sync()
        return warning
