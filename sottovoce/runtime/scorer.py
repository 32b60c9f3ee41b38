"""From a recording's features to its scores, by one model or a vote among several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio.frontend import Floats, FrontEnd
from sottovoce.audio.windows import cut, levelled, window_starts
from sottovoce.runtime.heads import Heads, HeadSettings, Reading

_WINDOWS_AT_ONCE = 64


@dataclass(frozen=True)
class EnsembleMember:
    """One trained model: (windows, frames, columns) to embeddings, then its heads."""

    encode: Callable[[Floats], Floats]
    heads: Heads


@dataclass(frozen=True, eq=False)
class Scored:
    """One recording's result. Without speech it has no windows and no scores."""

    starts: NDArray[np.floating]  # seconds
    codes: NDArray[np.int8]  # the first member's
    window_scores: dict[str, Floats]
    votes: dict[str, list[float]]  # a score from each member
    scores: dict[str, float]


def combined(scores: NDArray[np.floating], task: str, rule: str) -> NDArray[np.floating]:
    """Join scores along the first axis: by their mean, or for a majority by the share that say depressed.

    A share above one half is a majority. Agitation is a degree, so its majority is the median.
    """
    if rule == "mean":
        return scores.mean(axis=0)
    return (scores > 0.5).mean(axis=0) if task == "depression" else np.median(scores, axis=0)


class Scorer:
    """Scores recordings exactly as a device would."""

    def __init__(
        self,
        members: Sequence[EnsembleMember],
        front_end: FrontEnd,
        settings: HeadSettings,
        level: Callable[[Floats], Floats] | None = None,
    ) -> None:
        self.members = tuple(members)
        self.front_end = front_end
        self.settings = settings
        self._level = level or (lambda windows: levelled(windows, front_end))

    def score(self, frames: Floats, voiced: NDArray[np.bool_]) -> Scored:
        """Score the speech in one recording."""
        starts = window_starts(voiced, self.front_end)
        if not len(starts):
            return Scored(np.empty(0), np.empty((0, 0), np.int8), {}, {}, {})
        readings, rule = self.read(self.embed(frames, starts)), self.settings.voting
        each = {task: np.array([r.scores[task] for r in readings]) for task in self.settings.tasks}
        votes = {task: combined(scores.T, task, rule) for task, scores in each.items()}
        return Scored(
            starts=starts * self.front_end.hop_seconds,
            codes=readings[0].codes,
            window_scores={task: scores.mean(axis=0) for task, scores in each.items()},
            votes={task: scores.tolist() for task, scores in votes.items()},
            scores={task: verdict(scores, task, rule) for task, scores in votes.items()},
        )

    def embed(self, frames: Floats, starts: NDArray[np.int64]) -> Floats:
        """Return the encoders' outputs for at least one window, as (members, windows, 128)."""
        embeddings = []
        for first in range(0, len(starts), _WINDOWS_AT_ONCE):
            some = starts[first : first + _WINDOWS_AT_ONCE]
            windows = self._level(cut(frames, some, self.front_end.window_frames))
            embeddings.append([member.encode(windows) for member in self.members])
        return np.concatenate(embeddings, axis=1)

    def read(self, embeddings: Floats) -> list[Reading]:
        """Return what each member's heads make of its own encoder's outputs."""
        return [member.heads.read(rows) for member, rows in zip(self.members, embeddings, strict=True)]


def verdict(votes: NDArray[np.floating], task: str, rule: str) -> float:
    """Join the members' scores for one recording. A lone member's score stands as it is."""
    return float(votes[0] if len(votes) == 1 else combined(votes, task, rule))
