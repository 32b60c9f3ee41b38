"""What a run promises and what it does not, for its report and its bundle.

- ``guarantee``, ``summary``: whether there is a DP guarantee, and one sentence that says so.
- ``epsilon``, ``delta``: for the worst-placed participant, at ``max_sites_per_participant`` sites. Epsilon is
  ``null`` with no guarantee.
- ``unit``, ``neighbours``, ``accountant``, ``trusted``, ``not_covered``: the terms, in words.
- ``ledger``: ``throwaway`` for a simulation, and ``site`` for a deployment.
- ``sites``: for each, ``name``, ``guarantee``, ``epsilon``, ``delta`` and ``releases``, a list of
  ``noise_multiplier``, ``sample_rate`` and ``steps``. ``held_out`` has the ``epsilon`` and ``releases`` of
  its held-out people.
- ``trusted_epsilon``, ``assumption``, ``colluders``: only with secure aggregation, when each site also has
  ``trusted_epsilon`` and ``trusted_releases``. ``epsilon`` stays the figure that needs no trust.
- ``earlier``, ``this_study``: only if the model started from an earlier one, each study alone. ``epsilon``
  and ``sites`` then compose them all, for someone at whichever earlier site released the most. An earlier
  study counts towards a trusted epsilon at its own trusted figure only with its assumption added, and at its
  no-trust figure if it allowed for several sites a person.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sottovoce.privacy.accounting import ACCOUNTANT, Release, epsilon_of
from sottovoce.privacy.budget import Charge, ChargeCounts, Group, releases_in, trusted_charges

_SEVERAL_SITES = (
    "Someone who is at more sites than the study declares is protected less. So is someone under two ids "
    "that neither look alike nor share a recording, and someone whose id is merged with another person's."
)
_NEVER_COVERED = (
    "What a score or state code reveals about whoever is speaking. That is measured, never proved.",
    "Whether a site's operator runs it and approves a study, which they may decide by looking at the data.",
    "The feature cache, which is as sensitive as the recordings.",
)
_SHARED_NOISE = (
    "Nothing proves that the other sites add their share of the noise, or keep their keys safe. Each that "
    "does not counts as colluding. The no-trust epsilon holds whatever they do.",
    "Under its masks, one site can shift the model without being noticed.",
)


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What differs between the promise of a simulation and that of a deployment."""

    ledger: str
    scope: str
    not_covered: tuple[str, ...]


SIMULATION = Setting(
    ledger="throwaway",
    scope="for this one run only",
    not_covered=(
        "This is a simulation. It keeps no lasting ledger, so epsilon covers this one run only: "
        "every other run on the same people adds to it.",
        "The number of sites, and the columns that each one's tables have, are treated as public.",
        _SEVERAL_SITES,
        "The report's exact results, baselines, counts and warnings. They are not a private release: "
        "only the model is, and any figures marked as privately evaluated.",
        *_NEVER_COVERED,
    ),
)
DEPLOYMENT = Setting(
    ledger="site",
    scope="for this study. Each site's own ledger adds it to that site's other studies",
    not_covered=(
        "Other studies on the same people. Each site's ledger adds them up and stops at its lifetime cap.",
        "The coordinator cannot see a site's ledger or check its code. So each site is listed with all that "
        "the study lets it release, even if it missed rounds; its ledger has the exact figure.",
        "Site names, declared sizes and tasks are public.",
        "A site replies on a schedule. One that overruns it shows, to a factor of two, how long it took.",
        _SEVERAL_SITES,
        *_NEVER_COVERED,
    ),
)


def statement(
    setting: Setting,
    spent: Mapping[str, ChargeCounts],
    *,
    delta: float,
    seeded: bool,
    sites_per_participant: int,
) -> dict[str, Any]:
    """Return the statement as JSON data, from the most that each site has spent. It has no private value.

    ``epsilon`` needs no trust, and is ``None`` where there is no guarantee. Where the sites share the noise,
    ``trusted_epsilon`` and its ``assumption`` stand beside it.
    """
    sites = list(spent.values())
    worst = worst_epsilon(sites, delta, sites_per_participant)
    guaranteed = math.isfinite(worst) and not seeded
    where = "one site" if sites_per_participant == 1 else f"up to {sites_per_participant} sites"
    allowed_for = [charge.colluders for charges in sites for charge in charges if charge.colluders]
    colluders = min(allowed_for, default=None)
    figures = f"epsilon {rounded_up(worst):g}, delta {delta:g}, {setting.scope}."
    shared: dict[str, Any] = {}
    if colluders:
        trusted = worst_epsilon(sites, delta, sites_per_participant, trusted=True)
        figures = (
            f"trusted epsilon {rounded_up(trusted):g} and no-trust {figures} {assumption(colluders)} "
            "The no-trust epsilon needs only the participant's own site to be honest."
        )
        shared = _terms_of_shared_noise(setting, colluders, trusted if guaranteed else None)
    return {
        "guarantee": guaranteed,
        "summary": _summary(worst, seeded, where if sites_per_participant > 1 else None, figures),
        "epsilon": worst if guaranteed else None,
        "delta": delta,
        "ledger": setting.ledger,
        "max_sites_per_participant": sites_per_participant,
        "unit": "One participant, with all of their recordings and labels.",
        "neighbours": f"Two federations that differ by adding or removing one participant at {where}.",
        "accountant": ACCOUNTANT,
        "trusted": "The participant's own site. Each site adds its full noise, so neither the coordinator "
        "nor another site need be trusted.",
        "not_covered": list(setting.not_covered),
        "sites": [
            {
                "name": name,
                "delta": delta,
                "guarantee": guaranteed,
                **spend_of(charges, Group.TRAINING, delta, colluders),
                "held_out": spend_of(charges, Group.HELD_OUT, delta, colluders),
            }
            for name, charges in spent.items()
        ],
    } | shared


