"""Starts the engine's process, and passes on what it reports."""

import multiprocessing
import pickle
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import DEVNULL, STDOUT, Popen
from tempfile import TemporaryDirectory

from sottovoce.errors import SottovoceError
from sottovoce.methods.objective import OBJECTIVES
from sottovoce.models.inputs import study_input
from sottovoce.models.text import text_model
from sottovoce.progress import Progress
from sottovoce.server.run import Trained
from sottovoce.simulations.engine import on_a_cluster
from sottovoce.simulations.local_engine import OnRound
from sottovoce.simulations.network_namespace import ray_process
from sottovoce.simulations.ray_engine.job import RayJob, Recipe

_DRIVER = "sottovoce.simulations.ray_engine.driver"
_LOG_LINES_SHOWN = 15


def federate_on_ray(
    job: RayJob, recipes: list[Recipe], progress: Progress, on_round: OnRound | None
) -> Trained:
    """Run the study's rounds, with an actor for each core."""
    for name in job.study.objective_names:
        if not OBJECTIVES[name].__module__.startswith(("sottovoce.", "sottovoce_plugin_")):
            raise SottovoceError(
                f"Ray's processes cannot see the objective {name}. Give its file with --plugin."
            )
    study_input(job.study)  # whatever must be downloaded is fetched now: the engine has no network
    if job.study.voting.text_model:
        text_model(job.study.voting.text_model)
    ours, theirs = multiprocessing.Pipe()
    # Ray puts sockets in this folder, and their paths must be short.
    with ours, TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        log = Path(scratch) / "engine.log"
        with log.open("wb") as output:
            streams = {"stdin": DEVNULL, "stdout": output, "stderr": STDOUT, "pass_fds": [theirs.fileno()]}
            arguments = str(theirs.fileno()), scratch
            with ray_process(_DRIVER, *arguments, sealed=not on_a_cluster(), **streams) as process:
                theirs.close()
                try:
                    ours.send_bytes(pickle.dumps((job, recipes)))
                    return _follow(ours, process, progress, on_round)
                except (EOFError, ConnectionError):
                    last = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
    progress.note("\n".join(last))
    raise SottovoceError("Ray stopped before the study ended; its last lines are above. Try --engine local.")


def _follow(pipe: Connection, process: Popen, progress: Progress, on_round: OnRound | None) -> Trained:
    steps: Iterator[int] = iter(())
    while True:
        if not pipe.poll(1):
            if process.poll() is not None:  # a process of Ray's may hold the pipe open after the driver
                raise EOFError
            continue
        match pickle.loads(pipe.recv_bytes()):
            case "track", (label, total):
                next(steps := progress.track(range(total), label, total), None)
            case "step", _:
                next(steps, None)
            case "note", (text,):
                progress.note(text)
            case "warn", (text,):
                progress.warn(text)
            case "on_round", values if on_round:
                on_round(*values)
            case "error", (text,):
                raise SottovoceError(text)
            case "done", (trained,):
                return trained
