import json
import pickle
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.decode import audio_files
from sottovoce.audio.features import extract, extract_many
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.sources import AudioFile
from sottovoce.corpora import spectrograms
from sottovoce.corpora.bridge2ai import BRIDGE2AI_SITE_SIZES, with_simulated_sites
from sottovoce.corpora.cohort import Cohort, Participant
from sottovoce.corpora.phenotype import PHQ8_ITEMS, PHQ_ANSWERS
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.spectrograms import SpectrogramRow
from sottovoce.corpora.synthetic.bridge2ai import released_spectrogram, write_spectrograms
from sottovoce.errors import SottovoceError, UnusableAudioError
from tests.support.audio import RATE, heard, quick, shared, speech, tone, write
from tests.support.corpora import FORMS, people, reasons, save

DEFAULT = FrontEnd()
PARQUET = "features/torchaudio_spectrogram.parquet"
SMALL = np.linspace(-60, 20, 201 * 20).reshape(201, 20).astype(np.float16)
PHQ_HEADER = ["participant_id", "phq_9_session_id", *PHQ8_ITEMS, "thoughts_death"]
AFFECT_HEADER = ["participant_id", "custom_affect_scale_session_id", "agitated"]


def release(folder, *visits, form="plain", **tables):
    write_spectrograms(folder / PARQUET, [(*visit, "rainbow-passage", SMALL) for visit in visits])
    for name, rows in tables.items():
        save(folder / f"phenotype/anywhere/{name}.tsv", rows, form)
    return read_corpus(folder)


def labels(cohort, name):
    return {(p.id, r.session): getattr(r, name) for p in cohort.participants for r in p.recordings}


def stored(path, cells, kind=None, column="spectrogram", task="rainbow-passage"):
    keys = {"participant_id": [f"{n:08x}" for n in range(len(cells))], "session_id": ["A"] * len(cells)}
    tensors = pa.array(cells, kind or pa.list_(pa.list_(pa.float32())))
    pq.write_table(pa.table(keys | {"task_name": [task] * len(cells), column: tensors}), path)
    return path


@pytest.mark.parametrize("form", FORMS)
def test_depression_is_of_a_visit_and_agitation_of_the_person(tmp_path, form):
    (tmp_path / "phq9.json").write_text(json.dumps({"no_interest": {"description": "flat"}}))
    cohort = release(
        tmp_path,
        ("000123", "AA"),
        ("000123", "BB"),
        form=form,
        phq9=[PHQ_HEADER, ["000123", "BB", *["Nearly every day"] * 9], ["000123", "AA", *["Not at all"] * 9]],
        custom_affect_scale=[AFFECT_HEADER, ["000123", "AA", 7.5], ["000123", "BB", None]],
    )
    assert labels(cohort, "depression") == {("000123", "aa"): 0, ("000123", "bb"): 1}
    assert labels(cohort, "agitation") == {("000123", "aa"): 3, ("000123", "bb"): 3}


@quick
@given(
    st.lists(st.sampled_from([0, 1, 1, 2, 3] * 4 + [None]), min_size=9, max_size=9),
    st.integers(0, 10),
    st.booleans(),
)
def test_phq8_leaves_out_the_ninth_item_and_a_blank_is_not_zero(tmp_path, items, rating, as_text):
    answers = [PHQ_ANSWERS[item] if as_text and item is not None else item for item in items]
    cohort = release(
        tmp_path,
        ("01", "1"),
        phq9=[PHQ_HEADER, ["01", "1", *answers]],
        custom_affect_scale=[AFFECT_HEADER, ["01", "1", float(rating)]],
    )
    [recording] = people(cohort)["01"].recordings
    assert recording.depression == (None if None in items[:8] else int(sum(items[:8]) >= 10))
    assert recording.agitation == pytest.approx(0.4 * rating)


def phq(person, visit, points):
    return [person, visit, *[points] * 9]


def test_conflicting_answers_name_their_rows_and_give_no_label(tmp_path):
    rows = [PHQ_HEADER, phq("1", "A", 0), phq("2", "A", 2), phq("1", "A", 3), phq("2", "A", 2)]
    cohort = release(tmp_path, ("1", "A"), ("2", "A"), phq9=rows)
    assert labels(cohort, "depression") == {("1", "a"): None, ("2", "a"): 1}
    assert "line 2 and" in reasons(cohort)
    assert "line 4:" in reasons(cohort)


