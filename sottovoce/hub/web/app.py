"""The staff's web application: signing in and out, and the checks that every request passes.

Each request runs in a thread with a connection of its own, so no page holds up a device's report.
"""

import asyncio
import hashlib
import hmac
import re
import sqlite3
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from sottovoce.errors import SottovoceError
from sottovoce.hub import accounts, audit
from sottovoce.hub.database import Hub, open_hub
from sottovoce.hub.health import StorageMonitor
from sottovoce.hub.names import ConflictError, InputError, NotFoundError, folded
from sottovoce.hub.web import admin_pages, ward_pages
from sottovoce.hub.web.pages import Fields, Page, PageRequest, compile_templates, redirect, render
from sottovoce.net.web import Throttle

Handler = Callable[[Hub, Request, Fields], Response]

_COOKIE = "__Host-session"
_MAX_FORM_BYTES = 65_536
_FORM_SECONDS = 10
_FORMS_REMEMBERED = 1000
_ATTEMPTS, _ATTEMPT_MINUTES = 10, 5  # for one name from one address
_UNSLOWED_ATTEMPTS = 20  # from one address, whatever the names; after that they take turns
_TURN_SECONDS, _MOST_WAITING = 2.0, 5
_RETURN_TO = re.compile(r"/(wearers/\w+|review|admin|audit|acknowledge)(\?[\w=&%.:+-]+)?", re.ASCII)
_DRAFT = ("wearer", "flag", "outcome", "note", "seen")  # the fields of a flag's form
_TOO_MANY = f"Too many attempts. Wait {_ATTEMPT_MINUTES} minutes."
_HTTP_ERRORS = {
    403: "This form came from another site, so nothing was saved.",
    408: "The form did not arrive, so nothing was saved. Try again.",
    413: "The form is too large, so nothing was saved.",
    429: "Too many attempts are coming from this address. Try again in a minute.",
}


class ForbiddenError(InputError):
    """The session may not make this request."""


# For each kind of refusal: its status, and the reason for the audit log, since a message may hold a label.
_REFUSALS = {
    ForbiddenError: (403, "not allowed"),
    NotFoundError: (404, "not in their wards, or not there"),
    ConflictError: (409, "changed by someone else"),
}


