"""Private evaluation: what one person can add, and whether the intervals cover the truth."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, ndtri, softmax
from sklearn.metrics import f1_score, roc_auc_score

from sottovoce.evaluation.calibration import (
    PersonCases,
    calibration_counts,
    fit_calibration,
    person_cases,
    score_distribution,
)
from sottovoce.evaluation.private.figures import private_figures
from sottovoce.evaluation.private.tables import (
    BANDS,
    band_scores,
    fitted_design,
    person_tables,
    plain_design,
    table_shapes,
)
from sottovoce.tasks import AGITATION, DEPRESSION, Classes

MOOD = Classes(name="mood", column="mood", classes=("low", "even", "high"))
NOBODY_KNOWS = {"sex": "", "age": ""}
THIRDS = np.array([1, 1, 1, 0]) / 3
DEFAULT_NOISE = 1.63  # in the sum of seven sites that share it, under the default settings


def people(rng, count, auc=0.87, prevalence=0.4):
    """Return labels and perfectly calibrated scores."""
    gap = ndtri(auc) * 2**0.5
    truth = rng.random(count) < prevalence
    return truth, expit(gap * (rng.normal(gap * truth) - gap / 2) + np.log(prevalence / (1 - prevalence)))


def calibrated(rng, count=500, noise=6.5, **kind):
    truth, scores = people(rng, count, **kind)
    counts = calibration_counts(DEPRESSION, 1.0 * truth, scores[:, None])
    counts += rng.normal(0, noise, counts.shape)
    task = replace(DEPRESSION, calibration=fit_calibration(DEPRESSION, counts, noise, "balanced"))
    return task, score_distribution(counts, noise)


def summed(task, design, truth, scores, groups=NOBODY_KNOWS):
    """One person with all of the cases adds their mean, and the tables are linear."""
    cases = PersonCases(1.0 * truth, scores.reshape(len(truth), -1))
    return {name: len(truth) * table for name, table in person_tables(task, design, cases, groups).items()}


def noised(tables, noise, rng):
    return {name: table + rng.normal(0, noise, table.shape) for name, table in tables.items()}


def covers(figure, truth):
    return figure["low"] <= truth <= figure["high"]


@settings(deadline=None, database=None, derandomize=True)
@given(
    st.sampled_from([AGITATION, DEPRESSION, MOOD]),
    st.booleans(),
    st.lists(st.tuples(st.sampled_from([None, 0, 1, 2]), st.floats())),
)
def test_whatever_a_person_holds_their_tables_need_no_clipping(task, with_subgroups, recordings):
    design = plain_design(task)
    if with_subgroups:
        design = replace(design, shares=THIRDS)
    scores = [dict.fromkeys(task.outputs, score) for _, score in recordings]
    with np.errstate(all="ignore"):
        cases = person_cases(task, [label for label, _ in recordings], scores)
    tables = person_tables(task, design, cases, {"sex": "male", "age": ""})
    assert {name: table.shape for name, table in tables.items()} == table_shapes(task)
    assert np.linalg.norm(np.concatenate(list(tables.values()), axis=None)) <= 1 + 1e-9


def test_a_persons_recordings_share_one_count():
    scores = [{"agitation": score} for score in (0.1, 2.0, 3.9, 1.0)]
    cases = person_cases(AGITATION, [0, 2, 4, None], scores)
    plain = replace(plain_design(AGITATION), overlap=0)
    (table,) = person_tables(AGITATION, plain, cases, NOBODY_KNOWS)["all"]
    assert np.argwhere(table).tolist() == [[0, 0], [1, 4], [1, 9]]
    assert table.max() == pytest.approx(1 / 3)


def test_without_noise_the_figures_are_the_usual_ones():
    rng = np.random.default_rng(0)
    task, training = calibrated(rng)
    design = fitted_design(task, training, DEFAULT_NOISE)
    truth, raw = people(rng, 3000)
    scores = task.calibrated(raw)
    result = private_figures(
        task, design, summed(task, design, truth, scores), 0, band_scores(task, training)[::2]
    )
    figures = {name: figure["value"] for name, figure in result["figures"].items()}
    called = scores > task.threshold
    assert result["people"] == 3000
    assert figures["auc"] == pytest.approx(roc_auc_score(truth, scores), abs=0.007)
    assert figures["sensitivity"] == pytest.approx(called[truth].mean())
    assert figures["macro_f1"] == pytest.approx(f1_score(truth, called, average="macro"))
    assert np.mean(result["roc"]["value"]) == pytest.approx(figures["auc"], abs=0.01)
    fifths = np.searchsorted(design.edges, scores) // 2
    for fifth, point in enumerate(result["calibration"]):
        assert point["label"]["value"] == pytest.approx(truth[fifths == fifth].mean())
        assert point["score"] == pytest.approx(scores[fifths == fifth].mean(), abs=0.04)


def test_classes_get_a_micro_averaged_auc_and_a_confusion_matrix():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=2000)
    one_hot = np.eye(3)[truth]
    scores = softmax(rng.normal(1.2 * one_hot), axis=1)
    design = plain_design(MOOD)
    result = private_figures(MOOD, design, summed(MOOD, design, truth, scores), 0, None)
    assert result["people"] == 2000
    assert result["figures"]["accuracy"]["value"] == pytest.approx(np.mean(scores.argmax(axis=1) == truth))
    exact = roc_auc_score(one_hot, scores, average="micro")
    assert result["figures"]["auc"]["value"] == pytest.approx(exact, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("admitted", "is_covered"), [(3.0, True), (0.0, False)])
def test_the_intervals_cover_the_truth_only_because_they_hold_the_noise(admitted, is_covered, monkeypatch):
    monkeypatch.setattr("sottovoce.evaluation.private.figures._DRAWS", 500)
    rng = np.random.default_rng(0)
    design = plain_design(DEPRESSION)
    truth, scores = people(rng, 10**5)
    wanted = {"auc": 0.87, "sensitivity": np.mean(scores[truth] > 0.5)}
    covered = []
    for _ in range(100):
        tables = noised(summed(DEPRESSION, design, *people(rng, 160)), 3.0, rng)
        figures = private_figures(DEPRESSION, design, tables, admitted, None)["figures"]
        covered.append([covers(figures[name], value) for name, value in wanted.items()])
    assert (np.mean(covered, axis=0) > 0.9).tolist() == [is_covered] * 2


def test_overlapping_bands_narrow_the_interval():
    rng = np.random.default_rng(0)
    task, training = calibrated(rng)
    truth, raw = people(rng, 126)
    design = fitted_design(task, training, DEFAULT_NOISE)
    widths = []
    for tried in (design, replace(design, overlap=0)):
        tables = summed(task, tried, truth, task.calibrated(raw))
        auc = private_figures(task, tried, tables, DEFAULT_NOISE, None)["figures"]["auc"]
        widths.append(auc["high"] - auc["low"])
    assert widths[0] < min(0.22, 0.92 * widths[1])


def test_subgroups_get_a_share_only_where_there_are_people_enough():
    rng = np.random.default_rng(0)
    assert not fitted_design(*calibrated(rng, 500), DEFAULT_NOISE).share("sex")
    task, training = calibrated(rng, 2000)
    design = fitted_design(task, training, DEFAULT_NOISE)
    by_sex = {"female": people(rng, 600, auc=0.9), "male": people(rng, 600, auc=0.7)}
    female, male = (
        summed(task, design, truth, task.calibrated(raw), {"sex": sex, "age": "31 to 45"})
        for sex, (truth, raw) in by_sex.items()
    )
    tables = noised({name: female[name] + male[name] for name in female}, DEFAULT_NOISE, rng)
    result = private_figures(task, design, tables, DEFAULT_NOISE, None)
    found = {cell["name"]: cell for cells in result["groups"].values() for cell in cells}
    assert result["people"] == pytest.approx(1200, abs=15)
    assert covers(found["female"]["figures"]["auc"], 0.9) and covers(found["male"]["figures"]["auc"], 0.7)
    assert found["male"]["figures"]["auc"]["high"] < found["female"]["figures"]["auc"]["low"]
    assert "not_measurable" in found["30 or under"] and "figures" in found["31 to 45"]


@pytest.mark.parametrize(("count", "noise"), [(20, 4.0), (5, 0.0)])
def test_too_few_people_give_no_figure(count, noise):
    design = plain_design(DEPRESSION)
    tables = summed(DEPRESSION, design, *people(np.random.default_rng(0), count))
    result = private_figures(DEPRESSION, design, tables, noise, np.linspace(0, 1, BANDS))
    assert list(result["figures"].values()) == [{"value": None, "low": 0, "high": 1}] * 4
    assert not result.keys() & {"roc", "calibration"}


def test_a_calibration_that_the_noise_swamps_stores_no_threshold():
    rng = np.random.default_rng(0)
    assert calibrated(rng, count=15)[0].calibration is None
    assert calibrated(rng, count=150)[0].calibration is not None
