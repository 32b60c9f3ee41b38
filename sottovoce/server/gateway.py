"""The only thing that listens beyond loopback: enrolment, offers, and a site's own calls to the SuperLink.

A caller's key is checked before its body is read. What is not listed here does not exist for it.
"""

import asyncio
import json
import socket
import ssl
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

import httpx
from flwr.proto.fleet_pb2 import DeactivateNodeRequest, PullMessagesResponse, PushMessagesRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.constant import OBJECT_PUSH_SESSION_TTL_SECONDS
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from google.protobuf.message import DecodeError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from sottovoce.net.pki.identity import UnprovenError, proven_key
from sottovoce.net.pki.invitations import InvitationRefusedError
from sottovoce.net.web import Throttle, web_server
from sottovoce.protocol import sites
from sottovoce.protocol.checkup import versions
from sottovoce.protocol.messages import site_keys
from sottovoce.server.announced_keys import AnnouncedKeys
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.link import Link
from sottovoce.server.presence import Presence
from sottovoce.server.roster import Member, Roster
from sottovoce.server.service import listener
from sottovoce.server.status import status_of, status_page
from sottovoce.server.study_queue import StudyQueue

_CALLS = frozenset(
    {
        *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
        *("pull-messages", "pull-object", "confirm-message-received", "push-messages", "push-object"),
    }
)
_KEYS_BYTES = 100_000
_SMALL_BODY = (16_384, 10)  # bytes and seconds
_LARGE_BODY = (sites.MAX_MESSAGE_BYTES, OBJECT_PUSH_SESSION_TTL_SECONDS)  # after that, Flower has given up
_HOLD_SECONDS, _GLANCE_SECONDS = 20, 0.03  # a SuperNode gives up on a call after 30 s
_ENROLMENTS_A_MINUTE = 10


