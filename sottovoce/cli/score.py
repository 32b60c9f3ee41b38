"""``sottovoce score``."""

import csv
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.errors import SottovoceError, UnusableAudioError

if TYPE_CHECKING:
    from sottovoce.audio.sources import AudioFile
    from sottovoce.runtime.bundle import Bundle
    from sottovoce.runtime.scorer import Scored

_RELEASED = ("agitation", "depression")  # always columns, whichever tasks a model has


def score(
    model: Annotated[Path, typer.Argument(help="A model.sottovoce file.")],
    audio: Annotated[list[str], typer.Argument(help="Audio files, folders or a manifest.")],
    windows: Annotated[
        bool, typer.Option("--windows", help="A row for each window, with its state code.")
    ] = False,
) -> None:
    """Score recordings with a trained model, as CSV."""
    from sottovoce.audio.decode import SILENT_AUDIO
    from sottovoce.audio.features import extract_many
    from sottovoce.runtime.bundle import load_bundle

    bundle = load_bundle(model)
    items, skipped = [item for name in audio for item in _items(name)], 0
    rows = csv.writer(sys.stdout, lineterminator="\n")
    outputs = [name for name in bundle.scorer.settings.outputs if name not in _RELEASED]
    rows.writerow(
        ["path", "start" if windows else "speech_seconds", *_RELEASED, *["code"] * windows, *outputs]
    )
    with ConsoleProgress(bars=not sys.stdout.isatty()) as progress:
        for warning in model_warnings(bundle):
            progress.warn(warning)
        results = extract_many([source for _, source in items], bundle.scorer.front_end, progress)
        for (name, _), features in zip(items, results, strict=True):
            if isinstance(features, UnusableAudioError):
                silent = str(features) == SILENT_AUDIO  # a true answer: there is no speech in it
                skipped += not silent
                progress.note(f"{'No speech in' if silent else 'Skipped'} {name}: {features}")
                rows.writerows([] if windows else [[name, "0.00" if silent else "", *_cells({}, outputs)]])
                continue
            scored = bundle.scorer.score(features.frames, features.voiced)
            seconds = features.speech_seconds if scored.scores else 0
            rows.writerows(
                _window_rows(name, scored, outputs)
                if windows
                else [[name, f"{seconds:.2f}", *_cells(scored.scores, outputs)]]
            )
        if skipped == len(items):
            raise SottovoceError("No recording could be read. Cure the faults above, and run again.")
        if skipped:
            progress.warn(f"Skipped {skipped} of {len(items)} recordings.")


def model_warnings(bundle: "Bundle") -> Iterator[str]:
    """Yield what anyone who uses a model should know of it."""
    if bundle.about.get("synthetic"):
        yield "This model was trained on synthetic data. Its scores say nothing about people."
    if not bundle.privacy.get("guarantee"):
        yield "This model has no DP guarantee."


def _items(name: str) -> list[tuple[str, "AudioFile"]]:
    from sottovoce.audio.decode import audio_files
    from sottovoce.audio.sources import AudioFile
    from sottovoce.corpora.manifest import manifest_items
    from sottovoce.corpora.tables import TABLE_SUFFIXES

    path = Path(name)
    if not path.is_dir():
        return manifest_items(path) if path.suffix.lower() in TABLE_SUFFIXES else [(name, AudioFile(path))]
    if not (files := audio_files(path)):
        raise SottovoceError(
            f"{path}: holds no audio files. Give a folder of WAV, FLAC, MP3, Ogg or M4A files."
        )
    return [(str(file), AudioFile(file)) for file in files]


def _cells(scores: dict[str, float], outputs: list[str], *code: str) -> list[str]:
    """The released columns, with any code, then the other tasks' outputs."""
    cells = [f"{scores[name]:.4f}" if name in scores else "" for name in (*_RELEASED, *outputs)]
    return [*cells[: len(_RELEASED)], *code, *cells[len(_RELEASED) :]]


def _window_rows(name: str, scored: "Scored", outputs: list[str]) -> Iterator[list[str]]:
    from sottovoce.runtime.codes import hex_code

    for index, start in enumerate(scored.starts):
        scores = {task: float(values[index]) for task, values in scored.window_scores.items()}
        yield [name, f"{start:.2f}", *_cells(scores, outputs, hex_code(scored.codes[index]))]
