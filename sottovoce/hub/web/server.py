"""The HTTPS server of the staff pages, and its certificate."""

import asyncio
import ipaddress
import socket
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from starlette.types import ASGIApp

from sottovoce.errors import SottovoceError
from sottovoce.hub.database import Address
from sottovoce.net.pki.certificates import Authority, alternative_name, new_key
from sottovoce.net.web import web_server
from sottovoce.storage.files import write_atomically

_MOST_CONNECTIONS = 200
_CERTIFICATE_DAYS = 820  # Apple's systems refuse one that lasts over 825
_RENEW_BEFORE = timedelta(days=14)


def pages_host(hub_host: str, interface: str, *, own_certificate: bool) -> str:
    """Return the host at which a browser reaches pages that listen on an interface."""
    try:
        listening = ipaddress.ip_address(interface)
    except ValueError:  # it is a name
        return interface
    if listening.is_unspecified or (own_certificate and not listening.is_loopback):
        return hub_host
    return interface


class StaffServer:
    """Uses the clinic's certificate and key if given, or else one from the hub's own authority."""

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        folder: Path,
        at: Address,
        files: tuple[Path, Path] | None,
    ) -> None:
        self._listener = listener
        self._folder = folder
        self._hosts = list(dict.fromkeys([at.host, at.staff_host, "localhost", "127.0.0.1"]))
        self._files = files
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.load_certificate()
        self._server = web_server(
            app, connections=_MOST_CONNECTIONS, log_config=None, timeout_graceful_shutdown=1
        )
        self._server.config.ssl = self._tls

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._server.serve([self._listener]))
        return self

    async def __aexit__(self, *error: object) -> None:
        self._server.should_exit = True
        await self._task

    def load_certificate(self) -> None:
        """Read the certificate again, so that a renewed one takes effect."""
        certificate, key = self._files or self._issued_files()
        try:
            # A load that fails leaves its context with no key, so a spare one tries the files first.
            for context in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._tls):
                context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise SottovoceError(
                f"{certificate} and {key}: are not a certificate and its key. Give both as PEM files, "
                "the key without a password."
            ) from error

    def _issued_files(self) -> tuple[Path, Path]:
        """Return the hub's own certificate. It is kept while it serves, since browsers have accepted it."""
        path = self._folder / "staff-page.pem"
        if not self._still_serves(path):
            key = new_key()
            certificate = Authority.load(self._folder).issue_server(key, self._hosts, days=_CERTIFICATE_DAYS)
            write_atomically(path, certificate + key, private=True)
        return path, path

    def _still_serves(self, path: Path) -> bool:
        with suppress(OSError, ValueError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path)
            certificate = x509.load_pem_x509_certificate(path.read_bytes())
            names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            now = datetime.now(UTC)
            in_date = certificate.not_valid_before_utc < now < certificate.not_valid_after_utc - _RENEW_BEFORE
            return in_date and all(alternative_name(host) in names for host in self._hosts)
        return False
