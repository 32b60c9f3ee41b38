"""The pages for all staff: the ward, a flag, a wearer, a new patient, and the review of outcomes."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.responses import Response

from sottovoce.hub import accounts, channels, flags, invitations, overview, releases, wards, wearers
from sottovoce.hub.database import RETENTION_DAYS
from sottovoce.hub.export import export_flags
from sottovoce.hub.names import ConflictError, InputError, NotFoundError
from sottovoce.hub.repository import Repository
from sottovoce.hub.timeline import LEAST_GAP_MINUTES, Timeline
from sottovoce.hub.times import Period
from sottovoce.hub.web.pages import Page, PageRequest, download, redirect
from sottovoce.protocol.devices import (
    EPISODE_MINUTES,
    MARGIN,
    MAX_EPISODE_MINUTES,
    MAX_MARGIN,
    MIN_EPISODE_MINUTES,
    MIN_MARGIN,
)

RENEW_SECONDS = 15
INVITATION_HOURS = 24
_SENSITIVITIES = {MIN_MARGIN: "Highest", MARGIN: "Standard", 0.4: "Low", 0.6: "Lower", MAX_MARGIN: "Lowest"}
_EPISODES = (MIN_EPISODE_MINUTES, 3, EPISODE_MINUTES, 10, 15, MAX_EPISODE_MINUTES)
_PERIODS = {7: "1 week", 14: "2 weeks", 28: "4 weeks", RETENTION_DAYS: f"{RETENTION_DAYS} days"}
_EXPORTS = {"flags.csv": ("csv", "text/csv"), "fhir.json": ("fhir", "application/fhir+json")}
_FLAGS_A_PAGE = 50


def _ward(visit: PageRequest) -> Response:
    hub = visit.hub
    login = visit.login
    visit.audit("viewed the ward", repeats=True)
    repository = Repository(hub)
    catalogue = repository.releases()
    up = flags.up_now(hub)
    states = overview.states(wearers.every(hub), up, catalogue, visit.now)
    count = flags.count_unacknowledged(hub)
    skipped = visit.number("skip") if visit.number("skip") < count and not login.wall else 0
    running = {state.release for state in states if state.wearer.device.enrolled}
    in_use = [release for release in catalogue if release.number in running]
    return visit.page(
        "ward.html",
        states=states,
        open_count=count,
        open=flags.unacknowledged(hub, limit=_FLAGS_A_PAGE, offset=skipped),
        skipped=skipped,
        still_up=[flag for flag in up if flag.acknowledged_at],
        acknowledged=[] if login.wall else flags.last_acknowledged(hub, 20),
        invited=invitations.unused(hub),
        channels=[
            one
            for one in channels.by_name(hub)
            if not one.heartbeat and (not one.ward or login.sees(one.ward))
        ],
        warnings=overview.ward_warnings(hub) if login.admin else [],
        expiring=login.admin and bool(repository.warnings()),
        releases=[(release, releases.privacy_of(hub, release)) for release in in_use if login.admin],
        silent_minutes=wearers.SILENT_MINUTES,
        renew_seconds=None if visit.text("paused") and not login.wall else RENEW_SECONDS,
    )


def flag_page(visit: PageRequest, error: str | None = None, status: int = 200) -> Response:
    """Show a flag with its form, which after an error holds what was typed.

    The form has a page to itself, so no click can land on another wearer's flag when a list moves.
    """
    flag = flags.get(visit.hub, visit.text("wearer"), visit.text("flag"))
    visit.audit("viewed a flag", flag.wearer)
    draft = {name: visit.text(name) if error else getattr(flag, name) for name in ("outcome", "note")}
    history = flags.history(visit.hub, flag)
    return visit.page(
        "flag.html", status, flag=flag, history=history, draft=draft, error=error, max_note=flags.MAX_NOTE
    )


def _acknowledge(visit: PageRequest) -> Response:
    wearer, flag, outcome, note = map(visit.text, ("wearer", "flag", "outcome", "note"))
    flags.acknowledge(visit.hub, wearer, flag, visit.login.name, outcome, note, seen=visit.number("seen"))
    return redirect("/")


def _wearer(visit: PageRequest) -> Response:
    hub = visit.hub
    wearer = visit.wearer()
    days = _days(visit, 14)
    visit.audit("viewed a wearer", wearer.id)
    up = flags.up_now(hub, wearer.id)
    return visit.page(
        "wearer.html",
        wearer=wearer,
        state=overview.states([wearer], up, Repository(hub).releases(), visit.now)[0],
        open=flags.unacknowledged(hub, wearer.id),
        days=days,
        periods=_PERIODS,
        timeline=Timeline(hub, wearer, days, visit.now),
        least_gap_minutes=LEAST_GAP_MINUTES,
        sensitivities=_SENSITIVITIES,
        episodes=_EPISODES,
        wards=wards.names(hub) if visit.login.admin else [],
        renew_seconds=None if visit.text("paused") else RENEW_SECONDS,
    )


def _set_sensitivity(visit: PageRequest) -> Response:
    wearer = visit.wearer()
    try:
        margin = float(visit.text("margin"))
        minutes = int(visit.text("episode") or wearer.episode_minutes)
    except ValueError as error:
        raise InputError("That is not a sensitivity. Choose one from the list.") from error
    with visit.hub.changing():
        wearers.set_margin(visit.hub, wearer.id, margin)
        wearers.set_shortest_episode(visit.hub, wearer.id, minutes)
    return redirect(f"/wearers/{wearer.id}#sensitivity")


def _next_patient(visit: PageRequest) -> Response:
    visit.require_confirmation()
    wearer = visit.wearer()
    return invite(visit, wearer.label, partial(invitations.invite_next_patient, visit.hub, wearer))


def invite(visit: PageRequest, label: str, issue: Callable[..., object]) -> Response:
    """Have ``issue`` make an invitation for a label, and go to the page that shows it.

    The hub stores only a hash of the secret. The secret is derived from the session and the page's address,
    so that reloading the page shows the same invitation, and nobody else can open it.
    """
    key = secrets.token_hex(16)
    with visit.hub.changing():
        if any(one.expires > visit.now for one in invitations.unused_for(visit.hub, label)):
            raise ConflictError(
                "Nothing was changed, because this label has an invitation that can still be used. "
                "If that one is lost, an administrator can cancel it."
            )
        issue(hours=INVITATION_HOURS, secret=visit.secret(f"invitation {key}"))
    return redirect(f"/invitation?key={key}")


def _invitation(visit: PageRequest) -> Response:
    secret = visit.secret(f"invitation {visit.text('key')}")
    unused = invitations.with_secret(visit.hub, secret)
    if unused is None or unused.expires <= visit.now:
        return visit.page("invitation.html", invitation=None)
    visit.audit("viewed an invitation", unused.wearer)
    return visit.page(
        "invitation.html", invitation=unused, text=invitations.invitation_for(visit.hub, secret).text()
    )


def _review(visit: PageRequest) -> Response:
    hub = visit.hub
    period = visit.period()
    days = _days(visit, RETENTION_DAYS) if period == Period() else None
    period = Period.last_days(days, visit.now) if days else period
    visit.audit("viewed the review")
    figures = flags.by_model(hub, period)
    total = sum(one.counts.total() for one in figures.values())
    published = [
        (release, releases.privacy_of(hub, release), figures.pop(release.digest))
        for release in Repository(hub).releases()
        if release.digest in figures
    ]
    others = sorted(figures.items(), key=lambda one: one[0] or "~")
    facts: dict[str, Any] = {
        "days": days,
        "period": period,
        "periods": _PERIODS,
        "retention_days": RETENTION_DAYS,
    }
    return visit.page("review.html", total=total, releases=published, others=others, **facts)


def _export(visit: PageRequest) -> Response:
    name = visit.text("name")
    if name not in _EXPORTS:
        raise NotFoundError
    kind, media_type = _EXPORTS[name]
    wearer = visit.wearer().id if visit.text("wearer") else None
    return download(export_flags(visit.hub, kind, visit.period(), wearer), name, media_type)


def _days(visit: PageRequest, default: int) -> int:
    return visit.number("days") if visit.number("days") in _PERIODS else default


def _start_wall_screen(visit: PageRequest) -> Response:
    accounts.keep_as_wall_screen(visit.hub, visit.token)
    return redirect("/")


PAGES = (
    Page("GET", "/", _ward),
    Page("POST", "/wall", _start_wall_screen),
    Page("GET", "/acknowledge", flag_page),
    Page("POST", "/acknowledge", _acknowledge, redraw=flag_page),
    Page("GET", "/wearers/{wearer}", _wearer),
    Page("POST", "/wearers/{wearer}/sensitivity", _set_sensitivity),
    Page("POST", "/wearers/{wearer}/next-patient", _next_patient),
    Page("GET", "/invitation", _invitation),
    Page("GET", "/review", _review),
    Page("GET", "/export/{name}", _export),
)
