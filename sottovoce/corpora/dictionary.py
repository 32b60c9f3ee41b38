"""The data dictionary: a hospital's own account of which column is which, and what its codes mean."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sottovoce.corpora.faults import at_a_real_site
from sottovoce.corpora.memory_tables import memory_table
from sottovoce.corpora.table_copies import table_source
from sottovoce.corpora.text import listed, nearest, plain, same_text, shown, value_key
from sottovoce.errors import SottovoceError
from sottovoce.storage.formats import require_version

if TYPE_CHECKING:
    from sottovoce.storage.document import Document, Place

VERSION = 1
PHQ8_ITEM_COUNT = 8
EVERYONE = ""  # the key of the speakers who count for a participant that has none of their own
REPEAT_INSTANCE = ("redcap_repeat_instance", "Repeat Instance")
# The columns on which tables are joined, as a manifest, REDCap and BIDS head them. The first found is read.
_KEY_COLUMNS = {
    "participant": ("participant", "record_id", "Record ID", "participant_id"),
    "session": ("session", "session_id", "redcap_event_name", "Event Name", *REPEAT_INSTANCE),
}
_FILE_NAMES = ("dictionary.yaml", "dictionary.yml")
_KEYS = (
    "version",
    "draft",
    "columns",
    "missing",
    "ignore",
    "sheets",
    "speakers",
    "decimal_mark",
    "distinct_ids",
)
_ENTRY_KEYS = ("column", "sum", "codes", "missing")
_DECIMAL_MARKS = {"comma": ",", ",": ",", "point": ".", ".": "."}
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}


@dataclass(frozen=True, kw_only=True)
class Entry:
    """How one of Sottovoce's columns, or of a study's, is read. Codes are in the form of ``value_key``."""

    titles: tuple[str, ...] = ()  # its heading in the hospital's tables; the first found is read
    items: tuple[str, ...] = ()  # or the columns whose sum it is
    codes: Mapping[str, str] = field(default_factory=dict)
    missing: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Dictionary:
    """What ``docs/dictionary.md`` describes. The empty one reads each column under its own name."""

    path: Path | None = None
    entries: Mapping[str, Entry] = field(default_factory=dict)  # by name, in the form of ``plain``
    missing: frozenset[str] = frozenset()
    ignored: frozenset[str] = frozenset()  # columns and sheets, in the form of ``plain``
    sheets: tuple[str, ...] = ()
    speakers: Mapping[str, frozenset[str]] = field(default_factory=dict)  # by path or participant
    decimal_mark: str | None = None
    distinct_ids: tuple[str, ...] = ()  # each is another person's, however alike they are
    is_draft: bool = False

    def entry(self, name: str) -> Entry:
        """Return the entry for a name, which is empty if there is none."""
        return self.entries.get(plain(name)) or Entry()

    def titles(self, name: str) -> list[str]:
        """Return the headings that can stand for a name, the best first."""
        entry = self.entry(name)
        key_titles = _KEY_COLUMNS.get(plain(name))
        if not key_titles and (entry.titles or entry.items):
            return list(entry.titles)
        return [*entry.titles, *(title for title in key_titles or [name] if plain(title) not in self.ignored)]

    def with_titles(self, name: str, *titles: str) -> "Dictionary":
        """Return the dictionary with further headings for a name, ahead of the usual ones."""
        entry = self.entry(name)
        usable = [title for title in titles if plain(title) not in self.ignored]
        return replace(self, entries={**self.entries, name: replace(entry, titles=(*entry.titles, *usable))})

    def doubts(self) -> list[str]:
        """Warn if this is still a draft. A real site refuses one, since a wrong label spends its budget."""
        if not self.is_draft:
            return []
        doubt = f"{self.path}: is still a draft. Check each line marked GUESS, then delete draft: true."
        if at_a_real_site():
            raise SottovoceError(doubt)
        return [doubt]

    def described(self) -> list[str]:
        """Say what the dictionary declares, a line for each thing."""
        lines = []
        for name, entry in self.entries.items():
            source = f"the sum of {listed(entry.items)}" if entry.items else listed(entry.titles or [name])
            codes = [f"{shown(code)} is {shown(meaning)}" for code, meaning in entry.codes.items()]
            missing = [f"{listed(sorted(entry.missing))} is missing"] if entry.missing else []
            lines.append("; ".join([f"{name} is read from {source}", *codes, *missing]))
        lists = {"Missing": self.missing, "Ignored": self.ignored, "Sheets": self.sheets}
        lists["Different people"] = self.distinct_ids
        for whose, speakers in self.speakers.items():
            lists[f"The speaker who is {shown(whose) if whose else 'the participant'}"] = speakers
        lines += [f"{name}: {listed(sorted(values), 50)}" for name, values in lists.items() if values]
        if self.decimal_mark:
            lines.append(f"Decimal mark: {self.decimal_mark!r}")
        return lines


NO_DICTIONARY = Dictionary()


def dictionary_for(table: Path, named: Path | None = None) -> Dictionary:
    """Return the dictionary that is ``named``, or else the one beside a table or in a corpus's folder."""
    if named:
        return read_dictionary(named)
    if memory_table(table):  # its values may have been decoded already, so it takes no dictionary unasked
        return NO_DICTIONARY
    folder = table if table.is_dir() else table.parent
    found = sorted(path for path in folder.glob("[Dd][Ii]*") if path.name.lower() in _FILE_NAMES)
    if len(found) > 1:
        raise SottovoceError(f"{folder}: holds both {found[0].name} and {found[1].name}. Remove one.")
    return read_dictionary(found[0]) if found else NO_DICTIONARY


