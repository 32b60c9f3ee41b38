"""``sottovoce site``: a cohort's ledger and policy, and its part in a coordinator's studies."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from sottovoce.cli import site_people
from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import (
    InstalledPlugins,
    Last,
    SiteCorpus,
    SiteDictionary,
    SiteFolderOption,
    TakesInvitation,
    load_any_plugins,
    show_events,
)
from sottovoce.errors import SottovoceError

site_app = typer.Typer(
    help="Keep a cohort's ledger and policy, and take part in studies.", no_args_is_help=True
)

Proxy = Annotated[
    str | None, typer.Option(help="An HTTPS proxy, as http://HOST:PORT. Default: $HTTPS_PROXY.")
]
_FLAGS = {"cohort": "--cohort", "declared_size": "--size", "lifetime_epsilon": "--cap", "tasks": "--task"}


@site_app.command()
def init(
    cohort: Annotated[str, typer.Option(help="A name for these people. The coordinator sees it.")],
    size: Annotated[int, typer.Option(help="Roughly how many will train. It is public: round it.")],
    folder: SiteFolderOption = Path("site"),
    task: Annotated[
        list[str] | None,
        typer.Option(help="A label that may be used; repeat it, or give none. Default: both."),
    ] = None,
    cap: Annotated[float, typer.Option(help="The lifetime epsilon of each participant.")] = 8.0,
    holdout: Annotated[float, typer.Option(help="The share of people kept for evaluation, for good.")] = 0.2,
    accountant: Annotated[
        str, typer.Option(help="gaussian, or renyi if studies will sample participants. It is for good.")
    ] = "gaussian",
    test_data: Annotated[bool, typer.Option("--test-data", help="Nobody real is in this cohort.")] = False,
) -> None:
    """Create a cohort's policy and its empty ledger."""
    from sottovoce.client.folder import POLICY, create_site_folder
    from sottovoce.client.policy import checked_policy
    from sottovoce.privacy.budget import PrivacyFilter
    from sottovoce.study.errors import SettingError

    if not 0 <= holdout <= 0.9:
        raise SottovoceError(f"--holdout: must be from 0 to 0.9, not {holdout:g}.")
    if accountant.lower() not in ("gaussian", "renyi"):
        raise SottovoceError(f"--accountant: must be gaussian or renyi, not {accountant}.")
    settings = {
        "cohort": cohort,
        "declared_size": size,
        "lifetime_epsilon": cap,
        "test_data": test_data,
    }
    try:
        policy = checked_policy(settings | ({"tasks": [t for t in task if t != "none"]} if task else {}))
    except SettingError as error:
        raise SottovoceError(f"{_FLAGS[str(error.place[0])]}: {error}") from None
    privacy_filter = PrivacyFilter.renyi(policy.cap) if accountant.lower() == "renyi" else PrivacyFilter()
    made = create_site_folder(folder, policy, holdout=holdout, privacy_filter=privacy_filter)
    typer.echo(f"Created the ledger of {policy.cohort} in {folder}. Read and edit {folder / POLICY}.")
    typer.echo(f"Its high-water mark is {made.ledger.mark.path}. Never restore that from a backup.")


@site_app.command()
def ledger(
    folder: SiteFolderOption = Path("site"),
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    export: Annotated[
        Path | None, typer.Option(help="Write that JSON, with every entry, to a new file.")
    ] = None,
) -> None:
    """Verify the ledger, and show what each study has spent."""
    from sottovoce.client.folder import SiteFolder
    from sottovoce.client.status import spending
    from sottovoce.storage.files import atomic_writer

    site = SiteFolder(folder)
    spent = spending(site)
    if export:
        if export.exists() or not export.parent.is_dir():
            raise SottovoceError(f"{export}: must be a new file in a folder that exists. Choose another.")
        chain = [entry._asdict() for entry in site.ledger.entries()[: spent["entries"]]]
        with atomic_writer(export, private=True) as file:
            file.write(json.dumps(spent | {"chain": chain}, indent=1).encode())
    typer.echo(json.dumps(spent, indent=2) if as_json else _described(spent))


site_app.command()(site_people.people)
site_app.command()(site_people.withdraw)
site_app.command()(site_people.recover)


def spent_text(epsilon: float | None) -> str:
    """Write an epsilon that was spent, rounded up."""
    return "unbounded" if epsilon is None else f"{math.ceil(epsilon * 100) / 100:.2f}"


def room_text(epsilon: float | None) -> str:
    """Write an epsilon that is left, rounded down."""
    return "any" if epsilon is None else f"{math.floor(epsilon * 100 + 1e-6) / 100:.2f}"


