"""The data dictionary, and the draft of one."""

import json
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from sottovoce.cli.main import app
from sottovoce.corpora.dictionary import read_dictionary
from sottovoce.corpora.faults import misfits_as_blanks
from sottovoce.corpora.manifest import manifest_items, manifest_people
from sottovoce.corpora.read import read_corpora, read_corpus
from sottovoce.errors import SottovoceError
from sottovoce.tasks import Attribute, Binary, DataSpec
from tests.support.audio import tone, write
from tests.support.corpora import labels, passed_over, read_with
from tests.support.pages import blocks

MANIFEST = "Archivo,Paciente,Visita,Sexo,channel\na.wav,1,inicio,H,phone\nb.wav,2,inicio,M,\nc.wav,3,fin,9,"
TABLE = "MRN,redcap_event_name,PHQ total,agitation\n1,v1_arm_1,14,None\n2,v1_arm_1,-99.0,3\n3,v2_arm_1,2,"
DICTIONARY = """\
version: 1
columns:
  path: Archivo
  participant: [Paciente, MRN]
  session:
    column: Visita
    codes: {inicio: v1, fin: v2}
  sex:
    column: Sexo
    codes: {H: male, M: female}
    missing: [9]
  phq8: PHQ total
  agitation:
    codes:
      None: 0
missing: [-99]
ignore: [channel]
"""


def test_a_hospitals_own_columns_and_codes_are_read(tmp_path):
    cohort = read_with(tmp_path, MANIFEST, TABLE, DICTIONARY)
    found = [(p.sex, r.session, r.depression, r.agitation) for p in cohort.participants for r in p.recordings]
    assert found == [("male", "v1", 1, 0), ("female", "v1", None, 3), (None, "v2", 0, None)]
    assert (cohort.passed_over, cohort.warnings, cohort.unused_columns) == ((), (), ())
    assert "sex is read from 'Sexo'; 'h' is 'male'; 'm' is 'female'; '9' is missing" in cohort.mapping


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("  ", "\t").encode(),
        lambda text: text.replace("  ", "\xa0\xa0").encode("cp1252"),
        lambda text: text.replace("columns", "Columns").replace("sex", "SEX").replace("[9]", "9.0").encode(),
        lambda text: text.replace("[-99]", "'\u221299'").replace("version: 1", "version: '1.0'").encode(),
        lambda text: text.replace("PHQ total", "\u201cPHQ total\u201d").replace("-99", "\u201399").encode(),
    ],
)
def test_it_reads_the_same_however_it_is_saved(tmp_path, saved):
    (tmp_path / "clean.yaml").write_text(DICTIONARY)
    (tmp_path / "saved.yaml").write_bytes(saved(DICTIONARY))
    clean, found = (
        replace(read_dictionary(tmp_path / f"{name}.yaml"), path=None) for name in ("clean", "saved")
    )
    assert found == clean


def test_codes_are_the_tables_own_words_and_not_yamls(tmp_path):
    dictionary = "columns:\n  smoker:\n    codes: {010: no, on: yes, null: no, Day-1: yes, day 1: no}"
    rows = "".join(f"\n{code},{code},{code}" for code in ("010", "ON", "null", "day-1", "Day 1"))
    smoker = Attribute(name="smoker", column="smoker", classes=("no", "yes"))
    cohort = read_with(tmp_path, f"path,participant,smoker{rows}", None, dictionary, attributes=(smoker,))
    assert [person.attribute("smoker") for person in cohort.participants] == [0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 2\nnew_key: 1", "newer Sottovoce"),
        ("version: one", "line 1: version is 'one'"),
        ("version: 1\ncolums: {}", "line 2: 'colums' is not a key.*Did you mean columns"),
        ("columns:\n  sex:\n    H: male", "line 3: 'h' is not a key"),
        ("columns: [sex]", "line 1: columns must be lines of key: value"),
        ("columns:\n  sex:\n    codes:\n      1: male\n      1.0: female", "line 5: '1.0' is already set"),
        ("columns:\n  sex:\n    codes:\n      1: [male]", "line 4: 1 must be a single value"),
        ("columns:\n  sex:\n    codes: {1:male}", "line 3: .*no meaning"),
        ("columns:\n  agitation:\n    codes: {mild: 0,5}", "line 3: .*decimal point"),
        ("columns:\n  phq8: {sum: [a, b]}", "line 2: phq8 is the sum of eight"),
        ("columns:\n  vhi: {sum: [a, b], column: c}", "line 2: vhi has both"),
        ("missing: 9,99", "line 1: '9,99' could be one value or several"),
        ("decimal_mark: dot", "line 1: decimal_mark is 'dot'. Write comma or point"),
        ("#" * 1_000_001, "limit of 1 MB"),
        ("missing: " + "[" * 30 + "]" * 30, "more than 20 deep"),
    ],
    ids=lambda text: text[:30],
)
def test_a_faulty_dictionary_gets_its_line_and_the_cure(tmp_path, text, message):
    with pytest.raises(SottovoceError, match=rf"dictionary\.yaml.*{message}"):
        read_with(tmp_path, "path,participant\na,1", None, text)


