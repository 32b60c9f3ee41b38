"""The release's public surface is still there. Additions pass; a removal or a changed default fails.

Keys, columns and routes that take a run or a service are checked by the tests that have one.
"""

import json
import pkgutil
import re

import pytest

from tests.released import rig
from tests.released.rig import lost_keys, pinned

USERS_SCRIPT = """
import json
import numpy as np
from sottovoce.api import Scorer, SottovoceError, load_study, simulate
from sottovoce.methods import Heard, Objective, Person, Settings

shapes = {}

class CalmSettings(Settings):
    limit: float = 2.0

class Calm(Objective):
    name = "calm"
    settings_type = CalmSettings

    def noise_size(self, windows):
        return 3

    def describe(self, heard):
        assert isinstance(heard, Heard)
        return np.ones((len(heard.participant.recordings), 2), np.float32)

    def loss(self, person):
        assert isinstance(person, Person) and 0 <= person.progress <= 1 and self.settings.limit == 1.5
        names = "embedding trait state code recording visit follows facts".split()
        rows = {name: getattr(person, name) for name in names}
        rows |= {name: getattr(person, name)["agitation"] for name in ("logits", "labels", "known")}
        assert len({len(row) for row in rows.values()}) == 1
        shapes.update({name: row.shape[1:] for name, row in rows.items()}, noise=person.noise.shape)
        return (person.state.abs() - self.settings.limit).relu().square().sum(dim=-1).mean()

stage = {"rounds": 1, "objectives": {"task": 1, "calm": 0.1}}
study = load_study({"sites": 2, "holdout": 0, "methods": {"calm": {"limit": 1.5}}, "stages": [stage]})
run = simulate(study, "corpus/few.csv")
scorer = Scorer(run.save("saved") / "model.sottovoce")
score = scorer.score("corpus/audio/synthetic-001-1-1.flac")
assert scorer.privacy["summary"] == run.report["privacy"]["summary"]
assert 0 <= score.agitation <= 4 and 0 <= score.depression <= 1
assert score.codes.shape == (len(score.starts), 32)
try:
    load_study({"sites": 0})
except SottovoceError:
    print(json.dumps(shapes))
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return rig.Installation(rig.CHECKOUT, tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="module")
def declared(bare):
    return json.loads(bare.python("-P", rig.HERE / "declared.py").stdout)


@pytest.mark.parametrize("topic", ["commands", "variables", "python"])
def test_what_the_release_declared_still_holds(declared, topic):
    assert sorted(set(pinned()[topic]) - set(declared[topic])) == []


def test_a_script_with_its_own_objective_runs_as_documented(today, root):
    (root / "script.py").write_text(USERS_SCRIPT)
    assert json.loads(today.python("script.py").stdout) == {
        **{"embedding": [128], "trait": [64], "state": [32], "code": [32], "facts": [2], "noise": [3]},
        **{name: [] for name in ("recording", "visit", "follows", "logits", "labels", "known")},
    }


def test_installed_units_and_scripts_still_start_something(bare):
    assert callable(pkgutil.resolve_name(pinned()["script"]))
    # An unknown command or flag is wrong usage even beside --help.
    commands = [re.sub(r"\$OPTIONS", "", line) + " --help" for line in pinned()["units"]]
    for command, said in zip(commands, bare.outputs(*commands), strict=True):
        assert said.startswith(f"Usage: sottovoce {' '.join(command.split()[:2])} ")


@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("edge bench", "--model run/model.sottovoce --ticks 1"),
        pytest.param("audit", "studies/audited.yaml", marks=pytest.mark.soak),
        pytest.param("bench", "--only tick", marks=pytest.mark.soak),
    ],
    ids=["edge bench", "audit", "bench"],
)
def test_a_measurement_has_the_released_keys(today, output, options):
    assert not lost_keys(output, today.json(f"{output} {options}"))
