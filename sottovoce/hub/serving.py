"""Runs the hub: the devices' port, the enrolment port, the staff pages, the alerts and the upkeep."""

import asyncio
import resource
import signal
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.hub.alerts import Dispatcher
from sottovoce.hub.database import Address, Hub
from sottovoce.hub.health import StorageMonitor
from sottovoce.hub.repository import Repository
from sottovoce.hub.service import Service, scrubbed
from sottovoce.hub.wearers import drop_old_records
from sottovoce.hub.web.app import StaffApp
from sottovoce.hub.web.server import StaffServer, pages_host
from sottovoce.net.pki.certificates import Authority, new_key
from sottovoce.protocol.addresses import address
from sottovoce.protocol.device_calls import MAX_MESSAGE_BYTES, grpc

_POLL_SECONDS = 0.2
_UPKEEP_SECONDS = 3600
_SCRUB_AGAIN_SECONDS = 10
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
    storage = StorageMonitor(hub.folder, log)
    service = Service(hub, storage, log)
    wanted = hub.address
    authority = Authority.load(hub.folder)
    key = new_key()
    identity = [(key, authority.issue_server(key, [wanted.host], days=_SERVER_DAYS))]
    mutual = grpc.ssl_server_credentials(identity, authority.certificate, require_client_auth=True)
    one_way = grpc.ssl_server_credentials(identity)
    async with AsyncExitStack() as stack:
        devices = await _start(stack, service.device_handlers(), on.devices, wanted.devices, mutual)
        enrolment = await _start(stack, service.enrolment_handlers(), on.devices, wanted.enrolment, one_way)
        listener = stack.enter_context(_listener(on.staff, wanted.staff))
        staff_host = pages_host(wanted.host, on.staff, own_certificate=on.staff_files is not None)
        bound = Address(wanted.host, devices, enrolment, listener.getsockname()[1], staff_host)
        app = StaffApp(hub.folder, storage, log).routes
        staff = await stack.enter_async_context(StaffServer(app, listener, hub.folder, bound, on.staff_files))
        if bound != wanted:
            hub.set_address(bound)
        alerts = Dispatcher(hub, storage, log)
        stack.callback(storage.reset)
        stack.callback(_noting_failure(storage)(alerts.close))
        stack.callback(asyncio.create_task(_finish_erasures(hub)).cancel)
        ready(bound)
        due = time.monotonic() + _UPKEEP_SECONDS
        while not stop.is_set():
            if time.monotonic() > due:
                due = time.monotonic() + _UPKEEP_SECONDS
                _upkeep(hub, log, staff.load_certificate)
            with _noting_failure(storage):
                service.notice_changes()
                storage.check(hub)
            with _noting_failure(storage):
                urgent, service.flag_up = service.flag_up, False
                alerts.step(urgent=urgent)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _POLL_SECONDS)


async def _finish_erasures(hub: Hub) -> None:
    """Keep trying to scrub the files after an erasure that a reader held up."""
    while True:
        await asyncio.sleep(_SCRUB_AGAIN_SECONDS)
        with suppress(sqlite3.Error):
            if hub.needs_scrub:
                await scrubbed(hub.folder)


@contextmanager
def _noting_failure(storage: StorageMonitor) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        storage.failed(error)


def _upkeep(hub: Hub, log: Callable[[str], None], *more: Callable[[], None]) -> None:
    """Do the hourly chores. One that fails is only logged, since flags must still get through."""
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


async def _start(stack: AsyncExitStack, handlers: list[Any], host: str, port: int, credentials: Any) -> int:
    server = grpc.aio.server(handlers=handlers, options=_OPTIONS)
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
