"""A study trained at simulated sites, and the scorer that stands for what it made."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.people import People
from sottovoce.client.site import Site
from sottovoce.methods.plan import study_tasks
from sottovoce.privacy.statement import simulation_statement
from sottovoce.progress import Progress
from sottovoce.server.app import Trained
from sottovoce.server.checkpoints import NOT_KEPT, Checkpoints
from sottovoce.simulations.engine import LOCAL, Engine
from sottovoce.simulations.enrolment import Enrolled
from sottovoce.simulations.federation import Watch, federate
from sottovoce.simulations.ray_engine.job import Job, Recipe
from sottovoce.simulations.resuming import already_spent
from sottovoce.simulations.throwaway import device_scorer, throwaway_folder
from sottovoce.study.schema import Study


def train(
    study: Study,
    enrolled: Sequence[Enrolled],
    cache: FeatureCache,
    progress: Progress,
    watch: Watch | None = None,
    *,
    engine: Engine = LOCAL,
    checkpoints: Checkpoints = NOT_KEPT,
) -> tuple[Trained, dict[str, Any]]:
    """Return the models, and the privacy statement that the sites' ledgers bear out."""
    tasks, earlier = study_tasks(site.card for site in enrolled), already_spent(study, checkpoints)
    people = [People(training=site.training, held_out=site.held_out, cache=cache) for site in enrolled]
    # The machines of a Ray cluster share the cache's folder, and may share no other.
    with TemporaryDirectory(prefix="sottovoce-ledgers-", dir=cache.root if engine.ray else None) as scratch:
        folders = [throwaway_folder(Path(scratch), study, site.card) for site in enrolled]
        if engine.ray:
            from sottovoce.simulations.ray_engine.run import federate_on_ray  # not every system can import it

            job = Job(study=study, tasks=tasks, engine=engine, checkpoints=checkpoints)
            trained = federate_on_ray(job, list(map(Recipe.of, folders, people)), progress, watch)
        else:
            sites = [
                Site(study, tasks, own, folder, partial(device_scorer, study), device=engine.device)
                for own, folder in progress.track(
                    zip(people, folders, strict=True), "Preparing the sites", len(people)
                )
            ]
            trained = federate(study, sites, progress, watch=watch, checkpoints=checkpoints)
        spent = {own.policy().cohort: earlier + Counter(own.ledger.book().tally) for own in folders}
    return trained, simulation_statement(
        spent,
        delta=study.privacy.delta,
        seeded=study.seed is not None,
        sites_per_participant=study.privacy.max_sites_per_participant,
    )
