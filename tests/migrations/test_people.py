"""The people of a ledger that a release wrote, when their ids are respelt or the ledger is lost."""

import json

import pytest

from sottovoce.client.folder import SiteFolder
from sottovoce.client.shortfalls import read_people
from sottovoce.progress import SILENT
from tests.support.cli import sottovoce
from tests.support.clinic import groups_by_file, renamed
from tests.support.manifests import rows_of, write_rows
from tests.support.released import rig


@pytest.fixture(autouse=True)
def in_the_releases_folder(root, monkeypatch):
    monkeypatch.chdir(root)
    monkeypatch.setenv("SOTTOVOCE_STATE", str(root / "state"))


def respell(manifest):
    """Drop the zeros, the prefix and the capitals of each id."""
    rows = renamed(rows_of(manifest), lambda id_: id_.removeprefix("sub-").lstrip("0").lower())
    write_rows(manifest, rows)


def placement(root, site):
    folder = SiteFolder(root / site)
    return read_people(folder, folder.usual_spec(), root / f"corpus/{site}.csv", SILENT)


def groups_of(root, site):
    found = placement(root, site)
    return {one.id: group for group in ("training", "held_out") for one in getattr(found, group)}


def released_groups(facts, site):
    return {id_: group for id_, group in facts["groups"][site].items() if id_ not in facts["withdrawn"][site]}


@pytest.mark.parametrize(
    ("release", "was_read"), [(rig.FIRST, True), (rig.SECOND, True), (rig.SECOND, False)]
)
def test_once_a_corpus_has_been_read_a_respelling_moves_nobody(root, facts, was_read):
    """Without that reading somebody does move, which is why upgrading asks for it."""
    for site in facts["groups"]:
        assert groups_of(root, site) == released_groups(facts, site)
        before = groups_by_file(placement(root, site))
        if not was_read:
            (root / site / "register.json").unlink()
        respell(root / f"corpus/{site}.csv")
        assert (groups_by_file(placement(root, site)) == before) == was_read


def test_a_withdrawal_survives_a_respelling_that_came_before_the_upgrade(root, facts):
    for site in facts["groups"]:
        respell(root / f"corpus/{site}.csv")
        assert len(placement(root, site).withdrawn) == len(facts["withdrawn"][site])


def test_a_lost_mark_is_recovered_without_charging_a_released_study_twice(root, facts):
    before = json.loads(sottovoce("site", "ledger", "--site", "north", "--json").out)["studies"]
    SiteFolder(root / "north").ledger.mark.path.unlink()
    assert sottovoce("site", "recover", "--site", "north").status == 0
    after = json.loads(sottovoce("site", "ledger", "--site", "north", "--json").out)["studies"]
    finished = next(study for study in before if study["name"] == "finished")
    assert finished["training"] == next(one for one in after if one["name"] == "finished")["training"]
    assert groups_of(root, "north") == released_groups(facts, "north")


def test_a_released_mark_holds_no_withdrawals_so_they_must_be_listed(root, facts):
    (root / "north/ledger.sqlite").unlink()
    assert "--withdrawn" in sottovoce("site", "recover", "--site", "north").err
    (root / "withdrawn.txt").write_text("\n".join(facts["withdrawn"]["north"]))
    assert sottovoce("site", "recover", "--site", "north", "--withdrawn", "withdrawn.txt").status == 0
    totals = json.loads(sottovoce("site", "ledger", "--site", "north", "--json").out)["total"]
    released = facts["ledgers"]["north"]["total"]["training"]["epsilon"]
    assert min(total["epsilon"] for total in totals.values()) >= released
    assert [person.id for person in placement(root, "north").withdrawn] == facts["withdrawn"]["north"]
