"""Labels, login names and ward names: what they may hold, when two are the same, and their order."""

import re
import unicodedata

from sottovoce.errors import SottovoceError

MAX_NAME = 60


class InputError(SottovoceError):
    """What someone asked for is refused. The message names no command, so that a page can show it."""


class NotFoundError(InputError):
    """There is no such thing, or it is in another ward. The two look the same."""

    def __init__(self) -> None:
        super().__init__("That is not in your wards, or it has been erased.")


class ConflictError(InputError):
    """Someone else has changed the thing since the person last saw it."""


def checked_name(given: str, what: str) -> str:
    """Return a name with its white space tidied."""
    name = " ".join(given.split())
    if not (0 < len(name) <= MAX_NAME and name.isprintable()):
        raise InputError(f"{given[:100]!r} cannot be {what}. Give 1 to {MAX_NAME} printable characters.")
    return name


def folded(name: str) -> str:
    """Return what two spellings of a name share, whatever their case and however an accent was typed."""
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", " ".join(name.split())).casefold())


def natural(name: str) -> list[str | int]:
    """Return a key that sorts Room 2 before Room 12, and Élodie beside Elodie."""
    plain = "".join(letter for letter in folded(name) if not unicodedata.combining(letter))
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", plain))]
