"""The simulation as a Flower app, which ``flwr run deploy/flower`` starts on Flower's own Ray engine.

It is for one machine or one Ray cluster. A real site never fetches an app, so nothing here can reach one.
"""

import time
from functools import cache, partial
from pathlib import Path

import ray
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from ray import cloudpickle
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from sottovoce.errors import SottovoceError
from sottovoce.evaluation.run_folder import choose_folder, write_run, written
from sottovoce.progress import Progress
from sottovoce.protocol.flower.simulation_grids import is_flowers_simulation
from sottovoce.resolver import load_study
from sottovoce.server.app import server_app
from sottovoce.server.run import Trained
from sottovoce.simulations import example
from sottovoce.simulations.engine import Engine
from sottovoce.simulations.local_engine import OnRound, SimulatedParticipation
from sottovoce.simulations.ray_engine.actor import actors_app
from sottovoce.simulations.ray_engine.job import RayJob, Recipe, failed_sites
from sottovoce.simulations.simulate import simulation

_STARTING_SECONDS = 600


class _Printed(Progress):
    def note(self, text: str) -> None:
        print(text, flush=True)

    def warn(self, text: str) -> None:
        self.note(f"Warning: {text}")


server = ServerApp()


@server.main()
def _simulate(grid: Grid, context: Context) -> None:
    if not is_flowers_simulation(grid):
        raise SottovoceError("This app only simulates. For real sites, use sottovoce server submit.")
    study, corpus, out = (str(context.run_config[key]) for key in ("study", "corpus", "out"))
    for key, path in {"corpus": corpus or "/", "out": out, "study": study if "." in study else "/"}.items():
        if not Path(path).is_absolute():  # Flower's SuperLink keeps the folder in which it first started
            raise SottovoceError(f"{key} must be an absolute path. Give it with --run-config.")
    folder, progress = choose_folder(Path(out), overwrite=False), _Printed()
    deadline = time.monotonic() + _STARTING_SECONDS
    while not ray.is_initialized():  # Flower starts it in another thread, once all its nodes are there
        if time.monotonic() > deadline:
            raise SottovoceError("Flower did not start Ray. Use sottovoce simulate.")
        time.sleep(0.1)
    settings = load_study(study, {"sites": len(list(grid.get_node_ids()))})
    engine = Engine(ray=True, federate=partial(_federate, grid, context))
    with (
        example.corpora([Path(corpus)] if corpus else None, settings, progress) as cohorts,
        simulation(settings, cohorts, progress, engine=engine) as outcome,
    ):
        folder = write_run(folder, files := outcome.files(), overwrite=False)
    progress.note(outcome.report["privacy"]["summary"])
    progress.note(written(files, folder))


def _federate(
    grid: Grid,
    context: Context,
    job: RayJob,
    recipes: list[Recipe],
    progress: Progress,
    on_round: OnRound | None,
) -> Trained:
    if len(recipes) != (nodes := len(list(grid.get_node_ids()))):
        raise SottovoceError(f"Only {len(recipes)} of {nodes} sites have people. Lower num-supernodes.")
    _internal_kv_put(_key(context.run_id), cloudpickle.dumps(actors_app(job, recipes)))
    failed, results = partial(failed_sites, recipes, progress), list[Trained]()
    server_app(
        job.study,
        results.append,
        progress,
        checkpoints=job.checkpoints,
        participation_of=lambda grid: SimulatedParticipation(grid, nodes, progress, failed, on_round),
    )(grid, context)
    return results[0]


class _Sites(ClientApp):
    """Flower loads this by name in each actor, before the sites exist. Ray's own store then holds them."""

    def __call__(self, message: Message, context: Context) -> Message:
        return _sites_app(context.run_id)(message, context)


client = _Sites()


@cache
def _sites_app(run: int) -> ClientApp:
    return cloudpickle.loads(_internal_kv_get(_key(run)))


def _key(run: int) -> str:
    return f"sottovoce-sites-{run}"