class StaffApp:
    """The web application of the hub in a folder. ``routes`` is what is served."""

    def __init__(self, folder: Path, storage: StorageMonitor, log: Callable[[str], None]) -> None:
        compile_templates()
        self._folder = folder
        self._storage = storage
        self._log = log
        # Nothing that one address does counts against another, so nobody can lock a ward out.
        self._guesses = Throttle(_ATTEMPTS, _ATTEMPT_MINUTES * 60, shared_limit=False)
        self._unslowed = Throttle(_UNSLOWED_ATTEMPTS, _ATTEMPT_MINUTES * 60, shared_limit=False)
        self._waiting: Counter[str] = Counter()
        self._strangers = Throttle(_UNSLOWED_ATTEMPTS, 3600)  # or they could fill the disk with refusals
        self._forms: dict[bytes, asyncio.Future[Response]] = {}
        pages = (
            *ward_pages.PAGES,
            *admin_pages.PAGES,
            Page("GET", "/password", lambda visit: visit.page("password.html")),
            Page("POST", "/password", self._change_password),
        )
        handlers: dict[tuple[str, str], Handler] = {
            **{(page.method, page.path): partial(self._guarded, page) for page in pages},
            ("GET", "/sign-in"): _after_password_change,
            ("POST", "/sign-in"): self._sign_in,
            ("POST", "/sign-out"): _sign_out,
        }
        routes = [
            Route(path, partial(self._endpoint, handle), methods=[method])
            for (method, path), handle in handlers.items()
        ]
        routes += [Route(path, _go_home) for method, path in handlers if method == "POST"]
        self.routes = Starlette(routes=routes, exception_handlers={HTTPException: self._refuse_early})

    async def _endpoint(self, handle: Handler, request: Request) -> Response:
        sent = await _form(request) if request.method == "POST" else request.query_params.multi_items()
        fields = Fields([*sent, *request.path_params.items()])
        answer = partial(self._answer, handle, request, fields)
        if handle == self._sign_in:
            await self._wait_for_turn(_address(request))
        if request.method != "POST" or "once" not in fields:
            return await asyncio.to_thread(answer)
        # A form that a double click or a reload sends again gets the first answer, if that was a success.
        key = hashlib.sha256(ascii([request.cookies.get(_COOKIE), request.url.path, sent]).encode()).digest()
        if key not in self._forms:
            self._forms[key] = asyncio.ensure_future(asyncio.to_thread(answer))
        if len(self._forms) > _FORMS_REMEMBERED:
            del self._forms[next(iter(self._forms))]
        response = await asyncio.shield(self._forms[key])
        if response.status_code != 303:
            self._forms.pop(key, None)
        return response

    async def _wait_for_turn(self, address: str) -> None:
        """Slow down an address that has failed often. It is not locked out, since staff may share it."""
        if self._unslowed.allows(address):
            return
        if self._waiting[address] >= _MOST_WAITING:
            raise HTTPException(429)
        self._waiting += Counter([address])
        try:
            await asyncio.sleep(_TURN_SECONDS * self._waiting[address])
        finally:
            self._waiting -= Counter([address])

    def _answer(self, handle: Handler, request: Request, fields: Fields) -> Response:
        try:
            with open_hub(self._folder) as hub:
                return handle(hub, request, fields)
        except (SottovoceError, OSError) as error:
            self._log(f"Warning: a staff page failed. {error}")
            if isinstance(error.__cause__, sqlite3.Error):
                self._storage.failed(error.__cause__)
            # A screen that was opened on the ward page must come back by itself.
            seconds = ward_pages.RENEW_SECONDS if request.url.path == "/" else None
            return render("unavailable.html", 503, note=fields.get("note", ""), renew_seconds=seconds)

    def _guarded(self, page: Page, hub: Hub, request: Request, fields: Fields) -> Response:
        token = request.cookies.get(_COOKIE, "")
        login = accounts.signed_in(hub, token)
        renewal = "sottovoce-renewal" in request.headers
        if login is None:
            if page.path != "/" and not renewal:
                self._audit_stranger(hub, request, f"{page.method} {page.path}: not signed in")
            if page.method == "POST":
                return _sign_in_page(
                    fields, 403, "Nothing is saved yet, because you were signed out. Sign in again."
                )
            return _sign_in_page(Fields(next=f"{request.url.path}?{request.url.query}".rstrip("?")))
        hub.actor = ("page", login.name)
        hub.restrict_to(login.wards)
        visit = PageRequest(hub, self._storage, login, token, fields, renewal)
        try:
            _check_rights(page, visit)
            response = page.handle(visit)
        except InputError as error:
            return _refuse(page, visit, error)
        if login.wall:
            with suppress(sqlite3.OperationalError):  # on a full disk, the screen has a month in hand
                accounts.keep_as_wall_screen(hub, token)
            _set_cookie(response, token, accounts.WALL_SECONDS)
        return response

    def _sign_in(self, hub: Hub, request: Request, fields: Fields) -> Response:
        name = fields.get("name", "")
        address = _address(request)
        caller = f"{address} {folded(name[:200])}"
        if not self._guesses.allows(caller):
            self._audit_stranger(hub, request, "POST /sign-in: too many attempts")
            return _sign_in_page(fields, 429, _TOO_MANY)
        token = accounts.sign_in(hub, name, fields.get("password", ""), address)
        login = accounts.signed_in(hub, token) if token else None
        if token is None or login is None:
            return _sign_in_page(fields, 403, "The name or the password is wrong.")
        self._guesses.refund(caller)
        self._unslowed.refund(address)
        wanted = fields.get("next", "")
        response = redirect(wanted if _RETURN_TO.fullmatch(wanted) else "/")
        if "flag" in fields:  # they were signed out as they saved an outcome
            hub.restrict_to(login.wards)
            with suppress(NotFoundError):
                visit = PageRequest(hub, self._storage, login, token, fields)
                response = ward_pages.flag_page(visit, "This is not saved yet. Check it, and save it.")
        _set_cookie(response, token)
        return response

    def _change_password(self, visit: PageRequest) -> Response:
        password = visit.new_password()
        if not self._guesses.allows(visit.token):
            raise InputError(_TOO_MANY)
        if not accounts.has_password(visit.hub, visit.login.name, visit.text("present")):
            raise InputError("The present password is wrong, so nothing was changed.")
        accounts.set_password(visit.hub, visit.login.name, password)
        return redirect("/sign-in?changed=1")

    async def _refuse_early(self, request: Request, error: Any) -> Response:
        """Answer a request that was refused before it reached a page."""
        message = _HTTP_ERRORS.get(error.status_code, "There is no such page.")

        def record() -> None:
            with suppress(SottovoceError), open_hub(self._folder) as hub:
                self._audit_stranger(hub, request, f"{request.method[:10]}: {message.partition(',')[0]}")

        if error.status_code in _HTTP_ERRORS:
            await asyncio.to_thread(record)
        return render("refused.html", error.status_code, error=message)

    def _audit_stranger(self, hub: Hub, request: Request, reason: str) -> None:
        hub.actor = ("page", "")
        if self._strangers.allows(_address(request)):
            with suppress(sqlite3.OperationalError):
                audit.record_request(hub, audit.REFUSED, detail=f"{reason}, from {_address(request)}")


