import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import numpy as safetensors

from sottovoce.edge.hub_client import smoke_test
from sottovoce.edge.hub_client.model_store import ModelStore
from sottovoce.edge.hub_client.smoke_test import failure_of
from sottovoce.edge.hub_client.updates import UpdateError
from sottovoce.errors import SottovoceError
from sottovoce.hub import releases, repository
from sottovoce.hub.repository import Repository
from sottovoce.protocol.devices import ModelRelease, UpdateFault, read_catalogue
from sottovoce.runtime import bundle
from tests.support.hub import write_bundle


def after_each_kill(served, device, *options):
    served.rotate("online")
    served.publish("second")
    command = [sys.executable, "-m", "tests.hub.killer", device.state, served.hub.folder, *options]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "stride"),
    [("files", "7"), *(pytest.param(steps, "1", marks=pytest.mark.soak) for steps in ("files", "lines"))],
)
def test_a_kill_at_any_point_of_an_update_leaves_the_old_model_running(served, device, steps, stride):
    ran = after_each_kill(served, device, steps, stride)
    print(f"{len(ran)} kills")
    assert set(ran) == {1, 2}
    assert ran == sorted(ran)
    assert ran.count(1) * int(stride) > 20


@pytest.mark.soak
def test_the_kills_catch_an_index_that_is_written_in_place(served, device):
    assert None in after_each_kill(served, device, "files", "1", "broken")


def test_a_withdrawn_model_gives_way_to_the_last_good_one(served, device):
    bad = served.publish("second")
    device.update()
    assert device.runs() == 2
    releases.withdraw(served.hub, 2)
    device.update()
    assert (device.runs(), device.numbers()) == (1, [1])
    assert not any(bad.digest in name for name in served.files())
    with pytest.raises(SottovoceError, match="--reinstate"):
        served.publish("second")
    served.publish("second", reinstate=True)
    device.update()
    assert device.runs() == 3


def test_a_device_that_never_had_the_earlier_model_fetches_it_on_withdrawal(served):
    served.publish("first")
    served.publish("second")
    (device := served.device()).update()
    assert device.numbers() == [2]
    releases.withdraw(served.hub, 2)
    device.update()
    assert device.runs() == 1
    releases.withdraw(served.hub, 1)
    device.update()
    assert device.numbers() == []


def test_a_withdrawal_holds_when_its_replacement_cannot_be_downloaded(served, device):
    offer = served.publish("second")
    releases.withdraw(served.hub, 1)
    served.hub.rows("DELETE FROM files WHERE name GLOB ?", f"*{offer.digest}*")
    with pytest.raises(UpdateError, match="could not be downloaded"):
        device.update()
    assert device.numbers() == []


def test_a_rollout_goes_to_named_devices_then_to_all_and_narrowing_takes_nothing_back(served, device):
    other = served.device("Test bench")
    served.publish("second", percent=0, labels=["test BENCH"])
    for percent, expected in ((None, [1, 2]), (100, [2, 2]), (0, [2, 2])):
        if percent is not None:
            releases.roll_out(served.hub, 2, percent)
        for one in (device, other):
            one.update()
        assert [device.runs(), other.runs()] == expected


def test_a_share_reaches_about_that_many_devices_and_widening_drops_none():
    def reached(percent, digest="a" * 64):
        offer = ModelRelease(number=1, digest=digest, encoder="", percent=percent)
        return {device for device in map(str, range(2000)) if offer.reaches(device)}

    assert (len(reached(0)), len(reached(100))) == (0, 2000)
    assert 160 < len(reached(10)) < 240
    assert reached(10) < reached(50)
    assert len(reached(10) & reached(10, "b" * 64)) < 50


def test_while_a_new_encoder_waits_the_old_one_is_kept_and_still_gets_new_heads(served, device):
    served.publish("new heads")
    for name in "abc":
        served.publish(name, encoder=1)
    device.update()
    assert device.numbers() == [5, 2, 1]
    device.models.mark_in_use(device.models.usable()[1].digest)
    for name in "de":
        served.publish(name, encoder=1)
        device.update()
    assert device.numbers() == [7, 6, 2, 1]


def test_the_model_store_does_not_grow(served, device):
    for name in "abcd":
        served.publish(name)
        device.update()
        device.runs()
    assert device.numbers() == [5, 4, 3]
    assert len(list(device.models.folder.iterdir())) == 3


