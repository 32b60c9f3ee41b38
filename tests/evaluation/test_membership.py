"""The membership attack's false-alarm rate and power, where members and non-members differ anyway."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from sottovoce.evaluation.estimates import FALSE_ALARM_RATE, NotMeasurableError
from sottovoce.evaluation.leakage import membership
from sottovoce.evaluation.leakage.matching import matched_blocks
from sottovoce.evaluation.leakage.membership import MembershipAttack
from sottovoce.evaluation.leakage.views import View
from sottovoce.evaluation.metadata import Split
from sottovoce.tasks import AGITATION
from tests.support.membership import uneven_cohort

ONE_LABEL = {"people": 200}
MANY_LABELS = {"people": 90, "clips": 6, "task": AGITATION}


def alarms(cohorts, **design):
    """Count the cohorts in which any observation is said to leak."""
    count = 0
    for seed in range(cohorts):
        setting, outputs = uneven_cohort(seed, **design)
        count += any(finding["found"] for finding in MembershipAttack(*setting).run(*outputs).values())
    return count


@pytest.mark.slow
@pytest.mark.parametrize("cohorts", [20, pytest.param(600, marks=pytest.mark.soak)])
@pytest.mark.parametrize("design", [ONE_LABEL, MANY_LABELS], ids=["one label", "many labels"])
def test_a_model_that_leaks_nothing_raises_the_alarm_once_in_a_hundred(design, cohorts):
    fewest, most = stats.binom.interval(0.99, cohorts, FALSE_ALARM_RATE)
    assert fewest <= alarms(cohorts, **design) <= most


def test_without_matching_the_same_cohorts_raise_false_alarms(monkeypatch):
    monkeypatch.setattr(membership, "matched_blocks", lambda metadata, rows, tasks: [rows])
    assert alarms(5, **ONE_LABEL) >= 4


@pytest.mark.slow
@pytest.mark.parametrize("design", [ONE_LABEL, MANY_LABELS], ids=["one label", "many labels"])
def test_a_model_that_fits_its_members_more_closely_is_caught(design):
    assert alarms(4, leak=1.5, **design | {"people": 200}) == 4


def test_a_mark_that_only_the_codes_carry_is_caught():
    (metadata, split, tasks), (view, _) = uneven_cohort(0)
    marked = [windows + 2 * (row in split.known) * np.eye(4)[2] for row, windows in enumerate(view.windows)]
    finding = MembershipAttack(metadata, split, tasks).run(View(marked))["clip"]
    assert finding["found"] and finding["attacker"] == "linear"


def test_the_auc_is_a_weighted_mean_of_scikit_learns_in_each_block():
    (metadata, split, tasks), (_, model) = uneven_cohort(0, leak=0.5)
    errors = ((np.array(model.window_scores["depression"]).T - metadata.labels["depression"]) ** 2).mean(
        axis=0
    )
    aucs, weights = [], []
    for block in matched_blocks(metadata, np.concatenate([split.known, split.unseen]), tasks):
        member = np.isin(block, split.known)
        if 0 < member.mean() < 1:
            aucs.append(roc_auc_score(member, -errors[block]))
            weights.append(len(block) * member.var())
    found = MembershipAttack(metadata, split, tasks).run(None, model)["clip"]["figure"]
    assert found.value == pytest.approx(np.average(aucs, weights=weights))
    assert found.interval[0] > 0.5


def test_ranks_of_many_scorings_at_once_agree_with_scipy_despite_ties():
    scores = np.random.default_rng(0).integers(0, 5, (7, 12)).astype(float)
    np.testing.assert_allclose(
        membership._ranks(scores, np.ones((1, 12))), stats.rankdata(scores, axis=1) - 0.5
    )


def test_groups_with_nobody_alike_are_not_compared():
    (metadata, _, tasks), _ = uneven_cohort(0)
    is_case = metadata.labels["depression"] == 1
    with pytest.raises(NotMeasurableError, match="match in label and attributes"):
        MembershipAttack(metadata, Split(np.flatnonzero(is_case), np.flatnonzero(~is_case)), tasks)
