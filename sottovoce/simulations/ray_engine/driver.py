"""The engine's own process: it reads a job, runs it on Ray, and reports back through a pipe."""

import logging
import pickle
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import ray
from flwr.serverapp import Grid
from flwr.simulation import run_simulation

from sottovoce.errors import SottovoceError
from sottovoce.methods.objective import load_plugins
from sottovoce.progress import Progress, T
from sottovoce.server.app import server_app
from sottovoce.simulations.engine import on_a_cluster
from sottovoce.simulations.local_engine import SimulatedParticipation
from sottovoce.simulations.ray_engine.actor import actors_app
from sottovoce.simulations.ray_engine.job import RayJob, Recipe, failed_sites

_STORE_BYTES = 300_000_000  # it holds only lists of files and a round's messages


class _Reporter(Progress):
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def send(self, kind: str, *values: object) -> None:
        self._pipe.send_bytes(pickle.dumps((kind, values)))

    def track(self, items: Iterable[T], label: str, total: int) -> Iterator[T]:
        self.send("track", label, total)
        for item in items:
            yield item
            self.send("step")

    def note(self, text: str) -> None:
        self.send("note", text)

    def warn(self, text: str) -> None:
        self.send("warn", text)


def _run(job: RayJob, recipes: list[Recipe], reporter: _Reporter, scratch: str) -> None:
    failed = partial(failed_sites, recipes, reporter)

    def participation_of(grid: Grid) -> SimulatedParticipation:
        return SimulatedParticipation(
            grid, len(recipes), reporter, failed, partial(reporter.send, "on_round")
        )

    load_plugins(job.engine.plugins)
    local = {"address": "local", "object_store_memory": _STORE_BYTES, "_temp_dir": scratch}
    place: dict[str, Any] = {} if on_a_cluster() else local | {"include_dashboard": False}
    ray.init(logging_level=logging.ERROR, **place)
    deliver = partial(reporter.send, "done")
    server = server_app(
        job.study, deliver, reporter, checkpoints=job.checkpoints, participation_of=participation_of
    )
    share = ray.cluster_resources().get("GPU", 0) / ray.cluster_resources()["CPU"]
    resources = {"num_cpus": 1, "num_gpus": 0.0 if job.engine.device == "cpu" else min(1.0, share)}
    try:
        run_simulation(server, actors_app(job, recipes), len(recipes), "ray", {"client_resources": resources})
    except SottovoceError:
        failed()  # a site that could not even open has left its reason too
        raise


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    try:
        given, sites = pickle.loads(connection.recv_bytes())
        _run(given, sites, _Reporter(connection), sys.argv[2])
    except SottovoceError as error:
        _Reporter(connection).send("error", str(error))
