"""What a study asks of each site, and the noise that this needs.

A site works this out for itself, from the study that it approved. No request can change it.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from sottovoce.privacy.accounting import Spending, calibrate
from sottovoce.privacy.budget import Charge, Group
from sottovoce.privacy.masks import MOST_SITES, shares_trusted
from sottovoce.protocol.messages import SiteCard
from sottovoce.strategies.releases import KINDS
from sottovoce.strategies.releases.base import Phase, PrivateRelease
from sottovoce.study.schema import PrivacySettings, Study


@dataclass(frozen=True, kw_only=True, eq=False)
class Part:
    """A release with its noise and its cost.

    Args:
        number: How requests and ledgers refer to it.
        noise_multiplier: The noise in each step's sum, in multiples of the release's bound.
        is_masked: The sites share that noise. Otherwise each adds all of it.
        charges: What one step costs each group of people in it.
    """

    number: int
    release: PrivateRelease
    noise_multiplier: float
    is_masked: bool
    charges: tuple[Charge, ...]


def plan_of(study: Study) -> list[Part]:
    """Return a study's parts by number, with the least noise that meets both of its bounds."""
    privacy = study.privacy
    releases = [release for kind in KINDS for release in kind.of_study(study)]
    noise = _training_noise([one for one in releases if Group.TRAINING in one.groups], privacy)
    noise |= _held_out_noise([one for one in releases if Group.HELD_OUT in one.groups], noise, privacy)
    digest = study.digest()
    return [
        Part(
            number=number,
            release=release,
            noise_multiplier=noise[release],
            is_masked=_is_masked(release),
            charges=tuple(
                _charge(release, number, group, noise[release], digest) for group in release.groups
            ),
        )
        for number, release in enumerate(releases)
    ]


def in_running_order(plan: Sequence[Part]) -> list[Part]:
    """Return the parts that the coordinator asks for, in the order in which it does."""
    asked = [part for part in plan if part.release.phase > Phase.BEFORE_ROLL_CALL]
    return sorted(asked, key=lambda part: part.release.phase)


def charges_of(study: Study) -> dict[Charge, int]:
    """Return all that a study may charge to a ledger, and how often."""
    return {charge: part.release.steps for part in plan_of(study) for charge in part.charges}


def charges_made(plan: Sequence[Part], steps_done: Mapping[str, int]) -> dict[Charge, int]:
    """Return what a site can have been charged, given the finished rounds of each release by name."""
    made = {charge: steps_done.get(part.release.name, 0) for part in plan for charge in part.charges}
    return {charge: steps for charge, steps in made.items() if steps}


def study_tasks(study: Study, cards: Iterable[SiteCard]) -> tuple[str, ...]:
    """Return the tasks that some site declares. The model has a head for each."""
    declared = {task for card in cards for task in card.tasks}
    return tuple(task for task in study.task_names if task in declared)


def _is_masked(release: PrivateRelease) -> bool:
    return release.study.privacy.shares_noise and release.may_share_noise


def _shares(release: PrivateRelease) -> int:
    """Return into how many shares a sum's noise is split at most. A site's own noise is one of them."""
    privacy = release.study.privacy
    return (
        shares_trusted(privacy.largest_roster or MOST_SITES, privacy.colluders) if _is_masked(release) else 1
    )


def _training_noise(
    releases: Sequence[PrivateRelease], privacy: PrivacySettings
) -> dict[PrivateRelease, float]:
    """Share the training people's budget out. The stages have whatever the other releases leave."""
    stages = sum(one.share for one in releases if one.phase is Phase.TRAINING)
    others = sum(one.share for one in releases if one.phase is not Phase.TRAINING)
    plan = [
        Spending(
            share=one.share if one.phase is Phase.TRAINING else stages * one.share / (1 - others),
            sample_rate=one.sample_rate,
            steps=one.steps,
        )
        for one in releases
    ]
    noise = [made.noise_multiplier for made in calibrate(plan, epsilon=privacy.epsilon, delta=privacy.delta)]
    if math.isfinite(privacy.epsilon) and (privacy.shares_noise or privacy.no_trust_limit < privacy.epsilon):
        # With no trust, only the site's own share of the noise counts.
        alone = [
            replace(part, share=part.share * _shares(one)) for part, one in zip(plan, releases, strict=True)
        ]
        own = calibrate(alone, epsilon=privacy.no_trust_limit, delta=privacy.delta)
        needed = [
            made.noise_multiplier * math.sqrt(_shares(one)) for made, one in zip(own, releases, strict=True)
        ]
        noise = max(noise, needed)  # the two are proportional
    return dict(zip(releases, noise, strict=True))


def _held_out_noise(
    releases: Sequence[PrivateRelease], fixed: dict[PrivateRelease, float], privacy: PrivacySettings
) -> dict[PrivateRelease, float]:
    """Give the releases on held-out people alone all the budget that those on everyone leave them.

    None of these samples people, so their precisions, which are steps over squared noise, add up exactly.
    """
    free = [one for one in releases if one not in fixed]
    if math.isinf(privacy.epsilon):
        return dict.fromkeys(free, 0.0)

    def least_noise(epsilon: float, *, trusted: bool) -> list[float]:
        weight = {one: 1 if trusted else _shares(one) for one in releases}
        (whole,) = calibrate(
            [Spending(share=1, sample_rate=1, steps=1)], epsilon=epsilon, delta=privacy.delta
        )
        used = sum(weight[one] * one.steps / fixed[one] ** 2 for one in releases if one in fixed)
        left = 1 - used * whole.noise_multiplier**2  # as a share of the budget
        total = sum(weight[one] * one.share for one in free)
        return [whole.noise_multiplier * math.sqrt(one.steps * total / one.share / left) for one in free]

    noise = max(
        least_noise(privacy.epsilon, trusted=True), least_noise(privacy.no_trust_limit, trusted=False)
    )
    return dict(zip(free, noise, strict=True))


def _charge(release: PrivateRelease, number: int, group: Group, noise: float, digest: str) -> Charge:
    """A site's share of the noise is recorded at its lowest, so that no roster can change a study's cost."""
    study = release.study
    is_masked = _is_masked(release)
    return Charge(
        study=digest,
        name=study.name,
        group=group,
        part=number,
        noise_multiplier=noise / math.sqrt(_shares(release)),
        sample_rate=release.sample_rate,
        seeded=study.seed is not None,
        colluders=study.privacy.colluders if is_masked else None,
        trusted_noise_multiplier=noise if is_masked else None,
    )
