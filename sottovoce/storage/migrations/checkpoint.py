"""Checkpoints of versions 1 and 2, which counted stages apart from histograms and kept each site's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def upgrade_checkpoint(
    facts: Mapping[str, Any], arrays: Arrays, stage_rounds: Sequence[int], noise: Mapping[str, float]
) -> tuple[dict[str, Any], Arrays]:
    """Return a checkpoint's facts and arrays as version 3 has them.

    Args:
        stage_rounds: The rounds of each of the study's stage runs.
        noise: The noise multiplier of each of its releases, by name.
    """
    stage = facts["leg"]
    steps_done = {f"stage {number}": rounds for number, rounds in enumerate(stage_rounds[:stage])}
    if stage < len(stage_rounds):
        steps_done[f"stage {stage}"] = facts["round"]
    # Version 1 has no checksum, and a round that reads too low would be trained again unaccounted.
    if max(facts["used"].values(), default=0) > sum(steps_done.values()):
        raise ValueError("more replies than rounds")
    replied = {f"stage {number}": sorted(facts["used"]) for number in facts["heard"]}
    tasks_at = {card["name"]: card["tasks"] for card in facts["cards"]}
    upgraded: Arrays = {}
    for key, value in arrays.items():
        kind, name = key.split(":", 1)
        if kind == "finished":
            upgraded[f"weights:{name}"] = value
        elif kind == "optimizer" and stage < len(stage_rounds):
            upgraded[f"stage {stage}:{name}"] = value
        elif kind == "histograms":
            purpose, task, site = name.split("/", 2)
            steps_done[purpose] = 1
            replied[purpose] = sorted({*replied.get(purpose, ()), site})
            table, counts = task, value.astype(np.float64)
            if purpose == "evaluation":
                table, counts, upgraded[f"evaluation:design/{task}"] = _plain_histogram(task, counts)
            total = f"{purpose}:total/{table}"
            upgraded[total] = upgraded.get(total, 0) + counts
            deviation = f"{purpose}:noise/{table}"
            own_noise = noise[purpose] * math.sqrt(len(tasks_at[site]))
            upgraded[deviation] = np.hypot(upgraded.get(deviation, 0.0), own_noise)
    kept = {name: facts[name] for name in ("study", "tasks", "cards", "used")}
    return kept | {"steps_done": steps_done, "replied": replied, "roster": facts.get("roster", {})}, upgraded


def _plain_histogram(task: str, counts: np.ndarray) -> tuple[str, np.ndarray, np.ndarray]:
    """Return the name, counts and design of an evaluation that had one table, whose bands did not overlap."""
    no_edges_or_overlap = [0.0] * 10
    if counts.shape == (2, 10):
        return f"{task}/all", counts[None], np.array([*no_edges_or_overlap, 1, 0, 0, 0])
    return f"{task}/confusion", counts, np.array([*no_edges_or_overlap, 0, 0, 0, 1])
