"""The checks of secure aggregation. Each plays the coordinator, with two of five sites on its side.

The audit takes masks off with its own, second writing of the protocol. It passes when:

- Masks cancel exactly. Incomplete sums look uniform, as do sums over different weights, rounds or rosters.
- Without the colluders' shares, every tensor still has the study's noise.
- Without the masks, each reply has the noise that its ledger records.
- One person moves the sum by one clip norm, at a site of 3 and at one of 300.
- A round is computed once, across a crash and an evicted reply.
- Bad rosters are refused, and not charged.
- Both epsilons are the Gaussian mechanism's, for someone at 1, 2 or 3 sites.
- A site stops at whichever cap comes first, and one that has pinned nobody refuses.
- An attacker stays within the trusted epsilon with the colluders' keys, and the no-trust one with all.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import Message
from scipy import stats

from sottovoce.audit.canaries import CANARY, LARGEST_DELTA, canaries, coin_flips, judged_attack
from sottovoce.audit.collusion import (
    CARDS,
    COLLUDERS,
    EVERYONE,
    HONEST,
    ROUNDS,
    federation,
    in_clip_norms,
    secure_study,
)
from sottovoce.audit.rig import FALSE_ALARM, Check, Rig, varied
from sottovoce.client.peers import pin, set_rules
from sottovoce.client.policy import Policy
from sottovoce.privacy.accounting import gaussian_epsilon
from sottovoce.privacy.masks import Words, public_key
from sottovoce.privacy.statement import SIMULATION, statement
from sottovoce.protocol.messages import Refusal
from sottovoce.strategies.plan import charges_of
from sottovoce.study.schema import Study

_EPSILON = 3.0  # of every check here: the protocol is the same at any
_NEAR = 2**33  # steps, which is 512 clip norms: far more than any noise here, and a tiny part of the range
_MARKS = f"objectives.{CANARY}.marks"


def secure_checks(study: Study) -> Iterator[tuple[str, Callable[[Rig, str], Check]]]:
    """Yield each check. They run whatever the study's own aggregation is."""
    delta = min(study.privacy.delta, LARGEST_DELTA)
    small = secure_study(varied(study, seed=None), epsilon=_EPSILON, delta=delta)
    tests = {
        "masks": _masks,
        "noise without the colluders' shares": _trusted_noise,
        "noise without the masks": _recorded_noise,
        "sensitivity": _sensitivity,
        "one computation a round": _once,
        "rosters": _rosters,
        "both epsilons": _epsilons,
        "both caps": _caps,
        "canaries": _canaries,
    }
    for name, test in tests.items():
        yield f"secure aggregation: {name}", partial(test, small)


def _found(name: str, faults: list[str], otherwise: str) -> Check:
    return Check(name, not faults, f"Found that {'; '.join(faults[:3])}." if faults else otherwise)


def _masks(study: Study, rig: Rig, name: str) -> Check:
    with federation(rig, study) as sites:
        replies = np.array([sites.ask(site, 0) for site in EVERYONE])
        bare = np.array([sites.unmasked(replies[site], site, 0, EVERYONE) for site in EVERYONE])
        honest = np.array([sites.unmasked(replies[site], site, 0, EVERYONE, COLLUDERS) for site in HONEST])
        parts = [list(part) for size in (1, 2) for part in itertools.combinations(HONEST, size)]
        other = {key: value + np.float32(1e-3) for key, value in sites.weights.items()}
        first = HONEST[0]
        ring = EVERYONE[:4]  # each is told only of its neighbours, so every mask has its partner
        views = {
            "weights": [sites.ask(site, 1, HONEST, other if site == first else None) for site in HONEST],
            "rounds": [sites.ask(site, 2 + (site == first), HONEST) for site in HONEST],
            "rosters": [sites.ask(site, 4, (ring[site - 1], site, ring[site - 3])) for site in ring],
        }
    held = {
        "the masks do not cancel": np.array_equal(replies.sum(axis=0), bare.sum(axis=0)),
        "a reply is not under the protocol's masks": np.abs(in_clip_norms(bare)).max() * 2**24 < _NEAR,
        "an incomplete sum does not look uniform": all(
            _is_uniform(seen[part].sum(axis=0)) for seen in (replies, honest) for part in parts
        ),
    } | {f"masks cancel across {what}": _is_uniform(np.sum(view, axis=0)) for what, view in views.items()}
    return _found(
        name,
        [fault for fault, sound in held.items() if not sound],
        f"The masks of {len(CARDS)} sites cancel exactly. With {len(COLLUDERS)} colluders' keys, every "
        "incomplete sum looks uniform, and so does one over different weights, rounds or rosters.",
    )


def _is_uniform(words: Words) -> bool:
    """Values under one mask, or under none, lie near each other. Independent ones almost never do."""
    near = int((np.diff(np.sort(words)) < _NEAR).sum())
    spread = stats.kstest(words / 2.0**64, "uniform").pvalue > FALSE_ALARM
    return bool(spread and near <= stats.poisson.isf(FALSE_ALARM, len(words) ** 2 * _NEAR / 2**64))


