"""The gateway's process: its TLS port, the status page on loopback, and the certificate's upkeep."""

import asyncio
import socket
import ssl
import time
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.gateway import Gateway
from sottovoce.server.link import Link
from sottovoce.server.service import listener
from sottovoce.server.status import status_of, status_page
from sottovoce.wire.web import web_server

_MOST_CONNECTIONS = 500
_UPKEEP_SECONDS = 3600


def serve(path: str, link_port: str, host: str, port: str, status_port: str) -> None:
    """Be the gateway. A signal ends it at once: it holds no state, and every site calls again."""
    folder = CoordinatorFolder(Path(path))
    folder.renew_if_due()
    server = partial(web_server, connections=_MOST_CONNECTIONS, log_level="error")
    gateway = server(Gateway(Link(folder, int(link_port))).app, ssl_certfile=folder.certificate)
    page = server(_status_app(folder))

    async def all_three(outer: socket.socket, inner: socket.socket) -> None:
        jobs = [gateway.serve([outer]), page.serve([inner]), _keep_certificate(folder, gateway.config.ssl)]
        done, _ = await asyncio.wait(map(asyncio.create_task, jobs), return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    asyncio.run(all_three(listener(host, int(port)), listener("127.0.0.1", int(status_port))))


def _status_app(folder: CoordinatorFolder) -> Starlette:
    def page(request: Request) -> Response:
        policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
        return HTMLResponse(status_page(status_of(folder)), headers={"content-security-policy": policy})

    # A page elsewhere could otherwise read this one, by pointing a name of its own at 127.0.0.1.
    local = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return Starlette(routes=[Route("/", page)], middleware=[local])


async def _keep_certificate(folder: CoordinatorFolder, context: ssl.SSLContext | None) -> None:
    """Renew it in time, and take up a new one without dropping a connection."""
    loaded, due = None, time.monotonic() + _UPKEEP_SECONDS
    while context:
        if time.monotonic() > due:
            folder.renew_if_due()
            due += _UPKEEP_SECONDS
        if loaded != (loaded := folder.certificate.stat().st_mtime_ns):
            context.load_cert_chain(folder.certificate)
        await asyncio.sleep(1)
