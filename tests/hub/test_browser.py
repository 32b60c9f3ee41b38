"""The staff pages as staff use them, in a real browser."""

import base64
import csv
import hashlib
import ipaddress
import json
import re
import resource
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from subprocess import PIPE
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from examples.ward import populate
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.edge.hub_client import client, connection
from sottovoce.edge.hub_client.joining import leave
from sottovoce.hub import accounts, audit, flags, invitations, reports, repository, serving, wearers
from sottovoce.hub.times import DAY
from sottovoce.hub.web import app as staff
from sottovoce.hub.web import ward_pages
from sottovoce.net.pki.certificates import Authority, new_key
from sottovoce.net.supervision import stop
from sottovoce.protocol.devices import PROTOCOL, Condition, Consent, DeviceFlag
from tests.support.browser import chromium, new_page
from tests.support.cli import sottovoce
from tests.support.hub import eventually, write_bundle
from tests.support.staff import PASSWORD, Client, call, sign_in

pytestmark = pytest.mark.slow

HOSTILE = '"><img src=x onerror=alert(1)>{{7*7}}'
BROKEN_WORDS = """() => {
    const broken = [], main = document.querySelector("main");
    const walker = document.createTreeWalker(main, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
        for (const word of walker.currentNode.data.matchAll(/\\p{L}+/gu)) {
            const range = new Range();
            range.setStart(walker.currentNode, word.index);
            range.setEnd(walker.currentNode, word.index + word[0].length);
            if (range.getClientRects().length > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""


@pytest.fixture(scope="module")
def clinic_key():
    return rsa.generate_private_key(65537, 2048)


@pytest.fixture(scope="module")
def browser(shared_hub, clinic_key):
    """It checks certificates. It has accepted two: the clinic's, and the one that the hub first served."""
    accepted = x509.load_pem_x509_certificate((shared_hub.hub.folder / "staff-page.pem").read_bytes())
    as_pinned = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    keys = (one.public_key().public_bytes(*as_pinned) for one in (clinic_key, accepted))
    pins = ",".join(base64.b64encode(hashlib.sha256(key).digest()).decode() for key in keys)
    with chromium(f"--ignore-certificate-errors-spki-list={pins}") as running:
        yield running


@pytest.fixture
def seen(browser, ward):
    with new_page(browser) as opened:
        opened.page.set_default_timeout(60_000)
        yield opened
    assert [error for error in opened.errors if "Failed to load resource" not in error] == []
    assert all(request.startswith(ward.url) for request in opened.requests)


@pytest.fixture
def admin(seen, ward):
    sign_in(seen.page, ward.url, "admin")
    return seen.page


@pytest.fixture
def renewing(ward, monkeypatch):
    monkeypatch.setattr(ward_pages, "RENEW_SECONDS", 0.3)


@pytest.fixture
def page(seen, ward):
    sign_in(seen.page, ward.url)
    return seen.page


