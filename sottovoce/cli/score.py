"""``sottovoce score``."""

import csv
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.files import csv_text

if TYPE_CHECKING:
    from sottovoce.audio.sources import AudioFile
    from sottovoce.runtime.bundle import Bundle
    from sottovoce.runtime.scorer import Scored

_RELEASED = ("agitation", "depression")  # always columns, whichever tasks a model has
_NO_SPEECH = (
    "the VAD passed too little of it to score.",
    "the VAD's gate leaves it out. Held vowels need a model trained with `front_end: {gate: voice}`.",
)


def score(
    model: Annotated[Path, typer.Argument(help="A model.sottovoce file.")],
    audio: Annotated[list[str], typer.Argument(help="Audio files, folders or a manifest.")],
    windows: Annotated[
        bool, typer.Option("--windows", help="A row for each window, with its state code.")
    ] = False,
    channel: Annotated[
        str,
        typer.Option(
            help="The channel that holds the voice: left, right, mix or a number from 1. "
            "A manifest's own column comes first.",
            show_default="wherever the voice is",
        ),
    ] = "",
) -> None:
    """Score recordings with a trained model, as CSV."""
    from sottovoce.audio.channels import parse_channel
    from sottovoce.audio.decode import SILENT_AUDIO
    from sottovoce.audio.features import extract_many
    from sottovoce.runtime.bundle import load_bundle

    try:
        chosen = parse_channel(channel)
    except SottovoceError as error:
        raise typer.BadParameter(str(error), param_hint="--channel") from error
    bundle = load_bundle(model)
    items, skipped = [item for name in audio for item in _items(name)], 0
    sources = [replace(source, channel=source.channel or chosen) for _, source in items]
    rows = csv.writer(sys.stdout, lineterminator="\n")
    outputs = [name for name in bundle.scorer.settings.outputs if name not in _RELEASED]
    header = ["path", "start" if windows else "speech_seconds", *_RELEASED, *["code"] * windows, *outputs]
    rows.writerow(map(csv_text, header))
    with ConsoleProgress(bars=not sys.stdout.isatty()) as progress:
        for warning in model_warnings(bundle):
            progress.warn(warning)
        results = extract_many(sources, bundle.scorer.front_end, progress, quality=True)
        for (name, _), features in zip(items, results, strict=True):
            cell = csv_text(name)
            if isinstance(features, UnusableAudioError):
                silent = str(features) == SILENT_AUDIO  # a true answer: there is no speech in it
                skipped += not silent
                progress.note(f"{'No speech in' if silent else 'Skipped'} {name}: {features}")
                rows.writerows([] if windows else [[cell, "0.00" if silent else "", *_cells({}, outputs)]])
                continue
            scored = bundle.scorer.score(features.frames, features.voiced)
            for warning in features.warnings:
                progress.warn(f"{name}: {warning}")
            if not scored.scores:
                progress.note(f"No speech in {name}: {_NO_SPEECH[bundle.scorer.front_end.gate == 'speech']}")
            seconds = features.speech_seconds if scored.scores else 0
            rows.writerows(
                _window_rows(cell, scored, outputs)
                if windows
                else [[cell, f"{seconds:.2f}", *_cells(scored.scores, outputs)]]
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
    from sottovoce.audio.decode import scan
    from sottovoce.audio.sources import AudioFile
    from sottovoce.corpora.manifest import manifest_items
    from sottovoce.corpora.tables import TABLE_SUFFIXES

    path = Path(name)
    if not path.is_dir():
        is_table = path.suffix.lower() in TABLE_SUFFIXES
        return manifest_items(path, ConsoleProgress(bars=False)) if is_table else [(name, AudioFile(path))]
    files, passed_over = scan(path)
    if passed_over:
        ConsoleProgress(bars=False).note(passed_over)
    if not files:
        raise SottovoceError(
            f"{path}: holds no audio files. Give a folder of audio or video, or name the files themselves."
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
