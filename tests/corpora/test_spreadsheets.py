"""What spreadsheets, other tools and other systems do to a table."""

import datetime
import re
import unicodedata
import zipfile

import openpyxl
import pytest

from sottovoce.corpora.manifest import manifest_items
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import pass_on_warnings
from sottovoce.corpora.survey import survey
from sottovoce.errors import SottovoceError
from sottovoce.progress import SILENT, Progress, Recorder
from tests.support.audio import tone, write
from tests.support.corpora import FORMS, labels, people, read, reasons, save


@pytest.mark.parametrize(
    ("column", "nearest"),
    [
        ("offset", "start"),
        ("duration", "end"),
        ("begin", "start"),
        ("stop", "end"),
        ("start_ms", "start"),
        ("endTime", "end"),
        ("PHQ8 Score", "phq8"),
        ("PHQ-9 total", "phq8"),
        ("Gender", "sex"),
        ("Age (years)", "age"),
        ("agitaton", "agitation"),
        ("language", None),
        ("weekend", None),
    ],
)
def test_an_unused_column_is_named_with_the_nearest_known_one(tmp_path, column, nearest):
    cohort = read(tmp_path, f"path,participant,{column}\na,1,3")
    assert [(unused.name, unused.nearest) for unused in cohort.unused_columns] == [(column, nearest)]
    assert [repr(column) in warning for warning in cohort.warnings] == [True] * bool(nearest)


def test_scoring_warns_of_times_that_it_would_ignore(tmp_path):
    manifest_items(
        save(tmp_path / "m.csv", [["path", "offset", "x"], ["a", 1, 2]]), recorder := Recorder(SILENT)
    )
    assert ["'offset'" in warning for warning in recorder.warnings] == [True]


def test_a_time_far_past_the_end_is_an_error_and_a_wrong_header_is_not(tmp_path):
    write(tmp_path / "a.wav", tone(440, 1))
    for columns, times in (("start,end", "0,3000"), ("start,end", "500,"), ("end", "16000")):
        with pytest.raises(
            SottovoceError, match=r"line 2: (end|start) is .*far past .* lasts 1.0 s.*milliseconds"
        ):
            read(tmp_path, f"path,participant,{columns}\na.wav,1,{times}")
    with pytest.raises(SottovoceError, match="far past"):
        manifest_items(tmp_path / "m.csv")
    header = (tmp_path / "a.wav").read_bytes()[:44]
    write(tmp_path / "unclosed.wav", tone(440, 40))
    (tmp_path / "unclosed.wav").write_bytes(header + (tmp_path / "unclosed.wav").read_bytes()[44:])
    cohort = read(tmp_path, "path,participant,end\na.wav,1,30\nunclosed.wav,1,40\ngone.wav,1,3000")
    assert len(cohort.recordings) == 3
    assert "a.wav (line 2): it lasts 1.0 s, not the 30.0 s that its times give." in survey([cohort])["notes"]


@pytest.mark.parametrize(
    "group",
    [
        ("007", "7"),
        ("7", "7.0"),
        ("P01", "p 1"),
        ("1,234", "1234"),
        ("4.10023E+11",),
        ("4,10023E+11",),
        ("4.10023E+11", "410023123456"),
        ("1234567890123450",),
        ("2-Mar",),
        ("Sep-02",),
        ("02. Mrz",),
        ("3/2/2024",),
        ("2024-03-02 00:00:00",),
        ("#N/A",),
        ("#REF!",),
    ],
    ids=" ".join,
)
def test_ids_that_a_spreadsheet_damaged_are_named_here_and_in_no_report(tmp_path, group):
    sound = ["12e45678", "MAR-01", "01-02", "10.2", "410099000000", "1234567890123456", "NA"]
    rows = [[f"{n}.wav", person] for n, person in enumerate([*group, *sound])]
    cohort = read_corpus(save(tmp_path / "m.csv", [["path", "participant"], *rows]))
    assert cohort.suspect_ids == (group,)
    shown, notes = Progress(), []
    shown.note = notes.append
    pass_on_warnings([cohort], recorder := Recorder(shown))
    [warning] = recorder.warnings
    assert all(repr(person) in notes[0] and person not in warning for person in group)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("person", ["participant", "record_id"])
def test_a_redcap_export_may_be_the_manifest(tmp_path, form, person):
    rows = [
        [person, "redcap_event_name", "redcap_repeat_instance", "path", "sex", "age", "phq8"],
        ["1", "enrol_arm_1", None, None, "F", 31, None],
        ["1", "visit_1_arm_1", None, None, None, None, 14],
        ["1", "visit_1_arm_1", 1, "a.wav", None, None, None],
        ["1", "visit_2_arm_1", None, "b.wav", None, None, 3],
        ["1", "visit_3_arm_1", None, "c.wav", None, None, None],
        ["2", "enrol_arm_1", None, None, "M", 40, None],
    ]
    cohort = read_corpus(save(tmp_path / "m.csv", rows, form))
    assert labels(cohort, "depression") == {"1": [1, 0, None]}
    assert [(p.sex, p.age) for p in cohort.participants] == [("female", 31)]
    assert (reasons(cohort), cohort.warnings, cohort.unused_columns) == (
        "participant '2': no row has a path.",
        (),
        (),
    )


