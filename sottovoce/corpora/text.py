"""Users' text: the forms in which it is compared, and in which messages show it."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches


def plain(text: str) -> str:
    """Give text one letter case, one Unicode form, one minus sign and single spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\u2212", "-").casefold().split())


def value_key(text: str) -> str:
    """Return the form in which two spellings of a code are equal. A spreadsheet's 1.0 is the code 1."""
    key = re.sub(r"^\u2013(?=\d)", "-", plain(text))  # a word processor makes a dash of a minus sign
    whole = re.fullmatch(r"(-?\d+)([.,]0*)?(e\+0+)?", key)
    return whole[1] if whole else key.removesuffix(".")


def same_text(text: str) -> str:
    """Give text the one Unicode form, so that an id typed on a Mac equals the same id typed elsewhere."""
    return unicodedata.normalize("NFC", text)


def letters_and_digits(text: str) -> str:
    """Reduce a name to its lower-case letters and digits. Too loose for matching a column or a label."""
    return re.sub(r"[\W_]", "", plain(text[:100]))


def nearest(text: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known name that is spelt most like this one, if any is close."""
    names = {letters_and_digits(name): name for name in known}
    close = get_close_matches(letters_and_digits(text), names, 1, cutoff)
    return names[close[0]] if close else None


def shown(text: str | None) -> str:
    """Quote a user's text for a message: short, on one line, and with no control codes."""
    text = text or ""
    return repr(text) if len(text) <= 60 else f"{text[:40]!r}... ({len(text):,} characters)"


def listed(texts: Iterable[str], most: int = 10) -> str:
    """Quote the first few of some texts for a message."""
    quoted = [shown(text) for text in texts]
    more = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def printable(text: str, longest: int) -> str:
    """Keep a line that holds a user's text to one line of bounded length, with no control codes."""
    cut = text if len(text) <= longest else f"{text[: longest // 2]}...{text[-longest // 2 :]}"
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in cut)


def counted(number: int, singular: str, plural: str | None = None) -> str:
    """Write "1 row" or "2 rows"."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"
