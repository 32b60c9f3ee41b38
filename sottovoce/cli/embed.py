"""``sottovoce embed``."""

from typing import Annotated

import typer

from sottovoce.cli.options import DictionaryFile
from sottovoce.cli.score import Audio, ChannelName, KeepInCache, Model, opened, print_csv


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
    with opened(model, audio, channel, dictionary, keep=keep) as scoring:
        print_csv(scoring.codes() if code else scoring.embeddings(), decimals=5)
