"""Arrays that wait on disk between rounds, so that a site's memory does not grow with its cohort."""

import tempfile
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

_KEPT_BYTES = 16_000_000  # in memory, so that a small site never touches the disk


@dataclass(frozen=True, slots=True)
class DiskArray:
    """An array in a disk_cache's file."""

    disk_cache: "DiskCache"
    start: int
    shape: tuple[int, ...]

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> np.ndarray:
        whole = np.empty(self.shape, np.float32)
        self.disk_cache.read_into(whole, self.start)
        return whole[rows]


class DiskCache:
    """A file with no name, which ends with this process. For one thread at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._kept = self._written = 0

    def keep(self, array: NDArray[np.float32]) -> np.ndarray | DiskArray:
        """Return something that gives the array's rows.

        On a full disk that is the array itself: one person's data must never cost another their part.
        """
        if self._kept + array.nbytes > _KEPT_BYTES:
            with suppress(OSError):
                return self._write(array)
        self._kept += array.nbytes
        return array

    def read_into(self, array: np.ndarray, start: int) -> None:
        """Fill an array from the file."""
        file = self._open()
        file.seek(start)
        if file.readinto(array) != array.nbytes:  # type: ignore[attr-defined]
            raise OSError("The scratch file of encoder outputs is cut short.")

    def _write(self, array: NDArray[np.float32]) -> DiskArray:
        file, start = self._open(), self._written
        file.seek(start)
        if file.write(array.tobytes()) != array.nbytes:
            raise OSError("The disk is full.")
        self._written += array.nbytes
        return DiskArray(self, start, array.shape)

    def _open(self) -> IO[bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        return self._file
