"""The settings of a study that depend on who runs it: how many sites there are, and whether they are real."""

import math

from sottovoce.errors import SottovoceError
from sottovoce.privacy.masks import MOST_SITES
from sottovoce.study.schema import Study


def fewest_to_share(study: Study) -> int:
    """Return the fewest sites in a masked round: two honest ones, beside the colluders."""
    return study.privacy.colluders + 2


def least_quorum(study: Study, quorum: int) -> int:
    """Return a quorum, raised if need be to the fewest sites that can share a study's noise."""
    return max(quorum, fewest_to_share(study)) if study.privacy.shares_noise else quorum


def for_sites(study: Study, sites: int, *, pinned: int | None = None) -> Study:
    """Settle ``aggregation: auto``, and give a study that shares the noise its largest roster.

    Args:
        pinned: How many of the sites have all pinned each other's keys. By default all of them have.
    """
    privacy = study.privacy
    fewest = fewest_to_share(study)
    if privacy.aggregation == "auto":
        all_pinned = pinned is None or pinned >= sites
        can_share = all_pinned and fewest <= sites <= MOST_SITES and math.isfinite(privacy.epsilon)
        study = study.with_privacy(aggregation="secure" if can_share else "local")
    if not study.privacy.shares_noise:
        return study
    if not fewest <= sites <= MOST_SITES:
        fewer = ", lower privacy.colluders" if privacy.colluders > 1 and sites < fewest else ""
        raise SottovoceError(
            f"Secure aggregation with colluders: {privacy.colluders} needs {fewest} to {MOST_SITES} sites, "
            f"and there {'is' if sites == 1 else 'are'} {sites}. Change the number of sites{fewer}, "
            "or give --aggregation local."
        )
    largest = privacy.largest_roster or sites
    if largest < sites:
        raise SottovoceError(
            f"There are {sites} sites, and privacy.largest_roster is {largest}. Raise or remove it."
        )
    return study.with_privacy(largest_roster=largest)


def for_real_sites(study: Study) -> Study:
    """Return the study without the counts that stand in for a real site's declarations."""
    return study.with_privacy(site_counts=0.0)


def from_scratch_warnings(study: Study) -> list[str]:
    """Warn of a study that trains a whole encoder under DP, as the papers' presets do."""
    is_from_scratch = study.model.weights == "none" and any(one.train.get("encoder") for one in study.stages)
    if not is_from_scratch or math.isinf(study.privacy.epsilon):
        return []
    return [
        "This study trains a whole encoder from scratch, which is for use without DP (epsilon inf). "
        "At a clinic's size, it learns little or nothing through the noise. "
        "Under DP, use the default study or private-code."
    ]


def local_noise_cost(sites: int, colluders: int = 1) -> str | None:
    """Say how much more noise so many sites have for not sharing it, if they could."""
    if not colluders + 2 <= sites <= MOST_SITES:
        return None
    return (
        f"Each of the {sites} sites adds the full noise, so their sum has up to "
        f"{math.sqrt(sites - colluders):.1f} times the noise that sharing it would give."
    )
