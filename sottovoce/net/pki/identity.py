"""How a site proves who it is: it signs the time, inside TLS. The headers are those of Flower's SuperNode."""

import base64
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import cast

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sottovoce.errors import SottovoceError

MOST_AHEAD_SECONDS, MOST_BEHIND_SECONDS = 5, 305  # the SuperLink's limits on a site's clock
_KEY, _TIME, _SIGNATURE = "flwr-public-key", "flwr-timestamp", "flwr-signature"
_PEM, _SCHEME = serialization.Encoding.PEM, ec.ECDSA(hashes.SHA256())


class UnprovenError(SottovoceError):
    """A caller has not shown that it holds a key. The text is fit to send to it."""


def signed_headers(key: bytes, now: datetime | None = None) -> dict[str, str]:
    """Return the headers for one call by the holder of this private key."""
    private, time = private_key(key), (now or datetime.now(UTC)).isoformat()
    return {
        _KEY: base64.b64encode(_public_pem(private.public_key())).decode(),
        _TIME: time,
        _SIGNATURE: base64.b64encode(private.sign(time.encode(), _SCHEME)).decode(),
    }


def proven_key(headers: Mapping[str, str]) -> str:
    """Return the public key, as PEM, whose holder made these headers just now."""
    try:
        key = serialization.load_pem_public_key(base64.b64decode(headers[_KEY]))
        if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
            raise ValueError("not a P-256 key")
        key.verify(base64.b64decode(headers[_SIGNATURE]), headers[_TIME].encode(), _SCHEME)
        ahead = (datetime.fromisoformat(headers[_TIME]) - datetime.now(UTC)).total_seconds()
    except (KeyError, ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm) as error:
        raise UnprovenError("The call is not signed by a site's key.") from error
    if fault := clock_fault(ahead):
        raise UnprovenError(fault)
    return _public_pem(key).decode()


def clock_fault(seconds_ahead: float) -> str | None:
    """Say why a site whose clock is this far ahead is refused, or return ``None``."""
    if -MOST_BEHIND_SECONDS < seconds_ahead < MOST_AHEAD_SECONDS:
        return None
    side = "ahead of" if seconds_ahead > 0 else "behind"
    return (
        f"The site's clock is {abs(seconds_ahead):,.0f} s {side} the coordinator's; it may be at most "
        f"{MOST_AHEAD_SECONDS} s ahead or {MOST_BEHIND_SECONDS} s behind. Turn on NTP on both machines."
    )


def private_key(key: bytes) -> ec.EllipticCurvePrivateKey:
    """Return the key that some PEM text holds."""
    return cast(ec.EllipticCurvePrivateKey, serialization.load_pem_private_key(key, password=None))


def _public_pem(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
