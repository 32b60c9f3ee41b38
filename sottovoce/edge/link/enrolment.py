"""A device's membership of a hub."""

import shutil
from pathlib import Path
from typing import Any

from sottovoce.edge.link.records import link_folder, read_record


def describe(state: Path) -> dict[str, Any] | None:
    """Return ``hub``, ``label``, ``consent``, ``last_contact`` (Unix seconds or ``None``), ``link_error``
    and ``update_error`` (sentences or ``None``); or ``None`` if the device is not enrolled.
    """
    return read_record(link_folder(state) / "status.json")


def leave(state: Path) -> None:
    """Erase the key, the enrolment and the shelf."""
    if link_folder(state).exists():
        shutil.rmtree(link_folder(state))
