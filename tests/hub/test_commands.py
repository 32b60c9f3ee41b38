"""Enrolment and the operator's commands, as typed."""

import dataclasses
import io
import json
import re
import sqlite3
import stat
import sys
import textwrap
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from sottovoce.edge.hub_client import connection
from sottovoce.edge.hub_client.connection import HubConnection, HubError
from sottovoce.edge.hub_client.enrolment import Enrolment, read_enrolment
from sottovoce.edge.hub_client.joining import join, leave
from sottovoce.errors import SottovoceError
from sottovoce.hub import accounts, flags, invitations, wearers
from sottovoce.hub.repository import Repository
from sottovoce.net.pki.certificates import Authority, new_key, signing_request
from sottovoce.net.pki.invitations import read_invitation
from sottovoce.protocol.device_calls import Call
from sottovoce.protocol.devices import DeviceFlag
from tests.support.cli import sottovoce
from tests.support.hub import SAMPLE, Device, eventually, write_bundle


@pytest.fixture
def hub(unserved):
    return unserved.command


@pytest.fixture
def enroll(tmp_path):
    return lambda *arguments, state="pi": sottovoce("edge", "enroll", *arguments, "--state", tmp_path / state)


def refused(done, saying):
    assert (done.status, done.out) == (1, "")
    assert saying in done.err


def test_one_command_enrols_a_device_and_fetches_its_model(served, hub, enroll, tmp_path):
    served.publish("first")
    done = enroll(hub("invite", "  Zimmer  12 (Süd) ").out, "--consent")
    assert done.status == 0
    assert "Enrolled as Zimmer 12 (Süd)" in done.out
    assert Device(tmp_path / "pi").runs() == 1
    (device,) = json.loads(hub("status", "--json").out)["devices"]
    assert (device["label"], device["consent"]) == ("Zimmer 12 (Süd)", True)
    assert "its loop has not started" in hub("status").out


def test_the_key_is_made_on_the_device_and_stays_there(served, monkeypatch):
    sent, ask = [], HubConnection.ask
    monkeypatch.setattr(HubConnection, "ask", lambda *call: sent.append(call[2]) or ask(*call))
    device = served.device()
    assert device.enrolment.key.splitlines()[1].encode() not in b"".join(sent)
    assert b"CERTIFICATE REQUEST" in sent[0]
    assert stat.S_IMODE((device.state / "link" / "enrolment.json").stat().st_mode) == 0o600


def test_an_invitation_may_be_wrapped_by_mail_or_saved_by_notepad(served, hub, enroll, tmp_path):
    assert enroll(*textwrap.wrap(hub("invite", "a").out.replace("+", "-"), 72), state="a").status == 0
    (tmp_path / "invitation.txt").write_text(hub("invite", "b").out + "\r\n", encoding="utf-16")
    assert enroll(tmp_path / "invitation.txt", state="b").status == 0


def test_an_invitation_works_once(served, hub, enroll):
    invitation = hub("invite", "Room 1").out
    assert enroll(invitation).status == 0
    refused(enroll(invitation, state="thief"), "already used")
    refused(enroll(hub("invite", "Room 2").out), "already enrolled")
    refused(hub("invite", "ROOM 1"), "already enrolled as")
    assert len(served.status()["devices"]) == 1


def test_an_invitation_expires_and_can_be_cancelled_or_superseded(served, hub, enroll):
    refused(enroll(hub("invite", "a", "--hours", 1e-9).out), "expired")
    first, second = hub("invite", "b").out, hub("invite", "B").out
    refused(enroll(first), "unknown or was withdrawn")
    assert hub("revoke", "b").status == 0
    refused(enroll(second), "unknown or was withdrawn")
    refused(enroll(second[:-30]), "cut short")
    assert served.status()["devices"] == []


def test_a_lost_reply_or_a_dead_hub_does_not_cost_the_invitation(served, hub, enroll, monkeypatch):
    invitation = hub("invite", "Room 1").out
    with monkeypatch.context() as patch:
        patch.setattr(Enrolment, "save", lambda *_: open("/dev/null/card"))  # noqa: PTH123, SIM115
        assert enroll(invitation).status == 1
    served.stop()
    refused(enroll(invitation), "does not answer")
    served.start()
    assert enroll(invitation).status == 0
    assert len(served.status()["devices"]) == 1


def test_an_enrolment_cut_off_in_its_download_is_finished_by_the_same_command(served, hub, enroll, tmp_path):
    served.publish("first")
    invitation = hub("invite", "Room 1").out
    join(tmp_path / "pi", read_invitation(invitation, "device"), consent=False)
    refused(enroll(invitation, "--consent", "--replace"), "enrolled without --consent")
    assert "Release 1 is ready" in enroll(invitation).out
    assert served.seen()["consent"] is read_enrolment(tmp_path / "pi").consent is False


