"""The hub's tables, as the steps that build them. A new hub and a released one take the same steps.

``hub.sqlite`` has ``PRAGMA user_version`` 2. It holds the address, TUF's files and the bundles, devices,
flags and outcomes, hours monitored, trends, wards, logins (scrypt), hashes of invitations and sessions, alert
channels and their queue, and the audit log. ``catalogue.json``, a TUF target, has each release's ``number``,
``digest``, ``encoder``, ``percent``, ``devices``, ``withdrawn`` and ``caveats``.
"""

import sqlite3
import zlib
from typing import Any

_FIRST = (
    "CREATE TABLE address (host TEXT, devices INTEGER, enrolment INTEGER, staff INTEGER)",
    "CREATE TABLE files (name TEXT PRIMARY KEY, data BLOB NOT NULL)",
    """CREATE TABLE devices (
        id TEXT PRIMARY KEY, label TEXT NOT NULL COLLATE NOCASE, standing TEXT NOT NULL,
        consent INTEGER NOT NULL, enrolled_at REAL NOT NULL, seen_at REAL, condition TEXT, model TEXT,
        newest TEXT, software TEXT, update_fault TEXT)""",
    "CREATE UNIQUE INDEX labels ON devices (label) WHERE standing = 'enrolled'",
    """CREATE TABLE flags (
        device TEXT NOT NULL REFERENCES devices ON DELETE CASCADE, id TEXT NOT NULL, raised_at REAL,
        cleared_at REAL, received_at REAL NOT NULL, repeated_at REAL NOT NULL, acknowledged_at REAL,
        acknowledged_by TEXT, PRIMARY KEY (device, id))""",
    "CREATE TABLE staff (name TEXT PRIMARY KEY COLLATE NOCASE, salt BLOB NOT NULL, hash BLOB NOT NULL)",
    """CREATE TABLE sessions (
        hash TEXT PRIMARY KEY, name TEXT NOT NULL REFERENCES staff ON DELETE CASCADE,
        expires REAL NOT NULL)""",
)
_ADDED_COLUMNS = {
    "devices": (
        "ward TEXT",
        "trends_since REAL",  # of the second consent
        "margin REAL NOT NULL DEFAULT 0.4",  # as staff have set it
        "margin_set_at REAL",
        "margin_in_use REAL",  # NULL under a fixed threshold, or where the device is not adjustable
        "margin_taken_at REAL",
        "adjustable INTEGER NOT NULL DEFAULT 0",  # a device of the first release is not
        "replay INTEGER NOT NULL DEFAULT 0",
        "ended_at REAL",  # when it was revoked, or left
        "erased_open INTEGER NOT NULL DEFAULT 0",  # flags that its leaving deleted unacknowledged
    ),
    "flags": (
        "model TEXT",
        "test INTEGER NOT NULL DEFAULT 0",
        "outcome TEXT",
        "note TEXT NOT NULL DEFAULT ''",
    ),
    "staff": ("admin INTEGER NOT NULL DEFAULT 0", "wards TEXT"),  # a JSON list, or NULL for all
}
_DEVICE = "device TEXT NOT NULL REFERENCES devices ON DELETE CASCADE"
# ``files`` is signed and ``audit`` is chained. A damaged session or invitation no longer matches its secret.
CHECKSUMMED = (
    *("address", "devices", "flags", "staff", "wards", "invited_wards", "outcomes"),
    *("spans", "days", "statements", "channels", "alerts"),
)
_SECOND = (
    *(f"ALTER TABLE {table} ADD COLUMN {one}" for table, added in _ADDED_COLUMNS.items() for one in added),
    "CREATE INDEX open_flags ON flags (received_at) WHERE acknowledged_at IS NULL",
    "CREATE INDEX unended_flags ON flags (device) WHERE cleared_at IS NULL",
    "CREATE INDEX acknowledged_flags ON flags (acknowledged_at)",
    "CREATE INDEX flags_by_model ON flags (model, test, outcome, device, received_at)",
    "CREATE TABLE wards (name TEXT PRIMARY KEY)",
    "CREATE TABLE invited_wards (label TEXT PRIMARY KEY, ward TEXT)",
    """CREATE TABLE outcomes (
        device TEXT NOT NULL, flag TEXT NOT NULL, at REAL NOT NULL, name TEXT NOT NULL, outcome TEXT,
        note TEXT NOT NULL, FOREIGN KEY (device, flag) REFERENCES flags ON DELETE CASCADE)""",
    "CREATE INDEX outcomes_by_flag ON outcomes (device, flag)",
    """INSERT INTO outcomes SELECT device, id, acknowledged_at, acknowledged_by, NULL, '' FROM flags
        WHERE acknowledged_at IS NOT NULL""",
    f"""CREATE TABLE spans (
        {_DEVICE}, began REAL NOT NULL, ended REAL NOT NULL, state TEXT NOT NULL, model TEXT)""",
    "CREATE INDEX spans_by_device ON spans (device, began)",
    "CREATE INDEX spans_by_model ON spans (state, model, device, ended, began)",
    f"CREATE TABLE days ({_DEVICE}, date TEXT NOT NULL, hours TEXT, tasks TEXT, PRIMARY KEY (device, date))",
    "CREATE TABLE statements (digest TEXT PRIMARY KEY, epsilon REAL, trusted_epsilon REAL, assumption TEXT)",
    """CREATE TABLE channels (
        id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL, url TEXT NOT NULL, recipient INTEGER,
        ward TEXT, overdue_minutes REAL NOT NULL, link TEXT, sent_at REAL, failing_since REAL, error TEXT)""",
    f"""CREATE TABLE alerts (
        channel INTEGER NOT NULL REFERENCES channels ON DELETE CASCADE, {_DEVICE}, kind TEXT NOT NULL,
        cause TEXT NOT NULL, sent_at REAL, ended_at REAL, PRIMARY KEY (channel, device, kind, cause))""",
    """CREATE TABLE audit (
        id INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, via TEXT NOT NULL, name TEXT NOT NULL,
        action TEXT NOT NULL, subject TEXT NOT NULL, detail TEXT NOT NULL, chain TEXT NOT NULL)""",
    "CREATE INDEX audit_by_time ON audit (at)",
    "CREATE INDEX audit_by_subject ON audit (subject) WHERE subject != ''",
    *(
        f"CREATE TRIGGER audit_has_no_{change.lower()} BEFORE {change} ON audit "
        "BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END"
        for change in ("UPDATE", "DELETE")
    ),
    *(f"ALTER TABLE {table} ADD COLUMN crc INTEGER" for table in CHECKSUMMED),
)
VERSION = 2


