"""What ``edge status`` says of a folder, as data and in words."""

import math
import shutil
import time
from dataclasses import asdict
from typing import Any

from sottovoce.edge.clock import spelled
from sottovoce.edge.folder import Folder
from sottovoce.edge.link.enrolment import describe
from sottovoce.edge.onboarding import load_onboarding
from sottovoce.edge.status import load_status
from sottovoce.edge.wearer import Drift
from sottovoce.errors import SottovoceError

_LOW_BYTES = 1_000_000
_STALE_SECONDS = 300


def overview(folder: Folder) -> dict[str, Any]:
    """Return the loop's last status, with what can be seen now. Faults are listed, not raised."""
    folder.require()
    problems: list[str] = []
    status = load_status(folder, problems.append)
    try:
        onboarding = load_onboarding(folder.onboarding)
    except SottovoceError as error:
        onboarding = None
        problems.append(str(error))
    running = folder.in_use()
    if shutil.disk_usage(folder.path).free < _LOW_BYTES:  # then the loop cannot store the news itself
        problems.append(f"{folder.path}: the card is full, so this may be out of date. Free some space.")
    elif running and not status.replay and time.time() - (status.updated or math.inf) > _STALE_SECONDS:
        problems.append("The loop has stored nothing for some minutes. Its log says why.")
    current = onboarding is not None and onboarding.digest == status.onboarding
    return {
        "running": running,
        "condition": status.condition if running else "stopped",
        "detail": status.detail if running else "The loop is not running, so nothing is being monitored.",
        "paused": folder.paused(time.time()),
        "onboarded": onboarding is not None,
        "updated": status.updated,
        "replay": status.replay,
        "model": status.model,
        "baseline": status.baseline if current else None,
        "threshold": status.threshold if current else None,
        "median": status.median,
        "drift": status.drift[-1] if current and status.drift else None,
        "drifted": current and Drift(status.drift).lasting,
        "flag": status.open_flag is not None,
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
    rows = [
        ("Loop", seen["detail"] + (" A pause is set." if seen["paused"] and not seen["running"] else "")),
        ("As of", seen["updated"] and spelled(seen["updated"]) + (", in a replay" if seen["replay"] else "")),
        ("Model", seen["model"] and seen["model"][:12]),
        ("Wearer", wearer),
        ("Median", "unknown: too little speech" if seen["median"] is None else f"{seen['median']:.2f}"),
        ("Review flag", f"up since {spelled(raised or 0)}" if seen["flag"] else "none"),
        ("Hub", _hub_in_words(hub) if hub else "not enrolled"),
        *(("Problem", text) for text in [*seen["problems"], hub.get("link_error"), hub.get("update_error")]),
    ]
    return "\n".join(f"{name + ':':<13}{value}" for name, value in rows if value)


def _hub_in_words(hub: dict[str, Any]) -> str:
    if not hub["hub"]:
        return "unknown"
    contact = f"last reached {spelled(hub['last_contact'])}" if hub["last_contact"] else "not reached yet"
    return f"{hub['hub']}, as {hub['label']}; {contact}; flags are {'' if hub['consent'] else 'not '}sent"
