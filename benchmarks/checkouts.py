"""What everyday commands cost in this checkout, beside the same commands in another one.

python -m benchmarks.checkouts OTHER --corpus MANIFEST --task COLUMN --speech FOLDER [--only ROW]...

OTHER is a checkout of 0.2.0 or later. The two take turns in the same Python environment, each with its own
cache and its own default settings. One JSON line is printed for each command.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import soundfile

from examples.deployment import COORDINATOR, LocalDeployment
from sottovoce.audio.decode import audio_files, decode
from sottovoce.audio.frontend import SAMPLE_RATE
from sottovoce.bench.commands import Cost, cost_of

HOUR_SAMPLES = 3600 * SAMPLE_RATE
SITES = ("first", "second", "third")
TURNS = 3  # of each short command

Rows = Iterator[tuple[str, Cost]]


@dataclass(frozen=True)
class Checkout:
    """One side's code, and an empty folder to work in."""

    source: Path
    folder: Path

    def cost(self, *arguments: object, **environment: str) -> Cost:
        """Run a command of this checkout."""
        return cost_of(arguments, self.folder, **environment | {"PYTHONPATH": str(self.source)})


def simulate(checkout: Checkout, options: argparse.Namespace) -> Rows:
    """Train one binary task at seven sites and write the report: with an empty cache, and then again."""
    (checkout.folder / "study.yaml").write_text(json.dumps({"tasks": {options.task: {"kind": "binary"}}}))
    for cache in ("cold", "warm"):
        cost = checkout.cost("simulate", "study.yaml", "--corpus", options.corpus.resolve(), "--sites", 7)
        yield f"simulate, {cache}", cost


def demo(checkout: Checkout, options: argparse.Namespace) -> Rows:
    """Run what ``make demo`` runs once it is installed, with an empty cache."""
    yield "demo", checkout.cost("simulate", "--aggregation", "secure")


def score(checkout: Checkout, options: argparse.Namespace) -> Rows:
    """Score one WAV file of an hour with the checkout's default model. It is not in the cache."""
    checkout.cost("synth", "voices", "--people", 6)
    checkout.cost("simulate", "--corpus", "voices", "--sites", 1, "--holdout", 0)
    with soundfile.SoundFile(checkout.folder / "hour.wav", "w", SAMPLE_RATE, 1) as hour:
        for path in audio_files(options.speech):
            for block in decode(path):
                hour.write(block[: HOUR_SAMPLES - hour.frames].clip(-1, 1))
        if hour.frames < HOUR_SAMPLES:
            raise SystemExit(f"{options.speech}: holds less than an hour of audio.")
    yield "score", checkout.cost("score", "run/model.sottovoce", "hour.wav")


class _DeploymentOfCheckout(LocalDeployment):
    """Runs even short commands as processes, so that each checkout writes its own files."""

    def run(self, *arguments: object) -> str:
        """Run a command that must succeed, and return its output."""
        command = [sys.executable, "-m", "sottovoce", *map(str, arguments)]
        return subprocess.check_output(command, env=self.environment, text=True, stderr=subprocess.DEVNULL)


def commands(checkout: Checkout, options: argparse.Namespace) -> Rows:
    """Submit the default study to three sites that have joined, approve it, and ask for each status."""
    deployment = _DeploymentOfCheckout(checkout.folder)
    deployment.environment["PYTHONPATH"] = str(checkout.source)
    deployment.environment["PYTHONSAFEPATH"] = "1"  # or the working folder's checkout would come first
    settings = {name: value for name, value in deployment.environment.items() if name.startswith("SOTTOVOCE")}

    def median_cost(*arguments: object) -> Cost:
        costs = [asdict(checkout.cost(*arguments, **settings)) for _ in range(TURNS)]
        return Cost(**{name: statistics.median(cost[name] for cost in costs) for name in costs[0]})

    with deployment:
        # The other checkout's coordinator may not pass this one's checks, so only its port is tried.
        deployment.start(COORDINATOR, "server", "start", "--listen", deployment.host, "--status-port", 0)
        deployment.until(lambda: _listens(deployment.host, deployment.port), "the coordinator to start")
        for site in SITES:
            deployment.add_site(site, "--size", 100)
        costs = []
        for turn in range(TURNS):  # a study can be submitted only once
            (checkout.folder / "study.yaml").write_text(f"name: study-{turn}\n")
            costs.append(checkout.cost("server", "submit", "study.yaml", **settings))
        yield "server submit", sorted(costs, key=lambda cost: cost.cpu_seconds)[TURNS // 2]
        study = json.loads(deployment.run("server", "status", "--json"))["studies"][0]["hash"]
        yield "site approve", median_cost("site", "approve", study, "--site", SITES[0])
        yield "site status", median_cost("site", "status", "--site", SITES[0])
        yield "server status", median_cost("server", "status")


def _listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


BENCHMARKS: dict[str, Callable[[Checkout, argparse.Namespace], Rows]] = {
    benchmark.__name__: benchmark for benchmark in (simulate, demo, score, commands)
}


def main() -> None:
    """Print each side's cost, and how many times less CPU time this checkout takes."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--only", choices=BENCHMARKS, action="append")
    parser.add_argument("--corpus", type=Path, help="for simulate: a manifest")
    parser.add_argument("--task", help="for simulate: the manifest's column of 0 and 1")
    parser.add_argument("--speech", type=Path, help="for score: a folder with at least an hour of speech")
    options = parser.parse_args()
    chosen = options.only or list(BENCHMARKS)
    if not (options.other / "sottovoce/__main__.py").is_file():
        parser.error(f"{options.other} is not a checkout of Sottovoce")
    if "simulate" in chosen and not (options.corpus and options.task):
        parser.error("simulate needs --corpus and --task")
    if "score" in chosen and not options.speech:
        parser.error("score needs --speech")

    for name in chosen:
        sides = []
        for source in (Path(__file__).parents[1], options.other):
            with TemporaryDirectory(prefix="sottovoce-bench-") as scratch:
                sides.append(dict(BENCHMARKS[name](Checkout(source.resolve(), Path(scratch)), options)))
        ours, theirs = sides
        for row, cost in ours.items():
            figures = {"this": asdict(cost), "other": asdict(theirs[row])}
            speed_up = theirs[row].cpu_seconds / cost.cpu_seconds
            print(json.dumps({"command": row, "cpu_speed_up": round(speed_up, 2), **figures}), flush=True)


if __name__ == "__main__":
    main()
