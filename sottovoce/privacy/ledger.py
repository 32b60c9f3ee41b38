"""A cohort's lasting record of every release, in SQLite.

The order is what makes it safe. Under one exclusive lock: verify the chain, compare it with the mark, check
the budget, commit the charge, move the mark. Only then may the caller compute. It stores the reply before
sending it. So a crash or a full disk at any point can waste a charge, but never release without one.

Not covered: someone who can rewrite both the ledger and its mark, or who restores both together.

``ledger.sqlite`` has ``PRAGMA user_version`` 1 until the first charge that shares noise, and then 2, which
Sottovoce 0.1 cannot open. Its tables:

- ``entries``: ``number`` from 1, ``time`` in UTC, ``request`` (half a SHA-256 of the round and half of one of
  its weights, or a masked round's whole context), ``event`` (JSON) and ``hash``. That is the SHA-256, in hex,
  of the previous hash (empty at first) and the other four, joined by newlines.
- ``replies``: ``number``, ``request``, ``study``, ``digest`` (the reply's SHA-256) and ``reply``
  (safetensors).
- ``secret``: ``key``, 32 random bytes that are never exported.

An event's ``kind`` is one of:

- ``opening``: ``cohort``, ``holdout``, ``renyi_order`` (``null`` for ``gaussian``) and ``key_digest``.
- ``charge``: ``study`` (its digest), ``name``, ``group``, ``part``, ``noise_multiplier``, ``sample_rate`` and
  ``seeded``. With shared noise, ``noise_multiplier`` is the site's least share, beside ``colluders`` and the
  sum's ``trusted_noise_multiplier``.
- ``withdrawal``: ``participant``, an HMAC of the id.
"""

import hashlib
import hmac
import os
import secrets
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from sottovoce.errors import SottovoceError
from sottovoce.privacy.budget import Cap, Charge, Filter, Group
from sottovoce.privacy.chain import (
    LEDGER_VERSION,
    LOCAL_VERSION,
    Book,
    BrokenChainError,
    Entry,
    Event,
    Opening,
    Withdrawal,
    event_in,
)
from sottovoce.privacy.high_water_mark import HighWaterMark
from sottovoce.storage.formats import require_version

_LOCK_WAIT_SECONDS = 60
_REPLIES_KEPT = 4  # for each study
_RESTORE = "Nothing can be released until the latest copy of the ledger is put back."
_CHARGED = "SELECT 1 FROM entries WHERE substr(request, 1, ?) = ?"
_TABLES = (
    "CREATE TABLE entries (number INTEGER PRIMARY KEY, time TEXT, request TEXT, event TEXT, hash TEXT)",
    "CREATE TABLE replies (number INTEGER PRIMARY KEY, request TEXT, study TEXT, digest TEXT, reply BLOB)",
    "CREATE TABLE secret (key BLOB)",
    f"PRAGMA user_version = {LOCAL_VERSION}",
)


class LedgerError(SottovoceError):
    """The ledger cannot be trusted or written, so nothing may be released."""


class OverBudgetError(Exception):
    """A charge would pass the cohort's cap or its study's plan."""


class ReplyLostError(Exception):
    """A round was charged before, and no reply to this request is stored."""


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """Leave to compute one release or, if the request was answered before, that answer."""

    number: int
    request: str
    study: str
    withdrawn: frozenset[str]
    stored: bytes | None = None


def create_ledger(path: Path, marks: Path, *, cohort: str, holdout: float, meter: Filter) -> "Ledger":
    """Start a cohort's ledger. Nothing else ever creates one."""
    mark, key = HighWaterMark(marks, cohort), secrets.token_bytes(32)
    if mark.path.exists():
        raise LedgerError(
            f"{mark.path}: the cohort {cohort} already has a ledger, and a second would forget what its "
            "people have spent. Use that one. If these are other people, choose another name."
        )
    opening = Opening(cohort=cohort, holdout=holdout, renyi_order=meter.order, key_digest=_digest(key))
    entry = Book().following(opening, _now())
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    try:
        with _locked(path) as database:
            for statement in _TABLES:
                database.execute(statement)
            database.execute("INSERT INTO secret VALUES (?)", (key,))
            _commit(database, entry, mark)
    except LedgerError:
        path.unlink()
        raise
    return Ledger(path, marks)


