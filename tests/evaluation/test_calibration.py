"""Calibration recovers a known model from noised counts, and pure noise changes little."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax

from sottovoce.evaluation.calibration import KNOTS, calibration_counts, fit_calibration, score_distribution
from sottovoce.tasks import AGITATION, DEPRESSION, Classes, Score


def timid_head(rng, people):
    """Scores that rank well (AUC 0.92) and never reach 0.5, for a label that a quarter have."""
    labels = (rng.random(people) < 0.25).astype(float)
    return labels, expit(-2 + 0.3 * rng.normal(2 * labels - 1))[:, None]


def fitted(task, labels, scores, noise, rng, target="balanced"):
    counts = calibration_counts(task, labels, scores) + rng.normal(0, noise, (2, len(KNOTS)))
    return replace(task, calibration=fit_calibration(task, counts, noise, target))


@pytest.mark.parametrize(
    ("target", "sensitivity", "specificity"),
    [("balanced", 0.84, 0.84), ("sensitivity 0.95", 0.95, 0.64), ("specificity 0.95", 0.64, 0.95)],
)
def test_the_stored_threshold_meets_its_target_on_other_people(target, sensitivity, specificity):
    rng = np.random.default_rng(0)
    task = fitted(DEPRESSION, *timid_head(rng, 5000), 10, rng, target)
    labels, scores = timid_head(rng, 20_000)
    called = task.calibrated(scores)[:, 0] > task.threshold
    assert not (scores > 0.5).any()
    found = [called[labels == 1].mean(), 1 - called[labels == 0].mean()]
    assert found == pytest.approx([sensitivity, specificity], abs=0.05)


@pytest.mark.parametrize("scale", [3, 6])
def test_the_threshold_is_balanced_when_many_scores_lie_beyond_the_histograms_ends(scale):
    rng = np.random.default_rng(0)
    labels = (rng.random(2000) < 0.35).astype(float)
    scores = expit(scale * rng.normal(1.6 * labels - 1.3))[:, None]
    task = fitted(DEPRESSION, labels, scores, 6, rng)
    called = task.calibrated(scores)[:, 0] > task.threshold
    assert called[labels == 1].mean() == pytest.approx(1 - called[labels == 0].mean(), abs=0.08)


def test_calibrated_scores_are_probabilities():
    rng = np.random.default_rng(1)
    task = fitted(DEPRESSION, *timid_head(rng, 5000), 10, rng)
    labels, scores = timid_head(rng, 20_000)
    chances = task.calibrated(scores)[:, 0]
    for band in (chances < 0.2, (chances > 0.2) & (chances < 0.6), chances > 0.6):
        assert chances[band].mean() == pytest.approx(labels[band].mean(), abs=0.06)


def test_a_score_is_brought_back_to_its_scale():
    rng = np.random.default_rng(2)
    logits = rng.normal(-1, 1.5, 5000)
    labels, scores = 4 * expit(logits), 4 * expit(logits / 2 + 1)[:, None]
    task = fitted(AGITATION, labels, scores, 5, rng)
    assert np.abs(task.calibrated(scores)[:, 0] - labels).mean() < 0.1 < np.abs(scores[:, 0] - labels).mean()
    assert task.threshold == 2


@pytest.mark.slow
def test_the_noise_of_a_small_cohort_hardly_changes_a_rise_in_score():
    rng = np.random.default_rng(5)
    calm_and_raised = np.array([[0.25], [1.0]])
    rises = []
    for _ in range(25):
        scores = 4 * expit(rng.normal(-2, 1.2, (37, 1)))
        task = fitted(AGITATION, scores[:, 0], scores, 8, rng)
        rises.append(np.ptp(task.calibrated(calm_and_raised)) / np.ptp(calm_and_raised))
    assert 0.75 < min(rises) < max(rises) < 1.33


def test_a_class_with_nobody_in_it_leaves_the_quantiles_finite():
    counts = calibration_counts(DEPRESSION, np.zeros(20), np.linspace(0.1, 0.6, 20)[:, None])
    assert np.isfinite(score_distribution(counts, 0).quantiles(DEPRESSION, np.array([0.25, 0.75]))).all()


def test_classes_get_a_temperature():
    rng, task = np.random.default_rng(3), Classes(name="a", column="a", classes=tuple("wxyz"))
    logits = rng.normal(0, 1.5, (5000, 4))
    labels, scores = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), softmax(logits / 3, axis=1)
    sure = fitted(task, labels, scores, 5, rng).calibrated(scores).max(axis=1)
    right = (scores.argmax(axis=1) == labels).mean()
    assert sure.mean() == pytest.approx(right, abs=0.04) and scores.max(axis=1).mean() < right - 0.15


SHARE = Score(name="share", column="share", range=(0, 1))  # a binary task would get no calibration at all


def test_counts_that_are_all_noise_leave_the_scores_near_where_they_were():
    rng = np.random.default_rng(4)
    fits = [fitted(SHARE, *timid_head(rng, 5), 20, rng).calibration for _ in range(9)]
    assert np.median([abs(np.log(fit.slope)) for fit in fits]) < 0.05
    assert np.median([abs(fit.offset) for fit in fits]) < 0.05
