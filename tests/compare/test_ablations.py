"""What the papers' ablations need of a comparison: intervals over runs, paired rows, and fewer labels."""

import numpy as np
import pytest
import torch

from sottovoce.compare import runs, table
from sottovoce.compare.columns import attacks_for
from sottovoce.compare.file import load_comparison
from sottovoce.compare.store import RunStore
from sottovoce.compare.sweep import Sweep
from sottovoce.compare.table import over_folds
from sottovoce.evaluation.estimates import DRAWS, Estimate
from sottovoce.methods.build import build_learner
from sottovoce.progress import SILENT


def runs_of(values, rng):
    """Each run's people give it a standard error of 0.01."""
    return [Estimate(value + np.append(0, rng.normal(0, 0.01, DRAWS))) for value in values]


def test_an_interval_covers_the_mean_of_runs_that_differ_by_their_noise():
    rng = np.random.default_rng(0)
    tables = [runs_of(rng.normal(0, 0.05, 5), rng) for _ in range(200)]

    def coverage(mean):
        return np.mean([low < 0 < high for low, high in (mean(folds).interval for folds in tables)])

    assert coverage(over_folds) > 0.9
    assert coverage(table._by_people) < 0.5


def test_an_interval_stays_within_what_the_figure_can_be():
    folds = runs_of([0.7, 0.95], np.random.default_rng(0))
    assert over_folds(folds, (0, 1)).interval == (0, 1)


def test_a_study_of_only_its_tasks_takes_the_rest_from_the_preset():
    study = {"tasks": {"ill": {"kind": "binary"}}, "model": {"head_gain": 3}}
    plain = load_comparison("infoshield", {}, study).variants[0].study
    assert (plain.task_names, plain.model.head_gain) == (("ill",), 3)
    assert (plain.model.code, plain.model.code_rank, plain.objective_names) == ("shared", 32, ["task"])


def test_each_fold_has_its_own_random_start_which_all_rows_share():
    plain, vib, *_ = load_comparison("infoshield", {}).variants

    def start(variant, fold):
        return build_learner(variant.in_fold(fold).study, ["agitation"]).model.state.rows["shared"].weight

    assert torch.equal(start(plain, 1), start(vib, 1))
    assert not torch.equal(start(plain, 0), start(plain, 1))


def test_only_the_attacks_behind_the_columns_are_asked_for():
    columns = ["auc", "smoker_accuracy_long", "deid"]
    assert attacks_for(columns, ["smoker"]) == (["similarity", "smoker", "speaker"], ["clip", "long"])


@pytest.mark.slow
def test_a_curve_on_few_labels_pairs_each_row_with_the_one_that_it_names(small_cohort, tmp_path, monkeypatch):
    labelled = []
    real = runs.train

    def watched(study, sites, *rest, **options):
        people = [speaker.participant for site in sites for speaker in site.training]
        labelled.append((len(people), {person.id for person in people if person.labels("agitation")}))
        return real(study, sites, *rest, **options)

    monkeypatch.setattr(runs, "train", watched)
    settings = {
        "extends": "private-code",
        "set": {"sites": 1, "stages.rounds": 2, "privacy.epsilon": "inf", "model.backbone": "compact"},
        "sweep": {"hiding": [0, 1]},
        "variants": [{"name": "a", "against": "a, hiding 1"}],
        "folds": 2,
        "labelled": 0.5,
        "attacks": "shown",
        "transformer": False,
        "columns": ["rmse", "speaker_eer"],
    }
    store = RunStore(tmp_path)
    store.open()
    report = Sweep(load_comparison(settings, {}), [small_cohort], SILENT).run(store)
    assert [(people, len(ids)) for people, ids in labelled] == [(6, 3)] * 4
    assert labelled[:2] == labelled[2:]
    plain, private = report["variants"]
    assert (plain["against"], private["against"], private["differences"]) == ("a, hiding 1", None, {})
    errors = [row["figures"]["rmse"]["value"] for row in (plain, private)]
    assert plain["differences"]["rmse"]["value"] == pytest.approx(errors[0] - errors[1])
    assert plain["figures"]["sex_accuracy"]["value"] is None
    assert b"A line follows the swept setting" in table.files_of(report)["report.html"]
