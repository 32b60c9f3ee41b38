"""The figures that a clinical journal expects, beside independent implementations."""

import csv
import io

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, roc_auc_score

from sottovoce.evaluation.heldout import task_results
from sottovoce.evaluation.metadata import Metadata
from sottovoce.evaluation.report_tables import tables_of
from sottovoce.evaluation.summary import summary_of
from sottovoce.tasks import Binary

ILL = Binary(name="ill", column="ill")
PEOPLE = 400


def metadata(truth, years=None, **report_by):
    return Metadata(
        tasks={"ill": ILL},
        person=np.arange(len(truth)),
        site=np.full(len(truth), "ward"),
        visit=np.full(len(truth), ""),
        years=np.full(len(truth), np.nan) if years is None else years,
        attributes={},
        labels={"ill": 1.0 * truth},
        report_by=report_by,
    )


def report_of(result, confounds=()):
    data = {"synthetic": True}
    return {"results": {"ill": result}, "confounds": confounds, "leakage": None, "privacy": {}, "data": data}


@pytest.fixture(scope="module")
def overconfident():
    rng = np.random.default_rng(0)
    logits = rng.normal(-0.5, 1.5, PEOPLE)
    truth = rng.random(PEOPLE) < expit(logits)
    scores = expit(2 * logits + 1)
    diagnosis = np.where(truth, np.where(logits > 0, "=cancer", "nodule"), "healthy").astype("U20")
    diagnosis[np.flatnonzero(truth)[:6]] = list("abcdef")
    result = task_results("ill", metadata(truth, diagnosis=diagnosis), {"model": scores}, threshold=0.6)
    return truth, scores, diagnosis, result


def test_the_calibration_line_is_a_logistic_regression_on_the_logits(overconfident):
    truth, scores, _, result = overconfident
    slope = LogisticRegression(C=1e9, tol=1e-8).fit(logit(scores)[:, None], truth).coef_.item()
    intercept = brentq(lambda shift: (expit(logit(scores) + shift) - truth).sum(), -5, 5)
    figures = result["figures"]["model"]
    assert figures["calibration_slope"] == pytest.approx(slope, abs=1e-3)
    assert figures["calibration_intercept"] == pytest.approx(intercept, abs=1e-3)
    low, high = result["intervals"]["model"]["calibration_slope"]
    assert low < 0.5 < high < 1
    assert all(band["low"] < band["high"] for band in result["calibration"])


def test_the_confusion_matrix_and_npv_are_at_the_threshold(overconfident):
    truth, scores, _, result = overconfident
    assert result["confusion"] == confusion_matrix(truth, scores > 0.6).tolist()
    assert result["figures"]["model"]["npv"] == pytest.approx(np.mean(~truth[scores <= 0.6]))


def test_each_fold_makes_its_calls_at_its_own_threshold(overconfident):
    truth, scores, _, _ = overconfident
    thresholds = np.resize([0.2, 0.9], PEOPLE)
    result = task_results("ill", metadata(truth), {"model": scores}, own_thresholds=thresholds)
    assert result["confusion"] == confusion_matrix(truth, scores > thresholds).tolist()
    assert result["figures"]["model"]["sensitivity"] == pytest.approx(np.mean((scores > thresholds)[truth]))


def test_a_diagnosis_is_set_against_all_the_controls_and_rare_ones_are_joined(overconfident):
    truth, scores, diagnosis, result = overconfident
    cells = {cell["name"]: cell for cell in result["groups"]["diagnosis"]["cells"]}
    assert cells.keys() == {"healthy", "=cancer", "nodule", "6 rarer values"}
    compared = (diagnosis == "nodule") | ~truth
    exact = roc_auc_score(truth[compared], scores[compared])
    assert cells["nodule"]["auc_against_others"]["value"] == pytest.approx(exact)
    table = tables_of(report_of(result))["ill-by-diagnosis"]
    rows = {
        row["Diagnosis"]: row
        for row in csv.DictReader(io.StringIO(table.csv(synthetic=True).decode("utf-8-sig")))
    }
    assert float(rows["nodule"]["AUC against all of the other class"]) == pytest.approx(exact, abs=1e-4)
    assert "'=cancer" in rows and "synthetic" in rows["nodule"]["Note"]


@pytest.mark.parametrize(("hears_illness", "verdict"), [(0, "age could explain it"), (1, "yes, even among")])
def test_a_model_that_only_hears_age_fails_among_people_of_one_age(hears_illness, verdict):
    rng = np.random.default_rng(1)
    years = rng.uniform(20, 80, PEOPLE)
    truth = rng.random(PEOPLE) < expit((years - 50) / 8)
    scores = expit((years - 50) / 12 + rng.normal(hears_illness * truth, 0.6))
    result = task_results("ill", metadata(truth, years), {"model": scores})
    (alike,) = result["among_alike"]
    assert result["figures"]["model"]["auc"] > 0.8
    assert (alike["auc"]["low"] > 0.5) == hears_illness
    (answer,) = summary_of(report_of(result, ["ill is confounded with age, which"]))["Does the model work?"]
    assert verdict in answer.verdict


def test_scores_that_separate_the_classes_have_no_calibration_slope():
    truth = np.arange(40) % 2 == 1
    result = task_results("ill", metadata(truth), {"model": np.where(truth, 0.8, 0.2)})
    assert "separate the classes" in result["not_measurable"]["calibration_slope"]
