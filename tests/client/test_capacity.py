"""How many studies fit under a cap."""

from collections import Counter

import pytest

from sottovoce.client.capacity import studies_that_fit
from sottovoce.client.policy import Policy
from sottovoce.privacy.accounting import gaussian_noise
from sottovoce.privacy.budget import PrivacyFilter
from sottovoce.resolver import load_study
from sottovoce.strategies.federation import for_sites
from sottovoce.strategies.plan import charges_of

CAP = Policy(cohort="ward", declared_size=100).cap
LOCAL_STUDIES = int((gaussian_noise(3, 1e-5) / gaussian_noise(8, 1e-5)) ** 2)  # precisions add up


@pytest.mark.parametrize(("sites", "expected"), [(1, LOCAL_STUDIES), (3, LOCAL_STUDIES // 2), (7, 1)])
def test_the_count_of_default_studies_falls_by_one_as_one_is_run(sites, expected):
    study = for_sites(load_study(None), sites)
    assert studies_that_fit(study, PrivacyFilter(), {}, CAP) == expected
    assert studies_that_fit(study, PrivacyFilter(), Counter(charges_of(study)), CAP) == expected - 1
