"""The long forms. Their short ones are in test_deployment.py."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sottovoce.corpora.synthetic.cohort import write_small_cohort
from tests.support.deployment import PEOPLE_AT_A_SITE, Rig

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


def test_the_demo_ends_by_itself_on_a_report_and_leaves_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "examples.sites", "--out", tmp_path / "out"]
    output = subprocess.check_output(command, timeout=3600, text=True)
    assert "finished, 66 of 66 rounds trained." in output
    report = json.loads((tmp_path / "out" / "private-report.json").read_text())
    assert report["privacy"]["trusted_epsilon"] == pytest.approx(3, abs=1e-3)
    assert report["cohort"]
    assert report["results"]["agitation"]["auc"]["low"] > 0.5
    assert not list(tmp_path.glob("sottovoce*"))
    assert str(tmp_path) not in subprocess.check_output(["ps", "-eww", "-o", "args"], text=True)


def test_four_sites_go_on_when_one_dies_and_another_that_was_dropped_has_recovered(tmp_path):
    sites = ["a", "b", "c", "d"]
    with Rig(tmp_path) as rig:
        rig.partition(write_small_cohort(tmp_path / "corpus", PEOPLE_AT_A_SITE * len(sites)), sites)
        rig.start_coordinator()
        for site in sites:
            rig.add_test_site(site)
        rig.pin_each_other(sites)
        for site in sites:
            rig.start_test_site(site)
        study = rig.write_study("four", 10, privacy={"aggregation": "auto"})
        with rig.held("d", 8) as in_round_eight:
            with rig.held("b", 2) as in_round_two:
                hash_ = rig.begin(study, "--deadline", 20, "--wait", 900)
                in_round_two()
                rig.kill("b")
            in_round_eight()
            rig.start_test_site("b")
            rig.kill("d")
        assert rig.finished(hash_) == {"a": 8, "b": 3, "c": 8, "d": 6}
        assert rig.charged(hash_) == {"a": 10, "b": 4, "c": 10, "d": 8}
        assert "8 of 10 rounds trained, 2 lost" in rig.run("server", "status")
