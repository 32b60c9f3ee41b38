"""Alerts, against a real mail server and a real webhook."""

import io
import sys
import time
from concurrent.futures import wait

import pytest

from sottovoce.edge.hub_client.connection import connect
from sottovoce.hub import alerts, flags, fleet
from sottovoce.hub.store import Address
from sottovoce.protocol.device_calls import Call
from sottovoce.protocol.devices import Condition, DeviceFlag, Health, Report, to_bytes
from tests.hub.receivers import Mailbox, Webhook
from tests.hub.rig import eventually
from tests.hub.staff import Client

FLAG = DeviceFlag("one", None, None)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def mail():
    yield (mailbox := Mailbox())
    mailbox.stop()


@pytest.fixture
def hook():
    yield (webhook := Webhook())
    webhook.stop()


class Stepped:
    """A hub that is not served, whose dispatcher the test steps on a clock of its own."""

    def __init__(self, rig):
        self.rig, self.hub, self.now = rig, rig.hub, time.time()
        self.hub.settle_at(Address("hub.clinic.example", 8451, 8452, 8453))
        self.dispatcher = alerts.Dispatcher(self.hub, rig.log.append, lambda: self.now)

    def channel(self, receiver, *options, name="ward", url=None):
        done = self.rig.command("alert", name, url or receiver.url, *options)
        assert done.status == 0, done.err
        receiver.messages.clear()

    def restart(self):
        self.dispatcher.close()
        self.dispatcher = alerts.Dispatcher(self.hub, self.rig.log.append, lambda: self.now)

    def passes(self, minutes=0.02, *, silent=()):
        """Let time pass with every other device reporting, and deliver all that can be."""
        self.now += 60 * minutes
        for (device,) in self.hub.rows("SELECT id FROM devices"):
            if device not in silent:
                self.hub.rows("UPDATE devices SET seen_at = ? WHERE id = ?", self.now, device)
        self.dispatcher.step()
        while sending := [sent for sent, _ in self.dispatcher._sending.values()]:
            wait(sending)
            self.dispatcher.step()


@pytest.fixture
def clinic(unserved):
    yield (stepped := Stepped(unserved))
    stepped.dispatcher.close()


def test_a_devices_flag_reaches_mail_and_webhook_once_through_a_restart_and_an_outage(
    ward, mail, hook, monkeypatch
):
    monkeypatch.setattr(alerts, "_LAST_RETRY_SECONDS", 0.2)
    flags.acknowledge(ward.hub, ward.flagged, "one", "nurse")
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{mail.url}\n"))
    for name, url in (("mail", "-"), ("pager", hook.url)):
        assert "test alert was delivered" in ward.command("alert", name, url).out
    mail.stop()
    with connect(ward.device("Room 2").enrolment) as hub:
        health = Health(Condition.MONITORING, None, (FLAG,))
        hub.ask(Call.REPORT, to_bytes(Report(health=health, software="1", newest=None, update_fault=None)))
    eventually(lambda: len(hook.messages) == 2)
    nurse = Client(ward, "nurse")
    eventually(lambda: "Alerts through <bdi>mail</bdi> have been failing" in nurse.get("/").text)
    assert "1 waiting, FAILING" in ward.command("status").out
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
def test_an_alert_holds_its_kind_a_label_as_text_and_a_link(clinic, mail, hook, label):
    clinic.channel(mail, name="mail")
    clinic.channel(hook, "--link", "https://pages.clinic.example")
    device = clinic.rig.add(label, DeviceFlag("one", 1.79e9, None), ward="North")
    clinic.passes()
    (message,), (posted,) = mail.messages, hook.messages
    assert (message.get_content_type(), message.recipients, message["bcc"]) == (
        "text/plain",
        ["ward@clinic.example"],
        None,
    )
    assert message["subject"].startswith("New flag") and message["subject"].isprintable()
    assert message.get_content().splitlines() == [label, f"https://hub.clinic.example:8453/wearers/{device}"]
    assert (posted["title"], posted["path"]) == (message["subject"], "/hook?key=s3cret&rto=1")
    assert posted["message"].splitlines() == [label, f"https://pages.clinic.example/wearers/{device}"]
    assert set(posted) == {"version", "title", "message", "attachments", "type", "path"}


def test_a_flag_that_waits_is_told_again_once_and_one_that_was_seen_is_not(clinic, hook):
    clinic.channel(hook, "--overdue-minutes", 20)
    seen, _ = clinic.rig.add("Room 1", FLAG), clinic.rig.add("Room 2", FLAG)
    clinic.rig.add("Bench", FLAG, replay=True)
    clinic.now = time.time()
    clinic.passes(19)
    assert hook.titles() == ["New flag: Room 1", "New flag: Room 2", "Test flag: Bench"]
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
    fleet.revoke(clinic.hub, gone)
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


def test_a_wards_channel_hears_of_that_ward_alone(clinic, hook):
    for label, ward in (("Room 1", "North"), ("Room 2", "South"), ("Room 3", None)):
        clinic.rig.add(label, FLAG, ward=ward)
    clinic.channel(hook, "--ward", "NORTH", url=hook.url.partition("?")[0])
    clinic.passes()
    assert hook.titles() == ["New flag: Room 1"]


def test_a_flood_goes_out_as_one_message_after_the_flags(clinic, hook):
    clinic.channel(hook)
    for number in range(30):
        clinic.rig.add(f"Room {number}", *[FLAG] * (number == 29), condition=Condition.FAULT)
    clinic.passes()
    assert hook.titles() == ["New flag: Room 29", "Device faulty: 30 alerts"]
    assert hook.messages[1]["message"].count("/wearers/") == 30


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
