"""``site recover`` may overstate what was spent. It never understates it, and keeps every withdrawal."""

import shutil
from pathlib import Path

import pytest

from sottovoce.client import recovery
from sottovoce.client.connection import site_events
from sottovoce.client.decisions import Decisions
from sottovoce.client.eligibility import refuse_if_not_allowed
from sottovoce.privacy.ledger import OverBudgetError
from sottovoce.strategies.plan import plan_of
from tests.support.clinic import renamed
from tests.support.offers import STUDY, connect, offer_of
from tests.support.studies import quick_study

FILES = {"ledger": "site/ledger.sqlite", "register": "site/register.json", "mark": "state/marks/*.json"}
FIRST_PART = plan_of(STUDY)[0]


def pay_for_a_round(folder, request):
    folder.ledger.charge(
        request, *FIRST_PART.charges, planned=FIRST_PART.release.steps, cap=folder.policy().cap
    )


@pytest.fixture
def groups(clinic):
    """Take the clinic to the middle of a study, after a backup and a withdrawal. Return its groups."""
    connect(clinic.folder)
    site_events(clinic.path).add("joined")
    clinic.people()
    shutil.copytree("site", "backup")
    Decisions(clinic.path).record(offer_of(), approved=True)
    clinic.placement(for_study=True)
    pay_for_a_round(clinic.folder, "first")
    clinic.run("withdraw", "002")
    return clinic.groups()


def lose(*names):
    for name in names:
        (path,) = Path().glob(FILES[name])
        path.unlink()


def epsilons(clinic):
    return [round(total["epsilon"], 2) for total in clinic.ledger()["total"].values()]


@pytest.mark.slow
@pytest.mark.parametrize("lost", [["ledger"], ["mark"], ["ledger", "mark"]], ids=" and ".join)
def test_an_approved_study_is_charged_in_full_and_groups_and_withdrawals_are_kept(clinic, groups, lost):
    key = clinic.run("key")
    lose(*lost)
    assert "sottovoce site recover" in clinic.refusal("ledger")
    clinic.run("recover")
    assert epsilons(clinic) == [3, 3] and clinic.run("key") != key
    clinic.save(renamed(clinic.rows, lambda id_: f"patient {id_}"))
    assert clinic.groups() == groups
    with pytest.raises(OverBudgetError):
        pay_for_a_round(clinic.folder, "first")
    refuse_if_not_allowed(clinic.folder, quick_study(name="the next"))
    assert "nothing to recover" in clinic.refusal("recover")


def test_without_the_approvals_a_recovery_would_forget_what_the_lost_files_held(clinic, groups, monkeypatch):
    pay_for_a_round(clinic.folder, "after the register was last written")
    (spent, _) = epsilons(clinic)
    lose("ledger", "mark")
    monkeypatch.setattr(recovery, "charges_of", lambda study: {})
    clinic.run("recover")
    assert epsilons(clinic)[0] < spent


def test_a_restored_backup_gets_back_what_happened_since_from_the_mark(clinic, groups):
    spent = epsilons(clinic)
    shutil.rmtree("site")
    shutil.copytree("backup", "site")
    assert "is an older copy" in clinic.refusal("ledger")
    assert "kept for your auditors" in clinic.run("recover")
    assert (epsilons(clinic), clinic.groups()) == (spent, groups)


def test_a_study_that_was_approved_and_then_declined_is_charged_but_one_never_approved_is_not(clinic, groups):
    Decisions(clinic.path).record(offer_of(), approved=False)
    Decisions(clinic.path).record(offer_of(name="never"), approved=False)
    lose("ledger", "mark")
    assert "Charged in full: default." in clinic.run("recover")


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["lost", "damaged", "an older copy"])
def test_without_the_latest_register_nobody_is_placed_until_each_group_has_paid_for_both(
    clinic, groups, harm
):
    register = Path(FILES["register"])
    older = register.read_bytes()
    clinic.save(renamed(clinic.rows, {"001": "renamed"}))
    clinic.placement(for_study=True)
    register.unlink()
    if harm != "lost":
        register.write_bytes(older if harm == "an older copy" else older[:-9])
    assert "sottovoce site recover" in clinic.refusal("people", "--corpus", clinic.manifest)
    assert "each group is charged for both" in clinic.run("recover")
    training, held_out = epsilons(clinic)
    assert training == held_out > 4.3 and clinic.people()["withdrawn"] == 1


def test_with_nothing_but_the_approvals_the_operator_must_list_the_withdrawn(clinic, groups):
    lose("ledger", "mark", "register")
    assert "--withdrawn" in clinic.refusal("recover")
    Path("withdrawn.txt").write_text("2\r\n\r\n", encoding="utf-16")
    clinic.run("recover", "--withdrawn", "withdrawn.txt")
    assert min(epsilons(clinic)) > 4.3 and clinic.ids_in("withdrawn") == ["002"]


def test_a_listed_id_that_the_site_does_not_know_is_named(clinic, groups):
    lose("mark")
    Path("withdrawn.txt").write_text("3\nOO4\n")
    assert "no record of OO4." in clinic.run("recover", "--withdrawn", "withdrawn.txt")
    assert clinic.ids_in("withdrawn") == ["002", "003"]


def test_a_logged_approval_of_which_nothing_is_left_is_not_forgotten(clinic, groups):
    lose("ledger", "mark", "register")
    shutil.rmtree("site/studies")
    Path("nobody.txt").touch()
    assert "its cost is unknown" in clinic.refusal("recover", "--withdrawn", "nobody.txt")


def test_a_whole_folder_is_rebuilt_from_the_mark_and_a_policy(clinic, groups):
    (spent, _) = epsilons(clinic)
    shutil.rmtree("site")
    assert "sottovoce site recover" in clinic.refusal("init", "--cohort", "clinic", "--size", 20)
    assert "write it again" in clinic.refusal("recover")
    Path("site/policy.yaml").write_text("cohort: clinic\ndeclared_size: 20")
    clinic.run("recover")
    assert (epsilons(clinic), clinic.groups()) == ([spent, spent], groups)


def test_another_cohorts_files_are_not_mixed_in(clinic, groups):
    clinic.run("init", "--cohort", "other", "--size", 20, "--site", "other")
    shutil.copy("other/register.json", "site")
    assert "do not all belong to one ledger" in clinic.refusal("recover")
