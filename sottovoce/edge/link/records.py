"""The link's small JSON files: versioned, private and replaced whole."""

import json
import os
from pathlib import Path
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.files import atomic_writer

_VERSION = 1


def link_folder(state: Path) -> Path:
    """Return the folder that holds everything the link stores."""
    return state / "link"


def read_record(path: Path) -> dict[str, Any] | None:
    """Return a file's fields, or ``None`` if there is no such file."""
    try:
        fields = json.loads(path.read_bytes())
        newer = fields["version"] > _VERSION
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise SottovoceError(f"{path}: is damaged.") from error
    if newer:
        raise SottovoceError(f"{path}: was written by a newer Sottovoce. Upgrade this one.")
    return {name: value for name, value in fields.items() if name != "version"}


def write_record(path: Path, fields: dict[str, Any]) -> None:
    """Replace a file, so that a power cut leaves the old one or the new one."""
    with atomic_writer(path, private=True) as file:
        file.write(json.dumps({"version": _VERSION} | fields, indent=1).encode())
    flush(path.parent)


def flush(path: Path) -> None:
    """Put a file, or the names in a folder, on the card."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