def press(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.click()


def acknowledge(page, label, outcome, note=""):
    press(page, f"Acknowledge the flag of {label}")
    page.get_by_label(outcome).press("Space")  # a click would be ignored for a moment
    page.get_by_label("Note").fill(note)
    press(page, "Save")


def row(page, label):
    page.reload()
    return page.locator("#devices tr", has_text=label).inner_text()


def outcomes(ward):
    return {flag["label"]: flag["outcome"] for flag in ward.status()["flags"] if flag["acknowledged_at"]}


def click_twice(page, name):
    """The second click comes once the next page is there, which is when it can do harm."""
    box = page.get_by_role("button", name=name).first.bounding_box()
    spot = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    with page.expect_navigation():
        page.mouse.click(*spot)
    page.mouse.click(*spot)
    page.wait_for_load_state()


@pytest.mark.parametrize("width", [1100, 360])
def test_a_double_click_never_acknowledges_a_second_wearers_flag(ward, page, width):
    ward.add("Room 2", DeviceFlag("two", time.time() - 1800, None), ward="North")
    page.set_viewport_size({"width": width, "height": 1200})
    page.reload()
    click_twice(page, "Acknowledge")
    assert outcomes(ward) == {} and "Room 1" in page.inner_text("h1")
    page.get_by_label("Confirmed").check()
    click_twice(page, "Save")
    assert outcomes(ward) == {"Room 1": "confirmed"}


def test_an_acknowledged_flag_stays_on_the_page_for_as_long_as_it_is_up(ward, page):
    acknowledge(page, "Room 1", "Confirmed")
    assert re.search(r"Room 1.*Still up.*Confirmed", page.inner_text("#still-up"), re.DOTALL)
    assert "A flag is up" in row(page, "Room 1") and "Monitoring" not in row(page, "Room 1")
    ward.report(ward.flagged, DeviceFlag("one", time.time() - 900, time.time()))
    assert "Monitoring" in row(page, "Room 1") and page.locator("#still-up").count() == 0


def test_a_device_that_is_stopped_revoked_or_erased_says_so(ward, page, monkeypatch):
    monkeypatch.setattr(client, "_PARTING_SECONDS", 60)
    device, other = ward.device("Room 2"), ward.device("Room 3")
    device.update()
    for one in (device, other):
        wearers.set_ward(ward.hub, one.wearer, "North")
    with device.link():
        eventually(lambda: "Monitoring" in row(page, "Room 2"))
    assert "Stopped, and not monitoring" in row(page, "Room 2")
    assert ward.command("revoke", "Room 2").status == 0
    assert "Revoked on" in row(page, "Room 2")
    ward.report(other.wearer, DeviceFlag("unseen", time.time(), None))
    leave(other.state)
    assert re.search("Erased at the device.*before anyone acknowledged them: 1", row(page, "Room 3"))


def test_an_erasure_waits_for_open_flags_to_be_acknowledged(ward, page):
    done = ward.command("revoke", "Room 1", "--erase")
    assert done.status == 1 and "1 flag has not been acknowledged" in done.err
    assert "Revoked on" in row(page, "Room 1") and "Room 1" in page.inner_text("#flags")
    acknowledge(page, "Room 1", "False alarm")
    assert ward.command("revoke", "Room 1", "--erase").status == 0
    page.reload()
    assert "Room 1" not in page.content()
    ward.add("Room 2", DeviceFlag("two", None, None))
    assert "deleted with it: 1" in ward.command("revoke", "Room 2", "--erase", "--discard-open-flags").err


def test_a_replays_flag_is_marked_as_a_test_and_dated_when_it_rose(ward, page, tmp_path, monkeypatch):
    monkeypatch.setattr("sottovoce.edge.flags.ENOUGH_TICKS", 2)
    monkeypatch.setattr(client, "_PARTING_SECONDS", 60)
    (device := ward.device("Bench")).update()
    wearers.set_ward(ward.hub, device.wearer, "North")
    rng = np.random.default_rng(0)
    speech, takes = speak(random_voice(rng), State(), 5, rng), [tmp_path / f"{take}.wav" for take in range(4)]
    for take, sound in zip(
        takes, [speech] * 3 + [np.r_[np.zeros(240 * 16_000), speech, speech]], strict=True
    ):
        soundfile.write(take, sound, 16_000)
    assert sottovoce("edge", "onboard", *takes[:3], "--state", device.state, "--accept-agitated").status == 0
    assert (
        sottovoce("edge", "run", "--input", takes[3], "--threshold", 0, "--state", device.state).status == 0
    )
    (flag,) = (flag for flag in ward.status()["flags"] if flag["label"] == "Bench")
    assert flag["test"] and flag["raised_at"] <= flag["received_at"] + 0.1 and not flag["up"]
    page.reload()
    assert "Test From a replayed recording" in page.locator("#flags li", has_text="Bench").inner_text()


def test_a_flag_that_a_device_dates_in_the_future_is_not_shown_so(ward, page):
    ahead = time.time() + 400 * 86_400
    ward.add("Bench", DeviceFlag("ahead", ahead, ahead + 600), ward="North")
    page.reload()
    card = page.locator("#flags li", has_text="Bench").inner_text()
    assert "its clock is wrong" in card and time.strftime("%Y", time.localtime(ahead)) not in card


def test_only_wrong_passwords_count_towards_the_lockout(ward, seen, monkeypatch):
    monkeypatch.setattr(staff, "_ATTEMPTS", 2)
    ward.stop()
    ward.start()
    for _ in range(3):
        sign_in(seen.page, ward.url)
        press(seen.page, "Sign out")
    for password, said in (("wrong", "is wrong"), ("wrong", "is wrong"), (PASSWORD, "Too many")):
        seen.page.get_by_label("Name").fill("nurse")
        seen.page.get_by_label("Password").fill(password)
        press(seen.page, "Sign in")
        assert said in seen.page.inner_text("[role=alert]")


def test_signing_out_works_in_a_tab_from_an_earlier_sign_in(ward, page):
    newer = page.context.new_page()
    newer.goto(ward.url)
    press(newer, "Sign out")
    sign_in(newer, ward.url)
    press(page, "Sign out")
    assert ward.hub.rows("SELECT * FROM sessions") == []
    page.go_back()
    newer.reload()
    assert "Room" not in page.content() + newer.content()


def test_a_name_with_accents_ignores_case_as_any_other_does(ward, seen):
    accounts.set_password(ward.hub, "Élodie Groß", PASSWORD)
    for typed in ("élodie GROSS", "E\u0301LODIE groß"):
        sign_in(seen.page, ward.url, typed)
        assert "Élodie Groß" in seen.page.inner_text("header")
        press(seen.page, "Sign out")


def test_labels_are_in_the_order_that_people_count_in(ward, page):
    for label in ("Room 12", "room 3", "Room 2", "Éast 1", "Zone 1"):
        ward.add(label, ward="North")
    page.reload()
    labels = page.locator("#devices tbody th").all_inner_texts()
    assert labels == ["Room 1", "Éast 1", "Room 2", "room 3", "Room 12", "Zone 1"]  # Room 1 needs attention


@pytest.fixture
def in_tokyo(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


def test_every_page_is_accessible_fits_a_phone_names_its_zone_and_shows_no_command(
    ward, seen, in_tokyo, monkeypatch
):
    monkeypatch.setattr(repository, "_WARNING_DAYS", 400)
    wearer, *_ = populate(ward.hub, 2, 20, time.time())
    ward.add(
        "Wohngemeinschaft Nordostflügel",
        DeviceFlag("two", None, None),
        condition=Condition.FAULT,
        replay=True,
    )
    ward.hub.rows(
        "UPDATE devices SET seen_at = seen_at - 7300 WHERE wearer = ?", ward.add("Hausbesuch Südstadt")
    )
    flags.acknowledge(ward.hub, ward.flagged, "one", "nurse", "confirmed", "A note.")
    invitations.invite(ward.hub, "Room 7", 1, "North")
    page = seen.page

    def check():
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        for width in (1100, 320):
            page.set_viewport_size({"width": width, "height": 800})
            assert (seen.violations(), seen.scrolls_sideways()) == ({}, False), (page.url, width)
        assert page.evaluate(BROKEN_WORDS) == [], page.url
        text = page.inner_text("main")
        assert not re.search(r"sottovoce (hub|edge)|`|\d{4}, \d\d:\d\d(?! JST)", text), page.url

    page.goto(ward.url)
    check()
    sign_in(page, ward.url, "admin")
    paths = (
        "/",
        f"/wearers/{wearer}?days=7",
        f"/acknowledge?wearer={ward.flagged}&flag=one",
        "/review",
    )
    for path in (*paths, "/audit", "/admin/login?name=nurse", "/password", "/wearers/nobody", "/admin"):
        page.goto(ward.url + path)
        check()
    page.get_by_label("Label", exact=True).fill("Room 8")
    page.locator("#invite select").select_option("No ward")
    press(page, "Invite")
    check()
    page.evaluate(
        """document.querySelector("h1").outerHTML = '<input><p style="width:2em">Nordostflügel</p>'"""
    )
    assert "label" in seen.violations() and page.evaluate(BROKEN_WORDS) == ["Nordostflügel"]


def test_a_flag_is_acknowledged_and_corrected_by_keyboard_alone(ward, page):
    def tab_to(words):
        named = "(one => one.ariaLabel || one.innerText || one.name)(document.activeElement)"
        for _ in range(30):
            page.keyboard.press("Tab")
            if (page.evaluate(named) or "").startswith(words):
                return
        raise AssertionError(f"Tab never reached {words}")

    for start, key, note in (("Acknowledge the flag", "Space", "Pacing."), ("Change", "ArrowDown", "")):
        tab_to(start)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        tab_to("outcome")
        page.keyboard.press(key)
        page.keyboard.press("Tab")
        page.keyboard.type(note)
        page.keyboard.press("Tab")
        with page.expect_navigation():
            page.keyboard.press("Enter")
    press(page, "Change: Room 1", "link")
    assert re.search(
        r"Confirmed, since corrected.*Pacing.*False alarm", page.inner_text("#history"), re.DOTALL
    )
    assert outcomes(ward) == {"Room 1": "false_alarm"}


def test_labels_wards_names_and_notes_stay_text(ward, seen):
    device = ward.add(HOSTILE, DeviceFlag("two", None, None), ward=HOSTILE)
    accounts.set_password(ward.hub, HOSTILE, PASSWORD)
    accounts.set_access(ward.hub, HOSTILE, admin=True, only=None)
    sign_in(page := seen.page, ward.url, HOSTILE)
    acknowledge(page, HOSTILE, "Test", f"</textarea>{HOSTILE}")
    for path in ("/", f"/wearers/{device}", "/admin", "/audit", f"/acknowledge?wearer={device}&flag=two"):
        page.goto(ward.url + path)
        assert HOSTILE in page.inner_text("main") and page.locator("img").count() == 0
    assert page.get_by_label("Note").input_value() == f"</textarea>{HOSTILE}"


def test_staff_set_a_sensitivity_and_see_when_the_device_has_taken_it(ward, page, monkeypatch):
    monkeypatch.setattr(client, "_HEARTBEAT_SECONDS", 3600)  # so it must be pushed
    monkeypatch.setattr(client, "_LOOK_SECONDS", 0.05)
    device = ward.device("Room 2")
    wearers.set_ward(ward.hub, device.wearer, "North")
    page.goto(f"{ward.url}/wearers/{device.wearer}")

    def choose(name):
        page.get_by_role("combobox", name="Sensitivity").select_option(label=name)
        press(page, "Set the sensitivity")

    def said():
        page.reload()
        return page.inner_text("#sensitivity")

    choose("Low (margin 0.4)")
    assert "has not taken it yet" in said()
    with device.link():
        eventually(lambda: "Low. The device took it on" in said())
        choose("Lowest (margin 0.8)")
        eventually(lambda: "Lowest. The device took it on" in said())
        assert device.margin == 0.8
    ward.report(device.wearer, margin=None)
    assert "fixed threshold" in said()


def test_an_administrator_runs_devices_and_staff_from_the_page(ward, seen, browser, tmp_path):
    sign_in(page := seen.page, f"{ward.url}/admin", "admin")
    page.get_by_label("A new ward's name").fill("South")
    press(page, "Add the ward")
    for label in ("Room 6", "Room 5"):
        page.goto(f"{ward.url}/admin")
        page.get_by_label("Label", exact=True).fill(label)
        page.locator("#invite select").select_option("South")
        press(page, "Invite")
    invitation = page.get_by_label("The invitation").input_value()
    assert sottovoce("edge", "enroll", invitation, "--state", tmp_path / "pi").status == 0
    press(page, "Back to the administration", "link")
    page.get_by_label("Room 6").check()
    press(page, "Cancel the invitation")
    assert (ward.seen("Room 5")["ward"], ward.status()["invitations"]) == ("South", [])

    page.get_by_label("Name", exact=True).fill("night & day")
    for name in ("password", "again"):
        page.locator(f"[name={name}]").fill(PASSWORD)
    page.get_by_label("Only some wards").check()
    page.get_by_role("checkbox", name="South").check()
    press(page, "Add the login")
    with new_page(browser) as night:
        sign_in(night.page, ward.url, "night & day")
        assert night.page.locator("#devices tbody th a").all_inner_texts() == ["Room 5"]
        assert "Administration" not in night.page.inner_text("header")
        press(page, "night & day", "link")
        page.get_by_label("should no longer sign in").check()
        press(page, "Remove")
        night.page.reload()
        assert "Room" not in night.page.content()

    page.goto(f"{ward.url}/wearers/{ward.seen('Room 5')['wearer']}")
    page.get_by_role("combobox", name="Ward").select_option("North")
    press(page, "Move to this ward")
    page.get_by_label("off for good").check()
    press(page, "Revoke")
    assert (ward.seen("Room 5")["standing"], ward.seen("Room 5")["ward"]) == ("revoked", "North")
    page.get_by_label("Delete this wearer").check()
    press(page, "Erase")
    press(page, "Audit log", "link")
    assert "Erased a wearer" in page.inner_text("main") and "Room 5" not in page.content()


def test_a_wearers_page_shows_trends_only_with_the_second_consent(ward, seen):
    shares, _, private = populate(ward.hub, 3, 10, time.time(), flags_a_day=2)
    sign_in(page := seen.page, f"{ward.url}/wearers/{private}", "admin")
    count = sum(flag["wearer"] == private for flag in ward.status()["flags"])
    assert page.locator("#days figure .mark").count() == count > 0 and page.locator("figure .gap").count() > 0
    assert "Not shared" in page.inner_text("#trends") and page.locator("#trends figure").count() == 0
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    assert len(list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))) == count
    page.goto(f"{ward.url}/wearers/{shares}")
    assert page.locator("#trends h3").all_inner_texts() == [
        "Agitation by the hour, from 0 to 4",
        "Daily score: depression",
    ]


