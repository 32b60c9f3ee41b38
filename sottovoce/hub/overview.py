"""How each device and release stands, in words for ``hub status`` and the staff pages."""

import math
import time
from typing import Any

from sottovoce.hub import accounts, flags, fleet
from sottovoce.hub.names import natural
from sottovoce.hub.reports import STOPPED
from sottovoce.hub.repository import Repository
from sottovoce.hub.store import Hub
from sottovoce.protocol.devices import Condition, ModelRelease, UpdateFault

SILENT_MINUTES = 10
CONDITIONS = {
    STOPPED: "Stopped, and not monitoring.",
    Condition.PAUSED: "Paused.",
    Condition.NEEDS_ONBOARDING: "Needs the wearer's three calm recordings.",
    Condition.NO_MODEL: "Has no model to run.",
    Condition.NO_MICROPHONE: "Cannot hear: check the microphone.",
    Condition.STORAGE_FULL: "Its card is full.",
    Condition.CLOCK_UNSET: "Its clock is wrong.",
    Condition.FAULT: "Has a fault: tell whoever looks after the devices.",
}
_UPDATE_FAULTS = {
    UpdateFault.UNTRUSTED: "Refused an update that it could not verify: tell whoever runs the hub.",
    UpdateFault.EXPIRED: "Refused an update as expired: check its clock and the hub's.",
    UpdateFault.DOWNLOAD: "Could not download an update, and will try again.",
    UpdateFault.BAD_MODEL: "A new model failed its check on this device, and is not used.",
    UpdateFault.STORAGE: "Could not store an update: check its card.",
}
_SHOWN = (
    *("id", "label", "ward", "standing", "enrolled_at", "seen_at", "condition", "software", "update_fault"),
    *("margin", "margin_set_at", "margin_in_use", "margin_taken_at", "trends_since"),
)


def overview(hub: Hub, now: float) -> dict[str, Any]:
    """Return what ``hub status --json`` prints."""
    repository = Repository(hub)
    offers = repository.offers()
    described = devices(hub, offers, now)
    enrolled = [device["id"] for device in described if device["standing"] == "enrolled"]
    staff = accounts.logins(hub)
    return {
        "address": vars(hub.address),
        "releases": [
            release | {"offered": sum(map(offer.reaches, enrolled))}
            for offer, release in zip(offers, releases(hub, offers, described), strict=True)
        ],
        "devices": described,
        "flags": flags.find(hub),
        "invitations": fleet.pending_invitations(hub, now),
        "staff": [login.name for login in staff],
        "access": {login.name: {"admin": login.admin, "wards": login.wards} for login in staff},
        "channels": channels(hub),
        "warnings": repository.warnings(),
    }


def devices(
    hub: Hub, offers: list[ModelRelease], now: float, only: str | None = None
) -> list[dict[str, Any]]:
    """Describe the devices that ``hub`` may see, or ``only`` one. Those that need attention come first."""
    up = {flag["device"]: flag for flag in flags.find(hub, flags.UP, order="began")}
    by_digest = {offer.digest: offer for offer in reversed(offers)}
    rows = hub.rows("SELECT * FROM visible WHERE id = coalesce(?, id) ORDER BY enrolled_at", only)
    described = [_device(row, by_digest, up.get(row["id"]), now) for row in rows]
    return sorted(described, key=lambda one: (not (one["silent"] or one["notes"]), natural(one["label"])))


