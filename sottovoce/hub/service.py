"""The gRPC calls that the hub answers. One event loop holds every device's open call."""

import asyncio
import json
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from sottovoce.errors import SottovoceError
from sottovoce.hub import fleet, reports
from sottovoce.hub.repository import Repository
from sottovoce.hub.store import Hub
from sottovoce.net.pki.certificates import Authority
from sottovoce.net.web import Throttle
from sottovoce.protocol.device_calls import SERVICE, Call, grpc
from sottovoce.protocol.devices import MARGIN, Consent, Day, Report, to_bytes

_CERTIFICATE_DAYS = 365
_PIECE_BYTES = 64_000
_BUSY_SECONDS, _BUSY_LOOK_SECONDS = 15, 0.1
_ENROLMENTS_A_MINUTE = 600  # from one address: a clinic's devices share theirs
_Status = grpc.StatusCode


class Service:
    """Answers devices from one open hub."""

    def __init__(self, hub: Hub, log: Callable[[str], None]) -> None:
        self._hub, self._log = hub, log
        self._authority = Authority.load(hub.folder)
        self._repository = Repository(hub)
        self._throttle = Throttle(_ENROLMENTS_A_MINUTE, 60)
        self._revision = self._repository.revision()
        self._database_version = None
        self._margins: dict[str, float | None] = {}  # ``None`` for a device that is no longer enrolled
        hub.actor = ("device", "")
        self._news = asyncio.Event()

    def enrolment_handler(self) -> Any:
        """Return the one call that is open to a caller with no certificate."""
        return grpc.method_handlers_generic_handler(
            SERVICE, {Call.ENROL.value: grpc.unary_unary_rpc_method_handler(self._enrol)}
        )

    def device_handler(self) -> Any:
        """Return the calls of enrolled devices."""
        answer = self._guarded
        calls = {
            Call.LISTEN: grpc.unary_unary_rpc_method_handler(self._listen),
            Call.FETCH: grpc.unary_stream_rpc_method_handler(self._fetch),
            Call.REPORT: answer(
                lambda device, body: to_bytes(reports.record(self._hub, device, Report.from_bytes(body)))
            ),
            Call.CONSENT: answer(
                lambda device, body: reports.record_consent(self._hub, device, Consent.from_bytes(body))
            ),
            Call.TRENDS: answer(
                lambda device, body: reports.record_day(self._hub, device, Day.from_bytes(body))
            ),
            Call.RENEW: answer(self._certificate),
            Call.LEAVE: answer(lambda device, _: fleet.record_departure(self._hub, device)),
        }
        return grpc.method_handlers_generic_handler(SERVICE, {c.value: how for c, how in calls.items()})

    def notice_changes(self) -> None:
        """Wake the listeners if there is a new stamp, a revocation or a change of sensitivity."""
        revision, margins = self._repository.revision(), self._margins
        if (version := self._hub.row("PRAGMA data_version")[0]) != self._database_version:
            margins = dict(
                map(tuple, self._hub.rows("SELECT id, iif(standing = 'enrolled', margin, NULL) FROM devices"))
            )
        self._database_version = version
        if (revision, margins) != (self._revision, self._margins):
            self._revision, self._margins = revision, margins
            self._news.set()
            self._news = asyncio.Event()

    async def _enrol(self, body: bytes, context: Any) -> bytes:
        if not self._throttle.allows(context.peer().rpartition(":")[0]):
            await context.abort(_Status.RESOURCE_EXHAUSTED, "Too many attempts. Try again in a minute.")
        await self._turn_to_write(context)
        return await self._answered(context, lambda: self._admitted(body))

    def _admitted(self, body: bytes) -> bytes:
        try:
            asked = json.loads(body)
            request, secret, pin = asked["request"].encode(), str(asked["secret"]), str(asked["root"])
            key = x509.load_pem_x509_csr(request).public_key()
            consent = asked["consent"] is True
        except (KeyError, TypeError, AttributeError, RecursionError, UnsupportedAlgorithm) as error:
            raise ValueError("not an enrolment") from error
        with self._hub.changing():
            public = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
            device, label = fleet.admit(self._hub, secret, public, consent=consent)
            certificate = self._certificate(device, request)
            if (root := self._repository.root(pin)) is None:
                raise SottovoceError("The invitation names another signing root. Ask for a new one.")
        self._margins = self._margins | {device: MARGIN}  # so that its erasure is a change
        self._log(f"Enrolled device {device}.")  # a label may name a person, so logs have none
        reply = {"device": device, "label": label, "certificate": certificate.decode(), "root": root.decode()}
        return json.dumps(reply).encode()

    def _certificate(self, device: str, request: bytes) -> bytes:
        return self._authority.issue_client(request, device, days=_CERTIFICATE_DAYS)

    async def _listen(self, known: bytes, context: Any) -> bytes:
        while True:
            news = self._news
            margin = (await self._caller(context))["margin"]
            # A new sensitivity is news too, and the device then asks for it with a report.
            if known != (revision := self._revision + (b"" if margin == MARGIN else str(margin).encode())):
                return revision
            await news.wait()

    async def _fetch(self, body: bytes, context: Any) -> AsyncIterator[bytes]:
        name, start = body.decode(errors="replace"), 0
        while await self._caller(context) and (piece := self._piece(name, start)) is not None:
            yield piece
            if len(piece) < _PIECE_BYTES:
                return
            start += len(piece)
        await context.abort(_Status.NOT_FOUND, "There is no such file.")

    def _piece(self, name: str, start: int) -> bytes | None:
        """A piece at a time, so that hundreds of downloads do not each hold a bundle in memory."""
        if (row := self._hub.row("SELECT rowid FROM files WHERE name = ?", name)) is None:
            return None
        with self._hub.database.blobopen("files", "data", row[0], readonly=True) as blob:
            blob.seek(min(start, len(blob)))
            return blob.read(_PIECE_BYTES)

    def _guarded(self, act: Callable[[str, bytes], bytes | None]) -> Any:
        async def handler(body: bytes, context: Any) -> bytes:
            await self._turn_to_write(context)
            device = (await self._caller(context))["id"]
            return await self._answered(context, lambda: act(device, body) or b"")

        return grpc.unary_unary_rpc_method_handler(handler)

    async def _turn_to_write(self, context: Any) -> None:
        """Wait here while a command holds the database. A wait inside SQLite would hold up every device."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while self._hub.is_locked():
            if time.monotonic() > deadline:
                await context.abort(_Status.UNAVAILABLE, "The hub is busy.")
            await asyncio.sleep(_BUSY_LOOK_SECONDS)

    async def _caller(self, context: Any) -> Any:
        """A certificate alone is not enough: the device must still be enrolled."""
        device = b"".join(context.auth_context().get("x509_common_name", ())).decode()
        row = self._hub.row("SELECT id, margin FROM devices WHERE id = ? AND standing = 'enrolled'", device)
        if row is None:
            await context.abort(
                _Status.PERMISSION_DENIED, "This device was revoked, or has left. Ask for a new invitation."
            )
        return row

    async def _answered(self, context: Any, act: Callable[[], bytes]) -> bytes:
        try:
            return act()
        except SottovoceError as error:
            refusal = _Status.FAILED_PRECONDITION, str(error)
        except ValueError:
            refusal = _Status.INVALID_ARGUMENT, "The message is malformed, or holds what may not be sent."
        except sqlite3.Error as error:
            self._log(f"Warning: the database failed ({error}). Check the free space.")
            refusal = _Status.UNAVAILABLE, "The hub cannot store anything just now."
        return await context.abort(*refusal)
