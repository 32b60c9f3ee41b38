"""Dates for what is stored. Decisions use the audio's own clock, so nothing here can change a flag.

A Pi has no battery for its clock: it starts from the last time that it saved, which looks right but may
be days behind, and jumps when it reaches a time server.
"""

import ctypes
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

_PLAUSIBLE = (datetime(2025, 1, 1, tzinfo=UTC).timestamp(), datetime(2200, 1, 1, tzinfo=UTC).timestamp())
_JUMP_SECONDS = 120
_SYSTEMD = Path("/run/systemd")
_UNSYNCHRONISED_MICROSECONDS = 16_000_000


def plausible(moment: float) -> bool:
    """Say whether a Unix time could be the true one."""
    return _PLAUSIBLE[0] < moment < _PLAUSIBLE[1]


def synchronised() -> bool:
    """Say whether the clock has been set from a time server, as ``timedatectl`` does.

    The kernel forgets that after nine hours with no network, and timesyncd's marker lasts until the next
    boot. Without systemd, as in a container, the clock is someone else's to keep.
    """
    if not (_SYSTEMD / "system").is_dir() or (_SYSTEMD / "timesync/synchronized").exists():
        return True
    return _greatest_error() < _UNSYNCHRONISED_MICROSECONDS


def _greatest_error() -> int:
    timex = (ctypes.c_long * 32)()  # with no modes set it is only read: modes, offset, freq, maxerror
    return timex[3] if ctypes.CDLL(None).adjtimex(timex) >= 0 else _UNSYNCHRONISED_MICROSECONDS


def trusted(moment: float) -> bool:
    """Say whether what the clock has just read can date something."""
    return plausible(moment) and synchronised()


def spelled(moment: float) -> str:
    """Write a Unix time in the device's own zone."""
    return datetime.fromtimestamp(moment).astimezone().strftime("%Y-%m-%d %H:%M %Z")


class Clock:
    """Turns seconds since the loop's start into Unix time."""

    def __init__(
        self, last_stored: float, *, live: bool, wall: Callable[[], float] = time.time, elapsed: float = 0
    ) -> None:
        """Start ``elapsed`` seconds into a run.

        Without a set clock, and in a replay, time goes on from the last that was stored.
        """
        self.wall = wall
        self._live, now = live, wall()
        self.is_set = trusted(now)
        start = now if live and self.is_set else max(now if plausible(now) else 0, last_stored)
        self._origin = start - elapsed

    @property
    def kind(self) -> str:
        """How far a date can be trusted: ``set``, ``unset`` or ``replay``."""
        return "replay" if not self._live else "set" if self.is_set else "unset"

    def at(self, seconds: float) -> float:
        """Return the Unix time of a moment in this run."""
        return round(self._origin + seconds, 1)

    def happened(self, seconds: float) -> float:
        """Return when the loop really reached a moment. A replay runs ahead of the world's clock."""
        return self.at(seconds) if self._live or not self.is_set else round(self.wall(), 1)

    def check(self, seconds: float) -> float:
        """Follow the wall clock, given the seconds that have truly passed. Return its jump, or 0."""
        now = self.wall()
        self.is_set = plausible(now) and (self.is_set or synchronised())
        if not (self._live and self.is_set):
            return 0
        jump, self._origin = now - seconds - self._origin, now - seconds
        return jump if abs(jump) > _JUMP_SECONDS else 0