def test_a_blank_path_in_a_plain_manifest_is_pointed_out(tmp_path):
    assert "line 3: path is blank" in reasons(read(tmp_path, "path,participant\na,1\n,1"))


def test_files_are_found_in_any_letter_case_and_unicode_form(tmp_path):
    on_disk = tmp_path / "Audio" / unicodedata.normalize("NFD", "José.WAV")
    on_disk.parent.mkdir()
    on_disk.touch()
    [recording] = read(tmp_path, "path,participant\naudio\\josé.wav,1").recordings
    assert recording.source.path.samefile(on_disk)
    if not on_disk.with_suffix(".Wav").exists():  # the disk tells the two apart
        on_disk.with_suffix(".Wav").touch()
        with pytest.raises(SottovoceError, match=r"line 2: path is .*could be .*\.WAV' or .*\.Wav'"):
            read_corpus(tmp_path / "m.csv")


def workbook(path, rows, formats=None, merged=(), edit=None):
    """``edit`` changes the XML of each part, to give what other programs write."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, number_format in (formats or {}).items():
        book.active[cell].number_format = number_format
    for area in merged:
        book.active.merge_cells(area)
    book.save(path := path / "m.xlsx")
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, (edit or str)(text))
    return path


def test_a_formula_counts_only_with_its_result(tmp_path):
    rows = [["path", "participant", "phq8", "unused"], ["a", "1", "=7+7", "=1+1"]]

    def stored(result, calculated=True):
        def edit(xml):
            xml = re.sub(r'<c r="C2".*?</c>', f'<c r="C2"{result}</c>', xml)
            return xml.replace('fullCalcOnLoad="1"', "") if calculated else xml

        return labels(read_corpus(workbook(tmp_path, rows, edit=edit)), "depression")["1"]

    assert stored("><f>7+7</f><v>14</v>") == [1]
    assert stored("><f>7-7</f><v>0</v>") == [0]
    assert stored(' t="str"><f>""</f><v></v>') == [None]
    for result, calculated in (("><f>7+7</f><v/>", True), ("><f>7+7</f><v>0</v>", False)):
        with pytest.raises(SottovoceError, match="line 2: phq8 is a formula whose result is not in the file"):
            stored(result, calculated)


def test_times_are_read_unless_they_could_be_two(tmp_path):
    rows = [
        ["path", "participant", "start", "end"],
        ["a", 1, datetime.time(0, 1, 30, 500_000), datetime.timedelta(hours=1)],
    ]
    for cohort in (
        read_corpus(workbook(tmp_path, rows)),
        read(tmp_path, "path,participant,start,end\na,1,1:30.5,1:00:00"),
    ):
        assert cohort.recordings[0].source.spans == ((90.5, 3600),)
    rows[1][2:] = [datetime.time(1, 30), None]
    with pytest.raises(SottovoceError, match=r"line 2: start is '01:30'. That could be 90 s or 5400 s"):
        read_corpus(workbook(tmp_path, rows, {"C2": "h:mm"}))


def test_cells_that_became_dates_are_noticed(tmp_path):
    rows = [["path", "participant", "agitation"], ["a", datetime.date(2024, 3, 2), None]]
    assert read_corpus(workbook(tmp_path, rows)).suspect_ids == (("2024-03-02",),)
    rows[1][2] = datetime.date(2024, 5, 2)
    with pytest.raises(SottovoceError, match=r"agitation is '2024-05-02'.*turned it into a date"):
        read_corpus(workbook(tmp_path, rows))


def test_merged_cells_hold_for_each_of_their_rows(tmp_path):
    rows = [
        ["path", "participant", "Scores", None],
        [None, None, "agitation", "phq8"],
        ["a", "p1", 1, 14],
        ["b", None, None, None],
        ["c", "p2", 2, None],
    ]
    cohort = read_corpus(workbook(tmp_path, rows, merged=["A1:A2", "B1:B2", "C1:D1", "B3:B4", "D3:D4"]))
    assert labels(cohort, "depression") == {"p1": [1, 1], "p2": [None]}
    assert labels(cohort, "agitation") == {"p1": [1, None], "p2": [2]}


@pytest.mark.parametrize("marker", ["<sync>", "<sync.", "<synch", "[syncing]", "< SYNC >"])
def test_daic_sync_markers_are_dropped_however_they_were_typed(tmp_path, marker):
    write(tmp_path / "300_AUDIO.wav", tone(440, 2))
    rows = [[0, 1, "Participant", marker], [1, 2, "Participant", "in sync"]]
    save(tmp_path / "300_TRANSCRIPT.csv", [["start_time", "stop_time", "speaker", "value"], *rows])
    [recording] = people(read_corpus(tmp_path))["300"].recordings
    assert (recording.source.spans, recording.transcript) == (((1, 2),), "in sync")


@pytest.mark.parametrize(
    "column", ["participant", "site", "session", "end", "agitation", "depression", "age"]
)
def test_a_long_bad_value_is_never_echoed_whole(tmp_path, column):
    row = {"path": "a", "participant": "1", column: "\x1b" + "1" * 100_000 + "x"}
    with pytest.raises(SottovoceError, match="100,002 characters") as refusal:
        read_corpus(save(tmp_path / "m.csv", [row, row.values()]))
    assert len(str(refusal.value)) < 400
    assert "\x1b" not in str(refusal.value)
