"""``sottovoce score``."""

import csv
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import DictionaryFile
from sottovoce.errors import SottovoceError
from sottovoce.storage.files import csv_text

if TYPE_CHECKING:
    from sottovoce.scoring import Cell, Rows, Scoring

_SECONDS_COLUMNS = ("speech_seconds", "start")
_SECONDS_DECIMALS = 2

Model = Annotated[Path, typer.Argument(help="A model.sottovoce file.")]
Audio = Annotated[list[str], typer.Argument(help="Audio files, folders or a manifest.")]
ChannelName = Annotated[
    str,
    typer.Option(
        help="The channel that holds the voice: left, right, mix or a number from 1. "
        "A manifest's own column comes first.",
        show_default="wherever the voice is",
    ),
]
KeepInCache = Annotated[
    bool,
    typer.Option(
        "--cache",
        help="Add these recordings' features to the feature cache, so that they are quick to use again. "
        "Without it, the cache is only read.",
    ),
]


class By(StrEnum):
    """What a row is for."""

    RECORDING = "recording"
    PARTICIPANT = "participant"


def score(
    model: Model,
    audio: Audio,
    windows: Annotated[
        bool, typer.Option("--windows", help="A row for each window, with its state code.")
    ] = False,
    by: Annotated[
        By, typer.Option(help="A row for each recording, or for each participant of a manifest.")
    ] = By.RECORDING,
    channel: ChannelName = "",
    dictionary: DictionaryFile = None,
    keep: KeepInCache = False,
) -> None:
    """Score recordings with a trained model, as CSV."""
    if windows and by is By.PARTICIPANT:
        raise typer.BadParameter("cannot go with --windows. Leave out one of them.", param_hint="--by")
    from sottovoce.scoring import participants_of

    with opened(model, audio, channel, dictionary, keep=keep) as scoring:
        if by is By.PARTICIPANT:
            table = scoring.by_participant(participants_of(audio, dictionary))
        else:
            table = scoring.by_window() if windows else scoring.by_recording()
        print_csv(table, decimals=4)


@contextmanager
def opened(
    model: Path, audio: list[str], channel: str, dictionary: Path | None, *, keep: bool
) -> Iterator["Scoring"]:
    """Yield the model and the recordings that the arguments stand for, with progress on standard error."""
    from sottovoce.audio.channels import parse_channel
    from sottovoce.models.loading import open_model
    from sottovoce.scoring import Scoring, named_audio

    try:
        chosen = parse_channel(channel)
    except SottovoceError as error:
        raise typer.BadParameter(str(error), param_hint="--channel") from error
    bundle = open_model(model)
    with ConsoleProgress(bars=not sys.stdout.isatty()) as progress:
        yield Scoring(bundle, named_audio(audio, chosen, dictionary, progress), progress, keep)


def print_csv(table: "Rows", *, decimals: int) -> None:
    """Print each row as soon as it is ready."""
    places = [_SECONDS_DECIMALS if name in _SECONDS_COLUMNS else decimals for name in table.header]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(csv_text, table.header))
    for row in table.rows:
        writer.writerow(map(_cell_text, row, places))


def _cell_text(cell: "Cell", decimals: int) -> str:
    if cell is None:
        return ""
    if isinstance(cell, str):
        return csv_text(cell)
    return f"{cell:.{decimals}f}" if isinstance(cell, float) else str(cell)
