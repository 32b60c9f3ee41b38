"""The site's register of participants, which keeps each person in one group for life.

A spreadsheet may respell an id, so a person is recognised by any of their aliases: keyed hashes of each id as
written, of its canonical form, and of each recording.

``register.json`` has ``version`` (1), ``sha256``, the ``corpus`` that the site last read, any data
``dictionary`` that it was given, and ``people``.
Each person has a ``group``, their ``ids`` and ``recordings`` as aliases, and the ``cached`` prefixes of their
entries in the feature cache. ``totals`` is a copy of the ledger's key and withdrawals, for ``site recover``.
"""

import hmac
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from sottovoce.audio.cache import family_of
from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.ids import canonical_id
from sottovoce.corpora.units import digest_of, has_sound
from sottovoce.privacy.budget import Group
from sottovoce.privacy.chain import Opening
from sottovoce.privacy.high_water_mark import Totals
from sottovoce.storage.formats import Format

REGISTER = "register.json"
_FORMAT = Format(version=1, cure="Put back a copy from a backup.")


@dataclass(frozen=True)
class Pseudonyms:
    """Keyed hashes, by which a site's files name people without holding their ids."""

    key: bytes = field(repr=False)

    def of_spelling(self, id_: str) -> str:
        """Return the alias of an id exactly as it is written."""
        return self._keyed("name", id_).hex()

    def of_ids(self, ids: Iterable[str], distinct: Collection[str] = ()) -> list[str]:
        """Return the aliases of a person's ids. A distinct id shares its canonical form with someone else."""
        ids = list(ids)
        aliases = [self.of_spelling(id_) for id_ in ids]
        if not any(id_ in distinct for id_ in ids):
            aliases += [self._keyed("canonical", canonical_id(id_)).hex() for id_ in ids]
        return list(dict.fromkeys(aliases))

    def of_recording(self, digest: str) -> str:
        """Return the alias of a recording, given the hash of its content."""
        return self._keyed("recording", digest)[:16].hex()

    def draw_group(self, id_: str, opening: Opening) -> Group:
        """Return the group of a person who is new to the register. It depends on nobody else."""
        name = canonical_id(id_) if opening.canonical_ids else id_
        draw = int.from_bytes(self._keyed("group", name)[:6]) / 2**48
        return Group.HELD_OUT if draw < opening.holdout else Group.TRAINING

    def _keyed(self, purpose: str, text: str) -> bytes:
        return hmac.digest(self.key, f"{purpose} {text}".encode(errors="surrogatepass"), "sha256")


@dataclass(eq=False)
class Record:
    """One person, under every alias that they have had."""

    group: Group
    ids: list[str] = field(default_factory=list)
    recordings: list[str] = field(default_factory=list)
    cached: list[str] = field(default_factory=list)

    @property
    def aliases(self) -> list[str]:
        """Their ids, then their recordings."""
        return [*self.ids, *self.recordings]


@dataclass
class Register:
    """Everyone whom the site has ever read."""

    corpus: Path | None = None
    people: list[Record] = field(default_factory=list)
    totals: Totals | None = None
    dictionary: Path | None = None

    def __post_init__(self) -> None:
        self._by_alias: dict[str, list[Record]] = {}
        for record in self.people:
            self._index(record, record.aliases)

    def with_alias(self, aliases: Iterable[str]) -> list[Record]:
        """Return the records that have any of these aliases."""
        return list(dict.fromkeys(record for alias in aliases for record in self._by_alias.get(alias, ())))

    def records_of(self, person: Participant, ids: Sequence[str], recordings: dict[str, int]) -> list[Record]:
        """Return the records that have one of a person's ids, or one of their recordings with sound in it.

        Args:
            ids: The aliases of the person's ids.
            recordings: The alias of each of their recordings, with its position among them.
        """
        found = self.with_alias(ids)
        for alias, position in recordings.items():
            others = [record for record in self.with_alias([alias]) if record not in found]
            if others and has_sound(person.recordings[position].source):
                found += others
        return found

    def enter(
        self, record: Record, ids: Iterable[str], recordings: Iterable[str], cached: Iterable[str]
    ) -> None:
        """Add aliases to a record, which may be new."""
        if not record.ids:
            self.people.append(record)
        record.ids = list(dict.fromkeys([*record.ids, *ids]))
        record.recordings = list(dict.fromkeys([*record.recordings, *recordings]))
        record.cached = list(dict.fromkeys([*record.cached, *cached]))
        self._index(record, record.aliases)

    def _index(self, record: Record, aliases: Iterable[str]) -> None:
        for alias in aliases:
            if record not in self._by_alias.setdefault(alias, []):
                self._by_alias[alias].append(record)


def recording_digests(person: Participant) -> dict[str, int]:
    """Return the content hash of each recording that can be read, with its position."""
    digests = (digest_of(recording) for recording in person.recordings)
    return {digest: position for position, digest in enumerate(digests) if digest}


def has_any_of(aliases: Collection[str], person: Participant, recordings: dict[str, int]) -> bool:
    """Say whether one of a person's recordings, with sound in it, has one of these aliases."""
    return any(
        alias in aliases and has_sound(person.recordings[position].source)
        for alias, position in recordings.items()
    )


def cache_prefixes(digests: Iterable[str]) -> list[str]:
    """Return how the names of these recordings' entries in the feature cache begin."""
    return [family_of(digest) for digest in digests]


def read_register(site: Path) -> Register:
    """Return a site's register, which is empty until it first reads a corpus."""
    if not (site / REGISTER).exists():
        return Register()
    with _FORMAT.read(site / REGISTER) as stored:
        people = [Record(**record | {"group": Group(record["group"])}) for record in stored["people"]]
        corpus = Path(stored["corpus"]) if stored["corpus"] else None
        totals = Totals.from_stored(stored["totals"]) if stored["totals"] else None
        dictionary = Path(stored["dictionary"]) if stored.get("dictionary") else None
        return Register(corpus, people, totals, dictionary)


@contextmanager
def updating_register(site: Path) -> Iterator[Register]:
    """Yield the register under a lock, and store it if the block ends well."""
    with FileLock(site / f"{REGISTER}.lock", mode=0o600):
        register = read_register(site)
        yield register
        fields = {
            "corpus": str(register.corpus) if register.corpus else None,
            "dictionary": str(register.dictionary) if register.dictionary else None,
            "people": [asdict(record) for record in register.people],
            "totals": register.totals.stored() if register.totals else None,
        }
        _FORMAT.write(site / REGISTER, fields)
