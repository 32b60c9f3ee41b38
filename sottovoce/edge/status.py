"""``status.json``, from which the loop carries on after a restart, and what ``edge status`` says."""

import math
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from sottovoce.edge.clock import spelled
from sottovoce.edge.folder import Folder, LockedError
from sottovoce.edge.history import History, flags_in
from sottovoce.edge.hub_client.card_key import unlock
from sottovoce.edge.hub_client.enrolment import describe
from sottovoce.edge.hub_client.model_store import ModelStore
from sottovoce.edge.onboarding import load_onboarding
from sottovoce.edge.unlocking import WAITING
from sottovoce.edge.wearer import Drift
from sottovoce.errors import SottovoceError
from sottovoce.protocol.devices import (
    EPISODE_MINUTES,
    MARGIN,
    MAX_FLAGS,
    Condition,
    DeviceFlag,
    Health,
    checked_episode,
    checked_margin,
)
from sottovoce.storage.files import write_atomically
from sottovoce.storage.formats import DamagedError, Format
from sottovoce.storage.migrations import device_store

_HUB_FAULTS = ("link_error", "update_error", "consent_error")
_LOW_BYTES = 1_000_000
_STALE_SECONDS = 300
_FORMAT = Format(version=2, cure="Its flags were read back from the history.")


@dataclass(frozen=True, kw_only=True)
class Status:
    """The loop's state. Of this, the hub is offered only ``health``."""

    updated: float | None = None  # Unix seconds
    replay: bool = False
    condition: Condition = Condition.NEEDS_ONBOARDING
    detail: str = ""
    model: str | None = None
    onboarding: str | None = None  # the digest of the one that the baseline and the drift belong to
    baseline: float | None = None
    threshold: float | None = None
    margin: float = MARGIN  # as the hub last set it
    episode_minutes: int = EPISODE_MINUTES  # likewise
    fixed_threshold: bool = False
    episode_in_use: int | None = None  # ``None`` under the median rule
    dropped_percent: int | None = None  # of the last hour's speech, as not the wearer's
    median: float | None = None
    drift: tuple[float, ...] = ()
    flags: tuple[DeviceFlag, ...] = ()

    @property
    def open_flag(self) -> DeviceFlag | None:
        """The flag that is up now."""
        return self.flags[-1] if self.flags and self.flags[-1].cleared_at is None else None

    @property
    def health(self) -> Health:
        """What the link may send."""
        margin = None if self.fixed_threshold else self.margin
        return Health(
            self.condition,
            self.model,
            self.flags,
            self.replay,
            margin,
            self.episode_in_use,
            self.dropped_percent,
        )

    def save(self, folder: Folder) -> None:
        """Replace the stored status."""
        stored = folder.stored_form(_FORMAT.to_bytes(asdict(self)), device_store.STATUS_PADDING)
        write_atomically(folder.status, stored, private=True)


def load_status(folder: Folder, log: Callable[[str], None]) -> Status:
    """Return the stored status. If it is damaged, its flags are read back from the history."""
    try:
        with _FORMAT.read(folder.status, folder.plaintext) as stored:
            fields = device_store.upgraded_status(stored)
            for name in ("updated", "baseline", "threshold", "median"):
                fields[name] = None if fields[name] is None else float(fields[name])
            DeviceFlag("updated", fields["updated"], None)  # raises for a time that is out of range
            fields["flags"] = tuple(DeviceFlag(**flag) for flag in fields["flags"])
            fields["margin"] = checked_margin(fields["margin"])
            fields["episode_minutes"] = checked_episode(fields["episode_minutes"])
            fields["drift"] = tuple(map(float, fields["drift"]))
            fields["condition"] = Condition(fields["condition"])
            return Status(**fields)
    except FileNotFoundError:
        pass
    except (DamagedError, OSError, OverflowError):
        log(f"{folder.status}: is damaged. {_FORMAT.cure}")
    minutes = History(folder)
    replay = [minute.clock for minute in minutes.minutes(days=1)][-1:] == ["replay"]
    alike = (minute for minute in minutes.minutes() if (minute.clock == "replay") == replay)
    return Status(replay=replay, flags=tuple(flags_in(alike)[-MAX_FLAGS:]))