def certificate(name, key, issuer, issuer_key, extension):
    subject, by = (x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, one)]) for one in (name, issuer))
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(by, subject, key.public_key(), x509.random_serial_number())
    builder = builder.not_valid_before(now - timedelta(1)).not_valid_after(now + timedelta(1))
    signed = builder.add_extension(extension, critical=True).sign(issuer_key, hashes.SHA256())
    return signed.public_bytes(serialization.Encoding.PEM)


def test_the_page_works_behind_the_clinics_certificate_and_its_chain(ward, browser, clinic_key, tmp_path):
    root, middle = (rsa.generate_private_key(65537, 2048) for _ in range(2))
    signs = x509.BasicConstraints(ca=True, path_length=None)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    (trusted := tmp_path / "root.crt").write_bytes(certificate("Root", root, "Root", root, signs))
    leaf = certificate("hub", clinic_key, "Clinic", middle, names)
    (chain := tmp_path / "page.crt").write_bytes(leaf + certificate("Clinic", middle, "Root", root, signs))
    as_openssl = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    (key := tmp_path / "page.key").write_bytes(
        clinic_key.private_bytes(*as_openssl, serialization.NoEncryption())
    )
    key_of_another = new_key()
    another = Authority.load(ward.hub.folder).issue_server(key_of_another, ["127.0.0.1"], days=1)
    (tmp_path / "another.pem").write_bytes(another + key_of_another)
    ward.restart(staff_files=(tmp_path / "another.pem",) * 2)
    with new_page(browser) as seen, pytest.raises(Exception, match="ERR_CERT_AUTHORITY_INVALID"):
        seen.page.goto(ward.url)
    ward.stop()
    ward.start(staff_files=(chain, key))
    assert "Sign in" in call(ward, authority=trusted).text
    with new_page(browser) as seen:
        sign_in(seen.page, ward.url)
        acknowledge(seen.page, "Room 1", "Another voice")
        assert seen.page.reload().security_details()["issuer"] == "Clinic"
    assert outcomes(ward) == {"Room 1": "another_voice"}


