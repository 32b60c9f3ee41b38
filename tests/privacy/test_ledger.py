import errno
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from sottovoce.errors import SottovoceError
from sottovoce.privacy.budget import Group
from sottovoce.privacy.chain import LedgerState, parse_event
from sottovoce.privacy.ledger import Ledger, LedgerError, OverBudgetError
from tests.support.ledgers import CAP, charge, new_ledger


def spend(ledger, request, step=None, planned=1000):
    return ledger.charge(request, step or charge(), planned=planned, cap=CAP)


def reopened(ledger):
    return Ledger(ledger.path, ledger.mark.folder)


def edit(ledger, *statements):
    with closing(sqlite3.connect(ledger.path)) as database, database:
        for statement in statements:
            database.execute(statement)


@pytest.fixture
def ledger(tmp_path):
    made = new_ledger(tmp_path)
    for number in range(3):
        made.store(spend(made, f"request {number}"), b"reply %d" % number)
    return made


def test_a_retry_gets_the_stored_reply_and_no_second_charge_even_after_a_restart(ledger):
    assert spend(reopened(ledger), "request 1").stored == b"reply 1"
    assert ledger.state().charges == {charge(): 3}


def test_a_request_that_was_charged_but_never_answered_is_charged_again(ledger):
    assert [spend(ledger, "lost").stored for _ in range(2)] == [None, None]
    assert reopened(ledger).state().charges == {charge(): 5}


def test_a_reply_that_has_made_way_is_charged_again(ledger):
    for number in range(3, 8):
        ledger.store(spend(ledger, f"request {number}"), b"later")
    assert (spend(ledger, "request 7").stored, spend(ledger, "request 0").stored) == (b"later", None)
    assert ledger.state().charges.total() == 9


def test_studies_compose_up_to_the_cap_and_a_refusal_costs_nothing(tmp_path):
    ledger = new_ledger(tmp_path)
    for name in "ab":
        spend(ledger, name, charge(1.0, study=name))
    with pytest.raises(OverBudgetError, match="lifetime epsilon of 8"):
        spend(reopened(ledger), "c", charge(1.0, study="c"))
    spend(ledger, "d", charge(1.0, study="d", group=Group.HELD_OUT))  # other people, with their own budget
    assert ledger.state().charges.total() == 3


def test_a_study_gets_no_more_than_its_plan_but_its_last_reply_can_still_be_fetched(ledger):
    with pytest.raises(OverBudgetError, match="all 3 releases"):
        spend(ledger, "a fourth", planned=3)
    assert spend(ledger, "request 2", planned=3).stored == b"reply 2"


def rewrite_the_whole_chain(ledger):
    state = LedgerState()
    entries = ledger.entries()
    with closing(sqlite3.connect(ledger.path)) as database, database:
        for old in entries:
            entry = state.next_entry(parse_event(old.event.replace("10.0", "99.0")), old.time, old.request)
            state.verify_and_apply([entry])
            database.execute("REPLACE INTO entries VALUES (?, ?, ?, ?, ?)", entry)


def overwrite(ledger, change):
    ledger.path.write_bytes(change(ledger.path.read_bytes()))


DAMAGE = {
    "missing": (lambda own: own.path.unlink(), "is missing"),
    "emptied": (lambda own: overwrite(own, lambda data: b""), "is damaged"),
    "cut short": (lambda own: overwrite(own, lambda data: data[:5000]), "is damaged"),
    "garbage": (lambda own: overwrite(own, lambda data: b"no database" * 500), "is damaged"),
    "one byte": (lambda own: overwrite(own, lambda data: data.replace(b"10.0", b"90.0", 1)), "altered"),
    "entry removed": (lambda own: edit(own, "DELETE FROM entries WHERE number = 3"), "entry 3 was altered"),
    "last removed": (lambda own: edit(own, "DELETE FROM entries WHERE number = 4"), "older copy"),
    "all removed": (lambda own: edit(own, "DELETE FROM entries"), "first entry"),
    "rehashed": (rewrite_the_whole_chain, "high-water mark"),
    "other key": (lambda own: edit(own, "UPDATE secret SET key = x'00'"), "key was altered"),
    "reply": (lambda own: edit(own, "UPDATE replies SET reply = x'00'"), "stored reply was altered"),
    "newer": (lambda own: edit(own, "PRAGMA user_version = 4"), "Upgrade"),
    "no mark": (lambda own: own.mark.path.unlink(), "mark of .* is missing or damaged"),
    "bad mark": (lambda own: own.mark.path.write_text("[]"), "mark of .* is missing or damaged"),
}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_missing_altered_or_corrupt_ledger_refuses(ledger, damage, restart):
    harm, message = DAMAGE[damage]
    harm(ledger)
    for _ in range(2):
        with pytest.raises(SottovoceError, match=message):
            spend(reopened(ledger) if restart else ledger, "request 2")
    assert ledger.path.exists() == (damage != "missing")


def test_a_restored_backup_is_refused_and_the_latest_copy_is_taken_back(ledger, tmp_path):
    old = shutil.copy(ledger.path, tmp_path / "old")
    spend(ledger, "since the backup")
    latest = shutil.copy(ledger.path, tmp_path / "latest")
    shutil.copy(old, ledger.path)
    with pytest.raises(LedgerError, match=r"ends at entry 4, .* reached entry 5"):
        spend(ledger, "again")
    shutil.copy(latest, ledger.path)
    assert spend(ledger, "again").number == 6


def test_a_copy_cannot_be_spent_beside_the_original(ledger, tmp_path):
    twin = Ledger(shutil.copy(ledger.path, tmp_path / "twin"), ledger.mark.folder)
    spend(ledger, "here")
    with pytest.raises(LedgerError, match="older copy"):
        spend(twin, "there")


def test_deleting_a_ledger_does_not_make_room_for_a_new_one(ledger, tmp_path):
    ledger.path.unlink()
    with pytest.raises(LedgerError, match="already has a ledger"):
        new_ledger(tmp_path, cohort="Clinic")


def test_a_charge_whose_mark_cannot_be_written_is_kept_but_gives_no_receipt(ledger, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(LedgerError, match="free space"):
        patch.setattr(os, "fsync", full)
        spend(ledger, "unmarked")
    assert spend(ledger, "next").number == 6


def test_the_ledger_and_its_mark_are_for_their_owner_alone(ledger):
    assert [path.stat().st_mode & 0o077 for path in (ledger.path, ledger.mark.path)] == [0, 0]


def test_a_withdrawal_lasts_and_cannot_be_seen_by_retrying(ledger):
    before = spend(ledger, "request 2").stored
    under_way = spend(ledger, "under way")
    assert [ledger.withdraw(["an alias"]), ledger.withdraw(["an alias"])] == [True, False]
    ledger.store(under_way, b"made with them")
    assert [spend(ledger, request).stored for request in ("request 2", "under way")] == [
        before,
        b"made with them",
    ]
    assert before is not None
    assert reopened(ledger).state().withdrawn == {"an alias"}
