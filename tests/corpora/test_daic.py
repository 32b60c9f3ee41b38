import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sottovoce.corpora.daic import PHQ8_ITEMS
from sottovoce.corpora.read import read_corpus
from sottovoce.errors import SottovoceError
from tests.support.audio import RATE, heard, quick, share_at, tone, write
from tests.support.corpora import FORMS, people, reasons, save

PARTICIPANT, ELLIE = 440, 2000
HEADER = ["start_time", "stop_time", "speaker", "value"]
SPLIT_HEADER = ["Participant_ID", "PHQ8_Binary", "PHQ8_Score", "Gender"]
HELLO = [[0, 1, "Participant", "hello"]]


def session(root, number, rows=HELLO, samples=None, seconds=1):
    samples = np.resize(tone(PARTICIPANT, 1, 2000), seconds * 2000) if samples is None else samples
    write(root / f"{number}_P/{number}_AUDIO.wav", samples, 2000 if len(samples) == seconds * 2000 else RATE)
    text = "\n".join("\t".join(map(str, row)) for row in [HEADER, *rows])
    (root / f"{number}_P/{number}_TRANSCRIPT.csv").write_text(text)


def spans(person):
    return [span for recording in person.recordings for span in recording.source.spans]


def split(root, name, rows, header=SPLIT_HEADER, form="plain"):
    save(root / f"{name}_split_Depression_AVEC2017.csv", [header, *rows], form)


def test_only_the_participants_tone_is_heard(tmp_path):
    rows = [[1, 2, "Participant", 'i said "no'], [], [3, 4, "participant", "NA"], [5, 6, "Participant", ""]]
    session(tmp_path, 451, rows, np.concatenate([tone(ELLIE), tone(PARTICIPANT)] * 3))
    [recording] = people(read_corpus(tmp_path))["451"].recordings
    samples = heard(recording.source)
    assert (len(samples), recording.transcript) == (3 * RATE, 'i said "no NA')
    assert share_at(samples, ELLIE) < 1e-6


def test_markers_scrubbed_rows_and_ellies_words_are_left_out(tmp_path):
    rows = [
        [0, 1, "Participant", "<synch>"],
        [1, 2, "Ellie", "do you have ptsd"],
        [2, 5, "Participant", "well <laughter> xxx yes"],
        [3, 3.5, "Ellie", "uh huh"],
        [6, 7, "Participant", "scrubbed_entry"],
    ]
    session(tmp_path, 300, rows, seconds=8)
    [person] = read_corpus(tmp_path).participants
    assert (spans(person), person.recordings[0].transcript) == ([(2, 3), (3.5, 5)], "well yes")


@pytest.mark.parametrize(
    ("number", "offset"), [(318, 34.319917), (321, 3.8379167), (341, 6.1892), (362, 16.8582)]
)
def test_known_offsets_are_added_and_can_be_switched_off(tmp_path, number, offset):
    session(tmp_path, number, seconds=40)
    cohort = read_corpus(tmp_path)
    assert spans(cohort.participants[0]) == [(offset, offset + 1)]
    assert f"Session {number}: {offset} s" in cohort.local_notes[0]
    assert spans(read_corpus(tmp_path, time_corrections=False).participants[0]) == [(0, 1)]


@pytest.mark.parametrize(("number", "start", "end"), [(373, 395, 428), (444, 286, 387)])
def test_interruptions_are_cut_from_the_turns_that_cross_them(tmp_path, number, start, end):
    times = [(start - 2, start + 2), (start + 5, start + 9), (end - 1, end + 1)]
    session(tmp_path, number, [[*pair, "Participant", "so"] for pair in times], seconds=430)
    assert spans(read_corpus(tmp_path).participants[0]) == [(start - 2, start), (end, end + 1)]


@quick
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(-1, 9), st.booleans()), max_size=12))
def test_what_is_kept_is_the_participants_time_less_ellies(tmp_path, drawn):
    drawn = [*drawn, (39, 1, True)]
    session(
        tmp_path,
        300,
        [[at, at + n, "Participant" if own else "Ellie", "so"] for at, n, own in drawn],
        seconds=40,
    )
    own, hers = (
        {s for at, n, who in drawn if who == side for s in range(at, at + n)} for side in (True, False)
    )
    found = spans(read_corpus(tmp_path).participants[0])
    assert {second for start, end in found for second in range(int(start), int(end))} == own - hers


