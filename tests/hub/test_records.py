"""What the hub keeps: hours and gaps, outcomes by model, exports, the audit log, and the database itself."""

import csv
import io
import json
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from fhir.resources.R4B.bundle import Bundle as StrictBundle
from fhirclient.models.bundle import Bundle
from fhirclient.models.fhirabstractbase import FHIRValidationError

from sottovoce.errors import SottovoceError
from sottovoce.hub import accounts, audit, flags, fleet, reports, schema
from sottovoce.hub.store import DAY, open_hub
from sottovoce.hub.timeline import Timeline
from sottovoce.protocol.devices import Condition, DeviceFlag
from tests.hub.rig import SAMPLE
from tests.hub.staff import PASSWORD, Client, call
from tests.support.released.rig import unpack_stored

MONDAY = datetime(2026, 6, 1).timestamp()


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(reports, "time", clock := SimpleNamespace(now=MONDAY, time=lambda: clock.now))
    return clock


def test_reports_add_up_to_hours_monitored_and_gaps_with_their_reasons(unserved, clock):
    unserved.publish("first")
    clock.now = MONDAY + 22 * 3600
    device = unserved.add("Room 1")
    script = [
        (180, {}),
        (30, {"condition": Condition.PAUSED}),
        (30, {"condition": Condition.STORAGE_FULL}),
        (60, None),
    ]
    for minutes, state in (
        *script,
        (30, {"replay": True}),
        (30, {}),
        (1, {"stopped": True}),
        (119, None),
        (61, {}),
    ):
        for minute in range(minutes):
            if state is not None and minute % 3 == 0:
                unserved.report(device, **state)
            clock.now += 60
    timeline = Timeline(unserved.hub, unserved.seen(), 7, clock.now - 60)
    days = [(day.first.day, day.hours, day.gap_hours) for day in timeline.totals(weekly=False)]
    assert days == [(2, pytest.approx(2.95), pytest.approx(4.05)), (1, 2, 0)]
    assert [(round((ended - began) / 60), why.split()[0]) for began, ended, why in timeline.gaps] == [
        (30, "Paused."),
        (63, "The"),  # from the last report that the hub heard
        (30, "Replaying"),
        (120, "Stopped,"),
    ]
    assert [week.hours for week in timeline.totals(weekly=True)] == [pytest.approx(4.95)]
    later = Timeline(unserved.hub, unserved.seen(), 7, clock.now + 3540)
    assert later.gaps[-1][1] - later.gaps[-1][0] == 3600
    fleet.drop_old_records(unserved.hub, clock.now + 91 * DAY)
    assert unserved.hub.rows("SELECT * FROM spans") == []


def test_outcomes_count_for_the_model_that_raised_the_flag(unserved, clock):
    old, new = (unserved.publish(name).digest for name in "ab")
    judged = {
        old: ["confirmed", "false_alarm", "another_voice", "false_alarm", "test", None],
        new: ["confirmed"] * 3,
    }
    device = unserved.add("Room 1")
    for model, outcomes in judged.items():
        for number, outcome in enumerate(outcomes):
            unserved.report(device, DeviceFlag(name := f"{model[:8]}{number}", MONDAY, MONDAY, model))
            flags.acknowledge(unserved.hub, device, name, "nurse", outcome)
    unserved.report(device, DeviceFlag("replayed", MONDAY, MONDAY), replay=True)
    flags.acknowledge(unserved.hub, device, "replayed", "nurse", "confirmed")
    flags.acknowledge(unserved.hub, device, f"{new[:8]}0", "nurse", "false_alarm", seen=1)
    for minute in range(0, 121, 3):
        clock.now = MONDAY + 60 * (1 + minute)
        unserved.report(device)
    figures = flags.by_model(unserved.hub, MONDAY)
    counts = ("confirmed", "false_alarm", "another_voice", "test", "none", "hours", "false_rate")
    assert [figures[old][name] for name in counts] == [1, 2, 1, 1, 1, 0, None]
    assert [figures[new][name] for name in counts] == [2, 1, 0, 1, 0, 2, 500]
    assert (figures[old]["share"], figures[old]["interval"]) == (
        0.25,
        pytest.approx((0.0456, 0.6994), abs=1e-4),
    )


