import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sottovoce.errors import SottovoceError
from sottovoce.resolver import load_study
from sottovoce.study.load import presets, study_yaml
from sottovoce.study.schema import Study

STUDY = """\
# Città
name: café 007
privacy:
  epsilon: 2.5
  delta: 1e-6
model:
  state_width: int6
stages:
  - rounds: 010
    objectives: {task: 1, mine: 0.1}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **flags):
        (path := tmp_path / "s.yaml").write_bytes(text.encode(encoding))
        return load_study(str(path), flags)

    return load


def test_it_reads_what_was_written(load):
    study = load(STUDY)
    assert (study.name, study.privacy.epsilon, study.privacy.delta) == ("café 007", 2.5, 1e-6)
    assert (study.stages[0].rounds, study.objective_names) == (10, ["task", "mine"])


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        *((str, encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")),
        (lambda text: text.replace("\n", "\r\n"), "utf-8"),
        (lambda text: text.replace("\n", "  \n\n"), "utf-8"),
        (lambda text: text.replace("\n  ", "\n\t"), "utf-8"),
        (lambda text: text.replace("  ", "\xa0\xa0"), "utf-8"),
        (lambda text: text.replace("epsilon", "Epsilon ").replace("int6", "INT6"), "utf-8"),
        (lambda text: text.replace("state_width", "State-Width"), "utf-8"),
        (lambda text: "---\n" + text.replace("2.5", '"2.5"'), "utf-8"),
        (lambda text: text.replace("2.5", "2,5"), "utf-8"),
    ],
)
def test_it_reads_the_same_however_it_was_saved(load, change, encoding):
    assert load(change(STUDY), encoding) == load(STUDY)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "name: a\nprivacy:\n  epsilom: 1",
            "line 3: there is no setting named epsilom. Did you mean epsilon",
        ),
        ("name: a\nepsilon: 1", "line 2: epsilon belongs under privacy"),
        ("privacy:\n  epsilon: 0", "line 2: epsilon must be from 0.01 to 100, or inf .*, not 0"),
        ("privacy:\n  epsilon: .nan", "line 2: epsilon must"),
        ("privacy:\n  epsilon: yes", "line 2: epsilon must be a number"),
        ("privacy:\n  epsilon:", "line 2: epsilon must be a number, but is blank"),
        ("privacy:\n  epsilon: 1\n  epsilon: 8", "line 3: epsilon is already set on line 2"),
        ("privacy: 3", "line 1: privacy must hold lines of key: value"),
        ("stages:\n- rounds: 1,000", "line 2: rounds must .* no commas"),
        ("stages:\n- name: a\n- round: 3", "line 3: .* Did you mean rounds"),
        ("stages:\n  rounds: 3", "line 1: stages must be a list"),
        (
            "stages:\n- objectives:\n    task: 1\n    tmea: 1",
            "line 4: .* objective named tmea. Did you mean tmae",
        ),
        ("stages:\n- objectives: {task: 0}", "line 2: objectives must give at least one"),
        ("stages:\n- train: {adaptor: 1}", "line 2: .* block named adaptor. Did you mean adapter"),
        ("stages:\n- train: {mine: 1}", "line 2: this stage trains no part of the model"),
        ("methods:\n  mine:\n    sorce: transcripts", "line 3: .* Did you mean source"),
        ("model:\n  backbone: resnet", "line 2: there is no backbone named resnet. Choose from whisper-tiny"),
        ("model:\n  backbone: lstm", "line 2: .*"),
        (
            "model:\n  backbone: mobilenetv3",
            "line 2: only these have public weights: .*compact. Set model.weights",
        ),
        ("front_end:\n  mels: 80", "line 1: the public weights were trained on another front end"),
        ("model:\n  weights: gone.safetensors", "line 2: .*gone.safetensors does not exist"),
        ("preset: mpib", "line 1: .* Did you mean mp-ib"),
        ("version: 3", "line 1: this study was written for a newer Sottovoce"),
        ("name: a\n  b: [", "line 2: is not valid YAML"),
        ("- a", "line 1: the file must be lines of key: value"),
        ("", "is empty"),
        ("a: " + "[" * 5000, "nested more than 20 deep"),
        ("a: &a [*a]", "nested more than 20 deep"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12)),
            "20,000 values",
        ),
        ("#" * 1_000_001, "larger than the limit"),
    ],
    ids=lambda value: value[:40],
)
def test_a_fault_gets_the_file_the_line_and_the_cure(load, text, message):
    with pytest.raises(SottovoceError, match=rf"s\.yaml.*{message}"):
        load(text)


def test_a_python_tag_runs_nothing(load):
    assert load("name: !!python/name:os.getcwd plain").name == "plain"


def test_flags_beat_the_file_and_the_file_beats_its_preset(load):
    study = load("preset: ussd\nvoting: {seeds: 3}\nprivacy: {epsilon: 1}", epsilon=8)
    assert (study.privacy.epsilon, study.voting.seeds, study.voting.rule) == (8, 3, "majority")
    with pytest.raises(SottovoceError, match=r"^--epsilon: epsilon must be .*, not -1\.$"):
        load(STUDY, epsilon=-1.0)


@pytest.mark.parametrize("preset", presets())
def test_the_resolved_study_reads_back_the_same(load, preset):
    study = load_study(preset, {"epsilon": math.inf})
    assert load(study_yaml(study)).digest() == study.digest()


@pytest.mark.parametrize("name", ["no", "NA", "007", "1e3", "null"])
def test_a_name_stays_text(load, name):
    assert load(study_yaml(load(f"name: '{name}'"))).name == name


def test_every_voter_gets_a_share_of_the_budget(load):
    stage_runs = load("voting: {seeds: 2, text_model: a}\nstages: [{share: 1}, {share: 3}]").stage_runs()
    assert [(stage_run.member, stage_run.text, stage_run.share) for stage_run in stage_runs] == [
        (0, False, 0.25), (0, False, 0.75), (1, False, 0.25), (1, False, 0.75), (2, True, 1), (3, True, 1),
    ]  # fmt: skip


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(0, len(STUDY)), st.integers(0, 12), st.text(" \n:-[]{},&*!?#'\"<0ex.\t\0²", max_size=6))
def test_any_slip_of_the_hand_gives_a_study_or_a_message_with_the_file(tmp_path_factory, at, lost, typed):
    (path := tmp_path_factory.getbasetemp() / "slip.yaml").write_text(STUDY[:at] + typed + STUDY[at + lost :])
    try:
        assert load_study(str(path)).privacy.epsilon > 0
    except SottovoceError as error:
        assert "slip.yaml" in str(error)


def test_a_weights_file_enters_the_digest_by_content_and_not_by_place(tmp_path):
    digests = []
    for name, content in (("a", b"one"), ("b", b"one"), ("c", b"two")):
        (tmp_path / name).write_bytes(content)
        digests.append(Study(model={"weights": str(tmp_path / name)}).digest())
    assert digests[0] == digests[1] != digests[2]
