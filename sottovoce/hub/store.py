"""The hub's folder and its one database, which the service and the commands share."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.pki.invitations import InvitationBook
from sottovoce.stored import require_version

DATABASE = "hub.sqlite"
DAY = 86_400
_VERSION = 1
_LOCK_WAIT_SECONDS = 20
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE address (host TEXT, devices INTEGER, enrolment INTEGER, staff INTEGER);
CREATE TABLE files (name TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE devices (
    id TEXT PRIMARY KEY, label TEXT NOT NULL COLLATE NOCASE, standing TEXT NOT NULL, consent INTEGER NOT NULL,
    enrolled_at REAL NOT NULL, seen_at REAL, condition TEXT, model TEXT, newest TEXT, software TEXT,
    update_fault TEXT
);
CREATE UNIQUE INDEX labels ON devices (label) WHERE standing = 'enrolled';
CREATE TABLE flags (
    device TEXT NOT NULL REFERENCES devices ON DELETE CASCADE, id TEXT NOT NULL, raised_at REAL,
    cleared_at REAL, received_at REAL NOT NULL, repeated_at REAL NOT NULL, acknowledged_at REAL,
    acknowledged_by TEXT, PRIMARY KEY (device, id)
);
CREATE TABLE staff (name TEXT PRIMARY KEY COLLATE NOCASE, salt BLOB NOT NULL, hash BLOB NOT NULL);
CREATE TABLE sessions (
    hash TEXT PRIMARY KEY, name TEXT NOT NULL REFERENCES staff ON DELETE CASCADE, expires REAL NOT NULL
);
PRAGMA user_version = {_VERSION};
"""


@dataclass(frozen=True)
class Address:
    """The name that devices dial, and the three ports. A port of 0 is chosen when the hub first serves."""

    host: str
    devices: int
    enrolment: int
    staff: int


class Hub:
    """An open hub. Use it from one thread."""

    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder = folder
        self.database = database
        database.row_factory = sqlite3.Row
        database.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;")
        self.invitations = InvitationBook(database)

    @contextmanager
    def changing(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """Make changes that are stored together or not at all. Other writers wait.

        Changes that are not ``durable`` do not wait for the disk, so a power cut may undo them.
        """
        with self._setting("synchronous", 2 if durable else 1):
            self.database.execute("BEGIN IMMEDIATE")
            with self.database:
                yield self.database

    def is_locked(self) -> bool:
        """Say at once whether another writer is at work."""
        try:
            with self._setting("busy_timeout", 0), self.changing():
                return False
        except sqlite3.Error as error:  # any other fault is for the write itself to report
            return error.sqlite_errorname.startswith("SQLITE_BUSY")

    @contextmanager
    def _setting(self, name: str, value: int) -> Iterator[None]:
        (before,) = self.row(f"PRAGMA {name}")
        self.rows(f"PRAGMA {name} = {value}")
        try:
            yield
        finally:
            self.rows(f"PRAGMA {name} = {before}")

    def row(self, query: str, *values: Any) -> Any:
        """Return the first row of a query, or ``None``."""
        return next(iter(self.rows(query, *values)), None)

    def rows(self, query: str, *values: Any) -> list[Any]:
        """Return every row of a query."""
        return self.database.execute(query, values).fetchall()

    def verify(self) -> None:
        """Read the whole database, and raise if it is damaged."""
        if (found := self.row("PRAGMA integrity_check(1)")[0]) != "ok":
            raise sqlite3.DatabaseError(found.splitlines()[-1])

    def scrub(self) -> None:
        """Empty the write-ahead log, which still holds the rows that were just deleted."""
        self.rows("PRAGMA wal_checkpoint(TRUNCATE)")

    @property
    def address(self) -> Address:
        """Where the hub is."""
        return Address(*self.row("SELECT * FROM address"))

    def settle_at(self, address: Address) -> None:
        """Record where the hub is."""
        with self.changing() as database:
            database.execute("DELETE FROM address")
            database.execute(
                "INSERT INTO address VALUES (:host, :devices, :enrolment, :staff)", vars(address)
            )


def create_database(folder: Path) -> None:
    """Write the empty tables."""
    (folder / DATABASE).touch(0o600, exist_ok=False)
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        database.executescript(_SCHEMA)


@contextmanager
def open_hub(folder: Path) -> Iterator[Hub]:
    """Open a hub's folder. A fault in its database, now or later, becomes an error that says what to do."""
    path = folder / DATABASE
    if not path.is_file():
        raise SottovoceError(f"{folder}: is not a hub. Give --hub, or make one with `sottovoce hub init`.")
    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None)) as database:
            version = database.execute("PRAGMA user_version").fetchone()[0]
            require_version(version, _VERSION, path)
            if version < 1:
                raise sqlite3.DatabaseError("it is empty")
            yield Hub(folder, database)
    except sqlite3.OperationalError as error:
        raise SottovoceError(f"{path}: {error}. Check its permissions and the free space.") from error
    except sqlite3.DatabaseError as error:
        raise SottovoceError(f"{path}: is damaged ({error}). Restore it from a backup.") from error


def checked_name(given: str, what: str) -> str:
    """Return a device's label or a login name, with its white space tidied."""
    name = " ".join(given.split())
    if not (0 < len(name) <= 60 and name.isprintable()):
        raise SottovoceError(f"{given!r} cannot be {what}. Give 1 to 60 printable characters.")
    return name
