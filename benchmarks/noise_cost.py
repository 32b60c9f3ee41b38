"""Check the range that ``sottovoce plan`` gives for the cost of noise against real runs.

    python benchmarks/noise_cost.py STUDY CORPUS SIZE... [--runs N] [--epsilon E] [--sites N]

A SIZE is CASES:CONTROLS, or a number of people if labels vary within a person. So many people train the
study's first task, once without noise and several times with it. Everyone else is tested.

Each line also gives the dilution that would explain the mean cost. If those lie outside ``_DILUTIONS`` in
``sottovoce/planning/noise_cost.py`` after a change to the training recipe, move its ends. Use public
corpora for that.
"""

import argparse
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sottovoce.audio.cache import FeatureCache
from sottovoce.compare.file import Entry, Settings, Variant
from sottovoce.compare.runs import Runner
from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.read import read_corpus
from sottovoce.methods.build import build_learner
from sottovoce.planning.forecast import forecast
from sottovoce.planning.noise_cost import aucs, labels_of
from sottovoce.progress import SILENT
from sottovoce.resolver import load_study
from sottovoce.simulations.partition import enrol


def drawn(people: Sequence[Participant], task: str, size: str) -> tuple[Participant, ...]:
    """Return the training people for one SIZE, the same ones every time."""
    shuffled = [people[index] for index in np.random.default_rng(0).permutation(len(people))]
    if ":" not in size:
        return tuple(shuffled[: int(size)])
    cases, controls = map(int, size.split(":"))
    positive = [person for person in shuffled if set(person.labels(task)) == {1}]
    negative = [person for person in shuffled if set(person.labels(task)) == {0}]
    return (*positive[:cases], *negative[:controls])


def dilution_for(signals: np.ndarray, noise: float, without: float, noised: float) -> float:
    """Return the dilution at which the forecast's formula comes nearest to both AUCs."""
    best, dilution = np.meshgrid(np.linspace(0.51, 0.995, 98), np.geomspace(2, 2048, 41))
    expected = np.mean([aucs(best, dilution, signal, noise) for signal in signals], axis=0)
    misses = np.hypot(expected[0] - without, expected[1] - noised)
    return float(dilution.flat[misses.argmin()])


def main() -> None:
    """Print a line for each size."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--epsilon", type=float)
    parser.add_argument("--sites", type=int)
    parser.add_argument("--aggregation")
    options = parser.parse_args()
    flags = {name: getattr(options, name) for name in ("epsilon", "sites", "aggregation")}
    study = load_study(options.study, flags | {"holdout": 0})
    task = study.task_names[0]
    cohort = read_corpus(options.corpus, spec=study.data_spec())
    sites, _ = enrol([cohort], study, build_learner(study, study.task_names), FeatureCache(), SILENT)
    people = sorted((one.participant for site in sites for one in site.training), key=lambda p: p.id)
    runner = Runner(study, sites, Settings(split="visits"), task, SILENT)  # that split attacks nothing

    for size in options.sizes:
        training = replace(cohort, participants=drawn(people, task, size))
        tested = set(people) - set(training.participants)
        fold = frozenset((person.id, one.source) for person in tested for one in person.recordings)
        studies = [study.with_privacy(epsilon=math.inf, aggregation="local"), *[study] * options.runs]
        without, *noised = (runner.run(Variant("", Entry(name="run"), s), fold)["auc"].value for s in studies)
        cost = forecast(study, cohorts=[training])["noise_costs"][0]
        signals = labels_of(study, study.task_list[0], training.participants, 0, 0.5).signals
        dilution = dilution_for(signals, cost["noise"], without, float(np.mean(noised)))
        lost = [round(without - auc, 2) for auc in noised]
        inside = sum(cost["low"] <= value <= cost["high"] for value in lost)
        print(
            f"{size}: AUC {without:.2f} without noise; forecast {cost['low']:.2f} to {cost['high']:.2f}; "
            f"lost {lost}, {inside} of {len(lost)} inside; "
            f"dilution {dilution:.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
