"""``sottovoce embed``."""

import csv
import sys

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import DictionaryFile
from sottovoce.cli.score import Audio, ChannelName, Model, opened, speech_in
from sottovoce.storage.files import csv_text

_WIDTH = 128
_WARNING = (
    "Embeddings identify people, as a voiceprint does, and no privacy guarantee covers them. "
    "Keep them as you keep the recordings."
)


def embed(model: Model, audio: Audio, channel: ChannelName = "", dictionary: DictionaryFile = None) -> None:
    """Print each recording's mean encoder output, as CSV. These identify people."""
    from sottovoce.audio.windows import window_starts

    bundle, items = opened(model, audio, channel, dictionary)
    scorer, rows = bundle.scorer, csv.writer(sys.stdout, lineterminator="\n")
    rows.writerow(["path", *(f"e{index}" for index in range(_WIDTH))])
    with ConsoleProgress(bars=not sys.stdout.isatty()) as progress:
        progress.warn(_WARNING)
        for name, _, heard in speech_in(bundle, items, progress):
            cells = [""] * _WIDTH
            if heard:
                frames, voiced = heard
                first_member = scorer.embed(frames, window_starts(voiced, scorer.front_end))[0]
                cells = [f"{value:.5f}" for value in first_member.mean(axis=0)]
            rows.writerow([csv_text(name), *cells])
