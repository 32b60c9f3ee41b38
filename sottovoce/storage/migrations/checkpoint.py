"""Checkpoints of versions 1 and 2, which counted stages apart from histograms and kept each site's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def upgrade_checkpoint(
    facts: Mapping[str, Any],
    arrays: Arrays,
    stage_rounds: Sequence[int],
    noise: Mapping[str, float],
    is_masked: bool,
) -> tuple[dict[str, Any], Arrays]:
    """Return a checkpoint's facts and arrays as version 3 has them.

    Args:
        stage_rounds: The rounds of each of the study's stage runs.
        noise: The noise multiplier of each of its releases, by name.
        is_masked: Its sites share the noise.
    """
    stage = facts["leg"]
    steps_done = {f"stage {number}": rounds for number, rounds in enumerate(stage_rounds[:stage])}
    if stage < len(stage_rounds):
        steps_done[f"stage {stage}"] = facts["round"]
    # Version 1 has no checksum, and a round that reads too low would be trained again unaccounted.
    rounds_done = sum(steps_done.values())
    if max(facts["used"].values(), default=0) > rounds_done:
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
    kept |= {"steps_done": steps_done, "replied": replied, "roster": facts.get("roster", {})}
    # These versions did not say whether the next round had been asked for. It nearly always had.
    is_training = stage < len(stage_rounds)
    kept["is_open"] = is_training and (bool(kept["roster"]) or not is_masked)
    kept["roster"] = kept["roster"] if is_training else {}
    lost = rounds_lost(rounds_done, facts["used"], is_masked)
    kept["lost"] = {f"stage {min(stage, len(stage_rounds) - 1)}": lost} if lost else {}
    return kept, upgraded


def rounds_lost(rounds_done: int, used: Mapping[str, int], is_masked: bool) -> int:
    """Return how many masked rounds gave no sum, which these versions did not count.

    It is exact if some site was in every round that gave one, and otherwise too high.
    """
    return rounds_done - max(used.values(), default=0) if is_masked else 0


def _plain_histogram(task: str, counts: np.ndarray) -> tuple[str, np.ndarray, np.ndarray]:
    """Return the name, counts and design of an evaluation that had one table, whose bands did not overlap."""
    no_edges_or_overlap = [0.0] * 10
    if counts.shape == (2, 10):
        return f"{task}/all", counts[None], np.array([*no_edges_or_overlap, 1, 0, 0, 0])
    return f"{task}/confusion", counts, np.array([*no_edges_or_overlap, 0, 0, 0, 1])
