"""Flower's SuperNode, with its connection to the coordinator made safe for a hospital.

The stock connection downloads and opens the coordinator's app, follows redirects, takes answers of any size,
and reports how long the site computed. This one does none of that.
"""

import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx
import uvicorn
from flwr.proto import fab_pb2, fleet_pb2, message_pb2, run_pb2
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supernode import fleet_http_connection, start_client_internal
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.main import create_app
from flwr.supernode.nodestate import NodeStateFactory

from sottovoce.net.pki.identity import private_key
from sottovoce.protocol.flower.empty_app import empty_app
from sottovoce.protocol.flower.presence import Stamp, message_arrived
from sottovoce.protocol.flower.sockets import listening
from sottovoce.protocol.route import Route, RouteError, reason_in
from sottovoce.protocol.sites import HELLO, MAX_MESSAGE_BYTES, MAX_OBJECTS, sha256

_RETRY_SECONDS = 2
_UPLOAD_SECONDS = 30  # for the runner to finish leaving a message
_REPLY_POLL_SECONDS = 0.02


class _GuardedClient(FleetHttpClient):
    """The SuperNode's calls to the gateway.

    Args:
        arrived: Set whenever there is a message for the worker.
        tell: Hears, in plain words, of each change in the connection.
    """

    def __init__(
        self, route: Route, interceptors: Sequence[Any], arrived: Stamp, tell: Callable[[str], None]
    ) -> None:
        super().__init__(f"https://{route.address}", interceptors=interceptors, verify=False)
        self._client.close()
        self._client = route.client()
        self._route = route
        self._arrived = arrived
        self._tell = tell
        self._last_told = ""
        self._objects: dict[str, bytes] = {}

    def PullMessages(self, request: fleet_pb2.PullMessagesRequest) -> fleet_pb2.PullMessagesResponse:
        """Return only with a whole message, so that the SuperNode neither sleeps nor waits on half of one."""
        while True:
            started = time.monotonic()
            try:
                answer = super().PullMessages(request)
                if answer.messages_list and self._fetch_objects(request, answer):
                    return answer
            except httpx.HTTPStatusError as error:
                if error.response.status_code == httpx.codes.UNAUTHORIZED:
                    raise
            except httpx.HTTPError:
                pass
            time.sleep(max(0.0, started + _RETRY_SECONDS - time.monotonic()))

    def PullObject(self, request: message_pb2.PullObjectRequest) -> message_pb2.PullObjectResponse:
        """Hand over an object that was fetched with its message."""
        content = self._objects.pop(request.object_id, b"")
        return message_pb2.PullObjectResponse(
            object_found=bool(content), object_available=True, object_content=content
        )

    def ConfirmMessageReceived(self, request: object) -> message_pb2.ConfirmMessageReceivedResponse:
        """Wake the worker. The coordinator had its confirmation when the message was fetched."""
        self._arrived.set()
        return message_pb2.ConfirmMessageReceivedResponse()

    def GetRun(self, request: run_pb2.GetRunRequest) -> run_pb2.GetRunResponse:
        """Describe every run as the empty app with no settings, without asking the coordinator."""
        run = run_pb2.Run(run_id=request.run_id, fab_hash=sha256(empty_app()), series_id=1)
        run.primary_task_type = TaskType.SERVER_APP
        return run_pb2.GetRunResponse(run=run)

    def GetFab(self, request: fab_pb2.GetFabRequest) -> fab_pb2.GetFabResponse:
        """Return the empty app, without asking the coordinator."""
        return fab_pb2.GetFabResponse(fab=fab_pb2.Fab(hash_str=sha256(empty_app()), content=empty_app()))

    def PushMessages(self, request: fleet_pb2.PushMessagesRequest) -> fleet_pb2.PushMessagesResponse:
        """Send a reply without the time that it took."""
        del request.clientapp_runtime_list[:]
        return super().PushMessages(request)

    def _fetch_objects(
        self, request: fleet_pb2.PullMessagesRequest, answer: fleet_pb2.PullMessagesResponse
    ) -> bool:
        """Fetch all of a message, and say whether it came whole and within the limits."""
        metadata = answer.messages_list[0].metadata
        parts = [part.object_id for tree in answer.message_object_trees for part in iterate_object_tree(tree)]
        if not 0 < len(parts) <= MAX_OBJECTS or metadata.reply_to_message_id:
            return False
        self._objects = {}
        deadline = time.monotonic() + _UPLOAD_SECONDS
        for part in parts:
            wanted = message_pb2.PullObjectRequest(node=request.node, run_id=metadata.run_id, object_id=part)
            while not (pulled := super().PullObject(wanted)).object_available:
                if not pulled.object_found or time.monotonic() > deadline:
                    return False
                time.sleep(0.1)
            self._objects[part] = pulled.object_content
            if sum(map(len, self._objects.values())) > MAX_MESSAGE_BYTES:
                return False
        super().ConfirmMessageReceived(
            message_pb2.ConfirmMessageReceivedRequest(
                node=request.node, run_id=metadata.run_id, message_object_id=metadata.message_id
            )
        )
        return True

    def _unary_unary(self, **call: Any) -> Any:
        """Make one call. Flower gives up on any error that mentions TLS, so none that is raised does."""
        try:
            if call["path"].endswith("/activate-node"):
                self._client.get(HELLO)  # so that a coordinator of another release never sees the node online
            answer = super()._unary_unary(**call)
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.FORBIDDEN:  # that only means that a run has ended
                self._tell_once(f"The coordinator refused a call: {reason_in(error.response)}")
            raise
        except (httpx.TransportError, RouteError) as error:
            explained = error if isinstance(error, RouteError) else self._route.explained(error)
            self._tell_once(str(explained))
            raise httpx.ConnectError("no connection") from None
        self._tell_once(f"Connected to {self._route.address}.")
        return answer

    def _tell_once(self, news: str) -> None:
        if news != self._last_told:
            self._tell(news)
        self._last_told = news


def run_supernode(route: Route, key: bytes, socket: Path, tell: Callable[[str], None]) -> None:
    """Be a site's SuperNode. It starts no process: the worker fetches its messages through ``socket``."""

    def guarded_client(*_: Any, interceptors: Sequence[Any]) -> _GuardedClient:
        return _GuardedClient(route, interceptors, message_arrived(socket), tell)

    fleet_http_connection.FleetHttpClient.from_server_address = guarded_client  # type: ignore[assignment, method-assign]
    # Flower looks for the worker's reply only every half second, which would be most of a round.
    start_client_internal.time = SimpleNamespace(sleep=lambda _: time.sleep(_REPLY_POLL_SECONDS))  # type: ignore[assignment]

    state = NodeStateFactory(objectstore_factory=ObjectStoreFactory())
    server = uvicorn.Server(uvicorn.Config(create_app(state_factory=state), log_level="error"))
    threading.Thread(target=server.run, args=([listening(socket)],), daemon=True).start()
    private = private_key(key)
    start_client_internal.start_client_internal(
        state_factory=state,
        server_address=route.address,
        root_certificates=route.authority.encode(),
        insecure=False,
        authentication_keys=(private, private.public_key()),
        node_config={},
        isolation="process",
    )
