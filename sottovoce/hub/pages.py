"""What the staff pages share: one request with its login and its wards, and rendering."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.datastructures import ImmutableMultiDict
from starlette.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse

from sottovoce.hub import accounts, overview
from sottovoce.hub.flags import OUTCOMES
from sottovoce.hub.names import MAX_NAME, InputError
from sottovoce.hub.store import Hub
from sottovoce.hub.timeline import mark_of

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_PIECES_AT_ONCE = 200
_TEMPLATES = Environment(
    loader=PackageLoader("sottovoce.hub"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {
    "when": overview.when,
    "ago": overview.ago,
    "lasting": overview.lasting,
    "epsilon": overview.epsilon_in_words,
    "access": accounts.access_in_words,
    "mark": mark_of,
}
_TEMPLATES.globals |= {
    "outcomes": OUTCOMES,
    "marks": {"open": "Not acknowledged", **OUTCOMES, "none": "No outcome recorded"},
    "max_name": MAX_NAME,
    "min_password": accounts.MIN_PASSWORD,
}


class NotFoundError(InputError):
    """There is no such thing, or it is in another ward. The two look the same."""

    def __init__(self) -> None:
        super().__init__("That is not in your wards, or it has been erased.")


@dataclass(frozen=True)
class Visit:
    """One request by someone who is signed in. ``hub`` acts in their name, and sees only their wards."""

    hub: Hub
    login: accounts.Login
    token: str
    fields: ImmutableMultiDict[str, str]  # of the path, and of the form or the query
    now: float = field(default_factory=time.time)

    def text(self, name: str) -> str:
        """Return a field, which is empty if it was not sent."""
        return self.fields.get(name, "")

    def number(self, name: str, default: int = 0) -> int:
        """Return a field that counts something."""
        text = self.text(name)
        return int(text) if text.isdecimal() and len(text) < 12 else default

    def page(self, template: str, status: int = 200, **facts: Any) -> Response:
        """Render a page, with the menu and the token for its forms."""
        return render(
            template,
            status,
            login=self.login,
            form_token=accounts.form_token(self.token),
            now=self.now,
            **facts,
        )


@dataclass(frozen=True)
class Page:
    """A route, and whether it is for administrators alone."""

    method: str
    path: str
    handle: Callable[[Visit], Response]
    admin: bool = False


def compile_templates() -> None:
    """Do now what the first visitor to each page would otherwise wait for."""
    for name in _TEMPLATES.list_templates():
        _TEMPLATES.get_template(name)


def render(template: str, status: int = 200, **facts: Any) -> Response:
    """Render a page."""
    return HTMLResponse(_TEMPLATES.get_template(template).render({"login": None} | facts), status, HEADERS)


def redirect(path: str) -> Response:
    """Send the browser on, so that reloading does not send a form again."""
    return RedirectResponse(path, 303, HEADERS)


def download(pieces: Iterator[bytes], name: str, media_type: str) -> Response:
    """Send a file as it is written. Its name is ours, never a label."""
    batches = iter(lambda: b"".join(islice(pieces, _PIECES_AT_ONCE)), b"")
    return StreamingResponse(
        batches, 200, HEADERS | {"Content-Disposition": f'attachment; filename="{name}"'}, media_type
    )