def test_enrolling_under_a_1970_clock_says_so(served, hub, enroll, monkeypatch):
    clock = SimpleNamespace(time=lambda: 0, strftime=time.strftime, gmtime=time.gmtime)
    monkeypatch.setattr(connection, "time", clock)
    refused(enroll(hub("invite", "Room 1").out), "clock says 1970-01-01")


def test_the_secret_is_not_shown_to_a_server_that_the_invitation_does_not_pin(served, tmp_path):
    invitation = invitations.invite(served.hub, "Room 1", 1)
    expecting_another = dataclasses.replace(invitation, authority=Authority.create("Other").certificate)
    with pytest.raises(HubError, match="no valid certificate"):
        join(tmp_path / "pi", expecting_another, consent=False)
    assert len(served.status()["invitations"]) == 1


def test_a_signing_root_that_the_invitation_does_not_pin_is_refused(served, tmp_path, monkeypatch):
    invitation = invitations.invite(served.hub, "Room 1", 1)
    monkeypatch.setattr(Repository, "root", lambda *_: b"{}")
    with pytest.raises(HubError, match="another signing root"):
        join(tmp_path / "pi", invitation, consent=False)
    assert read_enrolment(tmp_path / "pi") is None


def test_an_invitation_outlasts_a_rotation(served, hub, enroll):
    served.publish("first")
    invitation = hub("invite", "Room 1").out
    assert hub("rotate", "root", "--root-key", served.keys.root).status == 0
    assert "Release 1 is ready" in enroll(invitation).out


def test_nothing_but_enrolment_is_open_without_this_hubs_certificate(served, device):
    own, key = device.enrolment, new_key()
    forged = Authority.create("Sottovoce hub").issue_client(signing_request(key), own.device, days=1)
    for port, *identity in ((own.port,), (own.port, key, forged), (served.address.enrolment,)):
        with (
            closing(HubConnection(own.host, port, own.authority.encode(), *identity)) as stranger,
            pytest.raises(HubError),
        ):
            stranger.ask(Call.LEAVE)
    assert served.seen()["standing"] == "enrolled"


@pytest.mark.slow
@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"request": 1}', b'{"request": "", "secret": "", "root": ""}']
)
def test_a_malformed_enrolment_is_refused_in_words(served, body):
    authority = Authority.load(served.hub.folder).certificate
    with (
        closing(HubConnection("127.0.0.1", served.address.enrolment, authority)) as caller,
        pytest.raises(HubError, match="malformed"),
    ):
        caller.ask(Call.ENROL, body)


@pytest.mark.slow
def test_enrolments_from_one_address_are_limited(served):
    authority = Authority.load(served.hub.folder).certificate
    with closing(HubConnection("127.0.0.1", served.address.enrolment, authority)) as caller:
        for said in ["malformed"] * 600 + ["Too many attempts"]:
            with pytest.raises(HubError, match=said):
                caller.ask(Call.ENROL, b"")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("claims", "needed"),
    [
        ({}, []),
        ({"privacy": {"guarantee": False}}, ["--allow-no-dp"]),
        ({"privacy": {"guarantee": "false"}}, ["--allow-no-dp"]),
        ({"about": {"simulation": True}}, ["--allow-simulation"]),
        ({"privacy": {}, "about": {}}, ["--allow-no-dp", "--allow-simulation"]),
    ],
)
def test_a_model_without_dp_or_from_a_simulation_needs_the_operators_word(hub, tmp_path, claims, needed):
    model = write_bundle(tmp_path / "model.sottovoce", **claims)
    for flag in needed:
        refused(hub("publish", model, *({"--allow-no-dp", "--allow-simulation"} - {flag})), f"add {flag}.")
    assert "Published release 1" in hub("publish", model, *needed).out
    assert "already release 1" in hub("publish", model, *needed).out
    (release,) = json.loads(hub("status", "--json").out)["releases"]
    assert [f"--allow-{caveat}" for caveat in release["caveats"]] == needed


def test_a_model_file_past_the_limit_is_not_published(hub, tmp_path):
    small = write_bundle(tmp_path / "small.sottovoce").read_bytes()
    with (tmp_path / "large.sottovoce").open("wb") as file:
        file.seek(64_000_000)  # a zip may have anything before it
        file.write(small)
    refused(hub("publish", tmp_path / "large.sottovoce"), "over the 64 MB")


