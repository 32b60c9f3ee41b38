"""The hub's folder and its one database, which the service and the commands share."""

import os
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.hub import schema
from sottovoce.hub.names import folded
from sottovoce.net.pki.invitations import InvitationBook
from sottovoce.storage.formats import require_version

DATABASE = "hub.sqlite"
DAY = 86_400
RETENTION_DAYS = 90
_LOCK_WAIT_SECONDS = 20


@dataclass(frozen=True)
class Address:
    """The name that devices dial, and the three ports. A port of 0 is chosen when the hub first serves."""

    host: str
    devices: int
    enrolment: int
    staff: int


class Hub:
    """An open hub. Use it from one thread.

    ``actor`` is whom the audit log names: how they came (``command``, ``page`` or ``device``), and who they
    are. The view ``visible`` holds the devices that they may see, and pages read through it.
    """

    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder = folder
        self.database = database
        database.row_factory = sqlite3.Row
        database.create_function("folded", 1, folded, deterministic=True)
        database.create_function("checksum", -1, schema.checksum, deterministic=True)
        database.executescript(
            "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;"
        )
        if self.row("PRAGMA user_version")[0] < schema.VERSION:
            schema.migrate(database)
        schema.keep_checksums(database)
        self.invitations = InvitationBook(database)
        self.actor = ("command", os.environ.get("SUDO_USER") or os.environ.get("USER", ""))
        self.rows("CREATE TEMP VIEW visible AS SELECT * FROM devices")

    def restrict_to(self, wards: Collection[str] | None) -> None:
        """Narrow ``visible`` to some wards, for as long as this connection lasts. ``None`` is all of them."""
        if wards is not None:
            self.rows("CREATE TEMP TABLE scope (ward TEXT PRIMARY KEY)")
            self.database.executemany("INSERT INTO scope VALUES (?)", [(ward,) for ward in wards])
            self.rows("DROP VIEW visible")
            self.rows("CREATE TEMP VIEW visible AS SELECT * FROM devices WHERE ward IN scope")

    @contextmanager
    def changing(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """Make changes that are stored together or not at all. Other writers wait.

        Changes that are not ``durable`` do not wait for the disk, so a power cut may undo them.
        Inside another such block, they are part of that one.
        """
        if self.database.in_transaction:
            yield self.database
            return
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

    def change(self, statement: str, *values: Any) -> int:
        """Run a statement, and return how many rows it changed."""
        return self.database.execute(statement, values).rowcount

    def verify(self) -> list[str]:
        """Read the whole database. Raise if its structure is damaged, and return a warning if only rows are.

        A changed value does not stop the hub, since flags must still get through.
        """
        if (found := self.row("PRAGMA integrity_check(1)")[0]) != "ok":
            raise sqlite3.DatabaseError(found.splitlines()[-1])
        damaged = [table for table in schema.CHECKSUMMED if not self._is_whole(table)]
        cure = "Restore it from a backup."
        return [
            f"{self.folder / DATABASE}: is damaged or altered in its {', '.join(damaged)}. {cure}"
        ] * bool(damaged)

    def _is_whole(self, table: str) -> bool:
        try:
            return not self.row(
                f"SELECT 1 FROM {table} WHERE crc IS NOT {schema.checksum_of(self.database, table)}"
            )
        except sqlite3.OperationalError:  # text that is no longer UTF-8
            return False

    def scrub(self) -> None:
        """Empty the write-ahead log, which still holds the rows that were just deleted."""
        self.rows("PRAGMA wal_checkpoint(TRUNCATE)")

    @property
    def address(self) -> Address:
        """Where the hub is."""
        return Address(*self.row("SELECT host, devices, enrolment, staff FROM address"))

    def settle_at(self, address: Address) -> None:
        """Record where the hub is."""
        with self.changing() as database:
            database.execute("DELETE FROM address")
            database.execute(
                "INSERT INTO address VALUES (:host, :devices, :enrolment, :staff, NULL)", vars(address)
            )


def create_database(folder: Path) -> None:
    """Write the empty tables."""
    (folder / DATABASE).touch(0o600, exist_ok=False)
    with closing(sqlite3.connect(folder / DATABASE, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        Hub(folder, database)


@contextmanager
def open_hub(folder: Path) -> Iterator[Hub]:
    """Open a hub's folder, migrating an older one. A fault in its database becomes an error with a cure."""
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