def migrate(database: sqlite3.Connection) -> None:
    """Bring the tables up to ``VERSION``, whole or not at all."""
    database.execute("BEGIN IMMEDIATE")
    with database:
        (found,) = database.execute("PRAGMA user_version").fetchone()  # another process may have been first
        if found < VERSION:
            for statement in (statement for step in (_FIRST, _SECOND)[found:] for statement in step):
                database.execute(statement)
            for table in CHECKSUMMED:
                database.execute(f"UPDATE {table} SET crc = {checksum_of(database, table)}")
            database.execute(f"PRAGMA user_version = {VERSION}")


def checksum(*values: Any) -> int:
    """The SQL function of that name."""
    return zlib.crc32(ascii(values).encode())


def checksum_of(database: sqlite3.Connection, table: str, prefix: str = "") -> str:
    """Return the SQL that works out a row's checksum."""
    columns = [column[1] for column in database.execute(f"PRAGMA table_info({table})") if column[1] != "crc"]
    return f"checksum({', '.join(prefix + column for column in columns)})"


def keep_checksums(database: sqlite3.Connection) -> None:
    """Have this connection's writes keep each row's checksum. A row that is damaged stays marked as such.

    SQLite notices a broken page, but not a changed value. The triggers are temporary, so that any SQLite
    tool can still read and copy the file.
    """
    for table in CHECKSUMMED:
        update = f"BEGIN UPDATE {table} SET crc = {checksum_of(database, table)} WHERE rowid = new.rowid; END"
        whole = f"WHEN old.crc = {checksum_of(database, table, 'old.')}"
        database.execute(f"CREATE TEMP TRIGGER {table}_inserted AFTER INSERT ON main.{table} {update}")
        database.execute(f"CREATE TEMP TRIGGER {table}_updated AFTER UPDATE ON main.{table} {whole} {update}")
