"""Each setting has one default, and writing it into a study changes nothing."""

import copy
import subprocess
import sys

import pytest
from torch import nn

from sottovoce import resolver
from sottovoce.errors import SottovoceError
from sottovoce.methods.objective import OBJECTIVES
from sottovoce.resolver import load_study, parse_offered, resolve
from sottovoce.study.load import presets
from sottovoce.study.objectives import BUILT_IN_OBJECTIVES
from sottovoce.study.schema import Stage, Study
from sottovoce.study.section import AUTO, Section
from sottovoce.study.tasks import TaskSettings

OWN = {"tasks": {"case": {"kind": "binary"}}}
STUDIES = {
    "built in": {},
    "one stage": {"stages": [{}]},
    "own tasks": OWN,
    "own tasks in one stage": OWN | {"stages": [{}]},
    "vowels": OWN | {"front_end": {"gate": "voice"}},
    "an attribute": OWN | {"attributes": {"smoker": {"classes": ["no", "yes"]}}},
    "a shared code": {"model": {"code": "shared"}, "stages": [{}]},
    "own tasks in a shared code": OWN | {"model": {"code": "shared"}},
    "a hidden layer": {"model": {"head_width": 4}, "stages": [{}]},
    "compact": {"model": {"backbone": "compact", "code": "shared"}},
    "a trained encoder": OWN | {"stages": [{"train": {"encoder": 1, "state": 1}}]},
    "from nothing": {"model": {"weights": "none"}},
}
every_study = pytest.mark.parametrize("written", STUDIES.values(), ids=STUDIES)


def defaults_of(section, place=()):
    """Yield each setting's place, with the default that the manual gives it."""
    for name, field in section.model_fields.items():
        if section.may_be_auto(name):
            yield (*place, name), AUTO
        elif isinstance(field.default, Section):
            yield from defaults_of(type(field.default), (*place, name))
        else:
            yield (*place, name), field.default


def every_default(written):
    yield from defaults_of(Study)
    for name, objective in BUILT_IN_OBJECTIVES.items():
        yield from defaults_of(objective.settings, ("methods", name))
    for index in range(len(written.get("stages", ()))):
        yield from defaults_of(Stage, ("stages", index))
    for name in written.get("tasks", ()):
        yield from defaults_of(TaskSettings, ("tasks", name))


def with_setting(written, place, value):
    """Return the settings with this one as well, unless they give it already."""
    section = changed = copy.deepcopy(written)
    for key in place[:-1]:
        section = section[key] if isinstance(key, int) else section.setdefault(key, {})
    section.setdefault(place[-1], value)
    return changed


def changed_by(written, settings):
    digest = load_study(written).digest()
    return [
        place
        for place, value in settings
        if load_study(with_setting(written, place, value)).digest() != digest
    ]


@every_study
def test_writing_any_default_changes_nothing(written):
    assert changed_by(written, every_default(written)) == []


def test_a_default_that_is_not_the_real_one_would_be_noticed():
    settings = [(("model", "backbone"), "whisper-tiny"), (("privacy", "centring"), 0), (("seed",), None)]
    assert changed_by(OWN, settings) == [("model", "backbone"), ("privacy", "centring")]


@every_study
def test_writing_what_auto_chose_changes_nothing(written):
    resolved = load_study(written).model_dump()
    chosen = []
    for place, default in every_default(written):
        if default == AUTO:
            value = resolved
            for key in place:
                value = value[key]
            chosen.append((place, value))
    assert len(chosen) >= 4 and changed_by(written, chosen) == []


@every_study
def test_every_party_resolves_a_resolved_study_to_itself(written):
    study = load_study(written)
    assert resolve(study).digest() == resolve(parse_offered(study.model_dump())).digest() == study.digest()


@pytest.mark.parametrize(
    ("name", "backbone", "rank", "centring", "stages"),
    [
        ("built in", "whisper-tiny", 8, 0, 3),
        ("own tasks", "whisper-clinical", 32, 0.04, 1),
        ("an attribute", "whisper-tiny", 8, 0.04, 3),
        ("own tasks in a shared code", "whisper-tiny", 8, 0, 3),
        ("a trained encoder", "compact", 32, 0, 1),
        ("from nothing", "compact", 32, 0, 3),
    ],
)
def test_auto_chooses_as_the_manual_says(name, backbone, rank, centring, stages):
    study = load_study(STUDIES[name])
    assert (study.model.backbone, study.model.code_rank) == (backbone, rank)
    assert (study.privacy.centring, len(study.stages)) == (centring, stages)


def test_a_head_is_trained_only_where_it_has_something_to_learn():
    blocks = {name: load_study(STUDIES[name]).stages[-1].train for name in STUDIES}
    assert blocks["one stage"] == {"state": 1}
    assert blocks["a shared code"] == blocks["a hidden layer"] == {"state": 1, "heads": 0.2}


def test_auto_is_refused_where_it_has_no_meaning():
    with pytest.raises(SottovoceError, match="rounds must be"):
        load_study({"stages": [{"rounds": "auto"}]})


def test_the_settings_of_an_objective_that_is_not_used_are_still_checked():
    with pytest.raises(SottovoceError, match="Did you mean patch"):
        load_study(OWN | {"methods": {"tmae": {"pach": 8}}})


def test_the_names_that_a_task_cannot_have_are_those_that_torch_refuses():
    taken = {name for name in dir(nn.ModuleDict()) if name[0].islower() and not name.startswith("register_")}
    taken.discard("smart_apply")  # transformers adds it to every module
    assert taken <= set(resolver._TORCH_NAMES.split())


def test_every_built_in_objective_is_described_with_its_own_settings():
    coded = {
        name: kind for name, kind in OBJECTIVES.items() if kind.__module__.startswith("sottovoce.methods")
    }
    described = {name: objective.settings for name, objective in BUILT_IN_OBJECTIVES.items()}
    assert {name: kind.settings_type for name, kind in coded.items()} == described


def test_an_ordinary_study_is_resolved_without_torch():
    script = (
        "import sys; from sottovoce.resolver import load_study\n"
        f"for study in {[*presets(), *STUDIES.values()]}: load_study(study).digest()\n"
        "print('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr
