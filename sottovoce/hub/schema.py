"""The hub's tables.

``hub.sqlite`` has ``PRAGMA user_version`` 3. It holds the address, TUF's files and the bundles, wearers and
their devices, flags and outcomes, hours monitored, trends, wards, logins (scrypt), hashes of invitations and
sessions, alert channels with what each was sent, and the audit log. ``catalogue.json``, a TUF target, has
each release's ``number``, ``digest``, ``encoder``, ``percent``, ``devices``, ``withdrawn`` and ``caveats``.
"""

import sqlite3
import zlib
from typing import Any

from sottovoce.net.pki.invitations import InvitationBook
from sottovoce.protocol.devices import EPISODE_MINUTES, MARGIN

VERSION = 3
_WEARER = "wearer TEXT NOT NULL REFERENCES wearers ON DELETE CASCADE"
# Each of these also gets a column ``crc``. Times are Unix seconds.
CHECKSUMMED = {
    "address": "host TEXT, devices INTEGER, enrolment INTEGER, staff INTEGER, staff_host TEXT",
    "wards": "name TEXT PRIMARY KEY",
    # ``device`` is the latest, and is NULL until the invitation is used.
    "wearers": f"""id TEXT PRIMARY KEY, label TEXT NOT NULL, ward TEXT, device TEXT, enrolled_at REAL,
        recorded_since REAL, consent INTEGER NOT NULL DEFAULT 0, trends_since REAL,
        margin REAL NOT NULL DEFAULT {MARGIN}, margin_set_at REAL,
        episode_minutes INTEGER NOT NULL DEFAULT {EPISODE_MINUTES}""",
    "devices": f"""id TEXT PRIMARY KEY, {_WEARER}, standing TEXT NOT NULL, enrolled_at REAL NOT NULL,
        ended_at REAL, erased_open INTEGER NOT NULL DEFAULT 0, seen_at REAL, condition TEXT,
        condition_since REAL, set_up INTEGER NOT NULL DEFAULT 0, replay INTEGER NOT NULL DEFAULT 0,
        model TEXT, newest TEXT, software TEXT, update_fault TEXT, margin_in_use REAL, margin_taken_at REAL,
        episode_in_use INTEGER, dropped_percent INTEGER, refused_at REAL, refused_protocol INTEGER""",
    "flags": f"""{_WEARER}, id TEXT NOT NULL, device TEXT NOT NULL, model TEXT, replay INTEGER NOT NULL,
        raised_at REAL, cleared_at REAL, received_at REAL NOT NULL, repeated_at REAL NOT NULL,
        began REAL NOT NULL, until REAL NOT NULL, acknowledged_at REAL, acknowledged_by TEXT, outcome TEXT,
        outcome_at REAL, outcome_by TEXT, note TEXT NOT NULL DEFAULT '', note_by TEXT""",
    "outcomes": """wearer TEXT NOT NULL, flag TEXT NOT NULL, at REAL NOT NULL, name TEXT NOT NULL,
        outcome TEXT, note TEXT NOT NULL""",
    "spans": f"{_WEARER}, began REAL NOT NULL, ended REAL NOT NULL, state TEXT NOT NULL, model TEXT",
    "days": f"{_WEARER}, date TEXT NOT NULL, hours TEXT, tasks TEXT",
    "statements": "digest TEXT PRIMARY KEY, epsilon REAL, trusted_epsilon REAL, assumption TEXT",
    # ``wards`` is a JSON list, or NULL for all.
    "staff": """name TEXT PRIMARY KEY COLLATE NOCASE, salt BLOB NOT NULL, hash BLOB NOT NULL,
        admin INTEGER NOT NULL DEFAULT 0, wards TEXT""",
    "channels": """id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL, url TEXT NOT NULL,
        recipient INTEGER, ward TEXT, overdue_minutes REAL NOT NULL, link TEXT,
        heartbeat INTEGER NOT NULL DEFAULT 0, sent_at REAL, failing_since REAL, error TEXT,
        waiting INTEGER NOT NULL DEFAULT 0""",
    "alerts": f"""channel INTEGER NOT NULL REFERENCES channels ON DELETE CASCADE, {_WEARER},
        kind TEXT NOT NULL, cause TEXT NOT NULL, ended_at REAL""",
}
_CONSTRAINTS = {
    "flags": ", PRIMARY KEY (wearer, id)",
    "outcomes": ", FOREIGN KEY (wearer, flag) REFERENCES flags ON DELETE CASCADE",
    "days": ", PRIMARY KEY (wearer, date)",
    "alerts": ", PRIMARY KEY (channel, wearer, kind, cause)",
}
# ``files`` is signed and ``audit`` is chained. A damaged session no longer matches its secret.
_OTHER_TABLES = {
    "files": "name TEXT PRIMARY KEY, data BLOB NOT NULL",
    "sessions": """hash TEXT PRIMARY KEY, name TEXT NOT NULL REFERENCES staff ON DELETE CASCADE,
        expires REAL NOT NULL, wall INTEGER NOT NULL DEFAULT 0""",
    "audit": """id INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, via TEXT NOT NULL, name TEXT NOT NULL,
        action TEXT NOT NULL, subject TEXT NOT NULL, detail TEXT NOT NULL, chain TEXT NOT NULL""",
    "upkeep": "unscrubbed_erasures INTEGER NOT NULL, write_probe BLOB",
}
_INDEXES = {
    "devices_by_wearer": "devices (wearer)",
    "open_flags": "flags (received_at) WHERE acknowledged_at IS NULL",
    "unended_flags": "flags (wearer) WHERE cleared_at IS NULL",
    "acknowledged_flags": "flags (acknowledged_at)",
    "flags_by_model": "flags (model, replay, outcome, wearer, began, until)",
    "outcomes_by_flag": "outcomes (wearer, flag)",
    "spans_by_wearer": "spans (wearer, began)",
    "spans_by_model": "spans (state, model, wearer, ended, began)",
    "audit_by_time": "audit (at)",
    "audit_by_name": "audit (name)",
    "audit_by_subject": "audit (subject) WHERE subject != ''",
}