def test_a_phq_answer_never_moves_to_another_visit(tmp_path):
    rows = [PHQ_HEADER, phq("1", None, 2), phq("2", None, 2), phq("3", "other", 2)]
    cohort = release(tmp_path, ("1", "A"), ("2", "A"), ("2", "B"), ("3", "A"), phq9=rows)
    assert list(labels(cohort, "depression").values()) == [1, None, None, None]
    assert any("2 PHQ-8 answers match no visit" in warning for warning in cohort.warnings)


def test_how_someone_generally_feels_is_one_label_a_person(tmp_path):
    rows = [AFFECT_HEADER, ["1", "A", 2], ["1", "B", 8], ["2", "other", 10]]
    cohort = release(tmp_path, ("1", "A"), ("1", "B"), ("1", "C"), ("2", "A"), custom_affect_scale=rows)
    assert list(labels(cohort, "agitation").values()) == [2, 2, 2, 4]
    assert any("one label a person" in warning for warning in cohort.warnings)


def test_an_unknown_answer_names_its_line(tmp_path):
    with pytest.raises(SottovoceError, match=r"phq9\.tsv, line 2: no_interest is 'Often'"):
        release(tmp_path, ("1", "A"), phq9=[PHQ_HEADER, ["1", "A", *["Often"] * 9]])


def test_sex_comes_from_either_column(tmp_path):
    rows = [
        ["participant_id", "sex_at_birth", "sex_assigned_at_birth", "age"],
        ["1", "Female", None, "54.0"],
        ["2", None, "Male", "90 and above"],
        ["3", "Male", "Prefer not to answer", 63],
        ["4", None, None, None],
    ]
    visits = [(str(n), "A") for n in range(1, 5)]
    found = [(p.sex, p.age) for p in release(tmp_path, *visits, demographics=rows).participants]
    assert found == [("female", 54), ("male", 90), ("male", 63), (None, None)]
    sparse_only = release(tmp_path, *visits, demographics=[[row[0], row[2]] for row in rows])
    assert [p.sex for p in sparse_only.participants] == [None, "male", None, None]


def test_the_sex_that_people_gave_comes_before_the_derived_one(tmp_path):
    header = ["participant_id", "sex_at_birth", "sex_assigned_at_birth"]
    rows = [header, ["1", "Male", "Female"], ["1", "Male", None], ["2", "Male", "Intersex"]]
    cohort = release(tmp_path, ("1", "A"), ("2", "A"), demographics=rows)
    assert [person.sex for person in cohort.participants] == ["female", None]


def test_release_2_has_one_wide_table_and_other_spellings(tmp_path):
    stored(
        tmp_path / "spectrograms.parquet", [SMALL.tolist()], column="spectrograms", task="Cinderella-Story"
    )
    save(
        tmp_path / "phenotype.tsv",
        [
            ["participant_id", "agitated", "age", "depression", *PHQ8_ITEMS],
            ["00000000", 10, 30, "Unchecked", *[2] * 8],
        ],
    )
    [person] = read_corpus(tmp_path).participants
    assert (person.id, person.age, person.recordings[0].agitation, person.recordings[0].depression) == (
        "00000000",
        30,
        4,
        1,
    )


def test_only_speech_tasks_are_kept(tmp_path):
    tasks = ["Story_Recall (v2)", "Diadochokinesis-(v2)-puh", "prolonged-vowel", "story-recall-v2"]
    write_spectrograms(tmp_path / PARQUET, [("1", "A", task, SMALL) for task in tasks])
    cohort = read_corpus(tmp_path)
    assert [r.source.row for r in people(cohort)["1"].recordings] == [0]
    assert "task diadochokinesis-v2-puh (1 recording): it is not a speech task" in reasons(cohort)
    assert "row 4 (1 A story-recall-v2): it repeats" in reasons(cohort)


def test_version_1_is_refused_with_the_reason(tmp_path):
    stored(tmp_path / "spectrograms.parquet", [np.zeros((513, 20)).tolist()])
    with pytest.raises(SottovoceError, match=r"513 frequency bins.*1\.x.*2\.0 or later"):
        read_corpus(tmp_path)


@pytest.mark.parametrize(
    "kind",
    [
        pa.list_(pa.list_(pa.float32())),
        pa.large_list(pa.large_list(pa.float64())),
        pa.list_(pa.list_(pa.float32(), 20)),
    ],
)
def test_decibels_are_not_logged_again(tmp_path, kind):
    source = SpectrogramRow(stored(tmp_path / "a.parquet", [SMALL.tolist()] * 2, kind), 1)
    np.testing.assert_allclose(10 * np.log10(pickle.loads(pickle.dumps(source)).power()), SMALL.T, atol=1e-3)


