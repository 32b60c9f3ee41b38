"""Alerts, against a real mail server and a real webhook."""

import io
import re
import ssl
import sys
import threading
import time
from concurrent.futures import wait
from urllib.parse import urlsplit

import pytest
from requests.adapters import HTTPAdapter

from sottovoce.edge.hub_client.connection import connect
from sottovoce.hub import alerts, delivery, flags, reports, wearers
from sottovoce.hub.database import Address
from sottovoce.hub.health import StorageMonitor
from sottovoce.hub.times import when
from sottovoce.hub.web.server import pages_host
from sottovoce.net.pki.certificates import Authority, new_key
from sottovoce.protocol.device_calls import Call
from sottovoce.protocol.devices import Condition, DeviceFlag, Health, Report, to_bytes
from tests.support.hub import SHARES_FLAGS, eventually
from tests.support.receivers import Webhook
from tests.support.staff import Client

FLAG = DeviceFlag("one", None, None)


class Stepped:
    """A hub that is not served, whose dispatcher the test steps on a clock of its own."""

    def __init__(self, rig):
        self.rig, self.hub, self.now = rig, rig.hub, time.time()
        self.hub.set_address(Address("hub.clinic.example", 8451, 8452, 8453, "hub.clinic.example"))
        self.storage = StorageMonitor(self.hub.folder, rig.log.append)
        self.dispatcher = alerts.Dispatcher(self.hub, self.storage, rig.log.append, self.time)

    def time(self):
        return self.now

    def channel(self, receiver, *options, name="ward", url=None):
        done = self.rig.command("alert", name, url or receiver.url, *options)
        assert done.status == 0, done.err
        receiver.messages.clear()
        return done

    def restart(self):
        self.dispatcher.close()
        self.dispatcher = alerts.Dispatcher(self.hub, self.storage, self.rig.log.append, self.time)

    def passes(self, minutes=0.02, *, silent=()):
        """Let time pass with every other device reporting, and deliver all that can be."""
        self.now += 60 * minutes
        for wearer in wearers.every(self.hub):
            if wearer.id not in silent:
                self.hub.update("devices", wearer.device.id, seen_at=self.now)
        self.dispatcher.step(urgent=True)
        while sending := [sent for box in self.dispatcher._outboxes.values() for sent, _ in box.in_flight]:
            wait(sending)
            self.dispatcher.step(urgent=True)


@pytest.fixture
def clinic(unserved, monkeypatch):
    stepped = Stepped(unserved)
    monkeypatch.setattr(reports, "time", stepped)
    yield stepped
    stepped.dispatcher.close()


@pytest.mark.slow
def test_a_devices_flag_reaches_mail_and_webhook_once_through_a_restart_and_an_outage(
    ward, mail, hook, monkeypatch
):
    monkeypatch.setattr(alerts, "_LAST_RETRY_SECONDS", 0.2)
    flags.acknowledge(ward.hub, ward.flagged, "one", "nurse", "test")
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{mail.url}\n"))
    for name, url in (("mail", "-"), ("pager", hook.url)):
        assert "test alert was delivered" in ward.command("alert", name, url).out
    mail.stop()
    with connect(ward.device("Room 2").enrolment) as hub:
        health = Health(Condition.MONITORING, None, (FLAG,))
        hub.ask(
            Call.REPORT,
            to_bytes(
                Report(health=health, software="1", newest=None, update_fault=None, consent=SHARES_FLAGS)
            ),
        )
    eventually(lambda: len(hook.messages) == 2)
    nurse = Client(ward, "nurse")
    eventually(lambda: "Alerts through <bdi>mail</bdi> have been failing" in nurse.get("/").text)
    status = ward.command("status")
    assert (status.status, "1 waiting, FAILING" in status.out) == (1, True)
    assert "s3cret" not in ward.command("status", "--json").out + Client(ward, "admin").get("/admin").text
    ward.stop()
    mail.start()
    ward.start()
    eventually(lambda: "failing" not in nurse.get("/").text)
    ward.stop()
    assert mail.titles() == hook.titles() == ["Test alert", "New flag: Room 2"]
    assert not any("Room" in line or "s3cret" in line for line in ward.log)


