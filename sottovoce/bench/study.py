"""The real ``simulate`` command on seven synthetic sites: how it scales, and beside Flower with Opacus."""

import os
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import yaml
from safetensors import numpy as safetensors

from sottovoce.audio.cache import FeatureCache
from sottovoce.bench.measuring import Measured, NoPeerError, check_same, require
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import find_speech
from sottovoce.corpora.synthetic.folders import write_table, write_wav
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.errors import SottovoceError
from sottovoce.progress import SILENT
from sottovoce.simulations.network_namespace import ray_process, require_network_namespace
from sottovoce.study.schema import Study
from sottovoce.tasks import BUILT_IN

SITES = 7
_VOICES, _LEVELS = 4, (0, 3)
# A process inherits its parent's peak memory, so the command is started from a small one.
_METER = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:], stdout=sys.stderr); "
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
    "print(used.ru_utime + used.ru_stime, used.ru_maxrss); sys.exit(status)"
)


@dataclass(frozen=True)
class Cost:
    """What a command took, from its start to its end."""

    seconds: float
    cpu_seconds: float
    peak_megabytes: float


def cost_of(arguments: list[str], folder: Path, **environment: str) -> Cost:
    """Run a command of Sottovoce in this folder, with the feature cache there."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _METER, sys.executable, "-m", "sottovoce", *arguments],
        cwd=folder,
        env=os.environ | environment | {"SOTTOVOCE_CACHE": str(folder / "cache")},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise SottovoceError(f"The benchmark's study failed: {done.stderr.strip()[-500:]}")
    cpu, peak = map(float, done.stdout.split())
    return Cost(time.perf_counter() - started, cpu, peak / (1e6 if sys.platform == "darwin" else 1e3))


@dataclass(frozen=True)
class Federation:
    """A folder with a manifest, a study and a warm feature cache."""

    folder: Path

    def write(self, *, people: int, seconds: float, rounds: int, **settings: object) -> None:
        """Give each person two recordings.

        They share eight sounds, so the feature cache stays small and in memory, as a real one would not.
        Everything after it is worked out and kept for each person.
        """
        rng, rows = np.random.default_rng(0), []
        for voice in range(_VOICES):
            speaker = random_voice(rng)
            for level in _LEVELS:
                write_wav(
                    self.folder / f"{voice}-{level}.wav",
                    speak(speaker, State(agitation=level), seconds / 2, rng),
                )
        (self.folder / "people").mkdir()
        for person in range(people):
            for level in _LEVELS:
                path = f"people/{person}-{level}.wav"
                os.link(self.folder / f"{person % _VOICES}-{level}.wav", self.folder / path)
                rows.append(
                    (path, f"synthetic-{person}", level, person % 2, "fm"[person % 2], 20 + person % 60)
                )
        columns = ("path", "participant", *BUILT_IN, "sex", "age")
        write_table(self.folder / "manifest.csv", [columns, *rows])
        # With a seed and no noise, two programs can be checked against each other. Noise takes no time here.
        study = {"sites": SITES, "holdout": 0, "seed": 0, "privacy": {"epsilon": "inf"}, **settings}
        (self.folder / "study.yaml").write_text(yaml.safe_dump(study | {"stages": [{"rounds": rounds}]}))
        voices = read_corpus(self.folder / "manifest.csv").participants
        find_speech(voices, Study().front_end.frames, FeatureCache(self.folder / "cache"), SILENT)

    def simulate(self) -> Cost:
        """Run the study into ``run``."""
        return cost_of(["simulate", "study.yaml", "--corpus", "manifest.csv", "--overwrite"], self.folder)


_GROWTH_SECONDS = 12  # enough to fill all that is kept of a person between rounds but their embeddings


def measure_growth(*, people: int = 1000, rounds: int = 2) -> Measured:
    """Run the default study, cut to a few rounds, on warm features."""
    costs = {count: _cost(count, rounds) for count in (people, 10 * people)}
    few, many = costs.values()
    return Measured(
        {
            "time_at_10x_people": many.seconds / few.seconds,
            "memory_at_10x_people": many.peak_megabytes / few.peak_megabytes,
        },
        {f"seconds_at_{count}": cost.seconds for count, cost in costs.items()}
        | {f"megabytes_at_{count}": cost.peak_megabytes for count, cost in costs.items()},
    )


def _cost(people: int, rounds: int) -> Cost:
    with TemporaryDirectory(prefix="sottovoce-bench-") as scratch:
        federation = Federation(Path(scratch))
        federation.write(people=people, seconds=_GROWTH_SECONDS, rounds=rounds)
        return federation.simulate()


_SECONDS_A_PERSON = 70  # about the 64 windows that a round takes from each
_COMPARED = ("adapter.down", "state.bias")  # what a bundle holds unrounded
_TOLERANCE = 0.02  # a last-bit difference can flip a rounded code in some round
_MODEL = {"backbone": "compact"}  # running a larger encoder in every round would take the peer hours
_PEERS = {"study_vs_flower_opacus": "features", "study_vs_flower_opacus_cached_encoder": "embeddings"}


def measure_study(*, people_a_site: int = 20, rounds: int = 40) -> Measured:
    """Time the default objectives from each program's start to its end, on warm features."""
    require("ray", "Ray")
    try:
        require_network_namespace()
    except SottovoceError as error:
        raise NoPeerError(str(error)) from error
    with TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        federation = Federation(Path(scratch))
        federation.write(people=SITES * people_a_site, seconds=_SECONDS_A_PERSON, rounds=rounds, model=_MODEL)
        ours = federation.simulate().seconds
        with zipfile.ZipFile(federation.folder / "run/model.sottovoce") as bundle:
            learnt = safetensors.load(bundle.read("heads-0.safetensors"))
        theirs = {cached: _peer(federation, cached, learnt) for cached in _PEERS.values()}
    return Measured(
        {key: theirs[cached] / ours for key, cached in _PEERS.items()},
        {"ours_seconds": ours} | {f"caching_{cached}_seconds": seconds for cached, seconds in theirs.items()},
    )


def _peer(federation: Federation, cached: str, learnt: dict[str, np.ndarray]) -> float:
    folder, started = federation.folder, time.perf_counter()
    with (folder / "peer.log").open("w+") as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with ray_process("sottovoce.bench.study_peer", str(folder), cached, **streams) as process:
            status, seconds = process.wait(), time.perf_counter() - started
    if status:
        raise SottovoceError(
            f"The Flower and Opacus script failed: {(folder / 'peer.log').read_text()[-1500:]}"
        )
    start, end = (safetensors.load_file(folder / f"{name}.safetensors") for name in ("start", "end"))
    for name in _COMPARED:  # the public start is the same on both sides, so only the change counts
        changes = learnt[name] - start[name], end[name] - start[name]
        check_same(f"The script's {name}", *changes, tolerance=_TOLERANCE)
    return seconds
