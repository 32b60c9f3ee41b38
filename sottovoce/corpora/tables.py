"""The one table reader: finds the header and the rows of a CSV, TSV, Excel or Parquet file."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path

from sottovoce.corpora import delimited, workbooks
from sottovoce.corpora.delimited import Record
from sottovoce.corpora.dictionary import NO_DICTIONARY, Dictionary
from sottovoce.corpora.faults import NotIsolatedError, at_a_real_site, isolated, misfit
from sottovoce.corpora.memory_tables import MemoryTable, memory_table
from sottovoce.corpora.rows import COULD_BE_THOUSANDS, Header, Row
from sottovoce.corpora.table_copies import table_source
from sottovoce.corpora.text import listed, nearest, plain, same_text, shown
from sottovoce.errors import SottovoceError

SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xlsx")
TABLE_SUFFIXES = (*SPREADSHEET_SUFFIXES, ".parquet")
# Formats that are not read, each with its program's way to export one that is.
OTHER_FORMATS = {
    **dict.fromkeys((".sav", ".zsav", ".por"), ("an SPSS", "File > Save As")),
    **dict.fromkeys((".sas7bdat", ".xpt"), ("a SAS", "PROC EXPORT")),
    **dict.fromkeys((".rds", ".rdata", ".rda"), ("an R", "write.csv")),
    ".dta": ("a Stata", "export delimited"),
    ".ods": ("an OpenDocument", "File > Save As"),
}
LARGEST_TABLE_BYTES = 200_000_000
MOST_COLUMNS = 16_384
MOST_CELLS = 20_000_000
HEADER_WITHIN_ROWS = 30


class NoHeaderError(SottovoceError):
    """A table lacks the columns by which it would be recognised."""


@dataclass(frozen=True)
class Table:
    """The rows of a file, with a header for each sheet that was read."""

    path: Path
    headers: Sequence[Header]
    rows: Sequence[Row]
    above: Sequence[str]  # the row above the first header
    read_sheets: Sequence[str]
    unread_sheets: Sequence[str]

    @property
    def dictionary(self) -> Dictionary:
        """The data dictionary through which it is read."""
        return self.headers[0].dictionary

    @property
    def titles(self) -> tuple[str, ...]:
        """Every heading, once."""
        return tuple(dict.fromkeys(title for header in self.headers for title in header.titles if title))

    def has(self, name: str) -> bool:
        """Say whether any column stands for a name."""
        return any(header.columns(name) for header in self.headers)

    def rows_by_id(self, name: str, is_row: Callable[[Row], bool] = bool) -> dict[str, list[Row]]:
        """Group the rows by the id in a column. At a real site, skip any whose owner is in doubt."""
        self.refuse_swallowed_rows(name, is_row)
        for above, row in pairwise(self.rows if at_a_real_site() else ()):
            column = row.header.column(name)
            if row.merged_with_above and row.cell(column) != above.cell(column):
                raise NotIsolatedError(
                    f"{row.place}: shares a merged cell with someone else's row. Unmerge it."
                )
        groups = defaultdict(list)
        for row in self.rows:
            with isolated():
                written = row.name(name)
                if written is None:
                    raise row.error(f"{name} is blank. Say whose row it is, or remove the row.")
                if at_a_real_site() and len(row.cells) != len(row.header.titles):
                    # The cells may have shifted, and what stands under the id may be someone else's.
                    raise _ragged(row)
                groups[same_text(written)].append(row)
        return dict(groups)

    def refuse_swallowed_rows(self, name: str, is_row: Callable[[Row], bool]) -> None:
        """Raise if a stray quotation mark may have made someone's row part of another's cell.

        Args:
            name: The column in which the two rows would differ.
            is_row: Says whether a line of a quoted cell, read by itself, could be a row that matters.
        """
        for row in self.rows:
            for offset, cells in enumerate(row.lines_alone):
                line = replace(row, cells=_trimmed(cells))
                if line.text(name) not in (None, row.text(name)) and is_row(line):
                    raise NotIsolatedError(
                        f"{row.place}: a quotation mark joins several lines into one row, and line "
                        f"{row.line + offset} looks like someone else's row. Close or remove the mark, or "
                        "put that cell's text on one line."
                    )


def _ragged(row: Row) -> SottovoceError:
    return row.error(
        f"has {len(row.cells)} cells, but the header has {len(row.header.titles)}. Give it one for each "
        "column, with quotation marks around any cell that holds the separator."
    )


@dataclass(frozen=True)
class Sheet:
    """A workbook's sheet, a Parquet file, or a text file split at one delimiter."""

    top: list[Record]  # the first filled rows, among which the header must be
    rest: Iterator[Record]
    name: str | None = None  # only in a workbook
    delimiter: str | None = None


