"""A Parquet table as rows of text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sottovoce.corpora.delimited import MOST_LINES, Record
from sottovoce.corpora.workbooks import value_text
from sottovoce.errors import SottovoceError


def parquet_records(path: Path, max_bytes: int, max_cells: int) -> Iterator[Record]:
    """Yield the header and then each row. A column of lists or bytes, such as stored audio, is left blank."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise SottovoceError(f"{path}: this light install reads no Parquet. Save it as CSV.") from error
    try:
        metadata = pq.read_metadata(path)
        unpacked = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
        cells = metadata.num_rows * metadata.num_columns
        if unpacked > max_bytes or cells > max_cells or metadata.num_rows > MOST_LINES:
            raise SottovoceError(
                f"{path}: is over the limit of {max_bytes / 1e6:g} MB unpacked, {MOST_LINES:,} rows or "
                f"{max_cells:,} cells. Remove the rows and columns that are not needed."
            )
        # Text that the file stores once for many rows stays so, and cannot outgrow the limit.
        with pq.ParquetFile(path, read_dictionary=range(metadata.num_columns)) as file:
            yield Record(1, file.schema_arrow.names)
            groups = (file.read_row_group(group) for group in range(file.num_row_groups))
            batches = (batch for group in groups for batch in group.to_batches())
            rows = (row for batch in batches for row in zip(*map(_texts, batch.columns), strict=True))
            for line, row in enumerate(rows, 2):
                yield Record(line, list(row))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise SottovoceError(
            f"{path}: is not a readable Parquet file. Check the path, or save it as CSV."
        ) from error


def _texts(column: Any) -> list[str]:
    if hasattr(column, "dictionary"):
        texts = _texts(column.dictionary)
        return ["" if index is None else texts[index] for index in column.indices.to_pylist()]
    if column.type.num_fields or "binary" in str(column.type):
        return [""] * len(column)
    if column.type == "float32":  # through text, so that 0.1 does not become 0.10000000149
        column = column.cast("string").cast("float64")
    return [value_text(value) for value in column.to_pylist()]
