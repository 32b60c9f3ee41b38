"""The only thing that listens beyond loopback: enrolment, offers, and a site's own calls to the SuperLink.

A caller's key is checked before its body is read. What is not listed here does not exist for it.
"""

import asyncio
import json
import time
from dataclasses import asdict
from importlib.metadata import version

import httpx
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from sottovoce import __version__
from sottovoce.net.pki.identity import UnprovenError, proven_key
from sottovoce.net.pki.invitations import InvitationRefusedError
from sottovoce.net.web import Throttle
from sottovoce.protocol import sites
from sottovoce.protocol.announcements import MAX_ANNOUNCEMENT_BYTES, Announcement
from sottovoce.protocol.flower import fleet
from sottovoce.protocol.flower.presence import Presence
from sottovoce.protocol.flower.superlink import SuperLink
from sottovoce.protocol.versions import PROTOCOL, RELEASE_HEADER, release_named, release_refusal, this_release
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.registry import Member, SiteRegistry
from sottovoce.server.site_states import SiteStates
from sottovoce.server.study_queue import StudyQueue

_BODY_BYTES = 16_384
_BODY_SECONDS = 10
_ENROLMENTS_A_MINUTE = 10
_REFUSALS_LOGGED_AN_HOUR = 5
_MALFORMED = "The request is malformed."


class Gateway:
    """``app`` is what is served."""

    def __init__(self, folder: CoordinatorFolder, link: SuperLink) -> None:
        self._folder = folder
        self._registry = SiteRegistry(folder)
        self._states = SiteStates(folder)
        self._fleet_proxy = fleet.FleetProxy(link, Presence(folder.run))
        self._enrolments = Throttle(_ENROLMENTS_A_MINUTE, 60)
        self._logged_refusals = Throttle(_REFUSALS_LOGGED_AN_HOUR, 3600)
        routes = [
            Route(sites.HELLO, self._hello),
            Route(sites.ENROL, self._enrol, methods=["POST"]),
            Route(sites.SITE, self._site),
            Route(sites.ANNOUNCEMENT, self._announcement, methods=["POST"]),
            Route(sites.WEIGHTS + "/{hash}", self._weights),
            Route(sites.FLEET + "/{call}", self._fleet, methods=["POST"]),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
        self.app.router.redirect_slashes = False

    async def _hello(self, request: Request) -> Response:
        versions = {"protocol": PROTOCOL, "sottovoce": __version__, "flower": version("flwr")}
        return JSONResponse(versions | {"time": time.time()})

    async def _enrol(self, request: Request) -> Response:
        if not self._enrolments.allows(_caller(request)):
            raise HTTPException(429, "There were too many attempts to join. Try again in a minute.")
        key = _key_of(request)
        self._refuse_other_release(request)
        body = await _body(request)
        try:
            secret = str(json.loads(body)["secret"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise HTTPException(400, _MALFORMED) from None
        try:
            name = await run_in_threadpool(self._registry.enrol, secret, key)
        except InvitationRefusedError as error:
            raise self._logged_refusal(request, 403, str(error)) from None
        return JSONResponse({"name": name})

    async def _site(self, request: Request) -> Response:
        member = self._member(request)
        offers = [asdict(job.offer) for job in StudyQueue(self._folder).jobs() if job.open]
        return JSONResponse({"name": member.name, "offers": offers})

    async def _announcement(self, request: Request) -> Response:
        member = self._member(request)
        body = await _body(request, MAX_ANNOUNCEMENT_BYTES)
        try:
            announcement = Announcement.from_json(json.loads(body))
        except (ValueError, RecursionError):
            raise HTTPException(400, _MALFORMED) from None
        await run_in_threadpool(self._states.note_announcement, member, announcement)
        return JSONResponse({})

    async def _weights(self, request: Request) -> Response:
        self._member(request)
        name = request.path_params["hash"]
        if not (sites.is_hash(name) and (self._folder.weights / name).is_file()):
            raise HTTPException(404, "There are no such weights.")
        return FileResponse(self._folder.weights / name)

    async def _fleet(self, request: Request) -> Response:
        call = request.path_params["call"]
        if call not in fleet.CALLS:
            raise HTTPException(404)
        member = self._member(request)
        if call == fleet.UPLOAD:
            body = await _body(request, sites.MAX_MESSAGE_BYTES, fleet.UPLOAD_SECONDS)
        else:
            body = await _body(request)
        try:
            if call == fleet.ACTIVATE:
                answer = await self._activate(request, member, body)
            elif member.node is None:
                raise HTTPException(401, "The site has no node yet. Restart it.")
            else:
                answer = await self._fleet_proxy.call(request, member.node, call, body)
        except fleet.ForgedReplyError:
            reason = f"{member.name} may send one reply of its own, and no more."
            raise self._logged_refusal(request, 400, reason) from None
        except httpx.HTTPError:
            raise HTTPException(503, "The SuperLink is not up. Try again shortly.") from None
        return Response(answer.content, answer.status_code, media_type=answer.headers.get("content-type"))

    async def _activate(self, request: Request, member: Member, body: bytes) -> httpx.Response:
        key = _key_of(request)
        node, answer = await self._fleet_proxy.activate(request, key, body)
        await run_in_threadpool(self._registry.note_node, key, node)
        await run_in_threadpool(
            self._folder.events.add, "connected", site=member.name, caller=_caller(request)
        )
        return answer

    def _member(self, request: Request) -> Member:
        """Return the site that signed a call, if it may still call and runs this release."""
        member = self._registry.holder(_key_of(request))
        if member is None:
            raise self._logged_refusal(request, 401, "This site's key is unknown. Ask for a new invitation.")
        if member.revoked:
            raise self._logged_refusal(request, 401, f"{member.name} was revoked. Ask for a new invitation.")
        self._states.note_release(member, _release_of(request))
        self._refuse_other_release(request)
        return member

    def _refuse_other_release(self, request: Request) -> None:
        theirs = _release_of(request)
        if theirs != this_release():
            # With this status a SuperNode keeps trying, so it is back as soon as the two agree.
            reason = release_refusal(coordinator=this_release(), site=theirs)
            raise self._logged_refusal(request, 503, reason)

    def _logged_refusal(self, request: Request, status: int, reason: str) -> HTTPException:
        """Log a refusal, but not so many that a stranger could fill the disk."""
        if self._logged_refusals.allows(f"{_caller(request)} {reason}"):
            self._folder.events.add("refused", caller=_caller(request), reason=reason)
        return HTTPException(status, reason)


def _caller(request: Request) -> str:
    return request.client.host if request.client else ""


def _release_of(request: Request) -> str:
    return release_named(request.headers.get(RELEASE_HEADER))


def _key_of(request: Request) -> str:
    try:
        return proven_key(request.headers)
    except UnprovenError as error:
        raise HTTPException(401, str(error)) from None


async def _body(request: Request, most_bytes: int = _BODY_BYTES, seconds: float = _BODY_SECONDS) -> bytes:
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


def _refusal(request: Request, error: Exception) -> Response:
    """Refuse a call and hang up, so that the rest of an oversized body is never read."""
    status = getattr(error, "status_code", 500)
    return JSONResponse({"error": getattr(error, "detail", "")}, status, headers={"connection": "close"})
