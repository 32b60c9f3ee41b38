"""CSV and TSV files as rows of cells, read so that a fault in one line does not spread to the next."""

import codecs
import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sottovoce.errors import SottovoceError
from sottovoce.storage.files import read_bytes, read_text

DELIMITERS = ",\t;|"
MOST_LINES = 2_000_000
MOST_LINES_IN_A_ROW = 10_000


class Record(NamedTuple):
    """A row as its file holds it, before there is a header."""

    line: int
    cells: list[str]
    fault: str | None = None  # why the line is no row
    lines_alone: Sequence[list[str]] = ()  # of a row of several lines: each, split as if it were a row
    merged_with_above: bool = False


def read_lines(path: Path, max_bytes: int, max_cells: int) -> list[str]:
    """Return the lines of a UTF-8, UTF-16 or Windows-1252 file.

    Each line is decoded by itself. Otherwise one person's Windows-1252 would respell everyone's UTF-8.
    """
    data = read_bytes(path, max_bytes=max_bytes)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:2]:
        data = read_text(path, max_bytes=max_bytes).encode()
    line_ends = max(map(data.count, b"\r\n"))
    if line_ends > MOST_LINES or max(map(data.count, DELIMITERS.encode())) > max_cells:
        raise SottovoceError(
            f"{path}: is over the limit of {MOST_LINES:,} lines or {max_cells:,} cells. "
            "Remove the rows and columns that are not needed."
        )
    csv.field_size_limit(max(csv.field_size_limit(), max_bytes))
    return [_decoded(line) for line in data.splitlines()]


def _decoded(line: bytes) -> str:
    for encoding in ("utf-8-sig", "cp1252"):
        with suppress(UnicodeDecodeError):
            return line.decode(encoding)
    return "\0"


def records(lines: Sequence[str], delimiter: str, *, quoted: bool = True) -> Iterator[Record]:
    """Split lines into rows. Unless ``quoted``, a quotation mark is text, except around a whole cell."""
    index = 0
    while index < len(lines):
        record = _record(lines, index, delimiter, quoted)
        yield record
        index += len(record.lines_alone) or 1


def _record(lines: Sequence[str], index: int, delimiter: str, quoted: bool) -> Record:
    line = lines[index]
    if "\0" in line:
        return Record(index + 1, [], "is not text. Check the path, or save the file as UTF-8.")
    if not quoted:
        return Record(index + 1, [_unwrapped(cell) for cell in line.split(delimiter)])
    cells, is_open = _split(line, delimiter)
    if not is_open:
        return Record(index + 1, cells)
    following = (lines[n] + "\n" for n in range(index, min(index + MOST_LINES_IN_A_ROW, len(lines))))
    reader = csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return Record(index + 1, [], "a quotation mark is opened and never closed. Close it or remove it.")
    alone = [_split(line, delimiter)[0] for line in lines[index : index + reader.line_num]]
    return Record(index + 1, cells, lines_alone=alone)


def _split(line: str, delimiter: str) -> tuple[list[str], bool]:
    """Return a line's cells, and whether it leaves a quotation mark open. That mark is then ignored."""
    if '"' not in line:
        return line.split(delimiter), False
    reader = csv.reader([line, ""], delimiter=delimiter, skipinitialspace=True)
    cells = next(reader)
    if reader.line_num == 1:
        return cells, False
    return cells[:-1] + cells[-1].split(delimiter), True


def _unwrapped(cell: str) -> str:
    is_wrapped = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"') if is_wrapped else cell
