"""Dates for what is stored. Decisions use the audio's own clock, so nothing here can change a flag.

A Pi has no battery for its clock: it may start in 1970, and jump when it reaches a network.
"""

import time
from collections.abc import Callable
from datetime import UTC, datetime

_PLAUSIBLE = (datetime(2025, 1, 1, tzinfo=UTC).timestamp(), datetime(2200, 1, 1, tzinfo=UTC).timestamp())
_JUMP_SECONDS = 120


def plausible(moment: float) -> bool:
    """Say whether a Unix time could be the true one."""
    return _PLAUSIBLE[0] < moment < _PLAUSIBLE[1]


def spelled(moment: float) -> str:
    """Write a Unix time in the device's own zone."""
    return datetime.fromtimestamp(moment).astimezone().strftime("%Y-%m-%d %H:%M %Z")


class Clock:
    """Turns seconds since the loop's start into Unix time."""

    def __init__(self, last_stored: float, *, live: bool, wall: Callable[[], float] = time.time) -> None:
        """Without a set clock, and in a replay, time goes on from the last that was stored."""
        self.wall = wall
        self._live, now = live, wall()
        self.is_set = plausible(now)
        self._origin = (now if live else max(now, last_stored)) if self.is_set else last_stored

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
        self.is_set = plausible(now)
        if not (self._live and self.is_set):
            return 0
        jump, self._origin = now - seconds - self._origin, now - seconds
        return jump if abs(jump) > _JUMP_SECONDS else 0
