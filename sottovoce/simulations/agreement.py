"""How closely an exported model follows the torch model that it was made from."""

import numpy as np
import torch

from sottovoce.evaluation.listening import Listener
from sottovoce.models.voice import VoiceModel
from sottovoce.privacy.cores import cores_shared_out
from sottovoce.runtime.scorer import Scorer

_RECORDINGS, _WINDOWS = 150, 8  # the windows are of each recording


def correlation_with_torch(model: VoiceModel, scorer: Scorer, listener: Listener) -> float | None:
    """Compare the first voter's window scores with the torch model's, and return the worst task's figure."""
    voter, rows = scorer.voters[0], np.random.default_rng(0).permutation(listener.everyone)[:_RECORDINGS]
    heard = [next(listener.windows(row))[:_WINDOWS].copy() for row in rows]
    pairs: dict[str, list[np.ndarray]] = {task: [] for task in scorer.settings.tasks}
    with cores_shared_out(2) as spread:
        for windows, scores in zip(heard, spread(model, map(torch.from_numpy, heard)), strict=True):
            found = voter.heads.read(voter.encode(windows)).scores
            for task, expected in scores.items():
                pairs[task].append(np.stack([found[task], expected.numpy()]))
    joined = [np.concatenate(parts, axis=1) for parts in pairs.values() if parts]
    return min(
        (float(np.corrcoef(pair)[0, 1]) for pair in joined if np.ptp(pair, axis=1).all()), default=None
    )
