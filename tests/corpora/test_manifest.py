import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sottovoce.audio.sources import AudioFile
from sottovoce.corpora import tables
from sottovoce.corpora.manifest import manifest_items
from sottovoce.corpora.read import read_corpus
from sottovoce.errors import SottovoceError
from sottovoce.storage.files import read_text
from tests.support.audio import quick
from tests.support.corpora import FORMS, people, read, reasons, save

ROWS = [
    ["path", "participant", "site", "session", "start", "end", "agitation", "depression", "phq8",
     "sex", "age", "transcript", "x"],
    ["a/1.wav", "007", "Zürich", "01", 0.5, 12.125, 2.667, None, 10, "F", 41, 'Well, "no"; café', "ignored"],
    ["a\\2.wav", "007", "Zürich", "02", None, None, None, "no", None, "female", 42, None, None],
    ["/data/3.wav", "NA", "Oslo", None, 3, None, 0, "yes", None, "M", None, "two\nlines", None],
    ["4.wav", "1e3", None, None, None, None, "NA", None, 9, None, "90+", None, None],
]  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_manifest_gives_the_right_values(tmp_path, form):
    save(tmp_path / "manifest.csv", ROWS, form)
    cohort = read_corpus(tmp_path)
    assert [(p.id, p.site, p.sex, p.age) for p in cohort.participants] == [
        ("007", "Zürich", "female", 41),
        ("NA", "Oslo", "male", None),
        ("1e3", None, None, 90),
    ]
    recordings = [r for person in cohort.participants for r in person.recordings]
    assert [(r.source, r.session, r.agitation, r.depression, r.transcript) for r in recordings] == [
        (AudioFile(tmp_path / "a/1.wav", ((0.5, 12.125),)), "01", 2.667, 1, 'Well, "no"; café'),
        (AudioFile(tmp_path / "a/2.wav"), "02", None, 0, None),
        (AudioFile(tmp_path / "/data/3.wav", ((3, None),)), None, 0, 1, "two\nlines"),
        (AudioFile(tmp_path / "4.wav"), None, None, 0, None),
    ]
    assert (cohort.layout, cohort.warnings, cohort.skipped, cohort.synthetic) == ("manifest", (), (), False)


@quick
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["007", "7", "NA", "null", "1e3", "é, 1", 'a"b', "x;y", "true"]),
            st.none() | st.integers(0, 4000).map(lambda n: n / 1000),
            st.none() | st.integers(0, 24),
        ),
        min_size=1,
    ),
    st.sampled_from(FORMS),
)
def test_any_manifest_is_read_back_as_written(tmp_path, drawn, form):
    rows = [[f"{n}.wav", *row] for n, row in enumerate(drawn)]
    cohort = read_corpus(
        save(tmp_path / "m.csv", [["path", "participant", "agitation", "PHQ8"], *rows], form)
    )
    found = {(r.name, p.id, r.agitation, r.depression) for p in cohort.participants for r in p.recordings}
    assert found == {
        (name, id_, level, None if phq is None else int(phq >= 10)) for name, id_, level, phq in rows
    }


