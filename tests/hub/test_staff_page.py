"""Sessions, forms and certificates, by plain requests."""

import re
import socket
import sqlite3
import ssl
import time
from contextlib import ExitStack, suppress

import pytest

from sottovoce.hub import accounts, admin_pages, fleet, serving, staff
from sottovoce.hub import flags as hub_flags
from sottovoce.net import web
from sottovoce.net.pki.certificates import AUTHORITY_CERTIFICATE, Authority, new_key
from sottovoce.protocol.devices import DeviceFlag
from tests.hub.rig import eventually
from tests.hub.staff import PASSWORD, Client, call


def cookie_of(served):
    return call(served, "/sign-in", {"name": "nurse", "password": PASSWORD}).headers["set-cookie"]


def test_acknowledging_needs_a_session_and_the_pages_own_form(ward):
    cookie, flag = cookie_of(ward), {"device": ward.flagged, "flag": "one"}
    assert all(word in cookie for word in ("HttpOnly", "Secure", "SameSite=lax"))
    form = flag | {"token": re.search(r'name="token" value="(\w+)"', call(ward, cookie=cookie).text)[1]}
    for attempt, headers in (
        (form, {}),
        (flag | {"token": accounts.form_token("")}, {}),
        (flag | {"token": "é"}, {"cookie": cookie}),
        (form, {"cookie": cookie, "sec_fetch_site": "cross-site"}),
    ):
        assert call(ward, "/acknowledge", attempt, **headers).status == 403
        assert ward.status()["flags"][0]["acknowledged_by"] is None
    assert call(ward, "/acknowledge", form | {"more": "x" * 70_000}, cookie=cookie).status == 413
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


def test_connections_past_the_limit_are_turned_away_until_others_close(served, monkeypatch):
    monkeypatch.setattr(web, "_PATIENCE_SECONDS", 600)
    trust = ssl.create_default_context(cafile=served.hub.folder / AUTHORITY_CERTIFICATE)
    with ExitStack() as held:
        for _ in range(200):
            plain = socket.create_connection(("127.0.0.1", served.address.staff), 60)
            held.enter_context(trust.wrap_socket(plain, server_hostname="127.0.0.1"))
        assert call(served).status == 503
    eventually(lambda: call(served).status == 200)


def test_a_flag_is_not_passed_off_as_that_of_the_labels_next_wearer(ward):
    cookie = cookie_of(ward)
    assert "revoked" not in call(ward, cookie=cookie).text
    fleet.revoke(ward.hub, ward.flagged)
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
    (pem := tmp_path / "page.pem").write_bytes(clinic.issue_server(key, ["127.0.0.1"], days=1) + key)
    unserved.start(staff_files=(pem, pem))
    pem.write_bytes(clinic.issue_server(new_key(), ["127.0.0.1"], days=1) + key)
    eventually(lambda: any("not a certificate and its key" in line for line in unserved.log))
    assert "Sign in" in call(unserved, authority=tmp_path / AUTHORITY_CERTIFICATE).text


def test_staff_neither_see_nor_change_anything_of_another_ward(ward):
    other = ward.add(
        "Room 9", DeviceFlag("nine", time.time(), None), DeviceFlag("old", 9e8, 9e8), ward="South"
    )
    hub_flags.acknowledge(ward.hub, other, "old", "admin", "confirmed", "a private note")
    unplaced = ward.add("Room 9b", DeviceFlag("nine", time.time(), None))
    nurse, admin = Client(ward, "nurse"), Client(ward, "admin")
    for path in ("/", "/export/flags.csv", "/export/fhir.json"):
        assert "Room 9" in admin.get(path).text
        assert "Room 1" in (text := nurse.get(path).text) and not re.search("Room 9|South|private", text)
    confirmed = 'data-name="Confirmed">1<'
    assert confirmed in admin.get("/review").text and confirmed not in nurse.get("/review").text
    before = ward.status()
    for device in (other, unplaced):
        for path in (
            f"/wearers/{device}",
            f"/acknowledge?device={device}&flag=nine",
            f"/export/flags.csv?device={device}",
        ):
            assert (admin.get(path).status, nurse.get(path).status) == (200, 404)
            assert nurse.get(path).text == nurse.get("/wearers/nobody").text
        assert nurse.post("/acknowledge", device=device, flag="nine", outcome="test").status == 404
        assert nurse.post(f"/wearers/{device}/sensitivity", margin=0.8).status == 404
    assert ward.status() == before
    accounts.set_access(ward.hub, "nurse", admin=False, only=["South"])  # holds for a session that is open
    assert "Room 9" in (text := nurse.get("/").text) and "Room 1" not in text


def test_every_administrators_page_refuses_other_staff_and_strangers(ward):
    nurse, before = Client(ward, "nurse"), ward.status()
    form = {"name": "nurse", "role": "admin", "label": "x", "ward": "x", "sure": "on", "password": PASSWORD}
    for page in admin_pages.PAGES:
        path = page.path.format(device=ward.flagged)
        answer = nurse.post(path, **form) if page.method == "POST" else nurse.get(path)
        assert (answer.status, "for administrators" in answer.text) == (403, True), path
        assert "<h1>Sign in" in call(ward, path, form if page.method == "POST" else None).text
    assert ward.status() == before
    assert "nurse,signed in" in Client(ward, "admin").get("/audit.csv").text


@pytest.mark.parametrize(
    ("path", "form", "said"),
    [
        ("/acknowledge", {"outcome": "maybe"}, "not an outcome"),
        ("/acknowledge", {"outcome": "test", "note": "x" * 1001}, "at most 1,000"),
        ("/acknowledge", {"outcome": "test", "note": "a\0b"}, "plain text"),
        *(("/wearers/{}/sensitivity", {"margin": one}, "from 0.2 to 0.8") for one in (0.19, 0.81, "nan")),
        ("/wearers/{}/sensitivity", {"margin": "high"}, "not a sensitivity"),
        ("/wearers/{}/revoke", {}, "Tick the box"),
        ("/wearers/{}/erase", {"sure": "on"}, "Revoke the device first"),
        ("/admin/invite", {"label": "ROOM 1"}, "already enrolled"),
        ("/admin/invite", {"label": "Room 2", "ward": "x" * 61}, "1 to 60"),
        ("/admin/add", {"name": "NURSE", "password": PASSWORD, "role": "all"}, "already a login"),
        ("/admin/add", {"name": "new", "password": PASSWORD, "role": "some"}, "No ward was chosen"),
        ("/admin/access", {"name": "Admin", "role": "all"}, "your own login"),
        ("/admin/remove", {"name": "admin", "sure": "on"}, "your own login"),
        ("/password", {"present": "a guess", "password": PASSWORD}, "present password is wrong"),
    ],
)
def test_a_bad_form_is_refused_in_words_and_changes_nothing(ward, path, form, said):
    before = ward.status()
    answer = Client(ward, "admin").post(path.format(ward.flagged), device=ward.flagged, flag="one", **form)
    assert (answer.status, said in answer.text, ward.status()) == (400, True, before)


def test_two_nurses_at_one_flag_do_not_overwrite_each_other_unawares(ward):
    form = {"device": ward.flagged, "flag": "one", "seen": 0}
    for _ in range(2):  # a form that is sent twice
        assert Client(ward, "nurse").post("/acknowledge", outcome="confirmed", **form).status == 303
    late = Client(ward, "admin").post("/acknowledge", outcome="test", note="my words", **form)
    assert (late.status, "nurse has just recorded" in late.text, "my words" in late.text) == (409, True, True)
    assert [entry["outcome"] for entry in hub_flags.history(ward.hub, ward.flagged, "one")] == ["confirmed"]


def test_signing_in_leads_to_the_page_that_was_asked_for_and_never_off_the_hub(ward):
    def after(wanted):
        return call(ward, "/sign-in", {"name": "nurse", "password": PASSWORD, "next": wanted}).headers[
            "location"
        ]

    assert f'name="next" value="/wearers/{ward.flagged}"' in call(ward, f"/wearers/{ward.flagged}").text
    assert after(f"/wearers/{ward.flagged}") == f"/wearers/{ward.flagged}"
    assert {after(one) for one in ("//other.example", "https://other.example", "/\\other.example")} == {"/"}


def test_staff_change_their_own_password_which_ends_their_sessions(ward):
    nurse = Client(ward, "nurse")
    assert "is changed" in nurse.post("/password", present=PASSWORD, password=PASSWORD + "2").text
    assert "Room 1" not in nurse.get("/").text and accounts.has_password(ward.hub, "nurse", PASSWORD + "2")


def test_more_open_flags_than_fit_a_page_can_all_be_reached(ward):
    ward.report(ward.flagged, *(DeviceFlag(f"f{number}", 1.7e9 + number, 1.7e9 + 99) for number in range(70)))
    nurse = Client(ward, "nurse")
    first = nurse.get("/").text
    second = nurse.get(re.search(r'href="(\S+)">Older flags', first)[1]).text
    assert len(set(re.findall(r'name="flag" value="(\w+)"', first + second))) == 71
    assert "Refresh" in nurse.get("/").headers and "Refresh" not in nurse.get("/?paused=1").headers
