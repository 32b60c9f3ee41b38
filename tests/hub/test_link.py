"""The link as the loop uses it: in the background, against a real hub."""

import dataclasses
import errno
import itertools
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from sottovoce.edge.hub_client import client, connection
from sottovoce.edge.hub_client.connection import HubConnection, HubError, connect
from sottovoce.edge.hub_client.enrolment import describe
from sottovoce.edge.hub_client.joining import forget, join
from sottovoce.edge.hub_client.sync import run_in_child
from sottovoce.edge.hub_client.updates import UpdateError
from sottovoce.hub import flags, invitations, reports, wearers
from sottovoce.hub.database import Hub, open_hub
from sottovoce.hub.repository import Repository
from sottovoce.hub.times import DAY
from sottovoce.net.pki.certificates import Authority, signing_request
from sottovoce.protocol.device_calls import Call
from sottovoce.protocol.devices import MARGIN, Condition, Consent, DeviceFlag, Health, Report, to_bytes
from tests.support.cli import sottovoce
from tests.support.hub import SAMPLE, SHARES_FLAGS, eventually

FLAG = DeviceFlag("f1a9f1a9", 1_800_000_000.0, None)


def report(*flags, consent=SHARES_FLAGS):
    health = Health(Condition.MONITORING, None, flags)
    return to_bytes(Report(health=health, software="1.0", newest=None, update_fault=None, consent=consent))


def on_disk(served):
    return b"".join(path.read_bytes() for path in served.hub.folder.glob("hub.sqlite*"))


@pytest.fixture
def sent(monkeypatch):
    """Every report that leaves a device."""
    bodies, ask = [], HubConnection.ask

    def recorded(self, call, body=b""):
        answer = ask(self, call, body)
        bodies.extend([body] * (call == Call.REPORT))
        return answer

    monkeypatch.setattr(HubConnection, "ask", recorded)
    return bodies


def test_a_release_is_pushed_without_polling(served, device, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_UPDATE_RETRY_SECONDS", 3600)
    with device.link():
        for number in (2, 3):
            eventually(lambda: served.seen()["release"] == number - 1)  # noqa: B023
            served.publish(f"model {number}")
        eventually(lambda: served.seen()["release"] == 3)
    assert device.log == []


@pytest.mark.soak
def test_one_hub_pushes_to_500_devices():
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks" / "push.py", SAMPLE, "500"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3600)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Hub: .* all 500 after .* with 0 faults", done.stdout)


@pytest.mark.slow
def test_one_hub_pushes_to_many_devices(served, count=25):
    devices = [served.device(f"Device {index}") for index in range(count)]
    with ExitStack() as stack:
        for device in devices:
            stack.enter_context(device.link())
        eventually(lambda: not served.hub.row("SELECT 1 FROM devices WHERE seen_at IS NULL"), 600)
        served.publish("first")
        eventually(lambda: not served.hub.row("SELECT 1 FROM devices WHERE model IS NULL"), 600)
    assert served.status()["releases"][0]["running"] == count
    assert {device.runs() for device in devices} == {1}


def test_a_command_that_holds_the_database_delays_reports_and_nothing_else(served, device, monkeypatch):
    looks, is_locked = [], Hub.is_locked
    monkeypatch.setattr(Hub, "is_locked", lambda hub: looks.append(is_locked(hub)) or looks[-1])
    with connect(device.enrolment) as hub, ThreadPoolExecutor() as pool:
        with served.hub.changing():
            reported = pool.submit(hub.ask, Call.REPORT, report(FLAG))
            eventually(lambda: any(looks))
            device.update()
            assert not reported.done()
        reported.result()
    assert len(served.status()["flags"]) == 1


def test_a_report_does_not_wait_for_the_disk_but_the_next_change_does(served, device):
    statements = []
    served.hub.database.set_trace_callback(statements.append)
    reports.record(served.hub, wearers.get(served.hub, device.wearer), Report.from_bytes(report()))
    assert statements.index("PRAGMA synchronous = 1") < statements.index("COMMIT")
    assert served.hub.row("PRAGMA synchronous")[0] == 2


