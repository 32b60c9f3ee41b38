"""Sessions, forms and certificates, by plain requests."""

import re
import socket
import sqlite3
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta

import pytest

from sottovoce.hub import accounts, serving, wearers
from sottovoce.hub import flags as hub_flags
from sottovoce.hub.web import admin_pages, ward_pages
from sottovoce.hub.web import app as staff
from sottovoce.net import web
from sottovoce.net.pki.certificates import AUTHORITY_CERTIFICATE, Authority, new_key
from sottovoce.protocol.devices import DeviceFlag
from tests.support.hub import eventually
from tests.support.staff import PASSWORD, Client, call


def cookie_of(served):
    return call(served, "/sign-in", {"name": "nurse", "password": PASSWORD}).headers["set-cookie"]


def test_acknowledging_needs_a_session_and_the_pages_own_form(ward):
    cookie, flag = cookie_of(ward), {"wearer": ward.flagged, "flag": "one", "outcome": "test"}
    assert all(word in cookie for word in ("HttpOnly", "Secure", "SameSite=lax"))
    form = flag | {"token": re.search(r'name="token" value="(\w+)"', call(ward, cookie=cookie).text)[1]}
    for attempt, headers in (
        (form, {}),
        (flag | {"token": "0" * 32}, {}),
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


@pytest.mark.slow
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


@pytest.mark.slow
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
    wearers.revoke(ward.hub, ward.flagged)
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


@pytest.mark.slow
def test_staff_neither_see_nor_change_anything_of_another_ward(ward):
    other = ward.add(
        "Room 9", DeviceFlag("nine", time.time(), None), DeviceFlag("old", None, time.time()), ward="South"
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
            f"/acknowledge?wearer={device}&flag=nine",
            f"/export/flags.csv?wearer={device}",
        ):
            assert (admin.get(path).status, nurse.get(path).status) == (200, 404)
            assert nurse.get(path).text == nurse.get("/wearers/nobody").text
        assert nurse.post("/acknowledge", wearer=device, flag="nine", outcome="test").status == 404
        assert nurse.post(f"/wearers/{device}/sensitivity", margin=0.8).status == 404
        assert nurse.post(f"/wearers/{device}/next-patient", sure="on").status == 404
    assert ward.status() == before
    accounts.set_access(ward.hub, "nurse", admin=False, only=["South"])  # holds for a session that is open
    assert "Room 9" in (text := nurse.get("/").text) and "Room 1" not in text


@pytest.mark.slow
def test_every_administrators_page_refuses_other_staff_and_strangers(ward):
    nurse, before = Client(ward, "nurse"), ward.status()
    form = {"name": "nurse", "role": "admin", "label": "x", "ward": "x", "sure": "on", "password": PASSWORD}
    for page in admin_pages.PAGES:
        path = page.path.format(wearer=ward.flagged)
        answer = nurse.post(path, **form) if page.method == "POST" else nurse.get(path)
        assert (answer.status, "for administrators" in answer.text) == (403, True), path
        assert "<h1>Sign in" in call(ward, path, form if page.method == "POST" else None).text
    assert ward.status() == before
    assert "nurse,signed in" in Client(ward, "admin").get("/audit.csv").text


@pytest.mark.slow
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
        (
            "/admin/add",
            {"name": "NURSE", "password": PASSWORD, "again": PASSWORD, "role": "all"},
            "already a login",
        ),
        (
            "/admin/add",
            {"name": "new", "password": PASSWORD, "again": PASSWORD, "role": "some"},
            "No ward was chosen",
        ),
        ("/admin/invite", {"label": "Room 2", "ward": "Nroth"}, "There is no ward"),
        ("/wearers/{}/ward", {"ward": "Nroth"}, "There is no ward"),
        ("/wearers/{}/next-patient", {}, "Tick the box"),
        ("/admin/add", {"name": "new", "password": PASSWORD, "role": "all"}, "two passwords differ"),
        ("/admin/password", {"name": "nurse", "password": PASSWORD, "again": "x"}, "two passwords differ"),
        ("/password", {"present": PASSWORD, "password": PASSWORD + "2"}, "two passwords differ"),
        ("/admin/access", {"name": "Admin", "role": "all"}, "your own login"),
        ("/admin/remove", {"name": "admin", "sure": "on"}, "your own login"),
        (
            "/password",
            {"present": "a guess", "password": PASSWORD, "again": PASSWORD},
            "present password is wrong",
        ),
    ],
)
def test_a_bad_form_is_refused_in_words_and_changes_nothing(ward, path, form, said):
    before = ward.status()
    answer = Client(ward, "admin").post(path.format(ward.flagged), wearer=ward.flagged, flag="one", **form)
    assert (answer.status, said in answer.text, ward.status()) == (400, True, before)


