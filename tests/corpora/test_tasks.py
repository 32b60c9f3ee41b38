"""Any label and any attribute: from a manifest, a second table, or what a layout knows."""

import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from sottovoce.cli.data import check
from sottovoce.corpora.confounds import label_warnings
from sottovoce.corpora.read import read_corpora, read_corpus
from sottovoce.corpora.speech import pass_on_warnings
from sottovoce.corpora.synthetic.bridge2ai import released_spectrogram, write_spectrograms
from sottovoce.errors import SottovoceError
from sottovoce.progress import SILENT, Recorder
from sottovoce.tasks import AGITATION, Attribute, Binary, Classes, DataSpec, Score
from tests.support.audio import shared, tone, write
from tests.support.corpora import FORMS, labels, people, read, reasons, save

DISORDER = Binary(name="disorder", column="disorder")
VHI = Score(name="vhi", column="VHI total", range=(0, 120))
GRADE = Classes(name="grade", column="grade", classes=("none", "mild", "sévère"))
SMOKER = Attribute(name="smoker", column="smoker", classes=("no", "casual smoker", "yes"))
SPEC = DataSpec(tasks=(DISORDER, VHI, GRADE), attributes=(SMOKER,))
ROWS = [
    ["path", "participant", "disorder", "VHI  Total", "Grade", "smoker", "depression"],
    ["a.wav", "p1", "yes", 12.5, "SÉVÈRE", None, "not read"],
    ["b.wav", "p1", "1E+00", None, "none", "Casual  smoker", None],
    ["c.wav", "p2", 0, 120, "NA", "no", None],
    ["d.wav", "p3", None, "NA", None, "Prefer not to answer", None],
]


@pytest.mark.parametrize("form", FORMS)
def test_each_kind_of_label_is_read_from_its_column(tmp_path, form):
    cohort = read_corpus(save(tmp_path / "m.csv", ROWS, form), spec=SPEC)
    assert labels(cohort, "disorder") == {"p1": [1, 1], "p2": [0], "p3": [None]}
    assert labels(cohort, "vhi") == {"p1": [12.5, None], "p2": [120], "p3": [None]}
    assert labels(cohort, "grade") == {"p1": [2, 0], "p2": [None], "p3": [None]}
    assert [person.attribute("smoker") for person in cohort.participants] == [1, 0, None]
    assert [column.name.lower() for column in cohort.unused_columns] == ["depression"]


def test_labels_can_be_replaced_and_the_released_attributes_follow(tmp_path):
    [recording] = read(
        tmp_path, "path,participant,agitation,disorder\na,1,3,1", tasks=(AGITATION, DISORDER)
    ).recordings
    changed = recording.with_labels({"agitation": None, "depression": 1, "disorder": None, "vhi": 4})
    assert (recording.agitation, recording.label("agitation"), recording.label("disorder")) == (3, 3, 1)
    assert [changed.agitation, changed.depression, changed.label("disorder"), changed.label("vhi")] == [
        None,
        1,
        None,
        4,
    ]


@pytest.mark.parametrize(
    ("task", "text", "message"),
    [
        (DISORDER, "disordr\na,1,1", "no column 'disorder'.*Did you mean 'disordr' .line 1 of m.csv"),
        (DISORDER, "x\na,1,1", "no column 'disorder'.*The columns are 'path', 'participant', 'x'"),
        (DISORDER, "disorder\na,1,1\nb,2,2", "line 3: disorder is '2'"),
        (VHI, "vhi total\na,1,121", "line 2: vhi total is '121'.*from 0 to 120"),
        (GRADE, "grade\n\na,1,milt", "line 3: grade is .*milt.*Did you mean .?mild"),
        (Score(name="depression", column="depression", range=(0, 63)), "x\na,1,1", "no column 'depression'"),
    ],
)
def test_a_fault_gets_the_file_the_line_and_the_nearest_match(tmp_path, task, text, message):
    with pytest.raises(SottovoceError, match=rf"m\.csv.*{message}"):
        read(tmp_path, f"path,participant,{text}", tasks=(task,))