def test_devices_that_fail_together_try_again_soon_and_apart():
    fleets = [list(itertools.islice(client.retry_pauses(10, 300), 8)) for _ in range(50)]
    assert all(pauses[0] <= 10 and 150 <= pauses[-1] <= 300 for pauses in fleets)
    assert len({pauses[0] for pauses in fleets}) == 50


def test_a_dead_hub_is_reported_once_and_everything_is_caught_up_on_its_return(served, device):
    with device.link() as link:
        eventually(lambda: link._revision == Repository(served.hub).revision())  # no update is under way
        served.stop()
        eventually(lambda: device.described("link_error"))
        device.flags = (FLAG,)
        link.poke()
        served.publish("second")
        assert device.runs() == 1
        served.start()
        eventually(lambda: served.status()["flags"] and served.seen()["release"] == 2)
        eventually(lambda: device.described("link_error") is None)
    assert "does not answer" in device.log[0]
    assert (device.log[1:], device.runs()) == (["The hub answers again."], 2)


@pytest.mark.slow
@pytest.mark.parametrize(("now", "said"), [(60, "says 1970-01-01"), (4e9, "certificate ended")])
def test_under_a_wrong_clock_nothing_is_trusted_until_it_is_set(served, device, monkeypatch, now, said):
    served.publish("second")
    clock = SimpleNamespace(time=lambda: now, strftime=time.strftime, gmtime=time.gmtime)
    monkeypatch.setattr(connection, "time", clock)
    with device.link():
        assert said in eventually(lambda: device.described("link_error"))
        assert device.runs() == 1
        clock.time = time.time
        eventually(lambda: served.seen()["release"] == 2)


def test_with_a_full_card_flags_still_arrive_and_staff_are_told(served, device, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    served.publish("second")
    device.flags, real = (FLAG,), os.fsync
    monkeypatch.setattr(client, "_FIRST_UPDATE_RETRY_SECONDS", 0.2)
    monkeypatch.setattr(os, "fsync", full)
    with device.link():
        eventually(lambda: served.seen()["update_fault"] == "storage")
        assert (len(served.status()["flags"]), device.numbers()) == (1, [1])
        monkeypatch.setattr(os, "fsync", real)
        eventually(lambda: (served.seen()["release"], served.seen()["update_fault"]) == (2, None))
    assert "No space left" in device.log[0]


def test_a_report_holds_these_fields_and_no_others(served, device, sent):
    device.flags = (FLAG,)
    with device.link():
        body = json.loads(eventually(lambda: sent)[0])
    digest = device.models.usable()[0].digest
    flag = {"id": FLAG.id, "raised_at": FLAG.raised_at, "cleared_at": None, "model": None}
    health = {"condition": "monitoring", "model": digest, "flags": [flag], "replay": False, "margin": MARGIN}
    health |= {"episode_minutes": None, "dropped_percent": None}
    consent = {"flags_since": device.enrolment.enrolled_at, "trends_since": None}
    updates = {"software": client.__version__, "newest": digest, "update_fault": None}
    assert body == {"health": health, "consent": consent, "stopped": False, **updates}


@pytest.mark.parametrize("consent", [False, True])
def test_without_consent_a_flag_changes_neither_what_is_sent_nor_when(served, sent, consent, monkeypatch):
    monkeypatch.setattr(client, "_PARTING_SECONDS", 60)
    monkeypatch.setattr(client.HubClient, "_await_updates", lambda *_: None)
    device, looks = served.device(consent=consent), []
    health = device.health
    device.health = lambda: looks.append(device.flags) or health()
    with device.link() as link:
        eventually(lambda: sent)
        device.flags = (FLAG,)
        link.poke()
        eventually(lambda: any(looks))
    # The last report says that the loop has stopped.
    assert [FLAG.id.encode() in body for body in sent] == ([False, True, True] if consent else [False, False])
    assert len(served.status()["flags"]) == consent


def test_consent_given_later_does_not_send_the_flags_that_ended_before_it(served):
    device, now = served.device(consent=False), time.time()
    wearers.revoke(served.hub, device.wearer)
    join(device.state, invitations.invite(served.hub, "Room 1", 1), consent=True, replace=True)
    device.flags = (
        DeviceFlag("before", now - 900, now),
        DeviceFlag("since", now, time.time()),
        DeviceFlag("up", now, None),
    )
    with device.link():
        assert {flag["id"] for flag in eventually(lambda: served.status()["flags"])} == {"since", "up"}


def test_the_hub_too_refuses_flags_without_consent(served):
    with connect(served.device(consent=False).enrolment) as hub:
        with pytest.raises(HubError, match="may not be sent"):
            hub.ask(Call.REPORT, report(FLAG, consent=Consent()))
        hub.ask(Call.REPORT, report(consent=Consent()))
    assert FLAG.id.encode() not in on_disk(served)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"monitoring"', b'"I feel anxious"'),
        (b'"1.0"', b'"<script>"'),
        (b'"model": null', b'"model": 0.93'),
        (b"1800000000.0", b"NaN"),
        (b"1800000000.0", b'"noon"'),
        (FLAG.id.encode(), b"two words"),
        (b"{", b"["),
        (b"{", b"\xff"),
    ],
)
def test_a_malformed_report_cannot_be_read(old, new):
    assert Report.from_bytes(report(FLAG)).health.flags == (FLAG,)
    with pytest.raises(ValueError):
        Report.from_bytes(report(FLAG).replace(old, new))


