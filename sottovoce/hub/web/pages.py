"""What the staff pages share: one request with its login and its wards, and rendering."""

import base64
import hashlib
import hmac
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.datastructures import ImmutableMultiDict
from starlette.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse

from sottovoce.hub import accounts, audit, timeline, times, wearers
from sottovoce.hub.database import Hub
from sottovoce.hub.flags import OUTCOMES
from sottovoce.hub.health import StorageMonitor
from sottovoce.hub.names import MAX_NAME, InputError
from sottovoce.hub.wearers import Wearer

Fields = ImmutableMultiDict[str, str]

_SCRIPT = (Path(__file__).with_name("templates") / "pages.js").read_text()
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; script-src 'sha256-{_SCRIPT_HASH}'; connect-src 'self'; "
    "style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_VIEW_SECONDS = 15 * 60  # between entries in the audit log for a page that renews itself
_PIECES_AT_ONCE = 200
_TEMPLATES = Environment(
    loader=PackageLoader("sottovoce.hub.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {
    "when": times.when,
    "ago": times.ago,
    "lasting": times.lasting,
    "path": timeline.svg_path,
}
_TEMPLATES.globals |= {
    "script": Markup(_SCRIPT),
    "outcomes": OUTCOMES,
    "categories": {"open": "Not acknowledged", **OUTCOMES, "none": "No outcome recorded"},
    "max_name": MAX_NAME,
    "min_password": accounts.MIN_PASSWORD,
}


@dataclass(frozen=True)
class PageRequest:
    """One request by someone who is signed in. ``hub`` acts in their name, and sees only their wards."""

    hub: Hub
    storage: StorageMonitor
    login: accounts.Login
    token: str  # the session's
    fields: Fields  # of the path, and of the form or the query
    renewal: bool = False  # an open page asked for this by itself
    now: float = field(default_factory=time.time)

    def text(self, name: str) -> str:
        """Return a field, which is empty if it was not sent."""
        return self.fields.get(name, "")

    def number(self, name: str, default: int = 0) -> int:
        """Return a field that counts something."""
        text = self.text(name)
        return int(text) if text.isdecimal() and len(text) < 12 else default

    def wearer(self) -> Wearer:
        """Return the wearer that the request names, if they are in the login's wards."""
        return wearers.get(self.hub, self.text("wearer"))

    def period(self) -> times.Period:
        """Return the days that the request asks for."""
        return times.Period.parse(self.text("from"), self.text("to"))

    def new_password(self) -> str:
        """Return a new password, if it was typed the same way twice."""
        if self.text("password") != self.text("again"):
            raise InputError("The two passwords differ, so nothing was changed. Type the same one twice.")
        return self.text("password")

    def require_confirmation(self) -> None:
        """Refuse a form whose box was not ticked."""
        if not self.text("sure"):
            raise InputError("Nothing was changed. Tick the box to confirm.")

    def secret(self, purpose: str) -> str:
        """Return a secret that only this session can work out again."""
        return hmac.new(self.token.encode(), purpose.encode(errors="replace"), "sha256").hexdigest()[:32]

    def audit(self, action: str, subject: str = "", detail: str = "", *, repeats: bool = False) -> None:
        """Add a view or a refusal to the audit log. On a full disk, staff must still be able to see flags."""
        seconds = _VIEW_SECONDS if repeats or self.renewal else 0
        try:
            audit.record_request(self.hub, action, subject, detail, once_in_seconds=seconds)
        except sqlite3.OperationalError as error:
            self.storage.failed(error)

    def page(self, template: str, status: int = 200, **facts: Any) -> Response:
        """Render a page, with the menu, any failure of the storage, and what its forms must carry."""
        return render(
            template,
            status,
            login=self.login,
            form_token=self.secret("form"),
            once=secrets.token_hex(8),
            now=self.now,
            storage_failing_since=self.storage.failing_since,
            **facts,
        )


@dataclass(frozen=True)
class Page:
    """A route. ``redraw`` shows a refused form again, with what was typed, an error and a status."""

    method: str
    path: str
    handle: Callable[[PageRequest], Response]
    admin: bool = False
    redraw: Callable[[PageRequest, str, int], Response] | None = None


def compile_templates() -> None:
    """Do now what the first visitor to each page would otherwise wait for."""
    for name in _TEMPLATES.list_templates(["html", "css"]):
        _TEMPLATES.get_template(name)


def render(template: str, status: int = 200, **facts: Any) -> Response:
    """Render a page."""
    defaults = {"login": None, "storage_failing_since": None, "renew_seconds": None, "note": ""}
    return HTMLResponse(_TEMPLATES.get_template(template).render(defaults | facts), status, HEADERS)


def redirect(path: str) -> Response:
    """Send the browser on. Every form that succeeds ends so, and reloading then does not send it again."""
    return RedirectResponse(path, 303, HEADERS)


def download(pieces: Iterator[bytes], name: str, media_type: str) -> Response:
    """Send a file as it is written. Its name is ours, never a label."""
    batches = iter(lambda: b"".join(islice(pieces, _PIECES_AT_ONCE)), b"")
    return StreamingResponse(
        batches, 200, HEADERS | {"Content-Disposition": f'attachment; filename="{name}"'}, media_type
    )
