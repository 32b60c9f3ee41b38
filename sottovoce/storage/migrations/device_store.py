"""A device's files from Sottovoce 0.1 and 0.2, or from before it was enrolled.

Their fields are upgraded in memory as each is opened, because a device must start on a full card. They are
rewritten only to encrypt them, once the hub has given a key.
"""

import json
import os
import secrets
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sottovoce.storage.files import PARTIAL_SUFFIX, flush, write_atomically

MINUTE_PADDING = 512  # more than a minute of speech with a flag and two other tasks takes
STATUS_PADDING = 20_000  # more than a status with all its flags takes
_ENCRYPTED = b'{"encryption":'


def encrypt_in_place(state: Path, encrypt: Callable[[bytes, int], bytes]) -> None:
    """Encrypt each of the wearer's files that is in the clear, and overwrite what held the plaintext.

    A file is replaced in one step, and reads the same in either form. So this can be cut off anywhere, and
    the next call finishes it. A damaged file or line is encrypted as it is.

    Args:
        encrypt: Takes data and the size to pad it to.
    """
    history = state / "history"
    _shred_leftovers(state)
    _shred_leftovers(history)
    if (state / "timeline.html").exists():  # `edge report` makes it again
        _shred(state / "timeline.html")
    onboarding = state / "onboarding.safetensors"
    if _is_in_the_clear(onboarding):
        _replace(onboarding, encrypt(onboarding.read_bytes(), 1))
    for day in filter(_is_in_the_clear, sorted(history.glob("*.jsonl"))):
        lines = filter(bytes.strip, day.read_bytes().split(b"\n"))
        encrypted = (one if one.startswith(_ENCRYPTED) else encrypt(one, MINUTE_PADDING) for one in lines)
        _replace(day, b"".join(line + b"\n" for line in encrypted))
    status = state / "status.json"  # last, because upgrade.sh takes a new one to mean that the loop runs
    if _is_in_the_clear(status):
        _replace(status, encrypt(status.read_bytes(), STATUS_PADDING))


def _is_in_the_clear(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_ENCRYPTED)) not in (_ENCRYPTED, b"")


def _replace(path: Path, data: bytes) -> None:
    """Replace a file. The old one keeps a second name until it is overwritten, in case the power fails."""
    old = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    old.hardlink_to(path)
    write_atomically(path, data, private=True)
    flush(path.parent)
    _shred(old)


def _shred_leftovers(folder: Path) -> None:
    for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
        _shred(leftover)


def _shred(path: Path) -> None:
    """Overwrite a file with zeros, unless it is still in use under another name, and delete it."""
    with path.open("r+b") as file:
        facts = os.fstat(file.fileno())
        if facts.st_nlink == 1:
            file.write(bytes(facts.st_size))
            file.flush()
            os.fsync(file.fileno())
    path.unlink()


def upgraded_minute(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a line of history as version 2, which added a checksum, the baseline and the other tasks."""
    if fields["version"] != 1:
        return fields
    if "crc" in fields:
        raise ValueError("a flipped bit has changed the version")
    upgraded: dict[str, Any] = {"baseline": None, "tasks": {}} | fields | {"version": 2}
    return upgraded | {"crc": zlib.crc32(json.dumps(upgraded).encode())}


def with_first_of_run(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a checked line of history with version 3's mark of where a run starts.

    The mark tells a flag that cleared from one whose replay ended. An earlier flag could clear only under a
    known median, and the minutes after a replay had none, so a line with no median gets the mark.
    """
    return {"first_of_run": fields["median"] is None} | fields


def upgraded_status(fields: dict[str, Any]) -> dict[str, Any]:
    """Return ``status.json`` with a sensitivity, which was fixed in 0.1, and a shortest episode."""
    return {"margin": 0.4, "episode_minutes": 5, "fixed_threshold": False} | fields


def upgraded_contact(fields: dict[str, Any]) -> dict[str, Any]:
    """Return ``contact.json`` without 0.2's complaint about a hub of 0.1."""
    return {name: value for name, value in fields.items() if name != "consent_error"}
