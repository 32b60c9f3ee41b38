"""A ledger's entries, each hashed with the one before, and what they add up to. Nothing here does I/O."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from sottovoce.privacy.budget import Charge, Group
from sottovoce.storage.event_log import link


class BrokenChainError(Exception):
    """The entries are not the ones that were written."""


@dataclass(frozen=True, kw_only=True)
class Opening:
    """The first entry, which holds for a cohort's whole life.

    ``canonical_ids`` says that a new person's group is drawn from the canonical form of their id. Otherwise
    it is drawn from the id as the corpus spells it.
    """

    cohort: str
    holdout: float
    renyi_order: int | None
    key_digest: str
    canonical_ids: bool = False


@dataclass(frozen=True, kw_only=True)
class Withdrawal:
    """A participant has left. ``participant`` and ``aliases`` are keyed hashes of their ids and audio."""

    participant: str
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RegisterUse:
    """The site has prepared its people for a study, in the groups of this revision of its register."""

    revision: int


@dataclass(frozen=True, kw_only=True)
class KeyRotation:
    """The site has replaced its masking key."""

    public_key: str


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """The entries before this one were rebuilt by ``site recover``, from the files that it names."""

    sources: tuple[str, ...]


Event = Opening | Charge | Withdrawal | RegisterUse | KeyRotation | Recovery
_EVENT_TYPES: dict[str, type[Event]] = {
    "opening": Opening,
    "charge": Charge,
    "withdrawal": Withdrawal,
    "register use": RegisterUse,
    "key rotation": KeyRotation,
    "recovery": Recovery,
}
_KINDS = {event_type: kind for kind, event_type in _EVENT_TYPES.items()}


class Entry(NamedTuple):
    """One row of the ledger. ``event`` is JSON, and ``request`` is the hash of what a charge answered."""

    number: int
    time: str
    request: str
    event: str
    hash: str


@dataclass
class LedgerState:
    """The sum of the entries that have been verified so far."""

    entries: int = 0
    head: str = ""
    charges: Counter[Charge] = field(default_factory=Counter)
    withdrawals: tuple[Withdrawal, ...] = ()
    withdrawn: frozenset[str] = frozenset()  # every alias of everyone who has left
    register_revision: int | None = None  # the latest that a study has used, if any has

    @property
    def people_withdrawn(self) -> int:
        """How many people have left. One person may have several entries, each with further aliases."""
        return len({withdrawal.participant for withdrawal in self.withdrawals})

    def next_entry(self, event: Event, time: str, request: str = "") -> Entry:
        """Return the entry that would record this event next."""
        text = json.dumps(event_fields(event), allow_nan=False)
        number = self.entries + 1
        return Entry(number, time, request, text, link(self.head, number, time, request, text))

    def verify_and_apply(self, rows: Iterable[tuple[int, str, str, str, str]]) -> None:
        """Verify the next entries and add them up. After an error, the state holds those before it."""
        for number, time, request, text, digest in rows:
            if number != self.entries + 1 or digest != link(self.head, number, time, request, text):
                raise BrokenChainError(f"entry {self.entries + 1:,} was altered or removed")
            self.apply(parse_event(text))
            self.entries = number
            self.head = digest

    def apply(self, event: Event, times: int = 1) -> None:
        """Add an event to the totals."""
        if isinstance(event, Charge):
            self.charges[event] += times
        elif isinstance(event, Withdrawal):
            self.withdrawals += (event,)
            self.withdrawn |= {event.participant, *event.aliases}
        elif isinstance(event, RegisterUse):
            self.register_revision = max(event.revision, self.register_revision or 0)

    def events(self) -> Counter[Event]:
        """Return the fewest events that add up to these totals, with how often each occurs."""
        events: Counter[Event] = Counter()
        events.update(self.charges)
        events.update(self.withdrawals)
        if self.register_revision is not None:
            events[RegisterUse(revision=self.register_revision)] = 1
        return events


def event_fields(event: Event) -> dict[str, Any]:
    """Return an event as JSON data."""
    return {"kind": _KINDS[type(event)], **asdict(event)}


def event_from(stored: Mapping[str, Any]) -> Any:
    """Undo ``event_fields``."""
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()
    }
    event_type = _EVENT_TYPES[fields.pop("kind")]
    if event_type is Charge:
        fields["group"] = Group(fields["group"])
    return event_type(**fields)


@lru_cache(maxsize=1024)  # a study repeats a few events many times
def parse_event(text: str) -> Event:
    """Read an entry's event."""
    try:
        return event_from(json.loads(text))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BrokenChainError("an entry is of no known kind") from error
