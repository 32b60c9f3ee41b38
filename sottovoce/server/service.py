"""What ``sottovoce server start`` runs, and what ``sottovoce doctor`` checks at a coordinator."""

import secrets
import socket
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from sottovoce.errors import SottovoceError
from sottovoce.net.pki.certificates import AUTHORITY_KEY
from sottovoce.net.supervision import Child, running, service_fault
from sottovoce.protocol.addresses import address
from sottovoce.protocol.checkup import Check, log_check, permission_check, route_checks
from sottovoce.server.folder import DATABASE, CoordinatorFolder
from sottovoce.storage.files import write_atomically

LOOPBACK = "127.0.0.1"


def listener(host: str, port: int) -> socket.socket:
    """Return a listening socket. With no host, it is on every address, IPv4 and IPv6."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        opened = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise SottovoceError(
            f"Cannot listen on {address(host or '*', port)} ({error.strerror}). End what has that port, or "
            "choose another with --listen, --port or --status-port."
        ) from error
    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small answer waits 40 ms
    return opened


def link_and_gateway(
    folder: CoordinatorFolder, link_socket: Path, *, host: str, port: int, status_port: int
) -> tuple[list[Child], str]:
    """Return the SuperLink and the gateway, which can listen, and the link to the status page."""
    with listener(host, port), listener(LOOPBACK, status_port):
        token = secrets.token_urlsafe(24)
        write_atomically(folder.status_token, token.encode(), private=True)
    children = [
        Child("SuperLink", "sottovoce.protocol.flower.superlink:serve", [link_socket, folder.run]),
        Child(
            "gateway", "sottovoce.server.serving:serve", [folder.path, link_socket, host, port, status_port]
        ),
    ]
    return children, f"http://{LOOPBACK}:{status_port}/{token}/"


def coordinator_checks(folder: CoordinatorFolder) -> Iterator[Check]:
    """Check the folder and the certificate, then call the gateway as a site would."""
    yield permission_check(
        folder.path, folder.path / AUTHORITY_KEY, folder.certificate, folder.path / DATABASE
    )
    yield log_check(folder.events.count)
    expiry = folder.expiry()
    if expiry > datetime.now(UTC):
        hosts, _ = folder.listed()
        yield Check("certificate", True, f"It is for {', '.join(hosts)}, until {expiry:%Y-%m-%d}.")
    else:
        yield Check("certificate", False, "It has expired or is damaged. Run sottovoce server renew.")
    service = running(folder.run)
    fault = service_fault(service) if service else "It is not running. Run sottovoce server start."
    yield Check("service", not fault, fault or "It is running.")
    if service:
        yield from (check for check in route_checks(folder.route()) if check.name != "clock")
