"""Staff logins. The database holds only salted scrypt hashes of passwords, and hashes of session tokens."""

import asyncio
import hashlib
import hmac
import secrets
import time
import unicodedata
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.hub.store import Hub, checked_name

SESSION_SECONDS = 12 * 3600
_MIN_PASSWORD = 12
_NOBODY: dict[str, Any] = {"name": "", "salt": bytes(16), "hash": b""}


def set_password(hub: Hub, name: str, password: str) -> None:
    """Add a login, or change its password and end its sessions."""
    name, salt = checked_name(name, "a login name"), secrets.token_bytes(16)
    if len(password) < _MIN_PASSWORD:
        raise SottovoceError(f"The password is too short. Give at least {_MIN_PASSWORD} characters.")
    hashed = _hashed(password, salt)
    with hub.changing() as database:
        database.execute("DELETE FROM staff WHERE name = ?", (name,))
        database.execute("INSERT INTO staff VALUES (?, ?, ?)", (name, salt, hashed))


def remove_login(hub: Hub, name: str) -> None:
    """Remove a login, and end its sessions."""
    if not hub.rows("DELETE FROM staff WHERE name = ? RETURNING name", checked_name(name, "a login name")):
        raise SottovoceError(f"There is no login {name!r}. `sottovoce hub status` lists them.")


async def sign_in(hub: Hub, name: str, password: str) -> str | None:
    """Return a new session's token, or ``None``. An unknown name takes as long as a wrong password."""
    login = hub.row("SELECT * FROM staff WHERE name = ?", " ".join(name.split())) or _NOBODY
    if not hmac.compare_digest(await asyncio.to_thread(_hashed, password, login["salt"]), login["hash"]):
        return None
    token = secrets.token_urlsafe(32)
    hub.rows(  # the password may have been changed during the wait
        "INSERT INTO sessions SELECT ?, name, ? FROM staff WHERE name = ? AND hash = ?",
        *(_digest(token), time.time() + SESSION_SECONDS, login["name"], login["hash"]),
    )
    return token


def signed_in(hub: Hub, token: str) -> str | None:
    """Return whose live session this is."""
    row = hub.row("SELECT name FROM sessions WHERE hash = ? AND expires > ?", _digest(token), time.time())
    return row and row["name"]


def sign_out(hub: Hub, token: str) -> None:
    """End a session."""
    hub.rows("DELETE FROM sessions WHERE hash = ?", _digest(token))


def form_token(token: str) -> str:
    """Return what a session's forms carry, which another site cannot know."""
    return _digest(f"form {token}")


def _hashed(password: str, salt: bytes) -> bytes:
    typed = unicodedata.normalize("NFKC", password).encode(errors="replace")
    return hashlib.scrypt(typed, salt=salt, n=2**15, r=8, p=3, maxmem=2**26)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