def _described(spent: dict[str, Any]) -> str:
    def row(label: str, training: str, held_out: str) -> str:
        return f"{label:<44}{training:>10}{held_out:>10}"

    totals, sites = list(spent["total"].values()), spent["max_sites_per_participant"]
    lines = [
        f"{spent['cohort']}: {spent['entries']:,} entries, verified; {spent['withdrawn']:,} withdrawn.",
        f"Lifetime epsilon {spent['lifetime_epsilon'] or math.inf:g} at delta {spent['delta']:g}, "
        f"by the {spent['accountant']} accountant.",
    ]
    shared = "assumption" in spent
    kinds = (
        {"No-trust epsilon": "epsilon", "Trusted epsilon": "trusted_epsilon"}
        if shared
        else {"Epsilon": "epsilon"}
    )
    for title, kind in kinds.items():
        lines.append(row(title, "training", "held out"))
        for study in spent["studies"]:
            cells = [spent_text(study[group][kind]) for group in spent["total"]]
            lines.append(row(f"  {study['name'][:28]} ({study['digest'][:8]})", *cells))
        lines.append(row("All studies together", *(spent_text(total[kind]) for total in totals)))
        if sites > 1:
            cells = [spent_text(total[f"{kind}_across_sites"]) for total in totals]
            lines.append(row(f"At {sites} sites that each spent as much", *cells))
    largest = f"The largest {'local-noise ' * shared}study that {'still ' * (not shared)}fits"
    lines.append(row(largest, *(room_text(total["largest_next_epsilon"]) for total in totals)))
    if shared:
        lines.append(f"{spent['assumption']} Its cap is {spent['trusted_lifetime_epsilon'] or math.inf:g}.")
    return "\n".join(lines)


@site_app.command(cls=TakesInvitation)
def join(
    invitation: Annotated[str, typer.Argument(help="The invitation, or a file that holds it.")],
    proxy: Proxy = None,
    folder: SiteFolderOption = Path("site"),
) -> None:
    """Join a coordinator, with a key that is made here and stays here."""
    from sottovoce.client import connection
    from sottovoce.client.announcing import announce
    from sottovoce.client.folder import SiteFolder
    from sottovoce.net.pki.invitations import read_invitation

    site = SiteFolder(folder)
    joined = connection.join(site.path, read_invitation(invitation, "site"), proxy)
    announce(site)
    typer.echo(
        f"Joined {joined.route.address} as {joined.name}. Next, run sottovoce site start --corpus CORPUS."
    )


@site_app.command()
def key(
    rotate: Annotated[
        bool, typer.Option("--rotate", help="Replace the key first. Every peer must then pin the new one.")
    ] = False,
    folder: SiteFolderOption = Path("site"),
) -> None:
    """Print this site's public key for secure aggregation. Give it to the other operators directly."""
    from sottovoce.client.announcing import announce
    from sottovoce.client.folder import SiteFolder
    from sottovoce.client.peers import key_line

    site = SiteFolder(folder)
    if rotate:
        site.ledger.rotate_mask_key()
        announce(site)
        typer.echo(
            "This site is left out of masked rounds until its peers have pinned the new key.", err=True
        )
    typer.echo(key_line(site))


@site_app.command()
def pin(
    keys: Annotated[
        list[str],
        typer.Argument(metavar="NAME=KEY...", help="Each other site's key, or a file of them."),
    ],
    folder: SiteFolderOption = Path("site"),
) -> None:
    """Allow secure aggregation with these sites. Never take their keys from the coordinator."""
    from sottovoce.client import peers
    from sottovoce.client.announcing import announce
    from sottovoce.client.capacity import capacity_with_peers
    from sottovoce.client.folder import POLICY, SiteFolder

    site = SiteFolder(folder)
    before = set(site.policy().peers)
    new = peers.pin(site, peers.lines_in(keys))
    announce(site)
    policy = site.policy()
    for replaced in sorted(before - set(policy.peers)):
        typer.echo(f"The earlier key of {replaced.rpartition('=')[0]} is no longer pinned.")
    typer.echo(f"Pinned {', '.join(new) or 'nobody new'}. Peers in {folder / POLICY}: {len(policy.peers)}.")
    typer.echo(
        f"Caps: trusted epsilon {policy.trusted_cap:g} and no-trust epsilon {policy.lifetime_epsilon:g}."
    )
    typer.echo(capacity_with_peers(site))


@site_app.command()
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
    corpus: SiteCorpus = None,
    dictionary: SiteDictionary = None,
    without_labels: Annotated[
        bool, typer.Option("--without-labels", help="Approve a study that would read none of your labels.")
    ] = False,
    plugin: InstalledPlugins = None,
    folder: SiteFolderOption = Path("site"),
) -> None:
    """Read the offered studies in plain words, or approve one by its hash."""
    from sottovoce.client.connection import read_connection
    from sottovoce.client.decisions import chosen
    from sottovoce.client.folder import SiteFolder
    from sottovoce.client.reading import remember_dictionary, site_corpus

    site, connection = SiteFolder(folder), read_connection(folder)
    remember_dictionary(site, dictionary)
    offers = connection.offers() if study is None else [chosen(connection.offers(), study)]
    if not offers:
        typer.echo("The coordinator offers no study now.")
        return

    from sottovoce.client import approval
    from sottovoce.client.announcing import announce
    from sottovoce.client.approval_text import described

    load_any_plugins(plugin)
    corpus = site_corpus(site, corpus)
    if study is not None:
        approval.refuse_without_labels(site, offers[0], corpus, confirmed=without_labels)
        approval.approve(site, connection, offers[0], allow_model or ())
        announce(site)
    typer.echo("\n\n".join(described(site, offer, settings=settings, corpus=corpus) for offer in offers))