def _trusted_noise(study: Study, rig: Rig, name: str) -> Check:
    faults, least = [], math.inf
    with federation(rig, study) as sites:
        for turn, roster in enumerate([EVERYONE, (HONEST[0], *COLLUDERS)]):
            rounds = [sites.attacked(number, roster) for number in range(turn, ROUNDS, 2)]
            summed = np.array([total for total, _ in rounds])
            summed /= sites.charge(HONEST[0]).trusted_noise_multiplier or math.inf
            # The colluders know their own noise, and subtract whatever it tells of the rest.
            known = np.array([bare[-len(COLLUDERS) :].T for _, bare in rounds]).reshape(summed.size, -1)
            left = summed - (known @ np.linalg.lstsq(known, summed.ravel())[0]).reshape(summed.shape)
            tensors = {"the whole sum": left} | sites.tensors(summed)
            faults += [f"among {len(roster)} sites, {fault}" for fault in _too_little(tensors)]
            least = min(least, _size(left))
    return _found(
        name,
        faults,
        f"Less all that {len(COLLUDERS)} colluders know, the sum has {least:.3f} of the noise that the "
        "ledger records for it. No tensor has too little, not even a head that only the colluders train.",
    )


def _recorded_noise(study: Study, rig: Rig, name: str) -> Check:
    with federation(rig, study) as sites:
        bare = np.array([sites.attacked(number)[1] for number in range(ROUNDS)])
        shares = {CARDS[site].name: bare[:, site] / sites.charge(site).noise_multiplier for site in EVERYONE}
        tensors = {f"{key} at {site}": v for site in shares for key, v in sites.tensors(shares[site]).items()}
    return _found(
        name,
        _too_little(shares | tensors),
        f"With every mask taken off, each reply has at least {min(map(_size, shares.values())):.3f} of the "
        "noise that its ledger records, in every tensor.",
    )


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _too_little(noises: dict[str, np.ndarray]) -> list[str]:
    """Each should be standard normal. A mask left on would pass for any amount of noise, so it fails."""
    if any(np.abs(noise).max() > 1e3 for noise in noises.values()):
        return ["the protocol's masks do not come off"]
    return [
        f"{key} has {_size(noise):.2f} of the recorded noise"
        for key, noise in noises.items()
        if not np.sum(noise**2) > stats.chi2.ppf(FALSE_ALARM / len(noises), noise.size)
    ]


def _sensitivity(study: Study, rig: Rig, name: str) -> Check:
    """A canary's gradient is far over the clip norm, so it must move a sum by exactly that."""
    exact = varied(study, privacy={"epsilon": math.inf}, seed=0)
    resident, newcomer = canaries(rig, np.arange(2))

    def summed(site: int | None) -> np.ndarray:
        people = {member: [resident, newcomer] if member == site else [resident] for member in HONEST[:2]}
        with federation(rig, exact, people) as sites:
            return in_clip_norms(np.sum([sites.ask(member, 0, HONEST) for member in HONEST], axis=0))

    without = summed(None)
    small, large = (float(np.linalg.norm(summed(site) - without)) for site in HONEST[:2])
    return Check(
        name,
        max(abs(small - 1), abs(large - 1)) < 1e-4,
        f"One more participant moved the sum by {small:.4f} of the bound at a site that declares "
        f"{CARDS[0].size} people, and by {large:.4f} at one that declares {CARDS[1].size}.",
    )


def _once(study: Study, rig: Rig, name: str) -> Check:
    site, faults = HONEST[0], []
    with federation(rig, study) as sites:
        everyone, fewer = sites.keys, sites.keys[:-1]
        replies = [sites.ask(site, 0)]
        sites.restart(site)
        if not np.array_equal(sites.ask(site, 0), replies[0]):
            faults.append("a repeated request got other bytes")
        other = {key: value + np.float32(1e-3) for key, value in sites.weights.items()}
        again = {
            "for another roster": sites.send(site, 0, fewer),
            "for other weights": sites.send(site, 0, everyone, other),
        }
        with mock.patch.object(sites.folders[site].ledger, "store", side_effect=OSError("a planted crash")):
            sites.send(site, 1, everyone)
        sites.restart(site)
        again["after a crash took its reply"] = sites.send(site, 1, everyone)
        if faults := faults + _answered(again):  # those took charges that the later rounds need
            return _found(name, faults, "")
        replies += [sites.ask(site, number) for number in range(2, ROUNDS)]
        again["after its reply was evicted"] = sites.send(site, 0, everyone)
        faults += _answered(again)
        if not sites.send(site, ROUNDS, fewer).has_error():
            faults.append("a round beyond the plan made up for a lost one")
        if not _is_uniform(np.concatenate(replies)):
            faults.append("a mask is used twice")
        if sites.charges(site) != ROUNDS:
            faults.append(f"{ROUNDS} rounds cost {sites.charges(site)} charges")
    return _found(
        name,
        faults,
        f"A repeated request got the same bytes across a restart. No round was answered again "
        f"{', or '.join(again)}. None was added to the plan, and no mask was used twice.",
    )


