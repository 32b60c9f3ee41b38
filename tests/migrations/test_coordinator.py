"""A release's coordinator database is migrated once, when it is first opened."""

import sqlite3
from contextlib import closing

import pytest

from sottovoce.errors import SottovoceError
from sottovoce.server.folder import COORDINATOR_VERSION, DATABASE, CoordinatorFolder, create_coordinator
from sottovoce.storage.migrations import coordinator
from sottovoce.storage.migrations.checkpoint import rounds_lost


def query(folder, statement):
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        return database.execute(statement).fetchall()


def schema(folder):
    columns = "SELECT m.name, c.* FROM sqlite_master m, pragma_table_info(m.name) c ORDER BY 1, 2"
    return query(folder, columns), query(folder, "PRAGMA user_version")


def test_it_gets_the_schema_of_a_new_one_keeps_its_rows_and_is_not_written_again(root):
    old = root / "coordinator"
    kept = [f"SELECT * FROM {table}" for table in ("settings", "sites", "invitations")]
    kept.append("SELECT digest, name, rules, submissions, state, message FROM studies")
    before = [query(old, statement) for statement in kept]
    CoordinatorFolder(old)
    assert schema(old) == schema(create_coordinator(root / "new", ["127.0.0.1"], 1).path)
    assert schema(old)[1] == [(COORDINATOR_VERSION,)]
    assert [query(old, statement) for statement in kept] == before
    migrated = (old / DATABASE).read_bytes()
    CoordinatorFolder(old).listed()
    assert (old / DATABASE).read_bytes() == migrated


def test_a_migration_that_is_cut_short_changes_nothing(root, monkeypatch):
    before = (root / "coordinator" / DATABASE).read_bytes()
    results = iter(["{}"])
    monkeypatch.setattr(coordinator, "_upgraded_progress", lambda _: next(results))
    with pytest.raises(StopIteration):
        CoordinatorFolder(root / "coordinator")
    assert (root / "coordinator" / DATABASE).read_bytes() == before


@pytest.mark.parametrize("release", ["5fa8724"])
def test_a_damaged_database_is_refused_and_not_given_a_new_checksum(root):
    path = root / "coordinator" / DATABASE
    path.write_bytes(path.read_bytes().replace(b"midway", b"midday"))
    with pytest.raises(SottovoceError, match="damaged"):
        CoordinatorFolder(root / "coordinator")


def test_lost_rounds_are_told_from_the_rounds_that_each_site_is_in():
    assert rounds_lost(10, {"north": 7, "south": 5}, is_masked=True) == 3
    assert rounds_lost(10, {"north": 9, "south": 9}, is_masked=False) == 0