def shows(page, selector, text):
    """Wait, without reloading, until a part of the page has some text."""
    page.locator(selector, has_text=text).first.wait_for()


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=name).click()
    text = download.value.path().read_text("utf-8-sig")
    if name.startswith("FHIR"):
        resources = [entry["resource"] for entry in json.loads(text)["entry"]]
        return [resource for resource in resources if resource["resourceType"] == "Observation"]
    return list(csv.DictReader(text.splitlines()))


def test_a_wall_screen_outlasts_new_certificates_a_restart_and_the_day_and_says_when_it_is_stale(
    ward, renewing, page, monkeypatch
):
    press(page, "Make this a wall screen")
    assert (
        page.get_by_role("button").all_inner_texts() == ["Sign out"] and page.locator("main a").count() == 0
    )
    assert page.context.cookies()[0]["expires"] > time.time() + 7 * DAY  # so it outlasts the browser too
    ward.stop()
    shows(page, "#stale", "cannot be reached")
    box = page.locator("#stale").bounding_box()
    assert box["y"] < 100 and box["height"] > 80 and "NOT CURRENT" in page.title()
    assert "Room 1" in page.inner_text("#flags")
    monkeypatch.setattr(serving, "_UPKEEP_SECONDS", 0)
    ward.start()
    for weeks in (3, 6):
        later = time.time() + 7 * weeks * DAY
        monkeypatch.setattr(accounts, "time", SimpleNamespace(time=lambda later=later: later))
        ward.add(f"Week {weeks}", DeviceFlag("new", None, None), ward="North")
        shows(page, "#flags", f"Week {weeks}")
    assert page.locator("#stale").is_hidden() and page.title().startswith("(3) Ward")