def read_dictionary(path: Path) -> Dictionary:
    """Read and check a data dictionary."""
    try:
        from sottovoce.storage.document import read_document
    except ImportError as error:
        raise SottovoceError(f"{path}: this light install reads no YAML. Run: pip install pyyaml") from error
    top = _Node(read_document(table_source(path), as_written=True))
    for key, node in top.mapping().items():
        if plain(key) == "version":  # before the other keys, of which a later version may have more
            if not re.fullmatch(r"[1-9]\d{0,8}", value_key(node.text())):
                raise node.error(f"version is {shown(node.text())}. Write version: {VERSION}.")
            require_version(value_key(node.text()), VERSION, path)
    settings = top.settings(_KEYS)
    columns = settings["columns"].mapping(key=plain)
    return Dictionary(
        path=path,
        entries={name: _entry(name, node) for name, node in columns.items()},
        missing=settings["missing"].codes(),
        ignored=frozenset(map(plain, settings["ignore"].texts())),
        sheets=settings["sheets"].texts(),
        speakers=_speakers(settings["speakers"]),
        decimal_mark=settings["decimal_mark"].choice(_DECIMAL_MARKS),
        distinct_ids=tuple(map(same_text, settings["distinct_ids"].texts())),
        is_draft=bool(settings["draft"].choice(_FLAGS)),
    )


def _entry(name: str, node: "_Node") -> Entry:
    if not isinstance(node.value, dict):
        return Entry(titles=node.texts(split=False))
    settings = node.settings(_ENTRY_KEYS)
    entry = Entry(
        titles=settings["column"].texts(split=False),
        items=settings["sum"].texts(),
        codes={code: meaning.text() for code, meaning in settings["codes"].mapping(key=value_key).items()},
        missing=settings["missing"].codes(),
    )
    for code, meaning in settings["codes"].mapping().items():
        if not meaning.value:
            raise meaning.error(
                f"the code {shown(code)} has no meaning. Write code: meaning, or list it as missing."
            )
    if entry.titles and entry.items:
        raise node.error(f"{name} has both column and sum. Keep one.")
    if name == "phq8" and entry.items and len(set(map(plain, entry.items))) != PHQ8_ITEM_COUNT:
        raise node.error("phq8 is the sum of eight different items. Of PHQ-9's, leave out the last.")
    return entry


def _speakers(node: "_Node") -> dict[str, frozenset[str]]:
    if isinstance(node.value, dict):
        return {whose: speakers.codes() for whose, speakers in node.mapping(key=same_text).items()}
    return {EVERYONE: node.codes()} if node.value else {}


def _unquoted(text: str) -> str:
    """Remove the curly quotation marks that a word processor puts around a value."""
    return re.sub(r"^[\u201c\u201e\u2018](.*)[\u201d\u201c\u2019]$", r"\1", text)


class _Node:
    """A value in the file, which knows its line. One that is absent is empty text."""

    def __init__(self, document: "Document", place: "Place" = (), value: Any = None) -> None:
        self._document = document
        self._place = place
        self.value: Any = document.data if value is None else value

    def error(self, message: str) -> SottovoceError:
        return SottovoceError(f"{self._document.locate(self._place) or self._document.path}: {message}")

    def mapping(self, key: Any = str) -> dict[str, "_Node"]:
        if self.value and not isinstance(self.value, dict):
            raise self.error(f"{self._place[-1]} must be lines of key: value, with a space after each colon.")
        nodes: dict[str, _Node] = {}
        for written, value in dict(self.value).items():
            node = _Node(self._document, (*self._place, written), value)
            if nodes.setdefault(key(_unquoted(written)), node) is not node:
                raise node.error(f"{shown(written)} is already set. Keep one of the two.")
        return nodes

    def settings(self, keys: Collection[str]) -> dict[str, "_Node"]:
        given = self.mapping(key=lambda written: re.sub("[ -]", "_", plain(written)))
        for key, node in given.items():
            if key not in keys:
                close = nearest(key, keys)
                cure = f"Did you mean {close}?" if close else f"The keys here are {', '.join(keys)}."
                raise node.error(f"{shown(key)} is not a key of a data dictionary. {cure}")
        return {key: given.get(key) or _Node(self._document, self._place, "") for key in keys}

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"{self._place[-1]} must be a single value. Put it in quotation marks.")
        return _unquoted(self.value)

    def texts(self, *, split: bool = True) -> tuple[str, ...]:
        """Return a list's items. With ``split``, it may be written without its brackets."""
        if isinstance(self.value, list):
            texts = [_Node(self._document, self._place, item).text() for item in self.value]
        elif split and re.search(r",\S", self.text()):
            raise self.error(f"{shown(self.value)} could be one value or several. Write a list, as [a, b].")
        else:
            texts = re.split(r"[,;]\s+", self.text()) if split else [self.text()]
        return tuple(filter(None, texts))

    def codes(self) -> frozenset[str]:
        return frozenset(map(value_key, self.texts()))

    def choice(self, choices: Mapping[str, Any]) -> Any:
        if self.text() and plain(self.text()) not in choices:
            words = " or ".join(word for word in choices if word.isalpha())
            raise self.error(f"{self._place[-1]} is {shown(self.value)}. Write {words}.")
        return choices.get(plain(self.text()))
