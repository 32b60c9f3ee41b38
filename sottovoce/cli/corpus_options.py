"""The options that ``simulate`` and ``compare`` share."""

from pathlib import Path
from typing import Annotated

import typer

Corpora = Annotated[
    list[Path] | None,
    typer.Option(help="A corpus folder or manifest; repeat it for a silo each. Default: synthetic data."),
]
Sites = Annotated[int | None, typer.Option(help="Deal one corpus into this many simulated sites.")]
Plugins = Annotated[
    list[Path] | None, typer.Option(help="A Python file of your own objectives, which is run first.")
]
TimeCorrections = Annotated[bool, typer.Option(help="Add the known offsets to DAIC-WOZ transcripts.")]
