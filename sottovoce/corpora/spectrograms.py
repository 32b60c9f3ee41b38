"""The spectrograms of the Bridge2AI-Voice feature release, streamed from parquet a row at a time."""

import hashlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sottovoce.audio.decode import SHORTEST_SECONDS, SILENT_AUDIO, open_recording
from sottovoce.audio.frontend import SAMPLE_RATE, Floats, FrontEnd
from sottovoce.audio.sources import Source, file_digest
from sottovoce.audio.vad import FFT_SAMPLES, HOP_SAMPLES
from sottovoce.corpora.faults import misfit
from sottovoce.errors import SottovoceError, UnusableAudioError

_KEYS = ("participant_id", "session_id", "task_name")
_TENSOR_COLUMNS = ("spectrogram", "spectrograms")
_BINS = FFT_SAMPLES // 2 + 1
_VERSION_1_BINS = 513
_VERSION_1 = (
    "has 513 frequency bins, as in Bridge2AI-Voice 1.x, whose window, "
    "step and scale differ from later releases "
    "and cannot be converted. Use release 2.0 or later."
)
_LARGEST_DECIBELS = 250
_LONGEST_SECONDS = 3600
_READ_ERRORS = (pa.ArrowException, OSError, UnicodeDecodeError)


@dataclass(frozen=True)
class SpectrogramRow(Source):
    """One row of a parquet file: 201 bins of decibels, 20 ms apart."""

    path: Path
    row: int

    has_waveform: ClassVar[bool] = False

    def digest(self) -> str:
        """Return a hash of the whole file and the row's number."""
        return hashlib.sha256(f"{file_digest(self.path)} row {self.row}".encode()).hexdigest()

    def power(self) -> Floats:
        """Return (frames, 201) of power."""
        decibels = _matrix(_CURSOR.cell(self.path, self.row))
        if not np.abs(decibels).max() < _LARGEST_DECIBELS:
            raise UnusableAudioError(
                "its values are missing, NaN or not decibels. Download the release again."
            )
        if decibels.min() == decibels.max():
            raise UnusableAudioError(SILENT_AUDIO)
        return np.exp(np.ascontiguousarray(decibels.T) * np.float32(np.log(10) / 10))

    def refusal(self, front_end: FrontEnd) -> str | None:
        """Refuse any front end whose frames are not those of the release."""
        asked = (front_end.fft_samples, front_end.hann_samples, front_end.hop_samples)
        if asked == (FFT_SAMPLES, FFT_SAMPLES, HOP_SAMPLES):
            return None
        return (
            "The Bridge2AI-Voice spectrograms have a 400-point FFT and window and a hop of 320 samples "
            "(20 ms), "
            f"but the front end asks for {asked[0]}, {asked[1]} and {asked[2]}. "
            "Use the default front end, or the raw-audio release."
        )

    def reading_order(self) -> tuple[str, int]:
        """Sort by row."""
        return str(self.path), self.row


