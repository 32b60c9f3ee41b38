"""Who counts as one person at a site, and in which group they stay, however the manifest is edited."""

import shutil
import unicodedata

import numpy as np
import pytest

from sottovoce.client import people
from sottovoce.client.peers import set_rules
from sottovoce.client.register import Register
from sottovoce.corpora.synthetic.folders import write_wav
from tests.support.clinic import PEOPLE, renamed, without_zeros


def units(counts):
    return counts["training"] + counts["held_out"]


def add_to_policy(clinic, line):
    policy = clinic.path / "policy.yaml"
    policy.write_text(policy.read_text().replace("distinct_ids: []", line))


def one_of_each_group(clinic, **how):
    placement = clinic.placement(**how)
    return placement.training[0].id, placement.held_out[0].id


def test_the_command_counts_units_and_names_those_who_are_merged_or_unusable(clinic):
    lost = {"path": "lost.wav", "participant": "lost"}
    clinic.save([*clinic.rows, *renamed(clinic.rows_of("001"), {"001": "sub-001"}), lost])
    clinic.run("withdraw", "002", "--corpus", clinic.manifest)
    counts = clinic.people()
    assert (units(counts), counts["withdrawn"], counts["unusable"]) == (PEOPLE - 1, 1, 1)
    assert counts["merged"] == [["001", "sub-001"]]
    text = clinic.run("people")  # it remembers the corpus
    assert "'001' and 'sub-001' count as one person" in text and "'lost' has no recording" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("X7", "sub-X7"),
        ("X7", "SUB-x007"),
        ("0077", "77.0"),
        ("77", "'077"),
        ("1077", "1,077"),
        ("X 7", "X\xa07"),
        ("X7", "\uff38\uff17"),  # full width
        ("Zoë", unicodedata.normalize("NFD", "ZOË")),
    ],
)
def test_ids_that_look_alike_are_one_person(clinic, first, second):
    clinic.save(renamed(clinic.rows, {"001": first, "002": second}))
    counts = clinic.people()
    assert (units(counts), len(counts["merged"])) == (PEOPLE - 1, 1)


@pytest.mark.parametrize(
    ("ours", "theirs", "is_merged"),
    [
        ({}, {}, True),
        ({}, {"start": 1, "end": 2}, True),
        ({"start": 0, "end": 2}, {"start": 0.5, "end": 2.5}, True),
        ({"start": 0, "end": 2}, {"start": 1.9, "end": 4}, False),  # two speakers' turns
        ({"channel": 1}, {"channel": 2}, False),
    ],
)
def test_unlike_ids_are_one_person_if_they_share_speech_under_any_file_name(clinic, ours, theirs, is_merged):
    write_wav(clinic.manifest.with_name("a.wav"), np.random.default_rng(0).uniform(-0.5, 0.5, 64_000))
    shutil.copy("a.wav", "b.wav")
    shared = [
        {"path": "a.wav", "participant": "001"} | ours,
        {"path": "b.wav", "participant": "002"} | theirs,
    ]
    clinic.save(clinic.rows + shared)
    assert clinic.people()["merged"] == ([["001", "002"]] if is_merged else [])


def test_a_silent_or_empty_placeholder_joins_nobody(clinic):
    write_wav(clinic.manifest.with_name("silent.wav"), np.zeros(1600))
    clinic.manifest.with_name("empty.wav").touch()
    rows = [
        {"path": name, "participant": id_} for name in ("silent.wav", "empty.wav") for id_ in ("001", "002")
    ]
    clinic.save(clinic.rows + rows)
    assert clinic.people()["merged"] == []


def test_the_operator_can_confirm_that_merged_ids_are_different_people(clinic):
    clinic.save(renamed(clinic.rows, {"001": "0077", "002": "77"}))
    before = clinic.groups(for_study=True)
    add_to_policy(clinic, "distinct_ids: [0077, 77]")  # a YAML reader would make 63 of the first
    counts = clinic.people()
    assert (units(counts), counts["merged"], clinic.groups()) == (PEOPLE, [], before)


def test_a_code_that_confirmed_ids_in_release_0_2_becomes_a_list(clinic):
    clinic.save(renamed(clinic.rows, {"001": "0077", "002": "77"}))
    code = clinic.folder.pseudonyms.of_spelling(ascii((("0077", "77"),)))[:12]
    set_rules(clinic.folder, confirmed_ids=code)
    assert clinic.people()["merged"] == []
    policy = clinic.folder.policy()
    assert (policy.confirmed_ids, policy.distinct_ids) == (None, ("0077", "77"))