def test_a_column_need_be_in_only_one_corpus_and_only_at_a_site_that_trains_on_it(tmp_path):
    full = save(tmp_path / "full.csv", ROWS)
    bare = save(tmp_path / "bare.csv", [["path", "participant", "disorder"], ["z.wav", "q", 1]])
    assert labels(read_corpora([bare, full], spec=SPEC)[0], "vhi") == {"q": [None]}
    assert labels(read_corpus(bare, spec=SPEC, needed=["disorder"]), "disorder") == {"q": [1]}
    with pytest.raises(SottovoceError, match="no column 'grade'"):
        read_corpus(bare, spec=SPEC, needed=["grade"])


VISITS = "path,participant,session\na,001,Visit 1\nb,001,visit 2\nc,002,visit 1\nd,003,visit 1"
REDCAP = [
    ["record_id", "redcap_event_name", "sex", "age", "smoker", "disorder", "vhi total", "grade"],
    ["001", "enrolment_arm_1", "F", 40, "yes", 1, None, None],
    ["001", "visit_1_arm_1", None, None, None, None, 30.5, "mild"],
    ["001", "visit_3_arm_1", None, None, None, None, 90, None],
    ["002", "enrolment_arm_1", "M", 50, "no", 0, None, None],
    ["002", "visit_1_arm_1", None, None, None, None, 5, "mild"],
    ["002", "visit_1_arm_1", None, None, None, None, 6, None],
    ["3", "visit_1_arm_1", None, None, None, 1, 7, None],
]


@pytest.mark.parametrize("form", FORMS)
def test_a_redcap_export_is_joined_on_participant_and_event(tmp_path, form):
    table = save(tmp_path / "labels.csv", REDCAP, form)
    cohort = read(tmp_path, VISITS, tasks=SPEC.tasks, attributes=(SMOKER,), labels=table)
    assert labels(cohort, "disorder") == {"001": [1, 1], "002": [0], "003": [None]}
    assert labels(cohort, "vhi") == {"001": [30.5, None], "002": [None], "003": [None]}
    assert [(p.sex, p.age, p.attribute("smoker")) for p in cohort.participants] == [
        ("female", 40, 2),
        ("male", 50, 0),
        (None, None, None),
    ]
    assert "one visit's vhi two values" in reasons(cohort)
    assert "1 person has no row" in " ".join(cohort.warnings)
    assert "'003' is not in labels" in cohort.local_notes[0]


def test_what_a_person_is_given_does_not_depend_on_anyone_else(tmp_path):
    spec = {"tasks": SPEC.tasks, "labels": save(tmp_path / "labels.csv", REDCAP)}
    alone = people(read(tmp_path, VISITS.split("\nc")[0], **spec))["001"]
    assert people(read(tmp_path, VISITS + "\ne,002,enrolment\nf,002,visit 3", **spec))["001"] == alone


def test_a_table_with_no_sessions_labels_the_whole_person(tmp_path):
    table = save(tmp_path / "labels.csv", [["Participant_ID", "phq8"], ["001", 12], ["002", 3]])
    assert labels(read(tmp_path, VISITS, labels=table), "depression") == {
        "001": [1, 1],
        "002": [0],
        "003": [None],
    }


def test_without_sessions_a_label_that_changes_is_not_guessed(tmp_path):
    cohort = read(
        tmp_path, "path,participant\na,001", tasks=(VHI, GRADE), labels=save(tmp_path / "l.csv", REDCAP)
    )
    assert (labels(cohort, "vhi"), labels(cohort, "grade")) == ({"001": [None]}, {"001": [1]})
    assert "rows disagree on vhi" in cohort.warnings[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["participant", "disorder"], ["1", 1]], "names nobody"),
        ([["partcipant", "disorder"], ["001", 1]], "Rename 'partcipant'"),
        ([["participant", "disorder"], ["001", "maybe"]], "line 2: disorder is 'maybe'"),
        (
            [["participant", "session", "disorder"], ["001", "1.0", 0]],
            "line 2: disorder differs from that of 'a'",
        ),
    ],
)
def test_a_faulty_table_of_labels_is_refused(tmp_path, rows, message):
    with pytest.raises(SottovoceError, match=rf"l\.csv.*{message}"):
        read(
            tmp_path,
            "path,participant,session,disorder\na,001,1,1",
            tasks=(DISORDER,),
            labels=save(tmp_path / "l.csv", rows),
        )


TASKS = "path,participant,task\na,1,Vowel_a\nb,1,rainbow passage\nc,2,vowels\nd,3,\ne,4,vowel-2"


