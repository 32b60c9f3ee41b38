"""How the hub, each wearer and each release stands, for ``hub status`` and the staff pages."""

import os
from typing import Any, NamedTuple

from sottovoce.hub import accounts, channels, flags, invitations, releases, wards, wearers
from sottovoce.hub.database import UNSCRUBBED, Hub
from sottovoce.hub.flags import Flag
from sottovoce.hub.names import natural
from sottovoce.hub.repository import Repository, is_encrypted
from sottovoce.hub.times import Period, when
from sottovoce.hub.wearers import STOPPED, Device, Wearer
from sottovoce.protocol.devices import PROTOCOL, Condition, ModelRelease, UpdateFault

CONDITIONS: dict[str | None, str] = {
    STOPPED: "Stopped, and not monitoring.",
    Condition.PAUSED: "Paused.",
    Condition.NEEDS_ONBOARDING: "Needs the wearer's three calm recordings.",
    Condition.NO_MODEL: "Has no model to run.",
    Condition.NO_MICROPHONE: "Cannot hear: check the microphone.",
    Condition.STORAGE_FULL: "Its card is full.",
    Condition.CLOCK_UNSET: "Its clock is wrong.",
    Condition.FAULT: "Has a fault: tell whoever looks after the devices.",
}
_UPDATE_FAULTS: dict[str | None, str] = {
    UpdateFault.UNTRUSTED: "Refused an update that it could not verify: tell whoever runs the hub.",
    UpdateFault.EXPIRED: "Refused an update as expired: check its clock and the hub's.",
    UpdateFault.DOWNLOAD: "Could not download an update, and will try again.",
    UpdateFault.BAD_MODEL: "A new model failed its check on this device, and is not used.",
    UpdateFault.STORAGE: "Could not store an update: check its card.",
}
_ENDINGS = {
    wearers.REVOKED: "Revoked",
    wearers.DISCHARGED: "Left this bed",
    wearers.LEFT: "Erased at the device",
}


class WearerState(NamedTuple):
    """A wearer, with what staff should know of their device."""

    wearer: Wearer
    silent: bool
    flag_up: bool
    release: int | None  # the number of the one that it runs
    newest: int | None  # and of the newest that it holds
    notes: list[str]

    @property
    def needs_attention(self) -> bool:
        """Whether it is enrolled, and is doing anything but quietly monitoring."""
        return self.wearer.device.enrolled and (self.silent or bool(self.notes))


def states(
    shown: list[Wearer], up: list[Flag], catalogue: list[ModelRelease], now: float
) -> list[WearerState]:
    """Describe some wearers, given the flags that are up. Those who need attention come first."""
    flag_of = {flag.wearer: flag for flag in reversed(up)}
    by_digest: dict[str | None, ModelRelease] = {release.digest: release for release in reversed(catalogue)}
    described = []
    for wearer in shown:
        device = wearer.device
        running = by_digest.get(device.model)
        newest = by_digest.get(device.newest)
        silent = device.is_silent(now)
        notes = _notes(device, running, newest) if device.enrolled else _ending(device)
        flag = flag_of.get(wearer.id)
        if flag:
            out_of_date = silent or device.wrong_protocol or device.condition == STOPPED
            tense = "was up when last heard" if out_of_date else "is up"
            notes.insert(0, f"A {'test flag' if flag.test else 'flag'} {tense}, since {when(flag.began)}.")
        release = running.number if running else None
        described.append(
            WearerState(wearer, silent, bool(flag), release, newest.number if newest else None, notes)
        )
    return sorted(
        described,
        key=lambda one: (not one.wearer.device.enrolled, not one.needs_attention, natural(one.wearer.label)),
    )


def ward_warnings(hub: Hub) -> list[str]:
    """Say which wards have wearers whom no member of staff sees, or no alert channel hears of."""
    if not wards.names(hub):  # then every login and channel covers everyone
        return []
    staff = [login for login in accounts.logins(hub) if not login.admin]
    alerting = [channel for channel in channels.every(hub) if not channel.heartbeat]
    occupied = sorted(wearers.occupied_wards(hub), key=lambda name: natural(name or ""))
    unseen = [ward for ward in occupied if not any(login.sees(ward) for login in staff)]
    unheard = [ward for ward in occupied if alerting and not any(one.hears_of(ward) for one in alerting)]
    return [
        f"{start} these wards: {', '.join(ward or '(no ward)' for ward in found)}."
        for start, found in (("Only administrators see", unseen), ("No alert channel hears of", unheard))
        if found
    ]