def test_a_model_that_gives_the_wrong_answer_on_the_device_is_not_used(served, device, monkeypatch):
    def spoil(files):
        known = safetensors.load(files["known.safetensors"])
        files["known.safetensors"] = safetensors.save(known | {"embedding-0": -known["embedding-0"]})

    served.publish("good")
    with monkeypatch.context() as patch:  # as if the hub's runtime and the device's disagreed
        patch.setattr(bundle, "_agree", lambda *_: True)
        releases.publish(served.hub, write_bundle(served.scratch / "bad.sottovoce", change=spoil))
    monkeypatch.setattr(smoke_test, "failure_of", failure_of)
    with pytest.raises(UpdateError, match=r"Release 3 failed its check.*known output") as refusal:
        device.update()
    assert (refusal.value.fault, device.runs()) == (UpdateFault.BAD_MODEL, 2)


def test_a_runtime_that_crashes_on_a_model_does_not_end_the_caller(tmp_path, monkeypatch):
    (tmp_path / "ai_edge_litert.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert "crashed" in failure_of(write_bundle(tmp_path / "model.sottovoce"))


@pytest.mark.slow
@pytest.mark.parametrize("room", range(0, 24, 3))
def test_a_full_card_leaves_the_old_model_and_the_update_finishes_later(served, device, monkeypatch, room):
    served.publish("second")
    real, left = os.fsync, iter(range(room))

    def fsync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        try:
            device.update()
        except UpdateError as error:
            assert error.fault == UpdateFault.STORAGE
            assert "No space" in str(error)
    assert device.numbers()[-1] == 1
    assert len(list(device.models.folder.iterdir())) == len(device.numbers())
    device.update()
    assert device.runs() == 2


@pytest.mark.slow
@pytest.mark.parametrize("junk", [b"", b"[]", b'{"version": 1, "releases": 3, "digests": 3}'])
def test_damage_to_any_file_but_the_enrolment_is_repaired(served, device, junk):
    served.rotate("root")
    device.update()
    for path in (device.state / "link").rglob("*"):
        if path.is_file() and path.name != "enrolment.json":
            path.write_bytes(junk)
    assert device.numbers() == []
    device.update()
    assert device.runs() == 1


def test_a_model_that_rots_on_the_card_is_fetched_again(device):
    path = device.models.usable()[0].path
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    device.update()
    assert device.runs() == 1


def test_a_device_that_slept_through_several_rotations_catches_up(served, device):
    for kind in ("root", "release", "root", "online"):
        served.rotate(kind)
    served.publish("second")
    device.update()
    assert device.runs() == 2
    assert len(list(served.scratch.rglob("*-key/*"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("missed", [0, 1])
def test_after_a_restore_from_backup_rotating_the_online_key_wins_devices_back(served, device, missed):
    backup = served.files()
    for _ in range(missed):
        served.rotate("online")
    for name in ("second", "third"):
        served.publish(name)
    device.update()
    served.stop()
    served.hub.rows("DELETE FROM files")
    served.put(backup)
    served.start()
    for _ in range(1 + missed):
        served.rotate("online")
    served.publish("fourth")
    device.update()
    assert device.models.usable()[0].digest == Repository(served.hub).releases()[0].digest


def test_a_hub_that_was_down_for_a_week_stamps_afresh_with_the_online_key_alone(served, device, monkeypatch):
    with monkeypatch.context() as patch, served.hub.changing():
        patch.setitem(repository._LIFETIME_DAYS, "timestamp", -1)
        Repository(served.hub).stamp()
    with pytest.raises(UpdateError, match="stale"):
        device.update()
    served.stop()
    for kind in ("root", "release"):
        served.keys.folder(kind).rename(served.scratch / kind)
    served.start()
    device.update()
    assert served.log[1:] == []


def test_a_signature_that_is_running_out_is_announced_and_rotation_renews_it(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(repository._LIFETIME_DAYS, "targets", 30)
        served.publish("first")
    assert "expires in 30 days" in served.status()["warnings"][0]
    served.rotate("release")
    assert served.status()["warnings"] == []


def test_a_folder_that_was_never_enrolled_has_an_empty_model_store_and_is_left_alone(tmp_path):
    models = ModelStore(tmp_path / "nothing")
    models.mark_in_use("a" * 64)
    assert (models.usable(), list(tmp_path.iterdir())) == ([], [])


def test_a_catalogue_from_a_newer_hub_is_refused_in_words():
    with pytest.raises(SottovoceError, match="Upgrade"):
        read_catalogue(json.dumps({"version": 2, "releases": []}).encode())


def test_a_changed_character_is_noticed_in_an_enrolment_and_a_signing_key(served, device):
    path = device.state / "link" / "enrolment.json"
    path.write_text(path.read_text().replace("Room 1", "Room 3"))
    assert "is damaged" in device.described("link_error")
    (path,) = (served.hub.folder / "release-key").iterdir()
    key = path.read_text()
    path.write_text(key[:70] + "AB"[key[70] == "A"] + key[71:])
    with pytest.raises(SottovoceError, match="release key is missing, unreadable or damaged"):
        served.publish("second")