def test_two_nurses_at_one_flag_do_not_overwrite_each_other_unawares(ward):
    form = {"wearer": ward.flagged, "flag": "one", "seen": 0}
    for _ in range(2):  # a form that is sent twice
        assert Client(ward, "nurse").post("/acknowledge", outcome="confirmed", **form).status == 303
    late = Client(ward, "admin").post("/acknowledge", outcome="test", note="my words", **form)
    assert (late.status, "nurse has just recorded" in late.text, "my words" in late.text) == (409, True, True)
    assert [
        entry.outcome for entry in hub_flags.history(ward.hub, hub_flags.get(ward.hub, ward.flagged, "one"))
    ] == ["confirmed"]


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
    assert (
        nurse.post("/password", present=PASSWORD, password=PASSWORD + "2", again=PASSWORD + "2").status == 303
    )
    assert "Room 1" not in nurse.get("/").text and accounts.has_password(ward.hub, "nurse", PASSWORD + "2")


def test_more_open_flags_than_fit_a_page_can_all_be_reached(ward):
    ward.report(ward.flagged, *(DeviceFlag(f"f{number}", 1.7e9 + number, 1.7e9 + 99) for number in range(70)))
    nurse = Client(ward, "nurse")
    first = nurse.get("/").text
    second = nurse.get(re.search(r'href="(\S+)">Older flags', first)[1]).text
    assert len(set(re.findall(r'name="flag" value="(\w+)"', first + second))) == 71


@pytest.mark.slow
def test_an_address_that_tries_many_names_is_slowed_and_locks_nobody_out(ward, monkeypatch):
    monkeypatch.setattr(staff, "_ATTEMPTS", 1)  # so that each name uses up all its attempts at once
    monkeypatch.setattr(staff, "_TURN_SECONDS", 0.01)
    ward.restart()
    for name in range(25):
        assert call(ward, "/sign-in", {"name": name, "password": "a guess"}, source="127.0.0.5").status == 403
    right = {"name": "nurse", "password": PASSWORD}
    with monkeypatch.context() as patch:
        patch.setattr(staff, "_MOST_WAITING", 0)  # as if its queue were full
        assert call(ward, "/sign-in", right, source="127.0.0.5").status == 429
        assert call(ward, "/sign-in", right, source="127.0.0.6").status == 303
    assert call(ward, "/sign-in", right, source="127.0.0.5").status == 303


def test_a_form_that_is_sent_twice_at_once_is_done_once_and_succeeds_twice(ward):
    admin = Client(ward, "admin")
    passwords = {"password": PASSWORD + "2", "again": PASSWORD + "2"}
    hub_flags.acknowledge(ward.hub, ward.flagged, "one", "nurse", "test")
    for path, form in (
        ("/admin/add", {"name": "new", "role": "all", **passwords}),
        ("/admin/remove", {"name": "new", "sure": "on"}),
        ("/admin/rename-ward", {"ward": "North", "name": "Birch"}),
        (f"/wearers/{ward.flagged}/next-patient", {"sure": "on"}),
        (f"/wearers/{ward.flagged}/erase", {"sure": "on"}),
        ("/admin/invite", {"label": "Room 2"}),
        ("/password", {"present": PASSWORD, **passwords}),
    ):
        with ThreadPoolExecutor() as pool:
            sent = [pool.submit(admin.post, path, once="a page", **form) for _ in range(2)]
        answers = {(one.result().status, one.result().headers["location"]) for one in sent}
        assert [status for status, _ in answers] == [303], path
    assert [one["label"] for one in ward.status()["invitations"]] == ["Room 1", "Room 2"]


def test_a_ticked_ward_limits_a_login_even_where_no_script_runs(ward):
    admin = Client(ward, "admin")
    accounts.set_access(ward.hub, "nurse", admin=False, only=None)
    assert admin.post("/admin/access", name="nurse", role="all", ward="North").status == 303
    assert accounts.find_login(ward.hub, "nurse").wards == ("North",)


@pytest.mark.slow
def test_a_wall_screen_can_read_the_ward_page_and_nothing_else(ward):
    screen = Client(ward, "admin")
    screen.post("/wall")
    before = ward.status()
    form = {
        "wearer": ward.flagged,
        "flag": "one",
        "outcome": "test",
        "margin": 0.8,
        "sure": "on",
        "label": "x",
    }
    for page in (*ward_pages.PAGES[1:], *admin_pages.PAGES):
        path = page.path.format(wearer=ward.flagged, name="flags.csv")
        if page.method == "POST":
            assert screen.post(path, **form).status == 403, path
        else:
            assert screen.get(path).headers["location"] == "/", path
    assert screen.post("/password", present=PASSWORD, password=PASSWORD, again=PASSWORD).status == 403
    assert ward.status() == before and "Room 1" in screen.get("/").text
    accounts.set_password(ward.hub, "admin", PASSWORD)
    assert "Room 1" not in screen.get("/").text


def test_the_hubs_own_certificate_is_replaced_only_when_it_is_damaged_or_nearly_over(served):
    pem, key = served.hub.folder / "staff-page.pem", new_key()
    authority = Authority.load(served.hub.folder)
    ageing = authority.issue_server(
        key, ["127.0.0.1", "localhost"], days=90, now=datetime.now(UTC) - timedelta(80)
    )
    for content in (ageing + key, b"damaged"):
        pem.write_bytes(content)
        served.restart()
        assert pem.read_bytes() != content and call(served).status == 200
