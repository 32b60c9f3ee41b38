"""The one table reader: CSV, TSV and Excel, as people and their spreadsheets save them.

Every cell stays text until it is asked for as something else, so an id keeps its leading zeros and
"NA" can be somebody's id.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

from sottovoce.corpora import delimited, workbooks
from sottovoce.corpora.delimited import Record
from sottovoce.corpora.faults import NotIsolatedError, at_a_real_site, isolated, misfit
from sottovoce.corpora.text import listed, nearest, plain, same_text, shown
from sottovoce.errors import SottovoceError

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
LARGEST_TABLE_BYTES = 200_000_000
MOST_COLUMNS = 16_384
MOST_CELLS = 20_000_000
LONGEST_NAME = 4096  # characters in a path, an id, a site or a session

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


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Reduce a header to lower-case letters and digits, so that ``PHQ-8 `` and ``phq8`` are one column."""
    return re.sub(r"[\W_]", "", plain(name[:LONGEST_NAME]))


class NoHeaderError(SottovoceError):
    """A table lacks the columns by which it would be recognised."""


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
    lines_alone: Sequence[list[str]] = ()  # see ``Record``

    @property
    def place(self) -> str:
        """The file and line, for messages."""
        return f"{self._sheet.path}, line {self.line}" if self.line else str(self._sheet.path)

    def error(self, message: str) -> SottovoceError:
        """Make an error that starts with this row's file and line."""
        return SottovoceError(f"{self.place}: {message}")

    def fault(self, column: str, cure: str) -> SottovoceError:
        """Make an error that also shows a cell."""
        return self.error(f"{column} is {shown(self.text(column))}. {cure}")

    def indices(self, column: str) -> list[int]:
        """Return where the row holds a column, if it does."""
        index = self._sheet.columns.get(column_key(column), len(self.cells))
        return [index] if index < len(self.cells) else []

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
    title: tuple[str, ...] = ()  # the row above the header

    def has(self, column: str) -> bool:
        """Say whether the table has a column."""
        return column_key(column) in map(column_key, self.header)

    def rows_by_id(self, *columns: str, is_row: Callable[[Row], bool] = bool) -> dict[str, list[Row]]:
        """Group the rows by the id in the first of these columns that is filled in.

        Args:
            is_row: Says whether a line inside a quoted cell could be somebody's row. If one could, a stray
                quotation mark may have swallowed it, and the table is refused.
        """
        groups = defaultdict(list)
        for row in self.rows:
            _refuse_swallowed_rows(row, columns, is_row)
            with isolated():
                written = row.name(*columns)
                if written is None:
                    raise row.error(f"{columns[0]} is blank. Say whose row it is, or remove the row.")
                if at_a_real_site() and len(row.cells) != len(self.header):
                    # The cells may have shifted, and what stands under the id may be someone else's.
                    raise row.error(f"has {len(row.cells)} cells, but the header has {len(self.header)}.")
                groups[same_text(written)].append(row)
        return dict(groups)


def _refuse_swallowed_rows(row: Row, columns: Sequence[str], is_row: Callable[[Row], bool]) -> None:
    for offset, cells in enumerate(row.lines_alone):
        line = replace(row, cells=_trimmed(cells))
        if line.text(*columns) not in (None, row.text(*columns)) and is_row(line):
            raise NotIsolatedError(
                f"{row.place}: a quotation mark joins several lines into one row, and line "
                f"{row.line + offset} looks like someone else's row. Close or remove the mark, or put that "
                "cell's text on one line."
            )


def row_of(place: str, values: Mapping[str, str | float | None]) -> Row:
    """Make a row of what a layout knows without a table. ``place`` stands for the file and line."""
    columns = {column_key(name): index for index, name in enumerate(values)}
    cells = ["" if value is None else str(value) for value in values.values()]
    return Row(0, cells, _Sheet(place, columns, frozenset(), "."))


@dataclass(frozen=True)
class _Reading:
    """A sheet, or a text file under one delimiter."""

    records: Iterator[Record]
    sheet: str | None = None
    delimiter: str | None = None


def read_table(path: Path, required: Required, *, unquoted: str = "") -> Table:
    """Read the table whose header has the ``required`` columns. Of a tuple of names, any one will do.

    Args:
        unquoted: The delimiters with which a quotation mark is text, unless it wraps a whole cell.
    """
    found: list[tuple[list[Record], _Reading]] = []
    seen: list[Record] = []
    for reading in _readings(path, unquoted):
        top = []
        for record in islice(reading.records, _HEADER_WITHIN_ROWS):
            top.append(record)
            if not _lacking(record.cells, required):
                found.append((top, reading))
                break
        seen += top
    if not found:
        raise _no_header(path, required, seen)
    sheets = [reading.sheet for _, reading in found if reading.sheet]
    if len(sheets) > 1 and at_a_real_site():
        raise SottovoceError(f"{path}: any of the sheets {listed(sheets)} could be the table. Keep one.")
    # The earliest header wins, so that no row under it can pass for one.
    top, reading = found[0] if sheets else min(found, key=lambda pair: pair[0][-1].line)
    records = list(reading.records)
    if records and records[0].merged_with_above and not _lacking(records[0].cells, required):
        top.append(records.pop(0))  # a header of two rows
    return _table(path, top, records, reading.delimiter)


