"""A withdrawal either takes effect for good, or is refused."""

import unicodedata

import pytest

from sottovoce.client import adapt, people
from sottovoce.client.peers import set_rules
from sottovoce.client.withdrawal import without_withdrawn
from sottovoce.corpora.read import read_corpus
from sottovoce.errors import SottovoceError
from sottovoce.progress import SILENT
from tests.support.cli import sottovoce
from tests.support.clinic import PEOPLE, renamed, without_zeros
from tests.support.paths import ROOT


def withdrawn_files(clinic):
    return sorted(name for name, group in clinic.groups().items() if group == "withdrawn")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("listed", "typed"),
    [
        ("P0042", "p0042"),
        ("P0042", " P42 "),
        ("sub-P42", "P42"),
        ("Zoë", unicodedata.normalize("NFD", "Zoë")),
        (unicodedata.normalize("NFD", "Zoë"), "ZOË"),
    ],
)
def test_an_id_may_be_typed_in_any_usual_spelling(clinic, listed, typed):
    clinic.save(renamed(clinic.rows, {"002": listed}))
    clinic.people()
    assert "is now withdrawn" in clinic.run("withdraw", typed)
    assert withdrawn_files(clinic) == ["2-1.wav", "2-2.wav"]


@pytest.mark.slow
@pytest.mark.parametrize("typed", ["041", "OO2", ""])
def test_an_unknown_id_is_refused(clinic, typed):
    assert "Give the site's corpus with --corpus" in clinic.refusal("withdraw", typed)
    clinic.people()
    assert "add --files-gone" in clinic.refusal("withdraw", typed)
    assert clinic.ledger()["withdrawn"] == 0


def test_an_id_that_could_be_either_of_two_people_is_refused(clinic):
    clinic.save(renamed(clinic.rows, {"001": "0077", "002": "77"}))
    set_rules(clinic.folder, distinct_ids=("0077", "77"))
    assert "could be" in clinic.refusal("withdraw", "077", "--corpus", clinic.manifest)
    clinic.run("withdraw", "77")
    assert withdrawn_files(clinic) == ["2-1.wav", "2-2.wav"]


@pytest.mark.parametrize("was_read", [False, True])
def test_someone_whose_rows_are_gone_stays_out_if_they_come_back(clinic, was_read):
    if was_read:
        clinic.people()
    clinic.save(clinic.rows[2:])
    flags = () if was_read else ("--files-gone",)
    clinic.run("withdraw", "001", "--corpus", clinic.manifest, *flags)
    clinic.save(renamed(clinic.rows, without_zeros))
    assert withdrawn_files(clinic) == ["1-1.wav", "1-2.wav"]


@pytest.mark.slow
@pytest.mark.parametrize("respell", [without_zeros, lambda id_: f"patient {id_}"])
@pytest.mark.parametrize("order", ["withdraw, then save", "save, then the old id", "save, then the new id"])
def test_a_withdrawal_survives_a_respelling_before_or_after_it(clinic, respell, order):
    clinic.people()
    if order == "withdraw, then save":
        clinic.run("withdraw", "002")
    clinic.save(renamed(clinic.rows, respell))
    if order != "withdraw, then save":
        clinic.run("withdraw", "002" if "old" in order else respell("002"))
    assert withdrawn_files(clinic) == ["2-1.wav", "2-2.wav"]
    assert "was already withdrawn" in clinic.run("withdraw", respell("002"))
    assert clinic.ledger()["withdrawn"] == 1


def test_a_site_that_matched_only_the_spelling_would_bring_them_back(clinic, monkeypatch):
    clinic.run("withdraw", "002", "--corpus", clinic.manifest)
    monkeypatch.setattr(
        people, "_has_withdrawn", lambda identity, aliases, state: aliases.ids[0] in state.withdrawn
    )
    clinic.save(renamed(clinic.rows, without_zeros))
    assert withdrawn_files(clinic) == []


def test_a_withdrawal_covers_every_id_of_a_person(clinic):
    clinic.save([*clinic.rows, clinic.rows[0] | {"participant": "002"}])
    assert "001, also listed as 002 is now" in clinic.run("withdraw", "002", "--corpus", clinic.manifest)
    clinic.save(renamed(clinic.rows[:2], {"001": "new"}))
    assert withdrawn_files(clinic) == ["1-1.wav", "1-2.wav"]


def test_a_manifest_that_cannot_be_read_does_not_stand_in_the_way(clinic):
    clinic.people()
    clinic.manifest.write_bytes(b"\0" * 100)
    assert "is now withdrawn" in clinic.run("withdraw", "2")


def remaining(manifest):
    (cohort,) = without_withdrawn([read_corpus(manifest)], SILENT)
    return len(cohort.participants)


def test_other_work_on_the_machine_knows_the_withdrawn_by_their_recordings(clinic):
    clinic.run("withdraw", "002", "--corpus", clinic.manifest)
    clinic.save(renamed(clinic.rows, lambda id_: f"patient {id_}"))
    assert remaining(clinic.manifest) == PEOPLE - 1
    clinic.save(renamed(clinic.rows[4:], {"003": "002"}))  # another corpus, with someone else under that id
    assert remaining(clinic.manifest) == PEOPLE - 2


@pytest.mark.parametrize("withdrawal", [("--corpus", "manifest.csv"), ("--files-gone",)])
def test_adapt_leaves_out_the_withdrawn_without_being_told_of_the_site(clinic, monkeypatch, withdrawal):
    def stop_before_the_audio(cohorts, *_):
        raise SottovoceError(f"{len(cohorts[0].participants)} people")

    clinic.run("withdraw", "002", *withdrawal)
    monkeypatch.setattr(adapt, "with_speech", stop_before_the_audio)
    model = ROOT / "tests/migrations/0.1/run/model.sottovoce"
    for folder in (clinic.manifest.parent, clinic.path.absolute()):  # beside the site's folder, and elsewhere
        monkeypatch.chdir(folder)
        assert f"{PEOPLE - 1} people" in sottovoce("adapt", model, "--corpus", clinic.manifest).err
