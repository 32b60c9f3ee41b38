"""A site and its coordinator must run the same release. Every call and every answer names its sender's."""

from functools import cache
from importlib.metadata import version

from sottovoce import __version__
from sottovoce.protocol.sites import printable

PROTOCOL = 2
RELEASE_HEADER = "sottovoce-release"
_LONGEST_NAME = 80


@cache
def this_release() -> str:
    """Return the name of the installed release, with all else that two parties must share."""
    return f"Sottovoce {__version__} (protocol {PROTOCOL}, Flower {version('flwr')})"


def release_named(header: str | None) -> str:
    """Return the release that another party's header names, as text that is safe to show."""
    return printable(header, _LONGEST_NAME) if header else "a Sottovoce older than 0.3.0"


def release_refusal(*, coordinator: str, site: str) -> str:
    """Say why two parties will not work together."""
    return f"The coordinator runs {coordinator}, and the site runs {site}. Install the same release on both."
