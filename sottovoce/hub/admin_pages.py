"""The pages for administrators: devices, staff and the audit log."""

from starlette.responses import Response

from sottovoce.hub import accounts, audit, fleet, overview
from sottovoce.hub.export import export_audit
from sottovoce.hub.names import InputError, checked_name, natural
from sottovoce.hub.pages import NotFoundError, Page, Visit, download, redirect
from sottovoce.hub.store import DAY, RETENTION_DAYS
from sottovoce.hub.ward_pages import visible_device

_INVITATION_HOURS = 24
_ENTRIES_A_PAGE = 100


def _administration(visit: Visit) -> Response:
    hub = visit.hub
    audit.record_view(hub, "viewed the administration")
    return visit.page(
        "admin.html",
        invitations=sorted(fleet.pending_invitations(hub, visit.now), key=lambda one: natural(one["label"])),
        logins=accounts.logins(hub),
        wards=accounts.wards(hub),
        channels=overview.channels(hub),
    )


def _invite(visit: Visit) -> Response:
    invitation = fleet.invite(visit.hub, visit.text("label"), _INVITATION_HOURS, visit.text("ward"))
    return visit.page(
        "invitation.html", label=visit.text("label"), text=invitation.text(), hours=_INVITATION_HOURS
    )


def _cancel_invitation(visit: Visit) -> Response:
    fleet.cancel_invitation(visit.hub, visit.text("label"))
    return redirect("/admin")


def _set_ward(visit: Visit) -> Response:
    fleet.set_ward(visit.hub, device := visible_device(visit)["id"], visit.text("ward"))
    return redirect(f"/wearers/{device}")


def _revoke(visit: Visit) -> Response:
    _require_confirmation(visit)
    fleet.revoke(visit.hub, device := visible_device(visit)["id"])
    return redirect(f"/wearers/{device}")


def _erase(visit: Visit) -> Response:
    _require_confirmation(visit)
    if (device := visible_device(visit))["standing"] == "enrolled":
        raise InputError("Nothing was erased. Revoke the device first.")
    fleet.erase(visit.hub, [device["id"]])
    return redirect("/")


def _login(visit: Visit) -> Response:
    if (member := accounts.find_login(visit.hub, visit.text("name"))) is None:
        raise NotFoundError
    return visit.page("login.html", member=member, wards=accounts.wards(visit.hub))


def _add_login(visit: Visit) -> Response:
    name = checked_name(visit.text("name"), "a login name")
    with visit.hub.changing():  # or a refusal of the wards would leave a login that sees them all
        if accounts.find_login(visit.hub, name):
            raise InputError(f"There is already a login {name!r}. Choose another name.")
        accounts.set_password(visit.hub, name, visit.text("password"))
        _set_access(visit)
    return redirect("/admin#staff")


def _set_access(visit: Visit) -> Response:
    role = visit.text("role")
    only = None if role in ("admin", "all") else visit.fields.getlist("ward")
    accounts.set_access(visit.hub, _other_login(visit), admin=role == "admin", only=only)
    return redirect("/admin#staff")


def _set_password(visit: Visit) -> Response:
    accounts.set_password(visit.hub, _other_login(visit), visit.text("password"))
    return redirect("/admin#staff")


def _remove_login(visit: Visit) -> Response:
    _require_confirmation(visit)
    accounts.remove_login(visit.hub, _other_login(visit))
    return redirect("/admin#staff")


def _audit_log(visit: Visit) -> Response:
    audit.record_view(visit.hub, "viewed the audit log")
    subject = visit.text("device")
    entries = audit.latest(visit.hub, _ENTRIES_A_PAGE + 1, before=visit.number("before"), subject=subject)
    older = entries[-2]["id"] if len(entries) > _ENTRIES_A_PAGE else None
    return visit.page(
        "audit.html", entries=entries[:_ENTRIES_A_PAGE], older=older, subject=subject, days=RETENTION_DAYS
    )


def _export_audit_log(visit: Visit) -> Response:
    lines = list(export_audit(visit.hub, visit.now - RETENTION_DAYS * DAY))  # while the hub is open
    return download(iter(lines), "audit.csv", "text/csv")


def _other_login(visit: Visit) -> str:
    """Nobody changes their own login here, so there is always an administrator left."""
    if (member := accounts.find_login(visit.hub, visit.text("name"))) is None:
        raise NotFoundError
    if member.name == visit.login.name:
        raise InputError("This is your own login. Ask another administrator to change it.")
    return member.name


def _require_confirmation(visit: Visit) -> None:
    if not visit.text("sure"):
        raise InputError("Nothing was changed. Tick the box to confirm.")


PAGES = tuple(
    Page(method, path, handle, admin=True)
    for method, path, handle in (
        ("GET", "/admin", _administration),
        ("POST", "/admin/invite", _invite),
        ("POST", "/admin/cancel", _cancel_invitation),
        ("POST", "/wearers/{device}/ward", _set_ward),
        ("POST", "/wearers/{device}/revoke", _revoke),
        ("POST", "/wearers/{device}/erase", _erase),
        ("GET", "/admin/login", _login),
        ("POST", "/admin/add", _add_login),
        ("POST", "/admin/access", _set_access),
        ("POST", "/admin/password", _set_password),
        ("POST", "/admin/remove", _remove_login),
        ("GET", "/audit", _audit_log),
        ("GET", "/audit.csv", _export_audit_log),
    )
)
