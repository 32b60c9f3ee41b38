"""Excel sheets as rows of text, at a cost that follows the number of cells that are filled in.

openpyxl's public readers pad every row to its last styled cell, so its sheet parser is used directly.
That also shows what a reader of values alone would hide: an id's leading zeros, a formula with no
result, and merged cells.
"""

import datetime
import io
import re
import shutil
import warnings
import zipfile
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sottovoce.corpora.delimited import Record
from sottovoce.errors import SottovoceError

MOST_XML_TAGS = 10_000_000  # a cell takes about four
NO_RESULT = "\0formula"  # stands for a formula whose result the file does not hold

Cells = dict[int, dict[int, str]]  # text by row and column, both from 1


def is_workbook(path: Path) -> bool:
    """Tell a workbook by its content, whatever its name."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError:
        return False
    if start == b"\xd0\xcf\x11\xe0":
        raise SottovoceError(f"{path}: is an old or password-protected Excel file. Save it as .xlsx or CSV.")
    return start == b"PK\x03\x04"


def sheets(path: Path, max_bytes: int, max_cells: int) -> Iterator[tuple[str, list[Record]]]:
    """Yield each sheet's name and numbered rows, visible sheets first. Empty columns are left out.

    Args:
        max_bytes: The most that the workbook may unpack to.
        max_cells: The most for the sheets' filled rows times their filled columns.
    """
    try:
        import openpyxl
    except ImportError as error:
        raise SottovoceError(f"{path}: this light install reads no workbooks. Save it as CSV.") from error
    try:
        unpacked = _unpacked(path, max_bytes)
        # A program that cannot calculate stores 0 for each formula, and asks for this.
        uncalculated = bool(
            re.search(rb'<(\w+:)?calcPr [^<>]*fullCalcOnLoad="(1|true)"', unpacked.getbuffer())
        )
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(unpacked, read_only=True, data_only=True, keep_links=False)
        size = 0
        for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible"):
            with warnings.catch_warnings(action="ignore"):
                cells, merged = _filled_cells(sheet, uncalculated)
            columns = sorted({column for row in cells.values() for column in row})
            size += len(cells) * len(columns)
            if size > max_cells:
                raise _too_large(path, f"{max_cells:,} cells")
            continued = _fill_down(cells, merged)
            records = [
                Record(line, [row.get(column, "") for column in columns], merged_with_above=line in continued)
                for line, row in cells.items()
            ]
            yield sheet.title, records
    except SottovoceError:
        raise
    except Exception as error:  # openpyxl lets out whatever its ZIP and XML parsers raise
        raise SottovoceError(
            f"{path}: is not a readable Excel workbook. "
            "Unpack it if it is an archive, or save it as .xlsx or CSV."
        ) from error


def _too_large(path: Path, limit: str) -> SottovoceError:
    return SottovoceError(
        f"{path}: is over the limit of {limit}. Remove what is not needed, and save as CSV."
    )


def _unpacked(path: Path, max_bytes: int) -> io.BytesIO:
    """Copy the archive without compression, a block at a time, so that no part outgrows its stated size."""
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as plain:
        if sum(member.file_size for member in archive.infolist()) > max_bytes:
            raise _too_large(path, f"{max_bytes / 1e6:g} MB, unpacked")
        for member in archive.infolist():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile("a workbook uses no other compression")
            with archive.open(member) as source, plain.open(member.filename, "w") as target:
                shutil.copyfileobj(source, target)
    if copy.getvalue().count(b"<") > MOST_XML_TAGS:
        raise _too_large(path, f"{MOST_XML_TAGS:,} XML tags (about {MOST_XML_TAGS // 4:,} cells)")
    return copy


def _filled_cells(sheet: Any, uncalculated: bool) -> tuple[Cells, list[Any]]:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> tuple[int, str]:
            cell = ReadOnlyCell(sheet, **super().parse_cell(element))
            blank = cell.value is None and element.get("t") != "str"  # a result may be empty text
            if element.find(FORMULA_TAG) is not None and (blank or (uncalculated and not cell.value)):
                return cell.column, NO_RESULT
            return cell.column, _text(cell)

    book = sheet.parent
    with sheet._get_source() as source:
        parser = Parser(
            source, sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
        )
        rows = ((line, {column: text for column, text in row if text}) for line, row in parser.parse())
        cells = {line: row for line, row in rows if row}
    return cells, list(parser.merged_cells.mergeCell) if parser.merged_cells else []


def _fill_down(cells: Cells, merged: list[Any]) -> set[int]:
    """Give a merged cell's text to each of its rows that holds anything else, and return those rows."""
    lines = sorted(cells)
    continued = set()
    last_merged: dict[int, int] = {}  # by column, since Excel allows no overlap
    for area in sorted(merged, key=lambda area: area.min_row):
        text = cells.get(area.min_row, {}).get(area.min_col)
        if text and area.min_row > last_merged.get(area.min_col, 0):
            last_merged[area.min_col] = area.max_row
            for line in lines[bisect_right(lines, area.min_row) : bisect_right(lines, area.max_row)]:
                cells[line].setdefault(area.min_col, text)
                continued.add(line)
    return continued


def _text(cell: Any) -> str:
    value = cell.value
    text = value_text(value)
    if isinstance(value, int | float) and re.fullmatch("0+", cell.number_format or "") and text.isdecimal():
        return text.zfill(len(cell.number_format))  # an id that is shown with its leading zeros
    if isinstance(value, datetime.time | datetime.timedelta) and "s" not in cell.number_format.lower():
        # Excel takes a typed 1:30 for hours and minutes. Left as it was typed, it is refused as ambiguous.
        return ":".join(text.split(":")[:2])
    return text


def value_text(value: object) -> str:
    """Write a typed value as a CSV file would hold it."""
    if value is None or value != value:  # NaN is the only value that differs from itself
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    return str(value)
