"""How long a round takes beside stock SuperNodes, and whether memory stays flat. On synthetic voices.

python -m benchmarks.rounds            # both kinds of site, on one coordinator, with the same ClientApp
python -m benchmarks.rounds --memory   # every process, over 200 rounds
python -m benchmarks.rounds --secure --sites 7   # secure aggregation beside local noise, on the same sites
"""

import argparse
import json
import logging
import re
import statistics
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from examples.deployment import COORDINATOR, LocalDeployment
from examples.stock import shipped_app, start_stock_node
from sottovoce.client.folder import SiteFolder
from sottovoce.client.peers import set_rules
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.net.supervision import free_port, running, stop
from sottovoce.protocol.flower.superlink import SuperLink
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.progress import SERVER_LOG
from sottovoce.server.runner import Runner
from sottovoce.server.service import link_and_gateway
from sottovoce.server.study_queue import StudyQueue, StudyState

_PEOPLE = 12
_SAME_CLIENT_APP = """\
import os
from pathlib import Path
from sottovoce.client.deployed_app import DeployedSite
client = DeployedSite(Path(os.environ["SITE"]), Path(os.environ["CORPUS"])).app
"""


class _RoundEnds(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().endswith("rounds trained."):
            self.times.append(record.created)


def compare(root: Path, sites: int, rounds: int) -> dict[str, float]:
    """Return the median seconds of a round of the default study with each kind of site."""
    corpus = write_small_cohort(root / "corpus", _PEOPLE)
    with LocalDeployment(root) as deployment:
        runner = replace(_runner(deployment), app=shipped_app(_SAME_CLIENT_APP))
        names, seconds = _joined(deployment, sites), {}
        for kind in ("sottovoce", "stock"):
            for site in names:
                if kind == "stock":
                    own = {"SITE": str(root / site), "CORPUS": str(corpus)}
                    deployment.services[site] = start_stock_node(deployment, site, **own)
                else:
                    deployment.start_site(site, corpus)
            seconds[kind] = statistics.median(
                _round_seconds(runner, _approved(deployment, names, kind, rounds))
            )
            stop([deployment.services.pop(site) for site in names])
    return seconds


def secure_over_local(root: Path, sites: int, rounds: int) -> dict[str, float]:
    """Return the median seconds of a round with each aggregation. They take turns, so load falls on both."""
    corpus, turns = write_small_cohort(root / "corpus", _PEOPLE), ["local", "secure", "secure", "local"]
    with LocalDeployment(root) as deployment:
        runner, names = _runner(deployment), _joined(deployment, sites)
        deployment.pin_each_other(names)
        for site in names:
            deployment.start_site(site, corpus)
        seconds: dict[str, list[float]] = {kind: [] for kind in turns}
        for turn, kind in enumerate(turns):
            hash_ = _approved(
                deployment, names, f"turn-{turn}", rounds, "--aggregation", kind, "--epsilon", 1
            )
            seconds[kind] += _round_seconds(runner, hash_)
    return {kind: statistics.median(times) for kind, times in seconds.items()}


def memory(root: Path, sites: int, rounds: int) -> dict[str, tuple[float, float]]:
    """Return each process's own memory in MB, after a tenth of the rounds and just before the last."""
    corpus = write_small_cohort(root / "corpus", _PEOPLE)
    with LocalDeployment(root) as deployment:
        deployment.start_coordinator()
        names, queue = _joined(deployment, sites), StudyQueue(CoordinatorFolder(root / COORDINATOR))
        for site in names:
            deployment.start_site(site, corpus)
        hash_ = _approved(deployment, names, "long", rounds + 5)

        def sample(after: int) -> dict[tuple[str, int], float]:
            deployment.until(lambda: queue.jobs()[0].progress.get("rounds_done", 0) >= after, "rounds", 3600)
            services = {name: running(root / name / "run") or {} for name in (COORDINATOR, *names)}
            return {
                (f"{service} {name}", process): _megabytes(process)
                for service, facts in services.items()
                for name, process in facts["processes"].items()
            }

        early, late = sample(rounds // 10), sample(rounds)
        if deployment.ended(hash_, every=3)["state"] != "finished" or early.keys() != late.keys():
            raise SystemExit("The study did not finish, or a process restarted.")
    return {name: (early[name, process], late[name, process]) for name, process in early}


def _runner(deployment: LocalDeployment) -> Runner:
    """Start the SuperLink and the gateway. Rounds are run, and timed, in this process."""
    folder = CoordinatorFolder(deployment.root / COORDINATOR)
    socket = deployment.root / "flower"
    folder.run.mkdir()
    children, _ = link_and_gateway(
        folder, socket, host=deployment.host, port=deployment.port, status_port=free_port()
    )
    deployment.services |= {child.name: child.start() for child in children}
    deployment.wait_for_gateway()
    return Runner(folder, SuperLink(socket))


def _joined(deployment: LocalDeployment, sites: int) -> list[str]:
    names = [f"site-{number + 1}" for number in range(sites)]
    for site in names:
        deployment.add_site(site, "--size", _PEOPLE, "--holdout", 0, "--test-data")
        # What is measured is the cost of a round, without the wait for its time in the reply schedule.
        set_rules(SiteFolder(deployment.root / site, deployment.root / "state/marks"), reply_time_scale=0.001)
    return names


def _approved(deployment: LocalDeployment, sites: list[str], name: str, rounds: int, *options: object) -> str:
    (study := deployment.root / f"{name}.yaml").write_text(f"name: {name}\nstages: [{{rounds: {rounds}}}]\n")
    hash_ = deployment.submit(study, "--quorum", len(sites), "--wait", 600, *options)
    for site in sites:
        deployment.at(site, "approve", hash_)
    return hash_


def _round_seconds(runner: Runner, hash_: str) -> list[float]:
    """The first round is left out, since there a site also encodes its people."""
    queue, ends = StudyQueue(runner.folder), _RoundEnds()
    SERVER_LOG.setLevel(logging.INFO)
    SERVER_LOG.addHandler(ends)
    while job := queue.next():
        runner.conduct(job)
    SERVER_LOG.removeHandler(ends)
    if (job := next(job for job in queue.jobs() if job.hash == hash_)).state != StudyState.FINISHED:
        raise SystemExit(job.message)
    return [later - earlier for earlier, later in pairwise(ends.times[1:])]


def _megabytes(process: int) -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) / 1024


def main() -> None:
    """Print the figures as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--secure", action="store_true")
    parser.add_argument("--sites", type=int, default=3)
    parser.add_argument("--rounds", type=int, help="default: 5, or 200 with --memory")
    asked = parser.parse_args()
    with TemporaryDirectory(prefix="sottovoce-rounds-") as root:
        if asked.memory:
            sizes = memory(Path(root), asked.sites, asked.rounds or 200)
            print(json.dumps({name: [round(size, 1) for size in both] for name, both in sizes.items()}))
        elif asked.secure:
            seconds = secure_over_local(Path(root), asked.sites, asked.rounds or 5)
            print(json.dumps(seconds | {"ratio": seconds["secure"] / seconds["local"]}))
        else:
            seconds = compare(Path(root), asked.sites, asked.rounds or 5)
            print(json.dumps(seconds | {"ratio": seconds["sottovoce"] / seconds["stock"]}))


if __name__ == "__main__":
    main()
