"""What a study asks of each site, and the noise that this needs.

A site works this out for itself, from the study that it approved. No request can change it.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from sottovoce.privacy.accounting import Spending, calibrate
from sottovoce.privacy.budget import Charge, Group
from sottovoce.privacy.masks import MOST_SITES, shares_trusted
from sottovoce.protocol.messages import SiteCard
from sottovoce.strategies.releases import KINDS
from sottovoce.strategies.releases.base import Phase, PrivateRelease
from sottovoce.study.schema import PrivacySettings, Study

_Noise = dict[PrivateRelease, float]  # each release's noise multiplier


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
    releases = [release for kind in KINDS for release in kind.of_study(study)]
    on_training = [release for release in releases if Group.TRAINING in release.groups]
    on_held_out = [release for release in releases if Group.HELD_OUT in release.groups]
    noise = _training_noise(on_training, study.privacy)
    noise |= _held_out_noise(on_held_out, noise, study.privacy)
    digest = study.digest()
    parts = []
    for number, release in enumerate(releases):
        charges = tuple(_charge(release, number, group, noise[release], digest) for group in release.groups)
        part = Part(
            number=number,
            release=release,
            noise_multiplier=noise[release],
            is_masked=_is_masked(release),
            charges=charges,
        )
        parts.append(part)
    return parts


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


def _noise_shares(release: PrivateRelease) -> int:
    """Return into how many shares a sum's noise is split at most. A site's own noise is one of them."""
    if not _is_masked(release):
        return 1
    privacy = release.study.privacy
    return shares_trusted(privacy.largest_roster or MOST_SITES, privacy.colluders)


def _more_noise(one: _Noise, other: _Noise) -> _Noise:
    """Return the noise that meets both of two bounds. The two are proportional, so it is one of them."""
    return {release: max(one[release], other[release]) for release in one}


def _training_noise(releases: Sequence[PrivateRelease], privacy: PrivacySettings) -> _Noise:
    """Return the noise of the releases that the training people are in."""
    stages = sum(release.share for release in releases if release.phase is Phase.TRAINING)
    others = sum(release.share for release in releases if release.phase is not Phase.TRAINING)

    def least_noise(epsilon: float, *, trusted: bool) -> _Noise:
        # With no trust, only the site's own share of the noise counts, so a release costs that much more.
        factors = {release: 1 if trusted else _noise_shares(release) for release in releases}
        plan = []
        for release, factor in factors.items():
            share = release.share
            if release.phase is not Phase.TRAINING:  # the stages have whatever the others leave
                share = stages * share / (1 - others)
            plan.append(Spending(share=share * factor, sample_rate=release.sample_rate, steps=release.steps))
        calibrated = calibrate(plan, epsilon=epsilon, delta=privacy.delta)
        return {
            release: made.noise_multiplier * math.sqrt(factors[release])
            for release, made in zip(releases, calibrated, strict=True)
        }

    noise = least_noise(privacy.epsilon, trusted=True)
    no_trust_may_bind = privacy.shares_noise or privacy.no_trust_limit < privacy.epsilon
    if math.isfinite(privacy.epsilon) and no_trust_may_bind:
        noise = _more_noise(noise, least_noise(privacy.no_trust_limit, trusted=False))
    return noise


def _held_out_noise(releases: Sequence[PrivateRelease], fixed: _Noise, privacy: PrivacySettings) -> _Noise:
    """Return the noise of the releases on held-out people alone.

    They get all the budget that the releases on everyone, whose noise is ``fixed``, leave them. None of these
    samples people, so their precisions, which are steps over squared noise, add up exactly.
    """
    free = [release for release in releases if release not in fixed]
    if math.isinf(privacy.epsilon):
        return dict.fromkeys(free, 0.0)

    def least_noise(epsilon: float, *, trusted: bool) -> _Noise:
        factors = {release: 1 if trusted else _noise_shares(release) for release in releases}
        one_release = Spending(share=1, sample_rate=1, steps=1)
        (whole,) = calibrate([one_release], epsilon=epsilon, delta=privacy.delta)
        precision_used = sum(factors[one] * one.steps / fixed[one] ** 2 for one in releases if one in fixed)
        share_left = 1 - precision_used * whole.noise_multiplier**2
        total = sum(factors[release] * release.share for release in free)
        return {
            release: whole.noise_multiplier * math.sqrt(release.steps * total / release.share / share_left)
            for release in free
        }

    trusted = least_noise(privacy.epsilon, trusted=True)
    return _more_noise(trusted, least_noise(privacy.no_trust_limit, trusted=False))


def _charge(release: PrivateRelease, number: int, group: Group, noise: float, digest: str) -> Charge:
    """Return what one step costs a group.

    A site's share of the noise is recorded at its lowest, so that no roster can change a study's cost.
    """
    study = release.study
    is_masked = _is_masked(release)
    return Charge(
        study=digest,
        name=study.name,
        group=group,
        part=number,
        noise_multiplier=noise / math.sqrt(_noise_shares(release)),
        sample_rate=release.sample_rate,
        seeded=study.seed is not None,
        colluders=study.privacy.colluders if is_masked else None,
        trusted_noise_multiplier=noise if is_masked else None,
    )
