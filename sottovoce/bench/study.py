"""The real ``simulate`` command on seven synthetic sites: how it scales, and beside Flower with Opacus."""

import json
import os
import subprocess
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
from sottovoce.audio.frontend import FrontEnd
from sottovoce.bench.commands import Cost, cost_of
from sottovoce.bench.measuring import Measured, NoPeerError, check_same, require
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import Speaker, find_speech
from sottovoce.corpora.synthetic.folders import write_table, write_wav
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.errors import SottovoceError
from sottovoce.progress import SILENT
from sottovoce.resolver import load_study
from sottovoce.simulations.network_namespace import ray_process, require_network_namespace

SITES = 7
_AGITATION_LEVELS = (0, 3)


@dataclass(frozen=True)
class Federation:
    """A folder with a manifest, a study and a feature cache."""

    folder: Path

    def write_people(self, *, people: int, seconds: float, voices: int | None = None) -> list[Speaker]:
        """Give each person a calm and an agitated recording, and cache their log-mels.

        Args:
            seconds: Each person's speech in all.
            voices: If given, everyone's recordings are copies of those of so many people.
        """
        rng = np.random.default_rng(0)
        rows = []
        for person in range(people):
            voice = random_voice(rng)
            for level in _AGITATION_LEVELS:
                name = f"{person}-{level}.wav"
                if voices and person >= voices:
                    os.link(self.folder / f"{person % voices}-{level}.wav", self.folder / name)
                else:
                    write_wav(self.folder / name, speak(voice, State(agitation=level), seconds / 2, rng))
                rows.append((name, f"synthetic-{person}", level, person % 2, voice.sex, voice.age))
        columns = ("path", "participant", "agitation", "depression", "sex", "age")
        write_table(self.folder / "manifest.csv", [columns, *rows])
        if voices:  # or those who share a recording would count as one person
            ids = [f"synthetic-{person}" for person in range(people)]
            (self.folder / "dictionary.yaml").write_text(yaml.safe_dump({"distinct_ids": ids}))
        participants = read_corpus(self.folder / "manifest.csv").participants
        return find_speech(participants, FrontEnd(), FeatureCache(self.folder / "cache"), SILENT)[0]

    def write_study(self, *, most_rounds: int | None = None) -> None:
        """Write the default study, perhaps with each of its stages cut short.

        It has a seed and no noise, so that two programs can be checked against each other. It has no room
        augmentation either, which the peer lacks.
        """
        study: dict[str, Any] = {"sites": SITES, "holdout": 0, "seed": 0, "privacy": {"epsilon": "inf"}}
        study["rooms"] = 0
        if most_rounds:
            study["stages"] = [
                stage.model_dump() | {"rounds": min(stage.rounds, most_rounds)}
                for stage in load_study("default").stages
            ]
        (self.folder / "study.yaml").write_text(yaml.safe_dump(study))

    def simulate(self) -> Cost:
        """Run the study into ``run``."""
        return cost_of(["simulate", "study.yaml", "--corpus", "manifest.csv", "--overwrite"], self.folder)


_SECONDS_A_PERSON = 10
_GROWTH_VOICES = 4


def measure_growth(*, people: int = 1000) -> Measured:
    """Run one round of each of the default study's stages, with these people and with ten times as many.

    They share a few sounds, so reading and embedding them costs next to nothing, as with a warm cache. All
    the rest is worked out and kept for each person.
    """
    costs = {count: _cost_with(count) for count in (people, 10 * people)}
    few, many = costs.values()
    ratios = {
        "time_at_10x_people": many.cpu_seconds / few.cpu_seconds,
        "memory_at_10x_people": many.peak_megabytes / few.peak_megabytes,
    }
    details = {}
    for count, cost in costs.items():
        details[f"cpu_seconds_at_{count}"] = cost.cpu_seconds
        details[f"megabytes_at_{count}"] = cost.peak_megabytes
    return Measured(ratios, details)


def _cost_with(people: int) -> Cost:
    with TemporaryDirectory(prefix="sottovoce-bench-") as scratch:
        federation = Federation(Path(scratch))
        federation.write_people(people=people, seconds=_SECONDS_A_PERSON, voices=_GROWTH_VOICES)
        federation.write_study(most_rounds=1)
        cost = federation.simulate()
        trained = json.loads((federation.folder / "run/report.json").read_bytes())["data"]["people"]
    if trained != people:
        raise SottovoceError(f"The study trained on {trained:,} people, not {people:,}.")
    return cost


_COMPARED = ("adapter.down", "state.bias")  # what a bundle holds unrounded
# A last-bit difference can flip a rounded weight or code, and later rounds widen the gap. So the two sides
# are compared on a run with only a few rounds in each stage.
_CHECKED_ROUNDS = 3
_TOLERANCE = 0.05
_PEERS = {"study_vs_flower_opacus": "features", "study_vs_flower_opacus_cached_encoder": "embeddings"}


def measure_study(*, people_a_site: int = 10, most_rounds: int | None = None) -> Measured:
    """Time the default study from each program's start to its end. Only the log-mels are cached before."""
    require("ray", "Ray")
    try:
        require_network_namespace()
    except SottovoceError as error:
        raise NoPeerError(str(error)) from error
    people = SITES * people_a_site
    is_short = most_rounds is not None and most_rounds <= _CHECKED_ROUNDS
    if not is_short:
        _seconds_of_each_side(people, _CHECKED_ROUNDS, check=True)
    seconds = _seconds_of_each_side(people, most_rounds, check=is_short)
    ratios = {
        name: seconds[f"caching_{cached}_seconds"] / seconds["ours_seconds"]
        for name, cached in _PEERS.items()
    }
    return Measured(ratios, seconds)


def _seconds_of_each_side(people: int, most_rounds: int | None, *, check: bool) -> dict[str, float]:
    """Time our run and each peer's. With ``check``, raise unless their results agree."""
    with TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        federation = Federation(Path(scratch))
        federation.write_people(people=people, seconds=_SECONDS_A_PERSON)
        federation.write_study(most_rounds=most_rounds)
        seconds = {"ours_seconds": federation.simulate().seconds}
        for cached in reversed(_PEERS.values()):
            seconds[f"caching_{cached}_seconds"] = _run_peer(federation.folder, cached)
            if check:
                _check_peer(federation.folder)
    return seconds


def _run_peer(folder: Path, cached: str) -> float:
    """Return the seconds that the script takes."""
    started = time.perf_counter()
    with (folder / "peer.log").open("w") as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with ray_process("sottovoce.bench.study_peer", str(folder), cached, **streams) as process:
            status = process.wait()
            seconds = time.perf_counter() - started
    if status:
        output = (folder / "peer.log").read_text()
        raise SottovoceError(f"The Flower and Opacus script failed: {output[-1500:]}")
    return seconds


def _check_peer(folder: Path) -> None:
    """Raise unless the script moved the weights as we did. Both start from the same public ones."""
    with zipfile.ZipFile(folder / "run/model.sottovoce") as bundle:
        learnt = safetensors.load(bundle.read("heads-0.safetensors"))
    start = safetensors.load_file(folder / "start.safetensors")
    end = safetensors.load_file(folder / "end.safetensors")
    for name in _COMPARED:
        ours = learnt[name] - start[name]
        theirs = end[name] - start[name]
        check_same(f"The script's {name}", ours, theirs, tolerance=_TOLERANCE)
