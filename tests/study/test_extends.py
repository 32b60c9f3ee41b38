"""A study that starts from a preset or from another file."""

import shutil

import pytest

from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.registry import COMPACT
from sottovoce.resolver import load_study
from sottovoce.study.load import presets, study_yaml
from tests.support.paths import EARLIEST


@pytest.fixture
def load(tmp_path):
    """Write some files, and load the first."""

    def load(files, **flags):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return load_study(str(tmp_path / next(iter(files))), flags)

    return load


@pytest.mark.parametrize("preset", presets())
@pytest.mark.parametrize("key", ["extends", "preset"])
def test_a_study_that_adds_nothing_to_a_preset_is_that_preset(load, key, preset):
    assert load({"s.yaml": f"{key}: {preset.upper()}"}).digest() == load_study(preset).digest()


def test_each_file_of_a_chain_beats_the_next_and_flags_beat_them_all(load):
    files = {
        "s.yaml": "extends: lab\\base.yaml\nprivacy: {epsilon: 1}\nvoting: {seeds: 2}",
        "lab/base.yaml": "extends: root.yml\nprivacy: {epsilon: 2, delta: 1e-6}\nvoting: {seeds: 3}",
        "lab/root.yml": "extends: ussd\nprivacy: {delta: 1e-7, calibration: 0.2}",
    }
    study = load(files, epsilon=5)
    assert (study.privacy.epsilon, study.privacy.delta, study.privacy.calibration) == (5, 1e-6, 0.2)
    assert (study.voting.seeds, study.voting.rule, study.name) == (2, "majority", "ussd")


def test_stages_are_replaced_whole_and_tasks_are_merged(load):
    study = load(
        {
            "s.yaml": "extends: base.yaml\nstages: [{rounds: 3}]\ntasks: {b: {kind: binary}, a: {column: x}}",
            "base.yaml": "stages: [{clip_norm: 9}, {}]\ntasks: {a: {kind: binary}}",
        }
    )
    assert [(stage.rounds, stage.clip_norm) for stage in study.stages] == [(3, 0.15)]
    assert [(task.name, task.column) for task in study.task_list] == [("a", "x"), ("b", "b")]


def test_auto_or_a_blank_undoes_what_a_parent_gives(load):
    files = {
        "s.yaml": "extends: base.yaml\nstages: Auto\nmodel: {backbone: auto}\nseed:",
        "base.yaml": "stages: [{rounds: 1}]\nmodel: {backbone: compact}\nseed: 3",
    }
    assert load(files).digest() == load_study(None).digest()


def test_a_parents_weights_are_found_beside_the_parent(load, tmp_path):
    (tmp_path / "lab").mkdir()
    weights = shutil.copy(COMPACT.path, tmp_path / "lab/w.safetensors")
    study = load({"s.yaml": "extends: lab/base.yaml", "lab/base.yaml": "model: {weights: w.safetensors}"})
    assert study.model.weights == str(weights)
    other = load(
        {"t.yaml": "extends: resolved.yaml\nmodel: {weights: public}", "resolved.yaml": study_yaml(study)}
    )
    assert (other.model.weights, other.model.backbone) == ("public", "compact")


def test_extending_an_earlier_releases_study_makes_a_new_one_with_its_settings():
    old = load_study(str(EARLIEST / "run/study.yaml"))
    new = load_study({"extends": str(EARLIEST / "run/study.yaml"), "name": "next"})
    assert (old.version, new.version) == (1, 2)
    assert (new.model, new.stages, new.privacy) == (old.model, old.stages, old.privacy)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"s.yaml": "name: a\nextends: s.yaml"}, r"s\.yaml, line 2: .*makes a circle"),
        (
            {"s.yaml": "extends: lab/b.yaml", "lab/b.yaml": "extends: ../s.yaml"},
            r"b\.yaml, line 1: extends leads back to .*s\.yaml",
        ),
        ({"s.yaml": "extends: gone.yaml"}, r"s\.yaml, line 1: .*gone\.yaml does not exist"),
        ({"s.yaml": "extends: lab", "lab/study.yaml": "name: a"}, r"line 1: .*is a folder.*lab/study\.yaml"),
        ({"s.yaml": "extends: vowel"}, "line 1: .*Did you mean vowels"),
        ({"s.yaml": "extends: [ussd, vowels]"}, "line 1: extends must name one"),
        ({"s.yaml": "extends:"}, "line 1: extends must name one"),
        ({"s.yaml": 'extends: "a\\0.yaml"'}, "line 1: extends must name one"),
        ({"s.yaml": "extends: ~nobody-here/a.yaml"}, r"line 1: .*does not exist"),
        ({"s.yaml": "model: {weights: ~nobody-here/a.sottovoce}"}, r"line 1: .*does not exist"),
        ({"s.yaml": "extends: ussd\npreset: ussd"}, "line 2: .*Keep only extends"),
        ({"s.yaml": "extends: b.yaml", "b.yaml": "name: a\nsites: 0"}, r"b\.yaml, line 2: sites must be"),
        ({"s.yaml": "extends: b.yaml", "b.yaml": "version: 99"}, r"b\.yaml, line 1: .*newer Sottovoce"),
        ({"s.yaml": "extends: b.yaml", "b.yaml": "a: ["}, r"b\.yaml, line 1: is not valid YAML"),
        (
            {"s.yaml": "extends: b.yaml", "b.yaml": "name: a\ntasks:\n  vhi: {kind: score}"},
            r"b\.yaml, line 3: the task vhi needs its range",
        ),
        ({"s.yaml": "extends: mp-ib\nmodel: {code: narrow}"}, r"s\.yaml, line 2: model needs code: shared"),
    ],
)
def test_an_error_names_the_file_and_the_line_to_correct(load, files, message):
    with pytest.raises(SottovoceError, match=message):
        load(files)


def test_a_chain_may_go_through_ten_files_and_no_more(load):
    def chain(parents):
        files = {f"{number}.yaml": f"extends: {number + 1}.yaml" for number in range(parents)}
        return files | {f"{parents}.yaml": "name: root"}

    assert load(chain(10)).name == "root"
    with pytest.raises(SottovoceError, match="more than 10 files"):
        load(chain(11))