def read_rows(path: Path) -> list[Row]:
    """Read each line's filled cells, from a table with no header. Columns are named by number, from "1"."""
    if workbooks.is_workbook(path):
        records = [(record, ",") for reading in _readings(path, "") for record in reading.records]
    else:
        records = []
        for number, line in enumerate(delimited.read_lines(path, LARGEST_TABLE_BYTES, MOST_CELLS), 1):
            delimiter = next((mark for mark in "\t;|" if mark in line), ",")
            records += [(r._replace(line=number), delimiter) for r in delimited.records([line], delimiter)]
    rows = []
    for record, delimiter in records:
        cells = list(filter(None, _trimmed(record.cells)))
        columns = {str(index + 1): index for index in range(len(cells))}
        if record.fault:
            misfit(SottovoceError(f"{path}, line {record.line}: {record.fault}"))
        elif cells:
            mark = _decimal_mark([record], delimiter)
            rows.append(Row(record.line, cells, _Sheet(path, columns, frozenset(), mark)))
    return rows


def _lacking(header: list[str], required: Required) -> list[str]:
    keys = set(map(column_key, header))
    choices = ((names,) if isinstance(names, str) else names for names in required)
    return [names[0] for names in choices if keys.isdisjoint(map(column_key, names))]


def _readings(path: Path, unquoted: str) -> Iterator[_Reading]:
    """Yield a sheet at a time, or the text under each delimiter. The header then shows which is meant."""
    if workbooks.is_workbook(path):
        for name, records in workbooks.sheets(path, LARGEST_TABLE_BYTES, MOST_CELLS):
            yield _Reading(_filled(records), sheet=name)
        return
    lines = delimited.read_lines(path, LARGEST_TABLE_BYTES, MOST_CELLS)
    for delimiter in delimited.DELIMITERS:
        split = delimited.records(lines, delimiter, quoted=delimiter not in unquoted)
        yield _Reading(_filled(split), delimiter=delimiter)


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff\u200b") for cell in cells]


def _filled(records: Iterable[Record]) -> Iterator[Record]:
    """Trim each cell, and drop blank rows."""
    for record in records:
        cells = _trimmed(record.cells)
        if any(cells) or record.fault:
            yield record._replace(cells=cells)


def _table(path: Path, top: list[Record], records: list[Record], delimiter: str | None) -> Table:
    """Make a table of the records under the header, which is the last of ``top``."""
    header = top[-1].cells
    if len(header) > MOST_COLUMNS:
        raise SottovoceError(f"{path}: is over the limit of {MOST_COLUMNS:,} columns. Check the file.")
    keys = [column_key(name) for name in header]
    sheet = _Sheet(
        path,
        {key: index for index, key in enumerate(keys)},
        frozenset(key for key, count in Counter(keys).items() if count > 1),
        _decimal_mark([] if at_a_real_site() else records, delimiter),
    )
    rows = []
    for record in records:
        row = Row(record.line, record.cells, sheet, record.lines_alone)
        if record.fault:
            misfit(row.error(record.fault))
        elif any(record.cells[len(header) :]) and not at_a_real_site():  # there, ``rows_by_id`` skips it
            cure = f"Put quotation marks around any cell that holds {delimiter!r}."
            raise row.error(f"has {len(record.cells)} cells, but the header has {len(header)}. {cure}")
        elif record.cells != header:
            rows.append(row)
    title = top[-2].cells if len(top) > 1 else []
    return Table(path, tuple(header), tuple(rows), top[-1].line, tuple(title))


def _decimal_mark(records: Iterable[Record], delimiter: str | None) -> str | None:
    """Tell the decimal mark from numbers that can be read only one way, or else from the delimiter."""
    marks = {
        "," if "," in cell else "."
        for record in records
        for cell in record.cells
        if cell[:1].isdigit()
        and re.fullmatch(r"\d+[.,]\d+", cell)
        and not _COULD_BE_THOUSANDS.fullmatch(cell)
    }
    if len(marks) == 1:
        return marks.pop()
    return "," if delimiter == ";" else None


def _no_header(path: Path, required: Required, seen: list[Record]) -> SottovoceError:
    if not seen:
        return NoHeaderError(
            f"{path}: is empty. It needs a header row with {' and '.join(_lacking([], required))}."
        )
    if seen[0].fault:
        return SottovoceError(f"{path}, line {seen[0].line}: {seen[0].fault}")
    header = min((record.cells for record in seen), key=lambda row: (len(_lacking(row, required)), -len(row)))
    missing = _lacking(header, required)[0]
    close = nearest(missing, header)
    cure = f"Rename {shown(close)} to {missing!r}." if close else "Add it to the header row."
    return NoHeaderError(f"{path}: has no column {missing!r} (found: {listed(header)}). {cure}")
