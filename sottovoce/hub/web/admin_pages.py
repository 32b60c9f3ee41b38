"""The pages for administrators: devices, wards, staff and the audit log."""

from functools import partial

from starlette.responses import Response

from sottovoce.hub import accounts, audit, channels, invitations, overview, wards, wearers
from sottovoce.hub.audit import AuditFilter
from sottovoce.hub.database import RETENTION_DAYS, SCRUB_SECONDS, UNSCRUBBED
from sottovoce.hub.export import export_audit
from sottovoce.hub.names import InputError, NotFoundError, checked_name
from sottovoce.hub.times import Period
from sottovoce.hub.web.pages import Page, PageRequest, download, redirect
from sottovoce.hub.web.ward_pages import invite

_ENTRIES_A_PAGE = 100


def _administration(visit: PageRequest) -> Response:
    hub = visit.hub
    visit.audit("viewed the administration")
    return visit.page(
        "admin.html",
        warnings=overview.ward_warnings(hub) + ([UNSCRUBBED] if hub.needs_scrub else []),
        refused=wearers.with_wrong_protocol(hub),
        invitations=invitations.unused(hub),
        logins=accounts.logins(hub),
        wards=wards.names(hub),
        channels=channels.by_name(hub),
    )


def _invite(visit: PageRequest) -> Response:
    label = visit.text("label")
    return invite(visit, label, partial(invitations.invite, visit.hub, label, ward=visit.text("ward")))


def _replace_device(visit: PageRequest) -> Response:
    wearer = visit.wearer()
    return invite(visit, wearer.label, partial(invitations.invite_replacement, visit.hub, wearer))


def _cancel_invitation(visit: PageRequest) -> Response:
    invitations.cancel(visit.hub, visit.text("wearer"))
    return redirect("/admin")


def _set_ward(visit: PageRequest) -> Response:
    wearer = visit.wearer()
    wearers.set_ward(visit.hub, wearer.id, visit.text("ward"))
    return redirect(f"/wearers/{wearer.id}")


def _revoke(visit: PageRequest) -> Response:
    visit.require_confirmation()
    wearer = visit.wearer()
    wearers.revoke(visit.hub, wearer.id)
    return redirect(f"/wearers/{wearer.id}")


def _erase(visit: PageRequest) -> Response:
    visit.require_confirmation()
    with visit.hub.changing():
        wearer = visit.wearer()
        if wearer.device.enrolled:
            raise InputError("Nothing was erased. Revoke the device first.")
        wearers.erase(visit.hub, wearer.id)
    return redirect("/" if visit.hub.scrub(SCRUB_SECONDS) else "/admin")  # which says what is left


def _add_ward(visit: PageRequest) -> Response:
    wards.add(visit.hub, visit.text("name"))
    return redirect("/admin#wards")


def _rename_ward(visit: PageRequest) -> Response:
    wards.rename(visit.hub, visit.text("ward"), visit.text("name"), merge=bool(visit.text("merge")))
    return redirect("/admin#wards")


def _login(visit: PageRequest) -> Response:
    return visit.page("login.html", member=_other_login(visit), wards=wards.names(visit.hub))


def _add_login(visit: PageRequest) -> Response:
    name = checked_name(visit.text("name"), "a login name")
    with visit.hub.changing():  # or a refusal of the wards would leave a login that sees them all
        if accounts.find_login(visit.hub, name):
            raise InputError(f"There is already a login {name!r}. Choose another name.")
        accounts.set_password(visit.hub, name, visit.new_password())
        return _set_access(visit)


def _set_access(visit: PageRequest) -> Response:
    """Set a login's access. A ticked ward always limits it, whichever button is chosen beside it."""
    role = visit.text("role")
    ticked = visit.fields.getlist("ward")
    only = None if role in ("admin", "all") and not ticked else ticked
    accounts.set_access(visit.hub, _other_login(visit).name, admin=role == "admin", only=only)
    return redirect("/admin#staff")


def _set_password(visit: PageRequest) -> Response:
    accounts.set_password(visit.hub, _other_login(visit).name, visit.new_password())
    return redirect("/admin#staff")


def _remove_login(visit: PageRequest) -> Response:
    visit.require_confirmation()
    accounts.remove_login(visit.hub, _other_login(visit).name)
    return redirect("/admin#staff")


def _audit_log(visit: PageRequest) -> Response:
    visit.audit("viewed the audit log")
    wanted = AuditFilter(visit.period(), visit.text("name"), visit.text("wearer"))
    entries = list(
        audit.entries(visit.hub, wanted, newest=_ENTRIES_A_PAGE + 1, before=visit.number("before"))
    )
    return visit.page(
        "audit.html",
        entries=entries[:_ENTRIES_A_PAGE],
        older=entries[-2].id if len(entries) > _ENTRIES_A_PAGE else None,
        query={name: visit.text(name) for name in ("name", "from", "to", "wearer")},
        logins=accounts.logins(visit.hub),
        days=RETENTION_DAYS,
    )


def _export_audit_log(visit: PageRequest) -> Response:
    period = visit.period()
    if period == Period():
        period = Period.last_days(RETENTION_DAYS, visit.now)
    wanted = AuditFilter(period, visit.text("name"), visit.text("wearer"))
    lines = list(export_audit(visit.hub, wanted))  # while the hub is open
    return download(iter(lines), "audit.csv", "text/csv")


def _other_login(visit: PageRequest) -> accounts.Login:
    """Return the login that a request names. Nobody changes their own, so an administrator is left."""
    member = accounts.find_login(visit.hub, visit.text("name"))
    if member is None:
        raise NotFoundError
    if member.name == visit.login.name:
        raise InputError("This is your own login. Ask another administrator to change it.")
    return member


PAGES = tuple(
    Page(method, path, handle, admin=True)
    for method, path, handle in (
        ("GET", "/admin", _administration),
        ("POST", "/admin/invite", _invite),
        ("POST", "/admin/cancel", _cancel_invitation),
        ("POST", "/admin/add-ward", _add_ward),
        ("POST", "/admin/rename-ward", _rename_ward),
        ("POST", "/wearers/{wearer}/ward", _set_ward),
        ("POST", "/wearers/{wearer}/replace", _replace_device),
        ("POST", "/wearers/{wearer}/revoke", _revoke),
        ("POST", "/wearers/{wearer}/erase", _erase),
        ("GET", "/admin/login", _login),
        ("POST", "/admin/add", _add_login),
        ("POST", "/admin/access", _set_access),
        ("POST", "/admin/password", _set_password),
        ("POST", "/admin/remove", _remove_login),
        ("GET", "/audit", _audit_log),
        ("GET", "/audit.csv", _export_audit_log),
    )
)