def test_a_model_over_the_stated_epsilon_needs_a_higher_limit(hub, tmp_path):
    def model(epsilon):
        return write_bundle(
            tmp_path / f"{epsilon}.sottovoce", privacy={"guarantee": True, "epsilon": epsilon}
        )

    assert "epsilon 8." in hub("publish", model(8.0000001)).err
    refused(
        hub("publish", model(8.01), "--allow-no-dp", "--allow-trusted-epsilon"), "over the limit of epsilon 8"
    )
    refused(hub("publish", model(3.001), "--max-epsilon", 3), "It has epsilon 3.01")
    refused(hub("publish", model(3), "--max-epsilon", "nan"), "must be above 0")
    for unstated in (None, "2", True, -1):
        refused(hub("publish", model(unstated)), "--allow-no-dp")
    assert "Published release 2" in hub("publish", model(20), "--max-epsilon", 20).out


def test_an_epsilon_that_rests_on_trust_needs_a_flag_and_is_never_shown_alone(hub, tmp_path):
    privacy = {"guarantee": True, "epsilon": 11.5, "trusted_epsilon": 3, "assumption": "One site colludes."}
    model = write_bundle(tmp_path / "model.sottovoce", privacy=privacy)
    words = "epsilon 11.5 with no trust, or 3 if this holds: One site colludes."
    refused(hub("publish", model), f"add --allow-trusted-epsilon, or raise --max-epsilon. It has {words}")
    refused(hub("publish", model, "--allow-trusted-epsilon", "--max-epsilon", 2), "over the limit")
    unexplained = write_bundle(tmp_path / "other.sottovoce", privacy=privacy | {"assumption": None})
    refused(hub("publish", unexplained, "--allow-trusted-epsilon"), "over the limit")
    assert words in hub("publish", model, "--allow-trusted-epsilon").err
    assert words in hub("status").out and "[trusted-epsilon]" in hub("status").out


@pytest.mark.slow
def test_a_logins_access_and_its_password_change_apart(unserved, hub, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a long enough one\nanother long one\n"))
    assert "Access: North, Süd." in hub("staff", "Élodie", "--ward", "Süd", "--ward", "North").out
    assert hub("staff", "ÉLODIE").status == 0
    assert unserved.status()["access"] == {"Élodie": {"admin": False, "wards": ("North", "Süd")}}
    assert "Access: Süd." in hub("staff", "élodie", "--ward", "SÜD").out
    assert "password is unchanged" in hub("staff", "élodie", "--admin").err
    assert accounts.has_password(unserved.hub, "Élodie", "another long one")
    assert hub("staff", "Élodie", "--admin", "--ward", "North").status == 2
    refused(hub("staff", "Élodie", "--ward", " "), "cannot be a ward")
    assert unserved.status()["access"] == {"Élodie": {"admin": True, "wards": None}}


def test_a_device_starts_in_the_ward_of_its_invitation_and_can_be_moved(served, hub, enroll):
    assert enroll(hub("invite", "Süd 1", "--ward", "North").out).status == 0
    assert served.seen("Süd 1")["ward"] == "North"
    refused(hub("invite", "SU\u0308D 1"), "already enrolled as")
    assert "now in South" in hub("move", "SÜD 1", "South").out
    assert "now in no ward" in hub("move", "Süd 1", "").out


def test_wrong_commands_say_what_to_do_and_change_nothing(unserved, hub, tmp_path):
    before = unserved.files()
    (tmp_path / "cut.sottovoce").write_bytes(SAMPLE.read_bytes()[:9999])
    refused(hub("publish", tmp_path / "cut.sottovoce"), "damaged")
    refused(hub("publish", tmp_path), "is a folder")
    refused(hub("publish", SAMPLE), "--allow-simulation")
    refused(hub("publish", SAMPLE, "--allow-simulation", "--allow-no-dp", "--device", "x"), "No device")
    refused(hub("withdraw", 4), "no release 4")
    refused(hub("revoke", "nobody"), "No device or invitation")
    refused(hub("invite", "a\x1b[2J"), "printable")
    refused(hub("invite", "a", "--hours", "nan"), "--hours")
    refused(hub("invite", "a"), "serve` first")
    refused(hub("init", "--host", "localhost"), "not empty")
    refused(sottovoce("hub", "status", "--hub", tmp_path), "is not a hub")
    refused(sottovoce("hub", "init", "--host", "https://a:1", "--hub", tmp_path / "new"), "not a host name")
    assert hub("rollout", 1, "--percent", 101).status == 2
    assert (unserved.files(), (tmp_path / "new").exists()) == (before, False)


def test_a_hubs_host_may_be_in_brackets_and_must_be_one_that_devices_can_dial(tmp_path):
    at = ("--hub", tmp_path / "hub")
    for host in ("0.0.0.0", "::", "[::]"):
        refused(sottovoce("hub", "init", "--host", host, *at), "nobody can call")
    assert sottovoce("hub", "init", "--host", "[::1]", *at).status == 0
    assert json.loads(sottovoce("hub", "status", "--json", *at).out)["address"]["host"] == "::1"


def test_the_root_key_can_live_elsewhere_and_replaces_a_lost_release_key(tmp_path):
    at, stick = ("--hub", tmp_path / "hub"), ("--root-key", tmp_path / "stick")
    model = write_bundle(tmp_path / "model.sottovoce")
    assert sottovoce("hub", "init", "--host", "hub.example", *at, *stick).status == 0
    next((tmp_path / "hub" / "release-key").iterdir()).unlink()
    refused(sottovoce("hub", "publish", model, *at), "hub rotate release")
    refused(sottovoce("hub", "rotate", "release", *at), "--root-key")
    assert sottovoce("hub", "rotate", "release", *at, *stick).status == 0
    assert sottovoce("hub", "publish", model, *at).status == 0


def test_a_release_that_fails_half_way_leaves_no_trace(unserved):
    before = unserved.files()
    next((unserved.hub.folder / "online-key").iterdir()).write_text("rot")
    with pytest.raises(SottovoceError, match="rotate online"):
        unserved.publish("first")
    assert unserved.files() == before


def test_a_damaged_or_newer_database_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "hub.sqlite")) as database:
        database.execute("PRAGMA user_version = 4")
    refused(sottovoce("hub", "status", "--hub", tmp_path), "newer Sottovoce")
    for junk in (b"", b"not a database" * 99):
        (tmp_path / "hub.sqlite").write_bytes(junk)
        refused(sottovoce("hub", "status", "--hub", tmp_path), "Restore it from a backup")


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_piped_password_that_could_not_be_typed_back_is_refused(hub, monkeypatch, encoding, errors):
    piped = io.BytesIO("a long enough pässword\n".encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped, "utf-8", errors))
    refused(hub("staff", "nurse"), "not UTF-8")


