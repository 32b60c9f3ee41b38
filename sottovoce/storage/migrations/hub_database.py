"""``hub.sqlite`` from version 1 (Sottovoce 0.1) or 2 (Sottovoce 0.2), upgraded once, whole or not at all.

Both kept every record under a device, and had no wearers. Each device becomes a wearer with the same id, so
old links and the audit log still name the right person. The signed files and the audit log are not touched.

The tables that change are copied aside and dropped, and the hub's own code creates them afresh. While a row
is aside, its ``crc`` says only whether it was whole, so that a damaged row stays marked as damaged.
"""

import secrets
import sqlite3
import time
from collections.abc import Callable
from itertools import pairwise
from urllib.parse import parse_qsl, quote, urlencode

_CHECKSUMMED_IN_2 = (
    *("address", "devices", "flags", "staff", "wards", "invited_wards", "outcomes"),
    *("spans", "days", "statements", "channels", "alerts"),
)
_COLUMNS_ADDED_IN_2 = {
    "address": ["crc DEFAULT 1"],
    "devices": [
        *("ward", "trends_since", "margin DEFAULT 0.4", "margin_set_at", "margin_in_use", "margin_taken_at"),
        *("replay DEFAULT 0", "ended_at", "erased_open DEFAULT 0", "crc DEFAULT 1"),
    ],
    "flags": ["model", "test DEFAULT 0", "outcome", "note DEFAULT ''", "crc DEFAULT 1"],
    "staff": ["admin DEFAULT 0", "wards", "crc DEFAULT 1"],
}
_BEGAN = "min(coalesce(raised_at, received_at), received_at)"
_ENDED = "min(cleared_at - max(coalesce(raised_at, 0) - received_at, 0), repeated_at)"
# For each new table: the old one that fills it, the columns that stay as they are, and the others' values.
_COPIES: dict[str, tuple[str, str, dict[str, str]]] = {
    "address": ("address", "host devices enrolment staff", {"staff_host": "host"}),
    "staff": ("staff", "name salt hash admin wards", {}),
    "wearers": (
        "devices",
        "id label ward enrolled_at consent trends_since margin margin_set_at",
        {"device": "id", "recorded_since": "enrolled_at"},
    ),
    "devices": (
        "devices",
        "id standing enrolled_at ended_at erased_open seen_at condition replay model newest software "
        "update_fault margin_in_use margin_taken_at",
        {"wearer": "id", "condition_since": "seen_at", "set_up": "model IS NOT NULL"},
    ),
    "flags": (
        "flags",
        "id device model raised_at cleared_at received_at repeated_at acknowledged_at acknowledged_by note",
        {
            "wearer": "device",
            "replay": "test",
            "began": _BEGAN,
            "until": f"max(coalesce({_ENDED}, repeated_at), {_BEGAN})",
            "outcome": "iif(test AND outcome IS NOT NULL, 'test', outcome)",
        },
    ),
    "outcomes": ("outcomes", "flag at name outcome note", {"wearer": "device"}),
    "spans": ("spans", "began ended state model", {"wearer": "device"}),
    "days": ("days", "date hours tasks", {"wearer": "device"}),
    "wards": ("wards", "name", {}),
    "statements": ("statements", "digest epsilon trusted_epsilon assumption", {}),
    "channels": (
        "channels",
        "id name url recipient ward overdue_minutes link sent_at failing_since error",
        {},
    ),
    "alerts": ("alerts", "channel kind cause ended_at", {"wearer": "device"}),
}


def migrate(database: sqlite3.Connection, create_tables: Callable[[sqlite3.Connection], None]) -> None:
    """Upgrade an open database, which must have the SQL function ``checksum``, and foreign keys off."""
    database.execute("BEGIN IMMEDIATE")
    with database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > 2:  # another process was first
            return
        aside = _set_aside(database, version)
        create_tables(database)
        _copy_back(database, aside)
        _give_invitations_wearers(database, aside)
        _attribute_outcomes(database)
        _mark_what_was_recorded(database)
        _restore_webhook_urls(database)
        for table in _COPIES:
            database.execute(f"UPDATE {table} SET crc = iif(crc, {_checksum_of(database, table)}, NULL)")
        for table in aside:
            database.execute(f"DROP TABLE old_{table}")


def _set_aside(database: sqlite3.Connection, version: int) -> list[str]:
    """Move the tables that change to temporary ones, in the form of version 2. Return their names."""
    tables = list(_COLUMNS_ADDED_IN_2 if version == 1 else _CHECKSUMMED_IN_2)
    for table in tables:
        if version == 1:
            for column in _COLUMNS_ADDED_IN_2[table]:
                database.execute(f"ALTER TABLE {table} ADD COLUMN {column}")
        else:
            database.execute(f"UPDATE {table} SET crc = (crc IS {_checksum_of(database, table)})")
        database.execute(f"CREATE TEMP TABLE old_{table} AS SELECT * FROM {table} ORDER BY rowid")
        database.execute(f"DROP TABLE {table}")
    database.execute("ALTER TABLE sessions ADD COLUMN wall INTEGER NOT NULL DEFAULT 0")
    if version == 1:
        database.execute(
            "CREATE TEMP TABLE old_outcomes AS SELECT device, id AS flag, acknowledged_at AS at, "
            "acknowledged_by AS name, outcome, note, crc FROM old_flags WHERE acknowledged_at IS NOT NULL"
        )
        return [*tables, "outcomes"]
    database.execute("DELETE FROM old_alerts WHERE sent_at IS NULL")  # what waits is now worked out afresh
    return tables


