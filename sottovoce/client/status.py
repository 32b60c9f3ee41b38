"""What a site has spent and where it stands with its coordinator, for its commands and ``doctor``.

``site ledger --json`` has ``version`` (1), ``cohort``, ``accountant``, ``lifetime_epsilon``, ``delta``,
``max_sites_per_participant``, and:

- ``entries``, ``head``, ``withdrawn``: the number of entries, the last one's hash, and the number of
  withdrawals.
- ``total``: for ``training`` and ``held_out``, ``epsilon``, ``epsilon_across_sites`` and
  ``largest_next_epsilon``; ``null`` is unbounded. The first two treat what was spent as one plan, and the
  last comes from the accountant that enforces the cap.
- ``studies``: ``name``, ``digest``, and each group's ``epsilon`` and ``releases``.
- ``trusted_lifetime_epsilon``, ``assumption``, ``peers``: once a peer is pinned. ``total`` then adds
  ``trusted_epsilon`` and ``trusted_epsilon_across_sites``, and ``studies`` adds ``trusted_epsilon`` and
  ``trusted_releases``.
- ``chain``: every entry, in an ``--export`` only.

``site status --json`` has ``version`` (1), ``name``, ``coordinator``, ``can_work``, ``trouble`` (``null`` if
all is well), ``service`` (``null`` unless running), and ``studies``: ``name``, ``hash``, ``standing``,
``rounds`` and ``rounds_charged``. It also has the ledger's ``total``, caps, ``assumption`` and ``peers``.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sottovoce.client.connection import CONNECTION, RUN, read_connection, site_events
from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.folder import LEDGER, SiteFolder
from sottovoce.client.health import health_checks, health_fault
from sottovoce.client.policy import Policy
from sottovoce.client.reading import site_corpus
from sottovoce.errors import SottovoceError
from sottovoce.net.supervision import running, service_fault
from sottovoce.privacy.budget import (
    Charge,
    ChargeCounts,
    Group,
    epsilon_spent,
    is_exposed,
    shares_noise,
    trusted_charges,
)
from sottovoce.privacy.statement import assumption, spend_of
from sottovoce.protocol.checkup import Check, log_check, permission_check
from sottovoce.protocol.sites import HASH_DIGITS, StudyOffer, printable

_VERSION = 1


def spending(folder: SiteFolder) -> dict[str, Any]:
    """Return JSON data. An epsilon is ``None`` where it is unbounded."""
    ledger = folder.ledger
    policy = folder.policy()
    state = ledger.state()
    studies: dict[tuple[str, str], dict[Charge, int]] = defaultdict(dict)
    for charge, steps in state.charges.items():
        studies[charge.study, charge.name][charge] = steps
    sites = policy.max_sites_per_participant
    colluders = policy.colluders if policy.peers or shares_noise(state.charges) else None

    def trusted(group: Group) -> dict[str, float | None]:
        return {
            key: finite(
                epsilon_spent(trusted_charges(state.charges, policy.colluders, at), group, policy.delta)
            )
            for key, at in {"trusted_epsilon": 1, "trusted_epsilon_across_sites": sites}.items()
            if colluders
        }

    return {
        "version": _VERSION,
        "cohort": policy.cohort,
        "entries": state.entries,
        "head": state.head,
        "withdrawn": state.people_withdrawn,
        "accountant": ledger.privacy_filter.name,
        "lifetime_epsilon": finite(policy.lifetime_epsilon),
        **(_trust(policy) if colluders else {}),
        "delta": policy.delta,
        "max_sites_per_participant": sites,
        "total": {
            group.value: {
                "epsilon": finite(epsilon_spent(state.charges, group, policy.delta)),
                "epsilon_across_sites": finite(epsilon_spent(state.charges, group, policy.delta, sites)),
                "largest_next_epsilon": finite(ledger.privacy_filter.room(state.charges, group, policy.cap)),
                **trusted(group),
            }
            for group in Group
        },
        "studies": [
            {"name": printable(name), "digest": digest}
            | {g.value: _spend(tally, g, policy.delta, colluders) for g in Group}
            for (digest, name), tally in studies.items()
        ],
    }


def finite(value: float) -> float | None:
    """Return a number as strict JSON can hold it."""
    return value if math.isfinite(value) else None


def _trust(policy: Policy) -> dict[str, Any]:
    return {
        "trusted_lifetime_epsilon": finite(policy.trusted_cap),
        "assumption": assumption(policy.colluders),
        "peers": list(policy.peers),
    }


def _spend(tally: ChargeCounts, group: Group, delta: float, colluders: int | None) -> dict[str, Any]:
    """A ledger also holds seeded releases, whose noise protects nobody."""
    spend = spend_of(tally, group, delta, colluders)
    exposed = is_exposed({charge: steps for charge, steps in tally.items() if charge.group == group})
    return {key: None if exposed and key.endswith("epsilon") else value for key, value in spend.items()}


_STATUS_VERSION = 1


def site_status(folder: SiteFolder) -> dict[str, Any]:
    """Return JSON data. If the site cannot work or reach its coordinator, ``trouble`` says why."""
    connection = read_connection(folder.path)
    spent = spending(folder)
    service = running(folder.path / RUN)
    fault = health_fault(folder, site_corpus(folder, None))
    trouble = None
    offers = {decision.offer.study: decision.offer for decision in Decisions(folder.path).all()}
    try:
        offers |= {offer.study: offer for offer in connection.offers()}
    except SottovoceError as error:
        trouble = str(error)
    return {
        "version": _STATUS_VERSION,
        "name": connection.name,
        "coordinator": connection.route.address,
        "can_work": fault is None,
        "trouble": fault or trouble or service_fault(service),
        "service": service,
        "lifetime_epsilon": spent["lifetime_epsilon"],
        **(_trust(folder.policy()) if "assumption" in spent else {}),
        "total": spent["total"],
        "studies": [_study(folder, offer) for offer in offers.values()],
    }


def site_checks(path: Path) -> Iterator[Check]:
    """Check a site's own files, then its way to the coordinator."""
    yield permission_check(path, path / CONNECTION, path / LEDGER)
    try:
        folder = SiteFolder(path)
        yield from health_checks(folder, site_corpus(folder, None))
    except SottovoceError as error:
        yield Check("ledger", False, str(error))
    yield log_check(site_events(path).count)
    fault = service_fault(running(path / RUN))
    if fault:
        yield Check("service", False, fault)
    try:
        yield from read_connection(path).checks()
    except SottovoceError as error:
        yield Check("enrolment", False, str(error))


def _study(folder: SiteFolder, offer: StudyOffer) -> dict[str, Any]:
    name = "(unreadable)"
    stage_rounds = []
    with suppress(SottovoceError):
        study = offered_study(offer)
        name = printable(study.name)
        stage_rounds = [run.stage.rounds for run in study.stage_runs()]
    # A study's stages are the first parts of its plan.
    charged = sum(
        steps
        for charge, steps in folder.ledger.state().charges.items()
        if charge.study == offer.study and charge.part < len(stage_rounds)
    )
    return {
        "name": name,
        "hash": offer.study[:HASH_DIGITS],
        "standing": Decisions(folder.path).standing(offer),
        "rounds": sum(stage_rounds),
        "rounds_charged": charged,
    }
