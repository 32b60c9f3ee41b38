"""The AUC that DP noise would cost a linear head on a frozen encoder, beside the same study without noise.

Nothing here says how easy a task is, which only the audio can tell. The cost is worked out for many tasks,
and given as the range that holds most of them.

A head learns the direction between classes that lie d deviations apart, which at best gives an AUC of
Phi(d / sqrt 2). With n of N people in a class, the summed gradient along that direction grows as
m = n (N - n) / N, so the rarer class decides it. Two errors turn the learnt direction away: the chance of who
is in the cohort, and DP noise of deviation s in each weight's summed gradient. The separation that is left is

    d a / sqrt(1 + a^2),  where  a = m d / sqrt(K m + K^2 s^2) + z / sqrt(K).

K, the dilution, is an embedding's whole variance over its variance along that direction. z is a standard
normal draw: the luck of one cohort and one run. ``benchmarks/noise_cost.py`` checks this against real runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.exclusions import label_name
from sottovoce.evaluation.formatting import listed
from sottovoce.models.encoders.base import WIDTH
from sottovoce.privacy.accounting import gaussian_noise
from sottovoce.study.schema import Study
from sottovoce.tasks import Classes, Numbers, Task

# The tasks that a range covers. A label may lie along a strong axis of the embedding, or an average one.
_BEST_AUCS = (0.55, 0.97)
_DILUTIONS = (WIDTH / 8, WIDTH)
_TAILS = (0.025, 0.975)
_DRAWS = 20_000

_CLEARLY_NEGATIVE = -0.04
_PEOPLE = (0.5, 1, 2, 4, 10)  # times the planned number
_EPSILONS = (1.0, 3.0, 8.0)
_WEAK, _HOPELESS = 0.5, 0.25  # the share of its AUC above chance that a typical task keeps


@dataclass(frozen=True)
class Labels:
    """What the training people offer one task."""

    people_by_class: dict[str, int]  # someone whose recordings differ is in each of their classes
    signals: Numbers  # m, for each class against the rest
    counted: bool  # in a corpus, and not assumed


def labels_of(
    study: Study, task: Task, people: Sequence[Participant], others: int, prevalence: float
) -> Labels:
    """Count the labelled people in each class.

    Args:
        others: How many more people train the task, whose labels are not known. Each is taken to have one.
        prevalence: The share of those who are positive. Declared classes are taken to be equally common.
    """
    if isinstance(task, Classes):
        names = list(task.classes)
        assumed = np.full(len(names), others / len(names))
    else:
        names = [label_name(task, end) for end in task.bounds]
        assumed = others * np.array([1 - prevalence, prevalence])
    holders, shares, weights = assumed.round(), assumed.copy(), float(others)
    most_windows = max(stage.windows_per_person for stage in study.stages)
    for person in people:
        own = [label_name(task, label) for label in person.labels(task.name)]
        if own:
            counts = np.array([own.count(name) for name in names])
            holders += counts > 0
            shares += counts / len(own)
            # A person's own voice cancels between recordings of different labels, so more of their clipped
            # gradient is signal.
            weights += math.sqrt(min(len(own), most_windows)) if len(set(own)) > 1 else 1
    shares /= max(shares.sum(), 1)
    by_class = dict(zip(names, holders.astype(int).tolist(), strict=True))
    signals = (weights * shares * (1 - shares))[holders > 0]
    if len(signals) == 2:  # two classes share one direction
        signals = signals[:1]
    return Labels(by_class, signals[signals > 0], counted=not others)


def aucs(best: Any, dilution: Any, signal: float, noise: float, lucks: Any = (0, 0)) -> tuple[Any, Any]:
    """Return a task's AUC without noise and with it. The arguments may be arrays.

    Args:
        signal: m, in the formula above.
        noise: s.
        lucks: Standard normal draws, for the cohort and for the run's noise.
    """
    separation = math.sqrt(2) * ndtri(best)
    cohort_error = np.sqrt(dilution * signal)
    found = []
    for noise_error in (0, dilution * noise):
        luck = (lucks[0] * cohort_error + lucks[1] * noise_error) / np.sqrt(dilution)
        aligned = (signal * separation + luck) / np.hypot(cohort_error, noise_error)
        found.append(ndtr(ndtri(best) * aligned / np.sqrt(1 + aligned**2)))
    return found[0], found[1]


def noise_cost(study: Study, task: Task, labels: Labels, noise: float) -> dict[str, Any]:
    """Return JSON data for one task.

    Args:
        noise: The deviation in one value of the summed gradient, in clip norms, averaged over the study.
    """
    about = {"task": task.name, "people_by_class": labels.people_by_class, "counted": labels.counted}
    about["noise"] = noise
    if sum(count > 0 for count in labels.people_by_class.values()) < 2:
        return about | {"low": None, "high": None, "typically_kept": None, "points": []}
    if not noise:
        return about | {"low": 0.0, "high": 0.0, "typically_kept": 1.0, "points": []}
    privacy = study.privacy
    points = []
    for times in _PEOPLE:
        for epsilon in sorted({*_EPSILONS, privacy.epsilon}):
            more = gaussian_noise(epsilon, privacy.delta) / gaussian_noise(privacy.epsilon, privacy.delta)
            cost = _cost(labels.signals * times, noise * more)
            points.append({"times": times, "epsilon": epsilon, "low": cost["low"], "high": cost["high"]})
    return about | _cost(labels.signals, noise) | {"points": points}


def _cost(signals: Numbers, noise: float) -> dict[str, float]:
    """Return the range of AUC lost, rounded outwards, and the share kept of the mean AUC above chance."""
    rng = np.random.default_rng(0)
    best = rng.uniform(*_BEST_AUCS, _DRAWS)
    dilution = rng.choice(np.geomspace(*_DILUTIONS), _DRAWS)
    by_class = [aucs(best, dilution, m, noise, rng.standard_normal((2, _DRAWS))) for m in signals]
    without, noised = np.mean(by_class, axis=0)
    low, high = np.quantile(without - noised, _TAILS)
    return {
        "low": math.floor(low * 100) / 100,
        "high": math.ceil(high * 100) / 100,
        "typically_kept": round(float((noised.mean() - 0.5) / (without.mean() - 0.5)), 2),
    }


def cost_warnings(costs: Sequence[dict[str, Any]]) -> list[str]:
    """Name each task that the noise would leave little of."""
    warnings = []
    for cost in costs:
        kept = cost["typically_kept"]
        if kept is None:
            warnings.append(f"The task {cost['task']} cannot be learnt: fewer than two classes have anyone.")
        elif kept < _WEAK:
            rarest = min(count for count in cost["people_by_class"].values() if count)
            outlook = "is unlikely to learn" if kept < _HOPELESS else "may learn little"
            warnings.append(
                f"The task {cost['task']} {outlook}: with {rarest:,} people in its rarest class, the noise "
                f"would typically leave {kept:.0%} of its AUC above chance. Bring more people of that class "
                "or raise epsilon. If the sites do not yet share the noise, have them pin each other."
            )
    return warnings


def cost_text(cost: dict[str, Any]) -> str:
    """Return a task's cost in a sentence, and a table of it for other sizes and budgets."""
    classes = listed([f"{count:,} labelled {name}" for name, count in cost["people_by_class"].items()])
    basis = "would train" if cost["counted"] else "are assumed to train"
    lines = [f"{cost['task']}: of the people who {basis}, there are {classes}."]
    if not cost["points"]:
        return lines[0]
    lines.append(f"The noise would cost {_span(cost)} of the AUC that this study reaches without it.")
    if cost["low"] < _CLEARLY_NEGATIVE:
        lines.append("A negative cost is luck: with so few in a class, any run is partly chance.")
    epsilons = dict.fromkeys(point["epsilon"] for point in cost["points"])
    lines.append(f"{'people':>10}" + "".join(f"{f'epsilon {epsilon:g}':>16}" for epsilon in epsilons))
    for times in _PEOPLE:
        cells = [f"{_span(point):>16}" for point in cost["points"] if point["times"] == times]
        lines.append(f"{f'x {times:g}':>10}" + "".join(cells))
    return "\n".join(lines)


def _span(cost: dict[str, Any]) -> str:
    return f"{cost['low']:.2f} to {cost['high']:.2f}"
