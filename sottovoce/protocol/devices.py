"""What a hub and its devices tell each other. No message has a field for free text, audio or a trait.

A hub and a device work together only at the same ``PROTOCOL``. The list of releases is a TUF target,
so who is offered what is signed as a model is.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import date
from enum import StrEnum
from typing import Any, Self

from sottovoce.errors import SottovoceError
from sottovoce.storage.formats import require_version

PROTOCOL = 2  # raise it with any change to a call or a message
MAX_FLAGS = 100  # in one report
MAX_TASKS = 200  # in one day's trends, counting each class of a task
# How far above the wearer's baseline the threshold lies, on the scale of 0 to 4, and what staff may set.
MARGIN, MIN_MARGIN, MAX_MARGIN = 0.3, 0.2, 0.8
# The shortest episode that raises a flag, in minutes of talk, and what staff may set.
EPISODE_MINUTES = 5
MIN_EPISODE_MINUTES = 2
MAX_EPISODE_MINUTES = 30
_MAX_TASK_NAME, _MAX_SCORE, _MAX_HOURS = 200, 1e9, 26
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
class DeviceFlag:
    """One review flag. Times are Unix seconds, or ``None`` where unknown or the flag is still up."""

    id: str  # up to 64 letters, digits and ``._:-``; never used twice on one device
    raised_at: float | None
    cleared_at: float | None
    model: str | None = None  # the digest of the one that raised it

    def __post_init__(self) -> None:
        times = [time for time in (self.raised_at, self.cleared_at) if time is not None]
        if not FLAG_ID.fullmatch(self.id) or not all(0 <= time < _YEAR_3000 for time in times):
            raise ValueError("a flag's id or time is out of range")
        _digest(self.model)


@dataclass(frozen=True)
class Health:
    """The loop's condition, the SHA-256 of the model it runs, and its recent flags."""

    condition: Condition
    model: str | None
    flags: tuple[DeviceFlag, ...]
    replay: bool = False  # the input is a recording, so the flags are tests
    margin: float | None = None  # the one in use; ``None`` under a fixed threshold
    episode_minutes: int | None = None  # the shortest episode in use; ``None`` under the median rule
    dropped_percent: int | None = None  # of the last hour's speech, as not the wearer's; it goes with flags


@dataclass(frozen=True)
class Consent:
    """From when, in Unix seconds, the wearer shares flags and trends. ``None`` is no consent."""

    flags_since: float | None = None
    trends_since: float | None = None

    def __post_init__(self) -> None:
        if not all(time is None or 0 <= time < _YEAR_3000 for time in (self.flags_since, self.trends_since)):
            raise ValueError("a consent's time is out of range")

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read a change of consent. Raise ``ValueError`` for anything else."""
        with _parsed(data) as fields:
            return cls(fields["flags_since"], fields["trends_since"])


@dataclass(frozen=True, kw_only=True)
class Report:
    """The loop's health, with the software's version and how updates stand. It holds no score."""

    health: Health
    software: str
    newest: str | None  # the digest of the newest model that the device holds, run or not
    update_fault: UpdateFault | None
    consent: Consent
    stopped: bool = False  # the loop is ending, and this is its last report

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read a report, keeping only the fields above. Raise ``ValueError`` for anything else."""
        with _parsed(data) as fields:
            health = fields["health"]
            if len(health["flags"]) > MAX_FLAGS or not _SOFTWARE.fullmatch(fields["software"]):
                raise ValueError("too many flags, or no version")
            return cls(
                health=Health(
                    Condition(health["condition"]),
                    _digest(health["model"]),
                    tuple(DeviceFlag(**flag) for flag in health["flags"]),
                    replay=health["replay"] is True,
                    margin=None if health["margin"] is None else checked_margin(health["margin"]),
                    episode_minutes=_whole_or_none(health["episode_minutes"], MAX_EPISODE_MINUTES),
                    dropped_percent=_whole_or_none(health["dropped_percent"], 100),
                ),
                software=fields["software"],
                newest=_digest(fields["newest"]),
                update_fault=None if fields["update_fault"] is None else UpdateFault(fields["update_fault"]),
                consent=Consent(**fields["consent"]),
                stopped=fields["stopped"] is True,
            )


