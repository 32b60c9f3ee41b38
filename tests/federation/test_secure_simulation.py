"""A whole simulation with secure aggregation, and what it says of itself."""

import io
import math

import pytest

from sottovoce.errors import SottovoceError
from sottovoce.evaluation.report import report_html
from sottovoce.runtime.bundle import read_bundle
from sottovoce.runtime.card import model_card
from sottovoce.simulations.simulate import simulate
from tests.privacy.helpers import quick_study

ASSUMPTION = "The trusted epsilon assumes that at most 1 other site colludes with the coordinator."


def test_the_statement_the_report_and_the_card_give_both_epsilons_and_the_assumption(small_cohort):
    study = quick_study(sites=3, holdout=0, privacy={"aggregation": "secure", "calibration": 0.1})
    outcome = simulate(study, [small_cohort])
    stated, bundle = outcome.report["privacy"], read_bundle(io.BytesIO(outcome.bundle), "bundle")
    assert bundle.privacy == stated and stated["assumption"] == ASSUMPTION
    assert len(stated["sites"]) == 3
    for site in stated["sites"]:
        assert site["trusted_epsilon"] == stated["trusted_epsilon"] == pytest.approx(3, abs=1e-4)
        assert site["epsilon"] == stated["epsilon"] == pytest.approx(4.335, abs=0.005)
        (rounds, histogram), (shared, same) = site["releases"], site["trusted_releases"]
        assert shared["noise_multiplier"] == pytest.approx(rounds["noise_multiplier"] * math.sqrt(2))
        assert (rounds["steps"], histogram) == (3, same)
    card = model_card(stated, {}, bundle.scorer.settings)
    for text in (card, report_html(outcome.report, "").decode()):
        assert "trusted epsilon 3 and no-trust epsilon 4.34" in text and ASSUMPTION in text


@pytest.mark.parametrize(
    ("sites", "privacy", "said"),
    [
        (2, {}, "needs 3 to 30 sites, and there are 2.*--aggregation local"),
        (3, {"colluders": 2}, "needs 4 to 30 sites, and there are 3.*lower privacy.colluders"),
        (4, {"largest_roster": 3}, "There are 4 sites, and privacy.largest_roster is 3"),
    ],
)
def test_a_federation_that_the_protocol_does_not_fit_is_refused(small_cohort, sites, privacy, said):
    with pytest.raises(SottovoceError, match=said):
        simulate(quick_study(sites=sites, privacy={"aggregation": "secure"} | privacy), [small_cohort])
