"""A table's header and rows, and the values in their cells.

A column is found by its exact heading, apart from letter case, spacing and Unicode form, or as the data
dictionary declares. Every cell stays text until it is asked for as something else, so an id keeps its
leading zeros and "NA" can be somebody's id.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sottovoce.corpora.dictionary import NO_DICTIONARY, Dictionary, Entry
from sottovoce.corpora.faults import NotIsolatedError
from sottovoce.corpora.text import plain, shown, value_key
from sottovoce.corpora.workbooks import NO_RESULT
from sottovoce.errors import SottovoceError

LONGEST_NAME = 4096  # characters in a path, an id, a site or a session
COULD_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# These count as missing too, but could mean something else: a rating of None may be a zero.
PERHAPS_MISSING = {"", "#n/a", "nan", "null", "none", "-", "\u2013", "\u2014", "?", "unknown"}
_MISSING = {"na", "n/a", "prefer not to answer", *PERHAPS_MISSING}
_YES = ("yes", "y", "true", "t", "checked")
_NO = ("no", "n", "false", "f", "unchecked")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([., '])\d{3}(?!\1)[.,]\d+")
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):([0-5]\d(?:[.,]\d{1,9})?)", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[-. ]+[a-z]{3,4}|[a-z]{3}[- ]\d\d")


class Column(NamedTuple):
    """Where a name is read, and with which codes."""

    position: int
    title: str
    entry: Entry
    is_repeated: bool


@dataclass(eq=False)
class Header:
    """A row of headings, and the dictionary through which names are looked up in it."""

    place: str  # the file, and the sheet if several are read
    table: str  # the same, without the folder
    titles: Sequence[str]
    dictionary: Dictionary = NO_DICTIONARY
    line: int = 0
    decimal_mark: str = "."
    row_names: Sequence[str] = ()  # for a table in memory, which has no lines

    def __post_init__(self) -> None:
        keys = [plain(title[:LONGEST_NAME]) for title in self.titles]
        self._positions = {key: position for position, key in reversed(list(enumerate(keys)))}
        self._counts = Counter(keys)
        self._columns: dict[str, list[Column]] = {}

    def column(self, name: str) -> Column | None:
        """Return the column that stands for a name, if there is one."""
        columns = self.columns(name)
        return columns[0] if columns and not columns[0].entry.items else None

    def columns(self, name: str) -> list[Column]:
        """Return every column from which a name is read: one, or all the items of a sum, or none."""
        if name not in self._columns:
            self._columns[name] = self._find(name)
        return self._columns[name]

    def titled(self, title: str, entry: Entry | None = None) -> Column | None:
        """Return the column with this very heading, whatever the dictionary says."""
        position = self._positions.get(plain(title))
        if position is None:
            return None
        return Column(position, self.titles[position], entry or Entry(), self._counts[plain(title)] > 1)

    def _find(self, name: str) -> list[Column]:
        entry = self.dictionary.entry(name)
        if entry.items:
            items = [self.titled(title, entry) for title in entry.items]
            return [] if None in items else list(filter(None, items))
        if plain(name) == "phq8" and not entry.titles and self.titled("phq7"):
            return []  # it is the questionnaire's eighth item, and not the PHQ-8 total
        for title in self.dictionary.titles(name):
            has_codes = title in entry.titles or not entry.titles
            if column := self.titled(title, entry if has_codes else None):
                return [column]
        return []


@dataclass(frozen=True)
class Row:
    """One row. A column that the table lacks reads as blank, and a blank is ``None``, never 0."""

    header: Header
    line: int
    cells: Sequence[str]
    lines_alone: Sequence[list[str]] = ()  # for this and the next, see ``delimited.Record``
    merged_with_above: bool = False

    @property
    def position(self) -> str:
        """Where it is in its table, for messages."""
        names = self.header.row_names
        return names[self.line - 1] if names else f"line {self.line}"

    @property
    def place(self) -> str:
        """The file and line, for messages."""
        return f"{self.header.place}, {self.position}" if self.line else self.header.place

    def error(self, message: str) -> SottovoceError:
        """Make an error that starts with this row's file and line."""
        return SottovoceError(f"{self.place}: {message}")

    def fault(self, name: str | Column, cure: str) -> SottovoceError:
        """Make an error that also shows a cell."""
        column = self._column(name)
        written = self.cell(column)
        text = self.text(name)
        decoded = "" if text == written else f", which the dictionary makes {shown(text)}"
        return self.error(f"{column.title if column else name} is {shown(written)}{decoded}. {cure}")

    def _column(self, name: str | Column) -> Column | None:
        return self.header.column(name) if isinstance(name, str) else name

    def cell(self, column: Column | None) -> str:
        """Return a cell as it is written."""
        return self.cells[column.position] if column and column.position < len(self.cells) else ""

    def text(self, name: str | Column) -> str | None:
        """Return a cell's text or, if it is one of the dictionary's codes, what that stands for."""
        column = self._column(name)
        if column is None:
            return None
        if column.is_repeated:
            fault = f"two columns are named {shown(column.title)}. Rename or remove one."
            raise NotIsolatedError(f"{self.header.place}: {fault}")
        written = self.cell(column)
        if written == NO_RESULT:
            raise self.error(
                f"{column.title} is a formula whose result is not in the file. Open the workbook in a "
                "spreadsheet, recalculate it, and save it again."
            )
        codes = column.entry.codes
        return (codes.get(value_key(written), written) if codes else written) or None

    def name(self, name: str) -> str | None:
        """Return a path, an id, a site or a session, within the limit of length."""
        text = self.text(name)
        if text and len(text) > LONGEST_NAME:
            raise self.fault(name, f"That is over the limit of {LONGEST_NAME:,}. Check the row.")
        return text

    def is_declared_missing(self, name: str | Column) -> bool:
        """Say whether the dictionary lists a cell as missing. A column's own codes come first."""
        column = self._column(name)
        code = value_key(self.cell(column))
        if column is None or code in column.entry.codes:
            return False
        return code in column.entry.missing or code in self.header.dictionary.missing

    def answer(self, name: str | Column) -> str | None:
        """Return a cell's text in lower case, unless it is missing."""
        answer = plain(self.text(name) or "").removesuffix(".")
        return None if answer in _MISSING or self.is_declared_missing(name) else answer

    def number(self, name: str | Column, low: float, high: float) -> float | None:
        """Return a number within limits, written with a decimal point or comma."""
        text = self.answer(name)
        if text is None:
            return None
        if grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        if not _NUMBER.fullmatch(text) or not low <= float(text.replace(",", ".")) <= high:
            date = " A spreadsheet may have turned it into a date." if _DATE.fullmatch(text) else ""
            raise self.fault(
                name, f"Write a number from {low:,.10g} to {high:,.10g}, or leave it blank.{date}"
            )
        if COULD_BE_THOUSANDS.fullmatch(text) and text[-4] != self.header.decimal_mark:
            whole = text[:-4] + text[-3:]
            if int(whole) <= high:
                raise self.fault(
                    name,
                    f"That could be {text.replace(',', '.')} or {whole}. Use no thousands separator, and "
                    "state the decimal_mark in a data dictionary.",
                )
        return float(text.replace(",", "."))

    def seconds(self, name: str, latest: float) -> float | None:
        """Return a time in seconds, written as a number, as h:mm:ss, or as m:ss with a fraction."""
        clock = _CLOCK.fullmatch(self.answer(name) or "")
        if not clock:
            return self.number(name, 0, latest)
        seconds = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
        if clock[1] is None and clock[3].isdecimal():
            cure = "Write seconds, or h:mm:ss."
            raise self.fault(name, f"That could be {seconds:g} s or {60 * seconds:g} s. {cure}")
        if seconds > latest:
            raise self.fault(name, f"Write a time of at most {latest:,.0f} seconds.")
        return seconds

    def yes_no(self, name: str | Column) -> int | None:
        """Return 0 or 1, written as a number, yes or no, or true or false."""
        text = self.answer(name)
        if text is None:
            return None
        if text in _YES or text in _NO:
            return int(text in _YES)
        if not re.fullmatch(r"[01]([.,]0*)?(e\+?0+)?", text):
            raise self.fault(name, "Write 0 or 1 (or no or yes), or leave it blank.")
        return int(text[0])


def row_of(place: str, source: str, values: Mapping[str, str | float | None]) -> Row:
    """Make a row of what a layout knows without a table. ``source`` says where such values come from."""
    cells = ["" if value is None else str(value) for value in values.values()]
    return Row(Header(place, source, list(values)), 0, cells)
