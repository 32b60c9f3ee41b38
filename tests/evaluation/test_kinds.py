"""Each kind of task: its figures against scikit-learn's, its baselines, and its lines in a summary."""

import json

import numpy as np
import pytest
from sklearn import metrics as reference

from sottovoce.evaluation.baselines import attribute_scores, baseline_scores, fit_probe
from sottovoce.evaluation.dataset import Outputs
from sottovoce.evaluation.exports import Prediction
from sottovoce.evaluation.formatting import chance
from sottovoce.evaluation.heldout import task_results
from sottovoce.evaluation.leakage.membership import MembershipAttack
from sottovoce.evaluation.metrics import figures, shares_of, weighted_figures
from sottovoce.evaluation.report import export_files, report_html
from sottovoce.evaluation.summary import printed, summary_of
from sottovoce.tasks import Binary, Classes, Score
from tests.support.evaluation import attacked, halves, metadata, windows

MOOD = Classes(name="mood", column="mood", classes=("calm", "cross", "glad", "never seen"))
ILL = Binary(name="ill", column="ill")
SHIFT = Score(name="shift", column="shift", range=(-50, 10), cutoff=0)


def moods(count=384, seed=0, skill=1.5):
    rng = np.random.default_rng(seed)
    truth = rng.choice(3, count, p=[0.5, 0.3, 0.2]).astype(float)
    return truth, MOOD.scores(skill * shares_of(MOOD, truth) + rng.standard_normal((count, 4)))


def report_on(task, rows, scores, **options):
    everyone = np.arange(len(scores))
    others = baseline_scores(rows, task.name, np.random.default_rng(0).standard_normal(len(scores)), everyone)
    result = task_results(task.name, rows, {"model": scores, **others}, **options)
    data = {"synthetic": True, "corpora": ["made up"], "people": 48, "recordings": len(scores), "skipped": 0}
    report = {"study": "s", "simulation": True, "privacy": {}, "model": None, "bundle": None, "warnings": []}
    report |= {"data": data, "results": {task.name: result}, "leakage": None}
    return json.loads(json.dumps(report, allow_nan=False))


def test_the_figures_of_classes_agree_with_scikit_learn():
    truth, scores = moods()
    called, seen = scores.argmax(axis=1), [0, 1, 2]
    expected = {
        "auc": np.mean([reference.roc_auc_score(truth == index, scores[:, index]) for index in seen]),
        "balanced_accuracy": reference.recall_score(truth, called, labels=seen, average="macro"),
        "macro_f1": reference.f1_score(truth, called, labels=seen, average="macro"),
        "accuracy": reference.accuracy_score(truth, called),
        "brier": reference.brier_score_loss(truth, scores, labels=range(4)),
    }
    found = figures(MOOD, truth, scores)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_a_weight_is_the_same_as_repeating_a_case_even_where_it_drops_a_class():
    truth, scores = moods()
    weights = np.random.default_rng(0).integers(0, 4, len(truth)) * (truth != 2)
    found = weighted_figures(MOOD, truth, scores, weights[None].astype(float))
    expected = figures(MOOD, truth.repeat(weights), scores.repeat(weights, axis=0))
    assert {name: value[0] for name, value in found.items()} == pytest.approx(expected)


def test_the_confusion_matrix_agrees_and_withholds_a_class_of_few_people():
    truth, scores = moods()
    truth[:8] = 3  # one person's
    result = report_on(MOOD, metadata(tasks=[MOOD], mood=truth), scores)["results"]["mood"]
    *large, small = result["by_class"]
    expected = reference.confusion_matrix(truth, scores.argmax(axis=1), normalize="true")[:3]
    assert np.array([cell["confusion"] for cell in large]) == pytest.approx(expected, abs=1e-4)
    assert set(small) == {"name", "not_measurable"} and list(result["roc"]) == ["calm", "cross", "glad"]
    assert result["beats_chance"] and result["figures"]["constant"]["balanced_accuracy"] == 0.25


def test_sensitivity_and_specificity_are_at_the_stored_threshold_wherever_they_stand():
    rows = metadata(tasks=[ILL], ill=np.repeat(np.arange(48) % 5 < 2, 8).astype(float))
    report = report_on(ILL, rows, 0.1 + 0.2 * rows.labels["ill"], threshold=0.2)
    result = report["results"]["ill"]
    assert (result["figures"]["model"]["sensitivity"], result["figures"]["model"]["specificity"]) == (1, 1)
    assert {cell["figures"]["sensitivity"]["value"] for cell in result["groups"]["sex"]["cells"]} == {1}
    assert "auc 1.000   sensitivity 1.000   specificity 1.000" in "\n".join(printed(report))
    assert b"it finds 100% of cases (sensitivity) and clears 100%" in report_html(report, "")