class Gateway:
    """``app`` is what is served."""

    def __init__(self, link: Link) -> None:
        self._link, self._folder, self._roster = link, link.folder, Roster(link.folder)
        self._presence = Presence(link.folder.run)
        few = httpx.Limits(max_connections=2)  # with more at once, calls time out on its database's lock
        self._client = httpx.AsyncClient(
            base_url=link.url, verify=link.trust(), trust_env=False, timeout=25, limits=few
        )
        self._enrolments, self._refusals = Throttle(_ENROLMENTS_A_MINUTE, 60), Throttle(5, 3600)
        routes = [
            Route(sites.HELLO, self._hello),
            Route(sites.ENROL, self._enrol, methods=["POST"]),
            Route(sites.SITE, self._site),
            Route(sites.KEYS, self._keys, methods=["POST"]),
            Route(sites.WEIGHTS + "/{hash}", self._weights),
            Route(sites.FLEET + "/{call}", self._fleet, methods=["POST"]),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
        self.app.router.redirect_slashes = False

    async def _hello(self, request: Request) -> Response:
        return JSONResponse(versions() | {"time": time.time()})

    async def _enrol(self, request: Request) -> Response:
        if not self._enrolments.allows(_caller(request)):
            raise HTTPException(429, "There were too many attempts to join. Try again in a minute.")
        key, body = _key_of(request), await _body(request, *_SMALL_BODY)
        try:
            secret = str(json.loads(body)["secret"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise HTTPException(400, "The request is malformed.") from None
        try:
            return JSONResponse({"name": await run_in_threadpool(self._roster.enrol, secret, key)})
        except InvitationRefusedError as error:
            raise self._refused(request, 403, str(error)) from None

    async def _site(self, request: Request) -> Response:
        member, jobs = self._member(request), StudyQueue(self._folder).jobs()
        return JSONResponse({"name": member.name, "offers": [asdict(job.offer) for job in jobs if job.open]})

    async def _keys(self, request: Request) -> Response:
        member = self._member(request)
        body = await _body(request, _KEYS_BYTES, _SMALL_BODY[1])
        try:
            keys = site_keys(json.loads(body))
        except (ValueError, AttributeError, RecursionError):
            raise HTTPException(400, "The request is malformed.") from None
        await run_in_threadpool(AnnouncedKeys(self._folder).store, member, keys)
        return JSONResponse({})

    async def _weights(self, request: Request) -> Response:
        self._member(request)
        name = request.path_params["hash"]
        if not (sites.is_hash(name) and (self._folder.weights / name).is_file()):
            raise HTTPException(404, "There are no such weights.")
        return FileResponse(self._folder.weights / name)

    async def _fleet(self, request: Request) -> Response:
        if (call := request.path_params["call"]) not in _CALLS:
            raise HTTPException(404)
        member = self._member(request)
        body = await _body(request, *(_LARGE_BODY if call == "push-object" else _SMALL_BODY))
        try:
            answer = await self._served(request, member, call, body)
        except httpx.HTTPError:
            raise HTTPException(503, "The SuperLink is not up. Try again shortly.") from None
        return Response(answer.content, answer.status_code, media_type=answer.headers.get("content-type"))

    async def _served(self, request: Request, member: Member, call: str, body: bytes) -> httpx.Response:
        if call == "activate-node":
            await self._make_room(request, member)
        elif member.node is None:
            raise HTTPException(401, "The site has no node yet. Restart it.")
        elif call == "pull-messages":
            return await self._held_pull(request, member.node, body)
        else:
            self._presence.seen(member.node).set()
            if call == "push-messages" and not _is_own_reply(body, member.node):
                raise self._refused(
                    request, 400, f"{member.name} may send one reply of its own, and no more."
                )
        return await self._forward(request, call, body)

    async def _make_room(self, request: Request, member: Member) -> None:
        """Flower refuses a node that is back before its last heartbeat has run out, so sign it off."""
        key = _key_of(request)
        node, online = await run_in_threadpool(self._link.node_of, key)
        if online:
            await self._forward(
                request, "deactivate-node", DeactivateNodeRequest(node_id=node).SerializeToString()
            )
        await run_in_threadpool(self._roster.seat, key, node)
        await run_in_threadpool(
            self._folder.events.add, "connected", site=member.name, caller=_caller(request)
        )

    async def _held_pull(self, request: Request, node: int, body: bytes) -> httpx.Response:
        """Keep a node's question open until there is a message for it, so that it need not poll."""
        self._presence.seen(node).set()
        until, bell = time.monotonic() + _HOLD_SECONDS, self._presence.bell
        while True:
            rung, asked = bell.read(), time.time_ns()
            answer = await self._forward(request, "pull-messages", body)
            if answer.is_error or PullMessagesResponse.FromString(answer.content).messages_list:
                return answer
            self._presence.idle(node).set(asked)
            while bell.read() == rung and time.monotonic() < until:
                await asyncio.sleep(_GLANCE_SECONDS)
            if bell.read() == rung or await request.is_disconnected():
                return answer

    async def _forward(self, request: Request, call: str, body: bytes) -> httpx.Response:
        headers = [(name, value) for name, value in request.headers.raw if name.startswith(b"flwr-")]
        headers.append((b"content-type", PROTOBUF_MEDIA_TYPE.encode()))
        return await self._client.post(f"{sites.FLEET}/{call}", content=body, headers=headers)

    def _member(self, request: Request) -> Member:
        member = self._roster.holder(_key_of(request))
        if member is None:
            raise self._refused(request, 401, "This site's key is unknown. Ask for a new invitation.")
        if member.revoked:
            raise self._refused(request, 401, f"{member.name} was revoked. Ask for a new invitation.")
        return member

    def _refused(self, request: Request, status: int, reason: str) -> HTTPException:
        """Log a refusal, but not so many that a stranger could fill the disk."""
        if self._refusals.allows(f"{_caller(request)} {reason}"):
            self._folder.events.add("refused", caller=_caller(request), reason=reason)
        return HTTPException(status, reason)


def _caller(request: Request) -> str:
    return request.client.host if request.client else ""


def _key_of(request: Request) -> str:
    try:
        return proven_key(request.headers)
    except UnprovenError as error:
        raise HTTPException(401, str(error)) from None


async def _body(request: Request, most_bytes: int, seconds: float) -> bytes:
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or "transfer-encoding" in request.headers:
        raise HTTPException(411, "The request must state its length.")
    if int(length) > most_bytes:
        raise HTTPException(413, f"The request is larger than {most_bytes:,} bytes.")
    try:
        async with asyncio.timeout(seconds):
            return await request.body()
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "The request did not arrive whole.") from None


def _is_own_reply(body: bytes, node: int) -> bool:
    """The SuperLink would take a reply in another site's name, and even a request to another site."""
    try:
        pushed = PushMessagesRequest.FromString(body)
    except DecodeError:
        return False
    if len(pushed.messages_list) != 1 or len(pushed.message_object_trees) != 1:
        return False
    head = pushed.messages_list[0].metadata
    is_reply = head.src_node_id == node and bool(head.reply_to_message_id)
    return is_reply and _objects(pushed.message_object_trees[0]) <= sites.MAX_OBJECTS


def _objects(tree: ObjectTree) -> int:
    return 1 + sum(map(_objects, tree.children))


def _refusal(request: Request, error: Exception) -> Response:
    """Hang up too, so that the rest of an oversized body is never read."""
    status, detail = getattr(error, "status_code", 500), getattr(error, "detail", "")
    return JSONResponse({"error": detail}, status, headers={"connection": "close"})


_MOST_CONNECTIONS = 500
_UPKEEP_SECONDS = 3600


def serve(path: str, link_port: str, host: str, port: str, status_port: str) -> None:
    """Be the gateway. A signal ends it at once: it holds no state, and every site calls again."""
    folder = CoordinatorFolder(Path(path))
    folder.renew_if_due()
    server = partial(web_server, connections=_MOST_CONNECTIONS, log_level="error")
    gateway = server(Gateway(Link(folder, int(link_port))).app, ssl_certfile=folder.certificate)
    page = server(_status_app(folder))

    async def all_three(outer: socket.socket, inner: socket.socket) -> None:
        jobs = [gateway.serve([outer]), page.serve([inner]), _keep_certificate(folder, gateway.config.ssl)]
        done, _ = await asyncio.wait(map(asyncio.create_task, jobs), return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    asyncio.run(all_three(listener(host, int(port)), listener("127.0.0.1", int(status_port))))


def _status_app(folder: CoordinatorFolder) -> Starlette:
    def page(request: Request) -> Response:
        policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
        return HTMLResponse(status_page(status_of(folder)), headers={"content-security-policy": policy})

    # A page elsewhere could otherwise read this one, by pointing a name of its own at 127.0.0.1.
    local = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return Starlette(routes=[Route("/", page)], middleware=[local])


async def _keep_certificate(folder: CoordinatorFolder, context: ssl.SSLContext | None) -> None:
    """Renew it in time, and take up a new one without dropping a connection."""
    loaded, due = None, time.monotonic() + _UPKEEP_SECONDS
    while context:
        if time.monotonic() > due:
            folder.renew_if_due()
            due += _UPKEEP_SECONDS
        if loaded != (loaded := folder.certificate.stat().st_mtime_ns):
            context.load_cert_chain(folder.certificate)
        await asyncio.sleep(1)
