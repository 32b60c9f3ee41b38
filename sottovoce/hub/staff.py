"""The staff page: flags to acknowledge, and devices that need attention. It has no script."""

import asyncio
import hmac
import sqlite3
import time
from typing import Any
from urllib.parse import parse_qsl

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from sottovoce.errors import SottovoceError
from sottovoce.hub import accounts, fleet
from sottovoce.hub.overview import SILENT_MINUTES, ago, overview, when
from sottovoce.hub.store import Hub
from sottovoce.web import Throttle

_COOKIE = "__Host-session"
_MAX_FORM_BYTES = 4096
_FORM_SECONDS = 10
_ATTEMPTS, _ATTEMPT_MINUTES = 10, 5
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def staff_app(hub: Hub) -> Starlette:
    """Return the page's web application."""
    pages = _Pages(hub)
    posts = {"/sign-in": pages.sign_in, "/sign-out": pages.sign_out, "/acknowledge": pages.acknowledge}
    return Starlette(
        routes=[
            Route("/", pages.home),
            *(Route(path, action, methods=["POST"]) for path, action in posts.items()),
            *(Route(path, _go_home) for path in posts),
        ],
        exception_handlers=dict.fromkeys((sqlite3.Error, SottovoceError), pages.unavailable),
    )


class _Pages:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._throttle = Throttle(_ATTEMPTS, _ATTEMPT_MINUTES * 60)
        self._templates = Environment(
            loader=PackageLoader("sottovoce.hub"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
        )
        self._templates.filters |= {"when": when, "ago": ago}

    async def home(self, request: Request) -> Response:
        token, now = request.cookies.get(_COOKIE, ""), time.time()
        if (name := accounts.signed_in(self._hub, token)) is None:
            return self._page("sign-in.html", fault=None)
        facts: dict[str, Any] = overview(self._hub, now) | {"now": now, "silent_minutes": SILENT_MINUTES}
        return self._page("devices.html", name=name, form_token=accounts.form_token(token), **facts)

    async def sign_in(self, request: Request) -> Response:
        form = await _form(request)
        name, caller = form.get("name", ""), request.client.host if request.client else ""
        if not self._throttle.allows(f"{caller} {' '.join(name.split()).casefold()}"):
            fault = f"Too many attempts. Wait {_ATTEMPT_MINUTES} minutes."
            return self._page("sign-in.html", 429, fault=fault)
        if (token := await accounts.sign_in(self._hub, name, form.get("password", ""))) is None:
            return self._page("sign-in.html", 403, fault="The name or the password is wrong.")
        response = await _go_home(request)
        response.set_cookie(_COOKIE, token, secure=True, httponly=True, samesite="strict")
        return response

    async def sign_out(self, request: Request) -> Response:
        if self._sender(request, await _form(request)):
            accounts.sign_out(self._hub, request.cookies[_COOKIE])
        return await _go_home(request)

    async def acknowledge(self, request: Request) -> Response:
        form = await _form(request)
        if (name := self._sender(request, form)) is None:
            return self._page("sign-in.html", 403, fault="The flag was not acknowledged. Sign in again.")
        fleet.acknowledge(self._hub, form.get("device", ""), form.get("flag", ""), name)
        return await _go_home(request)

    async def unavailable(self, *_: object) -> Response:
        return self._page("unavailable.html", 503)

    def _sender(self, request: Request, form: dict[str, str]) -> str | None:
        token = request.cookies.get(_COOKIE, "")
        ours = hmac.compare_digest(form.get("token", "").encode(), accounts.form_token(token).encode())
        return accounts.signed_in(self._hub, token) if ours else None

    def _page(self, template: str, status: int = 200, **facts: Any) -> Response:
        return HTMLResponse(self._templates.get_template(template).render(facts), status, _HEADERS)


async def _go_home(_: Request) -> Response:
    return RedirectResponse("/", 303, _HEADERS)


async def _form(request: Request) -> dict[str, str]:
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise HTTPException(403, "This form came from another site.")
    body = b""
    try:
        async with asyncio.timeout(_FORM_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > _MAX_FORM_BYTES:
                    raise HTTPException(413)
    except (TimeoutError, ClientDisconnect) as error:
        raise HTTPException(408) from error
    return dict(parse_qsl(body.decode(errors="replace")))
