"""The coordinator's folder: its certificates, its database, its studies and its event log.

- ``authority.key``, ``authority.crt``: what every site trusts.
- ``gateway.pem``: the gateway's certificate and key.
- ``coordinator.sqlite``: ``PRAGMA user_version`` 2, with the tables ``settings``, ``sites``, ``invitations``,
  ``studies`` and ``checksum``, so it must not be edited by hand. Version 1 becomes 2 at its next change.
- ``studies/``, ``weights/``: checkpoints and results; the weights files that studies start from.
- ``run/``: the SuperLink's database, and other things that are made anew.
"""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from sottovoce.errors import SottovoceError
from sottovoce.net.pki.certificates import AUTHORITY_CERTIFICATE, Authority, new_key, validity
from sottovoce.net.pki.invitations import InvitationBook
from sottovoce.protocol.route import Route
from sottovoce.protocol.sites import sha256
from sottovoce.storage.event_log import EventLog
from sottovoce.storage.files import write_atomically
from sottovoce.storage.formats import require_version

COORDINATOR_VERSION = 2
DATABASE = "coordinator.sqlite"
CERTIFICATE_DAYS = 365
_RENEW_DAYS_BEFORE = 30
_LOCK_WAIT_SECONDS = 30
_TABLES = (
    "CREATE TABLE settings (hosts TEXT NOT NULL, port INTEGER NOT NULL)",
    "CREATE TABLE sites (name TEXT PRIMARY KEY COLLATE NOCASE, key TEXT UNIQUE, node TEXT, revoked INTEGER)",
    "CREATE TABLE studies (digest TEXT PRIMARY KEY, name TEXT, offer TEXT, rules TEXT, submissions INTEGER, "
    "state TEXT, message TEXT, progress TEXT)",
    "PRAGMA user_version = 1",  # the first change adds the checksum, as it does to a released database
)


class CoordinatorFolder:
    """An existing folder. It holds no file between calls, so the commands and the processes share it."""

    def __init__(self, path: Path) -> None:
        if not (path / DATABASE).is_file():
            raise SottovoceError(
                f"{path}: is not a coordinator's folder. Give one with --server, or make one with "
                "sottovoce server init."
            )
        self.path = path.absolute()
        self.run = self.path / "run"  # what lasts only while it runs
        self.authority = self.path / AUTHORITY_CERTIFICATE
        self.certificate = self.path / "gateway.pem"  # with its key, so that one rename renews both
        self.weights = self.path / "weights"
        self.events = EventLog(self.path / "events.jsonl")
        with self.database():
            pass  # a damaged or a newer one is refused here

    @contextmanager
    def database(self) -> Iterator[sqlite3.Connection]:
        """Open and verify the database, and commit when the block ends well."""
        address = f"{(self.path / DATABASE).as_uri()}?mode=rw"
        try:
            with closing(sqlite3.connect(address, _LOCK_WAIT_SECONDS, uri=True)) as database, database:
                database.execute("BEGIN")
                require_version(
                    database.execute("PRAGMA user_version").fetchone()[0], COORDINATOR_VERSION, self.path
                )
                _verify(database)
                database.commit()
                yield database
                if database.in_transaction:
                    database.execute("CREATE TABLE IF NOT EXISTS checksum (sha256 TEXT)")
                    database.execute(
                        "REPLACE INTO checksum (rowid, sha256) VALUES (1, ?)", (_checksum(database),)
                    )
                    database.execute(f"PRAGMA user_version = {COORDINATOR_VERSION}")
        except sqlite3.Error as error:
            raise SottovoceError(
                f"{self.path / DATABASE}: cannot be used ({error}). Check the free space and the "
                "permissions, or put back a copy from a backup."
            ) from error

    def listed(self) -> tuple[list[str], int]:
        """Return the host names, of which invitations carry the first, and the port that sites call."""
        with self.database() as database:
            hosts, port = database.execute("SELECT hosts, port FROM settings").fetchone()
        return json.loads(hosts), port

    def route(self) -> Route:
        """Return the way here, as a site takes it."""
        hosts, port = self.listed()
        return Route(host=hosts[0], port=port, authority=Authority.load(self.path).certificate.decode())

    def expiry(self) -> datetime:
        """Return when the gateway's certificate ends. One that cannot be read has ended."""
        try:
            return validity(self.certificate.read_bytes())[1]
        except (FileNotFoundError, ValueError):
            return datetime.fromtimestamp(0, UTC)

    def renew(self, hosts: Sequence[str] = ()) -> None:
        """Give the gateway a new key and certificate. Sites pin the authority, so they need do nothing."""
        hosts = list(dict.fromkeys([*hosts, *self.listed()[0]]))
        write_atomically(self.certificate, issued(Authority.load(self.path), hosts), private=True)
        with self.database() as database:
            database.execute("UPDATE settings SET hosts = ?", (json.dumps(hosts),))
        self.events.add("certificate", hosts=hosts, until=self.expiry().isoformat())

    def renew_if_due(self) -> None:
        """Renew a certificate that is in its last month."""
        if (self.expiry() - datetime.now(UTC)).days < _RENEW_DAYS_BEFORE:
            self.renew()


def _checksum(database: sqlite3.Connection) -> str:
    """SQLite has none of its own, and these tables are small enough to hash at every use."""
    tables = ("settings", "sites", "studies", "invitations")
    return sha256(ascii([database.execute(f"SELECT * FROM {table}").fetchall() for table in tables]).encode())


def _verify(database: sqlite3.Connection) -> None:
    if database.execute("PRAGMA user_version").fetchone()[0] > 1:
        stored = database.execute("SELECT sha256 FROM checksum").fetchone()
        if stored != (_checksum(database),):
            raise sqlite3.DatabaseError("it is damaged, or was changed by hand")


def issued(authority: Authority, hosts: Sequence[str], days: int = CERTIFICATE_DAYS) -> bytes:
    """Return a server's new certificate, followed by its key."""
    key = new_key()
    return authority.issue_server(key, hosts, days=days) + key


def create_coordinator(path: Path, hosts: Sequence[str], port: int) -> CoordinatorFolder:
    """Make a new folder, for a gateway that sites reach by these names and on this port."""
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise SottovoceError(f"{path}: already exists. Choose a new folder with --server.")
    authority = Authority.create("Sottovoce coordinator")
    issued(authority, hosts)  # a faulty name is refused before anything is written
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o700)
    authority.save(path)
    write_atomically(path / DATABASE, b"", private=True)
    folder = CoordinatorFolder(path)
    with folder.database() as database:
        for statement in _TABLES:
            database.execute(statement)
        InvitationBook(database)
        database.execute("INSERT INTO settings VALUES (?, ?)", (json.dumps(list(hosts)), port))
    folder.renew()
    return folder
