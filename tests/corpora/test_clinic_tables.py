"""Tables as clinics keep them, with no dictionary: each is read rightly, or what was passed over is named."""

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sottovoce.corpora import tables
from sottovoce.corpora.manifest import manifest_items
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import pass_on_warnings
from sottovoce.errors import SottovoceError
from sottovoce.progress import SILENT, Progress, Recorder
from sottovoce.tasks import Binary, DataSpec
from tests.support.corpora import labels, passed_over, read, read_with

THREE = "path,participant\na,1\nb,2\nc,3"


@pytest.mark.parametrize("stem", ["phq_", "phq", "PHQ-", "phq9_q", "PHQ9 item "])
def test_a_questionnaires_eighth_item_is_never_its_total(tmp_path, stem):
    header = ",".join(f"{stem}{item}" for item in range(1, 10))
    cohort = read_with(tmp_path, THREE, f"record_id,{header}\n1{',3' * 9}")
    assert labels(cohort, "depression")["1"] == [None]
    assert f"'{stem}8' is an item" in passed_over(cohort)


def test_a_total_beside_its_own_items_is_read(tmp_path):
    header = ",".join(f"phq8_{item}" for item in range(1, 9))
    cohort = read_with(tmp_path, THREE, f"record_id,{header},phq8\n1{',3' * 8},24")
    assert labels(cohort, "depression")["1"] == [1]


def test_columns_that_differ_in_a_separator_are_different_columns(tmp_path):
    task = Binary(name="parkinsons", column="dx___1")
    cohort = read_with(tmp_path, THREE, "record_id,dx____1,dx___1\n1,0,1\n2,1,0", tasks=(task,))
    assert labels(cohort, "parkinsons") == {"1": [1], "2": [0], "3": [None]}
    cohort = read(tmp_path, "path,participant,PHQ-8\na,1,20")
    assert (cohort.recordings[0].depression, "nothing reads 'PHQ-8'" in cohort.warnings[0]) == (None, True)


@pytest.mark.parametrize(
    ("recorded", "labelled", "same"),
    [
        ("Day 7", "Day -7", False),
        ("Day +7", "Day 7", False),
        ("1.1", "11", False),
        ("1.1", "1.10", False),
        ("1-2", "1.2", False),
        ("01", "1", False),
        ("visit_1_arm_1", "visit_1_arm_2", False),
        ("Day -7", "day_7_arm_1", False),
        ("Day -7", " day \u22127", True),
        ("Visit 1", "visit_1_arm_1", True),
        ("Visit 1 (Arm 1: Drug)", "visit_1_arm_1", True),
        ("1", "1.0", True),
        ("A", "ses-A", True),
    ],
)
def test_sessions_match_exactly_or_as_documented(tmp_path, recorded, labelled, same):
    manifest = f"path,participant,session\na,1,{recorded}\nb,1,last"
    cohort = read_with(tmp_path, manifest, f"participant,session,phq8\n1,{labelled},20\n1,last,2")
    assert labels(cohort, "depression") == {"1": [1 if same else None, 0]}
    assert (repr(labelled) in passed_over(cohort)) != same


def test_a_repeating_instrument_labels_the_visit_of_its_number(tmp_path):
    manifest = "path,participant,session\na,1,1\nb,1,2\nc,2,1\nd,2,2"
    table = "record_id,redcap_repeat_instance,phq8\n1,,\n1,1,18\n1,2,4\n2,1,15\n2,2,"
    cohort = read_with(tmp_path, manifest, table)
    assert labels(cohort, "depression") == {"1": [1, 0], "2": [1, None]}
    assert "redcap_repeat_instance was taken for the session" in passed_over(cohort)


def test_repeats_within_an_event_must_agree_and_are_named(tmp_path):
    table = "record_id,redcap_event_name,redcap_repeat_instance,phq8\n1,v_arm_1,1,18\n1,v_arm_1,2,4"
    cohort = read_with(tmp_path, "path,participant,session\na,1,v", table)
    assert labels(cohort, "depression") == {"1": [None]}
    assert "redcap_repeat_instance was passed over" in passed_over(cohort)


@pytest.mark.parametrize(
    ("column", "table"),
    [
        ("dx___1", "record_id,dx___1,dx___2,dx_complete\n1,0,0,2\n2,0,1,0\n3,0,0,0"),
        (
            "Dx (choice=A)",
            "Record ID,Complete?,Dx (choice=A),Dx (choice=B),Complete?\n1,Incomplete,Unchecked,Unchecked,"
            "Complete\n2,Complete,Unchecked,Checked,Incomplete\n3,Complete,Unchecked,Unchecked,Incomplete",
        ),
    ],
)
def test_the_boxes_of_a_form_that_nobody_filled_in_are_missing(tmp_path, column, table):
    cohort = read_with(tmp_path, THREE, table, tasks=(Binary(name="dx", column=column),))
    assert labels(cohort, "dx") == {"1": [0], "2": [0], "3": [None]}
    assert "no box is ticked" in passed_over(cohort)
    assert "read all the same" in passed_over(cohort)


