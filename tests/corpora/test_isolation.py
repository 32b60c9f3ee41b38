"""At a real site, nothing in one person's rows or files changes how anyone else is read."""

import random
import re
import shutil
from dataclasses import replace

import numpy as np
import openpyxl
import pytest

from sottovoce.corpora.faults import misfits_as_blanks
from sottovoce.corpora.phenotype import PHQ8_ITEMS
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.synthetic.bridge2ai import write_spectrograms
from sottovoce.errors import SottovoceError
from sottovoce.tasks import AGITATION, DEPRESSION, Attribute, DataSpec
from tests.support.audio import tone, write
from tests.support.corpora import labels, people, save

SPEC = DataSpec(
    tasks=(AGITATION, DEPRESSION),
    attributes=(Attribute(name="smoker", column="smoker", classes=("no", "yes")),),
)
HOSTILE = [
    *(b'"', b'""', b'"x', b",", b";", b"\t", b"|", b"\r", b"\n", b"\0", b"\xe9", b"\x81", b"\xff\xfe", b""),
    *(b"999", b"-1", b"26", b"0,5", b"0.5", b'"0,5"', b"1e999", b"1:30", b"M", b"F", b"maybe", b"9" * 5000),
    *(b"path,participant", b"path;participant", b"," * 20_000),
]

# Each layout gives a person's lines in each table, after its header, and their audio files.


def manifest(number, separator):
    who = ["José", "Zoë", "ana", "ANA"][number]
    time = "12.125" if separator == "," else "12,125"
    tables = {
        "manifest.csv": [
            "path|participant|session|start|end|agitation|depression|phq8|sex|age|transcript",
            f'a{number}.wav|{who}|1|1|{time}|2|1|14|F|41|"two\nlines, café"',
            f"b{number}.wav|{who}|2||||||F|42|plain",
        ],
        "labels.csv": ["record_id|session|phq8|smoker|note", f"{who}|2|{4 * number}|yes|"],
        "sites.csv": ["participant|site", f"{who}|Zürich"],
    }
    return who, {name: [line.replace("|", separator) for line in lines] for name, lines in tables.items()}, []


def bridge2ai(number, _):
    who = ["aaaa", "bbbb", "cccc", "dddd"][number]
    tables = {
        "phenotype/phq9.tsv": [
            "\t".join(["participant_id", "phq_9_session_id", *PHQ8_ITEMS]),
            "\t".join([who, "A", *[str(number)] * 8]),
        ],
        "phenotype/custom_affect_scale.tsv": ["participant_id\tagitated", f"{who}\t2.125"],
        "phenotype/demographics.tsv": ["participant_id\tsex_at_birth\tage\tsmoker", f"{who}\tMale\t50\tno"],
    }
    return who, tables, [f"sub-{who}/sub-{who}_ses-A_task-rainbow-passage.wav"]


def daic(number, _):
    who = ["300", "411", "422", "633"][number]
    tables = {
        "train_split_Depression_AVEC2017.csv": [
            "Participant_ID,PHQ8_Binary,PHQ8_Score,Gender,smoker",
            f"{who},0,{4 * number},1,yes",
        ],
        f"{who}_TRANSCRIPT.csv": ["start_time\tstop_time\tspeaker\tvalue", "0\t0.2\tParticipant\thello"],
    }
    return who, tables, [f"{who}_AUDIO.wav"]


def androids(number, _):
    stem = ["11_PF40_3", "22_CM51_1", "33_PM62_x", "44_CF23_2"][number]
    cells = [f"'{stem}'" if column == number else "" for column in range(5)]
    tables = {
        "interview_timedata.csv": ["", f"{stem},1.125,2.5,,"],
        "fold-lists.csv": ["fold1,fold2,fold3,fold4,fold5", ",".join(cells)],
    }
    return None, tables, [f"Interview-Task/audio/{stem}.wav"]


def cremad(number, _):
    who = ["1001", "2112", "3223", "4334"][number]
    tables = {
        "tabulatedVotes.csv": ['"","A","fileName","numResponses"', f'"10000{number}",3,"{who}_DFA_ANG_XX",9'],
        "VideoDemographics.csv": ["ActorID,Age,Sex,smoker", f'{who},51,"Male",no'],
    }
    return who, tables, [f"{who}_DFA_ANG_XX.wav"]


