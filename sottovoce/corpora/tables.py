"""The one table reader: CSV, TSV and Excel, as people and their spreadsheets save them.

Every cell stays text until it is asked for as something else, so an id keeps its leading zeros and
"NA" can be somebody's id.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from pathlib import Path

from sottovoce.corpora import workbooks
from sottovoce.errors import SottovoceError
from sottovoce.files import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
LARGEST_TABLE_BYTES = 200_000_000

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_ROWS = 30
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\u2013", "\u2014", "?", "unknown"}
_YES_NO = dict.fromkeys(("yes", "y", "true", "t"), 1) | dict.fromkeys(("no", "n", "false", "f"), 0)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII)
_COULD_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[1-9]\d{0,2}([., '])\d{3}(?!\1)[.,]\d+")

Records = Iterable[tuple[int, list[str]]]  # the line on which each row starts, and its cells


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Reduce a header to lower-case letters and digits, so that ``PHQ-8 `` and ``phq8`` are one column."""
    return re.sub(r"[\W_]", "", _plain(name))


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class _Sheet:
    path: Path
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
        return f"{self._sheet.path}, line {self.line}"

    def error(self, message: str) -> SottovoceError:
        """Make an error that starts with this row's file and line."""
        return SottovoceError(f"{self.place}: {message}")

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
                return self.cells[index]
        return None

    def answer(self, *columns: str) -> str | None:
        """Return the first real answer in these columns, in lower case. "NA" and its like are blank."""
        answers = (_plain(self.text(column) or "").removesuffix(".") for column in columns)
        return next((answer for answer in answers if answer not in _MISSING), None)

    def number(self, column: str, low: float, high: float) -> float | None:
        """Return a number within limits, written with a decimal point or comma."""
        text = self.answer(column)
        if text is None:
            return None
        text = text.replace("\u2212", "-")
        if grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        if not _NUMBER.fullmatch(text) or not low <= float(text.replace(",", ".")) <= high:
            raise self.error(
                f"{column} is {self.text(column)!r}. "
                f"Write a number from {low:g} to {high:,.0f}, or leave it blank."
            )
        if _COULD_BE_THOUSANDS.fullmatch(text) and text[-4] != (self._sheet.decimal_mark or "."):
            whole = text[:-4] + text[-3:]
            if int(whole) <= high:
                raise self.error(
                    f"{column} is {text!r}, which could be {text.replace(',', '.')} or {whole}. "
                    "Use one decimal mark throughout, and no thousands separator."
                )
        return float(text.replace(",", "."))

    def yes_no(self, column: str) -> int | None:
        """Return 0 or 1, written as a number, yes or no, or true or false."""
        text = self.answer(column)
        if text is None or text in _YES_NO:
            return _YES_NO.get(text or "")
        if not re.fullmatch(r"[01]([.,]0*)?", text):
            raise self.error(
                f"{column} is {self.text(column)!r}. Write 0 or 1 (or no or yes), or leave it blank."
            )
        return int(text[0])


@dataclass(frozen=True)
class Table:
    """The rows under a header."""

    path: Path
    header: tuple[str, ...]
    rows: tuple[Row, ...]

    def has(self, column: str) -> bool:
        """Say whether the table has a column."""
        return column_key(column) in map(column_key, self.header)


def read_table(path: Path, required: Sequence[str], *, quoted: bool = True) -> Table:
    """Read the table whose header has the ``required`` columns.

    Without ``quoted``, a quotation mark in a tab-separated file is text, unless it wraps a whole cell.
    """
    wanted = {column_key(column) for column in required}
    nearest: list[str] = []
    for delimiter, reading in _readings(path, quoted):
        records = iter(reading)
        for _, cells in islice(records, _HEADER_WITHIN_ROWS):
            if wanted <= set(map(column_key, cells)):
                return _table(path, cells, list(records), delimiter)
            nearest = max(nearest, cells, key=lambda row: (len(wanted & set(map(column_key, row))), len(row)))
    raise SottovoceError(_no_header(path, required, nearest))


def read_rows(path: Path) -> list[Row]:
    """Read a table with no header. Its columns are named by number, from "1"."""
    readings = [(delimiter, list(records)) for delimiter, records in _readings(path, quoted=True)][::-1]
    delimiter, records = max(readings, key=lambda reading: sum(len(cells) > 1 for _, cells in reading[1]))
    header = [str(number + 1) for number in range(max((len(cells) for _, cells in records), default=0))]
    return list(_table(path, header, records, delimiter).rows)


def _readings(path: Path, quoted: bool) -> Iterator[tuple[str, Records]]:
    """Yield a sheet at a time, or the text under each delimiter. The header then shows which is meant."""
    if workbooks.is_workbook(path):
        for name, sheet in workbooks.sheets(path, LARGEST_TABLE_BYTES):
            yield f"sheet {name}", _tidied(sheet)
        return
    text = read_text(path, max_bytes=LARGEST_TABLE_BYTES)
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
    reader = csv.reader(io.StringIO(f"{text}\n{end}"), delimiter=delimiter, skipinitialspace=True)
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


def _table(path: Path, header: list[str], records: list[tuple[int, list[str]]], delimiter: str) -> Table:
    keys = [column_key(name) for name in header]
    sheet = _Sheet(
        path,
        {key: index for index, key in enumerate(keys)},
        frozenset(key for key in set(keys) if keys.count(key) > 1),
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
    return Table(path, tuple(header), rows)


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


def _no_header(path: Path, required: Sequence[str], nearest: list[str]) -> str:
    if not nearest:
        return f"{path}: is empty. It needs a header row with {' and '.join(required)}."
    names = {column_key(name): name for name in nearest}
    missing = next(column for column in required if column_key(column) not in names)
    found = ", ".join(name[:30] for name in nearest[:12]) + (", ..." if len(nearest) > 12 else "")
    close = get_close_matches(column_key(missing), names, n=1)
    cure = f"Rename {names[close[0]][:60]!r} to {missing!r}." if close else "Add it to the header row."
    return f"{path}: has no column {missing!r} (found: {found}). {cure}"


def same_text(text: str) -> str:
    """Give text the one Unicode form, so that an id typed on a Mac equals the same id typed elsewhere."""
    return unicodedata.normalize("NFC", text)
