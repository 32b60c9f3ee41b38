"""``sottovoce embed``."""

import csv
import sys
from typing import Annotated

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import DictionaryFile
from sottovoce.cli.score import Audio, ChannelName, KeepInCache, Model, opened, speech_in
from sottovoce.storage.files import csv_text

_WIDTH = 128
_WARNING = (
    "Embeddings identify people, as a voiceprint does, and no privacy guarantee covers them. "
    "Keep them as you keep the recordings."
)
_CODE_WARNING = (
    "A code holds the scores, and may reveal more about the speaker. No privacy guarantee covers it. "
    "Before you share codes, read the leakage in the model's report."
)


def embed(
    model: Model,
    audio: Audio,
    code: Annotated[
        bool, typer.Option("--code", help="Print the mean state code instead: 32 values from -8 to 7.")
    ] = False,
    channel: ChannelName = "",
    dictionary: DictionaryFile = None,
    keep: KeepInCache = False,
) -> None:
    """Print each recording's mean encoder output, as CSV. These identify people."""
    from sottovoce.runtime.codes import STATE_VALUES

    bundle, items = opened(model, audio, channel, dictionary)
    rows = csv.writer(sys.stdout, lineterminator="\n")
    columns = [f"c{n}" for n in range(STATE_VALUES)] if code else [f"e{n}" for n in range(_WIDTH)]
    rows.writerow(["path", *columns])
    with ConsoleProgress(bars=not sys.stdout.isatty()) as progress:
        progress.warn(_CODE_WARNING if code else _WARNING)
        for name, _, encoded in speech_in(bundle, items, progress, keep=keep):
            cells = [""] * len(columns)
            if encoded and encoded.embeddings is not None:
                windows = encoded.scored_by(bundle.scorer).codes if code else encoded.embeddings[0]
                cells = [f"{value:.5f}" for value in windows.mean(axis=0)]
            rows.writerow([csv_text(name), *cells])
