"""The process that keeps a site's connection to its coordinator."""

import os
from functools import partial
from pathlib import Path

from sottovoce.client import SITE_LOG
from sottovoce.client.connection import RUN, read_connection
from sottovoce.protocol.flower.supernode import run_supernode


def serve(site: str, socket: str) -> None:
    """Be a site's SuperNode."""
    connection = read_connection(Path(site))
    os.environ["FLWR_HOME"] = str(Path(site) / RUN)
    run_supernode(connection.route, connection.key, Path(socket), partial(SITE_LOG.info, "%s"))
