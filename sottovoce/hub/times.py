"""Periods of days, and times in words. Days and times are in the hub's time zone."""

import math
import time
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from sottovoce.hub.names import InputError

DAY = 86_400


class Period(NamedTuple):
    """Whole days, from the first to the last. ``None`` leaves that end open."""

    first: date | None = None
    last: date | None = None

    @classmethod
    def last_days(cls, days: int, now: float) -> "Period":
        """Return this many days, of which today is the last."""
        today = date.fromtimestamp(now)
        return cls(today - timedelta(days - 1), today)

    @classmethod
    def parse(cls, first: str, last: str) -> "Period":
        """Read two dates, either of which may be blank."""
        period = cls(_parsed_date(first), _parsed_date(last))
        if period.start >= period.end:
            raise InputError("The period's first day is after its last. Swap the two dates.")
        return period

    @property
    def start(self) -> float:
        """The first moment, in Unix seconds."""
        return midnight(self.first) if self.first else -math.inf

    @property
    def end(self) -> float:
        """The first moment after it, in Unix seconds."""
        return midnight(self.last + timedelta(1)) if self.last else math.inf

    def __str__(self) -> str:
        return f"from {self.first or 'the start'} to {self.last or 'now'}"


def midnight(day: date) -> float:
    """Return when a day begins, in Unix seconds."""
    return datetime(day.year, day.month, day.day).timestamp()


def when(moment: float) -> str:
    """Write a time, and name its zone."""
    return time.strftime("%d %b %Y, %H:%M %Z", time.localtime(moment))


def in_utc(moment: float) -> str:
    """Write a time for a program to read."""
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")


def lasting(seconds: float) -> str:
    """Write a length of time to the minute, such as ``2 days 23 h 5 min``."""
    hours, minutes = divmod(round(max(seconds, 0) / 60), 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "day" if days == 1 else "days"), (hours, "h"), (minutes, "min")]
    return " ".join(f"{count} {unit}" for count, unit in parts if count) or "under a minute"


def ago(moment: float, now: float) -> str:
    """Write how long ago a time was."""
    return f"{lasting(now - moment)} ago" if now - moment >= 60 else "just now"


def _parsed_date(text: str) -> date | None:
    if not text.strip():
        return None
    try:
        day = date.fromisoformat(text.strip())
        if not 1970 < day.year < 3000:
            raise ValueError("the year is out of range")
    except ValueError as error:
        raise InputError(f"{text[:40]!r} is not a date. Write it as YYYY-MM-DD.") from error
    return day