@pytest.fixture
def reviewed(unserved):
    unserved.publish("first")
    now = time.time()
    device = unserved.add(
        "=Süd, 1", DeviceFlag("one", now - 900, now - 300), DeviceFlag("open", None, None), ward="+North"
    )
    flags.acknowledge(unserved.hub, device, "one", "@nurse", "another_voice", '-2;+3, "the *TV*"\r\nagain')
    unserved.add("Bench", DeviceFlag("ahead", now + 9000, now + 9900), replay=True)
    return unserved


def exported(served, tmp_path, *arguments):
    done = served.command(*arguments, "--out", out := tmp_path / "export")
    assert (done.status, out.stat().st_mode & 0o777) == (0, 0o600), done.err
    return out.read_bytes()


def rows_of(data):
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))


def test_the_csv_has_every_flag_and_no_cell_that_a_spreadsheet_would_run(reviewed, tmp_path):
    rows = rows_of(exported(reviewed, tmp_path, "export"))
    assert [(row["flag"], row["outcome"], row["test"], row["release"]) for row in rows] == [
        ("one", "another_voice", "0", "1"),
        ("open", "", "0", "1"),
        ("ahead", "", "1", "1"),
    ]
    typed = [rows[0][name] for name in ("label", "ward", "acknowledged_by", "note")]
    assert typed == ["'=Süd, 1", "'+North", "'@nurse", "'-2;'+3, \"the *TV*\"\nagain"]
    assert all(datetime.fromisoformat(row["raised_at"]).timestamp() <= time.time() for row in rows)
    assert "'=Süd, 1" in {row["label"] for row in rows_of(exported(reviewed, tmp_path, "audit"))}


def test_the_fhir_export_is_valid_r4_and_its_references_resolve(reviewed, tmp_path):
    data = json.loads(exported(reviewed, tmp_path, "export", "--format", "fhir"))
    StrictBundle.model_validate(data)  # it also checks the form of each date, code and id
    resources = {entry.fullUrl: entry.resource for entry in Bundle(data, strict=True).entry}
    seen, unseen, test = (one for one in resources.values() if one.resource_type == "Observation")
    assert (seen.status, seen.valueCodeableConcept.coding[0].code, unseen.status) == (
        "final",
        "another_voice",
        "preliminary",
    )
    assert resources[seen.subject.reference].identifier[0].value == "=Süd, 1"
    assert resources[seen.device.reference].patient.reference == seen.subject.reference
    assert '-2;+3, "the *TV*"\nagain' in [part.valueString for part in seen.component]
    assert (seen.meta, test.meta.security[0].code) == (None, "HTEST")
    assert test.effectivePeriod.start.datetime <= test.effectivePeriod.end.datetime
    again = json.loads(exported(reviewed, tmp_path, "export", "--format", "fhir"))
    assert again["entry"] == data["entry"]
    del data["entry"][2]["resource"]["status"]
    with pytest.raises(FHIRValidationError):
        Bundle(data, strict=True)


def test_a_hub_with_no_flags_exports_a_header_and_an_empty_bundle(unserved, tmp_path):
    assert exported(unserved, tmp_path, "export").decode("utf-8-sig").startswith("label,ward,")
    assert Bundle(json.loads(exported(unserved, tmp_path, "export", "--format", "fhir"))).entry is None
    assert "folder that exists" in unserved.command("export", "--out", tmp_path / "no" / "file").err


