"""How near the private evaluation comes to the exact one, and how often its intervals cover the truth.

The scores are synthetic and binormal, so that the true figures are known. The noise is that of the default
study at seven sites, and the bands come from a noised calibration, as in a real run.

    python -m benchmarks.private_evaluation
"""

import argparse
from dataclasses import replace

import numpy as np
from scipy.special import expit, ndtri
from sklearn.metrics import roc_auc_score

from sottovoce.evaluation.calibration import (
    PersonCases,
    calibration_counts,
    fit_calibration,
    score_distribution,
)
from sottovoce.evaluation.private.figures import private_figures
from sottovoce.evaluation.private.tables import fitted_design, person_tables
from sottovoce.resolver import load_study
from sottovoce.strategies.federation import for_real_sites, for_sites
from sottovoce.strategies.plan import plan_of
from sottovoce.tasks import DEPRESSION

SITES = 7
HOLDOUT = 0.2
POPULATION = 50_000
CASES = (
    (630, 0.87, 0.4),
    (630, 0.7, 0.4),
    (630, 0.95, 0.6),
    (630, 0.87, 0.2),
    (290, 0.87, 0.5),
    (2000, 0.87, 0.4),
)


def default_noise() -> dict[str, float]:
    """Return the deviation of the noise in each release's sum."""
    study = for_real_sites(for_sites(load_study({"tasks": {"ill": {"kind": "binary"}}}), SITES))
    in_the_sum = (SITES / (SITES - study.privacy.colluders)) ** 0.5
    return {part.release.name: part.noise_multiplier * in_the_sum for part in plan_of(study)}


def one_run(
    people: int, auc: float, prevalence: float, noise: dict[str, float], rng: np.random.Generator
) -> list[float]:
    """Return the private AUC's error and width, and whether each of three intervals covers the truth."""
    gap = ndtri(auc) * 2**0.5
    truth = rng.random(people + POPULATION) < prevalence
    raw = expit(gap * (rng.normal(gap * truth) - gap / 2) + np.log(prevalence / (1 - prevalence)))
    is_held_out = rng.random(people) < HOLDOUT
    training, held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    counts = calibration_counts(DEPRESSION, 1.0 * truth[training], raw[training, None])
    counts = rng.normal(counts, noise["calibration"])
    task = replace(
        DEPRESSION, calibration=fit_calibration(DEPRESSION, counts, noise["calibration"], "balanced")
    )
    design = fitted_design(task, score_distribution(counts, noise["calibration"]), noise["evaluation"])
    scores = task.calibrated(raw)
    cases = PersonCases(1.0 * truth[held_out], scores[held_out, None])
    mean_tables = person_tables(task, design, cases, {"sex": "", "age": ""})
    tables = {
        name: rng.normal(len(held_out) * table, noise["evaluation"]) for name, table in mean_tables.items()
    }
    figures = private_figures(task, design, tables, noise["evaluation"], None)["figures"]
    called = scores > task.threshold
    true = {"auc": auc, "sensitivity": called[truth].mean(), "specificity": 1 - called[~truth].mean()}
    found = figures["auc"]
    error = (
        np.nan
        if found["value"] is None
        else found["value"] - roc_auc_score(truth[held_out], scores[held_out])
    )
    covered = [figures[name]["low"] <= value <= figures[name]["high"] for name, value in true.items()]
    return [error, found["high"] - found["low"], *covered]


def main() -> None:
    """Print a row for each kind of cohort."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    runs = parser.parse_args().runs
    noise = default_noise()
    rng = np.random.default_rng(0)
    print("| People | True AUC | Cases | Mean error | Within 0.07 | Median width | Coverage |")
    print("|---" * 7 + "|")
    for people, auc, prevalence in CASES:
        errors, widths, *covered = np.array(
            [one_run(people, auc, prevalence, noise, rng) for _ in range(runs)]
        ).T
        coverage = ", ".join(f"{one.mean():.0%}" for one in covered)
        nearness = f"{np.nanmean(errors):+.3f} | {np.mean(np.abs(errors) <= 0.07):.0%}"
        print(
            f"| {people:,} | {auc} | {prevalence:.0%} | {nearness} | {np.median(widths):.2f} | {coverage} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