@site_app.command()
def decline(
    study: Annotated[str, typer.Argument(metavar="HASH", help="The study.")],
    folder: SiteFolderOption = Path("site"),
) -> None:
    """Say no to a study, or withdraw an approval from the next round on."""
    from sottovoce.client.announcing import announce
    from sottovoce.client.connection import read_connection
    from sottovoce.client.decisions import Decisions, chosen
    from sottovoce.client.folder import SiteFolder

    decisions = Decisions(folder)
    try:  # withdrawing an approval must not need the coordinator
        offer = chosen([decision.offer for decision in decisions.all()], study)
    except SottovoceError:
        offer = chosen(read_connection(folder).offers(), study)
    decisions.record(offer, approved=False)
    typer.echo("Declined. Whatever was sent for it before stays spent.")
    announce(SiteFolder(folder))


@site_app.command()
def start(
    corpus: Annotated[
        Path, typer.Option(envvar="SOTTOVOCE_CORPUS", help="The cohort's corpus folder or manifest.")
    ],
    dictionary: SiteDictionary = None,
    plugin: InstalledPlugins = None,
    folder: SiteFolderOption = Path("site"),
) -> None:
    """Run the SuperNode and the worker until stopped. They answer approved studies only."""
    from sottovoce.client.connection import RUN, read_connection, site_events
    from sottovoce.client.folder import SiteFolder
    from sottovoce.client.reading import forget_other_corpora, remember_dictionary
    from sottovoce.client.shortfalls import read_people
    from sottovoce.net.supervision import Child, claimed, supervise
    from sottovoce.protocol.flower.sockets import private_socket

    run = SiteFolder(folder).path / RUN
    connection = read_connection(folder)
    with claimed(run), private_socket() as socket:
        site = SiteFolder(folder)
        remember_dictionary(site, dictionary)
        # This leaves a good reading to fall back on, or else refuses to start.
        with ConsoleProgress() as progress:
            read_people(site, site.usual_spec(), corpus, progress)
        forget_other_corpora(site, corpus)
        for check in connection.checks():
            if not check.passed:
                typer.echo(f"Warning: {check.detail} The site will keep trying.", err=True)
        node = Child("SuperNode", "sottovoce.client.node:serve", [folder, socket])
        worker = Child("worker", "sottovoce.client.worker:serve", [folder, corpus, socket, *(plugin or ())])
        # The worker outlives the SuperNode, so a coordinator's restart costs no second reading of the corpus.
        supervise(run, [[node, worker]], site_events(folder).add)


@site_app.command()
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    folder: SiteFolderOption = Path("site"),
) -> None:
    """Show the connection, the studies and what they have cost."""
    from sottovoce.client.folder import SiteFolder
    from sottovoce.client.status import site_status

    found = site_status(SiteFolder(folder))
    typer.echo(json.dumps(found, indent=2) if as_json else _status_text(found))


@site_app.command()
def log(last: Last = 20, folder: SiteFolderOption = Path("site")) -> None:
    """Verify the event log, and show its end."""
    from sottovoce.client.connection import site_events
    from sottovoce.client.folder import SiteFolder

    show_events(site_events(SiteFolder(folder).path), last)


def _status_text(status: dict[str, Any]) -> str:
    def spent(kind: str) -> str:
        training, held_out = (spent_text(total[f"{kind}epsilon"]) for total in status["total"].values())
        cap = status[f"{kind}lifetime_epsilon"] or math.inf
        return f"spent: {training} in training and {held_out} held out, each of {cap:g}."

    activity = "running" if status["service"] else "not running"
    lines = [
        f"{status['name']}: {activity if status['can_work'] else 'cannot work'}.",
        status["trouble"] or f"The coordinator at {status['coordinator']} answers.",
        f"No-trust epsilon {spent('')}\nTrusted epsilon {spent('trusted_')} {status['assumption']}"
        if "assumption" in status
        else f"Epsilon {spent('')}",
        "Studies:" if status["studies"] else "No study yet.",
    ]
    lines += [
        f"  {s['name']} ({s['hash']}): {s['standing']}, "
        f"{s['rounds_charged']:,} of {s['rounds']:,} rounds charged"
        for s in status["studies"]
    ]
    return "\n".join(lines)
