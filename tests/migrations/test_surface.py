"""What each release's user docs show is still there, or has its upgrade step in the changelog.

The keys of an output that takes a run or a service are checked by the test that has one.
"""

import json
import re
import subprocess
import sys

import pytest

from tests.support.released import rig, surface
from tests.support.released.surface import pinned, unexplained

USERS_SCRIPT = """
import json
import numpy as np
from sottovoce.api import Scorer, SottovoceError, load_study, simulate
from sottovoce.methods import Objective, Person, Settings

shapes = {}

class CalmSettings(Settings):
    limit: float = 2.0

class Calm(Objective):
    name = "calm"
    settings_type = CalmSettings

    def __init__(self, settings, setup):
        super().__init__(settings, setup)

    def noise_size(self, windows):
        return 3

    def describe(self, heard):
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
study = load_study({"sites": 1, "holdout": 0, "methods": {"calm": {"limit": 1.5}}, "stages": [stage]})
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


def test_documented_commands_and_flags_remain(release):
    commands = surface.commands()
    lost = []
    for name, then in pinned(release)["commands"].items():
        if name not in commands or surface.required_count(commands[name]) > then["requires"]:
            lost.append(name)
        else:
            lost += [f"{name} {flag}" for flag in set(then["flags"]) - set(surface.flags_of(commands[name]))]
    assert unexplained(lost) == []


def test_documented_variables_are_still_read(release):
    source = "".join(path.read_text() for path in (rig.CHECKOUT / "sottovoce").rglob("*.py"))
    assert unexplained(name for name in pinned(release)["variables"] if f'"{name}"' not in source) == []


def test_documented_python_names_remain(release):
    lost = []
    for name, members in pinned(release)["python"].items():
        short = name.partition(":")[2]
        try:
            lost += [f"{short}.{member}" for member in set(members) - set(surface.members_of(name))]
        except AttributeError:
            lost.append(short)
    assert unexplained(lost) == []


def test_a_removal_passes_only_with_an_upgrade_step(tmp_path, monkeypatch):
    steps = "## 9\n### Upgrade steps\n- Drop `site init --cap-all`.\n### Privacy\n- `site ledger`\n"
    (tmp_path / "CHANGELOG.md").write_text(steps)
    monkeypatch.setattr(rig, "CHECKOUT", tmp_path)
    removed = ["site init --cap", "site init --cap-all", "site ledger"]
    assert unexplained(removed) == ["site init --cap", "site ledger"]


def test_installed_units_still_start_something(release, tmp_path):
    for line in pinned(release)["units"]:
        command = re.sub(r"\$OPTIONS", "", line)
        # An unknown command or flag is wrong usage even beside --help.
        said = rig.Installation(tmp_path).run(f"{command} --help")
        assert said.startswith(f"Usage: sottovoce {' '.join(command.split()[:2])} ")


@pytest.mark.parametrize("release", [rig.SECOND])
def test_a_script_with_its_own_objective_runs_as_documented(today, root):
    (root / "script.py").write_text(USERS_SCRIPT)
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=root, env=today.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        **{"embedding": [128], "trait": [64], "state": [32], "code": [32], "facts": [2], "noise": [3]},
        **{name: [] for name in ("recording", "visit", "follows", "logits", "labels", "known")},
    }
