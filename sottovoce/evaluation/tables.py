"""A report's tables as data, so that the page and the CSV files cannot disagree."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from urllib.parse import quote

from sottovoce.evaluation.exports import spreadsheet
from sottovoce.evaluation.formatting import NOT_MEASURABLE

_COLUMNS_A_PAGE = 5


class Count(NamedTuple):
    """Some people, out of so many."""

    number: int
    of: int


class Recorded(NamedTuple):
    """Some people, and their recordings."""

    people: int
    recordings: int

    def __str__(self) -> str:
        """Put the recordings in brackets."""
        return f"{self.people:,} ({self.recordings:,})"


@dataclass(frozen=True)
class Row:
    """A cell is a figure with ``value``, ``low`` and ``high``, one of the above, a number, text or ``None``.

    Args:
        note: Small print under the row's name.
        reason: Why the row has no cells.
        is_main: The row that the others are there to be compared with.
    """

    name: str
    cells: Sequence[Any] = ()
    note: str = ""
    reason: str = ""
    is_main: bool = False


@dataclass(frozen=True)
class Table:
    """``columns`` does not include ``corner``, which heads the rows' names."""

    corner: str
    columns: Sequence[str]
    rows: Sequence[Row]
    digits: int = 3

    def pages(self) -> list["Table"]:
        """Split a table that has too many columns for a page."""
        if len(self.columns) <= _COLUMNS_A_PAGE + 2:
            return [self]
        spans = [
            slice(start, start + _COLUMNS_A_PAGE) for start in range(0, len(self.columns), _COLUMNS_A_PAGE)
        ]
        return [
            replace(
                self,
                columns=self.columns[span],
                rows=[replace(row, cells=row.cells[span]) for row in self.rows],
            )
            for span in spans
        ]

    def csv(self, *, synthetic: bool) -> bytes:
        """Return it for a spreadsheet."""
        return spreadsheet(self.lines(synthetic=synthetic), "utf-8-sig")

    def lines(self, *, synthetic: bool) -> list[list[Any]]:
        """Return the header and the rows, with each end of an interval in a column of its own."""
        parts = [self._parts(index) for index in range(len(self.columns))]
        header = [self.corner]
        for column, own in zip(self.columns, parts, strict=True):
            header += [column if part == "value" else f"{column}, {part}" for part in own]
        lines: list[list[Any]] = [[*header, "Note"]]
        for row in self.rows:
            cells = row.cells or [None] * len(parts)
            values = [_split(cell).get(part) for cell, own in zip(cells, parts, strict=True) for part in own]
            notes = [
                row.note,
                row.reason and f"{NOT_MEASURABLE}: {row.reason}",
                synthetic and "synthetic data",
            ]
            lines.append([row.name, *values, "; ".join(note for note in notes if note)])
        return lines

    def _parts(self, index: int) -> list[str]:
        cells = [row.cells[index] for row in self.rows if row.cells]
        return list(dict.fromkeys(["value", *(part for cell in cells for part in _split(cell))]))


def _split(cell: Any) -> dict[str, Any]:
    if isinstance(cell, Count):
        return {"value": cell.number, "share": round(cell.number / cell.of, 4) if cell.of else None}
    if isinstance(cell, Recorded):
        return {"value": cell.people, "recordings": cell.recordings}
    if not isinstance(cell, Mapping):
        return {"value": cell}
    known = () if cell["value"] is None else ("value", "low", "high", "p")
    return {part: round(cell[part], 4) for part in known if cell.get(part) is not None}


def csv_files(tables: Mapping[str, Table], *, synthetic: bool) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file in ``tables/``."""
    for name, table in tables.items():
        yield f"tables/{quote(name, safe=' ')[:200]}.csv", table.csv(synthetic=synthetic)
