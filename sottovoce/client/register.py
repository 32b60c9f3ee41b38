"""The site's register of participants, which keeps each person in one group for life.

A spreadsheet may respell an id, so a person is recognised by any of their aliases: keyed hashes of each id as
written, of its canonical form, and of each recording.

``register.json`` has ``version`` (1), ``sha256``, the ``corpus`` that the site last read, any ``dictionary``
that it was given, and ``people``. Each person has a ``group``, their ``ids`` and ``recordings`` as aliases,
and the ``cached`` prefixes of their entries in the feature cache. ``revision`` counts the changes to
``people``, so that the ledger can tell an older copy. ``totals`` is a copy of the ledger's key, charges and
withdrawals, for ``site recover``.
"""

import hmac
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from sottovoce.corpora.cohort import Participant, Recording
from sottovoce.corpora.ids import canonical_id
from sottovoce.corpora.units import digest_of, has_sound
from sottovoce.privacy.budget import Group
from sottovoce.privacy.chain import LedgerState, Opening
from sottovoce.privacy.high_water_mark import Totals
from sottovoce.storage.formats import Format

REGISTER = "register.json"
RESTORE_REGISTER = "Put back the latest copy. If there is none, run sottovoce site recover."
_FORMAT = Format(version=1, cure=RESTORE_REGISTER)


@dataclass(frozen=True)
class Pseudonyms:
    """Keyed hashes, by which a site's files name people without holding their ids."""

    key: bytes = field(repr=False)

    def of_spelling(self, id_: str) -> str:
        """Return the alias of an id exactly as it is written."""
        return self._keyed("name", id_).hex()

    def of_ids(self, ids: Collection[str], distinct: Collection[str] = ()) -> list[str]:
        """Return the aliases of a person's ids, as written and in canonical form.

        Someone with a ``distinct`` id gets no canonical alias, because another person has the same one.
        """
        aliases = [self.of_spelling(id_) for id_ in ids]
        if not any(id_ in distinct for id_ in ids):
            aliases += [self._keyed("canonical", canonical_id(id_)).hex() for id_ in ids]
        return _unique(aliases)

    def of_recordings(self, by_digest: Mapping[str, Recording]) -> dict[str, Recording]:
        """Return recordings by their aliases, given them by the hashes of their content."""
        return {self._keyed("recording", digest)[:16].hex(): one for digest, one in by_digest.items()}

    def draw_group(self, id_: str, opening: Opening) -> Group:
        """Return the group of a person who is new to the register. It depends on nobody else."""
        name = canonical_id(id_) if opening.canonical_ids else id_
        draw = int.from_bytes(self._keyed("group", name)[:6]) / 2**48
        return Group.HELD_OUT if draw < opening.holdout else Group.TRAINING

    def _keyed(self, purpose: str, text: str) -> bytes:
        return hmac.digest(self.key, f"{purpose} {text}".encode(errors="surrogatepass"), "sha256")


@dataclass(eq=False, kw_only=True)
class Aliases:
    """Every name under which a site knows one person.

    Args:
        ids: The aliases of their ids.
        recordings: The aliases of their recordings.
        cached: How the names of their entries in the feature cache begin.
    """

    ids: list[str] = field(default_factory=list)
    recordings: list[str] = field(default_factory=list)
    cached: list[str] = field(default_factory=list)

    def add(self, *others: "Aliases") -> None:
        """Take on every name of the others."""
        for other in others:
            self.ids = _unique([*self.ids, *other.ids])
            self.recordings = _unique([*self.recordings, *other.recordings])
            self.cached = _unique([*self.cached, *other.cached])


@dataclass(eq=False, kw_only=True)
class Record(Aliases):
    """One person in the register, under every alias that they have had."""

    group: Group


@dataclass(kw_only=True)
class Register:
    """Everyone whom the site has ever read."""

    people: list[Record] = field(default_factory=list)
    revision: int = 0
    corpus: Path | None = None
    dictionary: Path | None = None
    totals: Totals | None = None

    def __post_init__(self) -> None:
        self._by_alias: dict[str, list[Record]] = {}
        for record in self.people:
            self._index(record)

    def is_behind(self, ledger: LedgerState) -> bool:
        """Say whether a study has used a later revision of the register than this one."""
        return self.revision < (ledger.register_revision or 0)

    def with_alias(self, aliases: Iterable[str]) -> list[Record]:
        """Return the records that have any of these aliases."""
        found = [record for alias in aliases for record in self._by_alias.get(alias, ())]
        return list(dict.fromkeys(found))

    def records_of(self, ids: Iterable[str], recordings: Mapping[str, Recording]) -> list[Record]:
        """Return the records that have one of a person's ids, or one of their recordings with sound in it.

        Args:
            ids: The aliases of the person's ids.
            recordings: Their recordings, by alias.
        """
        found = self.with_alias(ids)
        for alias, recording in recordings.items():
            others = [record for record in self.with_alias([alias]) if record not in found]
            if others and has_sound(recording.source):
                found += others
        return found

    def new_record(self, group: Group, aliases: Aliases) -> Record:
        """Enter a person, and return their record."""
        record = Record(group=group)
        self.people.append(record)
        self.extend(record, aliases)
        return record

    def extend(self, record: Record, aliases: Aliases) -> None:
        """Add aliases to a record."""
        record.add(aliases)
        self._index(record)

    def remove(self, record: Record) -> None:
        """Forget a record."""
        self.people.remove(record)
        for alias in (*record.ids, *record.recordings):
            self._by_alias[alias].remove(record)

    def _index(self, record: Record) -> None:
        for alias in (*record.ids, *record.recordings):
            records = self._by_alias.setdefault(alias, [])
            if record not in records:
                records.append(record)


def recordings_by_digest(person: Participant) -> dict[str, Recording]:
    """Return each of a person's recordings that can be read, by the hash of its content."""
    found = {}
    for recording in person.recordings:
        digest = digest_of(recording)
        if digest:
            found[digest] = recording
    return found


def has_any_of(aliases: Collection[str], recordings: Mapping[str, Recording]) -> bool:
    """Say whether one of these recordings, with sound in it, has one of these aliases."""
    return any(alias in aliases and has_sound(recording.source) for alias, recording in recordings.items())


def read_register(site: Path) -> Register:
    """Return a site's register, which is empty until it first reads a corpus."""
    if not (site / REGISTER).exists():
        return Register()
    with _FORMAT.read(site / REGISTER) as stored:
        return Register(
            people=[Record(**record | {"group": Group(record["group"])}) for record in stored["people"]],
            revision=stored["revision"],
            corpus=Path(stored["corpus"]) if stored["corpus"] else None,
            dictionary=Path(stored["dictionary"]) if stored["dictionary"] else None,
            totals=Totals.from_stored(stored["totals"]) if stored["totals"] else None,
        )


@contextmanager
def updating_register(site: Path) -> Iterator[Register]:
    """Yield the register under a lock, and store it if the block ends well."""
    with FileLock(site / f"{REGISTER}.lock", mode=0o600):
        register = read_register(site)
        before = [asdict(record) for record in register.people]
        yield register
        people = [asdict(record) for record in register.people]
        if people != before:
            register.revision += 1
        fields = {
            "corpus": str(register.corpus) if register.corpus else None,
            "dictionary": str(register.dictionary) if register.dictionary else None,
            "revision": register.revision,
            "people": people,
            "totals": register.totals.stored() if register.totals else None,
        }
        _FORMAT.write(site / REGISTER, fields)


def _unique(aliases: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(aliases))
