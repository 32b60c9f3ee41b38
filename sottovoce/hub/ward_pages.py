"""The pages for all staff: the ward, a flag, a wearer, and the review of outcomes."""

from typing import Any

from starlette.responses import Response

from sottovoce.hub import audit, flags, fleet, overview
from sottovoce.hub.accounts import wards
from sottovoce.hub.export import export_flags
from sottovoce.hub.names import InputError
from sottovoce.hub.pages import NotFoundError, Page, Visit, download, redirect
from sottovoce.hub.repository import Repository
from sottovoce.hub.store import DAY, RETENTION_DAYS
from sottovoce.hub.timeline import LEAST_GAP_MINUTES, Timeline
from sottovoce.protocol.devices import MARGIN, MAX_MARGIN, MIN_MARGIN

_SENSITIVITIES = {MIN_MARGIN: "Highest", 0.3: "High", MARGIN: "Standard", 0.6: "Low", MAX_MARGIN: "Lowest"}
_PERIODS = {7: "1 week", 14: "2 weeks", 28: "4 weeks", RETENTION_DAYS: f"{RETENTION_DAYS} days"}
_FLAGS_A_PAGE = 50
REFRESH_SECONDS = 30
_VIEW_SECONDS = 15 * 60


def _ward(visit: Visit) -> Response:
    hub, repository = visit.hub, Repository(visit.hub)
    audit.record_view(hub, "viewed the ward", once_in_seconds=_VIEW_SECONDS)
    offers, count, paused = repository.offers(), flags.count_open(hub), bool(visit.text("paused"))
    devices = overview.devices(hub, offers, visit.now)
    skipped = visit.number("skip") if visit.number("skip") < count else 0
    mine = visit.login.wards
    response = visit.page(
        "ward.html",
        devices=devices,
        open_count=count,
        open=flags.find(hub, flags.OPEN, limit=_FLAGS_A_PAGE, offset=skipped),
        skipped=skipped,
        still_up=flags.find(hub, f"{flags.UP} AND NOT {flags.OPEN}"),
        acknowledged=flags.find(hub, "acknowledged_at IS NOT NULL", order="acknowledged_at DESC", limit=20),
        releases=overview.releases(hub, offers, devices),
        channels=[one for one in overview.channels(hub) if mine is None or one["ward"] in (None, *mine)],
        expiring=bool(repository.warnings()),
        silent_minutes=overview.SILENT_MINUTES,
        refresh_seconds=None if paused else REFRESH_SECONDS,
    )
    if not paused:
        response.headers["Refresh"] = str(REFRESH_SECONDS)
    return response


def _flag(visit: Visit, status: int = 200, fault: str | None = None) -> Response:
    """The form has a page to itself, so no click can land on another wearer's flag when the list moves."""
    device, flag = visit.text("device"), visit.text("flag")
    if not device:
        return redirect("/")
    if not (found := flags.find(visit.hub, "device = ? AND flags.id = ?", device, flag)):
        raise NotFoundError
    audit.record_view(visit.hub, "viewed a flag", device)
    draft = {name: visit.text(name) if fault else found[0][name] for name in ("outcome", "note")}
    history = flags.history(visit.hub, device, flag)
    return visit.page(
        "flag.html", status, flag=found[0], history=history, draft=draft, fault=fault, max_note=flags.MAX_NOTE
    )


def _acknowledge(visit: Visit) -> Response:
    try:
        flags.acknowledge(
            *(visit.hub, visit.text("device"), visit.text("flag"), visit.login.name),
            outcome=visit.text("outcome") or None,
            note=visit.text("note"),
            seen=visit.number("seen"),
        )
    except InputError as error:
        return _flag(visit, 409 if isinstance(error, flags.AlreadyRecordedError) else 400, str(error))
    return redirect("/")


def visible_device(visit: Visit) -> dict[str, Any]:
    """Describe the device that a request names, if it is in the login's wards."""
    found = overview.devices(visit.hub, Repository(visit.hub).offers(), visit.now, visit.text("device"))
    if not found:
        raise NotFoundError
    return found[0]


def _wearer(visit: Visit) -> Response:
    device, days = visible_device(visit), _days(visit, 14)
    audit.record_view(visit.hub, "viewed a wearer", device["id"])
    return visit.page(
        "wearer.html",
        device=device,
        days=days,
        periods=_PERIODS,
        timeline=Timeline(visit.hub, device, days, visit.now),
        least_gap_minutes=LEAST_GAP_MINUTES,
        sensitivities=_SENSITIVITIES,
        wards=wards(visit.hub) if visit.login.admin else [],
    )


def _set_sensitivity(visit: Visit) -> Response:
    device = visible_device(visit)["id"]
    try:
        margin = float(visit.text("margin"))
    except ValueError as error:
        raise InputError("That is not a sensitivity. Choose one from the list.") from error
    fleet.set_margin(visit.hub, device, margin)
    return redirect(f"/wearers/{device}#sensitivity")


def _review(visit: Visit) -> Response:
    hub, days = visit.hub, _days(visit, RETENTION_DAYS)
    audit.record_view(hub, "viewed the review")
    figures = flags.by_model(hub, visit.now - days * DAY)
    releases = overview.releases(hub, Repository(hub).offers(), [])
    rows = [(release, figures.pop(release["digest"])) for release in releases if release["digest"] in figures]
    others = sorted(figures.items(), key=lambda one: one[0] or "~")
    return visit.page("review.html", days=days, periods=_PERIODS, releases=rows, others=others)


def _export(visit: Visit) -> Response:
    device = visible_device(visit)["id"] if visit.text("device") else None
    if visit.text("name") == "flags.csv":
        return download(export_flags(visit.hub, "csv", device), "flags.csv", "text/csv")
    if visit.text("name") == "fhir.json":
        return download(export_flags(visit.hub, "fhir", device), "fhir.json", "application/fhir+json")
    raise NotFoundError


def _days(visit: Visit, default: int) -> int:
    return visit.number("days") if visit.number("days") in _PERIODS else default


PAGES = (
    Page("GET", "/", _ward),
    Page("GET", "/acknowledge", _flag),
    Page("POST", "/acknowledge", _acknowledge),
    Page("GET", "/wearers/{device}", _wearer),
    Page("POST", "/wearers/{device}/sensitivity", _set_sensitivity),
    Page("GET", "/review", _review),
    Page("GET", "/export/{name}", _export),
)
