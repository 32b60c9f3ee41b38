"""``sottovoce site``: a cohort's ledger and policy."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from sottovoce.cli import joining
from sottovoce.errors import SottovoceError

site_app = typer.Typer(
    help="Keep a cohort's ledger and policy, and take part in studies.", no_args_is_help=True
)

_FLAGS = {"cohort": "--cohort", "declared_size": "--size", "lifetime_epsilon": "--cap", "tasks": "--task"}


@site_app.command()
def init(
    cohort: Annotated[str, typer.Option(help="A name for these people. The coordinator sees it.")],
    size: Annotated[int, typer.Option(help="Roughly how many will train. It is public: round it.")],
    folder: joining.Folder = Path("site"),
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
    from sottovoce.privacy.budget import Filter
    from sottovoce.study.faults import SettingError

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
    meter = Filter.renyi(policy.cap) if accountant.lower() == "renyi" else Filter()
    made = create_site_folder(folder, policy, holdout=holdout, meter=meter)
    typer.echo(f"Created the ledger of {policy.cohort} in {folder}. Read and edit {folder / POLICY}.")
    typer.echo(f"Its high-water mark is {made.ledger.mark.path}. Never restore that from a backup.")


for _command in (joining.join, joining.approve, joining.decline, joining.start, joining.status, joining.log):
    site_app.command()(_command)


@site_app.command()
def ledger(
    folder: joining.Folder = Path("site"),
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    export: Annotated[
        Path | None, typer.Option(help="Write that JSON, with every entry, to a new file.")
    ] = None,
) -> None:
    """Verify the ledger, and show what each study has spent."""
    from sottovoce.client.folder import SiteFolder
    from sottovoce.client.spending import spending
    from sottovoce.files import atomic_writer

    site = SiteFolder(folder)
    spent = spending(site)
    if export:
        if export.exists() or not export.parent.is_dir():
            raise SottovoceError(f"{export}: must be a new file in a folder that exists. Choose another.")
        chain = [entry._asdict() for entry in site.ledger.entries()[: spent["entries"]]]
        with atomic_writer(export, private=True) as file:
            file.write(json.dumps(spent | {"chain": chain}, indent=1).encode())
    typer.echo(json.dumps(spent, indent=2) if as_json else _described(spent))


@site_app.command()
def withdraw(
    participant: Annotated[str, typer.Argument(help="The id, exactly as the corpus has it.")],
    folder: joining.Folder = Path("site"),
    corpus: Annotated[
        Path | None, typer.Option(help="Check the id here, and purge only their part of the feature cache.")
    ] = None,
) -> None:
    """Leave a participant out of every later round, and purge their cached features."""
    from sottovoce.audio.cache import FeatureCache
    from sottovoce.client import withdrawal
    from sottovoce.client.folder import SiteFolder
    from sottovoce.corpora.read import read_corpus

    site, cache = SiteFolder(folder), FeatureCache()
    done = withdrawal.withdraw(site, participant, read_corpus(corpus) if corpus else None, cache)
    if not corpus:
        typer.echo(
            "Warning: without --corpus the id was not checked. A misspelt one leaves nobody out.", err=True
        )
    typer.echo(f"{participant} {'is now' if done.news else 'was already'} withdrawn from every later round.")
    scope = "all" if done.whole_cache else "their"
    typer.echo(f"Removed {scope} {done.entries:,} entries from {cache.root}.")
    typer.echo("Their recordings and transcripts are yours to delete. Earlier releases cannot be recalled.")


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
        row("Epsilon", "training", "held out"),
    ]
    for study in spent["studies"]:
        cells = [spent_text(study[group]["epsilon"]) for group in spent["total"]]
        lines.append(row(f"  {study['name'][:28]} ({study['digest'][:8]})", *cells))
    lines.append(row("All studies together", *(spent_text(total["epsilon"]) for total in totals)))
    if sites > 1:
        cells = [spent_text(total["epsilon_across_sites"]) for total in totals]
        lines.append(row(f"At {sites} sites that each spent as much", *cells))
    lines.append(
        row("The largest study that still fits", *(room_text(t["largest_next_epsilon"]) for t in totals))
    )
    return "\n".join(lines)
