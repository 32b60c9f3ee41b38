"""Flower's SuperLink, and the calls that only the coordinator's own processes may make to it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import uvicorn
from flwr.common.constant import Status
from flwr.common.serde import run_from_proto
from flwr.proto import control_pb2 as control
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NodeStatus, TaskType
from flwr.supercore.run import Run
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity

from sottovoce.protocol.flower.clients import control_client, heartbeats, runtime_client
from sottovoce.protocol.flower.presence import Presence
from sottovoce.protocol.flower.sockets import listening
from sottovoce.protocol.sites import sha256


class SuperLinkError(httpx.HTTPError):
    """The SuperLink answered, but did not do as asked. Like any failed call, it is worth another try."""


@dataclass(frozen=True)
class SuperLink:
    """The SuperLink of a running coordinator."""

    socket: Path

    def node_of(self, key: str) -> tuple[int, bool]:
        """Return the node for a site's public key, registered if need be, and whether it counts as online."""
        with control_client(self.socket) as client:
            for node in client.ListNodes(control.ListNodesRequest()).nodes_info:
                if node.public_key == key.encode():
                    return node.node_id, node.status == NodeStatus.ONLINE
            registered = client.RegisterNode(control.RegisterNodeRequest(public_key=key.encode()))
            return registered.node_id, False

    @contextmanager
    def run(self, app: bytes) -> Iterator[tuple[RuntimeHttpClient, Run]]:
        """Start a Flower run in place of any other, and be its ServerApp. ``app`` is never run here."""
        with runtime_client(self.socket, self._start_run(app)) as client:
            given = client.PullTaskInput(runtime.PullTaskInputRequest())
            TaskIdentity.task_id = given.task_id
            TaskIdentity.run_id = given.run.run_id
            TaskIdentity.node_id = given.context.node_id
            try:
                with heartbeats(client):
                    yield client, run_from_proto(given.run)
            finally:
                with suppress(httpx.HTTPError):
                    client.PushTaskOutput(runtime.PushTaskOutputRequest(sub_status="completed"))

    def _start_run(self, app: bytes) -> str:
        """Stop every run, start a new one, and return the token of its ServerApp."""
        with control_client(self.socket) as client:
            for run_id, run in client.ListRuns(control.ListRunsRequest()).run_dict.items():
                if run.status.status != Status.FINISHED:
                    client.StopRun(control.StopRunRequest(run_id=run_id))
            started = client.StartRun(control.StartRunRequest(fab=Fab(hash_str=sha256(app), content=app)))
        with runtime_client(self.socket) as executor:
            request = runtime.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
            acquired = executor.AcquireTask(request)
        if acquired.task.run_id != started.run_id or not acquired.token:
            raise SuperLinkError("the SuperLink did not hand over the new run")
        return acquired.token


def serve(socket: str, folder: str) -> None:
    """Be the SuperLink of the coordinator whose ``run`` folder this is.

    It starts no process, so no run executes anything. It keeps its state in memory, since nothing in it has
    to last, and Flower's SQL would cost more than all the rest of a round.
    """
    from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
    from flwr.superlink.main import create_app

    os.environ["FLWR_HOME"] = folder
    Presence(Path(folder)).restarted.set()
    sys.argv = [
        "flower-superlink",
        "--insecure",  # the gateway ends TLS
        f"--database={FLWR_IN_MEMORY_DB_NAME}",
        "--isolation=process",
        "--disable-runtime-dependency-installation",
    ]
    # Flower's command line allows this only with TLS of its own.
    config = replace(_parse_superlink_lifespan_config(), enable_supernode_auth=True)
    server = uvicorn.Server(uvicorn.Config(create_app(config, SuperLinkLifespan), log_level="error"))
    server.run([listening(Path(socket))])
