"""The gRPC calls that the hub answers. One event loop holds every device's open call."""

import asyncio
import json
import re
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from sottovoce.errors import SottovoceError
from sottovoce.hub import audit, invitations, reports, wearers
from sottovoce.hub.database import SCRUB_SECONDS, UNSCRUBBED, Hub, open_hub
from sottovoce.hub.health import StorageMonitor
from sottovoce.hub.repository import Repository
from sottovoce.hub.wearers import Wearer
from sottovoce.net.pki.certificates import Authority
from sottovoce.net.web import Throttle
from sottovoce.protocol.device_calls import SERVICE, SERVICE_PREFIX, Call, grpc
from sottovoce.protocol.devices import MARGIN, PROTOCOL, Consent, Day, Report, to_bytes

_CERTIFICATE_DAYS = 365
_PIECE_BYTES = 64_000
_BUSY_SECONDS, _BUSY_LOOK_SECONDS = 15, 0.1
_ENROLMENTS_A_MINUTE = 600  # from one address: a clinic's devices share theirs
_REFUSAL_SECONDS = 3600  # between entries in the audit log for the same refusal
_KEY_SECONDS = 60  # and between those for a device that asks for its key
_Status = grpc.StatusCode


async def scrubbed(folder: Path, seconds: float = 0) -> bool:
    """Do what ``Hub.scrub`` does, in a thread, since rebuilding a large database takes seconds."""

    def scrub() -> bool:
        with suppress(SottovoceError), open_hub(folder) as hub:
            return hub.scrub(seconds)
        return False

    return await asyncio.to_thread(scrub)


class _OtherProtocols(grpc.GenericRpcHandler):
    """Takes every call that a device of another release makes."""

    def __init__(self, refuse: Callable[[int, bytes, Any], Awaitable[None]]) -> None:
        self._refuse = refuse

    def service(self, handler_call_details: Any) -> Any:
        """Return the refusal for a call, or ``None`` if it is not of another version."""
        named = re.match(rf"/{re.escape(SERVICE_PREFIX)}([0-9]{{1,4}})/", handler_call_details.method)
        if named is None or int(named[1]) == PROTOCOL:
            return None
        return grpc.unary_unary_rpc_method_handler(partial(self._refuse, int(named[1])))