def corrupted(line, rng):
    """Insert, replace or delete a few bytes, or a whole cell."""
    marks = [place for place, byte in enumerate(b"," + line + b",") if byte in b",;\t"]
    if rng.random() < 0.5:
        cell = rng.randrange(len(marks) - 1)
        start, end = marks[cell], marks[cell + 1] - 1
    else:
        start = rng.randrange(len(line) + 1)
        end = start + rng.randrange(3)
    return line[:start] + rng.choice(HOSTILE) + line[end:]


def read_at_a_site(folder, persons, wav, victim=None, rng=None):
    shutil.rmtree(folder, ignore_errors=True)
    contents = {}
    for person in persons:
        _, tables, audio = person
        for name, (header, *lines) in tables.items():
            lines = [line.encode() for line in lines]
            if person is victim:
                lines += rng.choices(lines, k=rng.randrange(2))
                lines = [corrupted(line, rng) if rng.random() < 0.6 else line for line in lines]
            contents.setdefault(name, [header.encode()]).extend(lines)
        contents |= {name: [wav[: rng.choice([0, 50, None])] if person is victim else wav] for name in audio}
    for name, lines in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"\n".join(lines))
    extra = {
        name: folder / f"{name}.csv" if f"{name}.csv" in contents else None for name in ("labels", "sites")
    }
    with misfits_as_blanks():
        spec = replace(SPEC, labels=extra["labels"])
        return people(read_corpus(folder, spec=spec, sites=extra["sites"], needed=()))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [manifest, bridge2ai, daic, androids, cremad], ids=lambda f: f.__name__)
def test_adding_removing_or_corrupting_one_person_changes_nobody_else(tmp_path, layout, trials=20):
    wav = write(tmp_path / "tone.wav", tone(440, 0.3)).read_bytes()
    rng = random.Random(0)
    folder = tmp_path / "corpus"
    refused = 0
    for _ in range(trials):
        separator = rng.choice(",;")
        everyone = [layout(number, separator) for number in rng.sample(range(4), 4)]
        victim = rng.choice(everyone)
        without = read_at_a_site(folder, [person for person in everyone if person is not victim], wav)
        assert len(without) == 3
        try:
            found = read_at_a_site(folder, everyone, wav, victim, rng)
        except SottovoceError as error:
            refused += 1
            assert re.search("quotation mark|fold-lists|timedata.csv: is not a text file", str(error))
            continue
        assert {who: found.get(who) for who in without} == without
    assert refused <= trials * (0.5 if layout is androids else 0.05)


@pytest.mark.soak
@pytest.mark.parametrize("layout", [manifest, bridge2ai, daic, androids, cremad], ids=lambda f: f.__name__)
def test_nobody_else_changes_in_many_more_trials(tmp_path, layout):
    test_adding_removing_or_corrupting_one_person_changes_nobody_else(tmp_path, layout, trials=600)


