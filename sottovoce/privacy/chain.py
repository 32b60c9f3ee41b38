"""A ledger's entries, each hashed with the one before, and what they add up to. Nothing here does I/O."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import NamedTuple

from sottovoce.privacy.budget import Charge, Group
from sottovoce.storage.event_log import link

LOCAL_VERSION, LEDGER_VERSION = 1, 2  # a ledger stays at the first until a charge shares its noise


class BrokenChainError(Exception):
    """The entries are not the ones that were written."""


@dataclass(frozen=True, kw_only=True)
class Opening:
    """The first entry: what holds for a cohort's whole life."""

    cohort: str
    holdout: float
    renyi_order: int | None
    key_digest: str


@dataclass(frozen=True, kw_only=True)
class Withdrawal:
    """A participant has left. They are named by a keyed hash of their id."""

    participant: str


Event = Opening | Charge | Withdrawal
_KINDS = {Opening: "opening", Charge: "charge", Withdrawal: "withdrawal"}


class Entry(NamedTuple):
    """One row of the ledger. ``event`` is JSON, and ``request`` is the hash of what a charge answered."""

    number: int
    time: str
    request: str
    event: str
    hash: str


@dataclass
class Book:
    """The sum of the entries that have been verified so far."""

    entries: int = 0
    head: str = ""
    tally: Counter[Charge] = field(default_factory=Counter)
    withdrawn: frozenset[str] = frozenset()

    def following(self, event: Event, time: str, request: str = "") -> Entry:
        """Return the entry that would record this event next."""
        fields = asdict(event)
        if isinstance(event, Charge):  # one with local noise reads as in version 1
            fields = {name: value for name, value in fields.items() if value is not None}
        text = json.dumps({"kind": _KINDS[type(event)], **fields}, allow_nan=False)
        number = self.entries + 1
        return Entry(number, time, request, text, link(self.head, number, time, request, text))

    def read_on(self, rows: Iterable[tuple[int, str, str, str, str]]) -> None:
        """Verify the next entries and add them up. After an error the book must be thrown away."""
        events: Counter[str] = Counter()  # a study repeats a few events, so each is parsed once
        for number, time, request, event, digest in rows:
            if number != self.entries + 1 or digest != link(self.head, number, time, request, event):
                raise BrokenChainError(f"entry {self.entries + 1:,} was altered or removed")
            self.entries, self.head = number, digest
            events[event] += 1
        for text, count in events.items():
            parsed = event_in(text)
            if isinstance(parsed, Charge):
                self.tally[parsed] += count
            elif isinstance(parsed, Withdrawal):
                self.withdrawn |= {parsed.participant}


@lru_cache(maxsize=1024)
def event_in(text: str) -> Event:
    """Read an entry's event."""
    try:
        fields = json.loads(text)
        kind = {name: kind for kind, name in _KINDS.items()}[fields.pop("kind")]
        return kind(**fields | ({"group": Group(fields["group"])} if kind is Charge else {}))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BrokenChainError("an entry is of no known kind") from error