@pytest.mark.parametrize("form", FORMS)
def test_labels_come_from_scores_and_splits_are_official(tmp_path, form):
    for number in (409, 319, 302, 303, 304):
        session(tmp_path, number)
    save(tmp_path / "304_P/304_TRANSCRIPT.csv", [HEADER, [0.25, 0.875, "Participant", "yes, café"]], form)
    if form == "xlsx":
        (tmp_path / "304_P/304_TRANSCRIPT.csv").unlink()
    items = [f"PHQ8_{item}" for item in PHQ8_ITEMS]
    rows = [[409, 0, 10, 1, 2, 2, *[1] * 6], [319, 1, 13, 0, 2, 1, None, *[1] * 5]]
    split(tmp_path, "train", rows, SPLIT_HEADER + items, form)
    split(tmp_path, "dev", [[302, 0, 9, 1]], form=form)
    split(tmp_path, "test", [[303, 0], [304, 1]], ["participant_ID", "Gender"], form)
    save(
        tmp_path / "full_test_split.csv", [["Participant_ID", "PHQ_Binary", "PHQ_Score"], [304, 1, 20]], form
    )
    cohort = read_corpus(tmp_path)
    assert {p.id: (p.recordings[0].depression, p.sex, p.split) for p in cohort.participants} == {
        "409": (1, "male", "train"),
        "319": (1, "female", "train"),
        "302": (0, "male", "test"),
        "303": (None, "female", "test"),
        "304": (1, "male", "test"),
    }
    assert spans(people(cohort)["304"]) == [(0.25, 0.875)]
    assert [note[:11] for note in cohort.local_notes] == ["Session 409"]
    assert cohort.layout == "daic-woz"
    assert "409" not in " ".join(cohort.warnings)


def test_a_metadata_twin_is_not_taken_for_the_transcript(tmp_path):
    session(tmp_path, 487)
    (tmp_path / "487_P/._487_TRANSCRIPT.csv").write_bytes(b"\0\5\x16\7\xff\xb0")
    cohort = read_corpus(tmp_path)
    assert (list(people(cohort)), cohort.skipped) == (["487"], ())


def test_a_faulty_session_costs_only_itself(tmp_path):
    for number in range(300, 305):
        session(tmp_path, number, [[0, 1, "Ellie", "hello"]] if number == 304 else HELLO)
    (tmp_path / "301_P/301_TRANSCRIPT.csv").unlink()
    (tmp_path / "302_P/302_TRANSCRIPT.csv").write_text("start_time\tstop_time\tvalue\n0\t1\thello")
    (tmp_path / "303_P/303_AUDIO.wav").write_bytes(b"")
    split(tmp_path, "train", [[305, 0, 0, 0]])
    cohort = read_corpus(tmp_path)
    assert list(people(cohort)) == ["300"]
    expected = [
        "no 301_TRANSCRIPT.csv",
        "no column 'speaker'",
        "empty",
        "no participant turn",
        "no 305_AUDIO",
    ]
    assert [text in skip.reason for text, skip in zip(expected, cohort.skipped, strict=True)] == [True] * 5


def test_a_person_in_two_splits_is_held_out_and_conflicting_rows_are_named(tmp_path):
    session(tmp_path, 300)
    split(tmp_path, "train", [[300, 0, 2, 0]])
    split(tmp_path, "dev", [[300, 1, 20, 0]])
    cohort = read_corpus(tmp_path)
    assert (cohort.participants[0].split, cohort.participants[0].recordings[0].depression) == ("test", None)
    assert "two splits" in cohort.warnings[0]
    assert reasons(cohort).count("AVEC2017.csv, line 2") == 2


def test_split_files_alone_say_to_unpack_the_sessions(tmp_path):
    split(tmp_path, "train", [[300, 0, 2, 0]])
    with pytest.raises(SottovoceError, match="Unpack"):
        read_corpus(tmp_path)


def extended(root, number, rows):
    write(root / f"data/{number}_P/{number}_AUDIO.wav", tone(PARTICIPANT, 50, 2000), 2000)
    save(
        root / f"data/{number}_P/{number}_Transcript.csv",
        [["Start_Time", "End_Time", "Text", "Confidence"], *rows],
    )


def test_e_daic_drops_impossible_rows_and_derives_its_labels(tmp_path):
    times = [(1, 2), (4, 3), (5, 5), (6, 8), (7, 9), (10, 900), (11, 12), (2, 13)]
    extended(tmp_path, 600, [[*pair, " yes, I do", 0.9] for pair in times])
    header = ["Participant_ID", "Gender", "PHQ_Binary", "PHQ_Score", "PCL-C (PTSD)", "PTSD Severity"]
    save(tmp_path / "labels/test_split.csv", [header, [600, "female ", 0, 12, 0, 20]])
    cohort = read_corpus(tmp_path)
    [person] = cohort.participants
    assert spans(person) == [(1, 2), (6, 8), (11, 12)]
    assert (cohort.layout, person.sex, person.split, person.recordings[0].depression) == (
        "e-daic",
        "female",
        "test",
        1,
    )
    assert "5 transcript rows dropped" in " ".join(cohort.local_notes)
    assert "interviewer's speech may remain" in " ".join(cohort.warnings)


def test_e_daic_prefers_a_transcript_with_speakers_and_offsets_only_that(tmp_path):
    extended(tmp_path, 321, [[5, 6, "anyone", 0.9]])
    save(tmp_path / "labels/train_split.csv", [["Participant_ID"], [321]])
    save(tmp_path / "Detailed_PHQ8_Labels.csv", [["Participant_ID", "PHQ_8Total"], [321, 10]])
    [person] = read_corpus(tmp_path).participants
    assert (spans(person), person.recordings[0].depression) == ([(5, 6)], 1)
    session(tmp_path.parent / "woz", 321)
    shutil.copy(tmp_path.parent / "woz/321_P/321_TRANSCRIPT.csv", tmp_path)
    assert spans(read_corpus(tmp_path).participants[0]) == [pytest.approx((3.8379167, 4.8379167))]
