"""Staff logins and their sessions. Only hashes of passwords (scrypt) and tokens are stored."""

import hashlib
import hmac
import json
import secrets
import time
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from sottovoce.hub import audit, wards
from sottovoce.hub.database import Hub
from sottovoce.hub.names import InputError, checked_name, folded, natural
from sottovoce.hub.times import DAY

SESSION_SECONDS = 12 * 3600
WALL_SECONDS = 30 * DAY  # after a wall screen's last request
MIN_PASSWORD, MAX_PASSWORD = 12, 1000
_NOBODY: dict[str, Any] = {"name": "", "salt": bytes(16), "hash": b""}


class Login(NamedTuple):
    """A member of staff. ``wards`` is ``None`` for all of them, as it always is for an administrator."""

    name: str
    admin: bool
    wards: tuple[str, ...] | None
    wall: bool = False  # this session is a wall screen's, which may only read the ward page

    def sees(self, ward: str | None) -> bool:
        """Say whether this login sees the wearers of a ward, or those in no ward."""
        return self.wards is None or ward in self.wards

    @property
    def access(self) -> str:
        """What it may do, in words."""
        if self.admin:
            return "administrator"
        return "all wards" if self.wards is None else ", ".join(self.wards)


def logins(hub: Hub) -> list[Login]:
    """Return every login, in order."""
    return sorted(map(_login, hub.rows("SELECT * FROM staff")), key=lambda login: natural(login.name))


def find_login(hub: Hub, name: str) -> Login | None:
    """Return the login that a name means."""
    row = _row(hub, name)
    return row and _login(row)


def set_password(hub: Hub, name: str, password: str) -> None:
    """Add a login that sees every ward, or change its password and end its sessions."""
    name = checked_name(name, "a login name")
    if not MIN_PASSWORD <= len(password) <= MAX_PASSWORD:
        raise InputError(
            f"The password is too {'short' if len(password) < MIN_PASSWORD else 'long'}. "
            f"Give at least {MIN_PASSWORD} characters, and at most {MAX_PASSWORD:,}."
        )
    salt = secrets.token_bytes(16)
    hashed = _hashed(password, salt)
    with hub.changing():
        known = find_login(hub, name)
        if known:
            hub.change("UPDATE staff SET salt = ?, hash = ? WHERE name = ?", salt, hashed, known.name)
            hub.change("DELETE FROM sessions WHERE name = ?", known.name)
            audit.record(hub, "set a password", detail=known.name)
        else:
            hub.insert("staff", name=name, salt=salt, hash=hashed)
            audit.record(hub, "added a login", detail=name)


def set_access(hub: Hub, name: str, *, admin: bool, only: Sequence[str] | None) -> Login:
    """Make a login an administrator's or not, and set the ``only`` wards it sees. ``None`` is all."""
    if admin and only is not None:
        raise InputError("An administrator sees every ward. Choose either that role or some wards.")
    if only is not None and not only:
        raise InputError("No ward was chosen. Choose at least one, or all of them.")
    with hub.changing():
        name = _required(hub, name).name
        chosen = only and json.dumps(sorted({wards.listed(hub, ward) for ward in only}, key=natural))
        hub.change("UPDATE staff SET admin = ?, wards = ? WHERE name = ?", admin, chosen, name)
        login = _required(hub, name)
        audit.record(hub, "set a login's access", detail=f"{name}: {login.access}")
    return login


def remove_login(hub: Hub, name: str) -> None:
    """Remove a login, and end its sessions."""
    with hub.changing():
        name = _required(hub, name).name
        hub.change("DELETE FROM staff WHERE name = ?", name)
        audit.record(hub, "removed a login", detail=name)


def has_password(hub: Hub, name: str, password: str) -> bool:
    """Say whether this is a login's password."""
    login = _row(hub, name) or _NOBODY
    return hmac.compare_digest(_hashed(password, login["salt"]), login["hash"])


def sign_in(hub: Hub, name: str, password: str, address: str) -> str | None:
    """Return a new session's token, or ``None``. An unknown name takes as long as a wrong password."""
    login = _row(hub, name) or _NOBODY
    token = secrets.token_urlsafe(32)
    right = hmac.compare_digest(_hashed(password, login["salt"]), login["hash"])
    hub.actor = ("page", login["name"])  # what was typed for an unknown name may be a password
    with hub.changing():
        unchanged = hub.row("SELECT 1 FROM staff WHERE name = ? AND hash = ?", login["name"], login["hash"])
        if not (right and unchanged):
            audit.record(hub, "failed to sign in", detail=f"from {address}")
            return None
        hub.insert("sessions", hash=_digest(token), name=login["name"], expires=time.time() + SESSION_SECONDS)
        audit.record(hub, "signed in", detail=f"from {address}")
    return token


def signed_in(hub: Hub, token: str) -> Login | None:
    """Return whose live session this is. A wall screen's has no administrator's rights."""
    query = (
        "SELECT staff.*, wall FROM sessions JOIN staff USING (name) WHERE sessions.hash = ? AND expires > ?"
    )
    row = hub.row(query, _digest(token), time.time())
    if row and row["wall"]:
        return _login(row)._replace(admin=False, wall=True)
    return row and _login(row)


def keep_as_wall_screen(hub: Hub, token: str) -> None:
    """Make a session read-only for good, and extend it. It is written at most once a day."""
    expires = time.time() + WALL_SECONDS
    due = "hash = ? AND (NOT wall OR expires < ?)"
    session = hub.row(f"SELECT wall FROM sessions WHERE {due}", _digest(token), expires - DAY)
    if session:
        with hub.changing():
            hub.change("UPDATE sessions SET wall = 1, expires = ? WHERE hash = ?", expires, _digest(token))
            if not session["wall"]:
                audit.record(hub, "started a wall screen")


def sign_out(hub: Hub, token: str) -> None:
    """End a session."""
    with hub.changing():
        if hub.change("DELETE FROM sessions WHERE hash = ?", _digest(token)):
            audit.record(hub, "signed out")


def _row(hub: Hub, name: str) -> Any:
    """Return a login's row. Where a hub holds both Élodie and élodie, the nearer spelling wins."""
    name = " ".join(name.split())
    return hub.row("SELECT * FROM staff WHERE folded(name) = ? ORDER BY name = ? DESC", folded(name), name)


def _required(hub: Hub, name: str) -> Login:
    login = find_login(hub, checked_name(name, "a login name"))
    if login is None:
        raise InputError(f"There is no login {name!r}. Check the list of staff.")
    return login


def _login(row: Any) -> Login:
    return Login(row["name"], bool(row["admin"]), row["wards"] and tuple(json.loads(row["wards"])))


def _hashed(password: str, salt: bytes) -> bytes:
    typed = unicodedata.normalize("NFKC", password).encode(errors="replace")
    return hashlib.scrypt(typed, salt=salt, n=2**15, r=8, p=3, maxmem=2**26)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
