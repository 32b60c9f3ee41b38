"""What a hub and its devices tell each other. A report has no field for free text or a score.

The list of releases is a TUF target, so who is offered what is signed as a model is.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Self

from sottovoce.errors import SottovoceError
from sottovoce.stored import require_version

MAX_FLAGS = 100  # in one report
DIGEST = re.compile(r"[0-9a-f]{64}")
FLAG_ID = re.compile(r"[0-9A-Za-z][0-9A-Za-z._:-]{0,63}")
_SOFTWARE = re.compile(r"[0-9][0-9A-Za-z.+]{0,31}")
_YEAR_3000 = 32_503_680_000


class Condition(StrEnum):
    """What the monitoring loop is doing."""

    MONITORING = "monitoring"
    PAUSED = "paused"
    NEEDS_ONBOARDING = "needs_onboarding"
    NO_MODEL = "no_model"
    NO_MICROPHONE = "no_microphone"
    STORAGE_FULL = "storage_full"
    CLOCK_UNSET = "clock_unset"
    FAULT = "fault"


class UpdateFault(StrEnum):
    """Why the last look for a new model failed."""

    UNTRUSTED = "untrusted"
    EXPIRED = "expired"
    DOWNLOAD = "download"
    BAD_MODEL = "bad_model"
    STORAGE = "storage"


@dataclass(frozen=True)
class Flag:
    """One review flag. Times are Unix seconds, or ``None`` where unknown or the flag is still up."""

    id: str  # up to 64 letters, digits and ``._:-``; never used twice on one device
    raised_at: float | None
    cleared_at: float | None

    def __post_init__(self) -> None:
        times = [time for time in (self.raised_at, self.cleared_at) if time is not None]
        if not FLAG_ID.fullmatch(self.id) or not all(0 <= time < _YEAR_3000 for time in times):
            raise ValueError("a flag's id or time is out of range")


@dataclass(frozen=True)
class Health:
    """The loop's condition, the SHA-256 of the model it runs, and its recent flags."""

    condition: Condition
    model: str | None
    flags: tuple[Flag, ...]


@dataclass(frozen=True, kw_only=True)
class Report:
    """The loop's health, with the software's version and how updates stand."""

    health: Health
    software: str
    newest: str | None  # the digest of the newest model that the device holds, run or not
    update_fault: UpdateFault | None

    def to_bytes(self) -> bytes:
        """Return the report as it travels."""
        return json.dumps(asdict(self), allow_nan=False).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read a report, keeping only the fields above. Raise ``ValueError`` for anything else."""
        try:
            fields = json.loads(data)
            health, fault = fields["health"], fields["update_fault"]
            if len(health["flags"]) > MAX_FLAGS or not _SOFTWARE.fullmatch(fields["software"]):
                raise ValueError("too many flags, or no version")
            flags = tuple(Flag(flag["id"], flag["raised_at"], flag["cleared_at"]) for flag in health["flags"])
            return cls(
                health=Health(Condition(health["condition"]), _digest(health["model"]), flags),
                software=fields["software"],
                newest=_digest(fields["newest"]),
                update_fault=None if fault is None else UpdateFault(fault),
            )
        except (KeyError, TypeError, RecursionError) as error:
            raise ValueError("not a report") from error


def _digest(value: Any) -> str | None:
    if value is not None and not DIGEST.fullmatch(value):
        raise ValueError("not a digest")
    return value


CATALOGUE = "catalogue.json"
MAX_TARGET_BYTES = 64_000_000
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Offer:
    """One release. It goes to ``percent`` of the devices, and to those named in ``devices``."""

    number: int
    digest: str
    encoder: str
    percent: int
    devices: tuple[str, ...] = ()
    withdrawn: bool = False
    caveats: tuple[str, ...] = ()  # what the operator overrode to publish it

    @property
    def target(self) -> str:
        """The bundle's name among the TUF targets."""
        return f"{self.number}.sottovoce"

    def reaches(self, device: str) -> bool:
        """Say whether the rollout includes a device. Widening it never drops one.

        The draw differs from model to model, so the same wearers do not always go first.
        """
        draw = int.from_bytes(hashlib.sha256(f"{self.digest} {device}".encode()).digest()[:8]) % 100
        return not self.withdrawn and (draw < self.percent or device in self.devices)


def catalogue_bytes(offers: Sequence[Offer]) -> bytes:
    """Return the file."""
    return json.dumps({"version": _VERSION, "releases": [asdict(offer) for offer in offers]}).encode()


def read_catalogue(data: bytes) -> list[Offer]:
    """Return the releases, newest first."""
    try:
        fields = json.loads(data)
        require_version(fields["version"], _VERSION, "The list of releases")
        offers = [
            Offer(**one | {"devices": tuple(one["devices"]), "caveats": tuple(one["caveats"])})
            for one in fields["releases"]
        ]
        if not all(DIGEST.fullmatch(offer.digest) for offer in offers):  # a digest names a file
            raise ValueError("not a digest")
        return sorted(offers, key=lambda offer: -offer.number)
    except (ValueError, KeyError, TypeError) as error:
        raise SottovoceError("The list of releases is signed, but cannot be read.") from error
