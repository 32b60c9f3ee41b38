"""A study's noise and both of its epsilons, against an independent accountant."""

import math
from dataclasses import replace

import pytest

from sottovoce.privacy.accounting import Release
from sottovoce.privacy.budget import Cap, Group, PrivacyFilter, epsilon_spent, trusted_charges
from sottovoce.privacy.statement import SIMULATION, statement
from sottovoce.resolver import load_study
from sottovoce.strategies import plan
from sottovoce.strategies.federation import for_sites
from sottovoce.strategies.plan import charges_of, plan_of
from sottovoce.strategies.secure import SecureAggregation
from sottovoce.study.schema import Study
from tests.support.ledgers import independent_epsilon
from tests.support.studies import ONLY_GRADIENTS, quick_study


def secure(sites, colluders, name="s", stages=({"rounds": 40},), **privacy):
    """Return a study whose trusted epsilon of 3 sets the noise, unless it is given a no-trust bound."""
    shared = {"aggregation": "secure", "colluders": colluders, "largest_roster": sites}
    privacy = ONLY_GRADIENTS | {"centring": 0, "no_trust_epsilon": 100} | shared | privacy
    return Study.model_validate({"name": name, "privacy": privacy, "stages": stages})


def stated(study, attended=1):
    spent = dict.fromkeys("abc", charges_of(study))
    return statement(SIMULATION, spent, delta=1e-5, seeded=False, sites_per_participant=attended)


def up(epsilon):
    return math.ceil(epsilon * 100) / 100


def assert_both_agree_with_dp_accounting(site):
    for kind in ("", "trusted_"):
        theirs = independent_epsilon([Release(**release) for release in site[f"{kind}releases"]])
        assert site[f"{kind}epsilon"] == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize(
    ("sites", "colluders", "noise", "trusted", "one_more", "no_trust"),
    [
        (3, 1, 1.22, 3, 4.47, 4.47),
        (7, 1, 1.14, 2.82, 3.13, 8),
        (7, 2, 1.18, 3, 3.41, 7.67),
        (30, 9, 2.36, 1.4, 1.44, 8),
    ],
)
def test_the_documented_table_holds(sites, colluders, noise, trusted, one_more, no_trust):
    study = secure(sites, colluders, no_trust_epsilon=8)
    found = stated(study)
    (part,) = plan_of(study)
    (pooled,) = plan_of(secure(sites, colluders))
    aggregation = SecureAggregation(part, 1.0, lambda tasks: {})
    assert (up(found["trusted_epsilon"]), up(found["epsilon"])) == (trusted, no_trust)
    assert round(aggregation.noise_in_sum(sites, sites) / pooled.noise_multiplier, 2) == noise
    left = found["sites"][0]["releases"][0]["noise_multiplier"] * math.sqrt(sites - colluders - 1)
    assert up(independent_epsilon([Release(noise_multiplier=left, sample_rate=1, steps=40)])) == one_more
    assert_both_agree_with_dp_accounting(found["sites"][0])


def test_stages_and_calibration_add_up_to_the_trusted_epsilon():
    found = stated(secure(7, 1, stages=[{"rounds": 1, "share": 0.15}, {"share": 0.85}], calibration=0.1))
    (site, *_) = found["sites"]
    assert up(found["trusted_epsilon"]) == 3 and len(site["releases"]) == 3
    assert_both_agree_with_dp_accounting(site)


@pytest.mark.slow
def test_a_sampled_share_is_accounted_for_by_itself():
    study = secure(7, 2, stages=[{"rounds": 60, "sample_rate": 0.1}], no_trust_epsilon=math.inf)
    (site, *_) = stated(study)["sites"]
    assert site["epsilon"] == pytest.approx(14.24, rel=0.005)
    assert_both_agree_with_dp_accounting(site)
    half = site["trusted_releases"][0]["noise_multiplier"] / 2
    theirs = independent_epsilon([Release(noise_multiplier=half, sample_rate=0.19, steps=60)])
    assert stated(study, 2)["trusted_epsilon"] == pytest.approx(theirs, rel=0.01)


def test_someone_at_two_sites_moves_one_sum_twice_as_far():
    found = stated(secure(3, 1), 2)
    assert (up(found["trusted_epsilon"]), up(found["epsilon"])) == (6.71, 6.71)
    assert up(stated(quick_study(), 2)["epsilon"]) == 4.47 and "trusted_epsilon" not in stated(quick_study())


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


def whole_study(sites, privacy, **settings):
    """Return a study with every kind of release, as a simulation of so many sites would run it."""
    return for_sites(load_study({"tasks": {"dx": {"kind": "binary"}}, "privacy": privacy, **settings}), sites)


def both_epsilons(study, group):
    """Return the trusted and the no-trust epsilon of what a ledger would record, by dp-accounting."""
    charges = {charge: steps for charge, steps in charges_of(study).items() if charge.group is group}
    own = []
    trusted = []
    for charge, steps in charges.items():
        release = Release(
            noise_multiplier=charge.noise_multiplier, sample_rate=charge.sample_rate, steps=steps
        )
        own.append(release)
        trusted.append(
            replace(release, noise_multiplier=charge.trusted_noise_multiplier or charge.noise_multiplier)
        )
    return independent_epsilon(trusted), independent_epsilon(own)


@pytest.mark.parametrize(
    ("sites", "privacy", "bounds"),
    [
        (2, {}, (3, 8)),  # too few to share the noise
        (3, {}, (3, 8)),  # the trusted bound sets the noise
        (7, {}, (3, 8)),  # the no-trust bound does
        (30, {"colluders": 9}, (3, 8)),
        (7, {"no_trust_epsilon": 4, "shared_releases": "gradients"}, (3, 4)),
        (7, {"epsilon": 10}, (10, 10)),
        (2, {"no_trust_epsilon": 1}, (3, 1)),
    ],
)
def test_the_noise_is_the_least_that_meets_both_bounds_for_both_groups(sites, privacy, bounds):
    study = whole_study(sites, privacy)
    for group in Group:
        used = max(
            epsilon / bound for epsilon, bound in zip(both_epsilons(study, group), bounds, strict=True)
        )
        assert 0.99 < used < 1.001, group  # theirs is an upper bound, by a hair


@pytest.mark.soak
def test_both_bounds_hold_where_people_are_sampled():
    study = whole_study(7, {}, stages=[{"rounds": 30, "sample_rate": 0.3}])
    trusted, no_trust = both_epsilons(study, Group.TRAINING)
    assert trusted <= 3 and 7.9 < no_trust <= 8


def test_noise_that_met_only_the_trusted_bound_would_pass_the_default_cap(monkeypatch):
    monkeypatch.setattr(plan, "_more_noise", lambda trusted, no_trust: trusted)
    assert min(both_epsilons(whole_study(7, {}), group)[1] for group in Group) > 8.3


@pytest.mark.parametrize(("pinned", "aggregation"), [(0, "local"), (4, "local"), (5, "secure")])
def test_auto_shares_the_noise_only_if_every_site_has_pinned_every_other(pinned, aggregation):
    assert for_sites(load_study(None), 5, pinned=pinned).privacy.aggregation == aggregation