def _answered(again: dict[str, Message]) -> list[str]:
    return [
        f"a round was not held to be spent {when}"
        for when, reply in again.items()
        if not (reply.has_error() and reply.error.code == Refusal.ROUND_SPENT)
    ]


def _rosters(study: Study, rig: Rig, name: str) -> Check:
    site, (sixth, invented) = HONEST[0], (public_key(X25519PrivateKey.generate()) for _ in range(2))
    with federation(rig, study) as sites:
        pin(sites.folders[site], [f"sixth={sixth}"])
        key, *peers = sites.keys
        bad = {
            "an unpinned key": [key, peers[0], invented],
            "a peer twice": [key, peers[0], peers[0], peers[1]],
            "the site twice": [key, key, peers[0], peers[1]],
            "too many sites": [key, *peers, sixth],
            "too few sites": [key, peers[0]],
            "only other sites": peers,
            "nobody": [],
        }
        replies = {what: sites.send(site, at % ROUNDS, bad[what]) for at, what in enumerate(bad)}
        faults = [f"a roster of {what} was answered" for what, r in replies.items() if not r.has_error()]
        if sites.charges(site) > len(faults):
            faults.append("a refusal was charged")
        if not faults:
            sites.ask(site, 0)  # a site that refuses everything proves nothing
    return _found(name, faults, f"Rosters were refused, and not charged, that held {'; '.join(bad)}.")


def _epsilons(study: Study, rig: Rig, name: str) -> Check:
    """Without sampling, rounds compose into one Gaussian release. Someone at m sites moves each sum by m."""
    ((charge, steps),), delta, faults = charges_of(study).items(), study.privacy.delta, []
    noise = (charge.trusted_noise_multiplier or charge.noise_multiplier) / math.sqrt(steps)
    for sites in (1, 2, 3):
        spent = {card.name: {charge: steps} for card in CARDS}
        stated = statement(SIMULATION, spent, delta=delta, seeded=False, sites_per_participant=sites)
        for key, loss in {"trusted_epsilon": sites, "epsilon": math.sqrt(sites * len(HONEST))}.items():
            right = gaussian_epsilon(noise / loss, delta)
            if not math.isclose(said := stated.get(key, 0), right, rel_tol=1e-6):
                faults.append(f"for someone at {sites} of the sites {key} is {said:.2f}, not {right:.2f}")
    return _found(name, faults, "For someone at 1, 2 or 3 sites, both are those of the Gaussian mechanism.")


def _caps(study: Study, rig: Rig, name: str) -> Check:
    """The study's trusted epsilon is 3 and its no-trust one about 5.6, so a cap of 2.5 or 4 cuts it short."""
    caps, delta, faults = {HONEST[0]: (4.0, 100.0), HONEST[1]: (100.0, 2.5)}, study.privacy.delta, []
    with federation(rig, study) as sites:
        for site, (cap, trusted_cap) in caps.items():
            set_rules(sites.folders[site], lifetime_epsilon=cap, trusted_lifetime_epsilon=trusted_cap)
            given = sum(not sites.send(site, number, sites.keys).has_error() for number in range(ROUNDS))
            charge = sites.charge(site)
            noises = {"no-trust": charge.noise_multiplier, "trusted": charge.trusted_noise_multiplier or 1e-3}
            for (kind, noise), limit in zip(noises.items(), caps[site], strict=True):
                if (spent := gaussian_epsilon(noise / math.sqrt(given), delta)) > limit:
                    faults.append(f"a site reached {kind} epsilon {spent:.2f}, past its cap of {limit:g}")
    unpinned = Policy(cohort="unpinned", declared_size=100, delta=delta)
    if not unpinned.objections(study, replace(CARDS[0], size=100)):
        faults.append("a site that has pinned nobody allows shared noise")
    return _found(
        name,
        faults,
        "A site stopped at its no-trust cap, and one at its trusted cap. One with no peers refuses it all.",
    )


def _canaries(study: Study, rig: Rig, name: str) -> Check:
    site, joined, study = HONEST[0], coin_flips(), secure_study(study, rounds=2)
    with federation(rig, study, {site: canaries(rig, np.flatnonzero(joined))}) as sites:
        rounds = [sites.attacked(number) for number in range(2)]
        spent = {CARDS[site].name: sites.folders[site].ledger.state().charges}
        summed, alone = sum(total for total, _ in rounds), sum(bare[site] for _, bare in rounds)
    stated = statement(SIMULATION, spent, delta=study.privacy.delta, seeded=False, sites_per_participant=1)
    trusted, no_trust = (
        judged_attack(name, sites.tensors(np.asarray(seen))[_MARKS], joined, stated[key], stated["delta"])
        for key, seen in {"trusted_epsilon": summed, "epsilon": alone}.items()
    )
    return Check(
        name,
        trusted.passed and no_trust.passed,
        f"With the colluders' keys: {trusted.detail} With every key: {no_trust.detail}",
    )