def test_a_study_chooses_among_a_manifests_recorded_tasks(tmp_path):
    assert len(read(tmp_path, TASKS).recordings) == 5
    cohort = read(tmp_path, TASKS, recorded_tasks=("vowel", "rainbowpassage"))
    assert ([r.name for r in cohort.recordings], list(people(cohort))) == (["a", "b", "e"], ["1", "4"])
    assert "task vowels (1 recording): the study does not choose it" in reasons(cohort)
    with pytest.raises(
        SottovoceError, match=r"no recorded task 'rainbo passage'. Did you mean 'rainbow passage'"
    ):
        read(tmp_path, TASKS, recorded_tasks=("vowel", "rainbo passage"))
    one_site = read_corpus(tmp_path / "m.csv", spec=DataSpec(recorded_tasks=("vowels", "cough")), needed=())
    assert list(people(one_site)) == ["2"]


@pytest.fixture
def bridge2ai(tmp_path):
    sound = released_spectrogram(tone(440))
    takes = [
        ("01", "A", "rainbowpassage"),
        ("01", "B", "story-recall"),
        ("02", "A", "Naming-Animals"),
        ("03", "A", "story-recall"),
    ]
    write_spectrograms(
        tmp_path / "features/torchaudio_spectrogram.parquet", [(*take, sound) for take in takes]
    )
    tables = {
        "questionnaire/vhi10": [
            ["participant_id", "vhi_session_id", "vhi total"],
            ["01", "A", 20],
            ["01", "B", 31],
        ],
        "confounders/confounders": [
            ["participant_id", "confounders_session_id", "smoker"],
            ["01", "A", "Yes"],
        ],
        "diagnosis/parkinsons_disease": [["participant_id"], ["01"]],
        "diagnosis/control": [["participant_id"], ["01"], ["02"]],
    }
    for name, rows in tables.items():
        save(tmp_path / f"phenotype/{name}.tsv", rows)
    return tmp_path


def test_any_bridge2ai_column_and_recorded_task_can_be_used(bridge2ai):
    assert [r.task for r in read_corpus(bridge2ai).recordings] == ["story-recall"] * 2
    diagnosed = Binary(name="parkinsons", column="diagnosis.parkinsons_disease")
    chosen = ("rainbow-passage", "naming-animals", "story-recall")
    cohort = read_corpus(
        bridge2ai, spec=DataSpec(tasks=(VHI, diagnosed), attributes=(SMOKER,), recorded_tasks=chosen)
    )
    assert labels(cohort, "vhi") == {"01": [20, 31], "02": [None], "03": [None]}
    assert labels(cohort, "parkinsons") == {"01": [1, 1], "02": [0], "03": [None]}
    assert people(cohort)["01"].attribute("smoker") == 2
    with pytest.raises(SottovoceError, match=r"no column 'vhi_totl'.*Did you mean 'vhi total'"):
        read_corpus(bridge2ai, spec=DataSpec(tasks=(Score(name="v", column="vhi_totl", range=(0, 40)),)))


def test_crema_d_knows_its_emotions_and_its_actors(tmp_path):
    for clip in ("1001_DFA_SAD_XX", "1001_IEO_ANG_HI"):
        write(tmp_path / f"AudioWAV/{clip}.wav", tone(440))
    save(tmp_path / "VideoDemographics.csv", [["ActorID", "Race"], [1001, "Asian"]])
    emotion = Classes(name="emotion", column="emotion", classes=("ANG", "SAD"))
    race = Attribute(name="race", column="race", classes=("Caucasian", "Asian"))
    cohort = read_corpus(tmp_path, spec=DataSpec(tasks=(emotion,), attributes=(race,)))
    assert (labels(cohort, "emotion"), cohort.participants[0].attribute("race")) == ({"1001": [1, 0]}, 1)
    with pytest.raises(SottovoceError, match=r"1001_DFA_SAD_XX\.wav: emotion is .?SAD"):
        read_corpus(
            tmp_path, spec=DataSpec(tasks=(Classes(name="e", column="emotion", classes=("ANG", "NEU")),))
        )


def test_daic_gives_its_phq8_total_and_any_column_of_its_split_files(tmp_path):
    write(tmp_path / "300_AUDIO.wav", tone(440))
    save(tmp_path / "300_TRANSCRIPT.csv", [["start_time", "stop_time", "speaker"], [0, 1, "Participant"]])
    save(tmp_path / "train_split.csv", [["Participant_ID", "PHQ_Score", "PCL-C (PTSD)"], [300, 14, 1]])
    tasks = (Score(name="phq8", column="phq8", range=(0, 24)), Binary(name="ptsd", column="PCL-C (PTSD)"))
    [recording] = read_corpus(tmp_path, spec=DataSpec(tasks=tasks)).recordings
    assert (recording.label("phq8"), recording.label("ptsd"), recording.depression) == (14, 1, None)


