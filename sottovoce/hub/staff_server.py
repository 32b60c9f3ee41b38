"""Serves the staff page over HTTPS, in the hub's event loop."""

import asyncio
import socket
import ssl
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Self

import uvicorn

from sottovoce.errors import SottovoceError
from sottovoce.files import write_atomically
from sottovoce.hub.staff import staff_app
from sottovoce.hub.store import Hub
from sottovoce.wire.certificates import Authority, new_key

_CERTIFICATE_DAYS = 90  # browsers refuse long ones, so the upkeep renews it


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # the hub has its own handlers


class StaffServer:
    """Uses the clinic's certificate and key if given, or else one from the hub's own authority."""

    def __init__(self, hub: Hub, listener: socket.socket, files: tuple[Path, Path] | None) -> None:
        self._hub, self._listener, self._files = hub, listener, files
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.renew_certificate()
        config = uvicorn.Config(
            staff_app(hub),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            limit_concurrency=200,
            timeout_graceful_shutdown=1,
        )
        config.load()
        config.ssl = self._tls
        self._server = _Server(config)

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._server.serve([self._listener]))
        return self

    async def __aexit__(self, *error: object) -> None:
        self._server.should_exit = True
        await self._task

    def renew_certificate(self) -> None:
        """Read the clinic's files again, or issue a new certificate."""
        certificate, key = self._files or self._own_files()
        try:
            # A load that fails leaves its context with no key, so a spare one goes first.
            for context in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._tls):
                context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise SottovoceError(
                f"{certificate} and {key}: are not a certificate and its key. Give both as PEM files, "
                "the key without a password."
            ) from error

    def _own_files(self) -> tuple[Path, Path]:
        key, path = new_key(), self._hub.folder / "staff-page.pem"
        hosts = list(dict.fromkeys([self._hub.address.host, "localhost", "127.0.0.1"]))
        certificate = Authority.load(self._hub.folder).issue_server(key, hosts, days=_CERTIFICATE_DAYS)
        write_atomically(path, certificate + key, private=True)
        return path, path
