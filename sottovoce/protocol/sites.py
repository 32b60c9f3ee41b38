"""What a site and the coordinator's gateway agree on, beside Flower's own calls."""

import hashlib
import io
import re
import zipfile
from dataclasses import dataclass
from functools import cache

PROTOCOL = 1
HELLO, ENROL, SITE, WEIGHTS, FLEET = "/v1/hello", "/v1/enrol", "/v1/site", "/v1/weights", "/v1/fleet"
MAX_MESSAGE_BYTES = 128 * 2**20  # one request's or reply's tensors; also a weights file
MAX_OBJECTS = 8  # Flower cuts a message into objects, and a packed one has three
HASH_DIGITS = 32  # of a study's digest: with fewer, a coordinator could find two studies that share them

_EMPTY_APP = """\
[project]
name = "sottovoce"
version = "1.0.0"
[tool.flwr.app]
publisher = "sottovoce"
[tool.flwr.app.components]
serverapp = "nothing:server"
clientapp = "nothing:client"
"""


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A study as the coordinator shows it to the sites."""

    study: str  # its digest
    settings: str  # JSON, in which a weights file is named by its SHA-256
    public_weights: str  # the SHA-256 of the weights that came with the coordinator's Sottovoce


@cache
def empty_app() -> bytes:
    """Return a Flower app with no code in it. Flower needs one for a run; each party runs its own code."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("pyproject.toml"), _EMPTY_APP)
    return file.getvalue()


def sha256(data: bytes) -> str:
    """Return the hash by which a file is named."""
    return hashlib.sha256(data).hexdigest()


def is_hash(text: object) -> bool:
    """Say whether this is a SHA-256 in hex, and so is safe as a file's name."""
    return isinstance(text, str) and re.fullmatch("[0-9a-f]{64}", text) is not None


def printable(text: object, limit: int = 300) -> str:
    """Return another party's text as one line that cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(text)[:limit])
