"""The one table reader: CSV, TSV and Excel, as people and their spreadsheets save them.

Every cell stays text until it is asked for as something else, so an id keeps its leading zeros and
"NA" can be somebody's id.
"""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from sottovoce.corpora import workbooks
from sottovoce.errors import SottovoceError
from sottovoce.storage.files import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
LARGEST_TABLE_BYTES = 200_000_000
MOST_LINES = 2_000_000
MOST_COLUMNS = 16_384
MOST_CELLS = 20_000_000
LONGEST_NAME = 4096  # characters in a path, an id, a site or a session

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_ROWS = 30
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\u2013", "\u2014", "?", "unknown"}
_YES, _NO = ("yes", "y", "true", "t", "checked"), ("no", "n", "false", "f", "unchecked")
_YES_NO = dict.fromkeys(_YES, 1) | dict.fromkeys(_NO, 0)
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.ASCII)
_COULD_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[1-9]\d{0,2}([., '])\d{3}(?!\1)[.,]\d+")
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):([0-5]\d(?:[.,]\d{1,9})?)", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[-. ]+[a-z]{3,4}|[a-z]{3}[- ]\d\d")

Required = Sequence[str | tuple[str, ...]]
Records = Iterable[tuple[int, list[str]]]  # the line on which each row starts, and its cells


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Reduce a header to lower-case letters and digits, so that ``PHQ-8 `` and ``phq8`` are one column."""
    return re.sub(r"[\W_]", "", plain(name[:LONGEST_NAME]))


def shown(text: str | None) -> str:
    """Quote a user's text for a message: short, on one line, and with no control codes."""
    text = text or ""
    return repr(text) if len(text) <= 60 else f"{text[:40]!r}... ({len(text):,} characters)"


def printable(text: str, longest: int) -> str:
    """Keep a line that holds a user's text to one line of bounded length, with no control codes."""
    cut = text if len(text) <= longest else f"{text[: longest // 2]}...{text[-longest // 2 :]}"
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in cut)


