"""The process that serves the gateway and the status page."""

import asyncio
import socket
import ssl
import time
from pathlib import Path

from sottovoce.net.web import web_server
from sottovoce.protocol.flower.presence import Presence
from sottovoce.protocol.flower.superlink import SuperLink
from sottovoce.protocol.versions import RELEASE_HEADER, this_release
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.gateway import Gateway
from sottovoce.server.service import LOOPBACK, listener
from sottovoce.server.status_page import status_app

_MOST_CONNECTIONS = 500
_RENEWAL_CHECK_SECONDS = 3600


def serve(path: str, link_socket: str, host: str, port: str, status_port: str) -> None:
    """Be the gateway. A signal ends it at once: it holds no state, and every site calls again."""
    folder = CoordinatorFolder(Path(path))
    folder.renew_if_due()
    gateway = web_server(
        Gateway(folder, SuperLink(Path(link_socket))).app,
        connections=_MOST_CONNECTIONS,
        log_level="error",
        ssl_certfile=folder.certificate,
        headers=[(RELEASE_HEADER, this_release())],
    )
    page = web_server(status_app(folder), connections=_MOST_CONNECTIONS, log_level="error")

    async def until_one_ends(outer: socket.socket, inner: socket.socket) -> None:
        jobs = [gateway.serve([outer]), page.serve([inner]), _keep_certificate(folder, gateway.config.ssl)]
        done, _ = await asyncio.wait(map(asyncio.create_task, jobs), return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    Presence(folder.run).restarted.set()
    asyncio.run(until_one_ends(listener(host, int(port)), listener(LOOPBACK, int(status_port))))


async def _keep_certificate(folder: CoordinatorFolder, context: ssl.SSLContext | None) -> None:
    """Renew the certificate in time, and take up a new one without dropping a connection."""
    loaded_version = None
    next_check = time.monotonic() + _RENEWAL_CHECK_SECONDS
    while context:
        if time.monotonic() > next_check:
            folder.renew_if_due()
            next_check += _RENEWAL_CHECK_SECONDS
        version = folder.certificate.stat().st_mtime_ns
        if version != loaded_version:
            context.load_cert_chain(folder.certificate)
            loaded_version = version
        await asyncio.sleep(1)
