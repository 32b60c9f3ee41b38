"""The Python API, which ``docs/reference.md`` describes. Only a pretrained encoder scores with torch."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio.sources import AudioArray, AudioFile
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.models.loading import open_model
from sottovoce.progress import SILENT, ProgressBars
from sottovoce.runtime.recordings import encode_recordings

if TYPE_CHECKING:
    from sottovoce.study.schema import Study

__all__ = ["Run", "Score", "Scorer", "SottovoceError", "load_study", "simulate"]

AnyPath = str | os.PathLike[str]


def load_study(source: AnyPath | Mapping[str, Any] = "default") -> "Study":
    """Check a study, given as a preset's name, a YAML file, or a mapping with that file's keys."""
    from sottovoce import resolver

    return resolver.load_study(source if isinstance(source, Mapping) else os.fspath(source))


@dataclass(frozen=True)
class Run:
    """A finished simulation: ``report.json`` as a dict, and the files that the command would write.

    ``predictions`` has a dict for each row of ``predictions.csv``. They name people.
    """

    report: dict[str, Any]
    _files: dict[str, bytes] = field(repr=False)
    predictions: list[dict[str, Any]] = field(default_factory=list, repr=False)

    def save(self, folder: AnyPath, *, overwrite: bool = False) -> Path:
        """Write what the command would, and return their folder."""
        from sottovoce.evaluation.run_folder import choose_folder, write_run

        return write_run(choose_folder(Path(folder), overwrite=overwrite), self._files, overwrite=overwrite)


def simulate(
    study: "Study",
    corpus: AnyPath | Sequence[AnyPath] = (),
    *,
    labels: AnyPath | None = None,
    dictionary: AnyPath | None = None,
    engine: Literal["local", "ray"] = "local",
    device: Literal["cpu", "cuda", "auto"] = "cpu",
    resume: bool = False,
    attacks: bool = True,
    progress: bool = True,
) -> Run:
    """Do what ``sottovoce simulate`` does. With no corpus it uses synthetic data.

    Args:
        attacks: Train attackers to measure what the model leaks.
        progress: Show long work and the time left on standard error. Warnings go to the report alone.
    """
    from sottovoce.simulations import example
    from sottovoce.simulations import simulate as simulation
    from sottovoce.simulations.engine import choose_engine

    paths = [Path(corpus)] if isinstance(corpus, str | os.PathLike) else [Path(path) for path in corpus]
    chosen = choose_engine(engine, device, ())
    table = Path(labels) if labels else None
    mapping = Path(dictionary) if dictionary else None
    with (
        ProgressBars() if progress else nullcontext(SILENT) as shown,
        example.corpora(paths, study, shown, labels=table, dictionary=mapping) as cohorts,
    ):
        outcome = simulation.simulate(
            study, cohorts, progress=shown, attacks=attacks, engine=chosen, resume=resume
        )
    return Run(outcome.report, outcome.files(), [row.as_row() for row in outcome.predictions])


@dataclass(frozen=True, eq=False)
class Score:
    """One recording's result. A score is ``None`` without speech, or if the model has no such head.

    ``scores`` has every task's, by the name of its column in ``sottovoce score``. ``starts``, in seconds, and
    ``codes`` have a row for each window.
    """

    agitation: float | None  # 0 to 4
    depression: float | None  # a probability
    starts: NDArray[np.floating]  # each window's, in seconds
    codes: NDArray[np.int8]  # (windows, 32), from -8 to 7
    scores: Mapping[str, float | None] = field(default_factory=dict)  # every task's, as `score` heads them


class Scorer:
    """A ``model.sottovoce``, run as a device runs it. Use each from one thread at a time.

    ``privacy`` is the bundle's privacy statement.
    """

    def __init__(self, model: AnyPath) -> None:
        bundle = open_model(Path(model))
        self._scorer = bundle.scorer
        self.privacy: dict[str, Any] = bundle.privacy

    def score(
        self, audio: AnyPath | NDArray[np.number], rate: int | None = None, *, progress: bool = True
    ) -> Score:
        """Score the speech in an audio file, or in an array of samples. The feature cache is only read.

        Args:
            audio: A path, or integers or floats at any scale, as (samples,) or with an axis of channels.
            rate: An array's samples a second, from 2,000 to 768,000. A file states its own.
            progress: Show the time left on standard error, for a long recording.
        """
        path = audio if isinstance(audio, str | os.PathLike) else None
        try:
            if path is not None and rate is not None:
                raise SottovoceError("a file states its own rate. Give a rate only with an array.")
            source = AudioArray(np.asarray(audio), rate) if path is None else AudioFile(Path(path))
            with ProgressBars() if progress else nullcontext(SILENT) as shown:
                [encoded] = encode_recordings(self._scorer, [source], shown)
            if isinstance(encoded, UnusableAudioError):
                raise encoded
            scored = encoded.scored_by(self._scorer)
        except SottovoceError as error:
            raise SottovoceError(f"{'The array' if path is None else path}: {error}") from error
        scores = {name: scored.scores.get(name) for name in self._scorer.settings.outputs}
        return Score(scores.get("agitation"), scores.get("depression"), scored.starts, scored.codes, scores)
