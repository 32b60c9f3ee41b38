"""Everything a device tells its hub once it is enrolled. There is no field for free text or a score."""

import json
import re
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Self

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
