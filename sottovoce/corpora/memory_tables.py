"""Tables that a program holds in memory. The readers find one under a path, as if it were a file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class MemoryTable:
    """Cells as text. ``row_names`` say how a message refers to each row, such as ``row 3``."""

    titles: list[str]
    rows: Sequence[list[str]]
    row_names: Sequence[str]


_TABLES: ContextVar[Mapping[Path, MemoryTable] | None] = ContextVar("memory tables", default=None)


@contextmanager
def tables_in_memory(tables: Mapping[Path, MemoryTable]) -> Iterator[None]:
    """Within this block, each of these paths stands for its table. Audio is found from the path's folder."""
    token = _TABLES.set(tables)
    try:
        yield
    finally:
        _TABLES.reset(token)


def memory_table(path: Path) -> MemoryTable | None:
    """Return the table that a path stands for, or ``None`` if it is an ordinary path."""
    return (_TABLES.get() or {}).get(path)