def at_a_site(folder, text, **spec):
    (folder / "m.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    with misfits_as_blanks() as faults:
        return read_corpus(folder / "m.csv", spec=DataSpec(**spec), needed=()), faults


@pytest.mark.parametrize(
    ("row", "kept"),
    [
        ("b,2,,,999,1,3", True),
        ("b,2,,,40,1,26", True),
        ("b,2,,,40,maybe,3", True),
        ("b,2,5,2,40,1,3", False),
        ('b,2,,"1,234",40,1,3', False),
        ("b,,,,40,1,3", False),
        (",2,0,1,40,1,3", False),
        ("b,2,,,40,1,3,7", False),
        ("b,1,,40,1,3", False),
        ('b,2,,,"40,1,3', False),
        ("b,2,,,4\x000,1,3", False),
    ],
)
def test_a_bad_cell_is_blank_and_a_bad_row_is_skipped_and_both_are_reported(tmp_path, row, kept):
    cohort, faults = at_a_site(
        tmp_path, f"path,participant,start,end,age,depression,phq8\n{row}\na,1,,,30,0,2"
    )
    assert [recording.name for recording in cohort.recordings] == ["b"] * kept + ["a"]
    assert faults
    assert all("m.csv, line 2" in fault for fault in faults)


def test_one_persons_encoding_and_decimal_mark_are_their_own(tmp_path):
    rows = b'path,participant,end\na,Jos\xc3\xa9,1.125\nb,Zo\xeb,"0,5"'
    cohort, faults = at_a_site(tmp_path, rows)
    ends = {person.id: person.recordings[0].source.spans[0][1] for person in cohort.participants}
    assert (ends, faults) == ({"José": 1.125, "Zoë": 0.5}, [])


def test_a_row_cannot_pass_for_the_header(tmp_path):
    cohort, _ = at_a_site(tmp_path, "path;participant;note\na;1;x,path,participant\nb;2;")
    assert list(people(cohort)) == ["1", "2"]
    save(tmp_path / "m.csv", [["path", "participant"], ["participant", "path"], ["a", "1"]], "xlsx")
    assert people(read_corpus(tmp_path / "m.xlsx"))["1"].recordings[0].name == "a"


def test_what_cannot_be_isolated_is_refused(tmp_path):
    with pytest.raises(SottovoceError, match="line 3 looks like someone else's row"):
        at_a_site(tmp_path, 'path,participant,note\na.wav,1,"so\nb.wav,2,\nc.wav,1,on"')
    table = tmp_path / "labels.csv"
    table.write_text('record_id,phq8,note\n1,3,"so\n2,14,\n1,3,on"')
    with pytest.raises(SottovoceError, match="line 3 looks like someone else's row"):
        at_a_site(tmp_path, "path,participant\na,1\nb,2", labels=table)
    table.write_text("record_id,phq8\nAb,3")
    with pytest.raises(SottovoceError, match="'Ab' could be any of 'AB', 'ab'"):
        at_a_site(tmp_path, "path,participant\na,ab\nb,AB", labels=table)
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("South")):
        sheet.append(["path", "participant"])
    book.save(tmp_path / "m.xlsx")
    with pytest.raises(SottovoceError, match="'South' could be the table"):
        at_a_site(tmp_path, (tmp_path / "m.xlsx").read_bytes())


def test_a_merged_cell_may_span_one_persons_rows_but_not_two_peoples(tmp_path):
    book = openpyxl.Workbook()
    for row in (["path", "participant", "phq8"], ["a", "1", 14], ["b", "1"], ["c", "2"]):
        book.active.append(row)
    book.active.merge_cells("C2:C3")
    book.save(path := tmp_path / "m.xlsx")
    assert labels(at_a_site(tmp_path, path.read_bytes())[0], "depression") == {"1": [1, 1], "2": [None]}
    book.active.unmerge_cells("C2:C3")
    book.active.merge_cells("C2:C4")
    book.save(path)
    with pytest.raises(SottovoceError, match="line 4: shares a merged cell"):
        at_a_site(tmp_path, path.read_bytes())


def test_a_person_with_no_usable_recording_keeps_their_labels_to_themselves(tmp_path):
    table = save(tmp_path / "labels.csv", [["record_id", "phq8"], ["AB", 20]])
    cohort, _ = at_a_site(tmp_path, "path,participant,end\na,ab,\nb,AB,never", labels=table)
    assert labels(cohort, "depression") == {"ab": [None]}


def test_another_persons_folder_does_not_hide_a_file_that_is_found_in_another_letter_case(tmp_path):
    for name in ("Audio/a.wav", "audio/b.wav"):
        write(tmp_path / name, tone(440, 0.2))
    cohort, _ = at_a_site(tmp_path, "path,participant\naudio/a.wav,1")
    assert cohort.recordings[0].source.path.samefile(tmp_path / "Audio/a.wav")


def test_one_persons_spectrograms_do_not_condemn_the_file(tmp_path):
    old, good = np.zeros((513, 20), np.float16), np.zeros((201, 20), np.float16)
    takes = [("1", visit, "story-recall", old) for visit in "ABC"] + [("2", "A", "story-recall", good)]
    write_spectrograms(tmp_path / "spectrogram.parquet", takes)
    with misfits_as_blanks():
        assert "2" in people(read_corpus(tmp_path))


@pytest.mark.parametrize("layout", [manifest, bridge2ai, daic, androids, cremad], ids=lambda f: f.__name__)
def test_a_corpus_with_nobody_usable_is_an_empty_cohort(tmp_path, layout):
    for name, (header, *_) in layout(0, ",")[1].items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(header)
    with misfits_as_blanks() as faults:
        cohort = read_corpus(tmp_path, spec=DataSpec(recorded_tasks=("vowel",)), needed=())
    assert (cohort.participants, bool(faults)) == ((), True)
    with pytest.raises(SottovoceError):
        read_corpus(tmp_path)