def test_nothing_is_sent_until_a_channel_is_set_up_or_after_it_is_removed(clinic, hook):
    device = clinic.rig.add("Room 1", FLAG)
    clinic.passes()
    assert clinic.hub.rows("SELECT * FROM alerts") == []
    clinic.channel(hook)
    clinic.passes()
    assert clinic.rig.command("alert", "WARD", "--remove").status == 0
    clinic.rig.report(device, DeviceFlag("two", None, None))
    clinic.passes()
    assert hook.titles() == ["New flag: Room 1"]
    assert b"s3cret" not in b"".join(path.read_bytes() for path in clinic.hub.folder.glob("hub.sqlite*"))


@pytest.mark.parametrize(
    "label", ['"><b>Süd</b> & {{x}} %s :smile: \\n', "=?utf-8?q?a=0D=0ABcc:_b@c.example?="]
)
def test_an_alert_holds_its_kind_a_label_as_text_a_time_a_link_and_an_id(clinic, mail, hook, label):
    clinic.channel(mail, name="mail")
    clinic.channel(hook, "--link", "https://pages.clinic.example")
    device = clinic.rig.add(label, DeviceFlag("one", 1.7e9, None), ward="North")
    clinic.passes()
    (message,), (posted,) = mail.messages, hook.messages
    assert (message.get_content_type(), message.recipients, message["bcc"]) == (
        "text/plain",
        ["ward@clinic.example"],
        None,
    )
    assert message["subject"].startswith("New flag") and message["subject"].isprintable()
    path = f"/acknowledge?wearer={device}&flag=one"
    lines = [
        label,
        f"Raised {when(1.7e9)}",
        f"https://hub.clinic.example:8453{path}",
        f"Alert {posted['id']}",
    ]
    assert (message.get_content().splitlines(), message["x-sottovoce-alert"]) == (lines, posted["id"])
    assert (posted["title"], posted["path"]) == (message["subject"], "/hook?key=s3cret&rto=1")
    link = f"https://pages.clinic.example{path}"
    assert posted["message"].splitlines() == [*lines[:2], link, lines[3]]
    facts = {
        "id": posted["id"],
        "kind": "flag",
        "label": label,
        "time": "2023-11-14T22:13:20+00:00",
        "link": link,
    }
    assert posted["alerts"] == [facts]
    assert set(posted) == {"version", "title", "message", "attachments", "type", "id", "alerts", "path"}


def test_a_flag_that_waits_is_told_again_once_and_one_that_was_seen_is_not(clinic, hook):
    clinic.channel(hook, "--overdue-minutes", 20)
    seen, _ = clinic.rig.add("Room 1", FLAG), clinic.rig.add("Room 2", FLAG)
    clinic.rig.add("Bench", FLAG, replay=True)
    clinic.passes(19)
    assert sorted(hook.titles()) == ["New flag: Room 1", "New flag: Room 2", "Test flag: Bench"]
    flags.acknowledge(clinic.hub, seen, "one", "nurse", "confirmed")
    clinic.passes(2)
    clinic.restart()
    clinic.passes(600)
    assert hook.titles()[3:] == ["Flag not acknowledged: Room 2"]
    clinic.channel(hook, "--overdue-minutes", 20)  # as after a change of password
    clinic.passes()
    assert hook.titles() == []


def test_a_silence_is_told_once_and_the_hubs_own_downtime_is_none(clinic, hook):
    clinic.channel(hook)
    device, gone = clinic.rig.add("Room 1"), clinic.rig.add("Room 2")
    wearers.revoke(clinic.hub, gone)
    clinic.passes()
    clinic.now += 3600
    clinic.restart()
    clinic.passes(1, silent=[device])
    clinic.passes(1)
    clinic.passes(9, silent=[device, gone])
    assert hook.titles() == []
    clinic.passes(2, silent=[device, gone])
    clinic.restart()
    for _ in range(3):
        clinic.passes(60, silent=[device, gone])
    assert hook.titles() == ["Device silent: Room 1"]
    clinic.passes()
    clinic.passes(11, silent=[device])
    assert hook.titles() == ["Device silent: Room 1"] * 2