class Ledger:
    """An open ledger. It holds no file between calls, so any number of processes may share one."""

    def __init__(self, path: Path, marks: Path) -> None:
        self.path = path
        with _locked(path) as database:
            self.opening, self._key = _opening_of(database, path)
        self.meter = Filter(self.opening.renyi_order)
        self.mark = HighWaterMark(marks, self.opening.cohort)
        self._book = Book()
        self._seen: tuple[int, ...] = ()  # the file, as this object last left it
        self.book()

    def book(self) -> Book:
        """Return what the ledger adds up to now."""
        with self._verified():
            return replace(self._book, tally=Counter(self._book.tally))

    def entries(self) -> list[Entry]:
        """Return every entry, verified."""
        with self._verified() as database:
            return [Entry(*row) for row in database.execute("SELECT * FROM entries ORDER BY number")]

    def charge(self, request: str, charge: Charge, *, planned: int, cap: Cap, once: str = "") -> Receipt:
        """Record one release for good, before it is computed, unless this request has a stored reply.

        ``planned`` is how many such releases the study holds. If ``once`` is given, at most one request that
        starts with it is ever charged.
        """
        with self._verified() as database:
            book, stored = self._book, self._stored(database, request)
            if stored is None:
                if once and database.execute(_CHARGED, (len(once), once)).fetchone():
                    raise ReplyLostError("it has paid for it, and has no reply for these weights")
                if book.tally[charge] >= planned:
                    raise OverBudgetError(
                        f"all {planned:,} releases of this part of the study have been made"
                    )
                if reason := self.meter.refusal(book.tally, {charge: 1}, cap):
                    raise OverBudgetError(reason)
                if charge.colluders:
                    database.execute(f"PRAGMA user_version = {LEDGER_VERSION}")
                self._append(database, charge, request)
            return Receipt(
                number=book.entries,
                request=request,
                study=charge.study,
                withdrawn=book.withdrawn,
                stored=stored,
            )

    def store(self, receipt: Receipt, reply: bytes) -> None:
        """Keep a noised reply for a retry. A study's older replies make way."""
        with self._verified() as database:
            row = (receipt.number, receipt.request, receipt.study, _digest(reply), reply)
            database.execute("INSERT INTO replies VALUES (?, ?, ?, ?, ?)", row)
            database.execute(
                "DELETE FROM replies WHERE number IN "
                "(SELECT number FROM replies WHERE study = ? ORDER BY number DESC LIMIT -1 OFFSET ?)",
                (receipt.study, _REPLIES_KEPT),
            )
            database.execute("COMMIT")

    def withdraw(self, participant: str) -> bool:
        """Record that someone has left, and say whether this is news.

        Stored replies stay. They are released already, and a retry that changed would date the withdrawal.
        """
        with self._verified() as database:
            if self.pseudonym(participant) in self._book.withdrawn:
                return False
            self._append(database, Withdrawal(participant=self.pseudonym(participant)))
            return True

    def pseudonym(self, participant: str) -> str:
        """Return the name that the ledger has for a participant's id."""
        return self._keyed("name", participant).hex()

    def group_of(self, participant: str) -> Group:
        """Return a participant's group. It never changes, and depends on nobody else."""
        draw = int.from_bytes(self._keyed("group", participant)[:6]) / 2**48
        return Group.HELD_OUT if draw < self.opening.holdout else Group.TRAINING

    def mask_key(self) -> X25519PrivateKey:
        """Return this ledger's key for secure aggregation. It comes from the secret that no other has."""
        return X25519PrivateKey.from_private_bytes(self._keyed("x25519", ""))

    def _keyed(self, purpose: str, participant: str) -> bytes:
        return hmac.digest(self._key, f"{purpose} {participant}".encode(errors="surrogatepass"), "sha256")

    def _append(self, database: sqlite3.Connection, event: Event, request: str = "") -> None:
        entry = self._book.following(event, _now(), request)
        _commit(database, entry, self.mark)
        self._book.read_on([entry])

    def _stored(self, database: sqlite3.Connection, request: str) -> bytes | None:
        row = database.execute(
            "SELECT digest, reply FROM replies WHERE request = ? ORDER BY number", (request,)
        ).fetchone()
        if row and not (isinstance(row[1], bytes) and _digest(row[1]) == row[0]):
            raise BrokenChainError("a stored reply was altered")
        return row[1] if row else None

    @contextmanager
    def _verified(self) -> Iterator[sqlite3.Connection]:
        """Lock the ledger and bring the book up to date: from the start, if anyone else touched the file."""
        with _locked(self.path) as database:
            if self._seen != _signature(self.path):
                self._book = Book()
                if _opening_of(database, self.path) != (self.opening, self._key):
                    raise BrokenChainError("another ledger has taken its place")
            self._seen = ()  # until this call has ended well
            query = "SELECT * FROM entries WHERE number > ? ORDER BY number"
            self._book.read_on(database.execute(query, (self._book.entries,)))
            self._compare_with_mark(database)
            try:
                yield database
            except (OverBudgetError, ReplyLostError):
                self._seen = _signature(self.path)
                raise
            self._seen = _signature(self.path)

    def _compare_with_mark(self, database: sqlite3.Connection) -> None:
        """The ledger may be ahead of its mark, after a crash between the two writes, but never behind."""
        marked = self.mark.read()
        if marked is None:
            raise LedgerError(
                f"{self.mark.path}: the high-water mark of {self.path} is missing or damaged, so an older "
                "copy cannot be told from the latest. Put the mark back, or set SOTTOVOCE_STATE to the "
                "folder that holds marks/."
            )
        row = database.execute("SELECT hash FROM entries WHERE number = ?", marked[:1]).fetchone()
        if row is None:
            raise LedgerError(
                f"{self.path}: is an older copy. It ends at entry {self._book.entries:,}, and this cohort "
                f"has reached entry {marked[0]:,}. {_RESTORE}"
            )
        if row[0] != marked[1]:
            raise BrokenChainError("its entries are not those that its high-water mark was made from")


