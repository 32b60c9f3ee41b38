"""Keys, masks and fixed-point numbers, and both epsilons against an independent accountant."""

import math

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from sottovoce.privacy.accounting import Release
from sottovoce.privacy.budget import Cap, Group, PrivacyFilter, epsilon_spent, trusted_charges
from sottovoce.privacy.masks import Masks, decoded, encoded, key_fault, public_key
from sottovoce.privacy.statement import SIMULATION, statement
from sottovoce.strategies import aggregation_for
from sottovoce.strategies.plan import charges_of
from sottovoce.study.schema import Study
from tests.privacy.test_accounting import googles

PRIVATE = [X25519PrivateKey.from_private_bytes(bytes([number]) * 32) for number in range(1, 31)]
KEYS = tuple(map(public_key, PRIVATE))
PRIME = 2**255 - 19


def spelt(number):
    return number.to_bytes(32, "little").hex()


@pytest.mark.parametrize("sites", [2, 3, 30])
def test_masks_cancel_exactly_and_only_in_the_whole_sum(sites):
    values = np.random.default_rng(0).normal(0, 100, (sites, 50))
    replies = [
        Masks(private=private, roster=KEYS[:sites], context=bytes(32)).applied(encoded(row))
        for private, row in zip(PRIVATE, values, strict=False)
    ]
    assert decoded(np.sum(replies, axis=0)).tolist() == (np.rint(values * 2**24).sum(axis=0) / 2**24).tolist()
    assert np.abs(decoded(np.sum(replies[1:], axis=0))).min() > 1e6


def test_values_beyond_the_range_wrap_without_an_error():
    values = np.array([2**-25 * 3, -(2.0**39), 2.0**39, 2.0**40 + 1, -(2.0**40) - 1, 1e200])
    with np.errstate(all="raise"):
        assert decoded(encoded(values)).tolist() == [2**-23, -(2**39), -(2**39), 1, -1, 0]


@pytest.mark.parametrize(
    ("key", "fault"),
    [
        (KEYS[0], "twice"),
        (spelt(int.from_bytes(bytes.fromhex(KEYS[0]), "little") + 2**255), "twice"),  # the top bit is ignored
        *((spelt(point), "low order") for point in (0, 1, PRIME - 1, PRIME, PRIME + 1)),
        ("e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800", "low order"),  # of order 8
        (KEYS[1][:-2], "64 hex digits"),
    ],
)
def test_a_key_that_would_weaken_the_masks_is_named(key, fault):
    assert key_fault(KEYS) is None and fault in key_fault([KEYS[0], key])


def secure(sites, colluders, name="s", stages=({},), **privacy):
    shared = {"aggregation": "secure", "colluders": colluders, "largest_roster": sites}
    return Study.model_validate({"name": name, "privacy": shared | privacy, "stages": stages})


def stated(study, attended=1):
    spent = dict.fromkeys("abc", charges_of(study))
    return statement(SIMULATION, spent, delta=1e-5, seeded=False, sites_per_participant=attended)


def up(epsilon):
    return math.ceil(epsilon * 100) / 100


def assert_both_agree_with_dp_accounting(site):
    for kind in ("", "trusted_"):
        theirs = googles([Release(**release) for release in site[f"{kind}releases"]], 1e-5)
        assert site[f"{kind}epsilon"] == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize(
    ("sites", "colluders", "noise", "one_more", "no_trust"),
    [
        (3, 1, 1.22, 4.47, 4.47),
        (7, 1, 1.08, 3.33, 8.56),
        (7, 2, 1.18, 3.41, 7.67),
        (30, 9, 1.20, 3.09, 18.85),
    ],
)
def test_the_documented_table_holds(sites, colluders, noise, one_more, no_trust):
    study = secure(sites, colluders)
    found, aggregation = stated(study), aggregation_for(study, 0, lambda tasks: {})
    assert (up(found["trusted_epsilon"]), up(found["epsilon"])) == (3, no_trust)
    pooled = aggregation.release.noise_multiplier
    assert round(aggregation.noise_in_sum(sites, sites) / pooled, 2) == noise
    left = found["sites"][0]["releases"][0]["noise_multiplier"] * math.sqrt(sites - colluders - 1)
    assert up(googles([Release(noise_multiplier=left, sample_rate=1, steps=40)], 1e-5)) == one_more
    assert_both_agree_with_dp_accounting(found["sites"][0])


def test_stages_and_calibration_add_up_to_the_trusted_epsilon():
    found = stated(secure(7, 1, stages=[{"rounds": 1, "share": 0.15}, {"share": 0.85}], calibration=0.1))
    (site, *_) = found["sites"]
    assert up(found["trusted_epsilon"]) == 3 and site["releases"][2] == site["trusted_releases"][2]
    assert_both_agree_with_dp_accounting(site)


def test_a_sampled_share_is_accounted_for_by_itself():
    study = secure(7, 2, stages=[{"rounds": 60, "sample_rate": 0.1}])
    (site, *_) = stated(study)["sites"]
    assert site["epsilon"] == pytest.approx(14.24, rel=0.005)
    assert_both_agree_with_dp_accounting(site)
    half = site["trusted_releases"][0]["noise_multiplier"] / 2
    theirs = googles([Release(noise_multiplier=half, sample_rate=0.19, steps=60)], 1e-5)
    assert stated(study, 2)["trusted_epsilon"] == pytest.approx(theirs, rel=0.01)


def test_someone_at_two_sites_moves_one_sum_twice_as_far():
    found = stated(secure(3, 1), 2)
    assert (up(found["trusted_epsilon"]), up(found["epsilon"])) == (6.71, 6.71)
    assert up(stated(Study(), 2)["epsilon"]) == 4.47 and "trusted_epsilon" not in stated(Study())


def test_five_studies_fit_the_trusted_cap_and_one_fills_the_no_trust_cap():
    one, cap = charges_of(secure(7, 2)), Cap(epsilon=8, delta=1e-5)
    five = {charge: steps for name in "abcde" for charge, steps in charges_of(secure(7, 2, name)).items()}
    assert round(PrivacyFilter().share(one, Group.TRAINING, cap), 2) == 0.93
    assert [up(epsilon_spent(t, Group.TRAINING, 1e-5)) for t in (trusted_charges(five), five)] == [
        7.67,
        21.15,
    ]
    assert "their lifetime epsilon of 8" in PrivacyFilter().refusal({}, five, cap)
    for colluders, fits in [(2, True), (3, False)]:  # under the policy's minimum, a charge counts as no-trust
        refusal = PrivacyFilter().refusal(
            {}, five, Cap(epsilon=25, delta=1e-5, trusted_epsilon=8, colluders=colluders)
        )
        assert refusal is None if fits else "trusted lifetime epsilon of 8" in refusal
