import http.client
import re
import socket
import sqlite3
import ssl
import time
from contextlib import closing, suppress
from urllib.parse import urlencode

import pytest

from sottovoce import web
from sottovoce.hub import accounts, fleet, serving, staff
from sottovoce.pki.certificates import AUTHORITY_CERTIFICATE, Authority, new_key
from sottovoce.protocol.devices import Condition, Flag, Health, Report
from tests.browser import browser_page
from tests.hub.rig import eventually

PASSWORD = "a long enough pässword"
HOSTILE = "<img src=x onerror=alert(1)>"


def tell(served, label, condition=Condition.MONITORING, *flags, consent=True):
    device = served.device(label, consent=consent).enrolment.device
    digest = served.status()["releases"][0]["digest"]
    report = Report(health=Health(condition, digest, flags), software="1", newest=digest, update_fault=None)
    fleet.record(served.hub, device, report)
    return device


@pytest.fixture
def ward(served):
    served.publish("first")
    accounts.set_password(served.hub, "nurse", PASSWORD)
    served.flagged = tell(served, "Room 1", Condition.MONITORING, Flag("one", time.time() - 900, None))
    return served


def call(served, path="/", form=None, authority=None, **headers):
    """A request that checks the page's certificate."""
    trust = ssl.create_default_context(cafile=authority or served.hub.folder / AUTHORITY_CERTIFICATE)
    with closing(http.client.HTTPSConnection("127.0.0.1", served.address.staff, context=trust)) as line:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        line.request("GET" if form is None else "POST", path, form and urlencode(form), named)
        answer = line.getresponse()
        answer.text = answer.read().decode()
    return answer


def cookie_of(served):
    return call(served, "/sign-in", {"name": "nurse", "password": PASSWORD}).headers["set-cookie"]


def test_staff_sign_in_see_flags_and_silent_devices_and_acknowledge_in_a_real_browser(ward, tmp_path):
    tell(ward, HOSTILE, Condition.MONITORING, Flag("two", None, None))
    tell(ward, "Room 3", Condition.NO_MICROPHONE, consent=False)
    ward.hub.rows("UPDATE devices SET seen_at = seen_at - 7300 WHERE id = ?", tell(ward, "Home visit 4"))
    url = f"https://127.0.0.1:{ward.address.staff}/"
    with browser_page(ignore_https_errors=True) as seen:
        page = seen.page
        page.goto(url)
        assert "Room" not in page.content()
        page.screenshot(path=tmp_path / "sign-in.png")
        page.get_by_label("Name").fill("Nurse")
        page.get_by_label("Password").fill(PASSWORD)
        page.keyboard.press("Enter")
        page.get_by_text("Flags to review (2)").wait_for()
        assert HOSTILE in page.inner_text("#flags")
        assert re.search(r"Home visit 4\s+Last heard 2 hours ago", page.inner_text("#silent"))
        assert re.search(r"Room 3\s+No consent to flags\s+Cannot hear", page.inner_text("#devices"))
        page.get_by_role("button", name="Acknowledge the flag of Room 1").click()
        page.get_by_text("Flags to review (1)").wait_for()
        assert re.search(r"Room 1.*by nurse", page.inner_text("#acknowledged"))
        for width in (1100, 380):
            page.set_viewport_size({"width": width, "height": 800})
            page.screenshot(path=tmp_path / f"devices-{width}.png", full_page=True)
            assert not seen.scrolls_sideways()
        page.get_by_role("button", name="Sign out").click()
        page.get_by_label("Password").wait_for()
        page.go_back()
        assert "Room" not in page.content()
    assert seen.errors == []
    assert all(request.startswith(url) for request in seen.requests)


