"""The light distribution by itself, as a Cortex-A53, and the bundle on tflite_runtime. `.ci/arm` sets up."""

import csv
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.cli import sottovoce
from tests.support.devices import voice, wav

ROOT = Path(__file__).resolve().parents[2]
ARM = ROOT / ".venv" / "arm"
# A last-bit difference can flip one window's code by a step, which moves a tick by 0.5 over its 5 windows.
TOLERANCE, USUAL_TOLERANCE = 0.15, 0.001

pytestmark = pytest.mark.slow
needs_set_up = pytest.mark.skipif(not (ARM / "ready").exists(), reason="run .ci/arm to set up the emulator")


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    """The light wheel, unpacked. It is built from a copy, so that no earlier build can add to it."""
    folder = tmp_path_factory.mktemp("light")
    litter = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    shutil.copytree(ROOT / "deploy" / "edge", folder / "source", ignore=litter)
    build = ["wheel", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "-w", folder]
    subprocess.run([sys.executable, "-m", "pip", *build, folder / "source"], check=True, timeout=600)
    with zipfile.ZipFile(next(folder.glob("sottovoce_edge-*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    sounds = [voice(0, 3), voice(2), np.random.default_rng(0).normal(0, 0.01, 80_000), voice(4)]
    return wav(tmp_path_factory.mktemp("scene") / "scene.wav", *sounds)


def run(python, path, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "PYTHONNOUSERSITE": "1"}
    done = subprocess.run(
        [*python, "-P", *map(str, arguments)], env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def emulated(light, *arguments):
    python = ["qemu-aarch64-static", "-cpu", "cortex-a53", "-L", ARM / "root", ARM / "python/bin/python3.11"]
    return run(python, [light, ARM / "site"], *arguments)


def test_the_wheel_has_the_command_and_the_page_and_no_weights_for_training(light):
    (about,) = light.glob("*.dist-info")
    assert "sottovoce = sottovoce.cli.main:main" in (about / "entry_points.txt").read_text()
    assert (light / "sottovoce/edge/templates/timeline.html").exists()
    assert {path.stem for path in light.rglob("*.safetensors")} == {"speaker", "raised-voices", "sound_types"}


@needs_set_up
def test_it_brings_no_training_library_and_all_that_the_link_needs(light):
    names = {path.name.split("-")[0].lower() for path in (ARM / "site").glob("*.dist-info")}
    assert not names & {"torch", "flwr", "scipy", "scikit_learn", "pyarrow", "matplotlib"}
    modules = [
        f"sottovoce.edge.{name}" for name in ("hub_client.joining", "hub_client.updates", "timeline", "bench")
    ]
    program = f"import platform, {', '.join(modules)}; print(platform.machine())"
    assert emulated(light, "-c", program) == "aarch64\n"


@needs_set_up
def test_a_cortex_a53_onboards_and_runs_the_loop_with_the_scores_of_this_machine(
    light, models, recordings, state, scene, tmp_path
):
    def replay(folder):
        return "edge", "run", "--model", models["first"], "--state", folder, "--input", scene, "--json"

    pi = tmp_path / "pi"
    emulated(
        light, "-m", "sottovoce", "edge", "onboard", "--model", models["first"], "--state", pi, *recordings
    )
    outputs = sottovoce(*replay(state)).out, emulated(light, "-m", "sottovoce", *replay(pi))
    here, there = ([json.loads(line) for line in out.splitlines()] for out in outputs)
    assert [t["speech"] for t in there] == [t["speech"] for t in here] == [True, True, False, True]
    pairs = [(a, b) for a, b in zip(here, there, strict=True) if a["speech"]]
    gaps = [abs(a["agitation"] - b["agitation"]) for a, b in pairs]
    gaps.append(abs(here[0]["threshold"] - there[0]["threshold"]))
    assert max(gaps) <= TOLERANCE
    assert sorted(gaps)[-2] <= USUAL_TOLERANCE
    print("Gaps from this machine's scores:", gaps)


@needs_set_up
def test_the_bundle_scores_the_same_on_tflite_runtime_2_14(light, models, scene):
    program = (
        "import sys, tflite_runtime; assert tflite_runtime.__version__ == '2.14.0';"
        "sys.modules['ai_edge_litert'] = None; from sottovoce.cli.main import main; main()"
    )
    command = "score", models["first"], scene, "--windows"
    older = csv.DictReader(
        run([sys.executable], [light, ARM / "tflite"], "-c", program, *command).splitlines()
    )
    same = [a["code"] == b["code"] for a, b in zip(sottovoce(*command).rows, older, strict=True)]
    assert len(same) > 10
    assert sum(same) >= len(same) - 1
