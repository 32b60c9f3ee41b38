"""``sottovoce embed``."""

import csv
import sys

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import DictionaryFile
from sottovoce.cli.score import Audio, ChannelName, KeepInCache, Model, opened, speech_in
from sottovoce.storage.files import csv_text

_WIDTH = 128
_WARNING = (
    "Embeddings identify people, as a voiceprint does, and no privacy guarantee covers them. "
    "Keep them as you keep the recordings."
)


def embed(
    model: Model,
    audio: Audio,
    channel: ChannelName = "",
    dictionary: DictionaryFile = None,
    keep: KeepInCache = False,
) -> None:
    """Print each recording's mean encoder output, as CSV. These identify people."""
    bundle, items = opened(model, audio, channel, dictionary)
    rows = csv.writer(sys.stdout, lineterminator="\n")
    rows.writerow(["path", *(f"e{index}" for index in range(_WIDTH))])
    with ConsoleProgress(bars=not sys.stdout.isatty()) as progress:
        progress.warn(_WARNING)
        for name, _, encoded in speech_in(bundle, items, progress, keep=keep):
            cells = [""] * _WIDTH
            if encoded and encoded.embeddings is not None:
                first_member = encoded.embeddings[0]
                cells = [f"{value:.5f}" for value in first_member.mean(axis=0)]
            rows.writerow([csv_text(name), *cells])
