"""``status.json``: what the loop last said of itself, and what it needs to carry on after a restart."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from sottovoce.edge.folder import DAMAGE, Folder, refuse_newer, versioned
from sottovoce.edge.history import History, flags_in
from sottovoce.files import write_atomically
from sottovoce.protocol.devices import MAX_FLAGS, Condition, Flag, Health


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
    median: float | None = None
    drift: tuple[float, ...] = ()
    flags: tuple[Flag, ...] = ()

    @property
    def open_flag(self) -> Flag | None:
        """The flag that is up now."""
        return self.flags[-1] if self.flags and self.flags[-1].cleared_at is None else None

    @property
    def health(self) -> Health:
        """What the link may send."""
        return Health(self.condition, self.model, self.flags)


def save_status(path: Path, status: Status) -> None:
    """Replace the stored status."""
    write_atomically(path, versioned(asdict(status)), private=True)


def load_status(folder: Folder, log: Callable[[str], None]) -> Status:
    """Return the stored status. If it is damaged, its flags are read back from the history."""
    try:
        fields = json.loads(folder.status.read_bytes())
        refuse_newer(fields.pop("version"), folder.status)
        for name in ("updated", "baseline", "threshold", "median"):
            fields[name] = None if fields[name] is None else float(fields[name])
        Flag("updated", fields["updated"], None)  # raises for a time that is out of range
        fields["flags"] = tuple(Flag(**flag) for flag in fields["flags"])
        fields["drift"] = tuple(map(float, fields["drift"]))
        return Status(**fields | {"condition": Condition(fields["condition"])})
    except FileNotFoundError:
        pass
    except DAMAGE:
        log(f"{folder.status}: is damaged. Its flags were read back from the history.")
    minutes = History(folder.history)
    replay = [minute.clock for minute in minutes.minutes(days=1)][-1:] == ["replay"]
    alike = (minute for minute in minutes.minutes() if (minute.clock == "replay") == replay)
    return Status(replay=replay, flags=tuple(flags_in(alike)[-MAX_FLAGS:]))