def test_a_report_past_a_limit_is_refused(served, device):
    many = [dataclasses.replace(FLAG, id=f"f{number}") for number in range(101)]
    with connect(device.enrolment) as hub:
        for body in (report(*many), report(FLAG).ljust(256_001)):
            with pytest.raises(HubError):
                hub.ask(Call.REPORT, body)
        assert served.status()["flags"] == []
        hub.ask(Call.REPORT, report(*many[:100]).ljust(256_000))


def test_a_repeated_flag_stays_acknowledged_and_only_acknowledged_ones_age_out(served, device):
    other = dataclasses.replace(FLAG, id="other")
    with connect(device.enrolment) as hub:
        hub.ask(Call.REPORT, report(FLAG, other))
        flags.acknowledge(served.hub, device.wearer, FLAG.id, "nurse", "test")
        hub.ask(Call.REPORT, report(dataclasses.replace(FLAG, cleared_at=1_800_000_600.0), other))
    held = {flag["id"]: (flag["acknowledged_by"], flag["cleared_at"]) for flag in served.status()["flags"]}
    assert held == {FLAG.id: ("nurse", 1_800_000_600), "other": (None, None)}
    for days, kept in ((89, 2), (91, 1)):
        wearers.drop_old_records(served.hub, time.time() + days * DAY)
        assert len(served.status()["flags"]) == kept
    assert served.status()["flags"][0]["id"] == "other"


def test_revoking_cuts_a_live_stream_and_every_call(served, device):
    with device.link():
        eventually(lambda: served.seen()["seen_at"])
        wearers.revoke(served.hub, device.wearer)
        assert "revoked" in eventually(lambda: device.described("link_error"))
    with connect(device.enrolment) as hub:
        for call in (Call.REPORT, Call.RENEW, Call.LEAVE):
            with pytest.raises(HubError, match="revoked"):
                hub.ask(call, report())
        with pytest.raises(HubError, match="revoked"):
            next(hub.stream(Call.FETCH, b"metadata/timestamp.json", 20))
    assert device.runs() == 1


def test_revoking_cuts_a_download_that_has_begun(served, device, monkeypatch):
    served.publish("second")
    piece = Repository.piece

    def revoking(self, name, start, size):
        if name.endswith(".sottovoce") and not start:
            with open_hub(served.hub.folder) as hub:
                wearers.revoke(hub, device.wearer)
        return piece(self, name, start, size)

    monkeypatch.setattr(Repository, "piece", revoking)
    with pytest.raises(UpdateError, match="revoked"):
        device.update()
    assert device.numbers() == [1]


