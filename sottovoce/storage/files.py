"""Atomic writes, and text as people's editors save it."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sottovoce.errors import SottovoceError

PARTIAL_SUFFIX = ".partial"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_FORMULA = re.compile(r'[\t\r\n]|[\s"]*[=+@-]')


@contextmanager
def atomic_writer(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that appears at ``path`` whole, or not at all.

    A ``private`` file is readable by its owner alone. A ``durable`` one is flushed to disk before it
    is renamed, so that it also survives a power cut.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        with os.fdopen(os.open(partial, flags, 0o600 if private else 0o666), "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, *, private: bool = False) -> None:
    """Write ``data`` to ``path``, whole or not at all."""
    with atomic_writer(path, private=private) as file:
        file.write(data)


def flush(path: Path) -> None:
    """Put a file, or the names in a folder, on the disk. A rename outlasts a power cut only after this."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_bytes(path: Path, *, max_bytes: int) -> bytes:
    """Read a user's file, unless it is over a limit."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size or max_bytes  # a pipe states none
            data = file.read(size + 1 if size <= max_bytes else 0)
    except OSError as error:
        raise SottovoceError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    if max(size, len(data)) > max_bytes:
        raise SottovoceError(
            f"{path}: larger than the limit of {max_bytes / 1e6:g} MB for this kind of file. "
            "Check that it is the right file."
        )
    return data


def read_text(path: Path, *, max_bytes: int) -> str:
    """Read UTF-8, UTF-16 or Windows-1252 text, with or without a byte-order mark, with ``\\n`` line ends."""
    import chardet  # its models take memory that a device's monitoring loop never needs

    data = read_bytes(path, max_bytes=max_bytes)
    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=max_bytes)
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := data.decode(found["encoding"] or "utf-8")):
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise SottovoceError(f"{path}: is not a text file. Check the path, or save the file as UTF-8.")


def csv_text(text: str) -> str:
    """Return users' text as a CSV cell that a spreadsheet will not run as a formula. Not for numbers.

    In many countries a spreadsheet splits lines at semicolons, so each of those may begin a cell too.
    """
    return ";".join(f"'{part}" if _FORMULA.match(part) else part for part in text.split(";"))