def nearest(text: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known name that is spelt most like this one, if any is close."""
    names = {column_key(name)[:100]: name for name in known}
    return next((names[key] for key in get_close_matches(column_key(text)[:100], names, 1, cutoff)), None)


def plain(text: str) -> str:
    """Give text one letter case, one Unicode form and single spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class _Sheet:
    path: Path | str
    columns: Mapping[str, int]
    repeated: frozenset[str]
    decimal_mark: str | None  # where the file shows which it uses


@dataclass(frozen=True)
class Row:
    """One row. A column that the table lacks reads as blank, and a blank is ``None``, never 0."""

    line: int
    cells: Sequence[str]
    _sheet: _Sheet

    @property
    def place(self) -> str:
        """The file and line, for messages."""
        return f"{self._sheet.path}, line {self.line}" if self.line else str(self._sheet.path)

    def alone(self) -> "Row":
        """Return this row without the decimal mark that the other rows show."""
        return replace(self, _sheet=replace(self._sheet, decimal_mark=None))

    def error(self, message: str) -> SottovoceError:
        """Make an error that starts with this row's file and line."""
        return SottovoceError(f"{self.place}: {message}")

    def fault(self, column: str, cure: str) -> SottovoceError:
        """Make an error that also shows a cell."""
        return self.error(f"{column} is {shown(self.text(column))}. {cure}")

    def text(self, *columns: str) -> str | None:
        """Return the first of these columns that is filled in."""
        for column in columns:
            key = column_key(column)
            if key in self._sheet.repeated:
                raise SottovoceError(
                    f"{self._sheet.path}: two columns are named {column!r}. Rename or remove one."
                )
            index = self._sheet.columns.get(key, len(self.cells))
            if index < len(self.cells) and self.cells[index]:
                if self.cells[index] == workbooks.NO_RESULT:
                    raise self.error(
                        f"{column} is a formula whose result is not in the file. Open the workbook in a "
                        "spreadsheet, recalculate it, and save it again."
                    )
                return self.cells[index]
        return None

    def name(self, *columns: str) -> str | None:
        """Return a path, an id, a site or a session as written, within the limit of length."""
        text = self.text(*columns)
        if text and len(text) > LONGEST_NAME:
            raise self.error(
                f"{columns[0]} is {shown(text)}, over the limit of {LONGEST_NAME:,}. Check the row."
            )
        return text

    def answer(self, *columns: str) -> str | None:
        """Return the first real answer in these columns, in lower case. "NA" and its like are blank."""
        for column in columns:
            if (text := self.text(column)) and (answer := plain(text).removesuffix(".")) not in _MISSING:
                return answer
        return None

    def number(self, column: str, low: float, high: float) -> float | None:
        """Return a number within limits, written with a decimal point or comma."""
        text = self.answer(column)
        if text is None:
            return None
        text = text.replace("\u2212", "-")
        if grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        if not _NUMBER.fullmatch(text) or not low <= float(text.replace(",", ".")) <= high:
            date = " A spreadsheet may have turned it into a date." if _DATE.fullmatch(text) else ""
            raise self.fault(
                column, f"Write a number from {low:,.10g} to {high:,.10g}, or leave it blank.{date}"
            )
        if _COULD_BE_THOUSANDS.fullmatch(text) and text[-4] != (self._sheet.decimal_mark or "."):
            whole = text[:-4] + text[-3:]
            if int(whole) <= high:
                raise self.error(
                    f"{column} is {text!r}, which could be {text.replace(',', '.')} or {whole}. "
                    "Use one decimal mark throughout, and no thousands separator."
                )
        return float(text.replace(",", "."))

    def seconds(self, column: str, latest: float) -> float | None:
        """Return a time in seconds, written as a number, as h:mm:ss, or as m:ss with a fraction."""
        clock = _CLOCK.fullmatch(self.answer(column) or "")
        if not clock:
            return self.number(column, 0, latest)
        seconds = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
        if clock[1] is None and clock[3].isdecimal():
            raise self.fault(
                column, f"That could be {seconds:g} s or {60 * seconds:g} s. Write seconds, or h:mm:ss."
            )
        if seconds > latest:
            raise self.fault(column, f"Write a time of at most {latest:,.0f} seconds.")
        return seconds

    def yes_no(self, column: str) -> int | None:
        """Return 0 or 1, written as a number, yes or no, or true or false."""
        text = self.answer(column)
        if text is None or text in _YES_NO:
            return _YES_NO.get(text or "")
        if not re.fullmatch(r"[01]([.,]0*)?(e\+?0+)?", text):
            raise self.fault(column, "Write 0 or 1 (or no or yes), or leave it blank.")
        return int(text[0])


@dataclass(frozen=True)
class Table:
    """The rows under a header."""

    path: Path
    header: tuple[str, ...]
    rows: tuple[Row, ...]
    header_line: int

    def has(self, column: str) -> bool:
        """Say whether the table has a column."""
        return column_key(column) in map(column_key, self.header)


def read_table(path: Path, required: Required, *, quoted: bool = True) -> Table:
    """Read the table whose header has the ``required`` columns. Of a tuple of names, any one will do.

    Without ``quoted``, a quotation mark in a tab-separated file is text, unless it wraps a whole cell.
    """
    likeliest: list[str] = []
    for delimiter, reading in _readings(path, quoted):
        records = iter(reading)
        for line, cells in islice(records, _HEADER_WITHIN_ROWS):
            if len(cells) > MOST_COLUMNS:
                raise SottovoceError(
                    f"{path}, line {line}: is over the limit of {MOST_COLUMNS:,} columns. Check the file."
                )
            if not _lacking(cells, required):
                rows = list(records)
                if rows and delimiter not in _DELIMITERS and not _lacking(rows[0][1], required):
                    line, cells = rows.pop(0)  # a header of two rows, with these cells merged across both
                return _table(path, cells, rows, delimiter, line)
            likeliest = max(likeliest, cells, key=lambda row: (-len(_lacking(row, required)), len(row)))
    raise SottovoceError(_no_header(path, required, likeliest))


def _lacking(header: list[str], required: Required) -> list[str]:
    keys = set(map(column_key, header))
    choices = ((names,) if isinstance(names, str) else names for names in required)
    return [names[0] for names in choices if keys.isdisjoint(map(column_key, names))]


def row_of(place: str, values: Mapping[str, str | float | None]) -> Row:
    """Make a row of what a layout knows without a table. ``place`` stands for the file and line."""
    columns = {column_key(name): index for index, name in enumerate(values)}
    cells = ["" if value is None else str(value) for value in values.values()]
    return Row(0, cells, _Sheet(place, columns, frozenset(), "."))


def read_rows(path: Path) -> list[Row]:
    """Read a table with no header. Its columns are named by number, from "1"."""
    readings = [(delimiter, list(records)) for delimiter, records in _readings(path, quoted=True)][::-1]
    delimiter, records = max(readings, key=lambda reading: sum(len(cells) > 1 for _, cells in reading[1]))
    header = [str(number + 1) for number in range(max((len(cells) for _, cells in records), default=0))]
    return list(_table(path, header, records, delimiter).rows)


def _readings(path: Path, quoted: bool) -> Iterator[tuple[str, Records]]:
    """Yield a sheet at a time, or the text under each delimiter. The header then shows which is meant."""
    if workbooks.is_workbook(path):
        for name, sheet in workbooks.sheets(path, LARGEST_TABLE_BYTES, MOST_CELLS):
            yield f"sheet {name}", _tidied(sheet)
        return
    text = read_text(path, max_bytes=LARGEST_TABLE_BYTES)
    if text.count("\n") > MOST_LINES or max(map(text.count, _DELIMITERS)) > MOST_CELLS:
        raise SottovoceError(
            f"{path}: is over the limit of {MOST_LINES:,} lines or {MOST_CELLS:,} cells. "
            "Remove the rows and columns that are not needed."
        )
    for delimiter in _DELIMITERS:
        if delimiter == "\t" and not quoted:
            rows = ([_unwrapped(cell) for cell in line.split("\t")] for line in text.split("\n"))
            yield delimiter, _tidied(enumerate(rows, 1))
        elif delimiter == "," or delimiter in text:
            yield delimiter, _tidied(_parsed(text, delimiter))


def _unwrapped(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def _parsed(text: str, delimiter: str) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_TABLE_BYTES))
    end = "\0"  # never in text, so it shows whether the last quotation mark was closed
    reader = csv.reader(
        chain((line[0] for line in re.finditer(".*\n|.+", text)), ["\n", end]),
        delimiter=delimiter,
        skipinitialspace=True,
    )
    line = 1
    for cells in reader:
        if cells == [end]:
            return
        yield line, cells
        line = reader.line_num + 1


