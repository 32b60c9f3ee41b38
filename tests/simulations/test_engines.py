"""Engines, devices and resuming change where and when a study runs, and never its result."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors import numpy as safetensors

from sottovoce.audio.cache import FeatureCache
from sottovoce.bench.study import Federation
from sottovoce.errors import SottovoceError
from sottovoce.methods.task import TaskLoss as Task
from sottovoce.privacy.ledger import Ledger
from sottovoce.server.checkpoints import CheckpointFile
from sottovoce.simulations import network_namespace as sealed
from sottovoce.simulations import resuming
from sottovoce.simulations.engine import choose_engine
from sottovoce.simulations.local_engine import InProcessGrid
from tests.support.cli import rewritten, sottovoce
from tests.support.pages import ROOT, blocks, prose

WITH_SCRIPTS = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
QUICK = """\
holdout: 0
model: {backbone: compact}
privacy: {calibration: 0, private_evaluation: false}
stages:
  - {rounds: %d, windows_per_person: 8, train: {adapter: 0.1, state: 1}, objectives: {task: 1, vib: 0.01}}
"""


@pytest.fixture
def ray():
    try:
        choose_engine("ray", "cpu", ())
    except SottovoceError as error:
        pytest.skip(str(error))


@pytest.fixture
def simulate(tmp_path, small_manifest):
    def run(out, *flags, rounds=3, corpus=small_manifest, sites=3, study=QUICK):
        (tmp_path / "study.yaml").write_text(study % rounds)
        return sottovoce(
            "simulate",
            tmp_path / "study.yaml",
            "--corpus",
            corpus,
            "--sites",
            sites,
            "--out",
            tmp_path / out,
            *flags,
        )

    return run


def learnt(folder):
    with zipfile.ZipFile(folder / "model.sottovoce") as bundle:
        heads = safetensors.load(bundle.read("heads-0.safetensors"))
    return np.concatenate([heads[name].ravel() for name in ("adapter.down", "state.bias", "state.scale")])


def most_steps(site):
    return max(release["steps"] for release in site["releases"])


def privacy(folder):
    return json.loads((folder / "report.json").read_text())["privacy"]


@pytest.mark.parametrize("sites", [3, pytest.param(50, marks=pytest.mark.soak)])
def test_both_engines_give_the_same_model(ray, simulate, tmp_path, monkeypatch, sites):
    Federation(tmp_path).write_people(people=sites, seconds=6)
    monkeypatch.setenv("SOTTOVOCE_CACHE", str(tmp_path / "cache"))
    corpus = tmp_path / "manifest.csv"
    for engine, seed in [("local", 1), ("ray", 1), ("local", 2)]:
        flags = "--engine", engine, "--seed", seed, "--epsilon", "inf"
        done = simulate(f"{engine}-{seed}", *flags, rounds=2, corpus=corpus, sites=sites)
        assert done.status == 0 and f"Sites: {sites}" in done.out, done.err
    ours, theirs, other = (learnt(tmp_path / name) for name in ("local-1", "ray-1", "local-2"))
    assert np.abs(ours - theirs).max() < 1e-6 < np.abs(ours - other).max()
    assert privacy(tmp_path / "ray-1") == privacy(tmp_path / "local-1")


@pytest.mark.soak
def test_a_plugins_fault_on_ray_is_shown_and_stops_the_run(ray, simulate, tmp_path):
    (plugin := tmp_path / "broken.py").write_text(
        "from sottovoce.methods import Objective\n"
        "class Broken(Objective):\n    name = 'broken_on_ray'\n"
        "    def loss(self, person):\n        return 1 / 0\n"
    )
    done = simulate("run", "--engine", "ray", "--plugin", plugin, study=QUICK.replace("vib", "broken_on_ray"))
    assert done.status == 1 and "broken.py, line 5" in done.err and "A computation failed" in done.err


@pytest.mark.soak
def test_flwr_run_as_the_manual_gives_it_makes_the_same_model(ray, simulate, tmp_path, small_manifest):
    assert simulate("local", "--seed", 1, "--epsilon", "inf").status == 0
    (commands,) = blocks("simulate", "sh")
    config = f"study='{tmp_path}/local/study.yaml' corpus='{small_manifest}' out="
    script = "ip link set lo up\n" + commands.replace("out=", config).replace("$PWD", str(tmp_path))
    contained = re.search("`(unshare .*?)`", prose("simulate"), re.DOTALL)[1].split()
    settings = WITH_SCRIPTS | {"FLWR_HOME": str(tmp_path / "flwr")}
    done = subprocess.run(
        [*contained, "--kill-child", "sh", "-ec", script],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert (tmp_path / "run-flower/report.html").exists(), done.stdout + done.stderr
    assert learnt(tmp_path / "run-flower") == pytest.approx(learnt(tmp_path / "local"), abs=1e-6)


TWO_NODES = """
ip link set lo up
unshare --net sleep 3600 & other=$!
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
there="nsenter --target $other --net"
ip link add here type veth peer name there netns $other
ip address add 192.0.2.1/30 dev here; ip link set here up
$there sh -c 'ip link set lo up; ip address add 192.0.2.2/30 dev there; ip link set there up'
node="--num-cpus 1 --object-store-memory 100000000 --disable-usage-stats"
ray start --head --node-ip-address 192.0.2.1 --include-dashboard false --temp-dir "$RAY_TMPDIR" $node
$there ray start --address 192.0.2.1:6379 --node-ip-address 192.0.2.2 $node
RAY_ADDRESS=192.0.2.1:6379 "$@"
"""


@pytest.mark.soak
def test_a_ray_cluster_of_two_nodes_makes_the_same_model(ray, simulate, tmp_path, small_manifest):
    """The nodes' namespaces reach only each other."""
    assert simulate("local", "--seed", 1, "--epsilon", "inf").status == 0
    (plugin := tmp_path / "where.py").write_text(
        f"import os; open('{tmp_path}/ran-in-' + os.readlink('/proc/self/ns/net'), 'w').close()"
    )
    job = ["simulate", "local/study.yaml", "--corpus", small_manifest, "--engine", "ray", "--plugin", plugin]
    contained = "unshare --map-root-user --net --pid --kill-child --mount-proc sh -ec".split()  # noqa: SIM905
    with TemporaryDirectory(prefix="ray-", dir="/tmp") as scratch:
        done = subprocess.run(
            [*contained, TWO_NODES, "sh", "sottovoce", *job],
            cwd=tmp_path,
            env=os.environ | WITH_SCRIPTS | {"RAY_TMPDIR": scratch},
            capture_output=True,
            text=True,
            timeout=900,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(list(tmp_path.glob("ran-in-*"))) == 2
    assert learnt(tmp_path / "run") == pytest.approx(learnt(tmp_path / "local"), abs=1e-6)


def test_the_flower_app_refuses_a_deployment(ray):
    from sottovoce.simulations.flower_app import server

    with pytest.raises(SottovoceError, match="only simulates"):
        InProcessGrid(None, 2).serve(server)


def test_rays_process_has_loopback_alone(ray, tmp_path, monkeypatch):
    (tmp_path / "interfaces.py").write_text(
        "import socket; print([name for _, name in socket.if_nameindex()])\n"
        "import os; print(os.readlink('/proc/self/ns/net'))"
    )
    monkeypatch.chdir(tmp_path)

    def seen(**how):
        with sealed.ray_process("interfaces", stdout=subprocess.PIPE, text=True, **how) as process:
            return process.stdout.read().splitlines()

    (interfaces, namespace), (_, ours) = seen(), seen(sealed=False)
    assert interfaces == "['lo']" and namespace != ours == os.readlink("/proc/self/ns/net")  # noqa: PTH115


def test_sites_side_by_side_give_the_model_that_one_at_a_time_gives(simulate, tmp_path, four_threads):
    for count in (4, 1):
        torch.set_num_threads(count)
        assert simulate(str(count), "--seed", 1).status == 0 and torch.get_num_threads() == count
    assert learnt(tmp_path / "1") == pytest.approx(learnt(tmp_path / "4"), abs=1e-6)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_without_cuda_auto_takes_the_processor_and_cuda_is_refused(simulate):
    assert choose_engine("local", "auto", ()).device == "cpu"
    assert "no CUDA device" in simulate("run", "--device", "cuda").err


def test_auto_takes_cuda_where_torch_finds_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [choose_engine("local", name, ()).device for name in ("auto", "cpu")] == ["cuda", "cpu"]


def test_a_killed_run_goes_on_to_the_same_model_and_statement(simulate, tmp_path, small_manifest):
    shutil.rmtree(FeatureCache().unfinished, ignore_errors=True)
    assert simulate("whole", "--seed", 1, rounds=25).status == 0
    command = ["simulate", "study.yaml", "--corpus", small_manifest, "--sites", "3", "--seed", "1"]
    with subprocess.Popen([sys.executable, "-m", "sottovoce", *command], cwd=tmp_path) as process:
        while process.poll() is None and not any(
            b"stage 0:" in path.read_bytes() for path in FeatureCache().unfinished.glob("*/*.safetensors")
        ):
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    done = simulate("resumed", "--seed", 1, rounds=25)
    assert "Going on from an unfinished run" in done.err
    assert learnt(tmp_path / "resumed") == pytest.approx(learnt(tmp_path / "whole"), abs=1e-6)
    assert privacy(tmp_path / "resumed") == privacy(tmp_path / "whole")
    assert not any(FeatureCache().unfinished.glob("*/*.safetensors"))


@pytest.mark.parametrize("change", ["nothing", "a label", "--no-resume", "a purge", "damage"])
def test_only_the_very_same_run_is_resumed(simulate, tmp_path, small_manifest, monkeypatch, change):
    if change == "a purge":
        monkeypatch.setenv("SOTTOVOCE_CACHE", str(tmp_path / "cache"))
    cut_short(simulate, monkeypatch, 2, rounds=3)
    corpus = small_manifest
    if change == "a label":
        corpus = rewritten(corpus, tmp_path / "manifest.csv", change=lambda row: row | {"age": "30"})
    elif change == "a purge":
        sottovoce("cache", "purge")
    elif change == "damage":
        for path in FeatureCache().unfinished.glob("*/*.safetensors"):
            path.write_bytes(b"damaged")
    done = simulate("run", *[change] * change.startswith("--"), corpus=corpus)
    assert ("Going on" in done.err) == (change == "nothing")
    for site in privacy(tmp_path / "run")["sites"]:
        assert site["trusted_epsilon"] == pytest.approx(3, abs=0.01) and most_steps(site) == 3


def cut_short(simulate, monkeypatch, at_round, rounds):
    shutil.rmtree(FeatureCache().unfinished, ignore_errors=True)
    save = CheckpointFile.save

    def interrupted(self, checkpoint):
        save(self, checkpoint)
        if checkpoint.steps_done.get("stage 0") == at_round:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointFile, "save", interrupted)
        assert simulate("cut", rounds=rounds).status != 0
    (path,) = FeatureCache().unfinished.glob("*/*.safetensors")
    return path