def test_the_audit_log_has_who_did_what_and_outlives_the_wearer(ward, tmp_path):
    start = len(rows_of(exported(ward, tmp_path, "audit")))
    call(ward, "/sign-in", {"name": PASSWORD, "password": "typed in the wrong box"})
    nurse, wearer = Client(ward, "nurse"), f"/wearers/{ward.flagged}"
    for path in ("/", "/", wearer, "/review", "/export/fhir.json"):
        nurse.get(path)
    for seen, outcome in enumerate(("test", "confirmed")):
        nurse.post(
            "/acknowledge", device=ward.flagged, flag="one", outcome=outcome, note="private", seen=seen
        )
    nurse.post(f"{wearer}/sensitivity", margin=0.6)
    nurse.post("/sign-out")
    assert "Room 1" in exported(ward, tmp_path, "audit").decode()
    assert ward.command("revoke", "Room 1", "--erase").status == 0
    rows = rows_of(data := exported(ward, tmp_path, "audit"))[start:]
    assert [(row["name"], row["action"]) for row in rows if row["via"] == "page"] == [
        ("", "failed to sign in"),
        *(("nurse", action) for action in ("signed in", "viewed the ward", "viewed a wearer")),
        *(("nurse", action) for action in ("viewed the review", "exported flags", "acknowledged a flag")),
        *(("nurse", action) for action in ("corrected an outcome", "set the sensitivity", "signed out")),
    ]
    assert (rows[-2]["via"], rows[-2]["action"], rows[-2]["subject"]) == (
        "command",
        "erased a wearer",
        ward.flagged,
    )
    stored = data + b"".join(path.read_bytes() for path in ward.hub.folder.glob("hub.sqlite*"))
    assert not any(secret.encode() in stored for secret in ("Room 1", "private", PASSWORD))


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE audit SET name = 'other' WHERE id = 2",
        "DELETE FROM audit WHERE id = 2",
        "DELETE FROM audit WHERE id > 1",
    ],
)
def test_the_audit_log_refuses_a_change_and_notices_one_made_by_force(reviewed, tmp_path, change):
    audit.verify(reviewed.hub)
    with pytest.raises(sqlite3.IntegrityError, match="append-only"):
        reviewed.hub.rows(change)
    reviewed.hub.rows(f"DROP TRIGGER audit_has_no_{change.split()[0].lower()}")
    reviewed.hub.rows(change)
    with pytest.raises(SottovoceError, match="altered at entry 2"):
        audit.verify(reviewed.hub)
    done = reviewed.command("audit", "--out", tmp_path / "audit.csv")
    assert (done.status, "altered at entry 2" in done.err) == (1, True)


def test_a_changed_value_in_the_database_is_noticed_and_stays_noticed(reviewed):
    assert reviewed.hub.verify() == []
    reviewed.hub.scrub()
    with closing(sqlite3.connect(reviewed.hub.folder / "hub.sqlite")) as other:
        assert other.execute("PRAGMA integrity_check").fetchone() == ("ok",)  # any tool can still read it
        other.executescript("UPDATE flags SET raised_at = raised_at + 64 WHERE id = 'ahead'")
    flags.acknowledge(reviewed.hub, reviewed.seen("Bench")["id"], "ahead", "nurse", "test")
    assert "is damaged or altered in its flags. Restore" in reviewed.command("status").err
    reviewed.start()
    assert "in its flags" in reviewed.log[0]


def contents(folder):
    with closing(sqlite3.connect(folder / "hub.sqlite")) as database:
        database.row_factory = sqlite3.Row
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {table: [dict(row) for row in database.execute(f"SELECT * FROM {table}")] for table in tables}


@pytest.fixture
def released(tmp_path):
    """The release's own hub, with what its page and commands could have added since."""
    with (
        closing(sqlite3.connect((folder := unpack_stored(tmp_path) / "hub") / "hub.sqlite")) as database,
        database,
    ):
        database.execute(
            "INSERT INTO flags SELECT device, 'seen', 1e9, 1e9, 1e9, 2e9, 1.5e9, 'nurse' FROM flags"
        )
        for name in ("Élodie", "élodie"):
            database.execute(
                "INSERT INTO staff SELECT ?, salt, hash FROM staff WHERE name = 'nurse'", (name,)
            )
    return folder