def test_a_piped_password_must_be_long_and_is_not_stored(unserved, hub, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("short\r\na much longer one\r\n"))
    refused(hub("staff", "nurse"), "at least 12")
    assert hub("staff", "nurse").status == 0
    assert "Staff: nurse" in hub("status").out
    assert all(b"much longer" not in path.read_bytes() for path in unserved.hub.folder.glob("hub.sqlite*"))
    assert hub("staff", "Nurse", "--remove").status == 0
    refused(hub("staff", "nurse", "--remove"), "no login")


def test_by_default_the_root_key_is_encrypted_and_its_passphrase_is_stored_nowhere(tmp_path, monkeypatch):
    at = ("--hub", tmp_path / "hub")
    passphrase = re.search(r"passphrase: (\S+)", sottovoce("hub", "init", "--host", "hub.example", *at).out)[
        1
    ]
    for typed, status in (("", 1), ("a guess", 1), (f" {passphrase.upper().replace('-', ' ')}\r\n", 0)):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        done = sottovoce("hub", "rotate", "root", *at)
        assert (done.status, "passphrase is wrong" in done.err) == (status, bool(status))
        (key,) = (tmp_path / "hub/root-key").iterdir()
        with pytest.raises(TypeError, match="encrypted"):
            load_pem_private_key(key.read_bytes(), None)
    monkeypatch.setenv("SOTTOVOCE_ROOT_PASSPHRASE", passphrase)
    assert sottovoce("hub", "rotate", "release", *at).status == 0
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert passphrase.encode() not in stored and passphrase.replace("-", "").encode() not in stored


def test_a_root_key_that_is_in_the_hub_unencrypted_is_pointed_out_and_can_be_replaced(unserved, hub):
    unserved.keys.root.rename(unserved.hub.folder / "root-key")
    assert "unencrypted" in hub("status").err
    assert hub("rotate", "online").status == 0
    assert "with this passphrase" in hub("rotate", "root").out
    assert "unencrypted" not in hub("status").err


