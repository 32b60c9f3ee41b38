"""Pairwise masks, which hide each site's share and cancel in the sum (Bonawitz et al., 2017).

Guarantee: every two sites of a roster share a mask that nobody else can compute. So the replies to one
context reveal the sum of the honest sites' values if all of them are there, and otherwise nothing.

This rests on the caller: a site masks one vector a context, ever, and one context a round. Not covered: a
stolen key unmasks all that its site has ever sent.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

PROTOCOL = "sottovoce secure aggregation 1"
FEWEST_SITES = 3
MOST_SITES = 30
_STEPS = 2.0**24  # in one clip norm
_MODULUS = 2.0**64
_PROBE = X25519PrivateKey.from_private_bytes(bytes(range(32)))  # no secret: it only compares public keys

Words = NDArray[np.uint64]


def shares_trusted(sites: int, colluders: int) -> int:
    """Return how many shares of the noise stay unknown to the coordinator and its colluders."""
    return max(1, sites - colluders)


def public_key(private: X25519PrivateKey) -> str:
    """Return a site's public key, as 64 hex digits."""
    return private.public_key().public_bytes_raw().hex()


def key_fault(keys: Sequence[str]) -> str | None:
    """Say why these are not the public keys of as many different sites, or return ``None``."""
    if not all(re.fullmatch("[0-9a-f]{64}", key) for key in keys):
        return "a key is not 64 hex digits"
    points = [_point(key) for key in keys]
    if None in points:
        return "a key is of low order, so anyone could compute its masks"
    return "a key is there twice" if len(set(points)) < len(keys) else None


def roster_fault(roster: Sequence[str], key: str, pinned: Collection[str], largest: int) -> str | None:
    """Say why the site with this key must not mask for a roster, or return ``None``."""
    if len(roster) > largest:
        return f"it has {len(roster):,} sites, and the study allows {largest}"
    if key not in roster:
        return "this site is not in it"
    if any(peer != key and peer not in pinned for peer in roster):
        return "it holds a key that is not pinned under peers in the policy"
    if len(set(roster)) == len(roster) < FEWEST_SITES:
        return f"it has fewer than {FEWEST_SITES} sites"
    return key_fault(roster)


def context_of(
    *,
    study: str,
    part: int,
    round_number: int,
    roster: Iterable[str],
    tasks: Sequence[str],
    shapes: Mapping[str, tuple[int, ...]],
    weights: Mapping[str, np.ndarray],
) -> bytes:
    """Return the hash of all that a round's sites must agree on. ``shapes`` are those sent, in order."""
    return _hashed(
        PROTOCOL,
        study,
        part,
        round_number,
        _hashed(*sorted(roster)),
        _hashed(*tasks),
        _hashed(*(_hashed(name, *shape) for name, shape in shapes.items())),
        _hashed(*(_hashed(name, *w.shape, w.tobytes()) for name, w in sorted(weights.items()))),
    )


@dataclass(frozen=True, kw_only=True)
class Masks:
    """One site's masks for one context. ``roster`` holds the public keys, this site's among them."""

    private: X25519PrivateKey = field(repr=False)
    roster: tuple[str, ...]
    context: bytes

    def applied(self, words: Words) -> Words:
        """Return a whole reply under every peer's mask. The lower key adds it, and the higher subtracts."""
        key = public_key(self.private)
        masked = words.copy()
        for peer in self.roster:
            if peer != key:
                mask = self.shared_with(peer, len(words))
                masked += mask if key < peer else -mask
        return masked

    def shared_with(self, peer: str, count: int) -> Words:
        """Return the mask that this site and one peer both compute. Its key is used once, so has no nonce."""
        secret = self.private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(peer)))
        pair = bytes.fromhex("".join(sorted([public_key(self.private), peer])))
        key = HKDF(SHA256(), length=32, salt=None, info=self.context + pair).derive(secret)
        stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()
        return np.frombuffer(stream.update(bytes(8 * count)), "<u8")


def encoded(values: np.ndarray) -> Words:
    """Round clip norms to multiples of 2^-24, modulo 2^64. It wraps, since a refusal would depend on data."""
    steps = np.rint(values * _STEPS)
    return (steps - _MODULUS * np.floor(steps / _MODULUS + 0.5)).astype(np.int64).view(np.uint64)


def decoded(words: Words) -> NDArray[np.float64]:
    """Return a sum of ``encoded`` values in clip norms."""
    return words.view(np.int64) / _STEPS


@lru_cache(maxsize=1024)
def _point(key: str) -> bytes | None:
    """Return a value by which to compare keys, or ``None`` for a key of low order.

    Several spellings of a key give the same secrets, so the value is one such secret.
    """
    try:
        return _PROBE.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key)))
    except ValueError:
        return None


def _hashed(*fields: str | int | bytes) -> bytes:
    """Return the SHA-256 of the fields, each prefixed by its length."""
    digest = hashlib.sha256()
    for value in fields:
        data = value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")
        digest.update(len(data).to_bytes(8) + data)
    return digest.digest()
