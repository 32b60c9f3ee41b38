"""The hub's folder and its one database, which the service, the pages and the commands share."""

import os
import shutil
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sottovoce.errors import SottovoceError
from sottovoce.hub import schema
from sottovoce.hub.names import folded
from sottovoce.storage.formats import require_version
from sottovoce.storage.migrations import hub_database

DATABASE = "hub.sqlite"
RETENTION_DAYS = 90
SCRUB_SECONDS = 5  # how long an erasure waits for other readers
UNSCRUBBED = (
    "Erased records are gone from the pages and exports, but copies remain in the hub's files, because "
    "another program is reading its database or the disk is nearly full. A running hub removes them as soon "
    "as it can."
)
_LOCK_WAIT_SECONDS = 20
_LEAST_FREE_BYTES = 1_000_000


class Address(NamedTuple):
    """The name that devices dial, the three ports, and the name at which the staff pages were last served.

    A port of 0 is chosen when the hub first serves.
    """

    host: str
    devices: int
    enrolment: int
    staff: int
    staff_host: str = "127.0.0.1"


class Hub:
    """An open hub. Use it from one thread.

    ``actor`` is whom the audit log names: how they came (``command``, ``page`` or ``device``), and who they
    are. The view ``visible`` holds the wearers that they may see, and every reader goes through it.
    """

    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder = folder
        self.database = database
        self.actor = ("command", os.environ.get("SUDO_USER") or os.environ.get("USER", ""))
        self._keeps_checksums = False
        database.row_factory = sqlite3.Row
        database.create_function("folded", 1, folded, deterministic=True)
        database.create_function("checksum", -1, schema.checksum, deterministic=True)
        database.executescript("PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;")
        if self.value("PRAGMA user_version") < schema.VERSION:
            hub_database.migrate(database, schema.create_tables)
        self.change("PRAGMA foreign_keys = ON")
        self.change("CREATE TEMP VIEW visible AS SELECT * FROM wearers")

    def restrict_to(self, wards: Collection[str] | None) -> None:
        """Narrow ``visible`` to some wards, for as long as this connection lasts. ``None`` is all of them."""
        if wards is not None:
            self.change("CREATE TEMP TABLE scope (ward TEXT PRIMARY KEY)")
            self.database.executemany("INSERT INTO scope VALUES (?)", [(ward,) for ward in wards])
            self.change("DROP VIEW visible")
            self.change("CREATE TEMP VIEW visible AS SELECT * FROM wearers WHERE ward IN scope")

    def rows(self, query: str, *values: Any) -> list[Any]:
        """Return every row of a query."""
        return self.database.execute(query, values).fetchall()

    def row(self, query: str, *values: Any) -> Any:
        """Return the first row of a query, or ``None``."""
        return next(iter(self.rows(query, *values)), None)

    def value(self, query: str, *values: Any) -> Any:
        """Return the first value of a query's first row, or ``None``."""
        row = self.row(query, *values)
        return None if row is None else row[0]

    def change(self, statement: str, *values: Any) -> int:
        """Run a statement inside ``changing``, and return how many rows it changed."""
        return self.database.execute(statement, values).rowcount

    def insert(self, table: str, **fields: Any) -> None:
        """Add a row."""
        marks = ", ".join("?" * len(fields))
        self.change(f"INSERT INTO {table} ({', '.join(fields)}) VALUES ({marks})", *fields.values())

    def update(self, table: str, row_id: str | int, **fields: Any) -> None:
        """Change some fields of the row that has this ``id``."""
        assignments = ", ".join(f"{name} = ?" for name in fields)
        self.change(f"UPDATE {table} SET {assignments} WHERE id = ?", *fields.values(), row_id)

    @contextmanager
    def changing(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """Make changes that are stored together or not at all. Other writers wait.

        Changes that are not ``durable`` do not wait for the disk, so a power cut may undo them.
        Inside another such block, they are part of that one.
        """
        if self.database.in_transaction:
            yield self.database
            return
        if not self._keeps_checksums:  # a page that only reads does without the triggers
            schema.keep_checksums(self.database)
            self._keeps_checksums = True
        with self._setting("synchronous", 2 if durable else 1):
            self.database.execute("BEGIN IMMEDIATE")
            with self.database:
                yield self.database

    def is_locked(self) -> bool:
        """Say at once whether another writer is at work."""
        try:
            with self._setting("busy_timeout", 0), self.changing():
                return False
        except sqlite3.Error as error:  # any other error is for the write itself to report
            return error.sqlite_errorname.startswith("SQLITE_BUSY")

    def data_version(self) -> int:
        """Return a number that changes whenever another connection has written."""
        return self.value("PRAGMA data_version")

    def write_error(self, size: int) -> str | None:
        """Try to store this many bytes. Return why that cannot be done, or ``None`` if it can."""
        if shutil.disk_usage(self.folder).free < _LEAST_FREE_BYTES:
            return "the disk is full"
        try:
            with self.changing(durable=False):
                self.change("UPDATE upkeep SET write_probe = randomblob(?)", size)
        except sqlite3.Error as error:
            return str(error)
        return None

    def verify(self) -> list[str]:
        """Read the whole database. Raise if its structure is damaged, and return a warning if only rows are.

        A changed value does not stop the hub, since flags must still get through.
        """
        verdict = self.value("PRAGMA integrity_check(1)")
        if verdict != "ok":
            raise sqlite3.DatabaseError(verdict.splitlines()[-1])
        damaged = ", ".join(table for table in schema.CHECKSUMMED if not self._is_whole(table))
        if not damaged:
            return []
        return [
            f"{self.folder / DATABASE}: is damaged or altered in its {damaged}. Restore it from a backup."
        ]

    def mark_erasure(self) -> None:
        """Record, in the transaction that deletes something private, that the files need a ``scrub``."""
        self.change("UPDATE upkeep SET unscrubbed_erasures = unscrubbed_erasures + 1")

    @property
    def needs_scrub(self) -> int:
        """How many erasures may have left copies in the files."""
        return self.value("SELECT unscrubbed_erasures FROM upkeep")

    def scrub(self, seconds: float = 0) -> bool:
        """Remove the copies of erased rows from the files, trying for this long. Say whether none is left.

        SQLite overwrites a deleted row, but not a copy that was left behind when the row moved, so the
        database is rebuilt. The old pages then stay, in the file or its log, while a reader may need them.
        """
        deadline = time.monotonic() + seconds
        while pending := self.needs_scrub:
            has_room = shutil.disk_usage(self.folder).free > 2 * (self.folder / DATABASE).stat().st_size
            with suppress(sqlite3.OperationalError):
                if has_room and self.empty_log():
                    self.change("VACUUM")
                    if self.empty_log(SCRUB_SECONDS):
                        done = "UPDATE upkeep SET unscrubbed_erasures = 0 WHERE unscrubbed_erasures = ?"
                        self.change(done, pending)
                        continue
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        return True

    def empty_log(self, seconds: float = 0) -> bool:
        """Move the write-ahead log into the file, waiting this long for readers. Say whether it worked."""
        with self._setting("busy_timeout", round(1000 * seconds)):
            return not self.value("PRAGMA wal_checkpoint(TRUNCATE)")

    @property
    def address(self) -> Address:
        """Where the hub is."""
        return Address(*self.row(f"SELECT {', '.join(Address._fields)} FROM address"))

    def set_address(self, address: Address) -> None:
        """Record where the hub is."""
        with self.changing():
            self.change("DELETE FROM address")
            self.insert("address", **address._asdict())

    @contextmanager
    def _setting(self, name: str, value: int) -> Iterator[None]:
        before = self.value(f"PRAGMA {name}")
        self.rows(f"PRAGMA {name} = {value}")
        try:
            yield
        finally:
            self.rows(f"PRAGMA {name} = {before}")

    def _is_whole(self, table: str) -> bool:
        try:
            return not self.row(f"SELECT 1 FROM {table} WHERE crc IS NOT {schema.checksum_of(table)}")
        except sqlite3.OperationalError:  # text that is no longer UTF-8
            return False


def create_database(folder: Path) -> None:
    """Write the empty tables."""
    (folder / DATABASE).touch(0o600, exist_ok=False)
    with closing(sqlite3.connect(folder / DATABASE, isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode = WAL; BEGIN")
        schema.create_tables(database)
        database.commit()


@contextmanager
def open_hub(folder: Path) -> Iterator[Hub]:
    """Open a hub's folder, migrating an older one. An error of its database becomes one with a hint."""
    path = folder / DATABASE
    if not path.is_file():
        raise SottovoceError(f"{folder}: is not a hub. Give --hub, or make one with `sottovoce hub init`.")
    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None)) as database:
            version = database.execute("PRAGMA user_version").fetchone()[0]
            require_version(version, schema.VERSION, path)
            if version < 1:
                raise sqlite3.DatabaseError("it is empty")
            yield Hub(folder, database)
    except sqlite3.OperationalError as error:
        raise SottovoceError(f"{path}: {error}. Check its permissions and the free space.") from error
    except sqlite3.DatabaseError as error:
        raise SottovoceError(f"{path}: is damaged ({error}). Restore it from a backup.") from error
