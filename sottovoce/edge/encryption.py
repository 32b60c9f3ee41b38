"""The encrypted form of a device's file, or of one line of its history.

It is one line of JSON. ``encryption`` is the version, and ``ciphertext`` is a random 12-byte nonce followed
by ChaCha20-Poly1305's output, in Base64. That cipher is chosen because most Pis have no AES instructions.
"""

import base64
import json
import secrets
from pathlib import Path

from sottovoce.storage.formats import require_version

KEY_BYTES = 32
_VERSION = 1
_NONCE_BYTES = 12
_START = b'{"encryption":'


def is_encrypted(stored: bytes) -> bool:
    """Say whether ``encrypt`` made these bytes."""
    return stored.startswith(_START)


def encrypt(key: bytes, data: bytes) -> bytes:
    """Return the encrypted form of some data."""
    from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305  # it takes 8 MB of memory

    nonce = secrets.token_bytes(_NONCE_BYTES)
    ciphertext = nonce + ChaCha20Poly1305(key).encrypt(nonce, data, None)
    return b'%b%d,"ciphertext":"%b"}' % (_START, _VERSION, base64.b64encode(ciphertext))


def decrypt(key: bytes, stored: bytes, source: Path) -> bytes:
    """Return what ``encrypt`` was given. Raise ``ValueError`` if it was changed, or is under another key."""
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

    try:
        fields = json.loads(stored)
        require_version(fields["encryption"], _VERSION, source)
        ciphertext = base64.b64decode(fields["ciphertext"])
        return ChaCha20Poly1305(key).decrypt(ciphertext[:_NONCE_BYTES], ciphertext[_NONCE_BYTES:], None)
    except (InvalidTag, KeyError, TypeError) as error:
        raise ValueError("it cannot be decrypted") from error