def test_a_fault_that_comes_and_goes_is_told_once_and_a_pause_or_a_restart_never(clinic, hook):
    clinic.channel(hook)
    device = clinic.rig.add("Room 1", condition=Condition.PAUSED)
    clinic.passes()
    clinic.rig.report(device, stopped=True)
    clinic.passes()
    assert hook.titles() == []
    for condition in (Condition.NO_MICROPHONE, Condition.MONITORING) * 3:
        clinic.rig.report(device, condition=condition)
        clinic.passes(5)
    assert hook.titles() == ["Device faulty: Room 1"]
    clinic.passes(31)
    for condition in (Condition.NO_MICROPHONE, Condition.STORAGE_FULL):
        clinic.rig.report(device, condition=condition)
        clinic.passes()
    assert hook.titles() == ["Device faulty: Room 1"] * 3
    assert len({message["id"] for message in hook.messages}) == 3


def test_a_wards_channel_hears_of_that_ward_alone(clinic, hook):
    for label, ward in (("Room 1", "North"), ("Room 2", "South"), ("Room 3", None)):
        clinic.rig.add(label, FLAG, ward=ward)
    clinic.channel(hook, "--ward", "NORTH", url=hook.url.partition("?")[0])
    clinic.passes()
    assert hook.titles() == ["New flag: Room 1"]


def test_a_flood_goes_out_as_one_message_beside_the_flags(clinic, hook):
    clinic.channel(hook)
    for number in range(30):
        clinic.rig.add(f"Room {number}", *[FLAG] * (number == 29), condition=Condition.FAULT)
    clinic.passes()
    assert sorted(hook.titles()) == ["Device faulty: 30 alerts", "New flag: Room 29"]
    assert len({alert["id"] for message in hook.messages for alert in message["alerts"]}) == 31


def test_a_bad_address_repeats_nothing_to_the_good_one_and_shows_as_failing(clinic, mail):
    clinic.channel(mail, url=f"{mail.url},left@clinic.example")
    mail.unknown.add("left@clinic.example")
    clinic.rig.add("Room 1", FLAG)
    for _ in range(3):
        clinic.passes(2)
    assert [message.recipients for message in mail.messages] == [["ward@clinic.example"]]
    (channel,) = clinic.rig.status()["channels"]
    assert channel["failing_since"] and channel["waiting"] == 1 and len(clinic.rig.log) == 1


def test_a_channel_that_hangs_holds_up_no_other(clinic, mail, hook):
    clinic.channel(hook)
    clinic.channel(mail, name="mail")
    hook.awake.clear()
    clinic.rig.add("Room 1", FLAG)
    clinic.dispatcher.step()
    eventually(lambda: mail.messages)
    assert hook.messages == []
    hook.awake.set()


def test_an_alert_whose_flag_was_seen_during_an_outage_is_dropped(clinic, hook):
    clinic.channel(hook)
    hook.status, device = 503, clinic.rig.add("Room 1", FLAG)
    clinic.passes()
    assert "503" in clinic.rig.status()["channels"][0]["error"]
    flags.acknowledge(clinic.hub, device, "one", "nurse", "test")
    hook.status = 200
    clinic.passes(2)
    assert hook.titles() == []
    assert clinic.rig.command("alert", "ward").status == 0
    assert clinic.rig.status()["channels"][0]["failing_since"] is None


def test_a_channel_that_cannot_be_tested_is_not_stored_and_its_secret_is_not_repeated(clinic, mail, hook):
    hook.status = 404
    mail.stop()
    for arguments, said in (
        ([hook.url], "not delivered, so nothing was changed"),
        ([mail.url], "not delivered, so nothing was changed"),
        (["s3cret@clinic.example"], "cannot be used"),
        ([hook.url + "x" * 2000], "2,000 characters"),
        ([mail.url + "".join(f",n{n}@clinic.example" for n in range(50))], "at most 50"),
        ([hook.url, "--link", "hub.clinic.example"], "--link"),
        ([], "no alert channel"),
    ):
        done = clinic.rig.command("alert", "ward", *arguments)
        assert (done.status, said in done.err, "s3cret" in done.err) == (1, True, False), done.err
    assert clinic.rig.status()["channels"] == []


