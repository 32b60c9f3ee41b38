"""What a site and the coordinator's gateway agree on, beside Flower's own calls."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from sottovoce.storage.migrations.study import upgrade_pinned_weights

HELLO = "/v1/hello"
ENROL = "/v1/enrol"
SITE = "/v1/site"
ANNOUNCEMENT = "/v1/announcement"
WEIGHTS = "/v1/weights"
FLEET = "/v1/fleet"
MAX_MESSAGE_BYTES = 128 * 2**20  # one request's or reply's tensors; also a weights file
MAX_OBJECTS = 8  # Flower cuts a message into objects, and a packed one has three
HASH_DIGITS = 32  # of a study's digest: with fewer, a coordinator could find two studies that share them


@dataclass(frozen=True, kw_only=True)
class StudyOffer:
    """A study as the coordinator shows it to the sites."""

    study: str  # its digest
    settings: str  # JSON, in which a weights file is named by its SHA-256
    public_weights: str  # the SHA-256 of each file of the coordinator's Sottovoce that the study uses


def stored_offer(fields: Mapping[str, str]) -> StudyOffer:
    """Return an offer that a site or a coordinator has stored, in any version."""
    pinned = upgrade_pinned_weights(fields["public_weights"], json.loads(fields["settings"]))
    return StudyOffer(study=fields["study"], settings=fields["settings"], public_weights=pinned)


def sha256(data: bytes) -> str:
    """Return the hash by which a file is named."""
    return hashlib.sha256(data).hexdigest()


def is_hash(text: object) -> bool:
    """Say whether this is a SHA-256 in hex, and so is safe as a file's name."""
    return isinstance(text, str) and re.fullmatch("[0-9a-f]{64}", text) is not None


def printable(text: object, limit: int = 300) -> str:
    """Return another party's text as one line that cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(text)[:limit])