def test_a_declared_column_that_is_absent_is_named_and_nothing_stands_in_for_it(tmp_path):
    cohort = read_with(tmp_path, "path,participant,phq8\na,1,20", None, "columns: {phq8: PHQ totl}")
    assert cohort.recordings[0].depression is None
    assert "none of these tables has: 'PHQ totl'" in passed_over(cohort)


@pytest.mark.parametrize("written", ["1", "1.0", '"1,00"', "1.", "1.00E+00"])
def test_a_code_is_never_taken_for_the_number_that_it_looks_like(tmp_path, written):
    dictionary = "columns: {depression: {codes: {1: no, 2: yes}}}"
    cohort = read_with(tmp_path, f"path,participant,depression\na,1,{written}", None, dictionary)
    assert cohort.recordings[0].depression == 0


def test_once_sex_has_codes_no_letter_is_assumed(tmp_path):
    cohort = read_with(
        tmp_path, "path,participant,sex\na,1,H\nb,2,M", None, "columns: {sex: {codes: {H: M}}}"
    )
    assert [person.sex for person in cohort.participants] == ["male", None]


def test_items_are_summed_and_one_blank_leaves_the_total_missing(tmp_path):
    items = [f"phq{item}" for item in range(1, 9)]
    dictionary = f"columns:\n  phq8:\n    sum: {', '.join(items)}\n    codes: {{Often: 2}}\n    missing: 9"
    manifest = f"path,participant,{','.join(items)}\na,1{',1' * 6},Often,2\nb,2{',1' * 8}\nc,3{',3' * 7},9"
    assert labels(read_with(tmp_path, manifest, None, dictionary), "depression") == {
        "1": [1],
        "2": [0],
        "3": [None],
    }
    with pytest.raises(SottovoceError, match=r"line 4: phq8 is '7'.*from 0 to 3"):
        read_with(tmp_path, manifest.replace("9", "7"))


@pytest.mark.parametrize(
    ("speakers", "kept"), [("[B]", [2, 4]), ("{p1: A, b.wav: B}", [1, 4]), ("{p1: [A, B], p2: b}", [1, 2, 4])]
)
def test_only_the_participants_turns_are_trained_on_and_scored(tmp_path, speakers, kept):
    manifest = "path,participant,who,start\na.wav,p1,A,1\na.wav,p1,B,2\nb.wav,p2,A,3\nb.wav,p2,B,4"
    cohort = read_with(tmp_path, manifest, None, f"columns: {{speaker: who}}\nspeakers: {speakers}")
    assert [recording.source.spans[0][0] for recording in cohort.recordings] == kept
    assert [source.spans[0][0] for _, source in manifest_items(tmp_path / "m.csv")] == kept
    assert len(manifest_people(tmp_path / "m.csv")) == len(kept)
    assert "other speakers were left out" in passed_over(cohort)


def test_a_participant_whose_speaker_is_not_declared_is_an_error(tmp_path):
    with pytest.raises(SottovoceError, match=r"line 3: .*which speaker"):
        read_with(tmp_path, "path,participant,speaker\na,p1,A\nb,p2,A", None, "speakers: {p1: A}")


def test_a_real_site_needs_the_decimal_mark_declared(tmp_path):
    manifest = 'path,participant,end\na,1,"12,125"\nb,2,"0,5"'
    with misfits_as_blanks():
        assert len(read_with(tmp_path, manifest).recordings) == 1
        declared = read_with(tmp_path, manifest, None, "decimal mark: comma")
    assert declared.recordings[0].source.spans == ((0, 12.125),)


def test_hospitals_with_different_tables_join_one_study(tmp_path):
    tables = {
        "north": ("dx\na,n1,2", "{column: dx, codes: {1: no, 2: yes}}"),
        "south": ("Case\nb,s1,1", "Case"),
    }
    for name, (rows, entry) in tables.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "manifest.csv").write_text(f"path,participant,{rows}")
        (tmp_path / name / "Dictionary.yml").write_text(f"columns:\n  disorder: {entry}")
    spec = DataSpec(tasks=(Binary(name="disorder", column="disorder"),))
    cohorts = read_corpora([tmp_path / name for name in tables], spec=spec)
    assert [labels(cohort, "disorder") for cohort in cohorts] == [{"n1": [1]}, {"s1": [1]}]
    (named := tmp_path / "other.yaml").write_text("columns: {disorder: {column: Case, codes: {1: no}}}")
    assert labels(read_corpus(tmp_path / "south", spec=spec, dictionary=named), "disorder") == {"s1": [0]}


def test_the_manuals_examples_are_dictionaries(tmp_path):
    examples = blocks("dictionary", "yaml")
    assert examples
    for text in examples:
        (tmp_path / "d.yaml").write_text(text)
        assert read_dictionary(tmp_path / "d.yaml").described()


