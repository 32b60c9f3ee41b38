"""What a study asks of each site. A site works this out for itself and takes nobody's word for it."""

import itertools
import math
from collections.abc import Iterable

from sottovoce.privacy.accounting import Release, Spending, calibrate
from sottovoce.privacy.budget import Charge, Group
from sottovoce.privacy.step import Mechanism
from sottovoce.protocol.messages import Purpose, SiteCard
from sottovoce.study.schema import Stage, Study


def releases_of(study: Study) -> tuple[Release, ...]:
    """Return the noise of each stage run, then of any calibration. They add up to the study's epsilon."""
    plan = [
        Spending(share=run.share, sample_rate=run.stage.sample_rate, steps=run.stage.rounds)
        for run in study.stage_runs()
    ]
    if share := study.privacy.calibration:
        plan.append(
            Spending(share=sum(part.share for part in plan) * share / (1 - share), sample_rate=1, steps=1)
        )
    return calibrate(plan, epsilon=study.privacy.epsilon, delta=study.privacy.delta)


def histogram_parts(study: Study) -> dict[Purpose, int]:
    """Return the histograms that a study releases, each with its place in ``charges_of``."""
    wanted = {
        Purpose.CALIBRATION: study.privacy.calibration,
        Purpose.EVALUATION: study.privacy.private_evaluation,
    }
    return dict(zip(filter(wanted.get, wanted), itertools.count(len(study.stage_runs()))))


def charges_of(study: Study) -> dict[Charge, int]:
    """Return all that a study may charge to a ledger, and how often: each stage run, then any histograms.

    The one release on held-out people costs them the study's whole epsilon.
    """
    parts, privacy = [(Group.TRAINING, release) for release in releases_of(study)], study.privacy
    if privacy.private_evaluation:
        once = [Spending(share=1, sample_rate=1, steps=1)]
        parts.append((Group.HELD_OUT, calibrate(once, epsilon=privacy.epsilon, delta=privacy.delta)[0]))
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


def histogram_mechanism(study: Study, purpose: Purpose, card: SiteCard) -> Mechanism:
    """Return the constants of a site's histograms, to which a person adds a norm of at most 1 a task."""
    return Mechanism(
        clip_norm=math.sqrt(len(card.tasks)),
        noise_multiplier=list(charges_of(study))[histogram_parts(study)[purpose]].noise_multiplier,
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


def study_tasks(study: Study, cards: Iterable[SiteCard]) -> tuple[str, ...]:
    """Return the tasks that some site declares. The model has a head for each."""
    declared = {task for card in cards for task in card.tasks}
    return tuple(task for task in study.task_names if task in declared)
