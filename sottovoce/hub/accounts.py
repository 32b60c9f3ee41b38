"""Staff logins, their wards and their sessions. Only hashes of passwords (scrypt) and tokens are stored."""

import hashlib
import hmac
import json
import secrets
import time
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sottovoce.hub import audit
from sottovoce.hub.names import InputError, checked_name, folded, natural
from sottovoce.hub.store import Hub

SESSION_SECONDS = 12 * 3600
MIN_PASSWORD, MAX_PASSWORD = 12, 1000
MAX_WARDS = 200
_NOBODY: dict[str, Any] = {"name": "", "salt": bytes(16), "hash": b""}


@dataclass(frozen=True)
class Login:
    """A member of staff. ``wards`` is ``None`` for all of them, as it always is for an administrator."""

    name: str
    admin: bool
    wards: tuple[str, ...] | None


def logins(hub: Hub) -> list[Login]:
    """Return every login, in order."""
    return sorted(map(_login, hub.rows("SELECT * FROM staff")), key=lambda login: natural(login.name))


def find_login(hub: Hub, name: str) -> Login | None:
    """Return the login that a name means."""
    row = _row(hub, name)
    return row and _login(row)


def wards(hub: Hub) -> list[str]:
    """Return every ward's name, in order."""
    return sorted((name for (name,) in hub.rows("SELECT name FROM wards")), key=natural)


def ward_named(hub: Hub, given: str | None) -> str | None:
    """Return a ward as it was first spelled, adding it if it is new. A blank is no ward."""
    if not (given and given.strip()):
        return None
    name, known = checked_name(given, "a ward"), wards(hub)
    if same := next((ward for ward in known if folded(ward) == folded(name)), None):
        return same
    if len(known) >= MAX_WARDS:
        raise InputError(f"There are already {MAX_WARDS} wards, which is the limit. Choose one of them.")
    hub.rows("INSERT INTO wards (name) VALUES (?)", name)
    return name


def set_password(hub: Hub, name: str, password: str) -> None:
    """Add a login that sees every ward, or change its password and end its sessions."""
    name, salt = checked_name(name, "a login name"), secrets.token_bytes(16)
    if not MIN_PASSWORD <= len(password) <= MAX_PASSWORD:
        raise InputError(
            f"The password is too {'short' if len(password) < MIN_PASSWORD else 'long'}. "
            f"Give at least {MIN_PASSWORD} characters, and at most {MAX_PASSWORD:,}."
        )
    hashed = _hashed(password, salt)
    with hub.changing():
        if known := find_login(hub, name):
            hub.rows("UPDATE staff SET salt = ?, hash = ? WHERE name = ?", salt, hashed, known.name)
            hub.rows("DELETE FROM sessions WHERE name = ?", known.name)
        else:
            hub.rows("INSERT INTO staff (name, salt, hash) VALUES (?, ?, ?)", name, salt, hashed)
        audit.record(
            hub, "set a password" if known else "added a login", detail=known.name if known else name
        )


def set_access(hub: Hub, name: str, *, admin: bool, only: Sequence[str] | None) -> Login:
    """Make a login an administrator's or not, and set the ``only`` wards it sees. ``None`` is all."""
    with hub.changing():
        name = _required(hub, name).name
        if admin and only is not None:
            raise InputError("An administrator sees every ward. Choose either that role or some wards.")
        chosen = only and sorted(
            {ward_named(hub, checked_name(ward, "a ward")) or "" for ward in only}, key=natural
        )
        if only is not None and not chosen:
            raise InputError("No ward was chosen. Choose at least one, or all of them.")
        hub.rows(
            "UPDATE staff SET admin = ?, wards = ? WHERE name = ?", admin, chosen and json.dumps(chosen), name
        )
        login = _required(hub, name)
        audit.record(hub, "set a login's access", detail=f"{name}: {access_in_words(login)}")
    return login


def access_in_words(login: Login) -> str:
    """Say what a login may do."""
    return "administrator" if login.admin else "all wards" if login.wards is None else ", ".join(login.wards)


def remove_login(hub: Hub, name: str) -> None:
    """Remove a login, and end its sessions."""
    with hub.changing():
        name = _required(hub, name).name
        hub.rows("DELETE FROM staff WHERE name = ?", name)
        audit.record(hub, "removed a login", detail=name)


def has_password(hub: Hub, name: str, password: str) -> bool:
    """Say whether this is a login's password."""
    login = _row(hub, name) or _NOBODY
    return hmac.compare_digest(_hashed(password, login["salt"]), login["hash"])


def sign_in(hub: Hub, name: str, password: str, address: str) -> str | None:
    """Return a new session's token, or ``None``. An unknown name takes as long as a wrong password."""
    login, token = _row(hub, name) or _NOBODY, secrets.token_urlsafe(32)
    right = hmac.compare_digest(_hashed(password, login["salt"]), login["hash"])
    hub.actor = ("page", login["name"])  # what was typed for an unknown name may be a password
    with hub.changing():
        started = right and hub.change(  # the password may have been changed meanwhile
            "INSERT INTO sessions SELECT ?, name, ? FROM staff WHERE name = ? AND hash = ?",
            *(_digest(token), time.time() + SESSION_SECONDS, login["name"], login["hash"]),
        )
        audit.record(hub, "signed in" if started else "failed to sign in", detail=f"from {address}")
    return token if started else None


def signed_in(hub: Hub, token: str) -> Login | None:
    """Return whose live session this is."""
    query = "SELECT staff.* FROM sessions JOIN staff USING (name) WHERE sessions.hash = ? AND expires > ?"
    row = hub.row(query, _digest(token), time.time())
    return row and _login(row)


def sign_out(hub: Hub, token: str) -> None:
    """End a session."""
    with hub.changing():
        if hub.change("DELETE FROM sessions WHERE hash = ?", _digest(token)):
            audit.record(hub, "signed out")


def form_token(token: str) -> str:
    """Return what a session's forms carry, which another site cannot know."""
    return _digest(f"form {token}")


def _row(hub: Hub, name: str) -> Any:
    """The first release let Élodie and élodie be two logins, so the nearer spelling wins."""
    name = " ".join(name.split())
    return hub.row("SELECT * FROM staff WHERE folded(name) = ? ORDER BY name = ? DESC", folded(name), name)


def _required(hub: Hub, name: str) -> Login:
    if (login := find_login(hub, checked_name(name, "a login name"))) is None:
        raise InputError(f"There is no login {name!r}. Check the list of staff.")
    return login


def _login(row: Any) -> Login:
    return Login(row["name"], bool(row["admin"]), row["wards"] and tuple(json.loads(row["wards"])))


def _hashed(password: str, salt: bytes) -> bytes:
    typed = unicodedata.normalize("NFKC", password).encode(errors="replace")
    return hashlib.scrypt(typed, salt=salt, n=2**15, r=8, p=3, maxmem=2**26)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
