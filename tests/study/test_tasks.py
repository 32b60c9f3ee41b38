"""Tasks and attributes, as a study declares them and as a site's policy allows them."""

import pytest

from sottovoce.client.policy import Policy
from sottovoce.errors import SottovoceError
from sottovoce.methods.build import build_learner
from sottovoce.resolver import load_study
from sottovoce.study.load import study_yaml

STUDY = """\
tasks:
  disorder: {kind: Binary, column: dx, target: Sensitivity 0.8}
  vhi: {kind: score, range: [0, 120]}
  emotion: {kind: classes, classes: [ANG, NEU, SAD]}
attributes:
  smoker: {classes: [no, casual smoker, yes]}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "s.yaml").write_text(text)
        return load_study(str(path), {})

    return load


def test_a_study_declares_its_tasks_and_a_resolved_one_keeps_them(load):
    spec = (study := load(STUDY)).data_spec()
    assert [name for task in spec.tasks for name in task.outputs] == [
        *("disorder", "vhi", "emotion.ANG", "emotion.NEU", "emotion.SAD")
    ]
    assert (spec.tasks[0].column, spec.attributes[0].classes) == ("dx", ("no", "casual smoker", "yes"))
    assert load(study_yaml(study)).digest() == study.digest() != load("name: default").digest()


def test_each_output_has_its_own_value_of_the_narrow_code_and_a_site_trains_only_its_own(load):
    study = load(STUDY)
    learner = build_learner(study, ["vhi", "emotion"])
    assert learner.model.state.live.nonzero().flatten().tolist() == [
        5 * copy + place for copy in range(4) for place in (1, 2, 3, 4)
    ]
    trained = " ".join(learner.scales(study.stages[-1], ["emotion"]))
    assert "rows.emotion" in trained and "vhi" not in trained


@pytest.mark.parametrize(
    ("task", "said"),
    [
        ("a: {}", "needs a kind: binary, score, classes"),
        ("a: {kind: score}", "needs its range"),
        ("a: {kind: score, range: [4, 0]}", "from low to high"),
        ("a: {kind: score, range: [0, 4], cutoff: 9}", "cutoff within its range"),
        ("a: {kind: binary, classes: [x, y]}", "has no classes"),
        ("a: {kind: classes, classes: [x, X]}", "must all differ"),
        ("a: {kind: binary, class_weights: [1, 2, 3]}", "needs 2 class_weights"),
        ("a: {kind: binary, target: recall 0.8}", "such as sensitivity 0.8"),
        ("a: {kind: binary, colum: b}", "Did you mean column?"),
        ("depression: {kind: score, range: [0, 24]}", "is always a probability"),
        ("path: {kind: binary}", "cannot be a name"),
        ("type: {kind: binary}", "with column: type"),
    ],
)
def test_a_faulty_task_is_named_with_its_line(load, task, said):
    with pytest.raises(SottovoceError, match="yaml, line 2") as refusal:
        load(f"tasks:\n  {task}")
    assert said in str(refusal.value)


def test_a_policy_allows_columns_so_a_tasks_name_cannot_smuggle_another(load):
    policy = Policy(cohort="a", declared_size=10, tasks=("depression", "vhi"))
    assert policy.card(load("tasks: {depression: {column: hiv}}")).tasks == ()
    assert policy.card(load(STUDY)).tasks == ("vhi",) and not policy.data_spec(load(STUDY)).attributes


@pytest.mark.parametrize(
    ("form", "item", "limit"),
    [
        ("tasks: {%s}", "n{}: {{kind: binary}}", 16),
        ("tasks: {a: {kind: classes, classes: [%s]}}", "n{}", 32),
        ("attributes: {%s}", "n{}: {{classes: [a, b]}}", 8),
        ("attributes: {a: {classes: [%s]}}", "n{}", 12),
        ("recorded_tasks: [%s]", "n{}", 200),
        ("stages: [%s]", "{{name: n{}}}", 20),
        ("outside_models: {%s}", "n{}: " + "a" * 64, 8),
    ],
    ids=lambda value: str(value)[:30],
)
def test_one_item_past_a_limit_is_refused_with_the_limit(load, form, item, limit):
    with pytest.raises(SottovoceError, match=rf"s\.yaml, line 1: .*\b{limit}\b"):
        load(form % ", ".join(map(item.format, range(limit + 1))))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"name: {'a' * 101}", "100"),
        (f"tasks: {{{'a' * 41}: {{kind: binary}}}}", "up to 40"),
        (f"tasks: {{a: {{kind: binary, column: {'a' * 101}}}}}", "100"),
        ("stages: [{rounds: 100001}]", "100,?000\\b"),
        ("voting: {seeds: 10}", "9"),
        ("privacy: {aggregation: secure, largest_roster: 31}", "30"),
    ],
    ids=lambda value: value[:30],
)
def test_a_name_or_a_number_past_a_limit_is_refused_with_the_limit(load, text, said):
    with pytest.raises(SottovoceError, match=rf"s\.yaml, line 1: .*{said}"):
        load(text)