def test_a_released_hubs_database_migrates_whole(released):
    before = contents(released)
    with open_hub(released) as hub:
        assert hub.verify() == [] and hub.row("PRAGMA user_version")[0] == schema.VERSION
        assert {(login.admin, login.wards) for login in accounts.logins(hub)} == {(False, None)}
        assert [accounts.find_login(hub, name).name for name in ("ÉLODIE", "éLODIE")] == ["Élodie", "élodie"]
        after = contents(released)
        (flag,) = flags.find(hub, "flags.id = 'seen'")
        flags.acknowledge(hub, flag["device"], "seen", "Élodie", "confirmed", seen=1)
        assert [entry["name"] for entry in flags.history(hub, flag["device"], "seen")] == ["nurse", "Élodie"]
    for table, rows in before.items():
        assert [
            {name: now[name] for name in then} for then, now in zip(rows, after[table], strict=True)
        ] == rows


def test_a_migration_that_fails_part_way_leaves_the_released_database(released, monkeypatch):
    before = contents(released)
    monkeypatch.setattr(schema, "_SECOND", (*schema._SECOND, "SELECT no_such_function()"))
    with pytest.raises(SottovoceError), open_hub(released):
        pass
    assert contents(released) == before


@pytest.mark.soak
def test_the_benchmark_of_pages_and_alerts_runs():
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks" / "ward.py", SAMPLE, "20", "10"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    assert "A flag to the webhook" in done.stdout and "| The audit log |" in done.stdout


def test_wards_passwords_corrections_and_reminders_have_limits(reviewed):
    hub = reviewed.hub
    with hub.changing():
        for number in range(accounts.MAX_WARDS - len(accounts.wards(hub))):
            accounts.ward_named(hub, f"Ward {number}")
    with pytest.raises(SottovoceError, match="already 200 wards"):
        accounts.ward_named(hub, "One more")
    for length, said in ((11, "too short"), (1001, "too long")):
        with pytest.raises(SottovoceError, match=said):
            accounts.set_password(hub, "new", "x" * length)
    device = fleet.device_labelled(hub, "=Süd, 1")
    for seen in range(1, flags.MAX_CORRECTIONS + 1):
        flags.acknowledge(hub, device, "one", "nurse", "test", str(seen), seen=seen)
    with pytest.raises(SottovoceError, match="corrected 100 times"):
        flags.acknowledge(hub, device, "one", "nurse", "test", "again", seen=101)
    assert "10080" in reviewed.command("alert", "ward", "--overdue-minutes", 10_081).err


def test_flags_past_the_limit_push_out_an_acknowledged_one_first(unserved):
    device = unserved.add("Room 1", DeviceFlag("oldest", None, None))
    unserved.report(device, DeviceFlag("seen", None, None))
    flags.acknowledge(unserved.hub, device, "seen", "nurse", "test")
    for first in range(0, 999, 100):
        unserved.report(
            device, *(DeviceFlag(f"f{n}", None, None) for n in range(first, min(first + 100, 999)))
        )
    kept = {flag["id"] for flag in flags.find(unserved.hub)}
    assert (len(kept), "oldest" in kept, "seen" in kept) == (1000, True, False)


def test_stretches_past_the_limit_push_out_the_oldest(unserved, clock, monkeypatch):
    monkeypatch.setattr(reports, "_SPANS_KEPT", 2)
    device = unserved.add("Room 1")
    for hour in (1, 2, 3):
        clock.now = MONDAY + hour * 3600
        unserved.report(device)
    kept = unserved.hub.rows("SELECT began FROM spans ORDER BY began")
    assert [row["began"] - MONDAY for row in kept] == [7200, 10_800]
