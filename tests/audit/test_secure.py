"""The audit passes secure aggregation, and fails each planted bug. The bugs exist only here."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from sottovoce.audit import run
from sottovoce.client import site
from sottovoce.client.policy import Policy
from sottovoce.privacy import budget, masks, statement
from sottovoce.privacy.ledger import Ledger
from sottovoce.privacy.masks import Masks
from sottovoce.privacy.randomness import SeededRandomness
from sottovoce.strategies import plan, secure
from sottovoce.strategies.secure import SecureAggregation
from tests.support.studies import compact_study

STUDY = compact_study(privacy={"aggregation": "secure", "largest_roster": 7, "calibration": 0.1})
CHECKS = {name.removeprefix("secure aggregation: "): test for name, test in run.planned_checks(STUDY)}
SECURE = [name.partition(": ")[2] for name, _ in run.planned_checks(STUDY) if name.startswith("secure")]
TRUSTED, RECORDED, ONCE = (
    "noise without the colluders' shares",
    "noise without the masks",
    "one computation a round",
)


@pytest.mark.parametrize("name", [*SECURE, "accounting", "retries"])
def test_the_product_passes(rig, name):
    found = run.made(CHECKS[name], rig, name)
    assert found.passed, found.detail


def around(owner, name, wrapper):
    """Replace a function with ``wrapper``, which is given the real one first."""

    def plant(patch):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *given, **named: wrapper(real, *given, **named))

    return plant


def context_without(field, constant):
    return around(site, "context_of", lambda real, **fields: real(**fields | {field: constant}))


def no_protocol_version(patch):
    patch.setattr(masks, "PROTOCOL", "")


def lowest_pair_skipped(real, self, peer, count):
    """Both sites skip it, so the whole sum is still right."""
    pair = {masks.public_key(self.private), peer}
    return real(self, peer, count) * np.uint64(pair != set(sorted(self.roster)[:2]))


def each_tensor_masked_alike(real, self, total, card, randomness, given):
    unmasked = real(self, total, card, randomness, replace(given, roster=(masks.public_key(given.private),)))
    return {name: given.applied(words.ravel()).reshape(words.shape) for name, words in unmasked.items()}


def only_trained_tensors_noised(real, self, total, card, randomness, given):
    trained = self.shapes_for(card.tasks)
    kept = np.concatenate([np.full(math.prod(s), name in trained) for name, s in self.sent(card).items()])
    noise = self._noise(len(kept), len(given.roster), randomness) * kept
    words = given.applied(masks.encoded(self._in_bounds(total, card) + noise))
    return secure.unflattened(words, self.sent(card))


def identical_shares(patch):
    patch.setattr(site.Site, "_randomness", lambda self, part, number: SeededRandomness(0, str(number)))


def once_for_each(field):
    """The round is spent only for the same roster, or only while the ledger keeps its reply."""

    def charge(real, self, request, *given, once, **limits):
        return real(self, request, *given, **limits, once=request if field == "context" else "")

    return around(Ledger, "charge", charge)


def spare_round(patch):
    """A site keeps a round in hand, in case one is lost."""

    def longer(real, study):
        return [
            replace(part, release=replace(part.release, steps=part.release.steps + 1)) for part in real(study)
        ]

    around(site, "plan_of", longer)(patch)


def roster_check(change):
    return around(site, "roster_fault", lambda real, *given: real(*change(*given)))


def sites_compose_in_sequence(real, tally, colluders=1, sites=1):
    return Counter({charge: steps * sites for charge, steps in real(tally, colluders).items()})


def only_cap(kept):
    return around(budget.Cap, "totals", lambda real, *given: dict([list(real(*given).items())[kept]]))


def old_cap_as_trusted(real, self, tally):
    return real(self, tally) | {"lifetime epsilon": (budget.trusted_charges(tally), self)}


def share_times(factor):
    return around(SecureAggregation, "_share", lambda real, *given: real(*given) * factor)


FIELDS = {
    "study": "",
    "part": "",
    "round_number": "",
    "roster": (),
    "tasks": (),
    "shapes": {},
    "weights": {},
}
UNLIKE = "not under the protocol's masks"
BUGS = {
    "a peer skipped": (around(Masks, "shared_with", lowest_pair_skipped), "masks", UNLIKE),
    "a mask shared by tensors": (
        around(SecureAggregation, "reply", each_tensor_masked_alike),
        "masks",
        UNLIKE,
    ),
    "no masks": (around(Masks, "applied", lambda real, self, words: words), "masks", "does not look uniform"),
    "no protocol version in the context": (no_protocol_version, "masks", UNLIKE),
    **{
        f"no {field} in the context": (context_without(field, v), "masks", UNLIKE)
        for field, v in FIELDS.items()
    },
    "dividing by the roster's size": (
        around(secure, "shares_trusted", lambda real, sites, colluders: sites),
        TRUSTED,
        "among 5 sites, the whole sum has 0.",
    ),
    "colluders from the policy": (
        around(secure, "shares_trusted", lambda real, sites, colluders: real(sites, 1)),
        TRUSTED,
        "among 5 sites, the whole sum has 0.",
    ),
    "the largest roster's share in a small one": (
        around(secure, "shares_trusted", lambda real, sites, colluders: real(5, colluders)),
        TRUSTED,
        "among 3 sites",
    ),
    "an unnoised head": (
        around(SecureAggregation, "reply", only_trained_tensors_noised),
        TRUSTED,
        "has 0.00",
    ),
    "identical shares": (identical_shares, TRUSTED, "the whole sum has 0.00"),
    "the sum's noise recorded for the share": (
        around(plan, "shares_trusted", lambda real, sites, colluders: 1),
        RECORDED,
        "small has 0.",
    ),
    "averaging first": (
        around(
            SecureAggregation,
            "_in_bounds",
            lambda real, self, total, c: real(self, total, c) * 30 / c.size,
        ),
        "sensitivity",
        "by 10.0000 of the bound",
    ),
    "mask reuse": (context_without("round_number", 0), ONCE, "a mask is used twice"),
    "masking again for another roster": (once_for_each("context"), ONCE, "spent for another roster"),
    "no once": (once_for_each("reply"), ONCE, "after a crash took its reply"),
    "an extra round after a dropout": (spare_round, ONCE, "beyond the plan"),
    "unpinned keys": (
        roster_check(lambda roster, key, _, n: (roster, key, roster, n)),
        "rosters",
        "unpinned",
    ),
    "duplicate keys": (roster_check(lambda roster, *rest: (list(set(roster)), *rest)), "rosters", "twice"),
    "more than the largest roster": (roster_check(lambda *given: (*given[:3], 30)), "rosters", "too many"),
    "m for m squared": (
        around(statement, "trusted_charges", sites_compose_in_sequence),
        "both epsilons",
        "trusted_epsilon is 4.46, not 6.71",
    ),
    "the trusted cap unchecked": (only_cap(0), "both caps", "trusted epsilon 3.00, past its cap of 2.5"),
    "the no-trust cap unchecked": (only_cap(-1), "both caps", "no-trust epsilon 5.6"),
    "the old cap read as trusted": (
        around(budget.Cap, "totals", old_cap_as_trusted),
        "both caps",
        "cap of 4",
    ),
    "a site with no peers allows shared noise": (
        around(Policy, "_objections_to_sharing", lambda *_: []),
        "both caps",
        "pinned nobody allows",
    ),
    "a third of each share": (share_times(1 / 3), "canaries", "guesses"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_fails_the_audit(rig, monkeypatch, bug):
    plant, name, said = BUGS[bug]
    plant(monkeypatch)
    found = run.made(CHECKS[name], rig, name)
    assert not found.passed and said in found.detail, found.detail
