"""An enrolled device's card is encrypted, under a key that only its hub can give back."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from sottovoce.cli import edge as cli
from sottovoce.edge import folder as folder_module
from sottovoce.edge.folder import Folder, LockedError
from sottovoce.edge.history import History, Minute
from sottovoce.edge.hub_client import card_key
from sottovoce.edge.hub_client.card_key import key_lent, protect, unlock, unwrap_key
from sottovoce.edge.hub_client.connection import HubError
from sottovoce.edge.hub_client.joining import join
from sottovoce.edge.onboarding import OnboardingRecording, load_onboarding, save_onboarding
from sottovoce.edge.status import Status, load_status
from sottovoce.hub import audit, invitations, wearers
from sottovoce.net.supervision import stop
from sottovoce.protocol.devices import MAX_FLAGS, Condition, DeviceFlag
from sottovoce.storage.migrations import device_store
from tests.support.cli import sottovoce
from tests.support.devices import NOON, Fed, voice, wav
from tests.support.hub import eventually, new_hub

VOICE = np.random.default_rng(0).normal(size=(1, 2, 128)).astype(np.float32)
FLAG = DeviceFlag("0123456789abcdef", NOON + 0.1, NOON + 60.1, "a" * 64)
SILENT = Minute(
    time=NOON, clock="set", condition=Condition.MONITORING, scores=[], median=None, threshold=1.4, flag=None
)
SPOKEN = replace(SILENT, scores=[3.21] * 12, median=3.21, flag=FLAG.id, tasks={"depression": 0.4321})
SECRETS = (VOICE.tobytes()[:16], b"3.21", FLAG.id.encode(), b"Agitation")


@pytest.fixture(autouse=True)
def memory(monkeypatch, tmp_path):
    """A folder that stands in for the file system in memory."""
    (tmp_path / "shm").mkdir()
    monkeypatch.setattr(folder_module, "_MEMORY", tmp_path / "shm")
    return tmp_path / "shm"


@pytest.fixture
def worn(served):
    """An enrolled device with a wearer."""
    device = served.device()
    unlock(device.folder)
    wear(device.folder)
    return device


def wear(folder):
    save_onboarding(folder, [OnboardingRecording({"encoder": VOICE}, 1, 200, 5)])
    history = History(folder)
    for minute in (SILENT, SPOKEN):
        history.add(minute)
    history.flush()
    Status(median=3.21, flags=(FLAG,)).save(folder)


def assert_whole(state):
    folder = Folder(state)
    unlock(folder)
    assert np.array_equal(load_onboarding(folder).recordings["encoder"], [VOICE])
    assert list(History(folder).minutes()) == [SILENT, SPOKEN]
    assert load_status(folder, pytest.fail).flags == (FLAG,)


def on_card(state):
    return b"".join(path.read_bytes() for path in state.rglob("*") if path.is_file())


def readable(data):
    return [secret for secret in SECRETS if secret in data]


def edge(command, state, *arguments):
    return sottovoce("edge", command, *arguments, "--state", state)


def test_the_card_holds_no_voice_score_flag_or_key_even_after_a_report(worn, memory):
    assert edge("report", worn.state).out.strip() == str(next(memory.iterdir()))
    _, wrapping_key = card_key._wrapping_key(worn.enrolment, worn.enrolment.device)
    card = on_card(worn.state)
    assert readable(card) == []
    assert not any(
        form in card for key in (worn.folder.key, wrapping_key) for form in (key, key.hex().encode())
    )
    assert_whole(worn.state)
    assert edge("forget", worn.state, "--yes").status == 0
    assert list(worn.state.iterdir()) == list(memory.iterdir()) == []


def test_lengths_show_neither_speech_nor_flags(worn):
    silent, spoken = (worn.state / "history/000001.jsonl").read_bytes().splitlines()
    assert len(silent) == len(spoken)
    size = worn.folder.status.stat().st_size
    Status(flags=(FLAG,) * MAX_FLAGS, drift=(0.123,) * 12, detail="long " * 100).save(worn.folder)
    assert worn.folder.status.stat().st_size == size


@pytest.mark.parametrize("ending", [(), ("--erase",)])
def test_a_copy_of_a_revoked_card_cannot_be_read_and_the_log_shows_who_asked(served, worn, tmp_path, ending):
    copy = shutil.copytree(worn.state, tmp_path / "copy")
    assert served.command("revoke", "Room 1", *ending).status == 0
    with key_lent(worn.folder), pytest.raises(LockedError, match="revoked"):
        unlock(Folder(copy))
    assert "revoked" in edge("report", copy).err
    seen = json.loads(edge("status", copy, "--json").out)
    assert (seen["locked"], seen["flag"], seen["flags"], seen["baseline"]) == (True, None, [], None)
    actions = [entry.action for entry in audit.entries(served.hub, audit.AuditFilter())]
    assert "got its card's key" in actions and actions[-1] == audit.REFUSED


def test_another_wearers_device_cannot_get_the_key(served, worn):
    with pytest.raises(HubError, match="another wearer"):
        unwrap_key(Folder(worn.state), served.device("Room 2").enrolment)


def test_a_locked_folder_is_neither_written_nor_taken_for_a_damaged_one(worn):
    before = on_card(worn.state)
    for use in (wear, load_onboarding, Status().save, lambda folder: list(History(folder).minutes())):
        with pytest.raises(LockedError):
            use(Folder(worn.state))
    assert on_card(worn.state) == before


def test_damage_costs_one_line_and_a_damaged_key_is_replaced(worn):
    day = worn.state / "history/000001.jsonl"
    lines = day.read_bytes()
    day.write_bytes(lines[:60] + lines[60:90].swapcase() + lines[90:])
    history = History(worn.folder)
    assert (list(history.minutes()), history.damaged_lines) == ([SPOKEN], 1)
    worn.folder.key_file.write_text("damaged")
    protect(Folder(worn.state))
    assert "Run `sottovoce edge onboard` again" in edge("status", worn.state).out


def test_commands_get_the_key_from_the_loop_while_the_hub_is_down_and_other_users_do_not(served, worn):
    served.stop()
    with key_lent(worn.folder):
        assert_whole(worn.state)
        if os.geteuid() == 0:
            ask = "import socket, os, sys; os.setuid(65534); s = socket.socket(socket.AF_UNIX);"
            ask += "s.connect('\\0' + sys.argv[1]); print(len(s.recv(99)))"
            assert subprocess.check_output([sys.executable, "-c", ask, worn.folder.unique_name]) == b"0\n"
    with pytest.raises(LockedError, match="does not answer"):
        unlock(Folder(worn.state))


def test_a_device_that_is_found_again_keeps_its_wearer_but_is_not_handed_to_another(served, worn):
    wearers.revoke(served.hub, worn.wearer)
    done = edge("enroll", worn.state, served.command("invite", "Room 2").out, "--replace")
    assert (done.status, "--same-wearer" in done.err) == (1, True)
    assert len(invitations.unused(served.hub)) == 1
    worn.folder.path.joinpath("link/enrolment.json").write_text("damaged")
    invitation = served.command("invite", "Room 1", "--same-wearer").out
    assert edge("enroll", worn.state, invitation, "--replace").status == 0
    assert_whole(worn.state)


def test_a_device_moves_to_another_hub_with_its_wearer(served, worn, tmp_path):
    (tmp_path / "other").mkdir()
    with new_hub(tmp_path / "other") as other:
        other.start()
        join(worn.state, invitations.invite(other.hub, "Bed 1", 1), consent=True, replace=True)
        served.stop()
        assert_whole(worn.state)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "successes"), [("write_atomically", 0), ("flush", 2), ("flush", 99)])
def test_enrolling_encrypts_a_card_and_overwrites_its_plaintext_wherever_it_is_cut_off(
    served, tmp_path, monkeypatch, step, successes
):
    folder = Folder(tmp_path / "pi")
    wear(folder)
    edge("report", folder.path)
    (folder.path / ".status.json.0a0a0a0a.partial").write_bytes(folder.status.read_bytes())
    old_files = [path.open("rb", buffering=0) for path in folder.path.rglob("*") if path.is_file()]
    assert readable(on_card(folder.path)) == list(SECRETS)
    cut = mock.Mock(side_effect=[*[None] * successes, OSError("The power failed.")])
    with monkeypatch.context() as patch:
        patch.setattr(device_store, step, cut)
        edge("enroll", folder.path, served.command("invite", "Room 1").out)
    assert_whole(folder.path)
    protect(folder)  # as the loop does when it starts
    assert_whole(folder.path)
    assert readable(on_card(folder.path)) == []
    for file in old_files:
        with file:
            assert set(file.read()) == {0}


@pytest.mark.slow
def test_a_card_from_before_encryption_runs_without_its_hub_and_is_encrypted_when_that_answers(
    served, monkeypatch
):
    state = served.device().state
    folder = Folder(state)
    folder.key_file.unlink()
    wear(folder)
    served.stop()
    deadline = time.monotonic() + 60

    class Source(Fed):
        def read(self, *, listening):
            if served.starts == 1:
                assert readable(on_card(state))
                served.start()
            time.sleep(0.05)
            self.ended = folder.key_file.exists() or time.monotonic() > deadline

    monkeypatch.setattr(cli, "_source", lambda *_: Source())
    done = edge("run", state)
    assert (done.status, "not encrypted yet" in done.err, readable(on_card(state))) == (0, True, [])
    unlock(folder)
    assert list(History(folder).minutes()) == [SILENT, SPOKEN]


@contextmanager
def loop_in(state):
    command = [sys.executable, "-m", "sottovoce", "edge", "run", "--state", state, "--input", "-", "--json"]
    with subprocess.Popen(command, **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)) as loop:
        try:
            yield loop
        finally:
            stop([loop])


@pytest.mark.slow
def test_a_loop_that_starts_while_its_hub_is_down_says_so_recovers_and_ends_when_revoked(
    served, device, tmp_path
):
    takes = [wav(tmp_path / f"{take}.wav", voice(0, take)) for take in range(3)]
    assert edge("onboard", device.state, *takes, "--accept-agitated").status == 0
    served.stop()
    done = edge("run", device.state, "--input", takes[0])
    assert (done.status, "only its hub can unlock it" in done.err) == (1, True)
    with loop_in(device.state) as loop:
        said = loop.stderr.readline().decode()
        assert said.startswith("Locked, and not monitoring.") and "does not answer" in said
        assert "Locked, and not monitoring." in edge("status", device.state).out
        served.start()
        eventually(lambda: served.seen()["condition"] == "monitoring")
        loop.stdin.write((voice() * 32767).astype("<i2").tobytes())
        loop.stdin.flush()
        assert json.loads(loop.stdout.readline())["agitation"] is not None
        wearers.revoke(served.hub, device.wearer)
        assert loop.wait(60) == 1
        assert b"revoked this device, so it is now locked" in loop.stderr.read()