def overview(hub: Hub, now: float) -> dict[str, Any]:
    """Return what ``hub status --json`` prints, but for the checks of the database."""
    repository = Repository(hub)
    catalogue = repository.releases()
    described = states(wearers.every(hub), flags.up_now(hub), catalogue, now)
    enrolled = [state for state in described if state.wearer.device.enrolled]
    staff = accounts.logins(hub)
    advice = []
    if os.access(repository.root_key_file(), os.R_OK) and not is_encrypted(repository.root_key_file()):
        advice.append(
            "The root key is on the hub, unencrypted. `sottovoce hub rotate root` encrypts a new one."
        )
    return {
        "address": hub.address._asdict(),
        "releases": [_release_facts(hub, release, enrolled) for release in catalogue],
        "devices": [_device_facts(state) for state in described],
        "flags": [_flag_facts(flag) for flag in reversed(flags.in_period(hub, Period()))],
        "invitations": [
            {"wearer": one.wearer, "label": one.label, "ward": one.ward, "expires": one.expires}
            for one in invitations.unused(hub)
            if one.expires > now
        ],
        "staff": [login.name for login in staff],
        "access": {login.name: {"admin": login.admin, "wards": login.wards} for login in staff},
        "channels": [_channel_facts(channel) for channel in channels.by_name(hub)],
        "warnings": repository.warnings() + ward_warnings(hub) + ([UNSCRUBBED] if hub.needs_scrub else []),
        "advice": advice,
    }


def _notes(device: Device, running: ModelRelease | None, newest: ModelRelease | None) -> list[str]:
    if device.wrong_protocol:
        older = "the device" if (device.refused_protocol or 0) < PROTOCOL else "the hub"
        return [
            f"Refused, so its flags do not arrive. It runs another release of Sottovoce: upgrade {older}."
        ]
    notes = [CONDITIONS.get(device.condition), _UPDATE_FAULTS.get(device.update_fault)]
    if device.condition == Condition.NEEDS_ONBOARDING and running:
        notes[0] = "Keeps its model, but needs three new calm recordings of the wearer."
        if newest and newest.encoder != running.encoder:
            notes.append(f"Release {newest.number} waits for those recordings.")
    if device.replay and device.condition != STOPPED:
        notes.append("Is replaying a recording, as a test.")
    if device.seen_at is None:
        notes.append("Enrolled, but its loop has not started.")
    if running and running.withdrawn:
        notes.append(f"Still runs release {running.number}, which was withdrawn.")
    if device.model and not running:
        notes.append("Runs a model that this hub did not publish.")
    return [note for note in notes if note]


def _ending(device: Device) -> list[str]:
    on = f" on {when(device.ended_at)}" if device.ended_at else ""
    notes = [f"{_ENDINGS[device.standing]}{on}, and no longer reports."]
    if device.erased_open:
        notes.append(
            f"Flags that were deleted with it before anyone acknowledged them: {device.erased_open}."
        )
    return notes


def _release_facts(hub: Hub, release: ModelRelease, enrolled: list[WearerState]) -> dict[str, Any]:
    return {
        **{name: getattr(release, name) for name in ("number", "digest", "percent", "withdrawn")},
        **releases.privacy_of(hub, release)._asdict(),
        "caveats": list(release.caveats),
        "running": sum(state.release == release.number for state in enrolled),
        "offered": sum(release.reaches(state.wearer.device.id) for state in enrolled),
    }


def _device_facts(state: WearerState) -> dict[str, Any]:
    wearer = state.wearer
    of_wearer = ("label", "ward", "margin", "margin_set_at", "episode_minutes", "trends_since")
    of_device = ("id", "standing", "enrolled_at", "seen_at", "condition", "software", "update_fault")
    of_detection = ("margin_in_use", "margin_taken_at", "episode_in_use", "dropped_percent")
    return {
        **{name: getattr(wearer.device, name) for name in (*of_device, *of_detection)},
        **{name: getattr(wearer, name) for name in of_wearer},
        **state._asdict(),
        "wearer": wearer.id,
        "consent": bool(wearer.consent),
        "wrong_protocol": wearer.device.wrong_protocol,
    }


def _flag_facts(flag: Flag) -> dict[str, Any]:
    derived = {"ended": flag.ended, "test": flag.test, "misdated": flag.misdated}
    return flag._asdict() | derived | {"up": bool(flag.up), "replay": bool(flag.replay)}


def _channel_facts(channel: channels.Channel) -> dict[str, Any]:
    """Describe a channel without its URL, which may hold a password."""
    shown = ("name", "ward", "overdue_minutes", "sent_at", "failing_since", "error", "waiting")
    return {name: getattr(channel, name) for name in shown} | {"heartbeat": bool(channel.heartbeat)}
