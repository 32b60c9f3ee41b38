"""``sottovoce server``: the coordinator of a deployment."""

import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sottovoce.cli.options import Aggregation, InstalledPlugins, Last, load_any_plugins, show_events
from sottovoce.cli.site import spent_text
from sottovoce.errors import SottovoceError

if TYPE_CHECKING:
    from sottovoce.server.folder import CoordinatorFolder
    from sottovoce.study.schema import Study

server_app = typer.Typer(help="Coordinate a study across real sites.", no_args_is_help=True)

_Folder = Annotated[
    Path, typer.Option("--server", envvar="SOTTOVOCE_SERVER", help="The coordinator's folder.")
]
_DEFAULT = Path("coordinator")
_DAY = 24 * 3600


def _finite(value: float) -> float:
    if math.isnan(value):
        raise typer.BadParameter("must be a number.")
    return value


def _opened(path: Path) -> "CoordinatorFolder":
    from sottovoce.server.folder import CoordinatorFolder

    return CoordinatorFolder(path)


@server_app.command()
def init(
    host: Annotated[
        list[str],
        typer.Option(help="The name or address that sites call; repeat it. Invitations carry the first."),
    ],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port that sites call.")] = 8443,
    folder: _Folder = _DEFAULT,
) -> None:
    """Create a coordinator, with its own certificate authority."""
    from sottovoce.net.pki.certificates import dialled_host
    from sottovoce.server.folder import create_coordinator

    made = create_coordinator(folder, list(map(dialled_host, host)), port)
    typer.echo(f"Created a coordinator for {made.route().address} in {folder}. Back that folder up.")
    typer.echo(f"Open inbound TCP port {port}, then run sottovoce server start.")


@server_app.command()
def invite(
    name: Annotated[str, typer.Argument(help="What the site is called in the status and in reports.")],
    hours: Annotated[
        float, typer.Option(min=0, max=720, callback=_finite, help="How long it can be used.")
    ] = 72,
    replace: Annotated[
        bool, typer.Option("--replace", help="Give a site that has joined a new key.")
    ] = False,
    folder: _Folder = _DEFAULT,
) -> None:
    """Print a single-use invitation for one site."""
    from sottovoce.server.registry import SiteRegistry

    typer.echo(SiteRegistry(_opened(folder)).invite(name, hours=hours, replace=replace).text())
    typer.echo(f"Send it as you would a password. It is good for one join, within {hours:g} hours.", err=True)


@server_app.command()
def revoke(name: Annotated[str, typer.Argument(help="The site.")], folder: _Folder = _DEFAULT) -> None:
    """Refuse a site's key and invitation from now on."""
    from sottovoce.server.registry import SiteRegistry

    typer.echo(
        f"{SiteRegistry(_opened(folder)).revoke(name)} is revoked. What it has sent stays in the model."
    )


@server_app.command()
def renew(
    host: Annotated[
        list[str] | None, typer.Option(help="A name to add; new invitations then carry it.")
    ] = None,
    folder: _Folder = _DEFAULT,
) -> None:
    """Give the gateway a new certificate. No site need do anything, and nothing need restart."""
    from sottovoce.net.pki.certificates import dialled_host

    opened = _opened(folder)
    opened.renew(list(map(dialled_host, host or ())))
    typer.echo(f"The certificate is for {', '.join(opened.listed()[0])}, until {opened.expiry():%Y-%m-%d}.")


@server_app.command()
def start(
    listen: Annotated[
        str, typer.Option(help="The address to listen on. Default: all.", show_default=False)
    ] = "",
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="The port to listen on, if a router maps the public one."),
    ] = None,
    status_port: Annotated[
        int, typer.Option(min=0, max=65535, help="The status page's port on loopback; 0 picks a free one.")
    ] = 8444,
    publish_to: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="A hub's folder to publish finished models to."),
    ] = None,
    plugin: InstalledPlugins = None,
    folder: _Folder = _DEFAULT,
) -> None:
    """Run the SuperLink, the gateway and the runner until stopped. A study that was cut short goes on."""
    from sottovoce.net.supervision import Child, claimed, free_port, supervise
    from sottovoce.protocol.flower.sockets import private_socket
    from sottovoce.server.service import link_and_gateway

    opened = _opened(folder)
    route = opened.route()
    with claimed(opened.run), private_socket() as link_socket:
        children, page = link_and_gateway(
            opened, link_socket, host=listen, port=port or route.port, status_port=status_port or free_port()
        )
        arguments = [opened.path, link_socket, publish_to or "", *(plugin or ())]
        children.append(Child("runner", "sottovoce.server.runner:serve", arguments))
        typer.echo(f"Serving sites at {route.address}.", err=True)
        if sys.stderr.isatty():  # the link is a secret, and others may read a service's log
            typer.echo(f"The status page is {page}", err=True)
        else:
            typer.echo("Run sottovoce server status for the link to the status page.", err=True)
        groups = [[child] for child in children]
        supervise(opened.run, groups, opened.events.add, page=page, link_socket=str(link_socket))


