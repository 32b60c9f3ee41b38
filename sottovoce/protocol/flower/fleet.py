"""Flower's Fleet API as the gateway passes it on: a site's own calls to the SuperLink, and no others."""

import asyncio
import time
from collections.abc import Mapping

import httpx
from flwr.proto.fleet_pb2 import DeactivateNodeRequest, PullMessagesResponse, PushMessagesRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.constant import OBJECT_PUSH_SESSION_TTL_SECONDS
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from google.protobuf.message import DecodeError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from sottovoce.protocol.flower.presence import Presence
from sottovoce.protocol.flower.sockets import URL
from sottovoce.protocol.flower.superlink import SuperLink
from sottovoce.protocol.sites import FLEET, MAX_OBJECTS

ACTIVATE = "activate-node"
UPLOAD = "push-object"
UPLOAD_SECONDS = OBJECT_PUSH_SESSION_TTL_SECONDS  # after that, Flower has given up on it
CALLS = frozenset(
    {
        ACTIVATE,
        "deactivate-node",
        "send-node-heartbeat",
        "get-run",
        "get-fab",
        "pull-messages",
        "pull-object",
        "confirm-message-received",
        "push-messages",
        UPLOAD,
    }
)
_HOLD_SECONDS = 20  # a SuperNode gives up on a call after 30 s
_CALL_SECONDS = 25
_POLL_SECONDS = 0.03


class ForgedReplyError(Exception):
    """A site pushed something other than one reply of its own."""


class FleetProxy:
    """Passes on the calls of sites whose keys have been checked.

    Each method raises ``httpx.HTTPError`` if the SuperLink is not up.
    """

    def __init__(self, link: SuperLink, presence: Presence) -> None:
        self._link = link
        self._presence = presence
        transport = httpx.AsyncHTTPTransport(uds=str(link.socket), verify=False)
        self._client = httpx.AsyncClient(base_url=URL, transport=transport, timeout=_CALL_SECONDS)

    async def activate(self, request: Request, key: str, body: bytes) -> tuple[int, httpx.Response]:
        """Bring the node of a site's key online. Return that node, and the SuperLink's answer."""
        node, is_online = await run_in_threadpool(self._link.node_of, key)
        if is_online:  # Flower refuses a node that is back before its last heartbeat has run out
            sign_off = DeactivateNodeRequest(node_id=node).SerializeToString()
            await self._forward(request.headers, "deactivate-node", sign_off)
        return node, await self._forward(request.headers, ACTIVATE, body)

    async def call(self, request: Request, node: int, name: str, body: bytes) -> httpx.Response:
        """Pass on any other of ``CALLS``, and note that the node was there."""
        if name == "pull-messages":
            return await self._held_pull(request, node, body)
        if name == "push-messages" and not _is_own_reply(body, node):
            raise ForgedReplyError
        answer = await self._forward_for(node, request, name, body)
        if name == "deactivate-node":
            self._presence.signed_off(node).set()
        return answer

    async def _held_pull(self, request: Request, node: int, body: bytes) -> httpx.Response:
        """Keep a node's call open until there is a message for it, so that it need not poll."""
        until = time.monotonic() + _HOLD_SECONDS
        messages_left = self._presence.messages_left
        while True:
            last_left = messages_left.read()
            asked = time.time_ns()
            answer = await self._forward_for(node, request, "pull-messages", body)
            if answer.is_error or PullMessagesResponse.FromString(answer.content).messages_list:
                return answer
            self._presence.idle(node).set(asked)
            while messages_left.read() == last_left and time.monotonic() < until:
                await asyncio.sleep(_POLL_SECONDS)
            if messages_left.read() == last_left or await request.is_disconnected():
                return answer

    async def _forward_for(self, node: int, request: Request, name: str, body: bytes) -> httpx.Response:
        answer = await self._forward(request.headers, name, body)
        if answer.is_success:
            self._presence.seen(node).set()
        return answer

    async def _forward(self, given: Mapping[str, str], name: str, body: bytes) -> httpx.Response:
        headers = {key.encode(): value.encode() for key, value in given.items() if key.startswith("flwr-")}
        headers[b"content-type"] = PROTOBUF_MEDIA_TYPE.encode()
        return await self._client.post(f"{FLEET}/{name}", content=body, headers=headers)


def _is_own_reply(body: bytes, node: int) -> bool:
    """The SuperLink would take a reply in another site's name, and even a request to another site."""
    try:
        pushed = PushMessagesRequest.FromString(body)
    except DecodeError:
        return False
    if len(pushed.messages_list) != 1 or len(pushed.message_object_trees) != 1:
        return False
    metadata = pushed.messages_list[0].metadata
    is_reply = metadata.src_node_id == node and bool(metadata.reply_to_message_id)
    return is_reply and _count_objects(pushed.message_object_trees[0]) <= MAX_OBJECTS


def _count_objects(tree: ObjectTree) -> int:
    return 1 + sum(map(_count_objects, tree.children))
