"""pandas DataFrames as manifests, and as results. pandas is imported only when one is used."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np

from sottovoce.corpora.delimited import MOST_LINES
from sottovoce.corpora.memory_tables import MemoryTable, tables_in_memory
from sottovoce.corpora.tables import MOST_CELLS
from sottovoce.corpora.text import plain, shown
from sottovoce.corpora.workbooks import value_text
from sottovoce.errors import SottovoceError

if TYPE_CHECKING:
    from pandas import DataFrame

AnyPath: TypeAlias = str | os.PathLike[str]
PathOrFrame: TypeAlias = "AnyPath | DataFrame"
PathsOrFrames: TypeAlias = "PathOrFrame | Iterable[PathOrFrame]"


class Arguments:
    """Turns a call's paths and DataFrames into paths, under which the commands' readers find both.

    Args:
        audio_folder: The folder from which a DataFrame's relative paths start.
    """

    def __init__(self, audio_folder: AnyPath | None) -> None:
        self._folder = Path(audio_folder or "")
        self._tables: dict[Path, MemoryTable] = {}

    def names(self, given: PathsOrFrames, argument: str) -> list[str]:
        """Return a path, as text, for one path or DataFrame, or for each of several."""
        if (
            _is_frame(given)
            or isinstance(given, str | os.PathLike | Mapping)
            or not isinstance(given, Iterable)
        ):
            return [self._name(given, argument)]
        return [self._name(one, f"{argument}[{index}]") for index, one in enumerate(given)]

    def paths(self, given: PathsOrFrames, argument: str) -> list[Path]:
        """Return ``names`` as paths."""
        return [Path(name) for name in self.names(given, argument)]

    def optional_path(self, given: "PathOrFrame | None", argument: str) -> Path | None:
        """Return a path for an argument that may be left out."""
        return None if given is None else Path(self._name(given, argument))

    @contextmanager
    def readable(self) -> Iterator[None]:
        """Within this block, the readers find the DataFrames."""
        try:
            with tables_in_memory(self._tables):
                yield
        except SottovoceError as error:
            if not any(map(self._finds_no_audio, self._tables.values())):
                raise
            raise SottovoceError(
                f"{error} None of the DataFrame's relative paths was found from {self._folder.absolute()}. "
                "Give the folder that they start from as audio_folder."
            ) from error

    def _name(self, given: object, argument: str) -> str:
        if isinstance(given, str | os.PathLike):
            return os.fspath(given)
        if not _is_frame(given):
            raise SottovoceError(
                f"{argument}: is of type {type(given).__name__}. Give a path or a pandas DataFrame."
            )
        path = self._folder / f"<{argument} DataFrame>"
        self._tables[path] = _as_table(given, path.name)
        return str(path)

    def _finds_no_audio(self, table: MemoryTable) -> bool:
        titles = [plain(title) for title in table.titles]
        if "path" not in titles:
            return False
        written = [row[titles.index("path")] for row in table.rows]
        relative = [name for name in written if name and not Path(name).is_absolute()]
        return bool(relative) and not any(os.path.lexists(self._folder / name) for name in relative)


def _is_frame(given: object) -> TypeGuard["DataFrame"]:
    pandas = sys.modules.get("pandas")  # a caller who has a DataFrame has imported it
    return pandas is not None and isinstance(given, pandas.DataFrame)


def _as_table(frame: "DataFrame", name: str) -> MemoryTable:
    """Write each cell as a CSV file would hold it. A named index counts as a column."""
    if len(frame) > MOST_LINES or frame.size > MOST_CELLS:
        raise SottovoceError(
            f"{name}: is over the limit of {MOST_LINES:,} rows or {MOST_CELLS:,} cells. "
            "Remove the rows and columns that are not needed."
        )
    columns = list(frame.items())
    for level, title in enumerate(frame.index.names):
        if title is not None and title not in frame.columns:
            columns.append((title, frame.index.get_level_values(level)))
    texts = [_column_texts(column) for _, column in columns]
    if frame.index.is_unique:
        row_names = [f"row {shown(str(label))}" for label in frame.index]
    else:
        row_names = [f"the row at position {position}" for position in range(len(frame))]
    rows = [list(row) for row in zip(*texts, strict=True)]
    return MemoryTable([_text(title) for title, _ in columns], rows, row_names)


def _column_texts(column: Any) -> list[str]:
    cells = zip(column.array, column.isna().tolist(), strict=True)
    return ["" if is_missing else _text(value) for value, is_missing in cells]


def _text(value: object) -> str:
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, float | np.floating):
        # A larger float cannot hold every whole number. In this form, an id gets the reader's warning.
        if abs(float(value)) >= 2 / np.finfo(type(value)).eps:
            return np.format_float_scientific(value, trim="-")
        return value_text(float(str(value)))  # through text, so that a float32 of 0.1 stays 0.1
    if isinstance(value, list | dict | np.ndarray):  # such as stored audio
        return ""
    return value_text(value.item() if isinstance(value, np.generic) else value)


def as_frame(header: Sequence[str], rows: Iterable[Sequence[object]]) -> "DataFrame":
    """Return rows as a DataFrame. ``None`` becomes NaN, also in a column that has nothing else."""
    import pandas

    cells = [[np.nan if cell is None else cell for cell in row] for row in rows]
    return pandas.DataFrame(cells, columns=list(header))