def test_a_score_is_measured_on_its_own_range_and_cutoff():
    truth = np.random.default_rng(0).uniform(-50, 10, 384).round()
    scores = (truth + np.random.default_rng(1).normal(0, 9, 384)).clip(-50, 10)
    result = report_on(SHIFT, metadata(tasks=[SHIFT], shift=truth), scores)["results"]["shift"]
    found = result["figures"]["model"]
    assert found["auc"] == pytest.approx(reference.roc_auc_score(truth >= 0, scores))
    assert found["sensitivity"] == pytest.approx(reference.recall_score(truth >= 0, scores > 0))
    assert len(result["calibration"]) == 10
    assert [band["score"] for band in result["by_label"]] == pytest.approx([-44, -32, -20, -8, 4], abs=4)


def test_a_score_with_no_positive_case_is_still_summarised():
    truth = np.random.default_rng(0).uniform(-50, -10, 384)
    report = report_on(SHIFT, metadata(tasks=[SHIFT], shift=truth), truth)
    assert b"On 48 people, Spearman is 1.00" in report_html(report, "")


@pytest.mark.slow
@pytest.mark.parametrize("task", [MOOD, ILL, SHIFT], ids=lambda task: task.kind)
@pytest.mark.parametrize("people", [1, 5])
@pytest.mark.parametrize("alike", [True, False])
def test_few_people_and_missing_or_equal_labels_give_reasons_and_no_crash(task, people, alike):
    rows = metadata(people, 4, tasks=[task], **{task.name: [1, np.nan, 1, float(alike)]})
    scores = task.scores(np.random.default_rng(0).standard_normal((4 * people, len(task.outputs)))).squeeze()
    report = report_on(task, rows, scores)
    page = report_html(report, "").decode()
    assert (f"{task.name.capitalize()}: not measurable" in page) == (alike or people == 1)
    assert ">None<" not in page and report["results"][task.name]["recordings"] == 3 * people


@pytest.mark.parametrize("classes", [(0, 1, 2), (1, 2)])
def test_a_probe_learns_the_classes_that_it_sees_and_never_calls_another(classes):
    truth = np.resize(np.array(classes, float), 384)
    rows = metadata(tasks=[MOOD], mood=truth)
    points = 4 * shares_of(MOOD, truth) + np.random.default_rng(0).standard_normal((384, 4))
    split = halves(rows)
    scores = fit_probe(rows, "mood", points, split.known)(points[split.unseen])
    assert (scores.argmax(axis=1) == truth[split.unseen]).mean() > 0.95 and scores[:, 3].max() < 1e-6


def test_an_attribute_alone_shows_the_confound_that_is_planted_and_no_other():
    ill = np.repeat(np.arange(48) // 4 % 2, 8).astype(float)
    years = 50 + 20 * ill + np.random.default_rng(0).normal(0, 5, 48).repeat(8)
    rows = metadata(tasks=[ILL], ill=ill, years=years)
    alone = attribute_scores(rows, "ill", halves(rows).known)
    report = report_on(ILL, rows, ill, attributes_alone=alone) | {
        "confounds": ["ill is confounded with age, by far."]
    }
    found = {other["name"]: other["beats_chance"] for other in report["results"]["ill"]["attributes_alone"]}
    assert found == {"sex": False, "age": True}
    page = report_html(report, "").decode()
    assert page.index("alike in age") < page.index("What does it leak?")
    assert page.index("Ill is confounded with age, by far.") < page.index("age alone, with no audio")


def test_membership_is_found_from_the_error_on_classes():
    truth, _ = moods()
    rows = metadata(tasks=[MOOD], mood=truth)
    scores = np.where(rows.person[:, None] < 24, moods(skill=5)[1], moods()[1])
    model = Outputs.averaged(windows(rows), {"mood": list(scores[:, None])})
    assert MembershipAttack(rows, halves(rows), ["mood"]).run(None, model)["clip"]["figure"].value > 0.9


@pytest.mark.slow
def test_the_summary_quotes_no_figure_that_is_inconclusive():
    rows = metadata(people=32)
    leakage = attacked(rows, windows(rows, age=4), raw=windows(rows, sex=8, age=8))
    many = leakage["attacks"]["age"]["observations"]["long"]
    many["verdict"], many["views"]["code"]["figure"]["value"] = "inconclusive", 0.123
    report = {
        "results": {},
        "private_results": {},
        "simulation": True,
        "evaluation": None,
        "leakage": leakage,
        "data": {},
    }
    (leak,) = summary_of(report)["What does it leak?"]
    assert "age band" in leak.verdict and "sex" not in leak.verdict
    assert "0.12" not in " ".join([*leak, *printed(report)])


def test_chance_never_reads_as_zero():
    assert [chance(1 / people) for people in (2, 3, 18, 250, 3000)] == [
        "0.50",
        "0.33",
        "0.056",
        "0.004",
        "0.00033",
    ]


def test_names_stay_text_in_the_predictions_and_a_number_stays_a_number():
    row = Prediction("=1+1", "a;@b\n.wav", "-east", "shift", -3, -2.5)
    files = export_files(
        {"results": {}, "privacy": {}, "data": {"synthetic": False}}, [row, row._replace(label=None)]
    )
    assert files["predictions.csv"].decode().splitlines()[1:] == [
        "'=1+1,a;'@b .wav,'-east,shift,-3,-2.5",
        "'=1+1,a;'@b .wav,'-east,shift,,-2.5",
    ]
