"""How the loop gets its card's key: it waits for an encrypted card's, and encrypts a card that is not yet."""

import time
from collections.abc import Callable

from sottovoce.edge.folder import Folder, LockedError
from sottovoce.edge.hub_client.card_key import protect
from sottovoce.edge.hub_client.client import retry_pauses
from sottovoce.errors import SottovoceError

_FIRST_RETRY_SECONDS = 1.0
_LAST_RETRY_SECONDS = 30.0
_FULL_CARD_SECONDS = 600
WAITING = "Locked, and not monitoring. It starts by itself when its hub gives the key."


class Unlocker:
    """Keeps trying until a claimed folder is unlocked and, if it is enrolled, wholly encrypted."""

    def __init__(self, folder: Folder, log: Callable[[str], None]) -> None:
        self._folder = folder
        self._log = log
        self._done = False
        self._last_warning: str | None = None
        self._pauses = retry_pauses(_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
        self._next_try = 0.0

    def step(self) -> None:
        """Try again, if there is anything left to do and the time has come."""
        if self._done or time.monotonic() < self._next_try:
            return
        pause = next(self._pauses)
        try:
            protect(self._folder)
        except (SottovoceError, OSError) as error:
            self._warn(error)
            if isinstance(error, OSError) and not self._folder.locked:
                pause = _FULL_CARD_SECONDS
        else:
            self._done = self._folder.key is not None
            if self._done and self._last_warning:
                self._log("The card is unlocked, and encrypted.")
        self._next_try = time.monotonic() + pause

    def _warn(self, error: Exception) -> None:
        """Log why the last try failed, unless the one before failed in the same way."""
        reason: object = error.strerror if isinstance(error, OSError) else error
        if isinstance(error, LockedError):
            reason = error.reason
        if self._folder.locked:
            warning = f"{WAITING} {reason}"
        else:
            warning = f"Warning: the card is not encrypted yet. It will be, once this is mended: {reason}"
        if warning != self._last_warning:
            self._log(warning)
        self._last_warning = warning
