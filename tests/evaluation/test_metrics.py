import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats
from sklearn import calibration
from sklearn import metrics as reference

from sottovoce.corpora.cohort import Participant, Recording
from sottovoce.evaluation.baselines import linear_heads
from sottovoce.evaluation.bootstrap import Bootstrap
from sottovoce.evaluation.estimates import Estimate
from sottovoce.evaluation.heldout import task_results
from sottovoce.evaluation.leakage.views import View, pca_grid
from sottovoce.evaluation.metadata import visits_of
from sottovoce.evaluation.metrics import figures, weighted_figures
from sottovoce.tasks import AGITATION, BUILT_IN, DEPRESSION
from tests.support.evaluation import halves, metadata, windows


def scored(task, seed, count=200):
    """Rounded, so that labels and scores both have ties."""
    rng, top = np.random.default_rng(seed), 4 if task == "agitation" else 1
    truth = rng.integers(0, top + 1, count).astype(float)
    return truth, (truth / 2 + top * rng.uniform(0, 0.7, count)).clip(0.01, top - 0.01).round(1) + 0.003


def results(rows, scores, task="agitation", **others):
    found = task_results(task, rows, {"model": scores, **others})
    return json.loads(json.dumps(found, allow_nan=False))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("task", ["agitation", "depression"])
def test_figures_agree_with_scikit_learn_and_scipy(task, seed):
    truth, scores = scored(task, seed)
    middle = 2 if task == "agitation" else 0.5
    positive, called = truth >= middle, scores > middle
    expected = {
        "auc": reference.roc_auc_score(positive, scores),
        "spearman": stats.spearmanr(truth, scores)[0],
        "rmse": reference.root_mean_squared_error(truth, scores),
        "macro_f1": reference.f1_score(positive, called, average="macro"),
        "f1": reference.f1_score(positive, called),
        "accuracy": reference.accuracy_score(positive, called),
        "sensitivity": reference.recall_score(positive, called),
        "specificity": reference.recall_score(~positive, ~called),
        "ppv": reference.precision_score(positive, called),
    }
    found = figures(BUILT_IN[task], truth, scores)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_calibration_and_brier_agree_with_scikit_learn():
    truth, scores = scored("depression", 0)
    scores = scores.clip(max=0.99)
    labels, means = calibration.calibration_curve(truth, scores, n_bins=10)
    sizes = np.unique((scores * 10).astype(int), return_counts=True)[1]
    found = figures(DEPRESSION, truth, scores)
    assert found["calibration_error"] == pytest.approx(np.average(abs(labels - means), weights=sizes))
    assert found["brier"] == pytest.approx(reference.brier_score_loss(truth, scores))


def test_a_weight_is_the_same_as_repeating_a_case():
    (truth, scores), weights = scored("agitation", 0), np.random.default_rng(0).integers(0, 4, 200)
    found = weighted_figures(AGITATION, truth, scores, weights[None].astype(float))
    expected = figures(AGITATION, truth.repeat(weights), scores.repeat(weights))
    assert {name: value[0] for name, value in found.items()} == pytest.approx(expected)


def test_the_roc_curve_encloses_the_auc_despite_ties():
    rows = metadata()
    scores = (
        (rows.labels["agitation"] + np.random.default_rng(1).normal(0, 2, len(rows.person)))
        .clip(0, 4)
        .round()
    )
    found = results(rows, scores)
    area = np.trapezoid(found["roc"]["model"], dx=0.02)
    assert area == pytest.approx(found["figures"]["model"]["auc"], abs=0.003)


def test_intervals_resample_people_as_scipy_would():
    rows, rng = metadata(people=40, clips=20), np.random.default_rng(0)
    scores = (rows.labels["agitation"] + rng.normal(0, 0.6, 40)[rows.person]).clip(0, 4)
    errors = (scores - rows.labels["agitation"]) ** 2

    def by_scipy(units):
        found = stats.bootstrap(
            [units], lambda own: own.mean() ** 0.5, method="percentile", n_resamples=2000, rng=0
        )
        return tuple(found.confidence_interval)

    interval = Bootstrap("agitation", rows).estimates(scores)["rmse"].interval
    assert interval == pytest.approx(by_scipy(errors.reshape(40, 20).mean(axis=1)), abs=0.015)
    assert np.ptp(interval) > 2.5 * np.ptp(by_scipy(errors))  # recordings would give a false certainty


def test_a_paired_test_finds_a_gain_that_overlapping_intervals_hide():
    rows, rng = metadata(people=30), np.random.default_rng(0)
    noise = rng.normal(0, 1, 30)[rows.person]
    model, worse = (rows.labels["agitation"] + noise * size for size in (1, 1.1))
    found = results(rows, model, loudness=worse, constant=model)
    assert found["intervals"]["model"]["rmse"][1] > found["intervals"]["loudness"]["rmse"][0]
    assert found["differences"]["loudness"]["rmse"]["p"] < 0.01
    assert found["differences"]["constant"]["rmse"] == {"value": 0, "low": 0, "high": 0, "p": 1}


def test_a_figure_that_most_redrawings_lack_has_no_interval():
    assert Estimate(np.array([0.7, *[np.nan] * 500, *[0.7] * 500])).as_json()["low"] is None


def test_only_a_model_that_ranks_the_labels_beats_chance():
    rows = metadata()
    noise = np.random.default_rng(3).uniform(0, 4, len(rows.person))
    assert [results(rows, scores)["beats_chance"] for scores in (noise, rows.labels["agitation"])] == [
        False,
        True,
    ]


