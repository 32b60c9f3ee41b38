"""The staff's web application: signing in and out, and the checks that every page passes. It has no script.

Each request runs in a thread with a connection of its own, so no page holds up a device's report.
"""

import asyncio
import hmac
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.datastructures import ImmutableMultiDict
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from sottovoce.errors import SottovoceError
from sottovoce.hub import accounts, admin_pages, ward_pages
from sottovoce.hub.names import InputError, folded
from sottovoce.hub.pages import NotFoundError, Page, Visit, compile_templates, redirect, render
from sottovoce.hub.store import Hub, open_hub
from sottovoce.net.web import Throttle

Fields = ImmutableMultiDict[str, str]
Handler = Callable[[Hub, Request, Fields], Response]

_COOKIE = "__Host-session"
_MAX_FORM_BYTES = 65_536
_FORM_SECONDS = 10
_ATTEMPTS, _ATTEMPT_MINUTES = 10, 5
_RETURN_TO = re.compile(r"/(wearers/\w+|review|admin|audit|acknowledge\?[\w=&%.:-]+)", re.ASCII)
_TOO_MANY = f"Too many attempts. Wait {_ATTEMPT_MINUTES} minutes."
_HTTP_FAULTS = {
    403: "This form came from another site, so nothing was saved.",
    408: "The form did not arrive, so nothing was saved. Try again.",
    413: "The form is too large, so nothing was saved.",
}


def staff_app(folder: Path, log: Callable[[str], None]) -> Starlette:
    """Return the web application of the hub in a folder."""
    compile_templates()
    sessions = _Sessions()

    def route(method: str, path: str, handle: Handler) -> Route:
        def answer(request: Request, fields: Fields) -> Response:
            try:
                with open_hub(folder) as hub:
                    return handle(hub, request, fields)
            except (SottovoceError, OSError) as error:
                log(f"Warning: a staff page failed. {error}")
                response = render("unavailable.html", 503)
                if request.scope["path"] == "/":  # a screen on the wall must come back by itself
                    response.headers["Refresh"] = str(ward_pages.REFRESH_SECONDS)
                return response

        async def endpoint(request: Request) -> Response:
            sent = await _form(request) if method == "POST" else request.query_params.multi_items()
            return await asyncio.to_thread(answer, request, Fields([*sent, *request.path_params.items()]))

        return Route(path, endpoint, methods=[method])

    pages = (*ward_pages.PAGES, *admin_pages.PAGES, *sessions.pages())
    posts = {"/sign-in": sessions.sign_in, "/sign-out": sessions.sign_out}
    return Starlette(
        routes=[
            *(route(page.method, page.path, partial(_guarded, page)) for page in pages),
            *(route("POST", path, handle) for path, handle in posts.items()),
            *(
                Route(path, _go_home)
                for path in (*posts, *(page.path for page in pages if page.method == "POST"))
            ),
        ],
        exception_handlers={HTTPException: _refused},
    )


def _guarded(page: Page, hub: Hub, request: Request, fields: Fields) -> Response:
    token, sends = request.cookies.get(_COOKIE, ""), page.method == "POST"
    if (login := accounts.signed_in(hub, token)) is None:
        wanted = "/" if sends else f"{request.scope['path']}?{request.url.query}".rstrip("?")
        fault = "Nothing was saved, because you were signed out. Sign in again." if sends else None
        return render("sign-in.html", 403 if sends else 200, fault=fault, wanted=wanted)
    hub.actor = ("page", login.name)
    hub.restrict_to(login.wards)
    visit = Visit(hub, login, token, fields)
    if sends and not hmac.compare_digest(visit.text("token").encode(), accounts.form_token(token).encode()):
        fault = "Nothing was saved, because that page was from an earlier sign-in. Open it again."
        return visit.page("refused.html", 403, fault=fault)
    if page.admin and not login.admin:
        return visit.page("refused.html", 403, fault="This is for administrators.")
    try:
        return page.handle(visit)
    except InputError as error:
        return visit.page("refused.html", 404 if isinstance(error, NotFoundError) else 400, fault=str(error))


class _Sessions:
    def __init__(self) -> None:
        self._throttle = Throttle(_ATTEMPTS, _ATTEMPT_MINUTES * 60)

    def pages(self) -> list[Page]:
        return [
            Page("GET", "/password", lambda visit: visit.page("password.html")),
            Page("POST", "/password", self._change_password),
        ]

    def sign_in(self, hub: Hub, request: Request, fields: Fields) -> Response:
        name, address = fields.get("name", ""), request.client.host if request.client else ""
        caller, wanted = f"{address} {folded(name[:200])}", fields.get("next", "")
        if not self._throttle.allows(caller):
            return render("sign-in.html", 429, fault=_TOO_MANY, wanted=wanted)
        if (token := accounts.sign_in(hub, name, fields.get("password", ""), address)) is None:
            return render("sign-in.html", 403, fault="The name or the password is wrong.", wanted=wanted)
        self._throttle.refund(caller)
        response = redirect(wanted if _RETURN_TO.fullmatch(wanted) else "/")
        # Not strict, or the link in an alert would find everyone signed out.
        response.set_cookie(_COOKIE, token, secure=True, httponly=True, samesite="lax")
        return response

    def sign_out(self, hub: Hub, request: Request, _: Fields) -> Response:
        """It asks for no token, since the button must also work in a tab from an earlier sign-in."""
        if login := accounts.signed_in(hub, token := request.cookies.get(_COOKIE, "")):
            hub.actor = ("page", login.name)
            accounts.sign_out(hub, token)
        response = redirect("/")
        response.delete_cookie(_COOKIE, secure=True, httponly=True)
        return response

    def _change_password(self, visit: Visit) -> Response:
        if not self._throttle.allows(visit.token):
            raise InputError(_TOO_MANY)
        if not accounts.has_password(visit.hub, visit.login.name, visit.text("present")):
            raise InputError("The present password is wrong, so nothing was changed.")
        accounts.set_password(visit.hub, visit.login.name, visit.text("password"))
        return render("sign-in.html", fault="Your password is changed. Sign in with the new one.", wanted="/")


async def _go_home(_: Request) -> Response:
    return redirect("/")


async def _refused(_: Request, error: Any) -> Response:
    fault = _HTTP_FAULTS.get(error.status_code, "There is no such page.")
    return render("refused.html", error.status_code, fault=fault)


async def _form(request: Request) -> list[tuple[str, str]]:
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise HTTPException(403)
    body = b""
    try:
        async with asyncio.timeout(_FORM_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > _MAX_FORM_BYTES:
                    raise HTTPException(413)
    except (TimeoutError, ClientDisconnect) as error:
        raise HTTPException(408) from error
    return parse_qsl(body.decode(errors="replace"))