@pytest.mark.slow
def test_a_mistyped_ward_is_refused_by_every_command(served, hub, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a long enough one\n" * 3))
    assert hub("invite", "Room 1", "--ward", "North").status == 0
    assert hub("staff", "nurse", "--ward", "North", "--ward", "Ward 3").status == 0
    assert "Adding the ward Ward 4" in hub("staff", "night", "--ward", "Ward 4").err
    served.add("Room 2", ward="North")
    for command in (
        ("invite", "Room 3", "--ward", "Nroth"),
        ("invite", "Room 3", "--ward", "N"),
        ("move", "Room 2", "North wing"),
        ("staff", "nurse", "--ward", "Norht"),
        ("alert", "pager", "http://127.0.0.1:9/", "--ward", "Nort"),
    ):
        refused(hub(*command), "The wards are: North, Ward 3, Ward 4.")
    assert "Wards: N, North" in hub("ward", "N").out
    assert "Only administrators see these wards: N." in hub("move", "Room 2", "n").err
    refused(hub("ward", "N", "--remove"), "still has wearers")
    refused(hub("ward", "N", "--rename", "north"), "already a ward 'North'")
    assert "Wards: North, Ward 3" in hub("ward", "N", "--merge-into", "north").out
    assert (served.seen("Room 2")["ward"], served.status()["warnings"]) == ("North", [])


def test_the_command_that_forget_recommends_erases_that_wearer_and_not_the_beds_next(served, hub, enroll):
    first = served.device("Bed 4")
    served.report(first.wearer, DeviceFlag("old", None, None))
    flags.acknowledge(served.hub, first.wearer, "old", "nurse", "confirmed")
    invitation = hub("invite", "Bed 4", "--new-patient").out
    refused(sottovoce("edge", "enroll", invitation, "--replace", "--state", first.state), "edge forget")
    said = sottovoce("edge", "forget", "--yes", "--state", first.state).err
    refused(hub("revoke", "Bed 4", "--erase"), "more than one wearer")
    assert enroll(invitation, "--consent").status == 0
    second = wearers.enrolled_as(served.hub, "Bed 4").id
    served.report(second, DeviceFlag("new", None, None))
    before = served.status()
    refused(hub("revoke", "Bed 4", "--erase", "--discard-open-flags"), first.wearer[:8])
    assert served.status() == before
    assert hub(*re.search("`sottovoce hub (.*)`", said)[1].split()).status == 0
    after = served.status()
    assert [(device["wearer"], device["standing"]) for device in after["devices"]] == [(second, "enrolled")]
    assert [flag["id"] for flag in after["flags"]] == ["new"]


def test_a_replacement_device_carries_on_the_same_wearers_record(served, hub, enroll, tmp_path):
    old = served.device()
    served.report(old.wearer, DeviceFlag("before", None, None))
    wearers.set_margin(served.hub, old.wearer, 0.6)
    with old.link():
        eventually(lambda: old.margin == 0.6)
        assert enroll(hub("invite", "Room 1", "--same-wearer").out, "--consent").status == 0
        assert "revoked" in eventually(lambda: old.described("link_error"))
    (device,) = served.status()["devices"]
    assert (device["wearer"], device["id"]) == (old.wearer, read_enrolment(tmp_path / "pi").device)
    assert (device["margin"], len(served.status()["flags"])) == (0.6, 1)


@pytest.mark.slow
@pytest.mark.parametrize("by_device", [False, True])
def test_an_erasure_that_a_reader_holds_up_says_so_and_is_finished_later(served, hub, monkeypatch, by_device):
    monkeypatch.setattr("sottovoce.hub.database.SCRUB_SECONDS", 0.1)
    monkeypatch.setattr("sottovoce.hub.service.SCRUB_SECONDS", 0.1)
    monkeypatch.setattr("sottovoce.hub.serving._SCRUB_AGAIN_SECONDS", 0.1)
    served.restart()
    device = served.device("Mrs Example")
    served.report(device.wearer, DeviceFlag("one", None, None))
    flags.acknowledge(served.hub, device.wearer, "one", "nurse", "confirmed", "A private note.")

    def left_in_the_files():
        stored = b"".join(path.read_bytes() for path in served.hub.folder.glob("hub.sqlite*"))
        return b"A private note" in stored or (b"Mrs Example" in stored and not by_device)

    with closing(sqlite3.connect(served.hub.folder / "hub.sqlite", isolation_level=None)) as backup:
        backup.executescript("BEGIN; SELECT * FROM flags")
        if by_device:
            assert "copies remain" in leave(device.state)
        else:
            refused(hub("revoke", "Mrs Example", "--erase"), "copies remain")
        assert left_in_the_files() and "copies remain" in hub("status").err
        backup.execute("COMMIT")
        eventually(lambda: not served.hub.needs_scrub)
        assert not left_in_the_files() and "copies remain" not in hub("status").err