def _terms_of_shared_noise(setting: Setting, colluders: int, trusted_epsilon: float | None) -> dict[str, Any]:
    """Return the fields that a statement gains or changes where the sites share the noise."""
    return {
        "trusted_epsilon": trusted_epsilon,
        "assumption": assumption(colluders),
        "colluders": colluders,
        "trusted": "For the no-trust epsilon, only the participant's own site. "
        f"{assumption(colluders)} The coordinator need not be trusted for either.",
        "not_covered": [*setting.not_covered, *_SHARED_NOISE],
    }


def assumption(colluders: int) -> str:
    """Return the sentence that must stand beside any trusted epsilon."""
    sites = "1 other site colludes" if colluders == 1 else f"{colluders} other sites collude"
    return f"The trusted epsilon assumes that at most {sites} with the coordinator."


def at_several_sites(charges: ChargeCounts, delta: float, attended: int) -> str:
    """Return the sentence that must follow one site's two epsilons, if a person may attend several."""
    if attended == 1:
        return ""
    sites = [charges] * attended
    trusted = rounded_up(worst_epsilon(sites, delta, attended, trusted=True))
    alone = rounded_up(worst_epsilon(sites, delta, attended))
    return f" Someone at {attended} sites has trusted epsilon {trusted:g} and no-trust epsilon {alone:g}."


def worst_epsilon(
    sites: Sequence[ChargeCounts], delta: float, attended: int, *, trusted: bool = False
) -> float:
    """Return a bound for someone at this many of the sites, who at each is either trained on or held out.

    Sites compose in parallel for everyone else, and in sequence for this person.
    """
    attended = min(attended, len(sites))
    epsilons = []
    for trained in range(attended + 1):
        training = _heaviest(sites, Group.TRAINING, trained, trusted)
        held_out = _heaviest(sites, Group.HELD_OUT, attended - trained, trusted)
        epsilons.append(epsilon_of(training + held_out, delta))
    return max(epsilons)


def _heaviest(sites: Sequence[ChargeCounts], group: Group, count: int, trusted: bool) -> tuple[Release, ...]:
    """Return, for each kind of release, the steps of the ``count`` sites that made the most of it.

    Shared sums cost the most if those sites were all in the same rounds.
    """
    steps: Counter[Charge] = Counter()
    for kind in dict.fromkeys(charge for charges in sites for charge in charges):
        made = sorted((charges.get(kind, 0) for charges in sites), reverse=True)
        if trusted and kind.colluders:
            steps += trusted_charges({kind: made[0]}, sites=count)
        else:
            steps += Counter({kind: sum(made[:count])})
    return releases_in(steps, group)


def spend_of(charges: ChargeCounts, group: Group, delta: float, colluders: int | None) -> dict[str, Any]:
    """Return a group's ``epsilon`` and ``releases``. With ``colluders``, the trusted ones follow."""
    spend = _spend(charges, group, delta)
    if colluders:
        trusted = _spend(trusted_charges(charges, colluders), group, delta)
        spend |= {f"trusted_{name}": value for name, value in trusted.items()}
    return spend


def _spend(charges: ChargeCounts, group: Group, delta: float) -> dict[str, Any]:
    releases = releases_in(charges, group)
    epsilon = epsilon_of(releases, delta)
    return {
        "epsilon": epsilon if math.isfinite(epsilon) else None,
        "releases": [asdict(release) for release in releases],
    }


def rounded_up(epsilon: float) -> float:
    """Round an epsilon to two decimals, never downwards."""
    return math.ceil(epsilon * 100) / 100 if math.isfinite(epsilon) else epsilon


def _summary(epsilon: float, seeded: bool, where: str | None, figures: str) -> str:
    if math.isinf(epsilon):
        return "Trained without noise: no DP guarantee."
    if seeded:
        return "Trained with a seed, so the noise can be reproduced and removed: no DP guarantee."
    who = f"each training participant, at {where}," if where else "each training participant"
    return f"Differential privacy for {who} at {figures}"