def sheets_of(path: Path, unquoted: str = "") -> Iterator[Sheet]:
    """Yield each way of reading a file. The header then shows which is meant."""
    if path.suffix.lower() in OTHER_FORMATS:
        kind, how = OTHER_FORMATS[path.suffix.lower()]
        raise SottovoceError(f"{path}: is {kind} file. Export the table as CSV or .xlsx, with {how}.")
    if path.suffix.lower() == ".parquet":
        from sottovoce.corpora.parquet import parquet_records  # pyarrow is slow to import

        yield _sheet(parquet_records(path, LARGEST_TABLE_BYTES, MOST_CELLS))
    elif workbooks.is_workbook(path):
        for name, records in workbooks.sheets(path, LARGEST_TABLE_BYTES, MOST_CELLS):
            yield _sheet(records, name=name)
    else:
        lines = delimited.read_lines(path, LARGEST_TABLE_BYTES, MOST_CELLS)
        for mark in delimited.DELIMITERS:
            yield _sheet(delimited.records(lines, mark, quoted=mark not in unquoted), delimiter=mark)


def _sheet(records: Iterable[Record], name: str | None = None, delimiter: str | None = None) -> Sheet:
    trimmed = (record._replace(cells=_trimmed(record.cells)) for record in records)
    filled = (record for record in trimmed if any(record.cells) or record.fault)
    return Sheet(list(islice(filled, HEADER_WITHIN_ROWS)), filled, name, delimiter)


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff\u200b") for cell in cells]


def read_table(
    path: Path, required: Sequence[str], dictionary: Dictionary = NO_DICTIONARY, *, unquoted: str = ""
) -> Table:
    """Read the table whose header has the ``required`` columns.

    Args:
        unquoted: The delimiters with which a quotation mark is text, unless it wraps a whole cell.
    """
    if held := memory_table(path):
        return _from_memory(path, held, required, dictionary)
    sheets = [sheet for sheet in sheets_of(table_source(path), unquoted) if sheet.top]
    declared = [sheet for sheet in sheets if plain(sheet.name or "") in map(plain, dictionary.sheets)]
    usable = [sheet for sheet in sheets if plain(sheet.name or "") not in dictionary.ignored]
    headed = []
    for sheet in declared or usable:
        start = _header_index(sheet, required, dictionary)
        if start is not None:
            headed.append((sheet, start))
        elif declared:
            raise _no_header(f"{path}, sheet {shown(sheet.name)}", [sheet], required, dictionary)
    if not headed:
        raise _no_header(str(path), usable, required, dictionary)
    chosen = headed if declared else [_likeliest(path, headed)]

    headers = []
    rows: list[Row] = []
    for sheet, start in chosen:
        where = f", sheet {shown(sheet.name)}" if len(chosen) > 1 else ""
        records = [*sheet.top[start + 1 :], *sheet.rest]
        mark = dictionary.decimal_mark or _decimal_mark([] if at_a_real_site() else records, sheet.delimiter)
        line, titles = sheet.top[start][:2]
        headers.append(Header(f"{path}{where}", path.name + where, titles, dictionary, line, mark))
        rows += _rows(headers[-1], records)
    first, start = chosen[0]
    read = [sheet.name for sheet, _ in chosen if sheet.name]
    unread = [sheet.name for sheet in usable if sheet.name and sheet.name not in read]
    return Table(path, headers, rows, first.top[start - 1].cells if start else [], read, unread)


def _from_memory(path: Path, held: MemoryTable, required: Sequence[str], dictionary: Dictionary) -> Table:
    titles = Record(0, _trimmed(held.titles))
    if _lacking(titles, required, dictionary):
        raise _no_column(path.name, titles, required, dictionary)
    sheet = _sheet(Record(line, cells) for line, cells in enumerate(held.rows, 1))
    mark = dictionary.decimal_mark or "."
    header = Header(path.name, path.name, titles.cells, dictionary, 0, mark, held.row_names)
    return Table(path, [header], list(_rows(header, [*sheet.top, *sheet.rest])), [], [], [])