@contextmanager
def _locked(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a transaction whose lock outlasts its commit, so that the mark is moved under it too."""
    if not path.is_file():
        raise LedgerError(
            f"{path}: is missing. {_RESTORE} For a cohort that never had one, run sottovoce site init."
        )
    try:
        address = f"{path.absolute().as_uri()}?mode=rw"
        with closing(
            sqlite3.connect(address, _LOCK_WAIT_SECONDS, isolation_level=None, uri=True)
        ) as database:
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute("PRAGMA fullfsync = ON")  # macOS flushes no further than the drive without it
            database.execute("BEGIN EXCLUSIVE")
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            yield database
    except BrokenChainError as error:
        raise LedgerError(f"{path}: cannot be trusted, since {error}. {_RESTORE}") from error
    except (sqlite3.Error, OSError) as error:
        raise LedgerError(_fault(path, error)) from error


def _fault(path: Path, error: sqlite3.Error | OSError) -> str:
    code = getattr(error, "sqlite_errorname", "")
    if code.startswith("SQLITE_BUSY"):
        return f"{path}: another process has held it for {_LOCK_WAIT_SECONDS} s. End that one, and try again."
    if isinstance(error, OSError) or any(word in code for word in ("FULL", "IOERR", "READONLY", "CANTOPEN")):
        return (
            f"{path}: it or its mark cannot be written ({error}), so nothing is released. "
            "Check the free space and the permissions. SOTTOVOCE_STATE names the folder for marks."
        )
    return f"{path}: is damaged, or is not a ledger ({error}). {_RESTORE}"


def _opening_of(database: sqlite3.Connection, path: Path) -> tuple[Opening, bytes]:
    require_version(database.execute("PRAGMA user_version").fetchone()[0], LEDGER_VERSION, path)
    row = database.execute("SELECT event, key FROM entries, secret WHERE number = 1").fetchone()
    opening = event_in(row[0]) if row else None
    if not (isinstance(opening, Opening) and isinstance(row[1], bytes)):
        raise BrokenChainError("its first entry or its key is gone")
    if _digest(row[1]) != opening.key_digest:
        raise BrokenChainError("its key was altered")
    return opening, row[1]


def _commit(database: sqlite3.Connection, entry: Entry, mark: HighWaterMark) -> None:
    database.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", entry)
    database.execute("COMMIT")
    mark.write(entry.number, entry.hash)


def _signature(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
