import math
from dataclasses import replace

import pytest
from dp_accounting.rdp import RdpAccountant

from sottovoce.privacy.accounting import Release, Spending, calibrate, epsilon_of
from sottovoce.privacy.budget import Cap, Group, PrivacyFilter
from sottovoce.privacy.statement import SIMULATION, statement
from tests.support.ledgers import CAP, charge, independent_epsilon


def parts(*listed):
    return [Spending(share=share, sample_rate=rate, steps=steps) for share, rate, steps in listed]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "epsilon", "delta"),
    [
        (parts((1, 1, 40)), 3, 1e-5),
        (parts((1, 1, 100), (3, 1, 7)), 0.5, 1e-8),
        pytest.param(parts((1, 0.1, 300)), 1, 1e-5, marks=pytest.mark.soak),
        (parts((1, 1, 10), (1, 0.38, 20)), 3, 1e-5),
        pytest.param(parts((1, 0.38, 100), (1, 0.1, 60)), 3, 1e-5, marks=pytest.mark.soak),
        pytest.param(parts((2, 1, 10), (1, 0.25, 100), (1, 0.05, 50)), 8, 1e-6, marks=pytest.mark.soak),
    ],
)
def test_calibrated_noise_costs_the_asked_epsilon_by_an_independent_accountant(plan, epsilon, delta):
    releases = calibrate(plan, epsilon=epsilon, delta=delta)
    ours, theirs = epsilon_of(releases, delta), independent_epsilon(releases, delta)
    assert 0.99 * epsilon <= ours <= epsilon
    assert ours == pytest.approx(theirs, rel=0.02)
    assert ours >= theirs * 0.999  # theirs is an upper bound too, by a hair
    less_noise = [replace(release, noise_multiplier=release.noise_multiplier * 0.95) for release in releases]
    assert ours != pytest.approx(independent_epsilon(less_noise, delta), rel=0.02)


def test_no_release_costs_nothing_and_no_noise_costs_everything():
    assert epsilon_of([], 1e-5) == 0
    assert epsilon_of([Release(noise_multiplier=0, sample_rate=1, steps=1)], 1e-5) == math.inf


def steps_allowed(privacy_filter, step, cap=CAP):
    steps = int(1 / privacy_filter.share({step: 1}, Group.TRAINING, cap))
    assert privacy_filter.refusal({step: steps - 1}, {step: 1}, cap) is None
    assert "lifetime epsilon" in privacy_filter.refusal({step: steps}, {step: 1}, cap)
    return [Release(noise_multiplier=step.noise_multiplier, sample_rate=step.sample_rate, steps=steps)]


def test_the_gaussian_filter_stops_exactly_at_the_cap():
    assert 7.98 < independent_epsilon(steps_allowed(PrivacyFilter(), charge(20.0)), 1e-5) <= 8.001


@pytest.mark.parametrize("step", [charge(20.0), charge(4.0, sample_rate=0.25), charge(1.0, sample_rate=0.05)])
@pytest.mark.parametrize("cap", [CAP, Cap(epsilon=2, delta=1e-6)])
def test_the_renyi_filter_agrees_with_an_independent_one_and_stays_under_the_cap(step, cap):
    privacy_filter = PrivacyFilter.renyi(cap)
    step = replace(step, noise_multiplier=step.noise_multiplier * 8 / cap.epsilon)
    releases = steps_allowed(privacy_filter, step, cap)
    assert independent_epsilon(releases, cap.delta, RdpAccountant([privacy_filter.order])) == pytest.approx(
        cap.epsilon, rel=0.01
    )
    assert 0.75 * cap.epsilon < independent_epsilon(releases, cap.delta) < cap.epsilon


def test_the_gaussian_filter_gives_no_credit_for_sampling():
    assert (
        steps_allowed(PrivacyFilter(), charge(sample_rate=0.1))[0].steps
        == steps_allowed(PrivacyFilter(), charge())[0].steps
    )


def test_five_studies_at_epsilon_3_fit_the_default_cap_and_so_does_one_at_8():
    def study(epsilon, name):
        noise = calibrate(parts((1, 1, 40)), epsilon=epsilon, delta=1e-5)[0].noise_multiplier
        return {charge(noise, study=name): 40}

    five = {step: count for name in "abcde" for step, count in study(3, name).items()}
    assert PrivacyFilter().refusal({}, five, CAP) is None
    assert PrivacyFilter().refusal(five, study(3, "f"), CAP)
    assert PrivacyFilter().refusal({}, study(8, "whole"), CAP) is None
    room = PrivacyFilter().room(five, Group.TRAINING, CAP)
    assert PrivacyFilter().refusal(five, study(room, "f"), CAP) is None
    assert PrivacyFilter().refusal(five, study(room * 1.01, "f"), CAP)


@pytest.mark.parametrize("exposed", [charge(0.0), charge(seeded=True)])
def test_an_unprotected_release_needs_test_data_and_closes_a_cohort_that_is_later_called_real(exposed):
    assert PrivacyFilter().refusal({}, {exposed: 1}, CAP)
    assert PrivacyFilter().refusal({}, {exposed: 1}, replace(CAP, test_data=True)) is None
    assert PrivacyFilter().refusal({exposed: 1}, {charge(): 1}, CAP)


def test_the_statement_takes_the_worst_site_and_composes_those_that_one_person_attends():
    step, held = charge(5.0), charge(1.0, group=Group.HELD_OUT, part=1)
    spent = {"a": {step: 9}, "b": {step: 30}, "c": {step: 2, held: 1}}

    def stated(sites):
        return statement(SIMULATION, spent, delta=1e-5, seeded=False, sites_per_participant=sites)["epsilon"]

    trained, evaluated = (Release(noise_multiplier=s, sample_rate=1, steps=n) for s, n in ((5, 30), (1, 1)))
    assert stated(1) == pytest.approx(independent_epsilon([trained], 1e-5), rel=1e-3)
    assert stated(2) == pytest.approx(independent_epsilon([trained, evaluated], 1e-5), rel=1e-3)


@pytest.mark.parametrize(("step", "seeded"), [(charge(0.0), False), (charge(seeded=True), True)])
def test_the_statement_claims_nothing_for_a_run_without_real_noise(step, seeded):
    stated = statement(SIMULATION, {"a": {step: 3}}, delta=1e-5, seeded=seeded, sites_per_participant=1)
    assert (stated["guarantee"], stated["epsilon"]) == (False, None)
    assert "no DP guarantee" in stated["summary"]
