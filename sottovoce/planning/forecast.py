"""What a study would cost and whether it could learn, with no audio read and nothing spent.

``plan --json`` has ``version`` (1), ``study``, ``digest``, ``epsilon``, ``delta``,
``max_sites_per_participant``, ``assumptions``, ``warnings``, and:

- ``noise_costs``: for each task, ``task``, ``people_by_class``, whether those were ``counted`` or assumed,
  the AUC that noise would cost as ``low`` and ``high``, and ``typically_kept``, a share of the AUC above
  chance. ``noise`` is the deviation in each weight's summed gradient, in clip norms, over the whole study.
  ``points`` give ``low`` and ``high`` for other ``epsilon``, and for so many ``times`` the people.
- ``stages``: ``name``, ``noise_multiplier``, ``sample_rate``, ``steps``, ``weights`` and ``noise_to_signal``.
- ``sites``: ``name``, ``size``, ``ledger`` (``real`` or ``assumed``), ``lifetime_epsilon``, ``spent``,
  ``epsilon``, ``held_out_epsilon``, ``after``, ``share_after``, ``room_after`` and ``refusals``.

Secure aggregation adds ``trusted_epsilon``, ``assumption`` and ``largest_roster``, and for each site
``trusted_spent``, ``trusted_epsilon`` and ``trusted_after``, at its policy's ``colluders``. A stage's
``noise_multiplier`` is then the sum's, and a real site's roster is its pinned peers.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sottovoce.client.capacity import studies_that_fit
from sottovoce.client.folder import SiteFolder
from sottovoce.client.policy import Policy
from sottovoce.client.status import finite
from sottovoce.corpora.cohort import Cohort
from sottovoce.errors import SottovoceError
from sottovoce.methods.ensemble import Ensemble
from sottovoce.planning.noise_cost import cost_warnings, labels_of, noise_cost
from sottovoce.privacy.budget import (
    ChargeCounts,
    Group,
    PrivacyFilter,
    epsilon_spent,
    is_exposed,
    trusted_charges,
)
from sottovoce.privacy.masks import MOST_SITES
from sottovoce.privacy.statement import assumption, worst_epsilon
from sottovoce.protocol.messages import SiteCard
from sottovoce.simulations.partition import partition
from sottovoce.strategies.aggregations import aggregation_for
from sottovoce.strategies.federation import for_real_sites, for_sites
from sottovoce.strategies.plan import charges_of, plan_of, study_tasks
from sottovoce.study.schema import Study
from sottovoce.tasks import Task

_VERSION = 1
_ASSUMED_SITES, _ASSUMED_SIZE = 5, 150
_WEAK, _HOPELESS = 0.3, 1.0  # noise to signal
_NEARLY_ALL = 0.9  # of a budget


@dataclass(frozen=True)
class _Account:
    policy: Policy
    privacy_filter: PrivacyFilter
    tally: ChargeCounts
    real: bool


def forecast(
    study: Study,
    *,
    folders: Sequence[SiteFolder] = (),
    sizes: Sequence[int] = (),
    cohorts: Sequence[Cohort] = (),
    prevalence: float = 0.5,
) -> dict[str, Any]:
    """Return JSON data for a federation of real sites, sites of given sizes, and partitioned corpora.

    Args:
        prevalence: The share of people who are positive, at sites that have no corpus to count them in.
    """
    assumptions, columns = [], {task.name: task.column for task in study.task_list}
    if study.sites and len(sizes) == 1 and not cohorts:
        sizes = [*sizes] * study.sites
    elif study.sites not in (None, len(sizes)) and sizes and not cohorts:
        raise SottovoceError(
            f"There are {len(sizes)} sizes for {study.sites} sites. Give one --size, or one a site."
        )
    if not (folders or sizes or cohorts):
        sizes = [_ASSUMED_SIZE] * (study.sites or _ASSUMED_SITES)
        assumptions.append(f"Sites of {_ASSUMED_SIZE} people are assumed. Give --site, --size or --corpus.")
    policies = [
        Policy(cohort=f"new-{number}", declared_size=size, tasks=tuple(columns.values()))
        for number, size in enumerate(sizes, 1)
    ]
    silos = partition(cohorts, study)
    policies += [
        Policy(
            cohort=silo.name,
            declared_size=max(1, len(silo.training)),  # the hash can leave a site empty
            tasks=tuple(columns[task] for task in silo.tasks),
        )
        for silo in silos
    ]
    if policies:
        assumptions.append("A site with no folder is taken to have an empty ledger and the default policy.")
    accounts = [
        _Account(f.policy(), f.ledger.privacy_filter, f.ledger.state().charges, True) for f in folders
    ]
    sampled = any(stage.sample_rate < 1 for stage in study.stages)
    if policies and sampled:
        assumptions.append("This study samples people, so its ledger is taken to be --accountant renyi.")
    if study.privacy.aggregation != "local":  # its operator would pin the others
        policies = [policy.model_copy(update={"peers": ("assumed",)}) for policy in policies]
    accounts += [
        _Account(p, PrivacyFilter.renyi(p.cap) if sampled else PrivacyFilter(), {}, False) for p in policies
    ]
    roster = _roster_size(study, accounts)
    has_stranger = any(not account.policy.peers for account in accounts)
    study = for_real_sites(for_sites(study, roster, pinned=0 if has_stranger else roster))
    charges, privacy = charges_of(study), study.privacy
    cards = [account.policy.card(study) for account in accounts]
    stages, noise_by_task = _stages(study, cards)
    people = [person for silo in silos for person in silo.training]
    costs = []
    for task, noise in noise_by_task.items() if study.has_frozen_encoder else ():
        uncounted = sum(card.size for card in cards[: len(cards) - len(silos)] if task.name in card.tasks)
        costs.append(noise_cost(study, task, labels_of(study, task, people, uncounted, prevalence), noise))
    if not all(cost["counted"] for cost in costs):
        assumptions.append(
            f"Without a corpus, each person is taken to have one label, and {100 * prevalence:g}% to be "
            "positive. Give --prevalence or --corpus."
        )
    sites = [_site(study, account) for account in accounts]
    attended = privacy.max_sites_per_participant  # a site that plans alone still has partners
    worst = worst_epsilon([charges] * attended, privacy.delta, attended)
    shared = {}
    if privacy.shares_noise:
        trusted = worst_epsilon([charges] * attended, privacy.delta, attended, trusted=True)
        shared = {
            "trusted_epsilon": None if is_exposed(charges) else trusted,
            "assumption": assumption(privacy.colluders),
            "largest_roster": privacy.largest_roster,
        }
    return {
        "version": _VERSION,
        "study": study.name,
        "digest": study.digest(),
        "epsilon": None if is_exposed(charges) else worst,
        **shared,
        "delta": privacy.delta,
        "max_sites_per_participant": privacy.max_sites_per_participant,
        "stages": stages,
        "noise_costs": costs,
        "sites": sites,
        "assumptions": assumptions,
        "warnings": (cost_warnings(costs) if costs else _learning_warnings(stages)) + _budget_warnings(sites),
    }


def _roster_size(study: Study, accounts: Sequence[_Account]) -> int:
    """A site that plans alone has its pinned peers for partners, unless the study says how many."""
    peers = max((len(account.policy.peers) for account in accounts if account.real), default=0)
    return max(len(accounts), study.privacy.largest_roster or min(peers + 1, MOST_SITES))


def _stages(study: Study, cards: Sequence[SiteCard]) -> tuple[list[dict[str, Any]], dict[Task, float]]:
    """Return the stages, and the noise in one value of each task's summed gradient, over the whole study.

    Noise to signal is the norm of the noise in a stage's mean gradient, in clip norms. The signal is at most
    one clip norm, and reaches that only if everyone's gradient agrees.
    """
    stage_runs, stages = study.stage_runs(), []
    model = Ensemble(study, study_tasks(study, cards))
    learners = model.learners
    sizes_of = {task: [c.size for c in cards if task.name in c.tasks] for task in learners[0].model.task_list}
    precisions = dict.fromkeys(sizes_of, 0.0)  # one over the variance; it adds up over stages and members
    for part, stage_run in zip(plan_of(study), stage_runs, strict=False):
        learner = learners[stage_run.member]
        aggregation = aggregation_for(part, model)
        release = part.release
        weights, trained = (
            learner.weights([stage_run.stage]),
            [learner.scales(stage_run.stage, c.tasks) for c in cards],
        )
        variance = 0.0
        for name, weight in weights.items():
            if sizes := [card.size for card, scales in zip(cards, trained, strict=True) if name in scales]:
                variance += (
                    weight.numel() * (aggregation.noise_in_sum(len(sizes), len(cards)) / sum(sizes)) ** 2
                )
        for task, sizes in (
            sizes_of.items() if "task" in stage_run.stage.active and not stage_run.text else ()
        ):
            noise = aggregation.noise_in_sum(len(sizes), len(cards)) / release.sample_rate
            precisions[task] += release.steps / noise**2 if noise else math.inf
        stages.append(
            {
                "name": stage_run.stage.name
                + (f", member {stage_run.member + 1}" if len(learners) > 1 else ""),
                "noise_multiplier": part.noise_multiplier,
                "sample_rate": release.sample_rate,
                "steps": release.steps,
                "weights": sum(weight.numel() for weight in weights.values()),
                "noise_to_signal": math.sqrt(variance / release.steps) / release.sample_rate,
            }
        )
    return stages, {task: precision**-0.5 for task, precision in precisions.items() if precision}


def _site(study: Study, account: _Account) -> dict[str, Any]:
    policy, privacy_filter, charges = account.policy, account.privacy_filter, Counter(charges_of(study))
    to_come = charges - Counter(account.tally)  # a study that was cut short pays only for the rest
    after = Counter(account.tally) + to_come
    refusals = policy.objections(study, policy.card(study))
    if not to_come:
        refusals.append("it has been run already. To run it again at a new cost, give it another name")
    elif not refusals and (reason := privacy_filter.refusal(account.tally, to_come, policy.cap)):
        uncredited = privacy_filter.order is None and any(charge.sample_rate < 1 for charge in charges)
        cure = ". A gaussian ledger gives no credit for sampling: set sample_rate to 1" if uncredited else ""
        refusals.append(reason + cure)
    trusted = {
        f"trusted_{name}": finite(
            epsilon_spent(trusted_charges(tally, policy.colluders), Group.TRAINING, policy.delta)
        )
        for name, tally in {"spent": account.tally, "epsilon": charges, "after": after}.items()
        if study.privacy.shares_noise
    }
    return {
        "name": policy.cohort,
        "size": policy.declared_size,
        "ledger": "real" if account.real else "assumed",
        "lifetime_epsilon": finite(policy.lifetime_epsilon),
        "spent": finite(epsilon_spent(account.tally, Group.TRAINING, policy.delta)),
        "epsilon": finite(epsilon_spent(charges, Group.TRAINING, policy.delta)),
        "held_out_epsilon": finite(epsilon_spent(charges, Group.HELD_OUT, policy.delta)),
        "after": finite(epsilon_spent(after, Group.TRAINING, policy.delta)),
        "share_after": finite(max(privacy_filter.share(after, group, policy.cap) for group in Group)),
        "room_after": finite(privacy_filter.room(after, Group.TRAINING, policy.cap)),
        "studies_that_fit": studies_that_fit(study, privacy_filter, account.tally, policy.cap),
        **trusted,
        **({"colluders": policy.colluders} if trusted else {}),
        "refusals": refusals,
    }


def _learning_warnings(stages: Sequence[dict[str, Any]]) -> list[str]:
    return [
        f"The stage {stage['name']} {'is unlikely to learn' if ratio > _HOPELESS else 'may learn little'}: "
        f"its noise is {ratio:.2f} times the strongest signal possible, and should be under {_WEAK}. "
        f"Train about {int(stage['weights'] * (_WEAK / ratio) ** 2):,} weights or fewer, bring "
        f"{ratio / _WEAK:.1f} times the people to each site, or raise epsilon."
        for stage in stages
        if (ratio := stage["noise_to_signal"]) > _WEAK
    ]


def _budget_warnings(sites: Sequence[dict[str, Any]]) -> list[str]:
    names: dict[str, list[str]] = {}
    for site in sites:
        if site["refusals"]:
            text = f"would refuse this study, or stop part-way: {'; '.join(site['refusals'])}."
        elif site["share_after"] > _NEARLY_ALL:
            text = f"would be all but out of budget for good, with {site['share_after']:.0%} of it used."
        else:
            continue
        names.setdefault(text, []).append(site["name"])
    return [f"{', '.join(sites)} {text}" for text, sites in names.items()]
