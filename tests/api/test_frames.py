"""A DataFrame reads as the same table does from a file, and its faults name the row."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sottovoce import api
from sottovoce.api.frames import Arguments
from sottovoce.corpora.read import read_corpora
from tests.support.paths import EARLIEST

MODEL = EARLIEST / "run/model.sottovoce"


def read(frame, folder=None, labels=None):
    given = Arguments(folder)
    paths = given.paths(frame, "corpus")
    spec = api.load_study().data_spec(given.optional_path(labels, "labels"))
    with given.readable():
        return read_corpora(paths, spec=spec)[0]


def facts(cohort):
    return [(person.id, person.sex, person.age, person.recordings) for person in cohort.participants]


@pytest.fixture
def frame(small_manifest):
    return pd.read_csv(small_manifest)


@pytest.mark.parametrize(
    "changed",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype("category"),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype({"depression": bool, "session": float, "age": "float32"}),
        lambda frame: frame.assign(path=frame.path.map(Path), sex=frame.sex.map(str.encode)),
        lambda frame: frame.set_index("participant"),
        lambda frame: frame.set_index(["participant", "session"], drop=False),
        lambda frame: frame.assign(samples=[np.zeros(3)] * len(frame)),
    ],
)
def test_any_usual_type_of_column_reads_as_the_file_does(changed, frame, small_manifest, small_cohort):
    assert facts(read(changed(frame), small_manifest.parent)) == facts(small_cohort)


@pytest.mark.parametrize("missing", [np.nan, None, pd.NA, pd.NaT])
def test_a_missing_value_is_a_blank_and_a_float_id_is_its_whole_number(missing):
    labels = pd.Series([1.0, missing], dtype=object)
    cohort = read(
        pd.DataFrame({"path": ["/a.wav", "/b.wav"], "participant": [7.0, 8.0], "depression": labels})
    )
    assert [(one.id, one.recordings[0].label("depression")) for one in cohort.participants] == [
        ("7", 1),
        ("8", None),
    ]


def test_times_may_be_floats_with_three_decimals_or_timedeltas():
    times = {"start": np.float32([1.125]), "end": pd.to_timedelta(["2.5s"])}
    cohort = read(pd.DataFrame({"path": ["/a.wav"], "participant": [1], **times}))
    assert cohort.recordings[0].source.spans == ((1.125, 2.5),)


@pytest.mark.parametrize("ids", [np.float32([123456789]), np.float64([12345678901234567])])
def test_an_id_that_a_float_has_rounded_is_warned_of(ids):
    cohort = read(pd.DataFrame({"path": ["/a.wav"], "participant": ids}))
    assert any("may have lost digits" in warning for warning in cohort.warnings)


def test_a_fault_names_the_rows_label_or_else_its_position(frame, small_manifest):
    frame.loc[9, "depression"] = 2
    with pytest.raises(api.SottovoceError, match=r"^<corpus DataFrame>, row '9': depression is '2'"):
        read(frame[5:], small_manifest.parent)
    with pytest.raises(api.SottovoceError, match="the row at position 9: depression"):
        read(frame.set_axis([0] * len(frame)), small_manifest.parent)
    frame.loc[3, "participant"] = None
    with pytest.raises(api.SottovoceError, match="row '3': participant is blank"):
        read(frame, small_manifest.parent)


def test_labels_may_be_a_second_dataframe(frame, small_manifest, small_cohort):
    labels = frame.groupby("participant")[["depression"]].first()
    cohort = read(frame.drop(columns="depression"), small_manifest.parent, labels)
    assert facts(cohort) == facts(small_cohort)


def test_a_dictionary_in_the_folder_does_not_recode_a_dataframe(tmp_path):
    (tmp_path / "dictionary.yaml").write_text("columns: {depression: {codes: {1: 0, 2: 1}}}")
    cohort = read(pd.DataFrame({"path": ["a.wav"], "participant": [1], "depression": [1]}), tmp_path)
    assert cohort.recordings[0].label("depression") == 1


@pytest.mark.parametrize(
    ("audio", "said"),
    [
        (pd.DataFrame({"paths": ["a.wav"]}), "has no column 'path'.*Rename 'paths'"),
        (pd.DataFrame({"path": []}), "no rows"),
        (pd.DataFrame([["a.wav", "b.wav"]], columns=["path", "path"]), "two columns are named"),
        (pd.DataFrame(index=range(2_000_001)), "over the limit"),
        (pd.Series(["a.wav", np.nan]), r"audio\[1\]: is of type float"),
        ({"path": ["a.wav"]}, "is of type dict"),
        ([], "is empty"),
    ],
)
def test_what_is_no_manifest_is_refused(audio, said):
    with pytest.raises(api.SottovoceError, match=said):
        api.score(MODEL, audio)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_relative_paths_start_from_the_working_directory_or_the_cure_is_named(monkeypatch, tmp_path):
    frame = pd.DataFrame({"path": ["synthetic.flac"]})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(api.SottovoceError, match="audio_folder"):
        api.score(MODEL, frame)
    named = api.score(MODEL, frame, audio_folder=EARLIEST)
    monkeypatch.chdir(EARLIEST)
    assert api.score(MODEL, frame).equals(named) and named.agitation.notna().all()