def _check_rights(page: Page, visit: PageRequest) -> None:
    if visit.login.wall and page.path != "/":
        raise ForbiddenError("This is a wall screen, which can only show the ward.")
    if page.admin and not visit.login.admin:
        raise ForbiddenError("This is for administrators.")
    if page.method == "POST" and not hmac.compare_digest(
        visit.text("token").encode(), visit.secret("form").encode()
    ):
        raise ForbiddenError("Nothing was saved, because that page was from an earlier sign-in. Try again.")


def _refuse(page: Page, visit: PageRequest, error: InputError) -> Response:
    """Record a refusal in the audit log, and explain it. What was typed in a note is shown again."""
    status, reason = _REFUSALS.get(type(error), (400, "not valid"))
    subject = visit.text("wearer") if re.fullmatch("[0-9a-f]{32}", visit.text("wearer")) else ""
    visit.audit(audit.REFUSED, subject, f"{page.method} {page.path}: {reason}")
    if visit.login.wall and page.method == "GET":  # it must never be left on a page that shows no flags
        return redirect("/")
    if page.redraw and not visit.login.wall:
        with suppress(NotFoundError):
            return page.redraw(visit, str(error), status)
    return visit.page("refused.html", status, error=str(error), note=visit.text("note"))


def _sign_in_page(fields: Fields, status: int = 200, message: str | None = None) -> Response:
    """Render the sign-in form, which carries on where to go next, and any outcome that was not saved."""
    kept = {name: fields[name] for name in ("next", *_DRAFT) if name in fields}
    return render("sign-in.html", status, message=message, kept=kept)


def _after_password_change(hub: Hub, request: Request, fields: Fields) -> Response:
    if "changed" not in fields:
        return redirect("/")
    return _sign_in_page(Fields(), message="Your password is changed. Sign in with the new one.")


def _sign_out(hub: Hub, request: Request, _: Fields) -> Response:
    """End the session. It asks for no token, since the button must work in a tab from an earlier sign-in."""
    token = request.cookies.get(_COOKIE, "")
    login = accounts.signed_in(hub, token)
    if login:
        hub.actor = ("page", login.name)
        accounts.sign_out(hub, token)
    response = redirect("/")
    response.delete_cookie(_COOKIE, secure=True, httponly=True)
    return response


def _set_cookie(response: Response, token: str, seconds: int | None = None) -> None:
    # It is not strict, or the link in an alert would find everyone signed out.
    response.set_cookie(_COOKIE, token, seconds, secure=True, httponly=True, samesite="lax")


def _address(request: Request) -> str:
    return request.client.host if request.client else ""


async def _go_home(_: Request) -> Response:
    return redirect("/")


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
