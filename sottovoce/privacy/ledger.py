"""A cohort's lasting record of every release, in SQLite.

The order of steps is what makes it safe. Under one exclusive lock, the ledger verifies its chain, compares it
with the high-water mark, checks the budget, commits the charge and moves the mark. Only then may the caller
compute, and the caller stores the reply before sending it. So a crash or a full disk at any point can waste a
charge, but can never release anything without one.

Not covered: someone who can rewrite both the ledger and its mark, or who restores both together.

``ledger.sqlite`` has ``PRAGMA user_version`` 3. Its tables are:

- ``entries``: ``number`` from 1, ``time`` in UTC, ``request`` (half a SHA-256 of the round and half of one of
  its weights, or a masked round's whole context), ``event`` (JSON) and ``hash``. That is the SHA-256, in hex,
  of the previous hash (empty at first) and the other four, joined by newlines.
- ``replies``: ``number``, ``request``, ``study``, ``digest`` (the reply's SHA-256) and ``reply``
  (safetensors).
- ``secret``: ``key``, for pseudonyms and groups, and ``mask_key``, for secure aggregation. Each is 32 random
  bytes, and neither ever leaves the site's machine.

An event's ``kind`` is one of:

- ``opening``: ``cohort``, ``holdout``, ``renyi_order`` (``null`` for ``gaussian``), ``key_digest`` and
  ``canonical_ids``.
- ``charge``: ``study`` (its digest), ``name``, ``group``, ``part``, ``noise_multiplier``, ``sample_rate`` and
  ``seeded``. With shared noise, ``noise_multiplier`` is the site's least share, beside ``colluders`` and the
  sum's ``trusted_noise_multiplier``.
- ``withdrawal``: ``participant`` and ``aliases``, which are HMACs of the person's ids and recordings.
- ``register use``: the ``revision`` of ``register.json`` with which a study was prepared.
- ``key rotation``: the new ``public_key``.
- ``recovery``: the ``sources`` from which ``site recover`` rebuilt the entries before it.
"""

import hashlib
import os
import secrets
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from sottovoce.errors import SottovoceError
from sottovoce.privacy.budget import Cap, Charge, PrivacyFilter
from sottovoce.privacy.chain import (
    BrokenChainError,
    Entry,
    Event,
    KeyRotation,
    LedgerState,
    Opening,
    Recovery,
    RegisterUse,
    Withdrawal,
    parse_event,
)
from sottovoce.privacy.high_water_mark import HighWaterMark, Totals
from sottovoce.privacy.masks import public_key
from sottovoce.storage.files import PARTIAL_SUFFIX, flush
from sottovoce.storage.formats import require_version
from sottovoce.storage.migrations.ledger import upgrade_ledger

LEDGER_VERSION = 3
_LOCK_WAIT_SECONDS = 60
_REPLIES_KEPT = 4  # for each study
_RESTORE = (
    "Nothing can be released until the latest copy of the ledger is put back. "
    "If there is none, run sottovoce site recover."
)
_TABLES = (
    "CREATE TABLE entries (number INTEGER PRIMARY KEY, time TEXT, request TEXT, event TEXT, hash TEXT)",
    "CREATE TABLE replies (number INTEGER PRIMARY KEY, request TEXT, study TEXT, digest TEXT, reply BLOB)",
    "CREATE TABLE secret (key BLOB, mask_key BLOB)",
    f"PRAGMA user_version = {LEDGER_VERSION}",
)


class LedgerError(SottovoceError):
    """The ledger cannot be trusted or written, so nothing may be released."""


class OverBudgetError(Exception):
    """A charge would pass the cohort's cap or its study's plan."""


class ReplyLostError(Exception):
    """A round was charged before, and no reply to this request is stored."""


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """Permission to compute one release. If the request was answered before, ``stored`` is that reply."""

    number: int
    request: str
    study: str
    withdrawn: frozenset[str]
    stored: bytes | None = None


def new_totals(cohort: str, holdout: float, privacy_filter: PrivacyFilter) -> Totals:
    """Return the totals of a cohort that has spent nothing, with a new key."""
    key = secrets.token_bytes(32)
    opening = Opening(
        cohort=cohort,
        holdout=holdout,
        renyi_order=privacy_filter.order,
        key_digest=_digest(key),
        canonical_ids=True,
    )
    return Totals(opening, key, LedgerState())


def create_ledger(
    path: Path, marks: Path, *, cohort: str, holdout: float, privacy_filter: PrivacyFilter
) -> "Ledger":
    """Start the ledger of a cohort that has never had one."""
    mark = HighWaterMark(marks, cohort)
    if mark.path.exists():
        raise LedgerError(
            f"{mark.path}: the cohort {cohort} already has a ledger, and a second would forget what its "
            "people have spent. Use that one or, if it is lost, run sottovoce site recover. "
            "If these are other people, choose another name."
        )
    totals = new_totals(cohort, holdout, privacy_filter)
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    try:
        with _locked(path) as database:
            mark.write(_fill(database, totals, []))
    except LedgerError:
        path.unlink()
        raise
    return Ledger(path, marks)


