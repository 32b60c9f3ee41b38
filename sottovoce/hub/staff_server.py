"""Serves the staff page over HTTPS, in the hub's event loop."""

import asyncio
import socket
import ssl
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Self

from sottovoce.errors import SottovoceError
from sottovoce.files import write_atomically
from sottovoce.hub.staff import staff_app
from sottovoce.hub.store import Hub
from sottovoce.pki.certificates import Authority, new_key
from sottovoce.web import web_server

_MOST_CONNECTIONS = 200
_CERTIFICATE_DAYS = 90  # browsers refuse long ones, so the upkeep renews it


class StaffServer:
    """Uses the clinic's certificate and key if given, or else one from the hub's own authority."""

    def __init__(self, hub: Hub, listener: socket.socket, files: tuple[Path, Path] | None) -> None:
        self._hub, self._listener, self._files = hub, listener, files
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.renew_certificate()
        self._server = web_server(
            staff_app(hub), connections=_MOST_CONNECTIONS, log_config=None, timeout_graceful_shutdown=1
        )
        self._server.config.ssl = self._tls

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
            # A load that fails leaves its context with no key, so a spare one tries the same bytes first.
            with NamedTemporaryFile(dir=self._hub.folder) as copy:
                copy.write(certificate.read_bytes() + b"\n" + key.read_bytes())
                copy.flush()
                for context in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._tls):
                    context.load_cert_chain(copy.name, password="")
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