@pytest.mark.parametrize("where", ["manifest", "labels"])
@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("sex", "122", "'2' on 2 rows, '1' on 1 row. That was not read"),
        ("sex", "HMM", "beside 'H' it may mean a woman"),
        ("agitation", ["None", "None", "2"], "'None' on 2 rows. That was read as missing"),
        ("agitation", ["NA", "", "2"], None),
        ("sex", "FMM", None),
    ],
)
def test_a_value_that_was_passed_over_is_named_in_either_table(tmp_path, where, column, values, message):
    rows = "".join(f"\n{n}.wav,{n},{value}" for n, value in enumerate(values, 1))
    table = f"path,participant,{column}{rows}"
    cohort = read(tmp_path, table) if where == "manifest" else read_with(tmp_path, THREE, table)
    assert message in passed_over(cohort) if message else not cohort.passed_over


def test_what_was_passed_over_is_shown_and_kept_out_of_reports(tmp_path):
    cohort = read_with(tmp_path, THREE, "record_id,sex\n1,Mrs Smith\nJones,F")
    screen, notes = Progress(), []
    screen.note = notes.append
    pass_on_warnings([cohort], report := Recorder(screen))
    for secret in ("Mrs Smith", "Jones"):
        assert secret in " ".join(notes)
        assert secret not in " ".join(report.warnings)
    assert "passed over" in report.warnings[0]


def test_an_error_counts_all_that_its_column_has_wrong(tmp_path):
    with pytest.raises(SottovoceError, match=r"line 2: phq8 is '-99'.*'-99' on 2 rows, 'sad' on 1 row"):
        read(tmp_path, "path,participant,phq8\na,1,-99\nb,2,sad\nc,3,-99\nd,4,3")


@pytest.mark.parametrize(
    ("written", "age"),
    [("> 89", 89), (">89", 89), (">=90", 90), ("\u2265 90", 90), ("90 years or older", 90), ("Over 89", 89)],
)
def test_a_top_coded_age_gives_its_bound(tmp_path, written, age):
    assert read(tmp_path, f"path,participant,age\na,1,{written}").participants[0].age == age


@pytest.mark.parametrize("column", ["speaker", "Speaker ID", "role"])
def test_two_voices_under_one_id_are_pointed_out_for_scoring_too(tmp_path, column):
    cohort = read(tmp_path, f"path,participant,{column},start\na,p1,A,1\na,p1,B,2\nb,p2,A,1")
    manifest_items(tmp_path / "m.csv", scoring := Recorder(SILENT))
    assert [*cohort.passed_over] == scoring.warnings
    assert f"{column!r} gives 'p1' two voices" in passed_over(cohort)
    assert not read(tmp_path, f"path,participant,{column}\na,p1,A\nb,p2,B").passed_over


def test_a_second_sheet_is_named_until_the_dictionary_settles_it(tmp_path):
    book = openpyxl.Workbook()
    book.active.title = "North"
    book.create_sheet("South").append(["participant", "path"])
    book.create_sheet("Empty")
    book["North"].append(["path", "participant"])
    book["North"].append(["a", "1"])
    book["South"].append(["2", "b"])
    book.save(path := tmp_path / "manifest.xlsx")
    assert "these sheets were not read: 'South'." in passed_over(read_corpus(path))
    for dictionary, names in {"sheets: [north, South]": "ab", "ignore: North": "b"}.items():
        (tmp_path / "dictionary.yaml").write_text(dictionary)
        cohort = read_corpus(tmp_path)
        assert ([recording.name for recording in cohort.recordings], cohort.passed_over) == ([*names], ())


def test_parquet_is_read_as_a_manifest_and_as_labels(tmp_path):
    manifest = {
        "path": ["a", "b"],
        "participant": ["007", "8"],
        "agitation": pa.array([0.1, float("nan")], pa.float32()),
        "samples": [[1, 2], [3]],
        "site": pa.array(["x", None]).dictionary_encode(),
    }
    pq.write_table(pa.table(manifest), tmp_path / "manifest.parquet", row_group_size=1)
    pq.write_table(pa.table({"record_id": [8.0], "depression": [True]}), tmp_path / "labels.parquet")
    cohort = read_corpus(tmp_path, spec=DataSpec(labels=tmp_path / "labels.parquet"))
    found = [(p.id, p.site, r.agitation, r.depression) for p in cohort.participants for r in p.recordings]
    assert found == [("007", "x", 0.1, None), ("8", None, None, 1)]


def test_a_large_or_broken_parquet_file_is_refused(tmp_path, monkeypatch):
    pq.write_table(pa.table({"path": ["a"] * 6, "participant": ["1"] * 6}), path := tmp_path / "m.parquet")
    monkeypatch.setattr(tables, "MOST_CELLS", 10)
    with pytest.raises(SottovoceError, match="over the limit"):
        read_corpus(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SottovoceError, match="not a readable Parquet"):
        read_corpus(path)


@pytest.mark.parametrize(("suffix", "name"), [("sav", "SPSS"), ("DTA", "Stata"), ("sas7bdat", "SAS")])
def test_a_statistics_packages_file_is_named_with_the_way_to_export_it(tmp_path, suffix, name):
    (tmp_path / f"labels.{suffix}").write_bytes(b"\0\1")
    with pytest.raises(SottovoceError, match=rf"{name} file. Export the table as CSV or \.xlsx"):
        read(tmp_path, THREE, labels=tmp_path / f"labels.{suffix}")
