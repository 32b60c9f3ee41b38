"""What a study asks of each site. A site works this out for itself and takes nobody's word for it."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace

from sottovoce.errors import SottovoceError
from sottovoce.privacy.accounting import Release, Spending, calibrate
from sottovoce.privacy.budget import Charge, Group
from sottovoce.privacy.masks import MOST_SITES, shares_trusted
from sottovoce.privacy.step import Mechanism
from sottovoce.protocol.messages import Purpose, SiteCard
from sottovoce.study.schema import PrivacySettings, Stage, Study


def for_sites(study: Study, sites: int) -> Study:
    """Return the study as a federation of so many sites runs it: a secure one states its largest roster."""
    privacy = study.privacy
    if not privacy.shares_noise:
        return study
    largest, fewest = privacy.largest_roster or sites, privacy.colluders + 2
    if not fewest <= sites <= MOST_SITES:
        fewer = ", lower privacy.colluders" if privacy.colluders > 1 and sites < fewest else ""
        raise SottovoceError(
            f"Secure aggregation with colluders: {privacy.colluders} needs {fewest} to {MOST_SITES} sites, "
            f"and there {'is' if sites == 1 else 'are'} {sites}. Change the number of sites{fewer}, "
            "or give --aggregation local."
        )
    if largest < sites:
        raise SottovoceError(
            f"There are {sites} sites, and privacy.largest_roster is {largest}. Raise or remove it."
        )
    return study.with_privacy(largest_roster=largest)


def releases_of(study: Study) -> tuple[Release, ...]:
    """Return the noise of each stage run, then of any calibration. They add up to the study's epsilon.

    Under secure aggregation that is the trusted epsilon, and a stage's noise is that of the sites' sum.
    """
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

    The one release on held-out people costs them the study's whole epsilon. Histograms never share noise.
    """
    parts, privacy = [(Group.TRAINING, release) for release in releases_of(study)], study.privacy
    if privacy.private_evaluation:
        once = [Spending(share=1, sample_rate=1, steps=1)]
        parts.append((Group.HELD_OUT, calibrate(once, epsilon=privacy.epsilon, delta=privacy.delta)[0]))
    charges, digest, stage_runs = {}, study.digest(), len(study.stage_runs())
    for part, (group, release) in enumerate(parts):
        charge = Charge(
            study=digest,
            name=study.name,
            group=group,
            part=part,
            noise_multiplier=release.noise_multiplier,
            sample_rate=release.sample_rate,
            seeded=study.seed is not None,
        )
        charges[_shared(charge, privacy) if privacy.shares_noise and part < stage_runs else charge] = (
            release.steps
        )
    return charges


def _shared(charge: Charge, privacy: PrivacySettings) -> Charge:
    """Record the site's share at its lowest, so that no roster can change what a study costs."""
    shares = shares_trusted(privacy.largest_roster or MOST_SITES, privacy.colluders)
    return replace(
        charge,
        noise_multiplier=charge.noise_multiplier / math.sqrt(shares),
        colluders=privacy.colluders,
        trusted_noise_multiplier=charge.noise_multiplier,
    )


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
