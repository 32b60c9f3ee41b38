"""Flower's SuperLink, on loopback alone, and the calls that only this machine may make to it."""

import os
import secrets
import sqlite3
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from flwr.common.constant import Status
from flwr.common.serde import run_from_proto
from flwr.proto import control_pb2 as control
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.fab_pb2 import Fab
from flwr.supercore import interceptors
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NodeStatus, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.run import Run
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity

from sottovoce.net.pki.certificates import Authority
from sottovoce.protocol.sites import sha256
from sottovoce.server.folder import CoordinatorFolder, issued
from sottovoce.storage.files import write_atomically

_LOOPBACK = "127.0.0.1"
_CERTIFICATE_DAYS = 3650  # it is made anew at each start, and nothing off this machine sees it


class LinkError(httpx.HTTPError):
    """The SuperLink answered, but did not do as asked. Like any failed call, it is worth another try."""


@dataclass(frozen=True)
class Link:
    """The SuperLink of a running coordinator."""

    folder: CoordinatorFolder
    port: int

    def __post_init__(self) -> None:
        """Flower's clients would send even a call on loopback through ``$HTTPS_PROXY``."""
        exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
        if _LOOPBACK not in exempt.split(","):
            os.environ["no_proxy"] = f"{_LOOPBACK},{exempt}"

    @property
    def url(self) -> str:
        """Where it listens."""
        return f"https://{_LOOPBACK}:{self.port}"

    @property
    def secret(self) -> Path:
        """The file without which nobody can take up a run."""
        return self.folder.run / "link.secret"

    def trust(self) -> ssl.SSLContext:
        """Return what tells it from anything else on its port."""
        return ssl.create_default_context(cafile=self.folder.authority)

    def node_of(self, key: str) -> tuple[int, bool]:
        """Return the node for a site's public key, registered if need be, and whether it counts as online."""
        with ControlHttpClient(self.url, verify=self.trust()) as client:
            for node in client.ListNodes(control.ListNodesRequest()).nodes_info:
                if node.public_key == key.encode():
                    return node.node_id, node.status == NodeStatus.ONLINE
            return client.RegisterNode(control.RegisterNodeRequest(public_key=key.encode())).node_id, False

    @contextmanager
    def run(self, app: bytes) -> Iterator[tuple[RuntimeHttpClient, Run]]:
        """Start a Flower run in place of any other, and be its ServerApp. ``app`` is never run here."""
        with self._runtime(interceptors.RuntimeTokenHttpInterceptor(self._token(app))) as client:
            given = client.PullTaskInput(runtime.PullTaskInputRequest())
            TaskIdentity.task_id, TaskIdentity.run_id = given.task_id, given.run.run_id
            TaskIdentity.node_id = given.context.node_id

            def beat() -> bool:
                with suppress(httpx.HTTPError):  # the run's own next call fails too, and is handled
                    client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())
                return True

            heart = HeartbeatSender(beat)
            heart.start()
            try:
                yield client, run_from_proto(given.run)
            finally:
                heart.stop()
                with suppress(httpx.HTTPError):
                    client.PushTaskOutput(runtime.PushTaskOutputRequest(sub_status="completed"))

    def _token(self, app: bytes) -> str:
        with ControlHttpClient(self.url, verify=self.trust()) as client:
            for run_id, run in client.ListRuns(control.ListRunsRequest()).run_dict.items():
                if run.status.status != Status.FINISHED:
                    client.StopRun(control.StopRunRequest(run_id=run_id))
            started = client.StartRun(control.StartRunRequest(fab=Fab(hash_str=sha256(app), content=app)))
        proof = interceptors.SuperExecAuthHttpInterceptor(
            master_secret=self.secret.read_bytes(),
            protected_methods={"/flwr.proto.Runtime/AcquireTask"},
        )
        with self._runtime(proof) as client:
            got = client.AcquireTask(runtime.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP]))
        if got.task.run_id != started.run_id or not got.token:
            raise LinkError("the SuperLink did not hand over the new run")
        return got.token

    def _runtime(self, proof: object) -> RuntimeHttpClient:
        version = interceptors.RuntimeVersionHttpInterceptor(component_name="sottovoce")
        return RuntimeHttpClient(self.url, verify=self.trust(), interceptors=[version, proof])  # type: ignore[list-item]


def _database() -> str:
    """Return where the SuperLink keeps its nodes and the messages in transit.

    Flower's SQL needs SQLite 3.35, and RHEL 9 has 3.34. There the state stays in memory. Nothing in it has
    to last, but each site's SuperNode then has to reconnect after the SuperLink restarts.
    """
    if sqlite3.sqlite_version_info < (3, 35):
        return FLWR_IN_MEMORY_DB_NAME
    return "sqlite:///superlink.sqlite"  # relative, since Flower puts a path in a URL unescaped


def serve(path: str, port: str) -> None:
    """Be the SuperLink. It starts no process, so a run that someone else submits executes nothing."""
    from flwr.superlink.cli import flower_superlink

    link = Link(folder := CoordinatorFolder(Path(path)), int(port))
    certificate = folder.run / "link.pem"
    write_atomically(
        certificate, issued(Authority.load(folder.path), [_LOOPBACK], _CERTIFICATE_DAYS), private=True
    )
    write_atomically(link.secret, secrets.token_hex(32).encode(), private=True)
    options = {
        "host": _LOOPBACK,
        "port": port,
        "ssl-ca-certfile": folder.authority,
        "ssl-certfile": certificate,
        "ssl-keyfile": certificate,
        "database": _database(),
        "isolation": "process",
        "superexec-auth-secret-file": link.secret,
    }
    switches = ["--enable-supernode-auth", "--disable-runtime-dependency-installation"]
    os.environ["FLWR_HOME"] = str(folder.run)
    os.chdir(folder.run)
    sys.argv = ["flower-superlink", *switches, *(f"--{name}={value}" for name, value in options.items())]
    flower_superlink()
