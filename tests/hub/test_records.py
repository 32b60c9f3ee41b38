"""What the hub keeps: hours and gaps, outcomes by model, exports, the audit log, and the database itself."""

import csv
import io
import json
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from datetime import date, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from fhir.resources.R4B.bundle import Bundle as StrictBundle
from fhirclient.models.bundle import Bundle
from fhirclient.models.fhirabstractbase import FHIRValidationError

from sottovoce import hub as hub_package
from sottovoce.errors import SottovoceError
from sottovoce.hub import accounts, audit, flags, reports, wards, wearers
from sottovoce.hub.timeline import Timeline
from sottovoce.hub.times import DAY, Period, lasting
from sottovoce.protocol.devices import Condition, DeviceFlag
from tests.support.hub import SAMPLE, new_hub
from tests.support.staff import PASSWORD, Client, call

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
    wearer = wearers.get(unserved.hub, device)
    timeline = Timeline(unserved.hub, wearer, 7, clock.now - 60)
    days = [(day.first.day, day.hours, day.gap_hours) for day in timeline.totals(weekly=False)]
    assert days == [(2, pytest.approx(2.95), pytest.approx(4.05)), (1, 2, 0)]
    assert [(round((ended - began) / 60), why.split()[0]) for began, ended, why in timeline.gaps] == [
        (30, "Paused."),
        (63, "The"),  # from the last report that the hub heard
        (30, "Replaying"),
        (120, "Stopped,"),
    ]
    assert [week.hours for week in timeline.totals(weekly=True)] == [pytest.approx(4.95)]
    later = Timeline(unserved.hub, wearer, 7, clock.now + 3540)
    assert later.gaps[-1][1] - later.gaps[-1][0] == 3600
    wearers.drop_old_records(unserved.hub, clock.now + 91 * DAY)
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
            if outcome:
                flags.acknowledge(unserved.hub, device, name, "nurse", outcome)
    unserved.report(device, DeviceFlag("replayed", MONDAY, MONDAY), replay=True)
    flags.acknowledge(unserved.hub, device, "replayed", "nurse", "confirmed")
    flags.acknowledge(unserved.hub, device, f"{new[:8]}0", "nurse", "false_alarm", seen=1)
    for minute in range(0, 121, 3):
        clock.now = MONDAY + 60 * (1 + minute)
        unserved.report(device)
    figures = flags.by_model(unserved.hub, Period(date.fromtimestamp(MONDAY)))
    kinds = ("confirmed", "false_alarm", "another_voice", "test", "none")
    assert ([figures[old].counts[kind] for kind in kinds], figures[old].hours) == ([1, 2, 1, 1, 1], 0)
    assert ([figures[new].counts[kind] for kind in kinds], figures[new].hours) == ([2, 1, 0, 1, 0], 2)
    assert figures[old].share_confirmed() == pytest.approx((0.25, 0.0456, 0.6994), abs=1e-4)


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
    assert resources[seen.subject.reference].identifier[0].value == reviewed.seen("=Süd, 1")["wearer"]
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