def test_a_round_that_reads_too_low_is_not_trained_again_on_top(simulate, tmp_path, monkeypatch):
    path = cut_short(simulate, monkeypatch, 3, rounds=4)
    assert b'stage 0\\": 3' in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b'stage 0\\": 3', b'stage 0\\": 1'))
    done = simulate("run", rounds=4)
    assert "is damaged, so the run starts afresh" in done.err and "Going on" not in done.err
    assert {most_steps(site) for site in privacy(tmp_path / "run")["sites"]} == {4}


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        ("simulations.simulate.bundle_and_scorer", KeyboardInterrupt),
        ("evaluation.run_folder.write_atomically", OSError(28, "No space left on device")),
    ],
)
def test_a_fault_after_the_last_round_costs_no_new_release(simulate, tmp_path, monkeypatch, step, fault):
    shutil.rmtree(FeatureCache().unfinished, ignore_errors=True)
    study = QUICK.replace("private_evaluation: false", "private_evaluation: true")
    with monkeypatch.context() as patch:
        patch.setattr(f"sottovoce.{step}", Mock(side_effect=fault))
        assert simulate("run", study=study).status != 0
    monkeypatch.setattr(Ledger, "charge", Mock(side_effect=AssertionError))
    done = simulate("run", study=study)
    assert done.status == 0 and "after 3 rounds" in done.err
    for site in privacy(tmp_path / "run")["sites"]:
        assert [group["trusted_epsilon"] for group in (site, site["held_out"])] == pytest.approx(
            [3, 3], abs=0.01
        )
    assert not any(FeatureCache().unfinished.glob("*/*.safetensors"))


def test_an_objectives_code_counts_wherever_it_is_overridden_and_unseen_code_never_matches(tmp_path):
    def source(text, file):
        exec(
            compile(f"class Own(Task):\n    def describe(self, heard): {text}", file, "exec"),
            own := {"Task": Task},
        )
        return resuming._source(own["Own"])

    (path := tmp_path / "plugin.py").write_text("one")
    first = source("pass", path)
    assert source("pass", path) == first
    path.write_text("two")
    assert source("pass", path) != first and source("pass", "<cell>") != source("pass", "<cell>")


def test_a_library_that_patches_torch_does_not_make_it_another_run(monkeypatch):
    before = resuming._source(Task)
    monkeypatch.setattr(torch.nn.Module, "added_by_a_library", lambda self: None, raising=False)
    assert resuming._source(Task) == before
