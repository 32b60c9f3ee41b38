"""The ``sottovoce site`` commands that tie a site to a coordinator."""

import json
import secrets
from pathlib import Path
from typing import Annotated, Any

import typer

from sottovoce.cli.events import Last, show_events
from sottovoce.cli.processes import Plugins, load_plugins
from sottovoce.errors import SottovoceError

Folder = Annotated[Path, typer.Option("--site", envvar="SOTTOVOCE_SITE", help="The site's folder.")]
Proxy = Annotated[
    str | None, typer.Option(help="An HTTPS proxy, as http://HOST:PORT. Default: $HTTPS_PROXY.")
]


def join(
    invitation: Annotated[str, typer.Argument(help="The invitation, or a file that holds it.")],
    proxy: Proxy = None,
    folder: Folder = Path("site"),
) -> None:
    """Join a coordinator, with a key that is made here and stays here."""
    from sottovoce.client import connection
    from sottovoce.client.folder import SiteFolder
    from sottovoce.wire.invitations import read_invitation

    joined = connection.join(SiteFolder(folder).path, read_invitation(invitation, "site"), proxy)
    typer.echo(
        f"Joined {joined.route.address} as {joined.name}. Next, run sottovoce site start --corpus CORPUS."
    )


def approve(
    study: Annotated[
        str | None,
        typer.Argument(metavar="[HASH]", help="The study to approve. Without it, read what is offered."),
    ] = None,
    allow_model: Annotated[
        list[str] | None,
        typer.Option(help="A model from outside Sottovoce that the study may fetch; repeat it."),
    ] = None,
    settings: Annotated[bool, typer.Option("--settings", help="Also show every setting.")] = False,
    plugin: Plugins = None,
    folder: Folder = Path("site"),
) -> None:
    """Read the offered studies in plain words, or approve one by its hash."""
    from sottovoce.client.connection import read_connection
    from sottovoce.client.decisions import chosen
    from sottovoce.client.folder import SiteFolder

    site, connection = SiteFolder(folder), read_connection(folder)
    offers = connection.offers() if study is None else [chosen(connection.offers(), study)]
    if not offers:
        typer.echo("The coordinator offers no study now.")
        return

    from sottovoce.client import approval
    from sottovoce.client.description import described

    load_plugins(plugin)
    if study is not None:
        approval.approve(site, connection, offers[0], allow_model or ())
    typer.echo("\n\n".join(described(site, offer, settings=settings) for offer in offers))


def decline(
    study: Annotated[str, typer.Argument(metavar="HASH", help="The study.")], folder: Folder = Path("site")
) -> None:
    """Say no to a study, or withdraw an approval from the next round on."""
    from sottovoce.client.connection import read_connection
    from sottovoce.client.decisions import Decisions, chosen

    decisions = Decisions(folder)
    try:  # withdrawing an approval must not need the coordinator
        offer = chosen([decision.offer for decision in decisions.all()], study)
    except SottovoceError:
        offer = chosen(read_connection(folder).offers(), study)
    decisions.record(offer, approved=False)
    typer.echo("Declined. Whatever was sent for it before stays spent.")


def start(
    corpus: Annotated[
        Path, typer.Option(envvar="SOTTOVOCE_CORPUS", help="The cohort's corpus folder or manifest.")
    ],
    plugin: Plugins = None,
    folder: Folder = Path("site"),
) -> None:
    """Run the SuperNode and the worker until stopped. They answer approved studies only."""
    from sottovoce.client.connection import RUN, read_connection, site_events
    from sottovoce.client.folder import SiteFolder
    from sottovoce.corpora.read import read_corpus
    from sottovoce.files import write_atomically
    from sottovoce.supervision import Child, claimed, free_port, supervise

    run, port = SiteFolder(folder).path / RUN, free_port()
    connection, secret = read_connection(folder), run / "worker.secret"
    with claimed(run):
        read_corpus(corpus)  # a fault is better met now than when a study begins
        write_atomically(secret, secrets.token_hex(32).encode(), private=True)
        for check in connection.checks():
            if not check.passed:
                typer.echo(f"Warning: {check.detail} The site will keep trying.", err=True)
        node = Child("SuperNode", "sottovoce.client.node:serve", [folder, port, secret])
        worker = Child(
            "worker", "sottovoce.cli.processes:worker", [folder, corpus, port, secret, *(plugin or ())]
        )
        supervise(run, [[node, worker]], site_events(folder).add)


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    folder: Folder = Path("site"),
) -> None:
    """Show the connection, the studies and what they have cost."""
    from sottovoce.client.folder import SiteFolder
    from sottovoce.client.service import site_status

    found = site_status(SiteFolder(folder))
    typer.echo(json.dumps(found, indent=2) if as_json else _described(found))


def log(last: Last = 20, folder: Folder = Path("site")) -> None:
    """Verify the event log, and show its end."""
    from sottovoce.client.connection import site_events
    from sottovoce.client.folder import SiteFolder

    show_events(site_events(SiteFolder(folder).path), last)


def _described(status: dict[str, Any]) -> str:
    from sottovoce.cli.site import spent_text

    training, held_out = (spent_text(total["epsilon"]) for total in status["total"].values())
    cap = status["lifetime_epsilon"] or float("inf")
    lines = [
        f"{status['name']}: {'running' if status['service'] else 'not running'}.",
        status["trouble"] or f"The coordinator at {status['coordinator']} answers.",
        f"Epsilon spent: {training} in training and {held_out} held out, each of {cap:g}.",
        "Studies:" if status["studies"] else "No study yet.",
    ]
    lines += [
        f"  {s['name']} ({s['hash']}): {s['standing']}, "
        f"{s['rounds_charged']:,} of {s['rounds']:,} rounds charged"
        for s in status["studies"]
    ]
    return "\n".join(lines)
