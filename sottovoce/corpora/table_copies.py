"""Copies of a corpus's tables, from which it can be read again when the originals cannot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_REDIRECT: ContextVar[Callable[[Path], Path] | None] = ContextVar("redirect", default=None)


@contextmanager
def tables_redirected(redirect: Callable[[Path], Path]) -> Iterator[None]:
    """Within this block, every table of a corpus is read from the path that ``redirect`` gives for it."""
    token = _REDIRECT.set(redirect)
    try:
        yield
    finally:
        _REDIRECT.reset(token)


def table_source(path: Path) -> Path:
    """Return the file from which to read a table. Normally that is the table itself."""
    redirect = _REDIRECT.get()
    return redirect(path) if redirect else path
