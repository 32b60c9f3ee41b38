"""Flower's SuperNode as it comes, which runs whatever app the coordinator ships. For synthetic data only."""

import os
import subprocess
import sys
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from flwr.cli.build import build_fab_from_files

from examples.deployment import LocalDeployment
from sottovoce.client.connection import read_connection
from sottovoce.net.pki.identity import private_key
from sottovoce.net.supervision import free_port
from sottovoce.protocol.versions import RELEASE_HEADER, this_release

_PROJECT = b"""\
[project]
name = "shipped"
version = "1.0.0"
[tool.flwr.app]
publisher = "sottovoce"
[tool.flwr.app.components]
serverapp = "shipped:server"
clientapp = "shipped:client"
"""
# The gateway refuses any caller that does not name its release, so that header is the one addition.
_HEADERS = {RELEASE_HEADER: this_release()}
_SUPERNODE = f"""\
from functools import partialmethod
import httpx
from flwr.supernode.cli import flower_supernode
httpx.Client.__init__ = partialmethod(httpx.Client.__init__, headers={_HEADERS!r})
flower_supernode()
"""


def shipped_app(code: str) -> bytes:
    """Return a Flower app of one module, whose ClientApp is named ``client``."""
    return build_fab_from_files({"pyproject.toml": _PROJECT, "shipped.py": code.encode()})[0]


def start_stock_node(deployment: LocalDeployment, site: str, **environment: str) -> subprocess.Popen[bytes]:
    """Start a stock SuperNode with the key of a site that has joined."""
    connection = read_connection(deployment.root / site)
    home = deployment.root / f"{site}-flower"
    home.mkdir()
    key = private_key(connection.key).private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    (home / "key").write_bytes(key)
    (home / "authority").write_text(connection.route.authority)
    command = [
        sys.executable,
        "-c",
        _SUPERNODE,
        f"--superlink={connection.route.address}",
        f"--root-certificates={home / 'authority'}",
        f"--auth-supernode-private-key={home / 'key'}",
        "--host=127.0.0.1",
        f"--port={free_port()}",
    ]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = deployment.environment | {"PATH": path, "FLWR_HOME": str(home)} | environment
    with (deployment.root / f"{site}.log").open("ab") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)
