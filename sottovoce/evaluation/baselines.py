"""What a model has to beat: a loudness meter and a constant, fitted without DP on the training people."""

import numpy as np

from sottovoce.audio.features import Features
from sottovoce.evaluation.metrics import Cases, Numbers
from sottovoce.tasks import TASK_RANGES


def loudness_db(features: Features) -> float:
    """Return the mean power of a recording's speech, as the microphone gave it."""
    speech = features.frames[features.voiced].astype(np.float64)
    return float(10 * np.log10((10 ** (speech / 10)).sum(axis=1).mean()))


def baseline_scores(training: Cases, training_db: Numbers, held_out_db: Numbers) -> dict[str, Numbers]:
    """Return each baseline's score for each held-out recording, given each recording's loudness."""
    mean, levels = training.truth.mean(), training.pooled(training_db)
    centred = levels - levels.mean()
    slope = centred @ training.truth / max(centred @ centred, 1e-9)
    line = mean + slope * (held_out_db - levels.mean())
    return {"loudness": line, "constant": np.full(len(line), mean)}


def within_scale(task: str, scores: Numbers) -> Numbers:
    """Clip scores to the task's scale, but for a trace of their slope, so that their ranking is kept."""
    inside = scores.clip(0, TASK_RANGES[task])
    return inside + (scores - inside) * 1e-4
