"""Every output agrees on what is not measurable, and every interval holds its estimate."""

import json
from dataclasses import replace

import numpy as np
import pytest

from sottovoce.evaluation.bootstrap import Bootstrap
from sottovoce.evaluation.estimates import Estimate
from sottovoce.evaluation.heldout import task_results
from sottovoce.evaluation.summary import printed, summary_of
from sottovoce.resolver import load_study
from sottovoce.simulations.simulate import simulate
from tests.support.evaluation import metadata

OF_CASES = ("auc", "spearman", "macro_f1", "f1", "accuracy", "sensitivity", "ppv", "npv")


def figures_in(data):
    """Yield every figure, however deep."""
    if isinstance(data, dict) and {"value", "low", "high"} <= data.keys():
        yield data
    elif isinstance(data, dict | list):
        for inner in data.values() if isinstance(data, dict) else data:
            yield from figures_in(inner)


@pytest.mark.slow
@pytest.mark.usefixtures("brief_attackers")
def test_two_cases_give_no_auc_or_sensitivity_anywhere(small_cohort):
    people = []
    for number, person in enumerate(small_cohort.participants):
        recordings = tuple(r.with_labels({"depression": int(number % 3 == 0)}) for r in person.recordings)
        people.append(replace(person, recordings=recordings, split="test" if number < 6 else "train"))
    study = load_study({"sites": 2, "stages": [{"rounds": 3}]})
    outcome = simulate(study, [replace(small_cohort, participants=tuple(people))])
    files = outcome.files()

    for report in (outcome.report, json.loads(files["report.json"])):
        result = report["results"]["depression"]
        assert result["people"] == 6 and set(result["not_measurable"]) == {
            *OF_CASES,
            "roc",
            "calibration_slope",
            "calibration_intercept",
        }
        assert {figures[key] for figures in result["figures"].values() for key in OF_CASES} == {None}
        assert result["figures"]["model"]["specificity"] is not None
        assert {point["auc"] for point in report["curves"]["depression"]} == {None}
    lines = map(json.loads, files["metrics.jsonl"].splitlines())
    assert {n["value"] for n in lines if n["task"] == "depression" and n["metric"] in OF_CASES} == {None}
    terminal = list(printed(outcome.report))
    assert "  auc and macro_f1 not measurable: one class has fewer than 4 people" in terminal
    assert "  sensitivity not measurable: fewer than 4 people are positive" in terminal
    page = files["report.html"].decode()
    assert page.count("not measurable: fewer than 4 people are positive") == 1
    assert not {"figures/depression-roc.svg", "figures/depression-training-auc.svg"} & files.keys()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("task", ["agitation", "depression"])
def test_a_figure_has_an_interval_that_holds_it_or_else_no_value(task, seed):
    rng = np.random.default_rng(seed)
    rows = metadata(people=3 + 6 * seed, clips=2, seed=seed)
    scores = rows.tasks[task].from_share(rng.random(len(rows.person)))
    result = task_results(
        task, rows, {"model": scores, "loudness": scores[::-1]}, sites_alone={"a": scores / 2}
    )
    found = list(figures_in(result))
    for name, value in result["figures"]["model"].items():
        low, high = result["intervals"]["model"][name] or (None, None)
        found.append({"value": value, "low": low, "high": high})
        assert (value is None) == (name in result["not_measurable"])
    for figure in found:
        assert (figure["value"] is None) == (figure["low"] is None)
        assert figure["value"] is None or figure["low"] <= figure["value"] <= figure["high"]


def test_an_interval_is_widened_to_hold_a_figure_that_resampling_biases():
    assert Estimate(np.append(0.1, np.linspace(0.2, 0.3, 1000))).interval == pytest.approx((0.1, 0.2975))


@pytest.mark.parametrize("error", [0, 0.2])
def test_the_calibration_interval_covers_the_true_error(error):
    covered = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        risks = rng.uniform(0, 1 - error, 150)
        rows = metadata(people=150, clips=1, depression=1.0 * (rng.random(150) < risks))
        low, high = Bootstrap("depression", rows).estimates(risks + error)["calibration_error"].interval
        covered.append(low <= error <= high < error + 0.4)
    assert sum(covered) >= 27


@pytest.mark.parametrize("start_knows", [0, 0.3])
def test_the_summary_leads_with_training_alone_and_claims_no_gain_over_a_blank_model(start_knows):
    rows = metadata(people=60, clips=1)
    labels = rows.labels["depression"]
    noise = np.random.default_rng(0).random(60) / 2
    model = noise + 0.4 * labels
    start = noise + start_knows * labels if start_knows else np.full(60, 0.5)
    predictors = {"model": model, "loudness": noise, "public_start": start, "pooled_no_dp": model}
    result = task_results("depression", rows, predictors, sites_alone={"a": noise, "b": model})
    report = {"results": {"depression": result}, "leakage": None}
    (answer,) = summary_of(report)["What did federating gain?"]
    assert answer.verdict == "Depression: it beats the average site alone."
    assert ("Before federation" in answer.detail) == bool(start_knows)
