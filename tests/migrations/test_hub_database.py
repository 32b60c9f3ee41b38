"""Hub databases that the releases stored, with rows that their pages and devices could have added since."""

import sqlite3
import time
from contextlib import closing, contextmanager

import pytest

from sottovoce.errors import SottovoceError
from sottovoce.hub import accounts, audit, channels, flags, invitations, reports, schema, wearers
from sottovoce.hub.database import create_database, open_hub
from sottovoce.hub.timeline import Timeline
from sottovoce.hub.times import Period
from sottovoce.storage.migrations import hub_database
from tests.support.released import rig

RENAMED = {
    "flags": {"test": "replay"},
    **{table: {"device": "wearer"} for table in ("outcomes", "spans", "days")},
}


def stored_hub(tmp_path, release):
    return rig.unpack_stored(tmp_path, release) / "hub"


@contextmanager
def as_stored(folder):
    with closing(sqlite3.connect(folder / "hub.sqlite")) as database, database:
        database.row_factory = sqlite3.Row
        database.create_function("checksum", -1, schema.checksum)
        yield database


def contents(folder):
    with as_stored(folder) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {table: [dict(row) for row in database.execute(f"SELECT * FROM {table}")] for table in tables}


def layout(folder):
    with as_stored(folder) as database:
        names = sorted(map(tuple, database.execute("SELECT type, name FROM sqlite_master")))
        return {
            name: [tuple(row) for row in database.execute(f"PRAGMA table_info({name})")] for _, name in names
        }


@pytest.mark.parametrize("release", rig.RELEASES)
def test_every_value_is_kept_and_the_tables_are_those_of_a_new_hub(tmp_path, release):
    folder = stored_hub(tmp_path, release)
    before = contents(folder)
    with open_hub(folder) as hub:
        assert hub.verify() == [] and hub.rows("PRAGMA foreign_key_check") == []
        audit.verify(hub)
        (invited,) = invitations.unused(hub)
        assert (invited.label, invited.ward) == ("room-2", "South" if release == rig.SECOND else None)
    after = contents(folder)
    owners = {wearer["id"]: wearer for wearer in after["wearers"]}
    after["devices"] = [owners[device["wearer"]] | device for device in after["devices"]]
    for table in before.keys() - {"invitations", "invited_wards", "alerts", "sqlite_sequence"}:
        for then, now in zip(before[table], after[table], strict=True):
            for column in then.keys() - {"crc", "adjustable", "url"}:
                assert now[RENAMED.get(table, {}).get(column, column)] == then[column], (table, column)
    assert len(after["alerts"]) == len(before.get("alerts", []))  # so none is sent again
    create_database(tmp_path)
    assert layout(folder) == layout(tmp_path)


def test_the_first_releases_acknowledgements_and_lookalike_logins_are_kept(tmp_path):
    folder = stored_hub(tmp_path, rig.FIRST)
    with as_stored(folder) as database:
        database.execute(
            "INSERT INTO flags SELECT device, 'seen', 1e9, 1e9, 1e9, 2e9, 1.5e9, 'nurse' FROM flags"
        )
        for name in ("Élodie", "élodie"):
            database.execute(
                "INSERT INTO staff SELECT ?, salt, hash FROM staff WHERE name = 'nurse'", (name,)
            )
    with open_hub(folder) as hub:
        assert {(login.admin, login.wards) for login in accounts.logins(hub)} == {(False, None)}
        assert [accounts.find_login(hub, name).name for name in ("ÉLODIE", "éLODIE")] == ["Élodie", "élodie"]
        wearer = wearers.enrolled_as(hub, "room-1")
        assert Timeline(hub, wearer, 90, time.time()).gaps == []  # it kept no record of monitoring
        flags.acknowledge(hub, wearer.id, "seen", "Élodie", "confirmed", seen=1)
        history = flags.history(hub, flags.get(hub, wearer.id, "seen"))
        assert [entry.name for entry in history] == ["nurse", "Élodie"]


def test_a_correction_a_time_without_consent_and_a_webhooks_address_come_out_right(tmp_path):
    folder = stored_hub(tmp_path, rig.SECOND)
    with as_stored(folder) as database:
        (device,) = database.execute("SELECT id FROM devices WHERE label = 'room-1'").fetchone()
        (start,) = database.execute("SELECT max(at) + 1000 FROM audit").fetchone()
        database.execute("UPDATE outcomes SET name = 'second' WHERE outcome = 'another_voice'")
        database.execute("UPDATE channels SET url = 'jsons://pager.example/a?-name=Ward+3&-sig=a%2Bb'")
        database.execute(
            "INSERT INTO spans VALUES (?, ?, ?, 'monitoring', NULL, 0)", (device, start, start + 90)
        )
        for at, detail in ((30, "flags not shared, trends shared"), (60, "flags shared, trends shared")):
            entry = "INSERT INTO audit VALUES (NULL, ?, 'device', '', 'changed consent', ?, ?, '')"
            database.execute(entry, (start + at, device, detail))
    with open_hub(folder) as hub:
        (corrected,) = (flag for flag in flags.in_period(hub, Period()) if flag.outcome == "another_voice")
        assert (corrected.acknowledged_by, corrected.outcome_by, corrected.note_by) == (
            "nurse",
            "second",
            "second",
        )
        spans = [(round(span.began - start), span.state) for span in reports.spans(hub, device)[-3:]]
        assert spans == [(0, "monitoring"), (30, "unshared"), (60, "monitoring")]
        assert channels.every(hub)[0].url == "https://pager.example/a?name=Ward%203&sig=a%2Bb"
        assert "altered in its outcomes, spans, channels." in hub.verify()[0]  # these edits kept no checksums


@pytest.mark.parametrize("release", rig.RELEASES)
def test_a_migration_that_fails_part_way_leaves_the_released_database(tmp_path, monkeypatch, release):
    folder = stored_hub(tmp_path, release)
    before = contents(folder)
    monkeypatch.setattr(
        hub_database, "_restore_webhook_urls", lambda database: database.execute("SELECT no()")
    )
    with pytest.raises(SottovoceError), open_hub(folder):
        pass
    assert contents(folder) == before
