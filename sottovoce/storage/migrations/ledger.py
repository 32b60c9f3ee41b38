"""Ledgers of versions 1 and 2. Their hash-chained entries are never rewritten."""

import hmac
import re
import sqlite3
import unicodedata
from collections.abc import Sequence

_MOST_DIGITS = 12


def upgrade_ledger(database: sqlite3.Connection) -> None:
    """Store the masking key, which these versions derived from the secret, so that it can be rotated."""
    database.execute("ALTER TABLE secret ADD COLUMN mask_key BLOB")
    for (key,) in database.execute("SELECT key FROM secret WHERE typeof(key) = 'blob'").fetchall():
        database.execute("UPDATE secret SET mask_key = ?", (hmac.digest(key, b"x25519 ", "sha256"),))
    database.execute("PRAGMA user_version = 3")


def possible_spellings(id_: str) -> set[str]:
    """Return the other ways in which this id may have been typed or saved.

    These versions recorded a withdrawal as the hash of one spelling, so it can be found only by trying them.
    """
    bare = re.sub("^sub-", "", id_.removesuffix(".0"), flags=re.IGNORECASE)
    stems = {bare}
    if number := re.fullmatch(r"(.*?)0*([0-9]+)", bare, flags=re.DOTALL):
        stems |= {number[1] + number[2].zfill(width) for width in range(1, _MOST_DIGITS + 1)}
    cased = {form for stem in stems for form in (stem, stem.lower(), stem.upper(), stem.title())}
    composed = {unicodedata.normalize(form, text) for text in cased for form in ("NFC", "NFD")}
    return composed | {f"sub-{text}" for text in composed}


def confirmed_as_distinct(confirmed: str | None, code: str, suspect: Sequence[Sequence[str]]) -> list[str]:
    """Return the ids that a policy's ``confirmed_ids`` stood for, if it is the code of these suspect ids."""
    if confirmed != code[:12]:
        return []
    return [id_ for group in suspect if len(group) > 1 for id_ in group]
