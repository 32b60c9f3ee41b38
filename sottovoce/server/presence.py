"""How the gateway and the runner tell each other that something is worth a look: by the times of files.

So neither polls the SuperLink, and a message moves as soon as it is there.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stamp:
    """One moment, in nanoseconds since 1970; 0 if it has never been set."""

    path: Path

    def set(self, moment: int | None = None) -> None:
        """Set it, to now unless told."""
        moment = moment or time.time_ns()
        os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))
        os.utime(self.path, ns=(moment, moment))

    def read(self) -> int:
        """Return it."""
        try:
            return self.path.stat().st_mtime_ns
        except FileNotFoundError:
            return 0


@dataclass(frozen=True)
class Presence:
    """The stamps in a coordinator's ``run`` folder."""

    run: Path

    @property
    def bell(self) -> Stamp:
        """When the runner last left messages."""
        return Stamp(self.run / "bell")

    def seen(self, node: int) -> Stamp:
        """When a node last called."""
        return Stamp(self.run / f"{node}.seen")

    def idle(self, node: int) -> Stamp:
        """When a node last asked for a message and there was none. It asks only with nothing in hand."""
        return Stamp(self.run / f"{node}.idle")
