"""How one party's processes tell each other that something has happened: by the times of files.

So none of them polls Flower's services, and a message moves as soon as it is there.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stamp:
    """One moment, in nanoseconds since 1970. It is 0 until it is set."""

    path: Path

    def set(self, moment: int | None = None) -> None:
        """Set the moment, by default to now."""
        moment = moment or time.time_ns()
        os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))
        os.utime(self.path, ns=(moment, moment))

    def read(self) -> int:
        """Return the moment."""
        try:
            return self.path.stat().st_mtime_ns
        except FileNotFoundError:
            return 0

    def age(self) -> float:
        """Return the seconds since the moment."""
        return (time.time_ns() - self.read()) / 1e9


@dataclass(frozen=True)
class Presence:
    """The stamps in a coordinator's ``run`` folder."""

    run: Path

    @property
    def restarted(self) -> Stamp:
        """When the gateway or the SuperLink last started, after which every node must call again."""
        return Stamp(self.run / "restarted")

    @property
    def messages_left(self) -> Stamp:
        """When the runner last left messages for the nodes."""
        return Stamp(self.run / "messages.left")

    def seen(self, node: int) -> Stamp:
        """When a node last made a call that the SuperLink accepted."""
        return Stamp(self.run / f"{node}.seen")

    def signed_off(self, node: int) -> Stamp:
        """When a node last said that it was stopping."""
        return Stamp(self.run / f"{node}.off")

    def idle(self, node: int) -> Stamp:
        """When a node last asked for a message and there was none. It asks only with nothing in hand."""
        return Stamp(self.run / f"{node}.idle")


def message_arrived(socket: Path) -> Stamp:
    """Return when the SuperNode that listens on a socket last had a message for its worker."""
    return Stamp(socket.with_name("message.arrived"))
