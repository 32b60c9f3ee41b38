"""The staff pages as staff use them, in a real browser."""

import base64
import csv
import hashlib
import ipaddress
import re
import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import soundfile
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from examples.ward import populate
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.edge.hub_client import client
from sottovoce.edge.hub_client.joining import leave
from sottovoce.hub import accounts, flags, fleet, repository, staff
from sottovoce.protocol.devices import Condition, DeviceFlag
from tests.browser import chromium, new_page
from tests.hub.rig import eventually
from tests.hub.staff import PASSWORD, call, sign_in
from tests.support.cli import sottovoce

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
def browser(clinic_key):
    """Of all certificates, it trusts only those for the clinic's key."""
    public = clinic_key.public_key().public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    pin = base64.b64encode(hashlib.sha256(public).digest()).decode()
    with chromium(f"--ignore-certificate-errors-spki-list={pin}") as running:
        yield running


@pytest.fixture
def seen(browser, ward):
    with new_page(browser, ignore_https_errors=True) as opened:
        opened.page.set_default_timeout(120_000)
        yield opened
    assert [error for error in opened.errors if "status of 4" not in error] == []
    assert all(request.startswith(ward.url) for request in opened.requests)


@pytest.fixture
def page(seen, ward):
    sign_in(seen.page, ward.url)
    return seen.page


def press(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.click()


def acknowledge(page, label, outcome, note=""):
    press(page, f"Acknowledge the flag of {label}")
    page.get_by_label(outcome).check()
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
        fleet.set_ward(ward.hub, one.enrolment.device, "North")
    with device.link():
        eventually(lambda: "Monitoring" in row(page, "Room 2"))
    assert "Stopped, and not monitoring" in row(page, "Room 2")
    assert ward.command("revoke", "Room 2").status == 0
    assert "Revoked on" in row(page, "Room 2")
    ward.report(other.enrolment.device, DeviceFlag("unseen", time.time(), None))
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
    fleet.set_ward(ward.hub, device.enrolment.device, "North")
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


def test_a_flag_that_a_released_device_dates_in_the_future_is_not_shown_so(ward, page):
    ahead = time.time() + 400 * 86_400
    ward.add("Bench", DeviceFlag("ahead", ahead, ahead + 600), ward="North", consent=None)
    page.reload()
    card = page.locator("#flags li", has_text="Bench").inner_text()
    assert "it may be a test" in card and time.strftime("%Y", time.localtime(ahead)) not in card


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
    ward.hub.rows("UPDATE devices SET seen_at = seen_at - 7300 WHERE id = ?", ward.add("Hausbesuch Südstadt"))
    flags.acknowledge(ward.hub, ward.flagged, "one", "nurse", "confirmed", "A note.")
    fleet.invite(ward.hub, "Room 7", 1, "North")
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
        "/?paused=1",
        f"/wearers/{wearer}?days=7",
        f"/acknowledge?device={ward.flagged}&flag=one",
        "/review",
    )
    for path in (*paths, "/audit", "/admin/login?name=nurse", "/password", "/wearers/nobody", "/admin"):
        page.goto(ward.url + path)
        check()
    page.get_by_label("Label", exact=True).fill("Room 8")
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
    for path in ("/", f"/wearers/{device}", "/admin", "/audit", f"/acknowledge?device={device}&flag=two"):
        page.goto(ward.url + path)
        assert HOSTILE in page.inner_text("main") and page.locator("img").count() == 0
    assert page.get_by_label("Note").input_value() == f"</textarea>{HOSTILE}"


def test_staff_set_a_sensitivity_and_see_when_the_device_has_taken_it(ward, page, monkeypatch):
    monkeypatch.setattr(client, "_HEARTBEAT_SECONDS", 3600)  # so it must be pushed
    monkeypatch.setattr(client, "_LOOK_SECONDS", 0.05)
    device = ward.device("Room 2")
    fleet.set_ward(ward.hub, device.enrolment.device, "North")
    page.goto(f"{ward.url}/wearers/{device.enrolment.device}")

    def choose(name):
        page.get_by_role("combobox", name="Sensitivity").select_option(label=name)
        press(page, "Set the sensitivity")

    def said():
        page.reload()
        return page.inner_text("#sensitivity")

    choose("High (margin 0.3)")
    assert "has not taken it yet" in said()
    with device.link():
        eventually(lambda: "High. The device took it on" in said())
        choose("Lowest (margin 0.8)")
        eventually(lambda: "Lowest. The device took it on" in said())
        assert device.margin == 0.8
    ward.report(device.enrolment.device, margin=None)
    assert "fixed threshold" in said()
    ward.report(device.enrolment.device, margin=None, consent=None)
    assert "too old" in said()


def test_an_administrator_runs_devices_and_staff_from_the_page(ward, seen, browser, tmp_path):
    sign_in(page := seen.page, f"{ward.url}/admin", "admin")
    for label in ("Room 6", "Room 5"):
        page.goto(f"{ward.url}/admin")
        page.get_by_label("Label", exact=True).fill(label)
        page.get_by_role("combobox", name="Ward").fill("South")
        press(page, "Invite")
    invitation = page.get_by_label("The invitation").input_value()
    assert sottovoce("edge", "enroll", invitation, "--state", tmp_path / "pi").status == 0
    press(page, "Back to the administration", "link")
    page.get_by_label("Room 6").check()
    press(page, "Cancel the invitation")
    assert (ward.seen("Room 5")["ward"], ward.status()["invitations"]) == ("South", [])

    page.get_by_label("Name", exact=True).fill("night & day")
    page.locator("[name=password]").fill(PASSWORD)
    page.get_by_label("Only some wards").check()
    page.get_by_role("checkbox", name="South").check()
    press(page, "Add the login")
    with new_page(browser, ignore_https_errors=True) as night:
        sign_in(night.page, ward.url, "night & day")
        assert night.page.locator("#devices tbody th a").all_inner_texts() == ["Room 5"]
        assert "Administration" not in night.page.inner_text("header")
        press(page, "night & day", "link")
        page.get_by_label("should no longer sign in").check()
        press(page, "Remove")
        night.page.reload()
        assert "Room" not in night.page.content()

    page.goto(f"{ward.url}/wearers/{ward.seen('Room 5')['id']}")
    page.get_by_role("combobox", name="Ward").fill("north")
    press(page, "Move to this ward")
    page.get_by_label("off for good").check()
    press(page, "Revoke")
    assert (ward.seen("Room 5")["standing"], ward.seen("Room 5")["ward"]) == ("revoked", "North")
    page.get_by_label("Delete this label").check()
    press(page, "Erase")
    press(page, "Audit log", "link")
    assert "Erased a wearer" in page.inner_text("main") and "Room 5" not in page.content()


def test_a_wearers_page_shows_trends_only_with_the_second_consent(ward, seen):
    shares, _, private = populate(ward.hub, 3, 10, time.time(), flags_a_day=2)
    sign_in(page := seen.page, f"{ward.url}/wearers/{private}", "admin")
    count = sum(flag["device"] == private for flag in ward.status()["flags"])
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
