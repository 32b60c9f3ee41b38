"""The Unix sockets on which Flower's own services listen.

Flower's Control API has no login, so on a loopback port any local user could stop a run. A socket in a folder
that only its owner can enter is closed to them.
"""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

URL = "http://flower"  # the host is never looked up
_LONGEST_PARENT = 70  # a socket's whole path may have about 100 bytes
_CALL_SECONDS = 30


@contextmanager
def private_socket() -> Iterator[Path]:
    """Yield the path for a socket, in a temporary folder that no other user can enter."""
    parent = tempfile.gettempdir()
    if len(parent.encode()) > _LONGEST_PARENT:
        parent = "/tmp"
    with tempfile.TemporaryDirectory(prefix="sottovoce-", dir=parent) as folder:
        yield Path(folder) / "flower"


def listening(path: Path) -> socket.socket:
    """Listen at a path, in place of any process that has ended there."""
    path.unlink(missing_ok=True)
    return socket.create_server(str(path), family=socket.AF_UNIX)


def http_client(path: Path) -> httpx.Client:
    """Return a client whose every call goes to this socket."""
    return httpx.Client(transport=httpx.HTTPTransport(uds=str(path), verify=False), timeout=_CALL_SECONDS)
