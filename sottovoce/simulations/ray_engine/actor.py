"""The ClientApp as Ray's actors run it. Any actor may be asked for any site, and then keeps it open."""

from functools import cache
from typing import Any, cast

import ray
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from sottovoce.client.app import client_app
from sottovoce.client.folder import SiteFolder
from sottovoce.client.prepare import site_of
from sottovoce.client.site import Site
from sottovoce.methods.objective import load_plugins
from sottovoce.progress import Progress
from sottovoce.protocol.flower.simulation_grids import PARTITION
from sottovoce.simulations.local_engine import site_log_shown
from sottovoce.simulations.ray_engine.job import RayJob, Recipe
from sottovoce.tuning import tune_for_training

Reference = Any  # to a value in Ray's store; the app is copied for every message, so it holds only these


def actors_app(job: RayJob, recipes: list[Recipe]) -> ClientApp:
    """Return the app for these sites."""
    stored_job, stored = ray.put(job), [ray.put(recipe) for recipe in recipes]
    logs = [recipe.faults for recipe in recipes]

    def site_for(context: Context) -> Site:
        return _opened(stored_job, stored[int(context.node_config[PARTITION])])

    def telling_faults(message: Message, context: Context, answer: ClientAppCallable) -> Message:
        with site_log_shown(log := _Log()):
            reply = answer(message, context)
        if log.lines:
            logs[int(context.node_config[PARTITION])].write_text("\n".join(log.lines), errors="replace")
        return reply

    return client_app(site_for, mods=[telling_faults])


class _Log(Progress):
    def __init__(self) -> None:
        self.lines: list[str] = []

    def note(self, text: str) -> None:
        self.lines.append(text)


@cache
def _started(stored: Reference) -> RayJob:
    tune_for_training()
    job = cast(RayJob, ray.get(stored))
    load_plugins(job.engine.plugins)
    return job


@cache
def _opened(stored_job: Reference, stored: Reference) -> Site:
    job, recipe = _started(stored_job), cast(Recipe, ray.get(stored))
    folder = SiteFolder(recipe.folder, recipe.marks)
    return site_of(job.study, job.tasks, recipe.people, folder, shared_batches=True, device=job.engine.device)