@pytest.mark.slow
def test_the_audit_log_has_who_did_what_and_outlives_the_wearer(ward, tmp_path):
    start = len(rows_of(exported(ward, tmp_path, "audit")))
    call(ward, "/sign-in", {"name": PASSWORD, "password": "typed in the wrong box"})
    nurse, wearer = Client(ward, "nurse"), f"/wearers/{ward.flagged}"
    for path in ("/", "/", wearer, "/review", "/export/fhir.json"):
        nurse.get(path)
    for seen, outcome in enumerate(("test", "confirmed")):
        nurse.post(
            "/acknowledge", wearer=ward.flagged, flag="one", outcome=outcome, note="private", seen=seen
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
    with closing(sqlite3.connect(reviewed.hub.folder / "hub.sqlite")) as other:
        assert other.execute("PRAGMA integrity_check").fetchone() == ("ok",)  # any tool can still read it
        other.executescript("UPDATE flags SET raised_at = raised_at + 64 WHERE id = 'ahead'")
    flags.acknowledge(reviewed.hub, reviewed.seen("Bench")["wearer"], "ahead", "nurse", "test")
    assert "is damaged or altered in its flags. Restore" in reviewed.command("status").err
    reviewed.start()
    assert "in its flags" in reviewed.log[0]


@pytest.mark.soak
def test_the_benchmark_of_pages_and_alerts_runs():
    command = [sys.executable, "-m", "benchmarks.ward", SAMPLE, "20", "10"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    assert "A flag to the webhook" in done.stdout and "| The audit log |" in done.stdout


def test_wards_passwords_corrections_and_reminders_have_limits(reviewed):
    hub = reviewed.hub
    with hub.changing():
        for number in range(wards.MAX_WARDS - len(wards.names(hub))):
            wards.add(hub, f"Ward {number}")
    with pytest.raises(SottovoceError, match="already 200 wards"):
        wards.add(hub, "One more")
    for length, said in ((11, "too short"), (1001, "too long")):
        with pytest.raises(SottovoceError, match=said):
            accounts.set_password(hub, "new", "x" * length)
    device = wearers.enrolled_as(hub, "=Süd, 1").id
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
    kept = {flag.id for flag in flags.in_period(unserved.hub, Period())}
    assert (len(kept), "oldest" in kept, "seen" in kept) == (1000, True, False)


def test_stretches_past_the_limit_push_out_the_oldest(unserved, clock, monkeypatch):
    monkeypatch.setattr(reports, "_SPANS_KEPT", 2)
    device = unserved.add("Room 1")
    for hour in (1, 2, 3):
        clock.now = MONDAY + hour * 3600
        unserved.report(device)
    kept = unserved.hub.rows("SELECT began FROM spans ORDER BY began")
    assert [row["began"] - MONDAY for row in kept] == [7200, 10_800]
    timeline = Timeline(unserved.hub, wearers.get(unserved.hub, device), 7, clock.now)
    assert [began - MONDAY for began, _, _ in timeline.gaps] == [7200]  # what was dropped is no gap


def import_transaction(server, bundle):
    """Apply a transaction to a dictionary of resources, by R4's rules for conditional creates and updates."""
    assert bundle["type"] == "transaction"
    for entry in bundle["entry"]:
        request, resource = entry["request"], entry["resource"]
        kind, _, search = request["url"].partition("?")
        system, value = unquote(request.get("ifNoneExist", search)).removeprefix("identifier=").split("|")
        assert (kind, resource["identifier"]) == (
            resource["resourceType"],
            [{"system": system, "value": value}],
        )
        if request["method"] == "PUT" or (kind, system, value) not in server:
            server[kind, system, value] = resource


def test_two_patients_of_one_bed_and_two_hubs_stay_apart_however_often_fhir_is_imported(unserved, tmp_path):
    first = unserved.add("Bed 4", DeviceFlag("one", None, None))
    wearers.revoke(unserved.hub, first, wearers.DISCHARGED)
    unserved.add("Bed 4", DeviceFlag("one", None, None))
    server = {}
    with new_hub(tmp_path / "other") as other:
        other.add("Bed 4", DeviceFlag("one", None, None))
        for hub in (unserved, other, unserved):
            import_transaction(server, json.loads(exported(hub, tmp_path, "export", "--format", "fhir")))
            flags.acknowledge(unserved.hub, first, "one", "nurse", "confirmed")
    assert sorted(kind for kind, _, _ in server) == sorted(["Patient", "Device", "Observation"] * 3)
    assert len({system for _, system, _ in server}) == 2
    statuses = [resource["status"] for (kind, _, _), resource in server.items() if kind == "Observation"]
    assert statuses == ["final", "preliminary", "preliminary"]


def test_a_period_is_whole_days_and_holds_every_flag_that_was_up_in_it(unserved, tmp_path, clock):
    midnight = MONDAY + DAY
    clock.now = midnight + 3 * DAY
    spells = {"before": (-900, -1), "across": (-900, 1), "last": (DAY - 1, DAY + 9), "after": (DAY, DAY + 9)}
    unserved.add("Room 1", *(DeviceFlag(name, midnight + a, midnight + b) for name, (a, b) in spells.items()))
    rows = rows_of(exported(unserved, tmp_path, "export", "--from", "2026-06-02", "--to", "2026-06-02"))
    assert [row["flag"] for row in rows] == ["across", "last"]
    for dates, said in (
        (["--from", "02/06/2026"], "YYYY-MM-DD"),
        (["--to", "9999-12-31"], "YYYY-MM-DD"),
        (["--from", "2026-06-03", "--to", "2026-06-02"], "Swap"),
    ):
        assert said in unserved.command("export", *dates).err


def test_lengths_of_time_are_given_to_the_minute():
    minutes = (0.4, 59.9, 178, 71 * 60, 24 * 60 + 1)
    expected = ["under a minute", "1 h", "2 h 58 min", "2 days 23 h", "1 day 1 min"]
    assert [lasting(60 * count) for count in minutes] == expected


@pytest.mark.slow
def test_the_audit_log_has_every_kind_of_refusal_and_nothing_that_was_typed(ward, tmp_path):
    other = ward.add("Room 9", DeviceFlag("nine", None, None), ward="South")
    nurse = Client(ward, "nurse")
    nurse.get("/admin")
    nurse.get(f"/wearers/{other}")
    nurse.post("/acknowledge", wearer=ward.flagged, flag="one", outcome="Room 1", note="private")
    call(ward, "/export/flags.csv", source="127.0.0.3")
    call(ward, "/acknowledge", {"note": "private"}, source="127.0.0.3", sec_fetch_site="cross-site")
    device = ward.device("Room 2")
    wearers.revoke(ward.hub, device.wearer)
    for _ in range(3):
        with pytest.raises(SottovoceError, match="revoked"):
            device.update()
    rows = [row for row in rows_of(exported(ward, tmp_path, "audit")) if row["action"] == "was refused"]
    assert [(row["name"], row["subject"], row["detail"]) for row in rows] == [
        ("nurse", "", "GET /admin: not allowed"),
        ("nurse", other, "GET /wearers/{wearer}: not in their wards, or not there"),
        ("nurse", ward.flagged, "POST /acknowledge: not valid"),
        ("", "", "GET /export/{name}: not signed in, from 127.0.0.3"),
        ("", "", "POST: This form came from another site, from 127.0.0.3"),
        ("", device.wearer, "the device is no longer enrolled"),
    ]
    for _ in range(30):
        call(ward, "/review", source="127.0.0.4")
    assert exported(ward, tmp_path, "audit").count(b"127.0.0.4") == 20  # so a stranger cannot fill the disk
    assert {row["name"] for row in rows_of(exported(ward, tmp_path, "audit", "--name", "NURSE"))} == {"nurse"}
    assert rows_of(exported(ward, tmp_path, "audit", "--to", date.today() - timedelta(2))) == []


def test_only_the_records_layer_holds_sql():
    records = set(re.findall(r"``(\w+)``", hub_package.__doc__.partition("- Their readers")[0]))
    sql = re.compile(
        r"\b(SELECT|INSERT INTO|UPDATE|DELETE FROM|PRAGMA) |hub\.(rows?|value|change|insert|update)\("
    )
    modules = Path(hub_package.__file__).parent.rglob("*.py")
    assert {path.stem for path in modules if sql.search(path.read_text())} == records


def test_an_erasure_also_removes_copies_that_sqlite_left_in_unused_space(unserved):
    """They come from rows that moved. A delete with ``secure_delete`` off leaves the same kind of copy."""
    hub, wearer = unserved.hub, unserved.add("Mrs Example")
    hub.rows("PRAGMA secure_delete = OFF")
    wearers.erase(hub, wearer)
    assert hub.empty_log() and b"Mrs Example" in (hub.folder / "hub.sqlite").read_bytes()
    assert hub.scrub()
    assert not any(b"Mrs Example" in path.read_bytes() for path in hub.folder.glob("hub.sqlite*"))