def test_a_bad_row_costs_only_itself(tmp_path):
    good = SMALL.tolist()
    bad = {
        "513": np.zeros((513, 20)).tolist(),
        "empty": None,
        "equal length": [*good[1:], [0.0]],
        "NaN": [*good[1:], [None] * 20],
        "not decibels": (10 ** (SMALL.astype(float) / 5)).tolist(),
        "silent": np.full((201, 20), -100).tolist(),
        "outside the limits": SMALL[:, :2].tolist(),
    }
    stored(tmp_path / "spectrogram.parquet", [*bad.values(), good])
    sources = [person.recordings[0].source for person in read_corpus(tmp_path).participants]
    *errors, features = extract_many(sources, DEFAULT)
    assert [reason in str(error) for reason, error in zip(bad, errors, strict=True)] == [True] * len(bad)
    assert features.frames.shape == (20, 64)


def test_a_spectrogram_past_the_longest_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(spectrograms, "_LONGEST_SECONDS", 0.3)  # a real hour holds 36 million numbers
    with pytest.raises(UnusableAudioError, match="outside the limits"):
        extract(SpectrogramRow(stored(tmp_path / "spectrogram.parquet", [SMALL.tolist()]), 0), DEFAULT)


def test_a_damaged_row_group_costs_only_its_rows_and_a_cut_file_is_refused(tmp_path):
    path = tmp_path / PARQUET
    write_spectrograms(path, [(str(n), "A", "story-recall", SMALL) for n in range(6)], rows_a_group=2)
    data, start = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(1).column(4).data_page_offset
    data[start : start + 200] = b"\xff" * 200
    path.write_bytes(data)
    results = extract_many(
        [person.recordings[0].source for person in read_corpus(tmp_path).participants], DEFAULT
    )
    assert [isinstance(result, UnusableAudioError) for result in results] == [
        False,
        False,
        True,
        True,
        False,
        False,
    ]
    path.write_bytes(data[:-100])
    with pytest.raises(SottovoceError, match="Download it again"):
        read_corpus(tmp_path)


@quick
@given(st.integers(1, 9), st.lists(st.integers(0, 7), max_size=12))
def test_rows_can_be_read_in_any_order(tmp_path_factory, rows_a_group, order):
    path = tmp_path_factory.mktemp("rows") / "a.parquet"
    write_spectrograms(path, [("1", "A", "t", SMALL[:, : 10 + n]) for n in range(8)], rows_a_group)
    assert [len(SpectrogramRow(path, row).power()) - 10 for row in order] == order


@pytest.mark.slow
@pytest.mark.parametrize("rows_a_group", [5, 1000])
def test_memory_does_not_grow_with_the_file(tmp_path, rows_a_group):
    def peak(rows):
        path, rng = tmp_path / f"{rows}.parquet", np.random.default_rng(0)
        takes = (("1", "A", "t", rng.uniform(-60, 20, (201, 200)).astype(np.float16)) for _ in range(rows))
        write_spectrograms(path, takes, rows_a_group)
        return max(
            (SpectrogramRow(path, row).power().size, pa.total_allocated_bytes())[1] for row in range(rows)
        )

    assert peak(30) * 1.3 > peak(300)


def test_the_cache_reads_a_row_group_once_whatever_the_order(tmp_path, monkeypatch):
    write_spectrograms(tmp_path / "a.parquet", [("1", "A", "t", SMALL[:, : 10 + n]) for n in range(6)])
    opened, cells = [], spectrograms._cells
    monkeypatch.setattr(
        spectrograms, "_cells", lambda file, group: opened.append(group) or cells(file, group)
    )
    entries = FeatureCache().fill([SpectrogramRow(tmp_path / "a.parquet", row) for row in (5, 0, 3)], DEFAULT)
    assert ([len(entry.load().frames) for entry in entries], opened) == ([15, 10, 13], [0])