@pytest.mark.parametrize("by_device", [True, False])
def test_erasure_leaves_no_flag_in_the_hubs_files(served, device, by_device):
    with connect(enrolment := device.enrolment) as hub:
        hub.ask(Call.REPORT, report(FLAG))
    assert FLAG.id.encode() in on_disk(served)
    if by_device:
        assert forget(device.folder) is None
        assert (list(device.state.iterdir()), served.seen()["standing"]) == ([], "left")
    else:
        assert (
            sottovoce(
                "hub", "revoke", "room 1", "--erase", "--discard-open-flags", "--hub", served.hub.folder
            ).status
            == 0
        )
        assert b"Room 1" not in on_disk(served)
    assert FLAG.id.encode() not in on_disk(served)
    with connect(enrolment) as hub, pytest.raises(HubError, match="revoked, or has left"):
        hub.ask(Call.REPORT, report(FLAG))


def test_leaving_a_dead_hub_erases_the_device_and_says_what_is_left(served, device):
    served.stop()
    assert f"hub revoke {device.enrolment.device} --erase" in forget(device.folder)
    assert (describe(device.state), list(device.state.iterdir())) == (None, [])


def test_an_ageing_certificate_is_renewed_with_a_new_key(served, device):
    old, then = device.enrolment, datetime.now(UTC) - timedelta(days=300)
    request = signing_request(old.key.encode())
    ageing = Authority.load(served.hub.folder).issue_client(request, old.device, days=365, now=then)
    dataclasses.replace(old, certificate=ageing.decode(), valid_from=then.timestamp()).save(device.state)
    with device.link():
        eventually(lambda: device.enrolment.key != old.key)
        served.publish("second")
        eventually(lambda: served.seen()["release"] == 2)
    assert device.log == []


def test_a_damaged_enrolment_is_reported_and_a_running_link_picks_up_the_new_one(served, device):
    (device.state / "link" / "enrolment.json").write_text('{"version": 1, "ho')
    with device.link():
        assert "enroll --replace" in eventually(lambda: device.log)[0]
        assert ("damaged" in device.described("link_error"), device.runs()) == (True, 1)
        join(device.state, invitations.invite(served.hub, "Room 2", 1), consent=False, replace=True)
        eventually(lambda: served.seen("Room 2")["release"] == 1)


def test_a_loop_that_cannot_give_its_health_is_reported_as_faulty(served, device):
    with client.HubClient(device.folder, lambda: 1 / 0, lambda text: 1 / 0):
        eventually(lambda: served.seen()["condition"] == "fault")


def test_a_quiet_hub_is_checked_anyway(served, device, monkeypatch):
    monkeypatch.setattr(client, "_RECHECK_SECONDS", 0.2)
    with device.link():
        eventually(lambda: served.seen()["seen_at"])
        for _ in range(2):
            eventually(device.models.usable)[0].path.unlink()
        eventually(device.numbers)


def test_a_child_that_is_killed_or_abandoned_is_a_fault_and_no_more(served, device):
    served.publish("second")
    assert "status -9" in run_in_child(device.state, lambda: True)[1]
    assert device.runs() == 1


@pytest.mark.slow
def test_a_running_link_keeps_tuf_out_of_the_loops_memory(served, device):
    served.publish("second")
    script = (
        "import sys, pathlib; from sottovoce.edge.hub_client.client import HubClient\n"
        "from sottovoce.edge.folder import Folder\n"
        "with HubClient(Folder(pathlib.Path(sys.argv[1])), None, print): input()\n"
        "print({'grpc', 'tuf'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, device.state]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as loop:
        eventually(lambda: served.seen()["newest"] == 2)
        assert loop.communicate("\n", 60)[0] == "{'grpc'}\n"


def test_a_link_with_no_enrolment_writes_nothing_and_imports_nothing_heavy(tmp_path):
    script = (
        "import sys, pathlib, time; from sottovoce.edge.hub_client.client import HubClient\n"
        "from sottovoce.edge.folder import Folder\n"
        "with HubClient(Folder(pathlib.Path(sys.argv[1])), None, print) as link:\n"
        "    link.poke(); time.sleep(0.1)\n"
        "print({'grpc', 'tuf', 'cryptography'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=60
    )
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("set()\n", "", [])


def test_a_hub_of_an_older_release_is_named_as_the_cause(served, device, monkeypatch):
    monkeypatch.setattr(connection, "SERVICE", "a.service.that.it.lacks")
    with device.link():
        assert "runs an older release" in eventually(lambda: device.described("link_error"))
    assert "No flag reaches staff" in sottovoce("edge", "status", "--state", device.state).out
