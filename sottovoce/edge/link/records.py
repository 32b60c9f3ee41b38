"""The link's small JSON files: versioned, private and replaced whole."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sottovoce.edge.locking import folder_lock
from sottovoce.errors import SottovoceError
from sottovoce.files import atomic_writer, flush

_VERSION = 1
_LOCK_WAIT_SECONDS = 600


def link_folder(state: Path) -> Path:
    """Return the folder that holds everything the link stores."""
    return state / "link"


def read_record(path: Path) -> dict[str, Any] | None:
    """Return a file's fields, or ``None`` if there is no such file. A damaged one is a ``ValueError``."""
    try:
        fields = json.loads(path.read_bytes())
        newer = fields["version"] > _VERSION
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (KeyError, TypeError) as error:
        raise ValueError("no version") from error
    if newer:
        raise SottovoceError(f"{path}: was written by a newer Sottovoce. Upgrade this one.")
    return {name: value for name, value in fields.items() if name != "version"}


def write_record(path: Path, fields: dict[str, Any]) -> None:
    """Replace a file, so that a power cut leaves the old one or the new one."""
    with atomic_writer(path, private=True) as file:
        file.write(json.dumps({"version": _VERSION} | fields, indent=1).encode())
    flush(path.parent)


@contextmanager
def locked(state: Path) -> Iterator[None]:
    """Keep other processes from changing the shelf or the enrolment. It writes nothing."""
    with folder_lock(link_folder(state), _LOCK_WAIT_SECONDS) as won:
        if not won:
            raise SottovoceError(f"{link_folder(state)}: an update holds it. Stop the loop, and try again.")
        yield
