"""How many studies of one kind a cohort's budget still has room for."""

import itertools
import math
from collections import Counter

from sottovoce.client.folder import SiteFolder
from sottovoce.privacy.budget import Cap, ChargeCounts, PrivacyFilter
from sottovoce.privacy.masks import MOST_SITES
from sottovoce.strategies.federation import for_real_sites, for_sites
from sottovoce.strategies.plan import charges_of
from sottovoce.study.schema import Study

MOST_COUNTED = 100


def studies_that_fit(study: Study, privacy_filter: PrivacyFilter, spent: ChargeCounts, cap: Cap) -> int:
    """Return how often a study with this one's cost could still run, counting up to ``MOST_COUNTED``."""
    charges = charges_of(study)

    def fits(times: int) -> bool:
        more = Counter({charge: steps * times for charge, steps in charges.items()})
        return privacy_filter.refusal(spent, more, cap) is None

    return sum(1 for _ in itertools.takewhile(fits, range(1, MOST_COUNTED + 1)))


def counted(studies: int) -> str:
    """Write a result of ``studies_that_fit``."""
    return f"{studies} or more" if studies >= MOST_COUNTED else str(studies)


def capacity_with_peers(folder: SiteFolder) -> str:
    """Say how many default studies fit at a site that shares the noise with everyone whom it has pinned."""
    policy = folder.policy()
    sites = min(len(policy.peers) + 1, MOST_SITES)
    fewest = policy.colluders + 2
    if sites < fewest:
        return f"Sharing the noise needs {fewest} sites, so pin {fewest - sites} more."
    default = for_real_sites(Study().with_privacy(centring=0.0, sound_types=0.0, colluders=policy.colluders))
    ledger = folder.ledger
    spent = ledger.state().charges
    shared = studies_that_fit(for_sites(default, sites), ledger.privacy_filter, spent, policy.cap)
    local = studies_that_fit(
        default.with_privacy(aggregation="local"), ledger.privacy_filter, spent, policy.cap
    )
    text = (
        f"Default studies that still fit: {counted(shared)} with the noise shared among {sites} sites, "
        f"or {counted(local)} with local noise."
    )
    if shared < local and math.isfinite(policy.lifetime_epsilon):
        text += " For more shared ones, raise lifetime_epsilon, or have studies set a lower no_trust_epsilon."
    return text
