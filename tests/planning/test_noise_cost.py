"""What `plan` says that the noise will cost."""

import math

import numpy as np
import pytest
from scipy.special import ndtr, ndtri

from sottovoce.corpora.cohort import Cohort, Participant, Recording
from sottovoce.planning.forecast import forecast
from sottovoce.planning.noise_cost import aucs, cost_text
from sottovoce.resolver import load_study

STUDY = load_study({"tasks": {"ill": {"kind": "binary"}}}, {"sites": 5, "holdout": 0, "aggregation": "local"})


def person(number, *labels):
    recordings = [Recording(source=None, name="").with_labels({"ill": label}) for label in labels]
    return Participant(id=str(number), recordings=tuple(recordings))


def planned(cases, controls, unlabelled=0, study=STUDY):
    labels = [1] * cases + [0] * controls + [None] * unlabelled
    return plan_for([person(number, label) for number, label in enumerate(labels)], study)


def plan_for(people, study=STUDY):
    cohort = Cohort(name="made up", layout="manifest", participants=tuple(people), found_columns=("ill",))
    return forecast(study, cohorts=[cohort])


def cost_of(*counts, **options):
    return planned(*counts, **options)["noise_costs"][0]


def test_three_cases_in_six_hundred_cost_far_more_than_three_hundred():
    few, many = planned(3, 597), planned(300, 300)
    assert few["noise_costs"][0]["people_by_class"] == {"0": 597, "1": 3}
    assert few["noise_costs"][0]["typically_kept"] < 0.2 and many["noise_costs"][0]["typically_kept"] > 0.7
    assert few["noise_costs"][0]["high"] > 1.5 * many["noise_costs"][0]["high"]
    assert "ill is unlikely to learn: with 3 people in its rarest class" in few["warnings"][0]
    assert not many["warnings"]
    assert "expected" not in cost_text(few["noise_costs"][0])


def test_people_without_a_label_do_not_help():
    assert cost_of(30, 30, 540) == cost_of(30, 30)


def test_the_cost_falls_with_more_people_and_with_a_larger_epsilon():
    cost = cost_of(50, 100)
    highs = {(point["times"], point["epsilon"]): point["high"] for point in cost["points"]}
    assert highs[1, 1] > highs[1, 3] == cost["high"] > highs[1, 8]
    assert highs[2, 3] == cost_of(100, 200)["high"] < cost["high"]


def test_shared_noise_costs_less_and_no_noise_costs_nothing():
    secure = cost_of(50, 100, study=STUDY.with_privacy(aggregation="secure"))
    exact = cost_of(50, 100, study=STUDY.with_privacy(epsilon=math.inf))
    assert 0 == exact["low"] == exact["high"] < secure["high"] < cost_of(50, 100)["high"]


def test_one_class_has_no_forecast():
    found = planned(0, 100)
    assert found["noise_costs"][0]["high"] is None and "cannot be learnt" in found["warnings"][0]


def test_sizes_with_a_prevalence_match_a_corpus_with_those_counts():
    assumed = forecast(STUDY, sizes=[40], prevalence=0.25)
    assert assumed["noise_costs"][0] == cost_of(50, 150) | {"counted": False}
    assert "25% to be positive" in " ".join(assumed["assumptions"])


def test_labels_that_vary_within_each_person_cost_less():
    varied = plan_for([person(number, *[0, 1] * 8) for number in range(60)])["noise_costs"][0]
    assert varied["people_by_class"] == {"0": 60, "1": 60} and varied["high"] < cost_of(30, 30)["high"]


@pytest.mark.parametrize(("cases", "noise"), [(4, 1.0), (40, 1.0), (40, 0.2)])
def test_the_formula_matches_a_noised_gradient_of_gaussian_classes(cases, noise):
    width, people, best, runs = 32, 100, 0.9, 1500
    rng = np.random.default_rng(0)
    labels = np.arange(people) < cases
    difference = np.eye(width)[0] * math.sqrt(2 / width) * ndtri(best)
    points = rng.normal(0, width**-0.5, (runs, people, width)) + labels[:, None] * difference
    gradients = (labels - labels.mean()) @ points
    simulated = []
    for heads in (gradients, gradients + rng.normal(0, noise, gradients.shape)):
        separations = heads @ difference / np.linalg.norm(heads, axis=1) * math.sqrt(width)
        simulated.append(ndtr(separations / math.sqrt(2)))
    without, noised = aucs(best, width, cases * (people - cases) / people, noise, rng.normal(size=(2, runs)))
    quantiles = [0.1, 0.5, 0.9]
    expected = np.quantile(without - noised, quantiles)
    np.testing.assert_allclose(np.quantile(simulated[0] - simulated[1], quantiles), expected, atol=0.015)
