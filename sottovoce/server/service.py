"""What ``sottovoce server start`` runs, and what ``sottovoce doctor`` checks at a coordinator."""

import socket
from collections.abc import Iterator
from datetime import UTC, datetime

from sottovoce.errors import SottovoceError
from sottovoce.net.pki.certificates import AUTHORITY_KEY
from sottovoce.net.supervision import Child, running, service_fault
from sottovoce.protocol.addresses import address
from sottovoce.protocol.checkup import Check, log_check, permission_check, route_checks
from sottovoce.server.folder import DATABASE, CoordinatorFolder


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
    folder: CoordinatorFolder, *, link_port: int, host: str, port: int, status_port: int
) -> list[Child]:
    """Return the SuperLink and the gateway, once it is clear that the gateway can listen."""
    with listener(host, port), listener("127.0.0.1", status_port):
        return [
            Child("SuperLink", "sottovoce.server.link:serve", [folder.path, link_port]),
            Child(
                "gateway",
                "sottovoce.server.gateway:serve",
                [folder.path, link_port, host, port, status_port],
            ),
        ]


def coordinator_checks(folder: CoordinatorFolder) -> Iterator[Check]:
    """Check the folder and the certificate, then call the gateway as a site would."""
    yield permission_check(
        folder.path, folder.path / AUTHORITY_KEY, folder.certificate, folder.path / DATABASE
    )
    yield log_check(folder.events.count)
    valid = (expiry := folder.expiry()) > datetime.now(UTC)
    good = f"It is for {', '.join(folder.listed()[0])}, until {expiry:%Y-%m-%d}."
    yield Check(
        "certificate", valid, good if valid else "It has expired or is damaged. Run sottovoce server renew."
    )
    service = running(folder.run)
    fault = service_fault(service) if service else "It is not running. Run sottovoce server start."
    yield Check("service", not fault, fault or "It is running.")
    if service:
        yield from (check for check in route_checks(folder.route()) if check.name != "clock")