def reported(cohort) -> str:
    pass_on_warnings([cohort], recorder := Recorder(SILENT))
    return " ".join(recorder.warnings)


@pytest.mark.parametrize(
    ("task", "rows", "warning"),
    [
        (DISORDER, "a,1,0\nb,1,1", "only one person"),
        (DISORDER, "a,1,1\nb,2,1", "Every label of disorder is the same"),
        (DISORDER, "a,1,1\nb,1,0\nc,2,", "Only one person has a label"),
        (DISORDER, "a,1,\nb,2,", "No recording has a label"),
        (GRADE, "a,1,none\nb,2,mild", "No recording has grade 'sévère'"),
    ],
)
def test_data_that_can_teach_nothing_gets_a_warning(tmp_path, task, rows, warning):
    assert warning in reported(read(tmp_path, f"path,participant,{task.column}\n{rows}", tasks=(task,)))


@pytest.mark.parametrize("task", [DISORDER, VHI, GRADE], ids=lambda task: task.kind)
@pytest.mark.parametrize("cause", ["age", "sex", "site", "smoker", None])
def test_a_confound_is_named_and_nothing_else_is(tmp_path, task, cause):
    rng, rows = (
        np.random.default_rng(0),
        [["path", "participant", task.column, "age", "sex", "site", "smoker"]],
    )
    for person in range(80):
        ill = person % 2
        high = {name: ill ^ (rng.random() < (0.1 if name == cause else 0.5)) for name in rows[0][3:]}
        label = {"binary": ill, "score": 20 + 40 * ill, "classes": GRADE.classes[ill * (1 + person % 4 // 2)]}
        about = [
            40 + 20 * high["age"] + rng.integers(9),
            "FM"[high["sex"]],
            high["site"],
            ("no", "yes")[high["smoker"]],
        ]
        rows.append([person, f"p{person}", label[task.kind], *about])
    cohort = read_corpus(save(tmp_path / "m.csv", rows), spec=DataSpec(tasks=(task,), attributes=(SMOKER,)))
    assert len(label_warnings([cohort])) == bool(cause)
    assert not cause or ("site alone" if cause == "site" else f"confounded with {cause}") in reported(cohort)


def test_age_is_confounded_with_parkinsons_in_the_real_set():
    spec = DataSpec(tasks=(Binary(name="parkinsons", column="parkinsons"),))
    assert "parkinsons is confounded with age" in reported(read_corpus(shared("parkinsons"), spec=spec))


def test_check_reads_as_a_study_would(tmp_path):
    for number, name in enumerate("abcd"):
        write(tmp_path / f"{name}.wav", tone(400 + 50 * number))
    (tmp_path / "s.yaml").write_text(
        "tasks:\n  disorder: {kind: binary}\n  grade: {kind: classes, classes: [none, mild, sévère]}\n"
        "attributes:\n  smoker: {classes: [no, casual smoker, yes]}\n"
    )
    (app := typer.Typer()).command()(check)
    command = [str(save(tmp_path / "m.csv", ROWS)), "--study", str(tmp_path / "s.yaml")]
    found = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert found["tasks"]["disorder"]["classes"]["1"] == {"people": 1, "recordings": 2}
    assert found["attributes"]["smoker"] == {"classes": {"no": 1, "casual smoker": 1, "yes": 0}, "missing": 1}
    assert [column["name"] for column in found["unused_columns"]] == ["VHI  Total", "depression"]
    text = CliRunner().invoke(app, command).stdout
    for expected in ("1 of 2 labelled people", "1 none, 0 mild, 1 sévère", "'VHI  Total' in m.csv"):
        assert expected in text


def test_a_class_matches_in_either_unicode_form(tmp_path):
    for declared, written in (("s\u00e9v", "se\u0301v"), ("se\u0301v", "s\u00e9v")):
        task = Classes(name="grade", column="grade", classes=("mild", declared))
        assert labels(read(tmp_path, f"path,participant,grade\na,1,{written}", tasks=(task,)), "grade") == {
            "1": [1]
        }
