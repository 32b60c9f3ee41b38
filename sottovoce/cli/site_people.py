"""The ``sottovoce site`` commands that concern a cohort's people: who trains, who has left, and recovery."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import SiteCorpus, SiteDictionary, SiteFolderOption
from sottovoce.errors import SottovoceError

if TYPE_CHECKING:
    from sottovoce.corpora.cohort import Participant

_MOST_SHOWN = 50
_MAX_LIST_BYTES = 10_000_000


def people(
    corpus: SiteCorpus = None,
    dictionary: SiteDictionary = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    folder: SiteFolderOption = Path("site"),
) -> None:
    """Say how the site would use a corpus: who trains, who is held out, and which ids are one person."""
    from sottovoce.client.folder import SiteFolder
    from sottovoce.client.people import census, place_people
    from sottovoce.client.reading import read_site_corpus, remember_dictionary, site_corpus

    site = SiteFolder(folder)
    remember_dictionary(site, dictionary)
    corpus = site_corpus(site, corpus)
    if corpus is None:
        raise SottovoceError(f"{folder}: has not read a corpus yet. Give one with --corpus.")
    with ConsoleProgress() as progress:
        cohort = read_site_corpus(site, corpus, site.usual_spec(), progress)
        placement = place_people(site, cohort, corpus)
        counts, unusable = census(placement, progress)
    if as_json:
        typer.echo(json.dumps(counts, indent=2))
    else:
        typer.echo(_census_text(counts, unusable, placement.in_both_groups, folder))


def withdraw(
    participant: Annotated[str, typer.Argument(help="The id. Letter case and leading zeros do not matter.")],
    folder: SiteFolderOption = Path("site"),
    corpus: SiteCorpus = None,
    dictionary: SiteDictionary = None,
    files_gone: Annotated[
        bool, typer.Option("--files-gone", help="Accept an id that the site has never read.")
    ] = False,
) -> None:
    """Leave a participant out of every later round, and purge their cached features."""
    from sottovoce.audio.cache import FeatureCache
    from sottovoce.client import withdrawal
    from sottovoce.client.folder import SiteFolder
    from sottovoce.client.reading import remember_dictionary, site_corpus
    from sottovoce.protocol.sites import printable

    site = SiteFolder(folder)
    remember_dictionary(site, dictionary)
    cache = FeatureCache()
    with ConsoleProgress() as progress:
        corpus = site_corpus(site, corpus)
        result = withdrawal.withdraw(site, participant, corpus, cache, progress, files_gone=files_gone)
    name = printable(", also listed as ".join(result.ids) or participant)
    typer.echo(f"{name} {'is now' if result.is_new else 'was already'} withdrawn from every later round.")
    typer.echo(f"Removed their {result.entries_removed:,} entries from {cache.root}.")
    typer.echo("Their recordings and transcripts are yours to delete. Earlier releases cannot be recalled.")
    typer.echo("Once their rows are deleted, restart the site, so that it renews its copy of your tables.")


def recover(
    withdrawn: Annotated[
        Path | None, typer.Option(help="A file of further ids that have withdrawn, one a line.")
    ] = None,
    folder: SiteFolderOption = Path("site"),
) -> None:
    """Rebuild a lost ledger, mark or register. Every approved study is charged in full."""
    from sottovoce.client import recovery
    from sottovoce.client.peers import key_line
    from sottovoce.privacy.high_water_mark import default_marks
    from sottovoce.protocol.sites import printable
    from sottovoce.storage.files import read_text

    ids = None
    if withdrawn:
        lines = read_text(withdrawn, max_bytes=_MAX_LIST_BYTES).splitlines()
        ids = [line.strip() for line in lines if line.strip()]
    result = recovery.recover(folder, default_marks(), ids)
    state = result.folder.ledger.state()
    typer.echo(f"Rebuilt the ledger from {' and '.join(result.sources) or 'the approvals alone'}.")
    typer.echo(f"Charged in full: {printable(', '.join(result.studies), 2000) or 'no study was approved'}.")
    typer.echo(f"Withdrawals kept: {state.people_withdrawn:,}. See the totals with sottovoce site ledger.")
    if result.groups_are_lost:
        typer.echo("The latest record of who is in which group is lost, so each group is charged for both.")
    if result.unknown_ids:
        typer.echo(
            f"Warning: the site has no record of {printable(', '.join(result.unknown_ids), 2000)}. They are "
            "withdrawn as written. Check each spelling, and correct any with sottovoce site withdraw.",
            err=True,
        )
    if result.old_ledger:
        typer.echo(f"The ledger that was there is kept for your auditors as {result.old_ledger}.")
    if not result.up_to_date:
        typer.echo(
            "Warning: without the high-water mark, an old backup cannot be told from the latest files. "
            "If this folder is a backup, repeat every withdrawal made since, and do not use the cohort "
            "again until studies/ holds every later approval.",
            err=True,
        )
    typer.echo(f"The masking key is new. Any peer must pin it again:\n{key_line(result.folder)}")


def _census_text(
    counts: dict[str, Any], unusable: list["Participant"], in_both_groups: list["Participant"], folder: Path
) -> str:
    from sottovoce.corpora.text import shown

    lines = [
        f"Training:  {counts['training']:>6,}",
        f"Held out:  {counts['held_out']:>6,}",
        f"Withdrawn: {counts['withdrawn']:>6,}",
        f"Unusable:  {counts['unusable']:>6,}",
    ]
    for person in unusable[:_MOST_SHOWN]:
        lines.append(f"{shown(person.id)} has no recording that can be read. sottovoce check says why.")
    for person in in_both_groups[:_MOST_SHOWN]:
        lines.append(
            f"{shown(person.id)} has ids or recordings from both groups, and would pass the cap in either. "
            "If a recording is listed under the wrong person, correct that row."
        )
    for ids in counts["merged"][:_MOST_SHOWN]:
        lines.append(f"{' and '.join(map(shown, ids))} count as one person.")
    if counts["merged"]:
        lines.append(
            "If they are different people, correct any wrong row, or list their ids under distinct_ids in "
            f"{folder}/policy.yaml."
        )
    return "\n".join(lines)