def overview(folder: Folder) -> dict[str, Any]:
    """Return the loop's last status, with what can be seen now. Faults are listed, not raised."""
    folder.require()
    problems: list[str] = []
    try:
        unlock(folder)
    except LockedError as error:
        problems.append(str(error))
    if folder.locked:
        status = Status(detail=WAITING, model=next(iter(ModelStore(folder.path).in_use()), None))
    else:
        status = load_status(folder, problems.append)
    try:
        onboarding = None if folder.locked else load_onboarding(folder)
    except SottovoceError as error:
        onboarding = None
        problems.append(str(error))
    running = folder.in_use()
    condition = "locked" if folder.locked else status.condition
    if shutil.disk_usage(folder.path).free < _LOW_BYTES:  # then the loop cannot store the news itself
        problems.append(f"{folder.path}: the card is full, so this may be out of date. Free some space.")
    elif running and not status.replay and time.time() - (status.updated or math.inf) > _STALE_SECONDS:
        problems.append("The loop has stored nothing for some minutes. Its log says why.")
    current = onboarding is not None and onboarding.digest == status.onboarding
    return {
        "running": running,
        "condition": condition if running else "stopped",
        "detail": status.detail if running else "The loop is not running, so nothing is being monitored.",
        "paused": folder.paused(time.time()),
        "encrypted": folder.key_file.exists(),
        "locked": folder.locked,
        "onboarded": folder.onboarding.exists() if folder.locked else onboarding is not None,
        "updated": status.updated,
        "replay": status.replay,
        "model": status.model,
        "baseline": status.baseline if current else None,
        "threshold": status.threshold if current else None,
        "margin": None if folder.locked else status.health.margin,
        "episode_minutes": status.episode_in_use,
        "median": status.median,
        "dropped_percent": status.dropped_percent,
        "drift": status.drift[-1] if current and status.drift else None,
        "drifted": current and Drift(status.drift).lasting,
        "flag": None if folder.locked else status.open_flag is not None,
        "flags": [asdict(flag) for flag in status.flags],
        "hub": describe(folder.path),
        "problems": problems,
    }


def in_words(seen: dict[str, Any]) -> str:
    """Write an ``overview`` for a person."""
    hub = seen["hub"] or {}
    wearer = "not onboarded" if not seen["onboarded"] else "onboarded"
    if seen["baseline"] is not None and seen["threshold"] is not None:
        wearer += f"; baseline {seen['baseline']:.2f}, threshold {seen['threshold']:.2f}"
    if seen["drift"] is not None:
        wearer += f"; drift {seen['drift']:.2f}" + (", so onboard them again" if seen["drifted"] else "")
    raised = seen["flags"][-1]["raised_at"] if seen["flag"] else None
    median = "unknown: too little speech" if seen["median"] is None else f"{seen['median']:.2f}"
    flag = f"up since {spelled(raised or 0)}" if seen["flag"] else "none"
    if seen["locked"]:
        median = flag = "unknown while the card is locked"
    dropped = seen["dropped_percent"]
    rows = [
        ("Loop", seen["detail"] + (" A pause is set." if seen["paused"] and not seen["running"] else "")),
        ("As of", seen["updated"] and spelled(seen["updated"]) + (", in a replay" if seen["replay"] else "")),
        ("Model", seen["model"] and seen["model"][:12]),
        ("Wearer", wearer),
        ("Dropped", dropped is not None and f"{dropped}% of the last hour's speech, as not the wearer's"),
        ("Median", median),
        ("Review flag", flag),
        ("Card", "encrypted" if seen["encrypted"] else "not encrypted"),
        ("Hub", _hub_in_words(hub) if hub else "not enrolled"),
        *(("Problem", text) for text in [*seen["problems"], *map(hub.get, _HUB_FAULTS)]),
    ]
    return "\n".join(f"{name + ':':<13}{value}" for name, value in rows if value)


def _hub_in_words(hub: dict[str, Any]) -> str:
    if not hub["hub"]:
        return "unknown"
    contact = f"last reached {spelled(hub['last_contact'])}" if hub["last_contact"] else "not reached yet"
    flags, trends = ("sent" if hub[name] else "not sent" for name in ("consent", "trends_consent"))
    return f"{hub['hub']}, as {hub['label']}; {contact}; flags are {flags}; trends are {trends}"