def _lacking(record: Record, required: Sequence[str], dictionary: Dictionary) -> list[str]:
    header = Header("", "", record.cells[: MOST_COLUMNS + 1], dictionary)
    return [name for name in required if not header.column(name)]


def _header_index(sheet: Sheet, required: Sequence[str], dictionary: Dictionary) -> int | None:
    for index, record in enumerate(sheet.top):
        if not _lacking(record, required, dictionary):
            # In a header of two rows, the required cells are merged across both.
            merged = [below for below in sheet.top[index + 1 : index + 2] if below.merged_with_above]
            return index + 1 if merged and not _lacking(merged[0], required, dictionary) else index
    return None


def _likeliest(path: Path, headed: list[tuple[Sheet, int]]) -> tuple[Sheet, int]:
    """Take a workbook's first sheet, or a text's earliest header, so that no row can pass for one."""
    names = [sheet.name for sheet, _ in headed if sheet.name]
    if len(names) > 1 and at_a_real_site():
        raise SottovoceError(
            f"{path}: any of the sheets {listed(names)} could be the table. "
            "List those to read under sheets in a data dictionary."
        )
    return headed[0] if names else min(headed, key=lambda pair: pair[0].top[pair[1]].line)


def _rows(header: Header, records: Iterable[Record]) -> Iterator[Row]:
    if len(header.titles) > MOST_COLUMNS:
        raise SottovoceError(
            f"{header.place}: is over the limit of {MOST_COLUMNS:,} columns. Check the file."
        )
    for record in records:
        row = Row(header, record.line, record.cells, record.lines_alone, record.merged_with_above)
        if record.fault:
            misfit(row.error(record.fault))
        elif any(row.cells[len(header.titles) :]) and not at_a_real_site():  # there, ``rows_by_id`` skips it
            raise _ragged(row)
        elif row.cells != header.titles:
            yield row


def _decimal_mark(records: Iterable[Record], delimiter: str | None) -> str:
    """Tell the decimal mark from numbers that can be read only one way, or else from the delimiter."""
    cells = (cell for record in records for cell in record.cells if cell[:1].isdigit())
    decimals = (cell for cell in cells if re.fullmatch(r"\d+[.,]\d+", cell))
    marks = {"," if "," in cell else "." for cell in decimals if not COULD_BE_THOUSANDS.fullmatch(cell)}
    if len(marks) == 1:
        return marks.pop()
    return "," if delimiter == ";" else "."


def _no_header(place: str, sheets: list[Sheet], required: Sequence[str], dictionary: Dictionary) -> Exception:
    records = [record for sheet in sheets for record in sheet.top]
    if not records:
        return NoHeaderError(f"{place}: is empty. It needs a header row with {' and '.join(required)}.")
    if records[0].fault:
        return SottovoceError(f"{place}, line {records[0].line}: {records[0].fault}")
    for sheet in sheets:
        for record in islice(sheet.rest, 1000):
            if not _lacking(record, required, dictionary):
                return NoHeaderError(
                    f"{place}: its header is on line {record.line}, past the limit of "
                    f"{HEADER_WITHIN_ROWS} filled rows. Remove the rows above it."
                )
    likeliest = min(
        records, key=lambda record: (len(_lacking(record, required, dictionary)), -len(record.cells))
    )
    if len(likeliest.cells) > MOST_COLUMNS:
        return SottovoceError(f"{place}: is over the limit of {MOST_COLUMNS:,} columns. Check the file.")
    return _no_column(
        place, likeliest, required, dictionary, f" in its first {HEADER_WITHIN_ROWS} filled rows"
    )


def _no_column(
    place: str, header: Record, required: Sequence[str], dictionary: Dictionary, searched: str = ""
) -> NoHeaderError:
    name = _lacking(header, required, dictionary)[0]
    title = next(iter(dictionary.titles(name)), name)
    close = nearest(title, header.cells)
    cure = f"Rename {shown(close)} to {shown(title)}" if close else "Add it to the header"
    return NoHeaderError(
        f"{place}: has no column {shown(title)}{searched} (found: "
        f"{listed(header.cells)}). {cure}, or say which column is {name} in a data dictionary. "
        "sottovoce check --draft-dictionary FILE writes one."
    )
