"""What a reader does with a fault in one person's data: stop, or at a real site, carry on without it.

User-level DP needs everyone else to be read exactly as if that person were absent. So a fault that
belongs to one person goes through ``misfit`` or ``isolated``. Any other error means that the corpus
as a whole cannot be read.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sottovoce.errors import SottovoceError

_FAULTS: ContextVar[list[str] | None] = ContextVar("faults", default=None)


class NotIsolatedError(SottovoceError):
    """A fault that may change how someone else is read. Even a real site stops for it."""


@contextmanager
def misfits_as_blanks() -> Iterator[list[str]]:
    """Read as a real site does, and yield the list to which each fault is added.

    A bad label or attribute is blank, an unusable row is skipped, and a corpus with nobody usable is an
    empty cohort. The faults name files and ids, so they are for the site's operator alone.
    """
    faults: list[str] = []
    token = _FAULTS.set(faults)
    try:
        yield faults
    finally:
        _FAULTS.reset(token)


def at_a_real_site() -> bool:
    """Say whether the caller is inside ``misfits_as_blanks``."""
    return _FAULTS.get() is not None


def misfit(error: Exception) -> None:
    """Raise a fault in one person's data or, at a real site, note it and return."""
    faults = _FAULTS.get()
    if faults is None:
        raise error
    faults.append(str(error))


@contextmanager
def isolated() -> Iterator[None]:
    """Pass any error in a block that reads one person's data to ``misfit``."""
    try:
        yield
    except NotIsolatedError:
        raise
    except Exception as error:
        misfit(error)