def test_every_command_that_takes_labels_or_a_manifest_takes_a_dictionary():
    commands = typer.main.get_command(app).commands
    for name in (
        "check",
        "simulate",
        "compare",
        "plan",
        "evaluate",
        "adapt",
        "score",
        "embed",
        "transcribe",
        "pretrain",
    ):
        assert "dictionary" in [option.name for option in commands[name].params], name


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)])


def test_check_accounts_for_every_value(tmp_path):
    for number, name in enumerate("abc"):
        write(tmp_path / f"{name}.wav", tone(400 + 50 * number))
    (tmp_path / "m.csv").write_text(MANIFEST.replace(",9,", ",X,"))
    (tmp_path / "l.csv").write_text(TABLE)
    (tmp_path / "d.yaml").write_text(DICTIONARY)
    command = [tmp_path / "m.csv", "--labels", tmp_path / "l.csv", "--dictionary", tmp_path / "d.yaml"]
    columns = {one["name"]: one for one in json.loads(check(*command, "--json").stdout)["columns"]}
    assert (columns["phq8"]["table"], columns["phq8"]["column"]) == ("l.csv", "PHQ total")
    assert columns["phq8"]["missing"] == {"rows": 1, "values": [{"value": "-99.0", "as": "", "rows": 1}]}
    text = check(*command).stdout
    for line in (
        "sex, from Sexo in m.csv",
        "2 read: 'H' as male (1), 'M' as female (1)",
        "1 not understood: 'X' (1)",
    ):
        assert line in text


def drafted(folder, *arguments):
    result = check(*arguments, "--draft-dictionary", folder / "dictionary.yaml")
    assert result.exit_code == 0, result.exception
    return (folder / "dictionary.yaml").read_text()


def test_a_draft_marks_each_guess_and_is_refused_at_a_site_until_confirmed(tmp_path):
    manifest = tmp_path / "m.csv"
    manifest.write_text(
        "Our clinic's recordings\nNo.: #;Fichier;Sexo;PHQ8 Score;Agitación;duration\n"
        "1;a.wav;H;14;None;3\n2;b.wav;M;-99;2;4"
    )
    text = drafted(tmp_path, manifest)
    declared = [line for line in text.splitlines()[7:] if line.strip(" ")[:1] not in "#" and line[-1] != ":"]
    assert len(declared) == 9
    assert all("# GUESS" in line for line in declared)
    cohort = read_corpus(manifest)
    found = [(p.id, p.sex, r.depression, r.agitation) for p in cohort.participants for r in p.recordings]
    assert found == [("1", "male", 1, 0), ("2", "female", None, 2)]
    assert "still a draft" in passed_over(cohort)
    with misfits_as_blanks(), pytest.raises(SottovoceError, match="still a draft"):
        read_corpus(manifest)
    (tmp_path / "dictionary.yaml").write_text(text.replace("\ndraft: true", ""))
    assert not read_corpus(manifest).passed_over
    assert "already exists" in str(
        check(manifest, "--draft-dictionary", tmp_path / "dictionary.yaml").exception
    )


REDCAP = """\
Variable / Field Name,Form Name,Field Type,Field Label,"Choices, Calculations, OR Slider Labels"
study_no,intake,text,Study number,
q1,intake,radio,Sex at birth,"1, Female | 2, Male | 9, Unknown"
mdd,intake,radio,Diagnosis,"1, No | 2, Yes"
dx,intake,checkbox,Other diagnoses,"1, Asthma | -1, None of these"
"""


@pytest.mark.parametrize("alone", [True, False])
def test_a_draft_takes_its_codes_from_redcaps_own_dictionary(tmp_path, alone):
    (redcap := tmp_path / "redcap.csv").write_text(REDCAP)
    manifest, table = "path,participant\na,1\nb,2", "study_no,q1,mdd,dx____1\n1,1,1,0\n2,9,2,1"
    (tmp_path / "m.csv").write_text(manifest)
    (tmp_path / "labels.csv").write_text(table)
    together = [tmp_path / "m.csv", "--labels", tmp_path / "labels.csv", "--redcap-dictionary", redcap]
    assert "dx____1  # None of these" in drafted(tmp_path, *([redcap] if alone else together))
    cohort = read_with(tmp_path, manifest, table)
    assert [(p.sex, p.recordings[0].depression) for p in cohort.participants] == [("female", 0), (None, 1)]


def test_any_heading_or_value_survives_the_draft(tmp_path):
    odd = ["- a: b", "[x], #y", "\u2028\x1b", "\U0001f600 \\", "'", "null"]
    rows = "".join(f'\n{n}.wav,{n},"{value}"' for n, value in enumerate(odd))
    (tmp_path / "m.csv").write_text(f'path,"Patient: [no], #1",Gender{rows}')
    drafted(tmp_path, tmp_path / "m.csv")
    assert len(read_corpus(tmp_path / "m.csv").participants) == len(odd)
