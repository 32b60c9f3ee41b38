"""What every stored format shares: a version field, and a checksum by which damage is noticed.

A checksum finds accidents. Whoever can write a file can also write its checksum.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy import asarray, ndarray

from sottovoce.errors import SottovoceError
from sottovoce.storage.files import write_atomically

_CHECKSUM, _METADATA = "sha256", "sottovoce"
_FAULTS = (ValueError, KeyError, TypeError, AttributeError, RecursionError, safetensors.SafetensorError)


class DamagedError(SottovoceError):
    """A stored file is not as it was written."""


def require_version(found: Any, known: int, source: object) -> None:
    """Refuse what a later Sottovoce wrote. ``source`` is how the message names it."""
    if int(found) > known:
        raise SottovoceError(
            f"{source}: was written by a newer Sottovoce (format version {found}). Upgrade to read it."
        )


@dataclass(frozen=True, kw_only=True)
class Format:
    """A JSON object in a file of its own, or in the header of a safetensors file.

    Version 1 had no checksum, and still opens without one.

    Args:
        version: The version that is written, and the latest that is read.
        cure: What to do about a damaged file.
        editable: Keys that people may change by hand, which the checksum leaves out.
    """

    version: int
    cure: str
    editable: tuple[str, ...] = ()

    def write(self, path: Path, fields: Mapping[str, Any], *, private: bool = True) -> None:
        """Store the fields as JSON, whole or not at all."""
        write_atomically(path, self.to_bytes(fields), private=private)

    def to_bytes(self, fields: Mapping[str, Any]) -> bytes:
        """Return what ``write`` stores."""
        return json.dumps(self._stamped(fields, {}), indent=1).encode()

    def write_arrays(
        self, path: Path, fields: Mapping[str, Any], arrays: Mapping[str, ndarray], *, private: bool = True
    ) -> None:
        """Store the fields and the arrays as safetensors, whole or not at all."""
        arrays = {name: asarray(value, order="C") for name, value in arrays.items()}
        header = {_METADATA: json.dumps(self._stamped(fields, arrays))}
        write_atomically(path, safetensors.numpy.save(dict(arrays), header), private=private)

    @contextmanager
    def read(self, path: Path, decrypt: Callable[[bytes], bytes] = bytes) -> Iterator[dict[str, Any]]:
        """Yield the verified fields. One that the block finds missing or mistyped counts as damage too."""
        with self._damage_named(path):
            yield self._verified(json.loads(decrypt(path.read_bytes())), {}, path)

    @contextmanager
    def read_arrays(self, path: Path) -> Iterator[tuple[dict[str, Any], dict[str, ndarray]]]:
        """Do as ``read`` does, for what ``write_arrays`` stored."""
        with self._damage_named(path):
            data = path.read_bytes()
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
            arrays = safetensors.numpy.load(data)
            yield self._verified(json.loads(header[_METADATA]), arrays, path), arrays

    def _stamped(self, fields: Mapping[str, Any], arrays: Mapping[str, ndarray]) -> dict[str, Any]:
        stored = json.loads(json.dumps({"version": self.version, **fields}))  # as a reader will see it
        return {**stored, _CHECKSUM: self._checksum(stored, arrays)}

    def _verified(self, stored: dict[str, Any], arrays: Mapping[str, ndarray], path: Path) -> dict[str, Any]:
        require_version(stored["version"], self.version, path)
        stated = stored.pop(_CHECKSUM, None)
        if (stated, stored["version"]) != (None, 1) and stated != self._checksum(stored, arrays):
            raise ValueError("the checksum differs")
        return {name: value for name, value in stored.items() if name != "version"}

    def _checksum(self, stored: Mapping[str, Any], arrays: Mapping[str, ndarray]) -> str:
        covered = {name: value for name, value in stored.items() if name not in self.editable}
        digest = hashlib.sha256(json.dumps(covered, sort_keys=True).encode())
        for name, value in sorted(arrays.items()):
            digest.update(f"{name} {value.dtype} {value.shape}".encode() + value.tobytes())
        return digest.hexdigest()

    @contextmanager
    def _damage_named(self, path: Path) -> Iterator[None]:
        try:
            yield
        except _FAULTS as error:
            raise DamagedError(f"{path}: is damaged. {self.cure}") from error
