"""The coordinator's folder: its certificates, its database, its studies and its event log.

- ``authority.key``, ``authority.crt``: what every site trusts.
- ``gateway.pem``: the gateway's certificate and key.
- ``coordinator.sqlite``: ``PRAGMA user_version`` 3, with the tables ``settings``, ``sites``, ``invitations``,
  ``studies`` and ``checksum``, so it must not be edited by hand.
- ``studies/``, ``weights/``: checkpoints and results; the weights files that studies start from.
- ``announcements/``, ``run/``: what the sites last said, and other things that are made anew.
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
from sottovoce.storage.migrations.coordinator import has_checksum, upgrade_coordinator

COORDINATOR_VERSION = 3
DATABASE = "coordinator.sqlite"
CERTIFICATE_DAYS = 365
_RENEW_DAYS_BEFORE = 30
_LOCK_WAIT_SECONDS = 30
_TABLES = (
    "CREATE TABLE settings (hosts TEXT NOT NULL, port INTEGER NOT NULL)",
    "CREATE TABLE sites (name TEXT PRIMARY KEY COLLATE NOCASE, key TEXT UNIQUE, node TEXT, revoked INTEGER)",
    "CREATE TABLE studies (digest TEXT PRIMARY KEY, name TEXT, offer TEXT, rules TEXT, submissions INTEGER, "
    "state TEXT, message TEXT, progress TEXT)",
    "CREATE TABLE checksum (sha256 TEXT)",
    f"PRAGMA user_version = {COORDINATOR_VERSION}",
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
        self.status_token = self.run / "status.token"
        self.weights = self.path / "weights"
        self.events = EventLog(self.path / "events.jsonl")
        self._upgrade()

    @contextmanager
    def database(self) -> Iterator[sqlite3.Connection]:
        """Open and verify the database, and commit when the block ends well."""
        with _connected(self.path / DATABASE) as database:
            database.execute("BEGIN")
            self._verified_version(database)
            database.commit()
            yield database
            if database.in_transaction:
                _store_checksum(database)

    def _upgrade(self) -> None:
        """Migrate a database of an earlier release, and refuse one that is damaged or newer."""
        with _connected(self.path / DATABASE) as database:
            database.execute("BEGIN")
            if self._verified_version(database) == COORDINATOR_VERSION:
                return
            database.commit()
            database.execute("BEGIN IMMEDIATE")
            if self._verified_version(database) < COORDINATOR_VERSION:  # unless another process just did it
                upgrade_coordinator(database)
                _store_checksum(database)

    def _verified_version(self, database: sqlite3.Connection) -> int:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        require_version(version, COORDINATOR_VERSION, self.path)
        if has_checksum(version):
            stored = database.execute("SELECT sha256 FROM checksum").fetchone()
            if stored != (_checksum(database),):
                raise sqlite3.DatabaseError("it is damaged, or was changed by hand")
        return version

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
        write_atomically(self.certificate, _issued(Authority.load(self.path), hosts), private=True)
        with self.database() as database:
            database.execute("UPDATE settings SET hosts = ?", (json.dumps(hosts),))
        self.events.add("certificate", hosts=hosts, until=self.expiry().isoformat())

    def renew_if_due(self) -> None:
        """Renew a certificate that is in its last month."""
        if (self.expiry() - datetime.now(UTC)).days < _RENEW_DAYS_BEFORE:
            self.renew()


def _checksum(database: sqlite3.Connection) -> str:
    """Hash every table. SQLite has no checksum of its own, and these are small."""
    tables = ("settings", "sites", "studies", "invitations")
    return sha256(ascii([database.execute(f"SELECT * FROM {table}").fetchall() for table in tables]).encode())


def _store_checksum(database: sqlite3.Connection) -> None:
    database.execute("REPLACE INTO checksum (rowid, sha256) VALUES (1, ?)", (_checksum(database),))


@contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a database that exists, and commit when the block ends well."""
    address = f"{path.absolute().as_uri()}?mode=rw"
    try:
        with closing(sqlite3.connect(address, _LOCK_WAIT_SECONDS, uri=True)) as database, database:
            yield database
    except sqlite3.Error as error:
        raise SottovoceError(
            f"{path}: cannot be used ({error}). Check the free space and the permissions, or put back a "
            "copy from a backup."
        ) from error


def _issued(authority: Authority, hosts: Sequence[str]) -> bytes:
    """Return a server's new certificate, followed by its key."""
    key = new_key()
    return authority.issue_server(key, hosts, days=CERTIFICATE_DAYS) + key


def create_coordinator(path: Path, hosts: Sequence[str], port: int) -> CoordinatorFolder:
    """Make a new folder, for a gateway that sites reach by these names and on this port."""
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise SottovoceError(f"{path}: already exists. Choose a new folder with --server.")
    authority = Authority.create("Sottovoce coordinator")
    _issued(authority, hosts)  # a faulty name is refused before anything is written
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o700)
    authority.save(path)
    write_atomically(path / DATABASE, b"", private=True)
    with _connected(path / DATABASE) as database:
        database.execute("BEGIN")
        for statement in _TABLES:
            database.execute(statement)
        InvitationBook(database)
        database.execute("INSERT INTO settings VALUES (?, ?)", (json.dumps(list(hosts)), port))
        _store_checksum(database)
    folder = CoordinatorFolder(path)
    folder.renew()
    return folder