def create_tables(database: sqlite3.Connection) -> None:
    """Create whichever tables and indexes are missing, and set the version."""
    for table, columns in CHECKSUMMED.items():
        constraint = _CONSTRAINTS.get(table, "")
        database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns}, crc INTEGER{constraint})")
    for table, columns in _OTHER_TABLES.items():
        database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
    InvitationBook(database)
    for index, columns in _INDEXES.items():
        database.execute(f"CREATE INDEX IF NOT EXISTS {index} ON {columns}")
    for change in ("update", "delete"):
        database.execute(
            f"CREATE TRIGGER IF NOT EXISTS audit_has_no_{change} BEFORE {change} ON audit "
            "BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END"
        )
    database.execute("INSERT OR IGNORE INTO upkeep (rowid, unscrubbed_erasures) VALUES (1, 0)")
    database.execute(f"PRAGMA user_version = {VERSION}")


def checksum(*values: Any) -> int:
    """Return a row's checksum. This is the SQL function of that name."""
    return zlib.crc32(ascii(values).encode())


def checksum_of(table: str, prefix: str = "") -> str:
    """Return the SQL that works out the checksum of a table's row."""
    names = [prefix + column.split()[0] for column in CHECKSUMMED[table].split(",")]
    return f"checksum({', '.join(names)})"


def keep_checksums(database: sqlite3.Connection) -> None:
    """Have this connection's writes keep each row's checksum. A row that is damaged stays marked as such.

    SQLite notices a broken page, but not a changed value. The triggers are temporary, so that any SQLite
    tool can still read and copy the file.
    """
    create = "CREATE TEMP TRIGGER IF NOT EXISTS"
    for table in CHECKSUMMED:
        update = f"BEGIN UPDATE {table} SET crc = {checksum_of(table)} WHERE rowid = new.rowid; END"
        whole = f"WHEN old.crc = {checksum_of(table, 'old.')}"
        database.execute(f"{create} {table}_inserted AFTER INSERT ON main.{table} {update}")
        database.execute(f"{create} {table}_updated AFTER UPDATE ON main.{table} {whole} {update}")