@dataclass(frozen=True)
class Reply:
    """The hub's answer to a report."""

    margin: float  # what staff have set
    last_day: str | None  # the latest date that it has trends for
    episode_minutes: int = EPISODE_MINUTES  # what staff have set

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read an answer. Whatever the hub asks for, the settings returned are within the bounds."""
        with _parsed(data) as fields:
            margin = min(max(_number(fields["margin"]), MIN_MARGIN), MAX_MARGIN)
            minutes = round(_number(fields["episode_minutes"]))
            last_day = fields["last_day"] and date.fromisoformat(fields["last_day"]).isoformat()
            return cls(margin, last_day, min(max(minutes, MIN_EPISODE_MINUTES), MAX_EPISODE_MINUTES))


@dataclass(frozen=True)
class Hour:
    """The mean agitation of an hour's speech, and the wearer's baseline then, both from 0 to 4."""

    start: float  # Unix seconds
    agitation: float
    baseline: float
    speech_minutes: float


@dataclass(frozen=True)
class Day:
    """All that the second consent covers: a day's finished hours and, once it is over, its other tasks."""

    date: str  # YYYY-MM-DD, in the device's time zone
    hours: tuple[Hour, ...]
    tasks: dict[str, float]  # the mean score of the day's speech, by the scorer's name for it

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read a day. Raise ``ValueError`` for anything else."""
        with _parsed(data) as fields:
            hours, tasks = fields["hours"], fields["tasks"]
            names_fit = all(0 < len(name) <= _MAX_TASK_NAME and name.isprintable() for name in tasks)
            if len(hours) > _MAX_HOURS or len(tasks) > MAX_TASKS or not names_fit:
                raise ValueError("too many hours or tasks, or not a task's name")
            scores = ("agitation", "baseline", "speech_minutes")
            return cls(
                date.fromisoformat(fields["date"]).isoformat(),
                tuple(Hour(_number(h["start"], _YEAR_3000), *(_number(h[s]) for s in scores)) for h in hours),
                {name: _number(score) for name, score in tasks.items()},
            )


def to_bytes(message: Report | Reply | Consent | Day) -> bytes:
    """Return a message as it travels."""
    return json.dumps(asdict(message), allow_nan=False).encode()


def require_agitation(tasks: Sequence[Any], source: object) -> None:
    """Refuse a model that a device cannot raise flags with, given its ``Task`` objects."""
    bounds = {task.name: task.bounds for task in tasks}
    if "agitation" not in bounds:
        raise SottovoceError(
            f"{source}: has no agitation head, which a device needs to raise flags. It scores "
            f"{', '.join(bounds) or 'nothing'}. Give a model whose study has the task agitation."
        )
    if tuple(bounds["agitation"]) != (0, 4):
        raise SottovoceError(
            f"{source}: does not score agitation from 0 to 4, which a device's thresholds are set on. "
            "Give a model whose study has that task as a score on that range."
        )


def checked_margin(margin: float) -> float:
    """Return a margin, or raise ``ValueError`` if it is outside the bounds."""
    if not MIN_MARGIN <= margin <= MAX_MARGIN:
        raise ValueError("the margin is out of bounds")
    return float(margin)


def checked_episode(minutes: int) -> int:
    """Return a shortest episode, or raise ``ValueError`` if it is outside the bounds."""
    if not MIN_EPISODE_MINUTES <= minutes <= MAX_EPISODE_MINUTES:
        raise ValueError("the shortest episode is out of bounds")
    return int(minutes)


def _whole_or_none(value: Any, most: int) -> int | None:
    if value is not None and not 0 <= value <= most:
        raise ValueError("a number is out of range")
    return None if value is None else int(value)


@contextmanager
def _parsed(data: bytes) -> Iterator[Any]:
    try:
        yield json.loads(data)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("not this kind of message") from error


def _number(value: Any, limit: float = _MAX_SCORE) -> float:
    if not abs(value) < limit:
        raise ValueError("a number is out of range")
    return float(value)


def _digest(value: Any) -> str | None:
    if value is not None and not DIGEST.fullmatch(value):
        raise ValueError("not a digest")
    return value


CATALOGUE = "catalogue.json"
MAX_TARGET_BYTES = 64_000_000
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ModelRelease:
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


def catalogue_bytes(releases: Sequence[ModelRelease]) -> bytes:
    """Return the file."""
    return json.dumps({"version": _VERSION, "releases": [asdict(release) for release in releases]}).encode()


def read_catalogue(data: bytes) -> list[ModelRelease]:
    """Return the releases, newest first."""
    try:
        fields = json.loads(data)
        require_version(fields["version"], _VERSION, "The list of releases")
        releases = [
            ModelRelease(**one | {"devices": tuple(one["devices"]), "caveats": tuple(one["caveats"])})
            for one in fields["releases"]
        ]
        if not all(DIGEST.fullmatch(release.digest) for release in releases):  # a digest names a file
            raise ValueError("not a digest")
        return sorted(releases, key=lambda release: -release.number)
    except (ValueError, KeyError, TypeError) as error:
        raise SottovoceError("The list of releases is signed, but cannot be read.") from error