def test_an_ordinary_page_says_loudly_that_its_session_has_ended_and_hides_the_ward(ward, renewing, page):
    page.get_by_role("button", name="Acknowledge").focus()
    ward.add("Room 2", DeviceFlag("two", None, None), ward="North")
    shows(page, "#flags", "Room 2")
    assert page.evaluate("document.activeElement.ariaLabel") == "Acknowledge the flag of Room 1"
    ward.hub.change("UPDATE sessions SET expires = expires - 12 * 3600")
    shows(page, "#stale", "signed out")
    assert "Room" not in page.inner_text("main")


def test_an_alerts_link_opens_the_flag_after_signing_in(ward, seen, hook):
    assert ward.command("alert", "pager", hook.url).status == 0
    alert = eventually(lambda: hook.messages[1:])[0]
    sign_in(seen.page, re.search(r"https://\S+", alert["message"])[0])
    assert seen.page.inner_text("h1") == "Flag for Room 1"
    assert re.search(r"Raised .*", alert["message"])[0] in seen.page.inner_text("main")


def test_a_ward_is_renamed_for_everyone_and_one_that_nobody_watches_is_pointed_out(ward, admin, hook):
    assert ward.command("alert", "pager", hook.url, "--ward", "North").status == 0
    ward.add("Room 2", ward="Nroth")
    for path in ("/", "/admin"):
        admin.goto(ward.url + path)
        assert "Only administrators see these wards: Nroth." in admin.inner_text("main")
        assert "No alert channel hears of these wards: Nroth." in admin.inner_text("main")
    assert admin.locator("#invite option").all_inner_texts() == ["Choose a ward", "North", "Nroth", "No ward"]
    for old, new in (("Nroth", "north"), ("North", "Birch")):
        admin.locator("#wards select").select_option(old)
        admin.get_by_label("Its new name").fill(new)
        admin.get_by_label("merge the two").set_checked(old == "Nroth")
        press(admin, "Rename")
    status = ward.status()
    assert {one["ward"] for one in status["devices"] + status["channels"]} == {"Birch"}
    assert (status["access"]["nurse"]["wards"], status["warnings"]) == (("Birch",), [])


def test_a_nurse_starts_a_new_patient_in_a_bed_with_one_action(ward, page, tmp_path):
    wearers.set_margin(ward.hub, ward.flagged, 0.8)
    press(page, "Room 1", "link")
    page.get_by_label("This wearer has left").check()
    press(page, "Start a new patient")
    invitation = page.get_by_label("The invitation").input_value()
    page.goto(ward.url)
    assert "Room 1" in page.inner_text("#invited") and "has since left the bed" in page.inner_text("#flags")
    assert sottovoce("edge", "enroll", invitation, "--consent", "--state", tmp_path / "pi").status == 0
    new, old = ward.status()["devices"]
    assert (old["wearer"], old["standing"]) == (ward.flagged, "discharged")
    assert (new["label"], new["ward"], new["standing"], new["margin"]) == ("Room 1", "North", "enrolled", 0.3)
    page.goto(f"{ward.url}/wearers/{new['wearer']}")
    assert page.locator("#flags").count() == 0 and "Acknowledged flags (0)" in page.inner_text("main")