@server_app.command()
def submit(
    study: Annotated[str | None, typer.Argument(help="A YAML study file, or a preset.")] = None,
    epsilon: Annotated[float | None, typer.Option(help="What the study costs each site. Default: 3.")] = None,
    aggregation: Aggregation = None,
    quorum: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The fewest sites in a round. Default: over half of those invited. "
            "Sharing the noise takes at least 3.",
        ),
    ] = None,
    deadline: Annotated[
        float, typer.Option(min=1, max=_DAY, callback=_finite, help="Seconds that a round waits for a site.")
    ] = 600,
    wait: Annotated[
        float,
        typer.Option(
            min=0, max=90 * _DAY, callback=_finite, help="Seconds to wait for approvals, or for a quorum."
        ),
    ] = _DAY,
    synthetic: Annotated[
        bool, typer.Option("--synthetic", help="The sites hold synthetic data; the results will say so.")
    ] = False,
    start_is_public: Annotated[
        bool,
        typer.Option(
            "--start-is-public", help="The earlier model has no DP guarantee, but knows only public speech."
        ),
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Stay until it ends. Ctrl-C leaves it running.")
    ] = False,
    plugin: InstalledPlugins = None,
    folder: _Folder = _DEFAULT,
) -> None:
    """Offer a study to the sites, or let one that paused or was cancelled go on."""
    from sottovoce.net.supervision import running
    from sottovoce.protocol.sites import HASH_DIGITS
    from sottovoce.resolver import load_study, parse_file
    from sottovoce.server import submission
    from sottovoce.server.progress import planned_cost
    from sottovoce.server.registry import SiteRegistry
    from sottovoce.server.study_queue import QuorumRules, StudyQueue
    from sottovoce.strategies.federation import least_quorum
    from sottovoce.study.load import read_study_file

    opened = _opened(folder)
    flags = {"epsilon": epsilon, "aggregation": aggregation}
    load_any_plugins(plugin)
    given = load_study(study, flags)
    members = [member for member in SiteRegistry(opened).members() if not member.revoked]
    wanted_quorum = quorum or len(members) // 2 + 1
    if wanted_quorum > len(members):
        raise SottovoceError(
            f"A quorum of {wanted_quorum} cannot be met by {len(members)} sites. "
            "Run sottovoce server invite, or lower --quorum."
        )
    earlier = submission.submitted_before(opened, given, parse_file(read_study_file(study, flags)))
    if earlier:
        settings = submission.study_of(opened, earlier)
    else:
        settings = submission.for_federation(opened, given, members)
    rules = QuorumRules(
        quorum=least_quorum(settings, wanted_quorum),
        deadline_seconds=deadline,
        wait_seconds=wait,
        synthetic=synthetic,
    )
    if earlier:
        offer = earlier.offer
        StudyQueue(opened).submit(settings.name, offer, rules)
    else:
        offer = submission.submit(opened, settings, rules, start_is_public=start_is_public)
    warnings = _warnings(given, settings, len(members))
    if quorum and quorum < rules.quorum:
        warnings.append(f"the noise is shared among at least {rules.quorum} sites, so that is the quorum.")
    if submission.over_the_usual_cap(opened, settings):
        warnings.append(
            "a site with the default lifetime cap of 8 that takes part in every study here must refuse this "
            "one. Lower privacy.epsilon or privacy.no_trust_epsilon, or ask the sites to raise their caps."
        )
    if running(opened.run) is None:
        warnings.append("the coordinator is not running. Run sottovoce server start.")
    for warning in warnings:
        typer.echo(f"Warning: {warning}", err=True)
    cost = planned_cost(settings)
    if cost:
        trusted = spent_text(cost["trusted_epsilon"])
        no_trust = spent_text(cost["no_trust_epsilon"])
        typer.echo(
            f"Up to {settings.privacy.largest_roster} sites share the noise, at trusted epsilon "
            f"{trusted} and no-trust epsilon {no_trust}. "
            f"{cost['assumption']} Their operators must pin each other's keys with sottovoce site pin."
        )
    typer.echo(f"Submitted {settings.name}, with a quorum of {rules.quorum}. Each site approves it with:")
    typer.echo(f"sottovoce site approve {offer.study[:HASH_DIGITS]}")
    if follow:
        _follow(opened, offer.study)