def read_keys(path: Path) -> list[tuple[str, str, str]]:
    """Return each row's participant, session and task, with "" for a blank. Refuses release 1.x."""
    try:
        with _open(path) as file:
            names = file.schema_arrow.names
            if missing := [key for key in (*_KEYS, _tensor_column(file)) if key not in names]:
                raise SottovoceError(
                    f"{path}: has no column {missing[0]!r}. Use the spectrogram file of release 2.0 or later."
                )
            _refuse_version_1(path, file)
            batches = file.iter_batches(columns=list(_KEYS), use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            return [(_text(row[_KEYS[0]]), _text(row[_KEYS[1]]), _text(row[_KEYS[2]])) for row in rows]
    except _READ_ERRORS as error:
        raise SottovoceError(
            f"{path}: is not a readable parquet file; the download may be incomplete. Download it again. "
            "Release 3.1.0 repairs files that were broken in 3.0.0."
        ) from error


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()


def _open(path: Path) -> Any:
    # With a buffer and no read-ahead, memory follows the size of a page and not of a row group.
    return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


def _tensor_column(file: Any) -> str:
    return next((name for name in _TENSOR_COLUMNS if name in file.schema_arrow.names), _TENSOR_COLUMNS[0])


def _cells(file: Any, group: int) -> Iterator[Any]:
    for batch in file.iter_batches(1, [group], [_tensor_column(file)], use_threads=False):
        yield batch.column(0)[0]


def _refuse_version_1(path: Path, file: Any) -> None:
    kind = file.schema_arrow.field(_tensor_column(file)).type
    value = getattr(getattr(kind, "value_type", None), "value_type", None)
    if value is None or not (pa.types.is_floating(value) or pa.types.is_integer(value)):
        raise SottovoceError(
            f"{path}: its spectrograms are {kind}, not lists of lists of numbers. Use the original file."
        )
    cells = (cell for group in range(file.num_row_groups) for cell in _cells(file, group))
    try:
        bins = {len(cell) for cell in islice(cells, 3) if cell.is_valid}
    except _READ_ERRORS:
        return  # damage here costs only these rows, when they are read
    if bins == {_VERSION_1_BINS}:
        misfit(SottovoceError(f"{path}: {_VERSION_1}"))  # these rows may all be one person's


def _matrix(cell: Any) -> Floats:
    bins = cell.values
    if bins is None or len(bins) == 0 or bins.null_count:
        raise UnusableAudioError("its spectrogram is empty. Download the release again.")
    if len(bins) == _VERSION_1_BINS:
        raise UnusableAudioError(f"it {_VERSION_1}")
    lengths = (
        {bins.type.list_size} if hasattr(bins.type, "list_size") else set(np.diff(bins.offsets).tolist())
    )
    if len(bins) != _BINS or len(lengths) != 1:
        raise UnusableAudioError(f"it is not {_BINS} frequency bins of equal length. Use the original file.")
    seconds = (lengths.pop() - 1) * HOP_SAMPLES / SAMPLE_RATE
    if not SHORTEST_SECONDS <= seconds <= _LONGEST_SECONDS:
        raise UnusableAudioError(
            f"it lasts {max(seconds, 0):g} s, "
            f"outside the limits of {SHORTEST_SECONDS} to {_LONGEST_SECONDS} s. "
            "Check the release."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(bins.flatten().to_numpy(zero_copy_only=False), np.float32).reshape(_BINS, -1)


class _Cursor:
    """This process's place in a parquet file. A row group can only be read forwards, from its start."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._identity: object = None
        self._file: Any = None
        self._group_starts = np.zeros(1, np.int64)
        self._ahead = range(0)  # the rows that the open group has yet to give
        self._cells: Iterator[Any] = iter(())

    def cell(self, path: Path, row: int) -> Any:
        with self._lock:
            try:
                self._move_to(path, row)
                ahead, self._ahead = self._ahead, range(0)  # an interruption leaves no wrong place behind
                try:
                    cell = next(islice(self._cells, row - ahead.start, None))
                except (*_READ_ERRORS, StopIteration):
                    self._ahead = range(row + 1, ahead.stop)  # the rest of the group then fails at once
                    raise
                self._ahead = range(row + 1, ahead.stop)
                return cell
            except (*_READ_ERRORS, StopIteration, IndexError) as error:
                raise UnusableAudioError(
                    "its part of the parquet file is damaged. Download it again."
                ) from error

    def _move_to(self, path: Path, row: int) -> None:
        open_recording(path).close()
        status = path.stat()
        identity = (path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if identity != self._identity:
            self._identity, self._ahead, self._file = None, range(0), _open(path)
            sizes = [self._file.metadata.row_group(n).num_rows for n in range(self._file.num_row_groups)]
            self._identity, self._group_starts = identity, np.cumsum([0, *sizes])
        if row not in self._ahead:
            group = int(np.searchsorted(self._group_starts, row, side="right")) - 1
            ahead = range(self._group_starts[group], self._group_starts[group + 1])
            self._cells, self._ahead = _cells(self._file, group), ahead


_CURSOR = _Cursor()