def test_a_correction_stands_under_the_name_of_whoever_made_it(ward, page):
    flags.acknowledge(ward.hub, ward.flagged, "one", "first", "confirmed", "Pacing.")
    flags.acknowledge(ward.hub, ward.flagged, "one", "second", "confirmed", "Singing.", seen=1)
    page.reload()
    press(page, "Change: Room 1", "link")
    page.get_by_label("False alarm").press("Space")
    press(page, "Save the correction")
    for section in ("#still-up", "#acknowledged"):
        assert "False alarm, recorded by nurse." in page.inner_text(section)
    press(page, "Room 1", "link")
    assert re.search(r"recorded by nurse.*Singing.\s+By second", page.inner_text("#acknowledged"), re.S)
    names = {"acknowledged_by": "first", "note_by": "second", "outcome_by": "nurse"}
    assert names.items() <= downloaded(page, "CSV")[0].items()
    (observation,) = downloaded(page, "FHIR R4")
    parts = {part["code"]["coding"][0]["code"]: part["valueString"] for part in observation["component"]}
    assert names.items() <= parts.items() and observation["performer"] == [{"display": "nurse"}]


def test_review_and_both_exports_count_the_same_flags_of_a_period(ward, admin):
    populate(ward.hub, 3, 60, time.time(), flags_a_day=1)
    bench = ward.add("Bench", DeviceFlag("replayed", None, None), replay=True)
    flags.acknowledge(ward.hub, bench, "replayed", "nurse", "confirmed")
    press(admin, "Review", "link")
    totals = []
    for choose in ("4 weeks", "dates"):
        if choose == "dates":
            admin.get_by_label("To", exact=True).fill(str(datetime.now().date() - timedelta(10)))
            press(admin, "Show these days")
        else:
            press(admin, choose, "link")
        columns = {"confirmed": "Confirmed", "false_alarm": "False alarm", "another_voice": "Another voice"}
        columns |= {"test": "Tests", "": "No outcome"}
        counted = {
            key: int(admin.inner_text(f'#models td[data-name="{name}"]')) for key, name in columns.items()
        }
        rows = downloaded(admin, "CSV")
        assert counted == {key: sum(row["outcome"] == key for row in rows) for key in columns}
        assert len(rows) == len(downloaded(admin, "FHIR R4"))
        assert counted["test"] == (choose == "4 weeks")
        totals.append(len(rows))
    assert len(ward.status()["flags"]) > totals[0] > totals[1] > 0


def test_a_wearers_page_is_true_about_consent_gaps_and_flags_from_before_its_period(ward, page, monkeypatch):
    noon = datetime.now().replace(hour=12, minute=0, second=0, microsecond=0).timestamp()
    clock = SimpleNamespace(now=noon - 9 * DAY, time=lambda: clock.now)
    monkeypatch.setattr(reports, "time", clock)
    monkeypatch.setattr(wearers, "time", clock)
    long = DeviceFlag("long", clock.now, None)
    wearer = ward.add("Room 2", long, ward="North")
    flags.acknowledge(ward.hub, wearer, "long", "nurse", "confirmed")

    def reports_for_six_minutes(start, *raised, **options):
        for clock.now in (start, start + 180, start + 360):
            ward.report(wearer, *raised, **options)

    reports_for_six_minutes(noon - 6 * DAY, long)
    reports_for_six_minutes(noon - 5 * DAY, consent=Consent())
    reports_for_six_minutes(noon - 4 * DAY)
    reports_for_six_minutes(clock.now + 178 * 60)
    clock.now += 71 * 3600
    wearers.revoke(ward.hub, wearer)
    page.goto(f"{ward.url}/wearers/{wearer}?days=7")
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    days = page.locator('#daily td[data-name="Flags"]').all_inner_texts()[::-1]
    assert days[:4] == ["confirmed (1)", "not shared", "none", "not known"]
    assert page.locator('#gaps td[data-name="For"]').all_inner_texts()[:2] == ["2 days 23 h", "2 h 58 min"]
    assert "Acknowledged flags (1)" in page.inner_text("main") and len(downloaded(page, "CSV")) == 1


