"""Scoring one recording at a time, as a device does."""

import io
import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sottovoce.api.frames import AnyPath
from sottovoce.api.results import Run
from sottovoce.audio.sources import AudioArray, AudioFile
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.models.loading import open_model, open_pretrained
from sottovoce.progress import SILENT, ProgressBars
from sottovoce.runtime.bundle import MODEL, Bundle, read_bundle
from sottovoce.runtime.recordings import encode_recordings
from sottovoce.scoring import unlike_training


@dataclass(frozen=True, eq=False)
class Score:
    """One recording's result. ``score["disorder"]`` and ``score.disorder`` give a task's score.

    For a task of classes, they give a dict with each class's probability. Without speech, every score and
    decision is ``None``.

    Attributes:
        agitation: From 0 to 4, or ``None`` if the model has no such task.
        depression: A probability, or ``None`` if the model has no such task.
        starts: The start of each window, in seconds.
        codes: Each window's state code, as (windows, 32) values from -8 to 7.
        scores: Every score, by the name of its column in ``sottovoce score``.
        decisions: For each task, whether the score is above its threshold, or the likeliest class. It is
            ``None`` for a binary task that has no threshold.
        unlike_training: Whether the recording is unlike the training data, so that its scores mean nothing.
    """

    agitation: float | None
    depression: float | None
    starts: NDArray[np.floating] = field(repr=False)
    codes: NDArray[np.int8] = field(repr=False)
    scores: Mapping[str, float | None] = field(default_factory=dict)
    decisions: Mapping[str, bool | str | None] = field(default_factory=dict)
    unlike_training: bool | None = None

    def __getitem__(self, name: str) -> Any:
        if name in self.scores:
            return self.scores[name]
        if name not in self.decisions:
            raise KeyError(f"The model has no task {name}. Its tasks are: {', '.join(self.decisions)}.")
        prefix = f"{name}."
        return {key.removeprefix(prefix): one for key, one in self.scores.items() if key.startswith(prefix)}

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("decisions", ()):  # unpickling asks before there are any
            raise AttributeError(f"A Score has no attribute {name}, and the model has no such task.")
        return self[name]


class Scorer:
    """Runs a ``model.sottovoce``, or a ``Run``'s model, as a device does. Use each from one thread at a time.

    Attributes:
        privacy: The bundle's privacy statement.
        thresholds: For each task, the score above which a case is called positive. It is ``None`` for a task
            of classes, and for a binary task that was not calibrated, such as when the noise swamped that.
    """

    def __init__(self, model: AnyPath | Run) -> None:
        self._bundle = bundle_of(model)
        self._tasks = self._bundle.scorer.settings.task_list
        self.privacy: dict[str, Any] = self._bundle.privacy
        self.thresholds = {task.name: task.threshold if task.has_threshold else None for task in self._tasks}

    def score(
        self, audio: AnyPath | NDArray[np.number], rate: int | None = None, *, progress: bool = True
    ) -> Score:
        """Score the speech in an audio file, or in an array of samples. The feature cache is only read.

        Input that is unlike the training data also gives a ``UserWarning``.

        Args:
            audio: A path, or integers or floats at any scale, as (samples,) or with an axis of channels.
            rate: An array's samples a second, from 2,000 to 768,000. A file states its own.
            progress: Show the time left on standard error, for a long recording.
        """
        scorer = self._bundle.scorer
        path = audio if isinstance(audio, str | os.PathLike) else None
        name = "The array" if path is None else path
        try:
            if path is not None and rate is not None:
                raise SottovoceError("a file states its own rate. Give a rate only with an array.")
            source = AudioArray(np.asarray(audio), rate) if path is None else AudioFile(Path(path))
            with ProgressBars() if progress else nullcontext(SILENT) as shown:
                [encoded] = encode_recordings(scorer, [source], shown)
            if isinstance(encoded, UnusableAudioError):
                raise encoded
            scored = encoded.scored_by(scorer)
        except SottovoceError as error:
            raise SottovoceError(f"{name}: {error}") from error
        warning = unlike_training(self._bundle, encoded)
        if warning:
            warnings.warn(f"{name}: {warning}", stacklevel=2)
        found = scored.scores
        return Score(
            agitation=found.get("agitation"),
            depression=found.get("depression"),
            starts=scored.starts,
            codes=scored.codes,
            scores={output: found.get(output) for output in scorer.settings.outputs},
            decisions={task.name: task.decision(found) if found else None for task in self._tasks},
            unlike_training=warning is not None if found else None,
        )


def bundle_of(model: AnyPath | Run) -> Bundle:
    """Open a model's file, or the model that a simulation made."""
    if not isinstance(model, Run):
        return open_model(Path(model))
    if MODEL not in model._files:
        raise SottovoceError(
            "This run has no model: it is an evaluation, or its backbone cannot be stored. "
            "Give a model.sottovoce file."
        )
    return read_bundle(io.BytesIO(model._files[MODEL]), "The run's model", open_pretrained)