@pytest.mark.slow
def test_receivers_that_take_five_seconds_get_each_alert_once(clinic, hook, mail):
    """Apprise gives up on a webhook after 4 s, and on mail after ``cto`` seconds, which is 15 by default."""
    clinic.channel(hook, url=hook.origin)
    clinic.channel(hook, name="through Apprise", url=hook.origin.replace("http", "json"))
    clinic.channel(mail, name="mail", url=f"{mail.url}&cto=4")
    hook.answer = lambda _: time.sleep(5) or 200
    mail.seconds = 5
    for label in ("Room 1", "Room 2"):
        clinic.rig.add(label, FLAG)
    for _ in range(2):
        clinic.passes(2)
    assert (
        sorted(mail.titles() * 2)
        == sorted(hook.titles())
        == ["New flag: Room 1"] * 2 + ["New flag: Room 2"] * 2
    )
    assert [channel["error"] for channel in clinic.rig.status()["channels"]] == [None] * 3


def test_an_alert_that_hangs_holds_back_no_later_one(clinic, hook):
    clinic.channel(hook)
    released = threading.Event()
    hook.answer = lambda message: ("Late" in message["title"] or released.wait(60)) and 200
    try:
        for label in (*(f"Room {number}" for number in range(12)), "Late"):
            clinic.rig.add(label, FLAG)
            clinic.dispatcher.step(urgent=True)
        assert eventually(hook.titles) == ["New flag: Late"]
    finally:
        released.set()


def test_an_alert_that_is_refused_holds_back_no_other_and_keeps_its_id(clinic, hook):
    clinic.channel(hook)
    hook.answer = lambda message: 400 if "Room 0" in message["message"] else 200
    for number in range(12):
        clinic.rig.add(f"Room {number}", FLAG)
    for _ in range(5):
        clinic.passes(1.1)
    assert sorted(hook.titles()) == sorted(f"New flag: Room {number}" for number in range(1, 12))
    assert clinic.rig.status()["channels"][0]["waiting"] == 1 and clinic.rig.status()["channels"][0]["error"]
    clinic.restart()
    clinic.passes()
    tries = [
        (call["id"], headers["idempotency-key"]) for call, headers in hook.calls if "Room 0" in call["title"]
    ]
    assert len(tries) > 2 and len({one for pair in tries for one in pair}) == 1


@pytest.mark.parametrize(
    ("url", "form"),
    [
        (
            "https://prod-1.westeurope.logic.azure.com:443/workflows/abc123/triggers/manual/paths/invoke"
            "?api-version=2016-06-01&sp=%2Ftriggers%2Fmanual%2Frun&sv=1.0&sig=s3cret",
            "application/vnd.microsoft.card.adaptive",
        ),
        ("https://hooks.slack.com/services/T1JJ3T3L2/A1BRTD4JD/s3cretkdnlazkcOXrIdevi7", "'attachments': [{"),
        ("https://ntfy.sh/s3cret", "'topic': 's3cret'"),
    ],
    ids=["Teams", "Slack", "ntfy"],
)
def test_a_service_that_apprise_knows_gets_its_own_form(clinic, hook, monkeypatch, url, form):
    send = HTTPAdapter.send

    def to_loopback(adapter, request, **options):
        assert urlsplit(request.url).hostname == urlsplit(url).hostname
        request.url = hook.url
        return send(adapter, request, **options | {"proxies": {}})

    monkeypatch.setattr(HTTPAdapter, "send", to_loopback)
    monkeypatch.setattr(delivery, "_request", lambda *_, **__: "It was taken for a plain webhook.")
    clinic.channel(hook, url=url)
    clinic.rig.add("<!channel> 1", FLAG)
    clinic.passes()
    (posted,) = map(str, hook.messages)
    assert form in posted and "New flag" in posted and "/acknowledge?wearer=" in posted
    assert ("slack" not in url or "<!channel>" not in posted) and "github" not in posted


def test_a_webhook_gets_its_address_exactly_as_it_was_given(clinic, hook):
    path = "/a%2Fb/hook?name=Ward%203&sum=1+1&sig=a%2Bb%3D&empty=&bare&twice=1&twice=2&verify=no"
    clinic.channel(hook, url=hook.origin.replace("//", "//user:p%40ss@") + path)
    ((message, headers),) = hook.calls
    assert (message["path"], headers["authorization"]) == (path, "Basic dXNlcjpwQHNz")