def _copy_back(database: sqlite3.Connection, aside: list[str]) -> None:
    for table, (source, unchanged, others) in _COPIES.items():
        if source in aside:
            values = {name: name for name in (*unchanged.split(), "crc")} | others
            selected = f"SELECT {', '.join(values.values())} FROM old_{source} ORDER BY rowid"
            database.execute(f"INSERT INTO {table} ({', '.join(values)}) {selected}")


def _give_invitations_wearers(database: sqlite3.Connection, aside: list[str]) -> None:
    """Make each invitation's guest a wearer's id in place of a label. An unused one gets a new wearer."""
    database.execute("UPDATE invitations SET guest = used_by WHERE used_by IS NOT NULL")
    unused = database.execute("SELECT hash, guest FROM invitations WHERE used_by IS NULL").fetchall()
    wards = {}
    if "invited_wards" in aside:
        wards = dict(map(tuple, database.execute("SELECT label, ward FROM old_invited_wards")))
    for invitation, label in unused:
        wearer = secrets.token_hex(16)
        statement = "INSERT INTO wearers (id, label, ward, crc) VALUES (?, ?, ?, 1)"
        database.execute(statement, (wearer, label, wards.get(label)))
        database.execute("UPDATE invitations SET guest = ? WHERE hash = ?", (wearer, invitation))


def _attribute_outcomes(database: sqlite3.Connection) -> None:
    """Find in each flag's history who last changed its outcome, and who its note."""
    entries = database.execute("SELECT wearer, flag, at, name, outcome, note FROM outcomes ORDER BY rowid")
    latest: dict[tuple[str, str], tuple[str | None, str]] = {}
    for wearer, flag, at, name, outcome, note in entries.fetchall():
        last_outcome, last_note = latest.get((wearer, flag), (None, ""))
        latest[wearer, flag] = outcome, note
        if outcome != last_outcome:
            statement = "UPDATE flags SET outcome_at = ?, outcome_by = ? WHERE wearer = ? AND id = ?"
            database.execute(statement, (at, name, wearer, flag))
        if note != last_note:
            statement = "UPDATE flags SET note_by = ? WHERE wearer = ? AND id = ?"
            database.execute(statement, (name if note else None, wearer, flag))


def _mark_what_was_recorded(database: sqlite3.Connection) -> None:
    """Work out from the audit log since when gaps are known, and which monitoring had no consent to flags."""
    database.execute(
        "UPDATE devices SET set_up = 1 WHERE id IN (SELECT wearer FROM spans WHERE model NOTNULL)"
    )
    # A device that reported to 0.1 left no spans, so its time before the first is unknown, and no gap.
    database.execute(
        "UPDATE wearers SET recorded_since = "
        "coalesce((SELECT min(began) FROM spans WHERE wearer = wearers.id), ?) "
        "WHERE id IN (SELECT id FROM devices WHERE seen_at IS NOT NULL) "
        "AND id NOT IN (SELECT subject FROM audit WHERE action = 'enrolled')",
        (time.time(),),
    )
    database.execute(
        "UPDATE wearers SET recorded_since = ? WHERE id IN (SELECT id FROM devices WHERE standing = 'left')",
        (time.time(),),
    )
    changes: dict[str, list[tuple[float, bool]]] = {}
    query = (
        "SELECT subject, at, detail FROM audit WHERE action IN ('enrolled', 'changed consent') ORDER BY id"
    )
    for wearer, at, detail in database.execute(query).fetchall():
        changes.setdefault(wearer, []).append((at, detail.startswith("flags shared")))
    for wearer, consent in database.execute("SELECT id, consent FROM wearers").fetchall():
        # Before the log's first entry, the consent of a wearer from 0.1 is not known, so it is not claimed.
        history = [(0.0, False), *changes[wearer]] if wearer in changes else [(0.0, consent)]
        for (start, shared), (end, _) in pairwise([*history, (float("inf"), False)]):
            if not shared and start < end:
                _mark_unshared(database, wearer, start, end)


def _mark_unshared(database: sqlite3.Connection, wearer: str, start: float, end: float) -> None:
    """Mark a wearer's monitoring between two times as without consent, cutting any span that crosses one."""
    for cut in (start, end):
        crossing = "wearer = ?1 AND state = 'monitoring' AND began < ?2 AND ended > ?2"
        copy = f"INSERT INTO spans SELECT wearer, ?2, ended, state, model, crc FROM spans WHERE {crossing}"
        database.execute(copy, (wearer, cut))
        database.execute(f"UPDATE spans SET ended = ?2 WHERE {crossing}", (wearer, cut))
    inside = "wearer = ? AND state = 'monitoring' AND began >= ? AND ended <= ?"
    database.execute(f"UPDATE spans SET state = 'unshared' WHERE {inside}", (wearer, start, end))


def _restore_webhook_urls(database: sqlite3.Connection) -> None:
    """Undo the rewriting of web addresses as Apprise's JSON URLs, with a hyphen before each parameter."""
    for channel, url in database.execute(
        "SELECT id, url FROM channels WHERE url GLOB 'json*://*'"
    ).fetchall():
        start, _, query = url.partition("?")
        parameters = parse_qsl(query, keep_blank_values=True)
        if all(name.startswith("-") for name, _ in parameters):
            query = urlencode([(name[1:], value) for name, value in parameters], quote_via=quote)
            restored = f"http{start.removeprefix('json')}?{query}".removesuffix("?")
            database.execute("UPDATE channels SET url = ? WHERE id = ?", (restored, channel))


def _checksum_of(database: sqlite3.Connection, table: str) -> str:
    columns = [column[1] for column in database.execute(f"PRAGMA main.table_info({table})")]
    return f"checksum({', '.join(column for column in columns if column != 'crc')})"
