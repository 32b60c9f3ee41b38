"""What a comparison would cost real patients, for whom every run adds up."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sottovoce.compare.file import Variant
from sottovoce.privacy.accounting import Release, epsilon_of
from sottovoce.strategies.plan import releases_of
from sottovoce.study.schema import Study


def is_private(study: Study | None) -> bool:
    """Say whether one run of this study has a DP guarantee. A baseline has none."""
    return study is not None and math.isfinite(study.privacy.epsilon) and study.seed is None


def cost_of(variants: Sequence[Variant], runs_each: int) -> dict[str, Any]:
    """Return the cost to someone who trains in ``runs_each`` runs of every variant.

    ``epsilon`` is for the variants with DP alone. Any other variant makes the whole cost unbounded.
    """
    studies = [variant.study for variant in variants if variant.study and is_private(variant.study)]
    steps: Counter[Release] = Counter()
    for study in studies:
        for release in releases_of(study):
            repeats = runs_each * study.privacy.max_sites_per_participant
            steps[replace(release, steps=1)] += release.steps * repeats
    delta = min((study.privacy.delta for study in studies), default=None)
    epsilon = epsilon_of([replace(kind, steps=n) for kind, n in steps.items()], delta) if delta else None
    cost = {
        "epsilon": epsilon,
        "delta": delta,
        "private_runs": len(studies) * runs_each,
        "runs_without_dp": (len(variants) - len(studies)) * runs_each,
    }
    return cost | {"summary": _summary(cost)}


def _summary(cost: dict[str, Any]) -> str:
    parts = []
    if cost["private_runs"]:
        parts.append(
            f"the runs with DP would cost epsilon {math.ceil(cost['epsilon'] * 10) / 10:g} together, "
            f"at delta {cost['delta']:g} (one person is in {cost['private_runs']} of them)"
        )
    if cost["runs_without_dp"]:
        parts.append("the runs without DP would make the cost unbounded")
    return (
        f"On real patients, {', and '.join(parts)}. The exact figures of the table have no guarantee at all. "
        "Compare on public or synthetic data."
    )