def _tidied(records: Records) -> Records:
    """Trim each cell, drop blank cells at the end of a row, and drop blank rows."""
    for line, cells in records:
        cells = [cell.strip().strip("\ufeff\u200b") for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells


def _table(
    path: Path, header: list[str], records: list[tuple[int, list[str]]], delimiter: str, header_line: int = 0
) -> Table:
    keys = [column_key(name) for name in header]
    sheet = _Sheet(
        path,
        {key: index for index, key in enumerate(keys)},
        frozenset(key for key, count in Counter(keys).items() if count > 1),
        _decimal_mark(records, delimiter),
    )
    rows = tuple(Row(line, cells, sheet) for line, cells in records if cells != header)
    for row in rows:
        if row.cells[-1].endswith("\0"):
            raise row.error("a quotation mark is opened and never closed. Close it or remove it.")
        if len(row.cells) > len(header) and delimiter in _DELIMITERS:
            raise row.error(
                f"has {len(row.cells)} cells, but the header has {len(header)}. "
                f"Put quotation marks around any cell that holds {delimiter!r}."
            )
    return Table(path, tuple(header), rows, header_line)


def _decimal_mark(records: Records, delimiter: str) -> str | None:
    """Tell the decimal mark from numbers that can be read only one way, or else from the delimiter."""
    marks = {
        "," if "," in cell else "."
        for _, cells in records
        for cell in cells
        if cell[:1].isdigit()
        and re.fullmatch(r"\d+[.,]\d+", cell)
        and not _COULD_BE_THOUSANDS.fullmatch(cell)
    }
    if len(marks) == 1:
        return marks.pop()
    return "," if delimiter == ";" else None


def _no_header(path: Path, required: Required, header: list[str]) -> str:
    if not header:
        return f"{path}: is empty. It needs a header row with {' and '.join(_lacking([], required))}."
    missing = _lacking(header, required)[0]
    found = ", ".join(repr(name[:30])[1:-1] for name in header[:12]) + (", ..." if len(header) > 12 else "")
    close = nearest(missing, header)
    cure = f"Rename {shown(close)} to {missing!r}." if close else "Add it to the header row."
    return f"{path}: has no column {missing!r} (found: {found}). {cure}"


def same_text(text: str) -> str:
    """Give text the one Unicode form, so that an id typed on a Mac equals the same id typed elsewhere."""
    return unicodedata.normalize("NFC", text)