@pytest.mark.parametrize("scheme", ["https", "jsons"])
def test_a_webhook_is_checked_against_the_systems_authorities(clinic, tmp_path, monkeypatch, request, scheme):
    authority, key = Authority.create("Clinic"), new_key()
    (tmp_path / "hook.pem").write_bytes(authority.issue_server(key, ["127.0.0.1"], days=1) + key)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "hook.pem")
    hook = Webhook(tls)
    request.addfinalizer(hook.stop)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    url = hook.origin.replace("https", scheme)
    assert (clinic.rig.command("alert", "ward", url).status, hook.calls) == (1, [])
    (tmp_path / "system.crt").write_bytes(authority.certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.crt"))  # where OpenSSL looks for the system's
    assert (clinic.rig.command("alert", "ward", url).status, hook.titles()) == (0, ["Test alert"])


def test_a_new_device_is_not_faulty_while_it_is_set_up_unless_that_is_never_finished(clinic, hook):
    clinic.channel(hook)
    new = clinic.rig.add("Room 1", condition=Condition.NO_MODEL, model=None)
    clinic.rig.add("Room 2", condition=Condition.NEEDS_ONBOARDING, model=None)
    for condition in (Condition.NEEDS_ONBOARDING, Condition.PAUSED):
        clinic.passes(30)
        clinic.rig.report(new, condition=condition, model=None)
    clinic.rig.report(new, condition=Condition.CLOCK_UNSET, model="0" * 64)
    clinic.passes(2)
    clinic.rig.report(new, model="0" * 64)
    clinic.passes(2)
    assert hook.titles() == []
    clinic.rig.report(new, condition=Condition.NO_MODEL, model=None)
    clinic.passes(60)
    assert sorted(hook.titles()) == ["Device faulty: Room 1", "Device not set up: Room 2"]


def test_a_channel_with_a_new_url_keeps_its_ward_and_its_other_settings(clinic, hook):
    clinic.channel(hook, "--ward", "North", "--overdue-minutes", 5, "--link", "https://pages.clinic.example")
    said = clinic.channel(hook, url=f"{hook.origin}/new").out
    assert "It hears of North, and links to https://pages.clinic.example/" in said
    clinic.rig.add("Room 9", FLAG, ward="South")
    clinic.passes()
    assert (hook.titles(), clinic.rig.status()["channels"][0]["overdue_minutes"]) == ([], 5)
    assert "No alert channel hears of these wards: South." in clinic.rig.status()["warnings"]
    assert clinic.rig.command("alert", "ward", "--ward", "").status == 1
    assert "It hears of all wards" in clinic.rig.command("alert", "ward", "--all-wards").out
    clinic.passes()
    assert hook.titles() == ["Test alert", "New flag: Room 9"]


def test_a_heartbeat_comes_every_minute_while_flags_can_be_stored_and_carries_no_alert(clinic, hook):
    clinic.channel(hook, "--heartbeat")
    clinic.rig.add("Room 1", FLAG)
    for _ in range(3):
        clinic.passes(1)
        clinic.passes(0)
    assert hook.messages == [{"path": "/hook?key=s3cret&rto=1"}] * 3
    clinic.storage.failed("the disk is full")
    clinic.passes(1)
    assert len(hook.messages) == 3


def test_a_link_names_the_address_at_which_the_pages_are_served(served, hook):
    served.stop()
    served.hub.set_address(served.hub.address._replace(host="hub.clinic.example"))
    served.start(staff="127.0.0.2")
    assert "opens only on this machine" in served.command("alert", "ward", hook.url).err
    assert re.fullmatch(rf"https://127\.0\.0\.2:{served.address.staff}/", hook.messages[0]["message"])
    for interface, own_certificate, host in (
        ("0.0.0.0", False, "hub"),
        ("::", True, "hub"),
        ("192.0.2.7", False, "192.0.2.7"),
        ("192.0.2.7", True, "hub"),
        ("127.0.0.1", True, "127.0.0.1"),
        ("pages.clinic.example", True, "pages.clinic.example"),
    ):
        assert pages_host("hub", interface, own_certificate=own_certificate) == host
