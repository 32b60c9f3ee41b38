"""A study trained at simulated sites: the real client code, on ledgers that are thrown away afterwards."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.folder import SiteFolder, create_site_folder
from sottovoce.client.peers import key_line, pin
from sottovoce.client.policy import Policy
from sottovoce.client.prepare import People, site_of
from sottovoce.client.site import Site
from sottovoce.methods.site_data import KeptWindows
from sottovoce.models.warm_start import with_earlier
from sottovoce.privacy.budget import Charge, ChargeCounts, PrivacyFilter
from sottovoce.privacy.memory_ledger import MemoryLedger
from sottovoce.privacy.statement import SIMULATION, statement
from sottovoce.progress import Progress
from sottovoce.protocol.messages import SiteCard
from sottovoce.server.checkpoints import NOT_KEPT, CheckpointFile
from sottovoce.server.run import Trained
from sottovoce.simulations.declarations import declared_cards
from sottovoce.simulations.engine import LOCAL, Engine
from sottovoce.simulations.local_engine import OnRound, federate
from sottovoce.simulations.partition import Enrolled
from sottovoce.simulations.ray_engine.job import RayJob, Recipe
from sottovoce.strategies.federation import for_sites
from sottovoce.strategies.plan import charges_made, plan_of, study_tasks
from sottovoce.strategies.releases.base import Phase
from sottovoce.study.schema import Study

MakeSite = Callable[[Study, Sequence[str], SiteCard, People], Site]


@contextmanager
def throwaway_sites() -> Iterator[MakeSite]:
    """Yield a maker of sites whose folders last as long as the ``with`` block."""
    with TemporaryDirectory(prefix="sottovoce-ledgers-") as scratch:
        yield partial(_site, Path(scratch))


def _site(scratch: Path, study: Study, tasks: Sequence[str], card: SiteCard, people: People) -> Site:
    return site_of(study, tasks, people, throwaway_folder(scratch, study, card), shared_batches=True)


def throwaway_folder(scratch: Path, study: Study, card: SiteCard) -> SiteFolder:
    """Its policy allows any study and sets no lifetime cap. The ledger still holds it to its study's plan."""
    parent = Path(mkdtemp(dir=scratch))
    policy = Policy(
        cohort=card.name,
        declared_size=card.size,
        tasks=tuple(task.column for task in study.task_list if task.name in card.tasks),
        attributes=tuple(one.column for one in study.data_spec().attributes),
        lifetime_epsilon=math.inf,
        delta=study.privacy.delta,
        minimum_cohort=1,
        test_data=True,
    )
    return create_site_folder(
        parent / "site", policy, holdout=0.0, privacy_filter=PrivacyFilter(), marks=parent / "marks"
    )


def pin_each_other(folders: Sequence[SiteFolder]) -> None:
    """Do what the operators of these sites would do before a study with secure aggregation."""
    lines = [key_line(folder) for folder in folders]
    for folder in folders:
        pin(folder, lines)


def train(
    study: Study,
    enrolled: Sequence[Enrolled],
    cache: FeatureCache,
    progress: Progress,
    on_round: OnRound | None = None,
    *,
    engine: Engine = LOCAL,
    checkpoints: CheckpointFile = NOT_KEPT,
    kept: KeptWindows | None = None,
) -> tuple[Trained, dict[str, Any]]:
    """Return the models, and the privacy statement that the sites' ledgers bear out."""
    study = for_sites(study, len(enrolled))
    plan = plan_of(study)
    resumed = checkpoints.load(study)
    if resumed:  # its counts were drawn already
        cards = [next(card for card in resumed.cards if card.name == site.name) for site in enrolled]
    else:
        cards = declared_cards(study, plan, enrolled)
    tasks = study_tasks(study, cards)
    # Replies that a kill cut short were never used, and went with their throwaway ledgers.
    counts = {part.release.name: 1 for part in plan if part.release.phase is Phase.BEFORE_ROLL_CALL}
    earlier = Counter(charges_made(plan, counts | (resumed.steps_done if resumed else {})))
    people = [
        People(training=site.training, held_out=site.held_out, cache=cache, kept=kept) for site in enrolled
    ]
    # The machines of a Ray cluster share the cache's folder, and may share no other.
    with TemporaryDirectory(prefix="sottovoce-ledgers-", dir=cache.root if engine.ray else None) as scratch:
        folders = [throwaway_folder(Path(scratch), study, card) for card in cards]
        if study.privacy.shares_noise:
            pin_each_other(folders)
        if engine.ray:
            from sottovoce.simulations.ray_engine.run import federate_on_ray  # not every system can import it

            job = RayJob(
                study=study, tasks=tasks, engine=replace(engine, federate=None), checkpoints=checkpoints
            )
            trained = (engine.federate or federate_on_ray)(
                job, list(map(Recipe.of, folders, people)), progress, on_round
            )
        else:
            for folder in folders:
                folder.ledger = MemoryLedger(folder.ledger)
            sites = [
                site_of(study, tasks, group, folder, shared_batches=True, device=engine.device)
                for group, folder in progress.track(
                    zip(people, folders, strict=True), "Preparing the sites", len(people)
                )
            ]
            trained = federate(study, sites, progress, on_round=on_round, checkpoints=checkpoints)
        spent = {folder.policy().cohort: _charges_of(folder, earlier) for folder in folders}
    privacy = statement(
        SIMULATION,
        spent,
        delta=study.privacy.delta,
        seeded=study.seed is not None,
        sites_per_participant=study.privacy.max_sites_per_participant,
    )
    return trained, with_earlier(study, privacy)


def _charges_of(folder: SiteFolder, earlier: Counter[Charge]) -> ChargeCounts:
    """Return a site's charges in the order of the plan, whether or not the run was resumed."""
    charges = earlier + Counter(folder.ledger.state().charges)
    return {charge: charges[charge] for charge in sorted(charges, key=lambda charge: charge.part)}