class Service:
    """Answers devices from one open hub. ``flag_up`` is set by each report that has a flag with no end."""

    def __init__(self, hub: Hub, storage: StorageMonitor, log: Callable[[str], None]) -> None:
        self.flag_up = False
        self._hub = hub
        self._storage = storage
        self._log = log
        self._authority = Authority.load(hub.folder)
        self._repository = Repository(hub)
        self._throttle = Throttle(_ENROLMENTS_A_MINUTE, 60)
        self._revision = self._repository.revision()
        self._database_version: int | None = None
        self._margins: dict[str, float] = {}  # of the enrolled devices
        self._news = asyncio.Event()
        hub.actor = ("device", "")

    def enrolment_handlers(self) -> list[Any]:
        """Return the one call that is open to a caller with no certificate."""
        return self._handlers({Call.ENROL: grpc.unary_unary_rpc_method_handler(self._enrol)})

    def device_handlers(self) -> list[Any]:
        """Return the calls of enrolled devices."""
        return self._handlers(
            {
                Call.LISTEN: grpc.unary_unary_rpc_method_handler(self._listen),
                Call.FETCH: grpc.unary_stream_rpc_method_handler(self._fetch),
                Call.LEAVE: self._writing(self._leave, erases=True),
                Call.REPORT: self._writing(self._report),
                Call.CONSENT: self._writing(self._consent, erases=True),
                Call.TRENDS: self._writing(self._trends),
                Call.KEY: self._writing(self._wrapping_key),
                Call.RENEW: self._writing(self._certificate),
            }
        )

    def notice_changes(self) -> None:
        """Wake the listeners if there is a new stamp, a revocation or a change of sensitivity."""
        revision = self._repository.revision()
        version = self._hub.data_version()
        margins = self._margins if version == self._database_version else wearers.margins(self._hub)
        self._database_version = version
        if (revision, margins) != (self._revision, self._margins):
            self._revision = revision
            self._margins = margins
            self._news.set()
            self._news = asyncio.Event()

    def _handlers(self, calls: dict[Call, Any]) -> list[Any]:
        own = grpc.method_handlers_generic_handler(SERVICE, {call.value: how for call, how in calls.items()})
        return [own, _OtherProtocols(self._refuse_protocol)]

    async def _refuse_protocol(self, protocol: int, _: bytes, context: Any) -> None:
        wearer = self._wearer_of(context)
        if wearer and not self._hub.is_locked():
            with suppress(sqlite3.Error):
                reports.record_wrong_protocol(self._hub, wearer, protocol)
        await context.abort(
            _Status.FAILED_PRECONDITION,
            f"It speaks protocol {PROTOCOL}, and this device {protocol}. No flag reaches staff until "
            f"Sottovoce is upgraded on {'this device' if protocol < PROTOCOL else 'the hub'}.",
        )

    async def _enrol(self, body: bytes, context: Any) -> bytes:
        if not self._throttle.allows(context.peer().rpartition(":")[0]):
            await context.abort(_Status.RESOURCE_EXHAUSTED, "Too many attempts. Try again in a minute.")
        await self._turn_to_write(context)
        return await self._answered(context, lambda: self._admitted(body), "")

    def _admitted(self, body: bytes) -> bytes:
        try:
            asked = json.loads(body)
            request = asked["request"].encode()
            key = x509.load_pem_x509_csr(request).public_key()
            secret, pin, consent = str(asked["secret"]), str(asked["root"]), asked["consent"] is True
        except (KeyError, TypeError, AttributeError, RecursionError, UnsupportedAlgorithm) as error:
            raise ValueError("not an enrolment") from error
        with self._hub.changing():
            public = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
            wearer = invitations.admit(self._hub, secret, public, consent=consent)
            certificate = self._certificate(wearer, request)
            root = self._repository.root(pin)
            if root is None:
                raise SottovoceError("The invitation names another signing root. Ask for a new one.")
        self._margins = self._margins | {wearer.device.id: MARGIN}  # so that its erasure is a change
        self._database_version = None  # it may have replaced another device
        self._log(f"Enrolled device {wearer.device.id}.")  # a label may name a person, so logs have none
        reply = {"device": wearer.device.id, "label": wearer.label}
        return json.dumps(reply | {"certificate": certificate.decode(), "root": root.decode()}).encode()

    def _report(self, wearer: Wearer, body: bytes) -> bytes:
        report = Report.from_bytes(body)
        reply = reports.record(self._hub, wearer, report)
        self.flag_up |= any(flag.cleared_at is None for flag in report.health.flags)
        return to_bytes(reply)

    def _consent(self, wearer: Wearer, body: bytes) -> None:
        reports.record_consent(self._hub, wearer, Consent.from_bytes(body))

    def _trends(self, wearer: Wearer, body: bytes) -> None:
        reports.record_day(self._hub, wearer, Day.from_bytes(body))

    def _leave(self, wearer: Wearer, _: bytes) -> None:
        wearers.record_departure(self._hub, wearer)

    def _wrapping_key(self, wearer: Wearer, body: bytes) -> bytes:
        """Give a device the key of its own card, or of the card as one of its wearer's earlier devices.

        The key is derived and not stored, so a full disk or an old backup cannot lock a device out.
        """
        device = body.decode()
        owner = wearers.of_device(self._hub, device)
        if owner is None or owner.id != wearer.id:
            raise SottovoceError("This card was encrypted for another wearer. Run `sottovoce edge forget`.")
        with suppress(sqlite3.Error):
            audit.record_request(self._hub, "got its card's key", wearer.id, once_in_seconds=_KEY_SECONDS)
        key = self._authority.derived_key(f"sottovoce card key {device}")
        return json.dumps({"wearer": wearer.id, "key": key.hex()}).encode()

    def _certificate(self, wearer: Wearer, request: bytes) -> bytes:
        return self._authority.issue_client(request, wearer.device.id, days=_CERTIFICATE_DAYS)

    async def _listen(self, known: bytes, context: Any) -> bytes:
        while True:
            news = self._news
            wearer = await self._caller(context)
            # A new sensitivity is news too, and the device then asks for it with a report.
            revision = self._revision + (b"" if wearer.margin == MARGIN else str(wearer.margin).encode())
            if revision != known:
                return revision
            await news.wait()

    async def _fetch(self, body: bytes, context: Any) -> AsyncIterator[bytes]:
        start = 0
        while await self._caller(context):
            piece = self._repository.piece(body.decode(errors="replace"), start, _PIECE_BYTES)
            if piece is None:
                await context.abort(_Status.NOT_FOUND, "There is no such file.")
                return
            yield piece
            if len(piece) < _PIECE_BYTES:
                return
            start += len(piece)

    def _writing(self, act: Callable[[Wearer, bytes], bytes | None], *, erases: bool = False) -> Any:
        async def handler(body: bytes, context: Any) -> bytes:
            await self._turn_to_write(context)
            wearer = await self._caller(context)
            answer = await self._answered(context, lambda: act(wearer, body), wearer.id)
            if erases and self._hub.needs_scrub and not await scrubbed(self._hub.folder, SCRUB_SECONDS):
                return UNSCRUBBED.encode()
            return answer

        return grpc.unary_unary_rpc_method_handler(handler)

    async def _turn_to_write(self, context: Any) -> None:
        """Wait here while a command holds the database. A wait inside SQLite would hold up every device."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while self._hub.is_locked():
            if time.monotonic() > deadline:
                self._storage.failed("another program has locked the database")
                await context.abort(_Status.UNAVAILABLE, "The hub is busy.")
            await asyncio.sleep(_BUSY_LOOK_SECONDS)

    def _wearer_of(self, context: Any) -> Wearer | None:
        """Return the caller's wearer. A certificate is not enough: the device must still be enrolled."""
        device = _device_id(context)
        wearer = wearers.of_device(self._hub, device)
        return wearer if wearer and wearer.device.id == device and wearer.device.enrolled else None

    async def _caller(self, context: Any) -> Wearer:
        wearer = self._wearer_of(context)
        if wearer:
            return wearer
        former = wearers.of_device(self._hub, _device_id(context))
        self._audit_refusal(former.id if former else "", "the device is no longer enrolled")
        refusal = "This device was revoked, or has left. Ask for a new invitation."
        return await context.abort(_Status.PERMISSION_DENIED, refusal)

    async def _answered(self, context: Any, act: Callable[[], bytes | None], wearer: str) -> bytes:
        try:
            return act() or b""
        except SottovoceError as error:
            self._audit_refusal(wearer, "its invitation, or its request for a certificate or a key, failed")
            refusal = _Status.FAILED_PRECONDITION, str(error)
        except ValueError:
            self._audit_refusal(wearer, "its message was malformed, or had no consent")
            refusal = _Status.INVALID_ARGUMENT, "The message is malformed, or holds what may not be sent."
        except sqlite3.Error as error:
            self._storage.failed(error)
            refusal = _Status.FAILED_PRECONDITION, "It cannot store anything just now. Tell its operator."
        return await context.abort(*refusal)

    def _audit_refusal(self, wearer: str, reason: str) -> None:
        if not self._hub.is_locked():
            with suppress(sqlite3.Error):
                audit.record_request(
                    self._hub, audit.REFUSED, wearer, reason, once_in_seconds=_REFUSAL_SECONDS
                )


def _device_id(context: Any) -> str:
    return b"".join(context.auth_context().get("x509_common_name", ())).decode()