def test_a_wearers_page_renews_itself_and_shows_a_device_that_never_started_as_a_gap(ward, renewing, page):
    wearer = ward.device("Room 2", ward="North").wearer
    ward.hub.update("wearers", wearer, recorded_since=time.time() - 3 * 3600)
    page.goto(f"{ward.url}/wearers/{wearer}")
    page.get_by_text("Gaps of").click()
    assert re.search(r"\b3 h.*did not hear", page.inner_text("#gaps")) and "As of" in page.inner_text(
        "#as-of"
    )
    page.get_by_role("combobox", name="Sensitivity").select_option("0.6")
    ward.report(wearer, DeviceFlag("new", None, None))
    shows(page, "#flags", "Room 2")
    assert page.locator("#gaps table").is_visible() and page.locator("[name=margin]").input_value() == "0.6"
    views = [
        entry for entry in audit.entries(ward.hub, audit.AuditFilter(subject=wearer)) if entry.name == "nurse"
    ]
    assert [entry.action for entry in views] == ["viewed a wearer"]


def test_the_audit_log_is_filtered_by_person_and_date(ward, admin, monkeypatch):
    then = datetime.now() - timedelta(5)
    with monkeypatch.context() as patch, ward.hub.changing():
        patch.setattr(ward.hub, "actor", ("page", "nurse"))
        audit.record(ward.hub, "did it today")
        patch.setattr(audit, "time", SimpleNamespace(time=then.timestamp))
        for _ in range(101):
            audit.record(ward.hub, "did it then")
        patch.setattr(ward.hub, "actor", ("page", "other"))
        audit.record(ward.hub, "did it too")
    press(admin, "Audit log", "link")
    admin.get_by_label("Who").fill("Nurse")
    for end in ("From", "To"):
        admin.get_by_label(end, exact=True).fill(str(then.date()))
    press(admin, "Filter")
    assert admin.locator("tbody th").all_inner_texts() == ["Did it then"] * 100
    press(admin, "Older entries", "link")
    assert admin.locator("tbody th").all_inner_texts() == ["Did it then"]
    assert [row["action"] for row in downloaded(admin, "Export")] == ["did it then"] * 101


def test_ticking_a_ward_limits_a_login_and_choosing_all_wards_opens_it_again(ward, admin):
    accounts.set_access(ward.hub, "nurse", admin=False, only=None)
    for role, name, seen in (("checkbox", "North", ("North",)), ("radio", "All wards", None)):
        admin.goto(f"{ward.url}/admin/login?name=nurse")
        admin.get_by_role(role, name=name, exact=True).check()
        press(admin, "Save the access")
        assert accounts.find_login(ward.hub, "nurse").wards == seen


def test_an_invitation_outlasts_a_reload_and_cannot_seem_cancelled_once_it_is_used(ward, admin, tmp_path):
    press(admin, "Administration", "link")
    admin.get_by_label("Label", exact=True).fill("Room 2")
    admin.locator("#invite select").select_option("North")
    press(admin, "Invite")
    copied, shown_at = admin.get_by_label("The invitation").input_value(), admin.url
    ward.restart()
    admin.reload()
    assert admin.get_by_label("The invitation").input_value() == copied
    assert "invitation is over" in Client(ward, "nurse").get(shown_at.removeprefix(ward.url)).text
    press(admin, "Back to the administration", "link")
    assert sottovoce("edge", "enroll", copied, "--state", tmp_path / "pi").status == 0
    admin.get_by_label("Room 2").check()
    press(admin, "Cancel the invitation")
    assert "has been used, and its device is enrolled" in admin.inner_text("[role=alert]")
    admin.goto(shown_at)
    assert admin.inner_text("h1") == "This invitation is over"


@pytest.mark.parametrize("signed_in_again", [False, True])
def test_a_note_outlasts_the_end_of_the_session(ward, page, signed_in_again):
    note = "Upset after a call.\nCalm now: <b>tea</b> & a walk."
    press(page, "Acknowledge")
    page.get_by_label("Confirmed").press("Space")
    page.get_by_label("Note").fill(note)
    ward.hub.change("UPDATE sessions SET expires = 0")
    if signed_in_again:
        sign_in(page.context.new_page(), ward.url)
    press(page, "Save")
    for password in () if signed_in_again else ("mistyped", PASSWORD):
        page.get_by_label("Name").fill("nurse")
        page.get_by_label("Password").fill(password)
        press(page, "Sign in")
    assert outcomes(ward) == {} and page.get_by_label("Note").input_value() == note
    press(page, "Save")
    assert (outcomes(ward), ward.status()["flags"][0]["note"]) == ({"Room 1": "confirmed"}, note)


def test_the_second_click_of_a_double_click_chooses_no_outcome(ward, page):
    """The page's clock is held at 0.5 s, the usual limit of a double click, however busy the machine is."""
    press(page, "Acknowledge")
    box = page.get_by_label("Confirmed").bounding_box()
    page.evaluate(
        "document.querySelector('.late').replaceWith(document.querySelector('.late').cloneNode(true))"
    )
    for milliseconds, chosen in ((500, False), (1000, True)):
        page.evaluate(
            f"document.getAnimations().forEach(one => {{ one.pause(); one.currentTime = {milliseconds} }})"
        )
        page.mouse.click(box["x"] + 5, box["y"] + 5)
        assert page.get_by_label("Confirmed").is_checked() == chosen