@quick
@given(st.text('ab1.,;\t"\n-', max_size=40))
def test_any_text_gives_people_or_a_message_that_names_the_file(tmp_path, body):
    try:
        assert read(tmp_path, f"path,participant,agitation\n{body}").participants
    except SottovoceError as error:
        assert "m.csv" in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,participant\n", "no rows"),
        ("path;partcipant\na;1", "no column 'participant'.*Rename 'partcipant'"),
        ("path,participant\na,1\nb,", "line 3: participant is blank"),
        ("path,participant\n,1", "line 2: path is blank"),
        ("path,participant,agitation\n\na,1,7", "line 3: agitation is '7'.*from 0 to 4"),
        ("path,participant,agitation\na,1,inf", "line 2: agitation is 'inf'"),
        ("path,participant,depression\na,1,2", "line 2: depression is '2'.*0 or 1"),
        ("path,participant,phq8\na,1,25", "line 2: phq8 is '25'"),
        ("path,participant,start,end\na,1,5,2", "line 2: end .* not after start"),
        ("path,participant,agitation\na,1,2,5", "line 2: has 4 cells.*quotation marks"),
        ("path,participant,age,Age\na,1,2,3", "two columns are named 'age'"),
        ('path,participant,transcript\na,1,"so\nb,2,hello', "line 2: a quotation mark"),
        ('path,participant,end\na,1,"1,234"', "line 2: end is '1,234'. That could be 1.234 or 1234"),
        ("path;participant;start;end\na;1;0,5;1.234", "could be 1.234 or 1234"),
        ("path,participant,agitation\na,1,1\nb,1,1\na,1,2", "line 2 and line 4: .*two different labels"),
        (
            'path,participant,x\na,1,"so\nb.wav,2,hi\nc,3,6 ft 2"',
            "line 2: .*line 3 looks like someone else's row",
        ),
        ("path,participant,sex\na,1,M\nb,1,F", "line 2 and line 3: .*two sexes"),
        ("path,participant,session,depression\na,1,s,0\nb,1,s,1", "line 2 and line 3: .*one session"),
    ],
)
def test_a_faulty_manifest_gets_one_message_with_the_place(tmp_path, text, message):
    with pytest.raises(SottovoceError, match=rf"m\.csv.*{message}"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("path,participant,site\na,P1,x\nb,P1,y", "more than one site"),
        ("path,participant,site\na,P1,North\nb,P2,NORTH.", "'NORTH.' and 'North' are spelled almost alike"),
        ("path,participant\na,P01\nb,p1", "case, spaces or zeros"),
        ("path,participant,agitaton\na,P1,1", "no agitation column"),
        ("path,participant,depression,phq8\na,P1,0,20", "disagrees"),
    ],
)
def test_doubtful_rows_give_a_warning_that_names_nobody(tmp_path, text, warning):
    [given_warning] = read(tmp_path, text).warnings
    assert warning in given_warning
    assert "P1" not in given_warning.upper()


def test_a_person_at_two_sites_stays_one_person(tmp_path):
    [person] = read(tmp_path, "path,participant,site\na,1,y\nb,1,x").participants
    assert (person.site, len(person.recordings)) == ("x", 2)


def test_a_repeated_row_counts_once(tmp_path):
    cohort = read(tmp_path, "path,participant\na,1\na,1")
    assert len(people(cohort)["1"].recordings) == 1
    assert "line 3: it repeats line 2" in reasons(cohort)


def test_the_same_audio_under_two_ids_is_kept_for_both(tmp_path):
    first, second = read(tmp_path, "path,participant\na,1\n./a,2").participants
    assert first.recordings[0].source == second.recordings[0].source


def test_scoring_needs_only_paths(tmp_path):
    path = save(tmp_path / "m.csv", [["Path"], ["a\\b, c.wav"], ["a\\b, c.wav"]])
    assert manifest_items(path) == [("a\\b, c.wav", AudioFile(tmp_path / "a/b, c.wav"))] * 2


def test_a_workbook_keeps_formatted_zeros_and_may_have_a_cover_sheet(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    sheet.append(["path", "participant"])
    sheet.append(["a.wav", 123])
    sheet["B2"].number_format = "000000"
    book.save(tmp_path / "m.xlsx")
    assert list(people(read_corpus(tmp_path / "m.xlsx"))) == ["000123"]


def test_oversized_and_foreign_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "LARGEST_TABLE_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 20_000)
    (tmp_path / "big.csv").write_text("path,participant\n" * 1000)
    (tmp_path / "cut.xlsx").write_bytes(b"PK\x03\x04 and no more")
    (tmp_path / "old.xls").write_bytes(b"\xd0\xcf\x11\xe0")
    for name, message in {
        "big.xlsx": "limit",
        "big.csv": "limit",
        "cut.xlsx": "not a readable",
        "old.xls": "old",
    }.items():
        with pytest.raises(SottovoceError, match=f"{name}: .*{message}"):
            read_corpus(tmp_path / name)


def test_answers_may_be_full_width_or_end_in_a_full_stop(tmp_path):
    [person] = read(
        tmp_path, "path,participant,sex,agitation,depression\na,1,Female.,\uff12.\uff15,Yes."
    ).participants
    assert (person.sex, person.recordings[0].agitation, person.recordings[0].depression) == ("female", 2.5, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["name: Ça", "name: “q”\n", "path;é", "a,b\n" * 100_000 + "São"], ids=len)
def test_a_single_accent_is_read_right_wherever_it_stands(tmp_path, text, encoding):
    (tmp_path / "t").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "t", max_bytes=10**6) == text
