"""The one way to a coordinator's gateway, and what it means when that way fails."""

import json
import socket
import ssl
import urllib.parse
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import httpx

from sottovoce.errors import SottovoceError
from sottovoce.net.pki.identity import signed_headers
from sottovoce.protocol.addresses import address
from sottovoce.protocol.sites import MAX_MESSAGE_BYTES, printable
from sottovoce.protocol.versions import RELEASE_HEADER, release_named, release_refusal, this_release

_WAIT_SECONDS = 30
_CONNECT_SECONDS = 10
_MAX_JSON_BYTES = 2**22
# OpenSSL's codes for a certificate that it refuses.
_NOT_YET_VALID = 9
_EXPIRED = 10
_WRONG_NAME = (62, 64)


class RouteError(SottovoceError):
    """A call did not get through.

    ``cause`` is name, proxy, port, certificate, host name, version or refusal.
    """

    def __init__(self, cause: str, text: str) -> None:
        super().__init__(text)
        self.cause = cause


@dataclass(frozen=True, kw_only=True)
class Route:
    """A gateway, the only authority trusted for it, and any proxy. Without one, ``$HTTPS_PROXY`` holds."""

    host: str
    port: int
    authority: str  # PEM
    proxy: str | None = field(default=None, repr=False)

    @property
    def address(self) -> str:
        """The host and the port."""
        return address(self.host, self.port)

    def client(self) -> httpx.Client:
        """Return a client that follows no redirect, and refuses a huge answer or another release."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=self.authority)
        return httpx.Client(
            base_url=f"https://{self.address}",
            verify=context,
            proxy=self._proxy(),
            trust_env=False,
            timeout=httpx.Timeout(_WAIT_SECONDS, connect=_CONNECT_SECONDS),
            headers={"accept-encoding": "identity", RELEASE_HEADER: this_release()},
            event_hooks={
                "request": [self._name_the_tunnel],
                "response": [_refuse_if_unbounded, _refuse_other_release],
            },
        )

    def fetch(self, path: str, key: bytes | None = None, body: object = None) -> bytes:
        """Make one call, signed if there is a key, and posted if there is a body."""
        headers = signed_headers(key) if key else {}
        try:
            with self.client() as client:
                response = client.request("GET" if body is None else "POST", path, json=body, headers=headers)
        except httpx.HTTPError as error:
            raise self.explained(error) from error
        if response.status_code != httpx.codes.OK:
            raise RouteError("refusal", f"{self.address} refused: {reason_in(response)}")
        return response.content

    def ask(self, path: str, key: bytes | None = None, body: object = None) -> dict[str, Any]:
        """Make one call whose answer is a JSON object."""
        answer = _object_in(self.fetch(path, key, body))
        if answer is None:
            raise RouteError(
                "refusal", f"{self.address} gave an answer that cannot be read. Check its version."
            )
        return answer

    def explained(self, error: httpx.HTTPError) -> RouteError:
        """Name the cause of a failed call, and its cure."""
        causes = list(_causes(error))
        for cause in causes:
            if isinstance(cause, ssl.SSLCertVerificationError):
                return self._untrusted(cause.verify_code)
        detail = printable(error) or type(error).__name__
        if proxy := self._proxy():
            return RouteError(
                "proxy",
                f"{self.address} cannot be reached through the proxy {httpx.URL(proxy).host} ({detail}). "
                "Check its address and password, that it allows this port, and that the coordinator runs.",
            )
        if any(isinstance(cause, socket.gaierror) for cause in causes):
            return RouteError(
                "name", f"The name {self.host} is not found. Check DNS, or give a proxy if you need one."
            )
        return RouteError(
            "port",
            f"{self.address} does not answer ({detail}). Either the coordinator is not running, or a "
            f"firewall blocks outbound TCP port {self.port}.",
        )

    def _name_the_tunnel(self, request: httpx.Request) -> None:
        """httpcore asks a proxy for an IPv6 address without its brackets."""

        def correct(event: str, about: dict[str, Any]) -> None:
            if event != "http11.send_request_headers.started" or about["request"].method != b"CONNECT":
                return
            connect = about["request"]
            target = self.address.encode()
            connect.url.target = target
            connect.headers = [
                (name, target if name == b"Host" else value) for name, value in connect.headers
            ]

        if ":" in self.host:
            request.extensions["trace"] = correct

    def _untrusted(self, code: int) -> RouteError:
        if code in _WRONG_NAME:
            return RouteError(
                "host name",
                f"The coordinator's certificate is not for {self.host}. Its operator can add that name with "
                "sottovoce server renew --host.",
            )
        faults = {
            _EXPIRED: "has expired. Check the date here, then have its operator run sottovoce server renew",
            _NOT_YET_VALID: "is not valid yet. Check this machine's date",
        }
        other = (
            "is not from the authority that the invitation pins. Another server is at that address, or a "
            "proxy inspects TLS and must exempt it"
        )
        return RouteError("certificate", f"The certificate of {self.address} {faults.get(code, other)}.")

    def _proxy(self) -> str | None:
        usual = None if urllib.request.proxy_bypass(self.host) else urllib.request.getproxies().get("https")
        proxy = self.proxy or usual
        if not proxy:
            return None
        scheme, _, rest = (proxy if "://" in proxy else f"http://{proxy}").partition("://")
        login, at, place = rest.rpartition("@")  # a password may hold # or /, which a URL must escape
        proxy = f"{scheme}://{urllib.parse.quote(login, safe='%:')}{at}{place}"
        try:
            url = httpx.URL(proxy)
            if url.scheme in ("http", "https") and url.host:
                return proxy
        except httpx.InvalidURL:
            pass
        raise RouteError("proxy", "The proxy's address cannot be used. Write it as http://HOST:PORT.")


def reason_in(response: httpx.Response) -> str:
    """Return the gateway's own words for a refusal."""
    return printable((_object_in(response.content) or {}).get("error", f"status {response.status_code}."))


def _object_in(data: bytes) -> dict[str, Any] | None:
    try:
        answer = json.loads(data) if len(data) <= _MAX_JSON_BYTES else None
    except (ValueError, RecursionError):
        return None
    return answer if isinstance(answer, dict) else None


def _refuse_if_unbounded(response: httpx.Response) -> None:
    """The gateway states every length and compresses nothing, so this runs before any body is read."""
    headers = response.headers
    length = headers.get("content-length", "")
    stated = length.isdecimal() and int(length) <= MAX_MESSAGE_BYTES
    if not stated or "content-encoding" in headers or "transfer-encoding" in headers:
        raise httpx.RemoteProtocolError("its answer is too large, or of no stated size")


def _refuse_other_release(response: httpx.Response) -> None:
    theirs = release_named(response.headers.get(RELEASE_HEADER))
    if theirs != this_release():
        raise RouteError("version", release_refusal(coordinator=theirs, site=this_release()))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