@pytest.mark.parametrize(
    "samples", [np.concatenate([np.zeros(4 * RATE), speech(3)]), tone(440)], ids=["speech", "clean"]
)
def test_audio_and_parquet_give_the_same_features(tmp_path, samples):
    write(
        tmp_path / "raw/sub-01/ses-AB/audio/sub-01_ses-AB_task-Rainbow-Passage.wav", samples, subtype="FLOAT"
    )
    write_spectrograms(
        tmp_path / "stored" / PARQUET, [("01", "ab", "rainbow-passage", released_spectrogram(samples))]
    )
    for folder in ("raw", "stored"):
        save(tmp_path / folder / "phenotype/custom_affect_scale.tsv", [AFFECT_HEADER, ["01", "AB", 5]])
    recordings = [people(read_corpus(tmp_path / folder))["01"].recordings[0] for folder in ("raw", "stored")]
    audio, parquet = (extract(recording.source, DEFAULT) for recording in recordings)
    np.testing.assert_allclose(parquet.frames, audio.frames, atol=0.04)  # the rounding of float16
    assert np.mean(parquet.voiced == audio.voiced) > 0.95
    assert (parquet.seconds, recordings[0].agitation, recordings[1].agitation) == (audio.seconds, 2, 2)

    shutil.copytree(tmp_path / "stored/features", tmp_path / "raw/features")
    assert people(read_corpus(tmp_path / "raw"))["01"].recordings == (recordings[0],)


@pytest.mark.parametrize(("folder", "step"), [("emodb", 70), ("noise", 10)])
def test_the_spectrogram_gate_agrees_with_the_audio_gate_on_real_sound(tmp_path, folder, step):
    sources = [AudioFile(path) for path in audio_files(shared(folder))[::step]]
    write_spectrograms(
        tmp_path / "a.parquet", [("1", "A", "t", released_spectrogram(heard(s))) for s in sources]
    )
    rows = [SpectrogramRow(tmp_path / "a.parquet", row) for row in range(len(sources))]
    audio, parquet = (
        np.concatenate([f.voiced for f in extract_many(own, DEFAULT)]) for own in (sources, rows)
    )
    assert np.mean(audio == parquet) > 0.95


def test_a_front_end_that_the_release_cannot_give_is_refused(tmp_path):
    source = release(tmp_path, ("1", "A")).participants[0].recordings[0].source
    assert extract(source, FrontEnd(mels=40)).frames.shape == (20, 40)
    with pytest.raises(SottovoceError, match="raw-audio release") as caught:
        FeatureCache().fill([source], FrontEnd(hop_samples=160))
    assert not isinstance(caught.value, UnusableAudioError)


def test_sites_come_from_the_operators_mapping(tmp_path):
    assert release(tmp_path, ("001", "A"), ("002", "A")).simulated_sites
    save(tmp_path / "sites.csv", [["participant_id", "site"], ["001", "USF"]])
    cohort = read_corpus(tmp_path)
    assert ([(p.id, p.site) for p in cohort.participants], cohort.simulated_sites) == (
        [("001", "USF")],
        False,
    )
    assert "participant 002: sites.csv gives no site" in reasons(cohort)
    for rows, message in (
        ([["1", "USF"]], "leading zeros"),
        ([["001", "USF"], ["001", "MIT"]], "line 2 and line 3"),
    ):
        with pytest.raises(SottovoceError, match=message):
            read_corpus(tmp_path, sites=save(tmp_path / "other.csv", [["participant", "site"], *rows]))


def test_simulated_sites_follow_the_proportions_and_nobody_moves_another():
    cohort = Cohort(
        name="", layout="", participants=tuple(Participant(id=str(n), recordings=()) for n in range(8330))
    )
    dealt = with_simulated_sites(cohort).participants
    sizes = [size for _, size in sorted(Counter(person.site for person in dealt).items())]
    np.testing.assert_allclose(sizes, 10 * np.array(BRIDGE2AI_SITE_SIZES), rtol=0.07)
    assert (
        with_simulated_sites(replace(cohort, participants=cohort.participants[9:])).participants == dealt[9:]
    )


def test_a_folder_with_no_recordings_or_two_releases_is_refused(tmp_path):
    save(tmp_path / "phenotype/phq9.tsv", [PHQ_HEADER])
    with pytest.raises(SottovoceError, match="neither features"):
        read_corpus(tmp_path)
    stored(tmp_path / "spectrogram.parquet", [SMALL.tolist()])
    with pytest.raises(SottovoceError, match="share people"):
        release(tmp_path, ("1", "A"))


def test_raw_audio_without_tables_is_read_and_said_to_have_no_labels(tmp_path):
    write(tmp_path / "sub-1/ses-A/audio/sub-1_ses-A_task-story-recall.wav", tone(440))
    assert sum("answers were found" in warning for warning in read_corpus(tmp_path).warnings) == 2


def test_a_table_beside_an_edited_copy_is_ambiguous(tmp_path):
    save(tmp_path / "phenotype/anywhere/phq9.tsv", [PHQ_HEADER], "xlsx")
    with pytest.raises(SottovoceError, match=r"phq9\.tsv and .*phq9\.xlsx\. Remove one"):
        release(tmp_path, ("1", "A"), phq9=[PHQ_HEADER])
