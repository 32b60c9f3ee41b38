"""Keeps a device in touch with its hub, beside the monitoring loop."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

from sottovoce.wire.devices import Health


class Link:
    """Use it in a ``with`` block around the loop. It never raises into the loop."""

    def __init__(self, state: Path, health: Callable[[], Health], log: Callable[[str], None]) -> None:
        self._state, self._health, self._log = state, health, log

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def poke(self) -> None:
        """Ask for health to be sent now."""
