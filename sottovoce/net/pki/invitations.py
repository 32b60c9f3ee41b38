"""Single-use, expiring invitations, and the issuer's book of them.

An invitation holds the issuer's address, its certificate authority and a secret. So the guest trusts the
right server from its first byte, and the server knows whom it invited. Send it as you would a password.
"""

import base64
import hashlib
import json
import re
import secrets
import sqlite3
import ssl
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.storage.files import read_text
from sottovoce.storage.formats import require_version

INVITATION_VERSION = 1
_MAX_BYTES = 200_000
_COMMANDS = {"site": "sottovoce site join", "device": "sottovoce edge enroll"}
_START = re.compile(r"sottovoce\.(site|device)\.(\d{1,9})\.([\w+-]*)", re.ASCII)
_WRAPPING = "\"'`<>\u2018\u2019\u201c\u201d\u200b\ufeff"  # what mail and chat programs put round pasted text


@dataclass(frozen=True, kw_only=True)
class Invitation:
    """What a guest needs to enrol. ``kind`` is ``site`` or ``device``; ``terms`` are that kind's own."""

    kind: str
    host: str
    port: int
    authority: bytes  # PEM
    secret: str = field(repr=False)
    terms: Mapping[str, Any] = field(default_factory=dict)

    def text(self) -> str:
        """Return the one word that the guest pastes."""
        facts = json.dumps([self.host, self.port, self.secret, self.terms], separators=(",", ":")).encode()
        packed = zlib.compress(facts + b"\n" + ssl.PEM_cert_to_DER_cert(self.authority.decode()), 9)
        # No hyphen, so that no line of a wrapped one looks like an option. Every release reads + as -.
        body = base64.b64encode(packed, b"+_").decode().rstrip("=")
        return f"sottovoce.{self.kind}.{INVITATION_VERSION}.{body}"


def read_invitation(given: str, kind: str) -> Invitation:
    """Read a pasted invitation, or the file that holds one. No error repeats the secret."""
    word, name = _joined(given), "The invitation"
    if not _START.search(word) or (len(word) < 100 and Path(given).is_file()):
        if len(given) > 255:
            raise SottovoceError("The invitation has lost its start. Copy all of it, from 'sottovoce.' on.")
        word, name = _joined(read_text(Path(given), max_bytes=_MAX_BYTES)), f"{given}: the invitation"
    if not (parts := _START.search(word)):  # a mail's greeting may come before it, and its signature after
        raise SottovoceError(f"{name} has lost its start. Copy all of it, from 'sottovoce.' on.")
    found, version, body = parts[1], parts[2], parts[3] + "AAA"
    if found != kind:
        raise SottovoceError(f"{name} is for a {found}. Give it to `{_COMMANDS[found]}`.")
    require_version(version, INVITATION_VERSION, name)
    try:
        unpacker = zlib.decompressobj()
        packed = base64.urlsafe_b64decode(body[: len(body) // 4 * 4])
        facts, der = unpacker.decompress(packed, _MAX_BYTES).split(b"\n", 1)
        if not unpacker.eof:  # the end holds the checksum
            raise ValueError("cut short")
        host, port, secret, terms = json.loads(facts)
        authority = ssl.DER_cert_to_PEM_cert(der).encode()
        return Invitation(
            kind=kind,
            host=str(host),
            port=int(port),
            authority=authority,
            secret=str(secret),
            terms=dict(terms),
        )
    except (ValueError, TypeError, zlib.error) as error:
        raise SottovoceError(f"{name} is cut short or mistyped. Copy all of it again.") from error


def rejoined(arguments: Sequence[str], options: Collection[str]) -> list[str]:
    """Return a command's arguments, with an invitation that mail broke into lines as one of them again.

    A line may begin with a hyphen, so the invitation runs until it is whole, or up to one of ``options``.
    """
    joined: list[str] = []
    for argument in arguments:
        start = _START.search(_joined(joined[-1])) if joined else None
        if start and argument.partition("=")[0] not in options and not _is_whole(start[0], start[1]):
            joined[-1] += f" {argument}"
        else:
            joined.append(argument)
    return joined


def _is_whole(word: str, kind: str) -> bool:
    try:
        return bool(read_invitation(word, kind))
    except SottovoceError:
        return False


def _joined(text: str) -> str:
    return "".join(letter for letter in text if not (letter.isspace() or letter in _WRAPPING))


class InvitationRefusedError(SottovoceError):
    """An invitation is unknown, used, withdrawn or expired. The text is fit to send to whoever showed it."""


class InvitationBook:
    """The invitations issued, as a table in the issuer's database. It keeps only each secret's hash.

    It commits nothing, so a caller can redeem an invitation and record the guest in one transaction.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute(
            "CREATE TABLE IF NOT EXISTS invitations "
            "(hash TEXT PRIMARY KEY, guest TEXT NOT NULL, expires REAL NOT NULL, used_by TEXT)"
        )

    def issue(self, guest: str, *, expires: float, secret: str | None = None) -> str:
        """Return this guest's secret, a new one unless it is given. Any earlier one stops working."""
        self.withdraw(guest)
        secret = secret or secrets.token_urlsafe(24)
        self._database.execute(
            "INSERT INTO invitations VALUES (?, ?, ?, NULL)", (secret_hash(secret), guest, expires)
        )
        return secret

    def withdraw(self, guest: str) -> None:
        """Cancel this guest's invitations."""
        self._database.execute("DELETE FROM invitations WHERE guest = ?", (guest,))

    def redeem(self, secret: str, holder: str, *, now: float) -> str:
        """Return the guest that a secret was issued to, and bind the secret to ``holder``, a public key.

        The same holder may ask again until it expires, so a lost reply does not cost the invitation.
        """
        self._database.execute(
            "UPDATE invitations SET used_by = ? WHERE hash = ? AND used_by IS NULL AND expires > ?",
            (holder, secret_hash(secret), now),
        )
        query = "SELECT guest, expires, used_by FROM invitations WHERE hash = ?"
        if (row := self._database.execute(query, (secret_hash(secret),)).fetchone()) is None:
            raise InvitationRefusedError("The invitation is unknown or was withdrawn. Ask for a new one.")
        guest, expires, used_by = row
        if used_by not in (None, holder):
            raise InvitationRefusedError(
                "The invitation was already used. If not by you, tell its sender. Ask for a new one."
            )
        if expires <= now:
            raise InvitationRefusedError("The invitation has expired. Ask for a new one.")
        return str(guest)


def secret_hash(secret: str) -> str:
    """Return what the book keeps of a secret."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
