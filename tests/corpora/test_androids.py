import json
import re
import shutil
from itertools import zip_longest

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.survey import survey
from tests.support.audio import RATE, heard, quick, share_at, tone, write
from tests.support.corpora import FORMS, reasons, save

PARTICIPANT, INTERVIEWER = 440, 2000
STEM = "07_PF40_3"


def reading(root, stem):
    return write(
        root / f"Reading-Task/audio/{'PT' if '_P' in stem else 'HC'}/{stem}.wav", tone(PARTICIPANT, 0.2)
    )


def interview(root, stem=STEM):
    turns = [tone(INTERVIEWER), tone(PARTICIPANT, 1.5)] * 2
    write(root / f"Interview-Task/audio/PT/{stem}.wav", np.concatenate(turns))


def fold_rows(read, talk):
    def columns(folds):
        return [[f"fold{n}", *(f"'{stem}'" for stem, fold in folds if fold == n)] for n in range(1, 6)]

    return [["Read", *[None] * 6, "Interview"], *zip_longest(*columns(read), [], [], *columns(talk))]


def test_both_tasks_are_read_with_clips_in_numeric_order(tmp_path):
    root = tmp_path / "Androids-Corpus/Androids-Corpus"
    interview(root)
    clips = [
        write(root / f"Interview-Task/audio_clip/{STEM}/{STEM}_{k}.wav", tone(440, 0.2)) for k in (1, 2, 10)
    ]
    read = reading(root, STEM)
    write(root / "Reading-Task/HC/07_CM61_X.wav", tone(440))  # the same number, and no audio/ level
    (root / "Reading-Task/audio/PT/._99_PF40_3.wav").write_bytes(b"\0\5\x16\7")
    write(tmp_path / "__MACOSX/Reading-Task/audio/PT/98_PF40_3.wav", tone(440))
    cohort = read_corpus(tmp_path)
    patient, control = sorted(cohort.participants, key=lambda person: person.age)
    assert [(r.source.path, r.depression) for r in patient.recordings] == [
        (path, 1) for path in (read, *clips)
    ]
    assert (patient.sex, patient.age, control.sex, control.age) == ("female", 40, "male", 61)
    assert (cohort.layout, control.recordings[0].depression, cohort.skipped) == ("androids", 0, ())


@pytest.mark.parametrize("form", FORMS)
def test_turn_times_leave_the_interviewer_out_and_folds_are_read(tmp_path, form):
    interview(tmp_path)
    save(tmp_path / "interview_timedata.csv", [[STEM, 1.0, 2.5, 3.5, 5.0, None, None]], form)
    save(tmp_path / "fold-lists.csv", fold_rows([(STEM, 2)], [(STEM, 4)]), form)
    [person] = read_corpus(tmp_path).participants
    samples = np.concatenate([heard(recording.source) for recording in person.recordings])
    assert (len(samples), person.fold) == (3 * RATE, 4)
    assert share_at(samples, INTERVIEWER) < 1e-4


@pytest.mark.parametrize(
    ("times", "reason"), [([], "interviewer cannot be left out"), ([[STEM, 1, 2, 3]], "line 1: .*pairs")]
)
def test_a_whole_interview_is_never_used(tmp_path, times, reason):
    interview(tmp_path)
    path = reading(tmp_path, STEM)
    save(tmp_path / "interview_timedata.csv", times)
    cohort = read_corpus(tmp_path)
    assert [r.source.path for r in cohort.participants[0].recordings] == [path]
    assert re.search(reason, reasons(cohort))


@quick
@given(
    st.lists(
        st.tuples(st.sampled_from("PC"), st.integers(1, 5), st.none() | st.integers(1, 5)),
        min_size=1,
        max_size=6,
    )
)
def test_each_person_has_one_fold_the_interviews_where_there_is_one(tmp_path, drawn):
    root = tmp_path / "corpus"
    shutil.rmtree(root, ignore_errors=True)
    stems = {f"{n + 1:02}_{group}M{20 + n}_x": (read, talk) for n, (group, read, talk) in enumerate(drawn)}
    for stem in stems:
        reading(root, stem)
    rows = fold_rows(*([(stem, folds[task]) for stem, folds in stems.items()] for task in (0, 1)))
    save(root / "fold-list.csv", rows, "bom")
    found = sorted(read_corpus(root).participants, key=lambda person: person.age)
    assert [(p.fold, p.split == "test", p.recordings[0].depression) for p in found] == [
        (talk or read, (talk or read) == 1, int(group == "P")) for group, read, talk in drawn
    ]


def test_no_id_or_message_shows_a_diagnosis(tmp_path):
    interview(tmp_path)
    interview(tmp_path, "09_PM33_1")
    reading(tmp_path, STEM)
    reading(tmp_path, "08_CF22_1")  # the same audio, so it is named as a duplicate
    reading(tmp_path, "05_CM50_2").write_bytes(b"")
    save(tmp_path / "interview_timedata.csv", [[STEM, "09_PM33_1", 2]])
    save(tmp_path / "fold-lists.csv", fold_rows([(STEM, 1), (STEM, 2), ("44_PF30_1", 1)], []))
    cohort = read_corpus(tmp_path)
    found = survey([cohort])
    names = [(person.id, recording.name) for person in cohort.participants for recording in person.recordings]
    assert (len(found["skipped"]), sum("Same audio" in note for note in found["notes"])) == (4, 1)
    assert any("two splits" in warning for warning in found["warnings"])
    assert not re.search(r"\d_[PC]|[PC][MF]\d\d|\b(PT|HC)\b", json.dumps([found, names]))