def test_one_class_is_not_measurable_and_says_why():
    found = results(metadata(depression=[1.0]), np.linspace(0, 1, 384), "depression")
    assert (found["figures"]["model"]["auc"], found["roc"], found["beats_chance"]) == (None, {}, False)
    assert found["not_measurable"]["auc"] == "the labels are all in one class"


def test_three_people_get_no_figure_group_or_curve():
    rows = metadata(people=3)
    found = results(rows, rows.labels["agitation"])
    assert set(found["figures"]["model"].values()) == set(found["intervals"]["model"].values()) == {None}
    assert (found["roc"], found["calibration"]) == ({}, [])
    assert "fewer than 4 people" in found["not_measurable"]["rmse"]
    assert all("figures" not in cell for group in found["groups"].values() for cell in group["cells"])


def test_groups_get_their_own_figures_and_a_missing_one_gets_a_reason():
    rows = metadata(age=[""])
    groups = results(
        rows,
        np.where(rows.attributes["sex"] == "male", rows.labels["agitation"], 4 - rows.labels["agitation"]),
    )["groups"]
    assert {cell["name"]: cell["figures"]["auc"]["value"] for cell in groups["sex"]["cells"]} == {
        "female": 0,
        "male": 1,
    }
    assert [cell["name"] for cell in groups["visit"]["cells"]] == ["first", "later"]
    assert groups["age"] == {"not_measurable": "the corpus gives no age for the people tested"}


@pytest.mark.parametrize("lone", ["north", ""])
def test_one_persons_figures_cannot_be_had_by_subtracting_groups(lone):
    rows = metadata(people=12, site=np.repeat(["east"] * 6 + ["west"] * 5 + [lone], 8))
    cells = results(rows, rows.labels["agitation"])["groups"]["site"]["cells"]
    assert [cell["name"] for cell in cells if "figures" in cell or "people" in cell] == ["east"]


def test_a_group_with_one_depressed_person_is_withheld():
    rows = metadata(people=8, site=["east"], depression=np.repeat([1.0] + [0.0] * 7, 8))
    (cell,) = results(rows, rows.labels["depression"], "depression")["groups"]["site"]["cells"]
    assert cell == {"name": "east", "not_measurable": "one class has fewer than 4 people"}


def test_a_group_withheld_for_its_one_depressed_person_cannot_be_had_by_subtracting():
    sex, depression = ["female"] * 8 + ["male"] * 5, [1.0] * 4 + [0.0] * 4 + [1.0] + [0.0] * 4
    rows = metadata(people=13, sex=np.repeat(sex, 8), depression=np.repeat(depression, 8))
    women, men = results(rows, rows.labels["depression"], "depression")["groups"]["sex"]["cells"]
    assert "give away" in women["not_measurable"] and "fewer than 4" in men["not_measurable"]


@pytest.mark.parametrize("depressed", [3, 4])
def test_a_perfect_ranking_of_a_few_people_is_not_called_certain(depressed):
    rows = metadata(people=12, depression=np.repeat(np.arange(12) < depressed, 8).astype(float))
    found = results(rows, rows.labels["depression"], "depression")
    assert found["figures"]["model"]["auc"] == (1 if depressed == 4 else None)
    assert found["intervals"]["model"]["brier"]
    assert found["beats_chance"] == bool(found["intervals"]["model"]["auc"]) == (depressed == 4)


def test_the_map_leaves_out_someone_who_stands_apart_however_much_they_spoke():
    rows = metadata(clips=20)
    codes = [own + 6 * (person == 0) for own, person in zip(windows(rows), rows.person, strict=True)]
    cells = pca_grid(View(codes), rows, np.arange(len(codes)), rows.labels["agitation"])
    assert min(cell["people"] for cell in cells) >= 4
    assert len(cells) > 5 and max(abs(cell["x"] - 5) for cell in cells) < 5


@pytest.mark.parametrize(
    ("sessions", "visits"),
    [
        (["10", "2", None], ["later", "first", ""]),
        (["2024-11-02", "2024-03-30"], ["later", "first"]),
        (["f3a9-77", "0b1c-12"], ["first", "later"]),
        (["20241102", "20240330"], ["later", "first"]),
        (["0B1C77AA", "f3a91c02-77aa-4b1c"], ["", ""]),
        (["1", "1"], ["", ""]),
    ],
)
def test_visits_go_by_number_or_date_and_otherwise_as_listed(sessions, visits):
    recordings = tuple(Recording(source=None, name="", session=session) for session in sessions)
    assert visits_of(Participant(id="a", recordings=recordings)) == visits


def test_a_linear_head_learns_from_its_training_people_alone():
    rows = metadata()
    embeddings = list(np.array(windows(rows)) + rows.labels["agitation"][:, None, None] * [1, 0, 0, 0])
    split = halves(rows)
    scores = linear_heads(rows, embeddings, split.known, ["agitation"]).scores["agitation"]
    assert stats.spearmanr(scores[split.unseen], rows.labels["agitation"][split.unseen])[0] > 0.8
    rows.labels["agitation"][split.unseen] = 0
    assert (linear_heads(rows, embeddings, split.known, ["agitation"]).scores["agitation"] == scores).all()


def test_what_a_site_imports_is_light():
    modules = "sottovoce.evaluation.heldout, sottovoce.evaluation.private.figures"
    check = f"import sys, {modules}; sys.exit(bool({{'torch', 'sklearn', 'matplotlib'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check], timeout=120).returncode == 0
