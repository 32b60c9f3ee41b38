"""From a recording's features to its scores, by one model or a vote among several."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio.features import Features
from sottovoce.audio.frontend import Floats, FrontEnd
from sottovoce.audio.sources import Source
from sottovoce.audio.windows import cut, levelled, window_starts
from sottovoce.runtime.heads import HeadOutputs, Heads, HeadSettings
from sottovoce.tasks import Numbers, Task

_WINDOWS_AT_ONCE = 64


@dataclass(frozen=True)
class EnsembleMember:
    """One trained model: (windows, frames, columns) to embeddings, then its heads."""

    encode: Callable[[Floats], Floats]
    heads: Heads


@dataclass(frozen=True, eq=False)
class Scored:
    """One recording's result. Scores go by the names of the tasks' outputs. Without speech there are none."""

    starts: NDArray[np.floating]  # seconds
    codes: NDArray[np.int8]  # the first member's
    window_scores: dict[str, Floats]
    votes: dict[str, list[float]]  # a score from each member
    scores: dict[str, float]


class Scorer:
    """Scores recordings exactly as a device would.

    A model that does not hear log-mels gives ``level``, and ``rows`` to make its input from audio.
    """

    def __init__(
        self,
        members: Sequence[EnsembleMember],
        front_end: FrontEnd,
        settings: HeadSettings,
        level: Callable[[Floats], Floats] | None = None,
        rows: Callable[[Source, NDArray[np.bool_]], Floats] | None = None,
    ) -> None:
        self.members = tuple(members)
        self.front_end = front_end
        self.settings = settings
        self._level = level or (lambda windows: levelled(windows, front_end))
        self._rows = rows

    def frames(self, source: Source, features: Features) -> Floats:
        """Return what ``score`` and ``embed`` take for a recording that has these features."""
        return self._rows(source, features.voiced) if self._rows else features.frames

    def score(self, frames: Floats, voiced: NDArray[np.bool_], embeddings: Floats | None = None) -> Scored:
        """Score the speech in one recording. ``embeddings`` are what ``embed`` would give, if known."""
        starts = window_starts(voiced, self.front_end)
        if not len(starts):
            return Scored(np.empty(0), np.empty((0, 0), np.int8), {}, {}, {})
        readings = self.read(self.embed(frames, starts) if embeddings is None else embeddings)
        each = {name: np.array([r.scores[name] for r in readings]) for name in readings[0].scores}
        votes = self.votes(each)
        return Scored(
            starts=starts * self.front_end.hop_seconds,
            codes=readings[0].codes,
            window_scores=self._by_task(each, lambda task, scores: task.calibrated(scores.mean(axis=0))),
            votes={name: scores.tolist() for name, scores in votes.items()},
            scores=self.verdict(votes),
        )

    def votes(self, window_scores: Mapping[str, Numbers]) -> dict[str, Numbers]:
        """Join each output's (members, windows) scores into one a member, before any calibration."""
        return self._by_task(window_scores, lambda task, scores: self._joined(task, scores.swapaxes(0, 1)))

    def verdict(self, votes: Mapping[str, Numbers]) -> dict[str, float]:
        """Join the members' scores for one recording, and calibrate them. A lone member is no ensemble."""

        def joined(task: Task, scores: Numbers) -> Numbers:
            return task.calibrated(scores[0] if len(scores) == 1 else self._joined(task, scores))

        return {name: float(score) for name, score in self._by_task(votes, joined).items()}

    def embed(self, frames: Floats, starts: NDArray[np.int64]) -> Floats:
        """Return the encoders' outputs for at least one window, as (members, windows, 128)."""
        embeddings = []
        for first in range(0, len(starts), _WINDOWS_AT_ONCE):
            some = starts[first : first + _WINDOWS_AT_ONCE]
            windows = self._level(cut(frames, some, self.front_end.window_frames))
            embeddings.append([member.encode(windows) for member in self.members])
        return np.concatenate(embeddings, axis=1)

    def read(self, embeddings: Floats) -> list[HeadOutputs]:
        """Return what each member's heads make of its own encoder's outputs."""
        return [member.heads.read(rows) for member, rows in zip(self.members, embeddings, strict=True)]

    def _joined(self, task: Task, scores: Numbers) -> Numbers:
        return scores.mean(axis=0) if self.settings.voting == "mean" else task.majority(scores)

    def _by_task(
        self, scores: Mapping[str, Numbers], change: Callable[[Task, Numbers], Numbers]
    ) -> dict[str, Any]:
        """Apply a function to each task's outputs, stacked along a last axis."""
        changed: dict[str, Any] = {}
        for task in self.settings.task_list:
            together = change(task, np.stack([scores[name] for name in task.outputs], axis=-1))
            changed |= zip(task.outputs, np.moveaxis(together, -1, 0), strict=True)
        return changed
