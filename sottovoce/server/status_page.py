"""The status page and a finished study's files, for whoever has the link that ``server status`` prints.

The link holds a token, which is made anew at each start and kept where only the folder's owner can read it.
It is in the path and not in a cookie, because a browser sends a cookie to every port of 127.0.0.1.
"""

import secrets
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.status import budget_text, message_text, result_names, rounds_text, status_of
from sottovoce.server.study_queue import StudyQueue

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
    ),
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
}
_NO_TOKEN = (
    "This page needs the link that sottovoce server status prints. The link changes whenever the "
    "coordinator starts.\n"
)


def status_app(folder: CoordinatorFolder) -> Starlette:
    """Return the app that serves the page and the files."""
    token = folder.status_token.read_bytes()

    def require_token(request: Request) -> None:
        if not secrets.compare_digest(request.path_params["token"].encode(errors="replace"), token):
            raise HTTPException(403)

    def page(request: Request) -> Response:
        require_token(request)
        return HTMLResponse(status_page(status_of(folder)), headers=_HEADERS)

    def download(request: Request) -> Response:
        require_token(request)
        name = request.path_params["name"]
        for job in StudyQueue(folder).jobs():
            if job.hash == request.path_params["study"] and name in result_names(job):
                saved_as = None if name.endswith(".html") else name
                return FileResponse(job.folder / name, headers=_HEADERS, filename=saved_as)
        return PlainTextResponse("There is no such file.\n", 404, headers=_HEADERS)

    def refusal(request: Request, error: Exception) -> Response:
        return PlainTextResponse(_NO_TOKEN, 403, headers=_HEADERS)

    return Starlette(
        routes=[Route("/{token}/", page), Route("/{token}/{study}/{name}", download)],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])],
        exception_handlers={HTTPException: refusal},
    )


def status_page(status: dict[str, Any]) -> str:
    """Return a page that reloads itself and runs no script."""
    return _template().render(
        status, rounds_text=rounds_text, budget_text=budget_text, message_text=message_text
    )


@cache
def _template() -> Template:
    pages = Environment(loader=PackageLoader("sottovoce.server"), autoescape=True, undefined=StrictUndefined)
    return pages.get_template("status.html")
