"""What each simulated site declares: its size and its tasks, from a noised count."""

from collections.abc import Sequence

from sottovoce.methods.task import labelled_tasks
from sottovoce.privacy.randomness import randomness_for
from sottovoce.protocol.messages import SiteCard
from sottovoce.simulations.partition import Enrolled
from sottovoce.strategies.local_noise import LocalNoise
from sottovoce.strategies.plan import Part
from sottovoce.strategies.releases.site_counts import SiteCounts
from sottovoce.study.schema import Study

_NOMINAL_SIZE = 100


def declared_cards(study: Study, plan: Sequence[Part], sites: Sequence[Enrolled]) -> list[SiteCard]:
    """Return each site's card.

    A study that spends nothing on counts gives every site one nominal size. That changes little, because
    under noise the step size is set by the noise, whatever the divisor.
    """
    for part in plan:
        if isinstance(part.release, SiteCounts):
            return [_counted(part, part.release, site) for site in sites]
    if not any(part.noise_multiplier for part in plan):  # with no noise there is nothing to protect
        return [exact_card(site) for site in sites]
    return [SiteCard(name=site.name, size=_NOMINAL_SIZE, tasks=site.tasks) for site in sites]


def exact_card(site: Enrolled) -> SiteCard:
    """Return a site's true size and tasks, which are no private release."""
    people = [speaker.participant for speaker in site.training]
    return SiteCard(name=site.name, size=max(1, len(people)), tasks=labelled_tasks(people, site.tasks))


def _counted(part: Part, release: SiteCounts, site: Enrolled) -> SiteCard:
    counts = release.exact_counts([speaker.participant for speaker in site.training], site.tasks)
    bound = release.bound(site.tasks)
    aggregation = LocalNoise(part, bound, lambda _: {"counts": counts.shape})
    randomness = randomness_for(release.study.seed, f"{site.name} {part.number} 0")
    card = SiteCard(name=site.name, size=1, tasks=site.tasks)
    noised = aggregation.reply(counts, card, randomness, None)["counts"]
    return release.card(site.name, site.tasks, noised, part.noise_multiplier * bound)
