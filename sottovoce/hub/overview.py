"""What ``hub status`` and the staff page show, as JSON data."""

import time
from typing import Any

from sottovoce.hub.repository import Repository
from sottovoce.hub.store import Hub
from sottovoce.protocol.devices import Condition, Offer, UpdateFault

SILENT_MINUTES = 10
_CONDITIONS = {
    Condition.PAUSED: "Paused.",
    Condition.NEEDS_ONBOARDING: "Needs the wearer's three calm recordings.",
    Condition.NO_MODEL: "Has no model to run.",
    Condition.NO_MICROPHONE: "Cannot hear: check the microphone.",
    Condition.STORAGE_FULL: "Its card is full.",
    Condition.CLOCK_UNSET: "Its clock is wrong.",
    Condition.FAULT: "Has a fault: run `sottovoce edge status` on it.",
}
_UPDATE_FAULTS = {
    UpdateFault.UNTRUSTED: "Refused an update that it could not verify: tell whoever runs the hub.",
    UpdateFault.EXPIRED: "Refused an update as expired: check its clock and the hub's.",
    UpdateFault.DOWNLOAD: "Could not download an update, and will try again.",
    UpdateFault.BAD_MODEL: "A new model failed its check on this device, and is not used.",
    UpdateFault.STORAGE: "Could not store an update: check its card.",
}


def overview(hub: Hub, now: float) -> dict[str, Any]:
    """Describe the releases, the devices and the flags. Devices that need attention come first."""
    repository = Repository(hub)
    offers = repository.offers()
    rows = hub.rows("SELECT * FROM devices ORDER BY label, enrolled_at")
    devices = [_device(row, offers, now) for row in rows]
    flags = hub.rows(
        "SELECT label, standing, device, flags.id, raised_at, cleared_at, received_at, acknowledged_at, "
        "acknowledged_by FROM flags JOIN devices ON device = devices.id "
        "ORDER BY coalesce(raised_at, received_at) DESC"
    )
    pending = "SELECT guest AS label, expires FROM invitations WHERE used_by IS NULL AND expires > ?"
    return {
        "address": vars(hub.address),
        "releases": [_release(offer, rows, devices) for offer in offers],
        "devices": sorted(devices, key=lambda device: (not device["silent"], not device["notes"])),
        "flags": [dict(flag) for flag in flags],
        "invitations": [dict(row) for row in hub.rows(pending, now)],
        "staff": [name for (name,) in hub.rows("SELECT name FROM staff ORDER BY name")],
        "warnings": repository.warnings(),
    }


def when(moment: float) -> str:
    """Write a time in the hub's time zone."""
    return time.strftime("%d %b %Y, %H:%M", time.localtime(moment))


def ago(moment: float, now: float) -> str:
    """Say roughly how long ago a time was."""
    for unit, seconds in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if (count := int((now - moment) // seconds)) > 0:
            return f"{count} {unit}{'s' * (count > 1)} ago"
    return "just now"


def _release(offer: Offer, rows: list[Any], devices: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "number": offer.number,
        "digest": offer.digest,
        "percent": offer.percent,
        "withdrawn": offer.withdrawn,
        "caveats": list(offer.caveats),
        "offered": sum(offer.reaches(row["id"]) for row in rows if row["standing"] == "enrolled"),
        "running": sum(one["release"] == offer.number for one in devices if one["standing"] == "enrolled"),
    }


def _device(row: Any, offers: list[Offer], now: float) -> dict[str, Any]:
    running, newest = (
        next((offer for offer in offers if offer.digest == row[column]), None)
        for column in ("model", "newest")
    )
    enrolled = row["standing"] == "enrolled"
    # A last contact in the future means that the hub's clock was put back, and proves nothing.
    silent = enrolled and abs(now - (row["seen_at"] or row["enrolled_at"])) > SILENT_MINUTES * 60
    shown = ("label", "standing", "enrolled_at", "seen_at", "condition", "software", "update_fault")
    return {name: row[name] for name in shown} | {
        "consent": bool(row["consent"]),
        "silent": silent,
        "release": running and running.number,
        "newest": newest and newest.number,
        "notes": _notes(row, running, newest) if enrolled else _gone(row["standing"]),
    }


def _notes(row: Any, running: Offer | None, newest: Offer | None) -> list[str]:
    notes = [_CONDITIONS.get(row["condition"]), _UPDATE_FAULTS.get(row["update_fault"])]
    if row["condition"] == Condition.NEEDS_ONBOARDING and running:
        notes[0] = "Keeps its model, but needs three new calm recordings of the wearer."
        if newest and newest.encoder != running.encoder:
            notes.append(f"Release {newest.number} waits for those recordings.")
    if row["seen_at"] is None:
        notes.append("Enrolled, but its loop has not started.")
    if running and running.withdrawn:
        notes.append(f"Still runs release {running.number}, which was withdrawn.")
    if row["model"] and not running:
        notes.append("Runs a model that this hub did not publish.")
    return [note for note in notes if note]


def _gone(standing: str) -> list[str]:
    return ["Erased at the device, and no longer reports."] if standing == "left" else []
