"""The commands as functions. Each calls the code that its command calls, and imports it only then."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal

from sottovoce.api.frames import AnyPath, Arguments, PathOrFrame, PathsOrFrames, as_frame
from sottovoce.api.results import Comparison, Run
from sottovoce.api.scorer import bundle_of
from sottovoce.audio.channels import parse_channel
from sottovoce.errors import SottovoceError
from sottovoce.progress import SILENT, Progress, ProgressBars, Recorder
from sottovoce.scoring import Rows, Scoring, named_audio, participants_of

if TYPE_CHECKING:
    from pandas import DataFrame

    from sottovoce.study.schema import Study

_WARNINGS_AT_EACH_END = 4


def load_study(source: AnyPath | Mapping[str, Any] = "default") -> "Study":
    """Check a study, given as a preset's name, a YAML file, or a mapping with that file's keys."""
    from sottovoce import resolver

    return resolver.load_study(source if isinstance(source, Mapping) else os.fspath(source))


def simulate(
    study: "Study | AnyPath | Mapping[str, Any]",
    corpus: PathsOrFrames = (),
    *,
    folds: int | Literal["site"] | None = None,
    private_report: bool = False,
    labels: "PathOrFrame | None" = None,
    dictionary: AnyPath | None = None,
    audio_folder: AnyPath | None = None,
    time_corrections: bool = True,
    retrain_baselines: bool = False,
    engine: Literal["local", "ray"] = "local",
    device: Literal["cpu", "cuda", "auto"] = "cpu",
    resume: bool = False,
    attacks: bool = True,
    progress: bool = True,
) -> Run:
    """Do what ``sottovoce simulate`` does. Arguments that are not listed here are that command's options.

    Args:
        study: What ``load_study`` returned, or anything that it takes.
        corpus: A folder, a manifest or a DataFrame, or a list with a silo each. By default, synthetic data.
        labels: A table of labels, as a file or a DataFrame.
        audio_folder: Where a DataFrame's relative paths start. By default, the working directory.
        progress: Show long work and the time left on standard error. Warnings go to the report alone.
    """
    from sottovoce.simulations import example
    from sottovoce.simulations import simulate as job
    from sottovoce.simulations.engine import choose_engine
    from sottovoce.simulations.folds import checked_folds
    from sottovoce.study.schema import Study

    settings = study if isinstance(study, Study) else load_study(study)
    options = {
        "folds": None if folds is None else checked_folds(folds),
        "private_report": private_report,
        "retrain_baselines": retrain_baselines,
        "engine": choose_engine(engine, device, ()),
        "resume": resume,
        "attacks": attacks,
    }
    given = Arguments(audio_folder)
    paths = given.paths(corpus, "corpus")
    reading = _reading_options(given, labels, dictionary, time_corrections)
    with (
        given.readable(),
        _bars(progress) as shown,
        example.corpora(paths, settings, shown, **reading) as cohorts,
    ):
        outcome = job.simulate(settings, cohorts, progress=shown, **options)
    return Run(outcome.report, outcome.files(), [row.as_row() for row in outcome.predictions])


def evaluate(
    model: AnyPath | Run,
    corpus: PathsOrFrames,
    *,
    trained_on: PathsOrFrames = (),
    labels: "PathOrFrame | None" = None,
    dictionary: AnyPath | None = None,
    audio_folder: AnyPath | None = None,
    time_corrections: bool = True,
    official_split: bool = False,
    conditions: bool = True,
    snr: Sequence[float] = (),
    noise: AnyPath | Sequence[AnyPath] = (),
    attacks: bool = True,
    progress: bool = True,
) -> Run:
    """Do what ``sottovoce evaluate`` does, for a model's file or a simulation's ``Run``.

    The other arguments are that command's options, or are as for ``simulate``.
    """
    from sottovoce.evaluation.conditions import chosen_conditions
    from sottovoce.evaluation.evaluate import evaluate_corpora
    from sottovoce.evaluation.report import evaluation_files

    bundle = bundle_of(model)
    given = Arguments(audio_folder)
    harder = chosen_conditions(snr, given.paths(noise, "noise")) if conditions else None
    tested = given.paths(corpus, "corpus")
    if not tested:
        raise SottovoceError("corpus: is empty. Give a folder, a manifest or a DataFrame.")
    known = given.paths(trained_on, "trained_on")
    reading = _reading_options(given, labels, dictionary, time_corrections)
    with given.readable(), _bars(progress) as shown:
        report, predictions = evaluate_corpora(
            bundle,
            tested,
            trained_on=known,
            use_official_split=official_split,
            conditions=harder,
            attacks=attacks,
            progress=shown,
            **reading,
        )
    return Run(report, evaluation_files(report, predictions), [row.as_row() for row in predictions])


def compare(
    comparison: AnyPath | Mapping[str, Any],
    corpus: PathsOrFrames = (),
    *,
    study: "Study | AnyPath | Mapping[str, Any] | None" = None,
    sites: int | None = None,
    epsilon: float | None = None,
    folds: int | None = None,
    split: Literal["people", "official", "visits"] | None = None,
    task: str | None = None,
    labels: "PathOrFrame | None" = None,
    dictionary: AnyPath | None = None,
    audio_folder: AnyPath | None = None,
    time_corrections: bool = True,
    progress: bool = True,
) -> Comparison:
    """Do what ``sottovoce compare`` does. Unlike the command, it cannot go on after it has been stopped.

    The other arguments are that command's options, or are as for ``simulate``.

    Args:
        comparison: A preset's name, a YAML file, or a mapping with that file's keys.
    """
    from sottovoce.compare.file import load_comparison
    from sottovoce.compare.store import RunStore
    from sottovoce.compare.sweep import Sweep
    from sottovoce.compare.table import files_of
    from sottovoce.simulations import example
    from sottovoce.study.schema import Study

    source = comparison if isinstance(comparison, Mapping) else os.fspath(comparison)
    base = study if study is None or isinstance(study, Study | Mapping) else os.fspath(study)
    flags = {"sites": sites, "epsilon": epsilon, "folds": folds, "split": split, "task": task}
    checked = load_comparison(source, flags, base)
    given = Arguments(audio_folder)
    paths = given.paths(corpus, "corpus")
    reading = _reading_options(given, labels, dictionary, time_corrections)
    with (
        given.readable(),
        _bars(progress) as shown,
        example.corpora(paths, checked.base, shown, **reading) as cohorts,
        TemporaryDirectory(prefix="sottovoce-") as scratch,
    ):
        store = RunStore(Path(scratch))
        store.open()
        report = Sweep(checked, cohorts, shown).run(store, "")
    return Comparison(report, files_of(report))


def score(
    model: AnyPath | Run,
    audio: PathsOrFrames,
    *,
    by: Literal["recording", "participant", "window"] = "recording",
    channel: str | int = "",
    dictionary: AnyPath | None = None,
    audio_folder: AnyPath | None = None,
    cache: bool = False,
    progress: bool = True,
) -> "DataFrame":
    """Return what ``sottovoce score`` prints, as a DataFrame. An empty cell is NaN.

    What the command says on standard error becomes one ``UserWarning``, and is listed in full in the
    DataFrame's ``attrs["warnings"]``.

    Args:
        model: A ``model.sottovoce`` file, or a simulation's ``Run``.
        audio: Audio files, folders, manifests or DataFrames.
        by: What a row is for.
    """
    given = Arguments(audio_folder)
    names = given.names(audio, "audio")
    named_dictionary = Path(dictionary) if dictionary else None
    tables: dict[str, Callable[[Scoring], Rows]] = {
        "recording": Scoring.by_recording,
        "participant": lambda scoring: scoring.by_participant(participants_of(names, named_dictionary)),
        "window": Scoring.by_window,
    }
    if by not in tables:
        raise SottovoceError(f"by: is {by}. Give one of: {', '.join(tables)}.")
    with given.readable():
        return _frame_of(tables[by], model, names, channel, named_dictionary, cache, progress)


def embed(
    model: AnyPath | Run,
    audio: PathsOrFrames,
    *,
    code: bool = False,
    channel: str | int = "",
    dictionary: AnyPath | None = None,
    audio_folder: AnyPath | None = None,
    cache: bool = False,
    progress: bool = True,
) -> "DataFrame":
    """Return what ``sottovoce embed`` prints, as a DataFrame. The arguments are as for ``score``.

    Embeddings identify people, and no privacy guarantee covers them.

    Args:
        code: Return the mean state code instead.
    """
    given = Arguments(audio_folder)
    names = given.names(audio, "audio")
    named_dictionary = Path(dictionary) if dictionary else None
    table = Scoring.codes if code else Scoring.embeddings
    with given.readable():
        return _frame_of(table, model, names, channel, named_dictionary, cache, progress)


class _Messages(Recorder):
    """Keeps the notes too, since they say which recordings were skipped."""

    def note(self, text: str) -> None:
        """Keep it with the warnings."""
        self.warn(text)


def _frame_of(
    table: Callable[[Scoring], Rows],
    model: AnyPath | Run,
    names: Sequence[str],
    channel: str | int,
    dictionary: Path | None,
    cache: bool,
    progress: bool,
) -> "DataFrame":
    if not names:
        raise SottovoceError("audio: is empty. Give audio files, folders, manifests or DataFrames.")
    bundle = bundle_of(model)
    with _bars(progress) as shown:
        messages = _Messages(shown)
        try:
            recordings = named_audio(names, parse_channel(str(channel)), dictionary, messages)
            frame = as_frame(*table(Scoring(bundle, recordings, messages, keep=cache)))
        finally:
            if messages.warnings:
                warnings.warn(_shortened(messages.warnings), stacklevel=3)
    frame.attrs["warnings"] = messages.warnings
    return frame


def _shortened(lines: list[str]) -> str:
    """Join the first lines, which are about the model, and the last, which are totals."""
    left_out = len(lines) - 2 * _WARNINGS_AT_EACH_END
    if left_out > 1:
        gap = f'({left_out:,} more are in the DataFrame\'s attrs["warnings"].)'
        lines = [*lines[:_WARNINGS_AT_EACH_END], gap, *lines[-_WARNINGS_AT_EACH_END:]]
    return "\n".join(lines)


def _reading_options(
    given: Arguments, labels: "PathOrFrame | None", dictionary: AnyPath | None, time_corrections: bool
) -> dict[str, Any]:
    return {
        "labels": given.optional_path(labels, "labels"),
        "dictionary": Path(dictionary) if dictionary else None,
        "time_corrections": time_corrections,
    }


def _bars(is_shown: bool) -> AbstractContextManager[Progress]:
    return ProgressBars() if is_shown else nullcontext(SILENT)
