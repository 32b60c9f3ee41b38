"""A study trained at simulated sites, and the scorer that stands for what it made."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.people import People
from sottovoce.methods.build import study_input
from sottovoce.methods.plan import study_tasks
from sottovoce.models.shipping import shipped
from sottovoce.privacy.statement import simulation_statement
from sottovoce.progress import Progress
from sottovoce.runtime.scorer import Scorer
from sottovoce.server.app import Trained
from sottovoce.simulations.enrolment import Enrolled
from sottovoce.simulations.federation import Watch, federate
from sottovoce.simulations.reference import public_embeddings
from sottovoce.simulations.throwaway import throwaway_sites
from sottovoce.study.schema import Study


def train(
    study: Study,
    enrolled: Sequence[Enrolled],
    cache: FeatureCache,
    progress: Progress,
    watch: Watch | None = None,
) -> tuple[Trained, dict[str, Any]]:
    """Return the models, and the privacy statement that the sites' ledgers bear out."""
    tasks = study_tasks(site.card for site in enrolled)
    with throwaway_sites() as make:
        sites = [
            make(study, tasks, site.card, People(training=site.training, held_out=site.held_out, cache=cache))
            for site in progress.track(enrolled, "Preparing the sites", len(enrolled))
        ]
        trained = federate(study, sites, progress, watch=watch)
        spent = {
            own.card.name: site.folder.ledger.book().tally for own, site in zip(enrolled, sites, strict=True)
        }
    return trained, simulation_statement(
        spent,
        delta=study.privacy.delta,
        seeded=study.seed is not None,
        sites_per_participant=study.privacy.max_sites_per_participant,
    )


def ship(
    study: Study, trained: Trained, *, privacy: dict[str, Any], about: dict[str, Any]
) -> tuple[bytes | None, Scorer]:
    """Return the bundle, if the model can have one, and its scorer."""
    heard_as = study_input(study)
    public = partial(public_embeddings, study, heard_as)
    return shipped(trained.speech, study, public, heard_as, privacy=privacy, about=about)


def has_frozen_encoder(study: Study) -> bool:
    """Say whether the encoder is a public one that no stage changes."""
    return study.model.weights != "none" and not any(stage.train.get("encoder") for stage in study.stages)
