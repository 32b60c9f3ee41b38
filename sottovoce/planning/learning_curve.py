"""The AUC that a linear head on a frozen encoder can expect under DP-SGD, by people and epsilon.

No data is read, so the curve is for a reference task of the same form: acted anger for a label that varies
within a person, and acted low mood for one label a person. Noise turns the learnt direction away from the
best one, and the squared separation of the classes falls as 1 / (1 + (difficulty x noise to signal)^2).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scipy.special import ndtr, ndtri

from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.encoders.registry import ENCODERS
from sottovoce.privacy.accounting import gaussian_noise
from sottovoce.study.schema import Study
from sottovoce.tasks import AGITATION, Task

_PEOPLE = (0.5, 1, 2, 4, 10)  # times the planned number
_EPSILONS = (1.0, 3.0, 8.0)
_WEAK, _HOPELESS = 0.4, 0.15  # shares of the AUC that there is to gain


@dataclass(frozen=True)
class _Reference:
    name: str
    ceiling: float  # its AUC, pooled and without noise
    difficulty: float


_REFERENCES = {
    "recording": _Reference("acted anger", 0.92, 2.0),
    "person": _Reference("acted low mood", 0.97, 2.6),
}
_PUBLIC_AGITATION = 0.88  # the AUC that the shipped head starts from


def learning_curve(study: Study, task: Task, people: int, noise: float) -> dict[str, Any]:
    """Return JSON data for one task.

    Args:
        people: The declared size of the sites that train it, together.
        noise: The deviation in one value of the whole study's mean gradient, in clip norms.
    """
    reference, privacy = _REFERENCES[task.per], study.privacy
    start = (
        _PUBLIC_AGITATION if task.name == AGITATION.name and ENCODERS[study.model.backbone].weights else 0.5
    )
    ratio = noise * math.sqrt((WIDTH + 1) * len(task.outputs))

    def auc(times: float, epsilon: float) -> float:
        more = (
            gaussian_noise(epsilon, privacy.delta) / gaussian_noise(privacy.epsilon, privacy.delta)
            if ratio
            else 0
        )
        kept = 1 / (1 + (reference.difficulty * ratio * more / times) ** 2)
        return float(ndtr(math.sqrt((1 - kept) * ndtri(start) ** 2 + kept * ndtri(reference.ceiling) ** 2)))

    epsilons = sorted({*_EPSILONS, privacy.epsilon}) if ratio else []
    return {
        "task": task.name,
        "reference": reference.name,
        "start": start,
        "ceiling": reference.ceiling,
        "auc": auc(1, privacy.epsilon),
        "points": [
            {"people": round(people * times), "epsilon": epsilon, "auc": auc(times, epsilon)}
            for times in _PEOPLE
            for epsilon in epsilons
        ],
    }


def learning_warnings(curves: Sequence[dict[str, Any]]) -> list[str]:
    """Name each task that would keep little of what there is to learn."""
    return [
        f"The task {curve['task']} {'is unlikely to learn' if kept < _HOPELESS else 'may learn little'}: "
        f"one as clear as {curve['reference']} would reach an AUC of {curve['auc']:.2f}, where "
        f"{curve['ceiling']:.2f} is possible. Bring more people, raise epsilon, or use secure aggregation."
        for curve in curves
        if (kept := (curve["auc"] - curve["start"]) / (curve["ceiling"] - curve["start"])) < _WEAK
    ]


def curve_text(curve: dict[str, Any]) -> str:
    """Return a curve as a table."""
    epsilons = list(dict.fromkeys(point["epsilon"] for point in curve["points"]))
    lines = [
        f"{curve['task']}: AUC {curve['auc']:.2f} expected, if it is as clear as {curve['reference']} "
        f"({curve['ceiling']:.2f} without noise).",
        f"{'people':>10}" + "".join(f"{f'epsilon {epsilon:g}':>14}" for epsilon in epsilons),
    ]
    for first in range(0, len(curve["points"]), len(epsilons) or 1):
        row = curve["points"][first : first + len(epsilons)]
        lines.append(f"{row[0]['people']:>10,}" + "".join(f"{point['auc']:>14.2f}" for point in row))
    return "\n".join(lines if epsilons else lines[:1])