def releases(hub: Hub, offers: list[ModelRelease], described: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Describe each release, with its stated privacy and how many of these devices run it."""
    stated = {row["digest"]: dict(row) for row in hub.rows("SELECT * FROM statements")}
    running = [device["release"] for device in described if device["standing"] == "enrolled"]
    return [
        {name: getattr(offer, name) for name in ("number", "digest", "percent", "withdrawn")}
        | {
            name: stated.get(offer.digest, {}).get(name)
            for name in ("epsilon", "trusted_epsilon", "assumption")
        }
        | {"caveats": list(offer.caveats), "running": running.count(offer.number)}
        for offer in offers
    ]


def channels(hub: Hub) -> list[dict[str, Any]]:
    """Describe the alert channels, without their addresses, which may hold passwords."""
    rows = hub.rows(
        "SELECT name, ward, overdue_minutes, max(sent_at) AS sent_at, min(failing_since) AS failing_since, "
        "max(error) AS error, sum((SELECT count(*) FROM alerts WHERE channel = channels.id "
        "AND alerts.sent_at IS NULL)) AS waiting FROM channels GROUP BY name"
    )
    return sorted(map(dict, rows), key=lambda channel: natural(channel["name"]))


def is_silent(device: Any, now: float) -> bool:
    """Say whether an enrolled device has not reported for too long.

    A last contact in the future means that the hub's clock was put back, and proves nothing.
    """
    heard = device["seen_at"] or device["enrolled_at"]
    return device["standing"] == "enrolled" and abs(now - heard) > SILENT_MINUTES * 60


def epsilon_in_words(stated: dict[str, Any]) -> str:
    """Write a release's epsilon. One that rests on trust stands beside the other, and its assumption."""
    epsilon, trusted = stated["epsilon"], stated["trusted_epsilon"]
    plain = "no epsilon on record" if epsilon is None else f"epsilon {_rounded_up(epsilon):g}"
    if trusted is None:
        return plain
    return f"{plain} with no trust, or {_rounded_up(trusted):g} if this holds: {stated['assumption']}"


def when(moment: float) -> str:
    """Write a time in the hub's time zone, and name the zone."""
    return time.strftime("%d %b %Y, %H:%M %Z", time.localtime(moment))


def lasting(seconds: float) -> str:
    """Say roughly how long a time is."""
    for unit, size, least in (("day", 86_400, 2), ("hour", 3600, 2), ("minute", 60, 1)):
        if (count := int(seconds // size)) >= least:
            return f"{count} {unit}{'s' * (count > 1)}"
    return "under a minute"


def ago(moment: float, now: float) -> str:
    """Say roughly how long ago a time was."""
    return f"{lasting(now - moment)} ago" if now - moment >= 60 else "just now"


def _rounded_up(epsilon: float) -> float:
    return math.ceil(round(100 * epsilon, 3)) / 100


def _device(
    row: Any, offers: dict[str, ModelRelease], up: dict[str, Any] | None, now: float
) -> dict[str, Any]:
    running, newest = offers.get(row["model"]), offers.get(row["newest"])
    silent = is_silent(row, now)
    notes = _notes(row, running, newest) if row["standing"] == "enrolled" else _gone(row)
    if up:
        tense = "was up when last heard" if silent or row["condition"] == STOPPED else "is up"
        notes.insert(0, f"A {'test ' * up['test']}flag {tense}, since {when(up['began'])}.")
    return {name: row[name] for name in _SHOWN} | {
        "consent": bool(row["consent"]),
        "adjustable": bool(row["adjustable"]),
        "silent": silent,
        "flag_up": up is not None,
        "release": running and running.number,
        "newest": newest and newest.number,
        "notes": notes,
    }


def _notes(row: Any, running: ModelRelease | None, newest: ModelRelease | None) -> list[str]:
    notes = [CONDITIONS.get(row["condition"]), _UPDATE_FAULTS.get(row["update_fault"])]
    if row["condition"] == Condition.NEEDS_ONBOARDING and running:
        notes[0] = "Keeps its model, but needs three new calm recordings of the wearer."
        if newest and newest.encoder != running.encoder:
            notes.append(f"Release {newest.number} waits for those recordings.")
    if row["replay"] and row["condition"] != STOPPED:
        notes.append("Is replaying a recording, as a test.")
    if row["seen_at"] is None:
        notes.append("Enrolled, but its loop has not started.")
    if running and running.withdrawn:
        notes.append(f"Still runs release {running.number}, which was withdrawn.")
    if row["model"] and not running:
        notes.append("Runs a model that this hub did not publish.")
    return [note for note in notes if note]


def _gone(row: Any) -> list[str]:
    on = f" on {when(row['ended_at'])}" if row["ended_at"] else ""
    if row["standing"] == "revoked":
        return [f"Revoked{on}, and no longer reports."]
    lost = f"Flags that were deleted with it before anyone acknowledged them: {row['erased_open']}."
    return [f"Erased at the device{on}, and no longer reports.", *[lost] * bool(row["erased_open"])]