RESPELLINGS = {
    "zeros lost": without_zeros,
    "a decimal": lambda id_: f"{int(id_)}.0",
    "a BIDS prefix": lambda id_: f"sub-{id_}",
    "scientific notation": lambda id_: f"{int(id_):.2E}",
    "a date": lambda id_: f"Jan-{int(id_) + 40}",
    "new pseudonyms": lambda id_: f"patient {100 - int(id_)}",
}


@pytest.mark.slow
@pytest.mark.parametrize("respelling", RESPELLINGS)
def test_a_respelling_moves_nobody_to_the_other_group(clinic, respelling):
    before = clinic.groups()
    clinic.save(renamed(clinic.rows, RESPELLINGS[respelling]))
    assert clinic.groups() == before


def test_without_the_register_new_pseudonyms_would_move_people(clinic, monkeypatch):
    before = clinic.groups()
    monkeypatch.setattr(Register, "records_of", lambda *_: [])
    clinic.save(renamed(clinic.rows, RESPELLINGS["new pseudonyms"]))
    assert clinic.groups() != before


def test_adding_and_removing_people_moves_nobody_else(clinic):
    clinic.save(clinic.rows[20:])
    some = clinic.groups()
    clinic.save(clinic.rows[::-1])
    assert some.items() < clinic.groups().items()


def test_a_person_whose_rows_get_two_unlike_ids_in_mid_study_stays_one_unit(clinic):
    before = clinic.groups(for_study=True)
    first, *others = clinic.rows
    clinic.save([first | {"participant": "other"}, *others])
    assert clinic.people()["merged"] == [["001", "other"]]
    assert clinic.groups(for_study=True) == before


def test_ids_that_a_study_used_as_one_person_stay_one_when_the_shared_row_is_deleted(clinic):
    clinic.save([*clinic.rows, clinic.rows[0] | {"participant": "002"}])
    before = clinic.groups(for_study=True)
    clinic.save(clinic.rows)
    assert clinic.people()["merged"] == [["001", "002"]] and clinic.groups() == before


@pytest.mark.parametrize("was_read", [False, True])
def test_a_mistake_that_is_corrected_before_any_study_uses_it_leaves_no_trace(clinic, was_read):
    if was_read:
        clinic.people()
    instructions = [clinic.rows[0] | {"participant": row["participant"]} for row in clinic.rows[::2]]
    clinic.save(clinic.rows + instructions)
    assert units(clinic.people()) == 1
    clinic.save(clinic.rows)
    counts = clinic.people()
    assert (units(counts), counts["merged"]) == (PEOPLE, []) and counts["held_out"] > 0 < counts["training"]


def test_someone_found_in_both_groups_before_any_study_trains(clinic):
    trained, held_out = one_of_each_group(clinic)
    clinic.save([*clinic.rows, clinic.rows_of(trained)[0] | {"participant": held_out}])
    assert min(trained, held_out) in clinic.ids_in("training", for_study=True)
    clinic.save(clinic.rows_of(held_out))
    assert clinic.ids_in("training") == [held_out]


@pytest.mark.parametrize("is_guarded", [True, False])
def test_someone_found_in_both_groups_in_mid_study_is_in_neither(clinic, monkeypatch, is_guarded):
    trained, held_out = one_of_each_group(clinic, for_study=True)
    before = clinic.groups()
    if not is_guarded:
        monkeypatch.setattr(people, "_group", lambda folder, identity, state: identity.records[0].group)
    clinic.save(renamed(clinic.rows, {held_out: trained}))
    assert (clinic.ids_in("in_both_groups", for_study=True) == [trained]) == is_guarded
    clinic.save(clinic.rows)
    assert (clinic.groups() == before) == is_guarded


def test_ids_that_a_spreadsheet_made_equal_come_apart_when_they_are_restored(clinic):
    leaver, *others = clinic.ids_in("training", for_study=True)[:3]
    clinic.run("withdraw", leaver)
    before = clinic.groups()
    clinic.save(renamed(clinic.rows, dict.fromkeys([leaver, *others], "1.23457E+15")))
    assert clinic.ids_in("withdrawn", for_study=True) == ["1.23457E+15"]
    clinic.save(clinic.rows)
    assert clinic.groups() == before and clinic.people()["merged"] == []


def test_the_register_holds_no_id(clinic):
    clinic.save(renamed(clinic.rows, {"001": "patient-0042"}))
    clinic.run("withdraw", "patient-0042", "--corpus", clinic.manifest)
    for file in (clinic.path / "register.json", clinic.folder.ledger.path, clinic.folder.ledger.mark.path):
        assert b"patient" not in file.read_bytes() and file.stat().st_mode & 0o077 == 0
