"""The device's folder: what is in it, who is using it, a pause, and erasure."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from sottovoce.edge.encryption import decrypt, encrypt, is_encrypted
from sottovoce.edge.records import folder_lock, read_record, write_or_empty
from sottovoce.errors import SottovoceError
from sottovoce.storage.files import PARTIAL_SUFFIX

_STOP_SECONDS = 60
_LOAN_SECONDS = 30 * 60
_MEMORY = Path("/dev/shm")


class LockedError(SottovoceError):
    """An encrypted folder's key cannot be had."""

    def __init__(self, folder: "Folder", reason: object) -> None:
        super().__init__(f"{folder.path}: is encrypted, and only its hub can unlock it. {reason}")
        self.reason = reason


class Folder:
    """One wearer's state. It never holds audio.

    An enrolled device's onboarding, status and history are encrypted. ``key`` opens them, and is only ever in
    memory. ``hub_client.card_key`` gets it.
    """

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise SottovoceError(f"{path}: is a file. Give --state a folder.")
        self.path = path
        self.onboarding = path / "onboarding.safetensors"
        self.history = path / "history"
        self.status = path / "status.json"
        self.key_file = path / "key.json"
        self.key: bytes | None = None
        self._plain_report = path / "timeline.html"
        self._pause = path / "pause.json"
        self._erasing = path / "erasing"

    @property
    def locked(self) -> bool:
        """Whether it is encrypted, and its key is not at hand."""
        return self.key is None and self.key_file.exists()

    @property
    def unique_name(self) -> str:
        """A name that no other folder on this machine has, not even a copy of this one."""
        facts = self.path.stat()
        return f"sottovoce-{facts.st_dev}-{facts.st_ino}"

    @property
    def report(self) -> Path:
        """Where the timeline goes. A browser must be able to read it, so it stays off an encrypted card."""
        return _MEMORY / f"{self.unique_name}.html" if self.key_file.exists() else self._plain_report

    def stored_form(self, data: bytes, padding: int = 1) -> bytes:
        """Return the wearer's data as it may be written here.

        Args:
            padding: Before JSON is encrypted, spaces bring it to a multiple of this many bytes. Its length
                would otherwise show when the wearer spoke, and whether a flag was up.
        """
        self._require_unlocked()
        if self.key is None:
            return data
        return encrypt(self.key, data + b" " * (-len(data) % padding))

    def plaintext(self, stored: bytes) -> bytes:
        """Undo ``stored_form``. Raise ``ValueError`` for damage."""
        self._require_unlocked()
        if not is_encrypted(stored):
            return stored
        if self.key is None:
            raise ValueError("its key is lost")
        return decrypt(self.key, stored, self.path)

    def _require_unlocked(self) -> None:
        if self.locked:
            raise LockedError(self, "Run the command again.")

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
        """Whether ``erasing`` has begun and not finished. No loop runs meanwhile."""
        return self._erasing.exists()

    @contextmanager
    def erasing(self) -> Iterator[None]:
        """Stop the loop, and delete all that the device knows of the wearer. The block deletes the rest."""
        self._erasing.touch()
        with self.claimed(_STOP_SECONDS) as mine:
            if not mine:
                raise SottovoceError(
                    f"{self.path}: the loop has not stopped, so nothing was erased. Stop it, and run "
                    "`sottovoce edge forget` again."
                )
            self.erase_records()
            self._pause.unlink(missing_ok=True)
            yield
            self._erasing.unlink()
            os.sync()

    def erase_records(self) -> None:
        """Delete the onboarding, the status, the history, the timeline and their key."""
        files = [self.onboarding, self.status, self.report, self._plain_report, *self.history.glob("*.jsonl")]
        for path in (*files, self.key_file):
            path.unlink(missing_ok=True)
        for folder in (self.path, self.history):
            for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
                partial.unlink()
        with suppress(OSError):  # anything else in it is not ours
            self.history.rmdir()
        self.key = None
