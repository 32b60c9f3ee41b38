"""A device's calls to its hub. Each has a deadline, and each failure is put in words."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from sottovoce.edge.hub_client.enrolment import Enrolment
from sottovoce.errors import SottovoceError
from sottovoce.protocol.addresses import address
from sottovoce.protocol.device_calls import MAX_MESSAGE_BYTES, SERVICE, Call, grpc
from sottovoce.protocol.devices import PROTOCOL

_CALL_SECONDS = 20
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.use_local_subchannel_pool", 1),  # or a new connection inherits the back-off of the last
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.enable_retries", 0),
]
_Status = grpc.StatusCode
_REFUSALS = (
    _Status.PERMISSION_DENIED,
    _Status.FAILED_PRECONDITION,
    _Status.INVALID_ARGUMENT,
    _Status.RESOURCE_EXHAUSTED,
)


class HubError(SottovoceError):
    """The hub cannot be reached, or has refused."""


class RevokedError(HubError):
    """The hub no longer accepts this device."""


class HubConnection:
    """A TLS channel to a hub, which trusts that hub's authority alone."""

    def __init__(self, host: str, port: int, authority: bytes, *identity: bytes) -> None:
        """``identity`` is the device's key and certificate, once it has them."""
        self._address = address(host, port)
        credentials = grpc.ssl_channel_credentials(authority, *identity)
        self._channel = grpc.secure_channel(f"dns:///{self._address}", credentials, _OPTIONS)

    def close(self) -> None:
        """Hang up. A call in another thread fails at once."""
        self._channel.close()

    def ask(self, call: Call, body: bytes = b"") -> bytes:
        """Make a call that has one answer."""
        try:
            return self._method(call)(body, timeout=_CALL_SECONDS)
        except (grpc.RpcError, ValueError) as error:  # a ValueError says that the channel was closed
            raise self._explained(error) from error

    def await_news(self, known: bytes | None, seconds: float) -> bytes | None:
        """Hold a call open until the hub's revision is not ``known``, or time is up. Return the revision.

        It has one answer, because gRPC waits for a series of them with another thread and far more polling.
        """
        try:
            return self._method(Call.LISTEN)(known or b"", timeout=seconds)
        except (grpc.RpcError, ValueError) as error:
            if _code(error) == _Status.DEADLINE_EXCEEDED:
                return known
            raise self._explained(error) from error

    def stream(self, call: Call, body: bytes, seconds: float) -> Any:
        """Yield a call's answers. Raise ``TimeoutError`` at the deadline, ``KeyError`` for no such file."""
        try:
            answers = self._channel.unary_stream(f"/{SERVICE}/{call}")(body, timeout=seconds)
            try:
                yield from answers
            finally:
                answers.cancel()
        except (grpc.RpcError, ValueError) as error:
            if _code(error) == _Status.DEADLINE_EXCEEDED:
                raise TimeoutError from error
            if _code(error) == _Status.NOT_FOUND:
                raise KeyError(body) from error
            raise self._explained(error) from error

    def _method(self, call: Call) -> Any:
        return self._channel.unary_unary(f"/{SERVICE}/{call}")

    def _explained(self, error: Any) -> HubError:
        details = "".join(filter(str.isprintable, (_code(error) and error.details()) or ""))
        if _code(error) in _REFUSALS:
            kind = RevokedError if _code(error) == _Status.PERMISSION_DENIED else HubError
            return kind(f"The hub at {self._address} refused: {details[:300]}")
        if _code(error) == _Status.UNIMPLEMENTED:
            return HubError(
                f"The hub at {self._address} runs an older release of Sottovoce, without protocol "
                f"{PROTOCOL}. No flag reaches staff until its operator upgrades it."
            )
        if "CERTIFICATE_VERIFY_FAILED" in details or "verification" in details.lower():
            return HubError(
                f"The server at {self._address} has no valid certificate from this device's hub. "
                "Check this device's clock, and that nothing on the network intercepts TLS."
            )
        return HubError(f"The hub at {self._address} does not answer. Check the network, and that it runs.")


@contextmanager
def connect(enrolment: Enrolment) -> Iterator[HubConnection]:
    """Open the mutual-TLS channel of an enrolled device."""
    check_clock(enrolment.valid_from, enrolment.valid_until)
    identity = enrolment.key.encode(), enrolment.certificate.encode()
    with closing(
        HubConnection(enrolment.host, enrolment.port, enrolment.authority.encode(), *identity)
    ) as hub:
        yield hub


def check_clock(start: float, end: float) -> None:
    """Refuse to go on outside a certificate's life. Under a clock that is behind, nothing looks expired."""
    today, last = (time.strftime("%Y-%m-%d", time.gmtime(moment)) for moment in (time.time(), end))
    if time.time() < start:
        raise HubError(f"This device's clock says {today}, so it cannot trust the hub. Set the clock.")
    if time.time() > end:
        raise HubError(
            f"This device's certificate ended on {last}, and its clock says {today}. If that is right, "
            "ask for a new invitation, and run `sottovoce edge enroll --replace`."
        )


def _code(error: Any) -> Any:
    return error.code() if isinstance(error, grpc.RpcError) else None
