"""The options and the output that several commands share."""

import json
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

Corpora = Annotated[
    list[Path] | None,
    typer.Option(help="A corpus folder or manifest; repeat it for a silo each. Default: synthetic data."),
]
Sites = Annotated[int | None, typer.Option(help="Partition one corpus into this many simulated sites.")]
Plugins = Annotated[
    list[Path] | None, typer.Option(help="A Python file of your own objectives, which is run first.")
]
Aggregation = Annotated[
    Literal["auto", "local", "secure"] | None,
    typer.Option(
        case_sensitive=False,
        help="local: each site adds the full noise. secure: the sites share it under masks. "
        "The default, auto, shares it where the sites can.",
    ),
]
Labels = Annotated[
    Path | None, typer.Option(help="A table of labels, joined on participant and any session.")
]
DictionaryFile = Annotated[
    Path | None,
    typer.Option(help="A data dictionary for the tables. Default: dictionary.yaml beside the manifest."),
]
Attacks = Annotated[
    bool, typer.Option(help="Train attackers to measure what the model leaks. A run is quicker without.")
]
TimeCorrections = Annotated[bool, typer.Option(help="Add the known offsets to DAIC-WOZ transcripts.")]


if TYPE_CHECKING:
    from sottovoce.storage.event_log import EventLog

Last = Annotated[int, typer.Option(min=0, help="How many of the latest events to show.")]


def show_events(log: "EventLog", last: int) -> None:
    """Verify a log, and print its end and its head."""
    events = deque(log.read(), maxlen=max(last, 1))
    for event in events if last else ():
        facts = " ".join(f"{name}={json.dumps(value)}" for name, value in event["facts"].items())
        typer.echo(f"{event['number']:>6} {event['time']} {event['kind']} {facts}".rstrip())
    typer.echo(
        f"{events[-1]['number']:,} events, verified. Head: {events[-1]['hash']}" if events else "No events."
    )


InstalledPlugins = Annotated[
    list[Path] | None,
    typer.Option(exists=True, dir_okay=False, help="A Python file of your own objectives; repeat it."),
]


class TakesInvitation(TyperCommand):
    """A command whose invitation may reach it as several words, one for each line of a mail."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Join the words before any is taken for an option."""
        from sottovoce.net.pki.invitations import rejoined

        options = [name for option in self.get_params(ctx) for name in option.opts if name.startswith("-")]
        return super().parse_args(ctx, rejoined(args, options))


SiteFolderOption = Annotated[Path, typer.Option("--site", envvar="SOTTOVOCE_SITE", help="The site's folder.")]
SiteCorpus = Annotated[
    Path | None,
    typer.Option(
        envvar="SOTTOVOCE_CORPUS", help="The corpus folder or manifest. Default: the one that was last read."
    ),
]
SiteDictionary = Annotated[
    Path | None,
    typer.Option(
        help="A data dictionary, which the site uses from now on. Default: the one that was last given, or "
        "else dictionary.yaml beside the corpus."
    ),
]


def load_any_plugins(paths: list[Path] | None) -> None:
    """Run the files given with ``--plugin``. With none, torch stays unloaded."""
    if paths:
        from sottovoce.methods.objective import load_plugins

        load_plugins(paths)