def rebuild_ledger(path: Path, marks: Path, totals: Totals, sources: Sequence[str]) -> None:
    """Replace a ledger and its mark by ones that hold these totals, and a new masking key.

    The key is new because the rebuilt ledger does not know which rounds were masked under the old one.
    """
    events = [*totals.state.events().elements(), Recovery(sources=tuple(sources))]
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    os.close(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    with _locked(partial) as database:
        written = _fill(database, totals, events)
    path.with_name(f"{path.name}-journal").unlink(missing_ok=True)  # it belongs to the file being replaced
    partial.replace(path)
    flush(path.parent)
    HighWaterMark(marks, totals.opening.cohort).write(written)


def salvage_ledger(path: Path) -> Totals | None:
    """Return the totals of as many entries as can be verified, whatever the mark says."""
    totals = None
    with suppress(LedgerError), _locked(path) as database:
        totals = Totals(*_opening_of(database, path), LedgerState())
        totals.state.verify_and_apply(database.execute("SELECT * FROM entries ORDER BY number"))
    return totals


class Ledger:
    """An open ledger. It holds no file between calls, so any number of processes may share one."""

    def __init__(self, path: Path, marks: Path) -> None:
        self.path = path
        with _locked(path) as database:
            self.opening, self.key = _opening_of(database, path)
        self.privacy_filter = PrivacyFilter(self.opening.renyi_order)
        self.mark = HighWaterMark(marks, self.opening.cohort)
        self._state = LedgerState()
        self._last_signature: tuple[int, ...] = ()  # of the file, as this object last left it
        self.state()

    def state(self) -> LedgerState:
        """Return what the ledger adds up to now."""
        with self._verified():
            return replace(self._state, charges=Counter(self._state.charges))

    def totals(self) -> Totals:
        """Return all that a rebuilt ledger would need."""
        return Totals(self.opening, self.key, self.state())

    def entries(self) -> list[Entry]:
        """Return every entry, verified."""
        with self._verified() as database:
            return [Entry(*row) for row in database.execute("SELECT * FROM entries ORDER BY number")]

    def charge(self, request: str, *charges: Charge, planned: int, cap: Cap, once: str = "") -> Receipt:
        """Record one release for good, before it is computed, unless this request has a stored reply.

        Args:
            request: A hash of the request, under which its reply is stored.
            charges: What it costs each group of people in it.
            planned: How many such releases the study holds.
            once: If given, at most one request that starts with this text is ever charged.
        """
        with self._verified() as database:
            stored = self._stored_reply(database, request)
            if stored is None:
                if once and _was_charged(database, once):
                    raise ReplyLostError(
                        "this round was already charged, and no reply is stored for these weights"
                    )
                self._check_budget(charges, planned, cap)
                self._append(database, *charges, request=request)
            return Receipt(
                number=self._state.entries,
                request=request,
                study=charges[0].study,
                withdrawn=self._state.withdrawn,
                stored=stored,
            )

    def store(self, receipt: Receipt, reply: bytes) -> None:
        """Keep a noised reply for a retry, and delete the study's older replies."""
        with self._verified() as database:
            row = (receipt.number, receipt.request, receipt.study, _digest(reply), reply)
            database.execute("INSERT INTO replies VALUES (?, ?, ?, ?, ?)", row)
            database.execute(
                "DELETE FROM replies WHERE number IN "
                "(SELECT number FROM replies WHERE study = ? ORDER BY number DESC LIMIT -1 OFFSET ?)",
                (receipt.study, _REPLIES_KEPT),
            )
            database.execute("COMMIT")

    def withdraw(self, ids: Sequence[str], recordings: Sequence[str] = ()) -> bool:
        """Record that the person with these aliases has left. Return whether they had not left before.

        Stored replies stay. They are released already, and a retry that changed would date the withdrawal.
        """
        with self._verified() as database:
            earlier = [
                withdrawal.participant
                for withdrawal in self._state.withdrawals
                if not {withdrawal.participant, *withdrawal.aliases}.isdisjoint(ids)
            ]
            aliases = dict.fromkeys([*ids, *recordings])
            new = tuple(alias for alias in aliases if alias not in self._state.withdrawn)
            if new:
                participant = earlier[0] if earlier else new[0]
                self._append(database, Withdrawal(participant=participant, aliases=new))
            return not earlier

    def note_register_use(self, revision: int) -> None:
        """Record that a study is about to use this revision of the site's register."""
        with self._verified() as database:
            self._append(database, RegisterUse(revision=revision))

    def mask_key(self) -> X25519PrivateKey:
        """Return the site's private key for secure aggregation."""
        with self._verified() as database:
            (key,) = database.execute("SELECT mask_key FROM secret").fetchone()
            if not (isinstance(key, bytes) and len(key) == 32):
                raise BrokenChainError("its masking key was altered")
            return X25519PrivateKey.from_private_bytes(key)

    def rotate_mask_key(self) -> None:
        """Replace the key for secure aggregation, and erase the old one."""
        key = X25519PrivateKey.generate()
        with self._verified() as database:
            database.execute("PRAGMA secure_delete = ON")
            database.execute("UPDATE secret SET mask_key = ?", (key.private_bytes_raw(),))
            self._append(database, KeyRotation(public_key=public_key(key)))

    def _check_budget(self, charges: Sequence[Charge], planned: int, cap: Cap) -> None:
        spent = self._state.charges
        if any(spent[charge] >= planned for charge in charges):
            raise OverBudgetError(f"all {planned:,} releases of this part of the study have been made")
        reason = self.privacy_filter.refusal(spent, dict.fromkeys(charges, 1), cap)
        if reason:
            raise OverBudgetError(reason)

    def _append(self, database: sqlite3.Connection, *events: Event, request: str = "") -> None:
        for event in events:
            _insert(database, self._state, event, request)
        database.execute("COMMIT")
        self._move_mark()

    def _move_mark(self) -> None:
        self.mark.write(Totals(self.opening, self.key, self._state))

    def _stored_reply(self, database: sqlite3.Connection, request: str) -> bytes | None:
        query = "SELECT digest, reply FROM replies WHERE request = ? ORDER BY number"
        row = database.execute(query, (request,)).fetchone()
        if row is None:
            return None
        digest, reply = row
        if not isinstance(reply, bytes) or _digest(reply) != digest:
            raise BrokenChainError("a stored reply was altered")
        return reply

    @contextmanager
    def _verified(self) -> Iterator[sqlite3.Connection]:
        """Lock the ledger and verify its new entries, or all of them if anyone else has touched the file."""
        with _locked(self.path) as database:
            if self._last_signature != _signature(self.path):
                self._state = LedgerState()
                if _opening_of(database, self.path) != (self.opening, self.key):
                    raise BrokenChainError("another ledger has taken its place")
            self._last_signature = ()  # until this call has ended well
            query = "SELECT * FROM entries WHERE number > ? ORDER BY number"
            self._state.verify_and_apply(database.execute(query, (self._state.entries,)))
            self._compare_with_mark(database)
            try:
                yield database
            except (OverBudgetError, ReplyLostError):
                self._last_signature = _signature(self.path)
                raise
            self._last_signature = _signature(self.path)

    def _compare_with_mark(self, database: sqlite3.Connection) -> None:
        """Refuse a ledger that is behind its mark. It may be ahead, after a crash between the two writes."""
        mark = self.mark.read()
        if mark is None:
            raise LedgerError(
                f"{self.mark.path}: the high-water mark of {self.path} is missing or damaged, so an older "
                "copy cannot be told from the latest. Put the mark back, or set SOTTOVOCE_STATE to the "
                "folder that holds marks/. If it is lost, run sottovoce site recover."
            )
        row = database.execute("SELECT hash FROM entries WHERE number = ?", (mark.entries,)).fetchone()
        if row is None:
            raise LedgerError(
                f"{self.path}: is an older copy. It ends at entry {self._state.entries:,}, and this cohort "
                f"has reached entry {mark.entries:,}. {_RESTORE}"
            )
        if row[0] != mark.head:
            raise BrokenChainError("its entries are not those that its high-water mark was made from")
        if mark.totals is None:
            self._move_mark()


def _was_charged(database: sqlite3.Connection, prefix: str) -> bool:
    query = "SELECT 1 FROM entries WHERE substr(request, 1, ?) = ?"
    return database.execute(query, (len(prefix), prefix)).fetchone() is not None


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
        raise LedgerError(_explained(path, error)) from error


def _explained(path: Path, error: sqlite3.Error | OSError) -> str:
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
    """Return the first entry and the key, after upgrading a ledger of an older version."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    require_version(version, LEDGER_VERSION, path)
    row = database.execute("SELECT event, key FROM entries, secret WHERE number = 1").fetchone()
    event, key = row or (None, None)
    opening = parse_event(event) if row else None
    if not (isinstance(opening, Opening) and isinstance(key, bytes)):
        raise BrokenChainError("its first entry or its key is gone")
    if _digest(key) != opening.key_digest:
        raise BrokenChainError("its key was altered")
    if version < LEDGER_VERSION:
        upgrade_ledger(database)
        database.execute("COMMIT")
        database.execute("BEGIN EXCLUSIVE")
    return opening, key


def _fill(database: sqlite3.Connection, totals: Totals, events: Iterable[Event]) -> Totals:
    """Write the tables, the keys, the opening and these events to an empty database."""
    for statement in _TABLES:
        database.execute(statement)
    database.execute("INSERT INTO secret VALUES (?, ?)", (totals.key, secrets.token_bytes(32)))
    state = LedgerState()
    for event in (totals.opening, *events):
        _insert(database, state, event)
    database.execute("COMMIT")
    return replace(totals, state=state)


def _insert(database: sqlite3.Connection, state: LedgerState, event: Event, request: str = "") -> None:
    entry = state.next_entry(event, _now(), request)
    database.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", entry)
    state.verify_and_apply([entry])


def _signature(path: Path) -> tuple[int, ...]:
    """Return facts about a file that change whenever anything writes to it."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
