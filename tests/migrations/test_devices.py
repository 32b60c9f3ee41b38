"""A hub and a device that a release left at work, once both have been upgraded."""

import re

import pytest

from sottovoce.edge.encryption import is_encrypted
from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History
from sottovoce.edge.hub_client.card_key import unlock
from tests.support.released import rig
from tests.support.released.rig import CALM, named, rows_of, sign_in, until
from tests.support.released.surface import lost_keys

only_second = pytest.mark.parametrize("release", [rig.SECOND])

# What does not change with the time of asking.
LASTING = {
    "releases": ("number", ["digest", "percent", "withdrawn", "caveats", "epsilon", "trusted_epsilon"]),
    "devices": ("label", ["id", "standing", "ward", "enrolled_at", "consent", "margin", "trends_since"]),
    "flags": ("id", ["label", "raised_at", "received_at", "test", "outcome", "note", "acknowledged_by"]),
    "channels": ("name", ["ward", "overdue_minutes"]),
}


def test_the_hub_opens_whole(today, facts, release):
    now = today.json("hub status")
    then = facts["hub"]
    for topic, (key, fields) in LASTING.items():
        for name, stored in named(then.get(topic, []), key).items():
            kept = {field: stored[field] for field in fields if field in stored}
            assert kept.items() <= named(now[topic], key)[name].items(), (topic, name)
    assert now["staff"] == then["staff"]
    assert [invitation["label"] for invitation in now["invitations"]] == ["room-2"]
    assert not now["errors"]
    assert all("these wards: South." in warning for warning in now["warnings"])  # it has no nurse
    assert not lost_keys(release, "hub status", now)


@only_second
def test_outcomes_access_and_the_audit_log_are_kept(today, facts):
    assert today.json("hub status")["access"] == facts["hub"]["access"]
    for command in ("hub export", "hub audit"):
        then = facts[command]
        now = rows_of(today.run(command))[: len(then)]
        assert [{column: row[column] for column in then[0]} for row in now] == then


def test_a_device_keeps_its_wearer_its_pause_and_its_history(today, root, facts):
    now = today.json("edge status")
    then = facts["device"]
    assert now["paused"] and now["onboarded"] and now["flag"] and not now["problems"]
    assert [now[key] for key in ("model", "baseline")] == [then[key] for key in ("model", "baseline")]
    for key in ("label", "last_contact", "consent", "trends_consent"):
        assert now["hub"][key] == then["hub"].get(key, False)

    (root / "device/status.json").write_text("damaged")  # so that the flag can come only from the history
    assert [flag["id"] for flag in today.json("edge status")["flags"]] == [then["flags"][0]["id"]]
    today.run("edge forget --yes")
    assert not [path for path in (root / "device").rglob("*") if path.is_file() and path.stat().st_size]


def test_staff_and_devices_go_on_with_no_new_enrolment_or_onboarding(today, root, facts, release):
    """The hub and the loop take long to start, so they serve every part."""
    today.run("edge resume")
    stored_minutes = list(History(Folder(root / "device")).minutes())
    with today.hub() as alerts:
        acknowledge_the_stored_flag(today)
        with today.serving("device", "edge run --input - --json --threshold 0") as loop:
            ticks = loop.hear(root / CALM, 61)
            assert ticks[0]["agitation"] == pytest.approx(facts["tick"]["agitation"], abs=0.15)
            assert ticks[-1]["flag"] and not ticks[0]["flag"]
            assert not lost_keys(release, "edge run", ticks)

            stored = {flag["id"] for flag in facts["hub"]["flags"]}
            until(lambda: named(today.json("hub status")["flags"], "id").keys() - stored, "a flag", every=0.3)
            if facts["hub"].get("channels"):
                until(lambda: any("room-1" in str(alert) for alert in alerts), "an alert")
            take_updates(today, loop)

        assert_encrypted_and_whole(today, stored_minutes)

        today.run("edge enroll device.invitation --state second")
        assert named(today.json("hub status")["devices"], "label")["room-2"]["standing"] == "enrolled"

    status = today.json("edge status")
    assert status["model"] == named(facts["hub"]["releases"], "number")[2]["digest"]
    assert re.search(r"Release 3 .* version 999.* Upgrade", status["hub"]["update_error"])


def assert_encrypted_and_whole(today, stored_minutes):
    folder = Folder(today.root / "device")
    files = [folder.onboarding, folder.status, *folder.history.iterdir()]
    assert all(is_encrypted(line) for path in files for line in path.read_bytes().splitlines())
    assert not (folder.path / "timeline.html").exists()
    unlock(folder)
    assert list(History(folder).minutes())[: len(stored_minutes)] == stored_minutes


def acknowledge_the_stored_flag(today):
    def open_flags():
        flags = today.json("hub status")["flags"]
        return [flag for flag in flags if flag["label"] == "room-1" and not flag["acknowledged_by"]]

    (flag,) = open_flags()
    with today.staff_page() as page:
        assert not sign_in(page, "nurse", "another password")
        assert "room-1" not in page.get("/").text
        assert sign_in(page, "nurse")
        assert "room-1" in page.get("/").text
        rig.record_outcome(page, flag, "test")
    assert open_flags() == []


def take_updates(today, loop):
    today.run("hub rotate release")  # takes the stored root key, and gives the device a new root to follow
    today.run("hub rollout 2 --percent 100")
    today.seen_by_hub("room-1", release=2, condition="monitoring")

    today.run("hub rollout 3 --percent 100")  # a bundle of a later format
    today.seen_by_hub("room-1", release=2, update_fault="bad_model")
    assert loop.hear(today.root / CALM, 1)[0]["agitation"] is not None