def test_a_new_password_is_typed_twice_and_a_reload_does_not_say_that_it_failed(ward, page):
    for again, said in (("a slip of the hand", "two passwords differ"), (PASSWORD + "2", "is changed")):
        page.goto(f"{ward.url}/password")
        page.get_by_label("Present password").fill(PASSWORD)
        page.get_by_label("New password").fill(PASSWORD + "2")
        page.get_by_label("Type it again").fill(again)
        press(page, "Change it")
        assert said in page.inner_text("[role=alert]")
    page.reload()
    assert "is changed" in page.inner_text("[role=alert]")


@pytest.mark.parametrize("name", ["nurse", "admin"])
def test_on_a_phone_the_flag_is_on_the_first_screen_and_only_administrators_read_of_epsilon(ward, seen, name):
    privacy = {
        "guarantee": True,
        "epsilon": 11.5,
        "trusted_epsilon": 3,
        "assumption": "One site colludes. " * 9,
    }
    model = write_bundle(ward.scratch / "trusting.sottovoce", privacy=privacy, about={"simulation": True})
    assert ward.command("publish", model, "--allow-trusted-epsilon", "--allow-simulation").status == 0
    ward.report(ward.flagged, DeviceFlag("one", None, None))
    seen.page.set_viewport_size({"width": 320, "height": 568})
    sign_in(seen.page, ward.url, name)
    box = seen.page.get_by_role("button", name="Acknowledge").bounding_box()
    assert box["y"] + box["height"] < 568
    text = seen.page.inner_text("main")
    assert ("epsilon" in text, "simulation" in text) == (name == "admin", name == "admin")


@pytest.mark.parametrize(("protocol", "upgrade"), [(PROTOCOL - 1, "device"), (PROTOCOL + 1, "hub")])
def test_a_device_of_another_release_is_refused_in_plain_sight(
    ward, admin, hook, monkeypatch, protocol, upgrade
):
    assert ward.command("alert", "pager", hook.url).status == 0
    device = ward.device("Room 2", ward="North")
    device.flags = (DeviceFlag("held", None, None),)
    with device.link():
        with monkeypatch.context() as patch:
            patch.setattr(connection, "SERVICE", f"sottovoce.hub.v{protocol}")
            eventually(lambda: "protocol" in (device.described("link_error") or ""))
            assert re.search(
                f"upgraded on th(e|is) {upgrade}", sottovoce("edge", "status", "--state", device.state).out
            )
            assert f"upgrade the {upgrade}" in row(admin, "Room 2")
            assert "Flags are not arriving from 1 device" in admin.inner_text("#alarms")
            press(admin, "Administration", "link")
            assert re.search("another release.*Room 2", admin.inner_text("[role=alert]"), re.S)
            eventually(lambda: "Device refused, so its flags do not arrive: Room 2" in hook.titles())
        eventually(lambda: "New flag: Room 2" in hook.titles())
        eventually(lambda: not ward.seen("Room 2")["wrong_protocol"])


def test_with_the_disk_full_the_page_the_alerts_and_the_status_all_say_so_at_once(ward, seen, hook):
    """The hub is a process of its own here, whose every write fails once its limit on file sizes is 0."""
    assert ward.command("alert", "pager", hook.url).status == 0
    device = ward.device("Room 2", ward="North")
    ward.stop()
    ward.starts += 1
    command = [sys.executable, "-u", "-m", "sottovoce", "hub", "serve", "--listen", "127.0.0.1"]
    with subprocess.Popen(
        [*command, "--hub", ward.hub.folder], stdout=PIPE, stderr=subprocess.DEVNULL
    ) as hub:
        try:
            hub.stdout.readline()
            ward.hub.insert(
                "sessions", hash=accounts._digest("a token"), name="nurse", expires=time.time() + 600
            )
            seen.page.context.add_cookies(
                [{"name": "__Host-session", "value": "a token", "url": ward.url, "secure": True}]
            )
            unlimited = resource.prlimit(hub.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(hub.pid, resource.RLIMIT_FSIZE, (0, unlimited[1]))
            device.flags = (DeviceFlag("held", None, None),)
            with device.link():
                assert "cannot store" in eventually(lambda: device.described("link_error"))
                seen.page.goto(ward.url)
                assert "New flags are not arriving" in seen.page.inner_text("#alarms")
                assert "Room 1" in seen.page.inner_text("#flags")
                status = ward.command("status")
                assert (status.status, "cannot store flags" in status.err) == (1, True)
                eventually(lambda: "Flags cannot be stored: Sottovoce hub" in hook.titles())
                resource.prlimit(hub.pid, resource.RLIMIT_FSIZE, unlimited)
                eventually(lambda: "New flag: Room 2" in hook.titles() and ward.command("status").status == 0)
            seen.page.reload()
            assert seen.page.inner_text("#alarms") == "" and len(set(hook.titles())) == len(hook.titles())
        finally:
            stop([hub])