def _follow(folder: "CoordinatorFolder", digest: str) -> None:
    from sottovoce.server.study_queue import StudyQueue

    finished = StudyQueue(folder).follow(digest, lambda message: typer.echo(message, err=True))
    typer.echo(finished.message)


def _warnings(given: "Study", settings: "Study", sites: int) -> list[str]:
    """Return what the coordinator should know of a study, as it was given and as it was submitted."""
    from sottovoce.strategies.federation import from_scratch_warnings, local_noise_cost

    privacy = settings.privacy
    warnings = from_scratch_warnings(settings)
    if settings.model.weights not in ("public", "none"):
        from sottovoce.models.warm_start import study_warnings

        warnings += [
            f"{text} Each site that approves gets a copy of it." for text in study_warnings(settings)
        ]
    cost = local_noise_cost(sites, privacy.colluders)
    if (
        cost
        and given.privacy.aggregation == "auto"
        and not privacy.shares_noise
        and math.isfinite(privacy.epsilon)
    ):
        warnings.append(
            f"the sites have not all pinned each other's keys, so this study uses local noise. {cost} "
            "To share it, cancel the study before it is approved, have every site run sottovoce site pin, "
            "and submit it again."
        )
    if settings.seed is not None or math.isinf(privacy.epsilon):
        warnings.append(
            "with a seed or without noise there is no DP guarantee, and only test cohorts can approve."
        )
    if not privacy.private_evaluation:
        warnings.append(
            "the report will have no accuracy figures. For those, set privacy.private_evaluation to true."
        )
    if settings.sites is not None or settings.holdout is not None:
        warnings.append(
            "sites and holdout are for simulations. Each real site has its own people and its own split."
        )
    return warnings


@server_app.command()
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    folder: _Folder = _DEFAULT,
) -> None:
    """Show the sites, the studies and their budgets."""
    from sottovoce.server.status import status_of, status_text

    found = status_of(_opened(folder))
    typer.echo(json.dumps(found, indent=2) if as_json else status_text(found))


@server_app.command()
def cancel(
    study: Annotated[str, typer.Argument(help="Its name, or the start of its hash.")],
    folder: _Folder = _DEFAULT,
) -> None:
    """Stop a study. What the sites have spent on it stays spent."""
    from sottovoce.server.study_queue import StudyQueue

    cancelled = StudyQueue(_opened(folder)).cancel(study)
    typer.echo(f"Cancelled {cancelled.name}. To go on with it, submit it again.")


@server_app.command()
def finish(
    study: Annotated[str, typer.Argument(help="Its name, or the start of its hash.")],
    plugin: InstalledPlugins = None,
    folder: _Folder = _DEFAULT,
) -> None:
    """End a study's training for good, and make the best model that its rounds so far allow.

    If a quorum is online, the sites still calibrate and evaluate the model, within the approved budget.
    """
    from sottovoce.net.supervision import claimed, running
    from sottovoce.server.study_queue import StudyQueue
    from sottovoce.server.submission import request_finish

    opened = _opened(folder)
    load_any_plugins(plugin)
    job = StudyQueue(opened).find(study, or_cancelled=True)
    if running(opened.run):
        job = request_finish(opened, job)
    else:
        from sottovoce.server.runner import Runner

        with claimed(opened.run):
            job = request_finish(opened, job)
            typer.echo("Warning: the coordinator is not running, so no site is asked for anything.", err=True)
            Runner(opened, link=None).finish_those_asked_for()
    _follow(opened, job.offer.study)


@server_app.command()
def log(last: Last = 20, folder: _Folder = _DEFAULT) -> None:
    """Verify the event log, and show its end."""
    show_events(_opened(folder).events, last)
