"""What a study asks of each site. A site works this out for itself and takes nobody's word for it."""

import math
from collections.abc import Iterable

from sottovoce.privacy.accounting import Release, Spending, calibrate
from sottovoce.privacy.budget import Charge, Group
from sottovoce.privacy.step import Mechanism
from sottovoce.protocol.messages import SiteCard
from sottovoce.study.schema import Stage, Study
from sottovoce.tasks import TASKS


def releases_of(study: Study) -> tuple[Release, ...]:
    """Return the noise for each stage run of the study, such that all of them together cost its epsilon."""
    plan = [
        Spending(share=stage_run.share, sample_rate=stage_run.stage.sample_rate, steps=stage_run.stage.rounds)
        for stage_run in study.stage_runs()
    ]
    return calibrate(plan, epsilon=study.privacy.epsilon, delta=study.privacy.delta)


def evaluation_release(study: Study) -> Release:
    """Return the noise of the one release on held-out people, which costs them the study's epsilon."""
    once = [Spending(share=1, sample_rate=1, steps=1)]
    return calibrate(once, epsilon=study.privacy.epsilon, delta=study.privacy.delta)[0]


def charges_of(study: Study) -> dict[Charge, int]:
    """Return all that a study may charge to a ledger, and how often: each stage run, then any evaluation."""
    parts = [(Group.TRAINING, release) for release in releases_of(study)]
    if study.privacy.private_evaluation:
        parts.append((Group.HELD_OUT, evaluation_release(study)))
    return {
        Charge(
            study=study.digest(),
            name=study.name,
            group=group,
            part=part,
            noise_multiplier=release.noise_multiplier,
            sample_rate=release.sample_rate,
            seeded=study.seed is not None,
        ): release.steps
        for part, (group, release) in enumerate(parts)
    }


def evaluation_mechanism(study: Study, card: SiteCard) -> Mechanism:
    """Return the constants of a site's histograms, to which a person adds a norm of at most 1 a task."""
    return Mechanism(
        clip_norm=math.sqrt(len(card.tasks)),
        noise_multiplier=evaluation_release(study).noise_multiplier,
        sample_rate=1.0,
        declared_size=1,  # counts are sent as they are
    )


def mechanism_for(stage: Stage, release: Release, card: SiteCard) -> Mechanism:
    """Return the constants of one site's step."""
    return Mechanism(
        clip_norm=stage.clip_norm,
        noise_multiplier=release.noise_multiplier,
        sample_rate=release.sample_rate,
        declared_size=card.size,
    )


def study_tasks(cards: Iterable[SiteCard]) -> tuple[str, ...]:
    """Return the tasks that some site declares. The model has a head for each."""
    declared = {task for card in cards for task in card.tasks}
    return tuple(task for task in TASKS if task in declared)
