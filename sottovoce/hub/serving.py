"""Runs the hub: the devices' port, the enrolment port, the staff pages, the alerts and the upkeep."""

import asyncio
import resource
import signal
import socket
import sqlite3
import ssl
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Self

from sottovoce.errors import SottovoceError
from sottovoce.hub.alerts import Dispatcher
from sottovoce.hub.fleet import drop_old_records
from sottovoce.hub.repository import Repository
from sottovoce.hub.service import Service
from sottovoce.hub.staff import staff_app
from sottovoce.hub.store import Address, Hub
from sottovoce.net.pki.certificates import Authority, new_key
from sottovoce.net.web import web_server
from sottovoce.protocol.addresses import address
from sottovoce.protocol.device_calls import MAX_MESSAGE_BYTES, grpc
from sottovoce.storage.files import write_atomically

_POLL_SECONDS = 0.2
_UPKEEP_SECONDS = 3600
_SERVER_DAYS = 3650  # its key is made at each start, and is never written down
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second hub would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_concurrent_streams", 8),
    ("grpc.server_handshake_timeout_ms", 30_000),
    ("grpc.max_connection_idle_ms", 300_000),
]


@dataclass(frozen=True, kw_only=True)
class Interfaces:
    """The interfaces to listen on, and the staff page's own certificate and key if it has them."""

    devices: str
    staff: str
    staff_files: tuple[Path, Path] | None = None


def serve(hub: Hub, on: Interfaces, ready: Callable[[Address], None], log: Callable[[str], None]) -> None:
    """Serve until interrupted or terminated."""

    async def until_signalled() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await serve_until(stop, hub, on, ready, log)

    with suppress(ValueError, OSError):  # a device that updates has two connections, and 1,024 files is usual
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(until_signalled())


async def serve_until(
    stop: asyncio.Event,
    hub: Hub,
    on: Interfaces,
    ready: Callable[[Address], None],
    log: Callable[[str], None],
) -> None:
    """Serve until ``stop`` is set."""
    for warning in hub.verify():
        log(f"Warning: {warning}")
    _upkeep(hub, log)
    service, wanted, authority, key = Service(hub, log), hub.address, Authority.load(hub.folder), new_key()
    identity = [(key, authority.issue_server(key, [wanted.host], days=_SERVER_DAYS))]
    mutual = grpc.ssl_server_credentials(identity, authority.certificate, require_client_auth=True)
    one_way = grpc.ssl_server_credentials(identity)
    async with AsyncExitStack() as stack:
        devices = await _start(stack, service.device_handler(), on.devices, wanted.devices, mutual)
        enrolment = await _start(stack, service.enrolment_handler(), on.devices, wanted.enrolment, one_way)
        listener = stack.enter_context(_listener(on.staff, wanted.staff))
        staff = await stack.enter_async_context(StaffServer(hub, listener, on.staff_files, log))
        hub.settle_at(replace(wanted, devices=devices, enrolment=enrolment, staff=listener.getsockname()[1]))
        alerts, fault = Dispatcher(hub, log), None
        stack.callback(alerts.close)
        ready(hub.address)
        due = time.monotonic() + _UPKEEP_SECONDS
        while not stop.is_set():
            if time.monotonic() > due:
                due = time.monotonic() + _UPKEEP_SECONDS
                _upkeep(hub, log, staff.renew_certificate)
            service.notice_changes()
            try:
                alerts.step()
            except sqlite3.Error as error:
                if fault != (fault := str(error)):
                    log(f"Warning: alerts wait, because the database failed ({error}). Check the free space.")
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _POLL_SECONDS)


def _upkeep(hub: Hub, log: Callable[[str], None], *more: Callable[[], None]) -> None:
    """A chore that fails is reported, and tried again in an hour: flags must still get through."""
    repository = Repository(hub)

    def stamp() -> None:
        with hub.changing():
            if repository.stamp_is_due():
                repository.stamp()

    for chore in (stamp, lambda: drop_old_records(hub, time.time()), *more):
        try:
            chore()
        except (SottovoceError, OSError, sqlite3.OperationalError) as error:
            log(f"Warning: {error}")
    for warning in repository.warnings():
        log(f"Warning: {warning}")


async def _start(stack: AsyncExitStack, handler: Any, host: str, port: int, credentials: Any) -> int:
    server = grpc.aio.server(handlers=[handler], options=_OPTIONS)
    try:
        bound = server.add_secure_port(address(host, port), credentials)
    except RuntimeError as error:
        raise _taken(host, port) from error
    await server.start()
    stack.push_async_callback(server.stop, None)
    return bound


def _listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise _taken(host, port) from error


def _taken(host: str, port: int) -> SottovoceError:
    return SottovoceError(
        f"Cannot listen on {address(host, port)}. Check that the hub is not already running, "
        "and that the address is this machine's."
    )


_MOST_CONNECTIONS = 200
_CERTIFICATE_DAYS = 90  # browsers refuse long ones, so the upkeep renews it


class StaffServer:
    """Uses the clinic's certificate and key if given, or else one from the hub's own authority."""

    def __init__(
        self, hub: Hub, listener: socket.socket, files: tuple[Path, Path] | None, log: Callable[[str], None]
    ) -> None:
        self._hub, self._listener, self._files = hub, listener, files
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.renew_certificate()
        self._server = web_server(
            staff_app(hub.folder, log),
            connections=_MOST_CONNECTIONS,
            log_config=None,
            timeout_graceful_shutdown=1,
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
        certificate, key = self._files or self._issued_files()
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

    def _issued_files(self) -> tuple[Path, Path]:
        key, path = new_key(), self._hub.folder / "staff-page.pem"
        hosts = list(dict.fromkeys([self._hub.address.host, "localhost", "127.0.0.1"]))
        certificate = Authority.load(self._hub.folder).issue_server(key, hosts, days=_CERTIFICATE_DAYS)
        write_atomically(path, certificate + key, private=True)
        return path, path
