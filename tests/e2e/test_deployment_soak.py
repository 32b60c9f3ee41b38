"""The long forms. Their short ones are in test_deployment.py."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.soak
ROOT = Path(__file__).parents[2]
ALONE = ["unshare", "--net", "--map-root-user"]


def test_seven_sites_in_their_own_namespaces_give_the_simulations_weights(tmp_path):
    if (
        not all(map(shutil.which, ("unshare", "nsenter", "ip")))
        or subprocess.run([*ALONE, "true"]).returncode
    ):
        pytest.skip("network namespaces cannot be made here")
    command = [*ALONE, sys.executable, "-m", "tests.support.namespaces", tmp_path]
    print(output := subprocess.check_output(command, cwd=ROOT, timeout=3600, text=True))
    found = json.loads(output)
    assert list(found["used"].values()) == list(found["charged"].values()) == [10] * 7
    assert (found["namespaces"], found["callers"]) == (8, 7) and found["largest_gap"] < 1e-5


def test_memory_is_flat_over_200_rounds():
    command = [sys.executable, ROOT / "benchmarks" / "rounds.py", "--memory", "--sites", "2"]
    print(sizes := json.loads(subprocess.check_output(command, timeout=7200)))
    assert len(sizes) == 7 and not {name: both for name, both in sizes.items() if both[1] > both[0] * 1.1}


def test_the_demo_ends_by_itself_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "examples.sites"]
    print(output := subprocess.check_output(command, timeout=3600, text=True))
    assert "finished, 10 of 10 rounds" in output and not list(tmp_path.glob("sottovoce*"))
    assert str(tmp_path) not in subprocess.check_output(["ps", "-eww", "-o", "args"], text=True)
