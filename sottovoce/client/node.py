"""Flower's SuperNode, with its line to the coordinator made safe for a hospital.

The stock line downloads and opens the coordinator's app, follows redirects, takes answers of any size, and
reports how long the site computed. This one does none of that. It leans on Flower's insides, which is why
Flower's version is pinned.
"""

import logging
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import httpx
from flwr.proto import fab_pb2, fleet_pb2, message_pb2, run_pb2
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supernode import fleet_http_connection
from flwr.supernode.cli import flower_supernode
from flwr.supernode.fleet_http_client import FleetHttpClient

from sottovoce.client import SITE_LOG
from sottovoce.client.connection import RUN, read_connection
from sottovoce.net.pki.identity import openssh_key
from sottovoce.protocol.route import Route, reason_in
from sottovoce.protocol.sites import MAX_MESSAGE_BYTES, MAX_OBJECTS, empty_app, sha256
from sottovoce.storage.files import write_atomically

_RETRY_SECONDS = 2
_UPLOAD_SECONDS = 30  # for the runner to finish leaving a message


class _GuardedLine(FleetHttpClient):
    route: Route

    @classmethod
    def from_server_address(cls, *_: Any, interceptors: Sequence[Any], **__: Any) -> Self:  # type: ignore[override]
        return cls(interceptors)

    def __init__(self, interceptors: Sequence[Any]) -> None:
        super().__init__(f"https://{self.route.address}", interceptors=interceptors, verify=False)
        self._client.close()
        self._client = self.route.client()
        self._objects: dict[str, bytes] = {}
        self._news = ""

    def PullMessages(self, request: fleet_pb2.PullMessagesRequest) -> fleet_pb2.PullMessagesResponse:
        """Return only with a whole message, so that the SuperNode neither sleeps nor waits on half of one."""
        while True:
            started = time.monotonic()
            try:
                if (answer := super().PullMessages(request)).messages_list and self._fetched(request, answer):
                    return answer
            except httpx.HTTPError as error:
                if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 401:
                    raise
            time.sleep(max(0.0, started + _RETRY_SECONDS - time.monotonic()))

    def PullObject(self, request: message_pb2.PullObjectRequest) -> message_pb2.PullObjectResponse:
        content = self._objects.pop(request.object_id, b"")
        return message_pb2.PullObjectResponse(
            object_found=bool(content), object_available=True, object_content=content
        )

    def ConfirmMessageReceived(self, request: object) -> message_pb2.ConfirmMessageReceivedResponse:
        return message_pb2.ConfirmMessageReceivedResponse()  # it was confirmed when it was fetched

    def GetRun(self, request: run_pb2.GetRunRequest) -> run_pb2.GetRunResponse:
        """Every run is the empty app, with no settings. The coordinator is not even asked."""
        run = run_pb2.Run(run_id=request.run_id, fab_hash=sha256(empty_app()), series_id=1)
        run.primary_task_type = TaskType.SERVER_APP
        return run_pb2.GetRunResponse(run=run)

    def GetFab(self, request: fab_pb2.GetFabRequest) -> fab_pb2.GetFabResponse:
        return fab_pb2.GetFabResponse(fab=fab_pb2.Fab(hash_str=sha256(empty_app()), content=empty_app()))

    def PushMessages(self, request: fleet_pb2.PushMessagesRequest) -> fleet_pb2.PushMessagesResponse:
        del request.clientapp_runtime_list[:]  # it grows with the true number of participants
        return super().PushMessages(request)

    def _fetched(self, asked: fleet_pb2.PullMessagesRequest, answer: fleet_pb2.PullMessagesResponse) -> bool:
        node, head = asked.node, answer.messages_list[0].metadata
        parts = [part.object_id for tree in answer.message_object_trees for part in iterate_object_tree(tree)]
        if not 0 < len(parts) <= MAX_OBJECTS or head.reply_to_message_id:
            return False
        self._objects, until = {}, time.monotonic() + _UPLOAD_SECONDS
        for part in parts:
            request = message_pb2.PullObjectRequest(node=node, run_id=head.run_id, object_id=part)
            while not (pulled := super().PullObject(request)).object_available:
                if not pulled.object_found or time.monotonic() > until:
                    return False
                time.sleep(0.1)
            self._objects[part] = pulled.object_content
            if sum(map(len, self._objects.values())) > MAX_MESSAGE_BYTES:
                return False
        super().ConfirmMessageReceived(
            message_pb2.ConfirmMessageReceivedRequest(
                node=node, run_id=head.run_id, message_object_id=head.message_id
            )
        )
        return True

    def _unary_unary(self, **call: Any) -> Any:
        """Log each change in plain words. Flower gives up on any error that mentions TLS, so none does."""
        try:
            answer = super()._unary_unary(**call)
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.FORBIDDEN:  # that only means that a run has ended
                self._tell(f"The coordinator refused a call: {reason_in(error.response)}")
            raise
        except httpx.TransportError as error:
            self._tell(str(self.route.explained(error)))
            raise httpx.ConnectError("no connection") from None
        self._tell(f"Connected to {self.route.address}.")
        return answer

    def _tell(self, news: str) -> None:
        if news != self._news:
            SITE_LOG.info("%s", news)
        self._news = news


def serve(path: str, port: str, secret: str) -> None:
    """Be the SuperNode. It starts no process of its own: the worker fetches messages from it on loopback."""
    connection, run = read_connection(Path(path)), Path(path) / RUN
    write_atomically(run / "node.key", openssh_key(connection.key), private=True)
    write_atomically(run / "authority.crt", connection.route.authority.encode())
    _GuardedLine.route = connection.route
    fleet_http_connection.FleetHttpClient = _GuardedLine  # type: ignore[misc, assignment]
    options = {
        "superlink": connection.route.address,
        "root-certificates": run / "authority.crt",
        "auth-supernode-private-key": run / "node.key",
        "isolation": "process",
        "superexec-auth-secret-file": secret,
        "host": "127.0.0.1",
        "port": port,
    }
    os.environ["FLWR_HOME"] = str(run)
    sys.argv = ["flower-supernode", *(f"--{name}={value}" for name, value in options.items())]
    logging.getLogger("uvicorn.error").addFilter(lambda record: record.levelno > logging.INFO)
    flower_supernode()