def test_acknowledging_needs_a_session_and_the_pages_own_form(ward):
    cookie, flag = cookie_of(ward), {"device": ward.flagged, "flag": "one"}
    assert all(word in cookie for word in ("HttpOnly", "Secure", "SameSite=strict"))
    form = flag | {"token": re.search(r'name="token" value="(\w+)"', call(ward, cookie=cookie).text)[1]}
    for attempt, headers in (
        (form, {}),
        (flag | {"token": accounts.form_token("")}, {}),
        (flag | {"token": "é"}, {"cookie": cookie}),
        (form, {"cookie": cookie, "sec_fetch_site": "cross-site"}),
    ):
        assert call(ward, "/acknowledge", attempt, **headers).status == 403
        assert ward.status()["flags"][0]["acknowledged_by"] is None
    assert call(ward, "/acknowledge", form | {"more": "x" * 5000}, cookie=cookie).status == 413
    assert call(ward, "/acknowledge", form, cookie=cookie).status == 303
    assert ward.status()["flags"][0]["acknowledged_by"] == "nurse"


@pytest.mark.parametrize("ending", ["new password", "removal", "expiry"])
def test_a_session_ends(ward, ending):
    cookie = cookie_of(ward)
    assert "Room 1" in call(ward, cookie=cookie).text
    {
        "new password": lambda: accounts.set_password(ward.hub, "Nurse", PASSWORD + "2"),
        "removal": lambda: accounts.remove_login(ward.hub, "nurse"),
        "expiry": lambda: ward.hub.rows("UPDATE sessions SET expires = expires - 12 * 3600"),
    }[ending]()
    assert "Room 1" not in call(ward, cookie=cookie).text


def test_guessing_is_slowed_and_does_not_reveal_names(ward, monkeypatch):
    monkeypatch.setattr(staff, "_ATTEMPTS", 2)
    ward.stop()
    ward.start()
    unknown, wrong = (call(ward, "/sign-in", {"name": name, "password": "guess"}) for name in ("x", "nurse"))
    assert (unknown.status, unknown.text) == (wrong.status, wrong.text)
    assert call(ward, "/sign-in", {"name": "NURSE", "password": ""}).status == 403
    assert call(ward, "/sign-in", {"name": "nurse ", "password": PASSWORD}).status == 429


def test_a_caller_who_never_finishes_a_request_does_not_keep_a_connection(served, monkeypatch):
    monkeypatch.setattr(web, "_PATIENCE_SECONDS", 1)
    trust = ssl.create_default_context(cafile=served.hub.folder / AUTHORITY_CERTIFICATE)
    plain = socket.create_connection(("127.0.0.1", served.address.staff), 60)
    with (
        trust.wrap_socket(plain, server_hostname="127.0.0.1") as line,
        suppress(ConnectionError, ssl.SSLError),
    ):
        line.sendall(b"GET / HTTP/1.1\r\n")
        assert line.recv(1) == b""  # waiting for ever would be a TimeoutError


def test_a_flag_is_not_passed_off_as_that_of_the_labels_next_wearer(ward):
    cookie = cookie_of(ward)
    assert "revoked" not in call(ward, cookie=cookie).text
    fleet.revoke(ward.hub, "Room 1")
    assert "Someone else may have this label" in call(ward, cookie=cookie).text


def test_on_a_full_disk_staff_are_told_that_nothing_was_saved(ward, monkeypatch):
    def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(accounts, "sign_in", full)
    answer = call(ward, "/sign-in", {"name": "nurse", "password": PASSWORD})
    assert (answer.status, "nothing was saved" in answer.text) == (503, True)


def test_the_clinics_own_certificate_is_used_and_outlasts_a_bad_renewal(unserved, tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "_UPKEEP_SECONDS", 0)
    clinic, key = Authority.create("Clinic"), new_key()
    clinic.save(tmp_path)
    (own := tmp_path / "page.pem").write_bytes(clinic.issue_server(key, ["127.0.0.1"], days=1) + key)
    unserved.start(staff_files=(own, own))
    own.write_bytes(clinic.issue_server(new_key(), ["127.0.0.1"], days=1) + key)
    eventually(lambda: any("not a certificate and its key" in line for line in unserved.log))
    assert "Sign in" in call(unserved, authority=tmp_path / AUTHORITY_CERTIFICATE).text
