"""The commands that look at data: ``check``, ``synth``, ``transcribe`` and ``cache``."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sottovoce.cli.options import DictionaryFile, Labels
from sottovoce.errors import SottovoceError

if TYPE_CHECKING:
    from sottovoce.tasks import DataSpec

cache_app = typer.Typer(help="Inspect or empty the feature cache.", no_args_is_help=True)

_Corpus = Annotated[Path, typer.Argument(help="A corpus folder, as downloaded, or a manifest.")]


def check(
    path: _Corpus,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    study: Annotated[
        str | None, typer.Option(help="Read the tasks and attributes of this study file or preset.")
    ] = None,
    labels: Labels = None,
    dictionary: DictionaryFile = None,
    draft_dictionary: Annotated[
        Path | None,
        typer.Option(help="Instead, write a data dictionary to correct, guessed from the tables."),
    ] = None,
    redcap_dictionary: Annotated[
        Path | None, typer.Option(help="REDCap's own data dictionary, from which the draft takes its codes.")
    ] = None,
    sites: Annotated[
        Path | None, typer.Option(help="A table of participant and site. Default: sites.csv in the folder.")
    ] = None,
    time_corrections: Annotated[
        bool, typer.Option(help="Add the known offsets to DAIC-WOZ transcripts.")
    ] = True,
) -> None:
    """Read a corpus and say what it holds, what was skipped and what looks wrong."""
    from sottovoce.cli.console import ConsoleProgress
    from sottovoce.client.withdrawal import without_withdrawn
    from sottovoce.corpora.read import read_corpora
    from sottovoce.corpora.summary import summary
    from sottovoce.corpora.survey import survey
    from sottovoce.progress import SILENT
    from sottovoce.resolver import load_study
    from sottovoce.tasks import DataSpec

    spec, front_end = DataSpec(labels=labels), None
    if study:
        settings = load_study(study)
        spec, front_end = settings.data_spec(labels), settings.front_end.frames
    if draft_dictionary:
        guesses = _write_draft(
            draft_dictionary, path, [table for table in (labels, redcap_dictionary) if table], spec
        )
        said = f"Wrote {draft_dictionary}. Check each line that is marked GUESS, then delete draft: true."
        typer.echo(json.dumps({"dictionary": str(draft_dictionary), "guesses": guesses}) if as_json else said)
        return
    if redcap_dictionary:
        raise typer.BadParameter(
            "is only for drafting. Add --draft-dictionary FILE.", param_hint="--redcap-dictionary"
        )
    cohorts = read_corpora(
        [path], spec=spec, sites=sites, dictionary=dictionary, time_corrections=time_corrections
    )
    with ConsoleProgress() as progress:
        found = survey(cohorts, progress, front_end, to_cache=without_withdrawn(cohorts, SILENT))
        for warning in found["warnings"]:
            progress.warn(warning)
    typer.echo(json.dumps(found, indent=2) if as_json else summary(found))


def _write_draft(out: Path, corpus: Path, tables: list[Path], spec: "DataSpec") -> int:
    """Write a draft of a data dictionary, and return how many guesses it holds."""
    from sottovoce.corpora.draft import GUESS, draft_dictionary
    from sottovoce.corpora.read import manifest_of
    from sottovoce.storage.files import write_atomically

    if os.path.lexists(out):
        raise SottovoceError(f"{out}: already exists, and may hold your corrections. Choose another name.")
    manifest = manifest_of(corpus)
    if manifest is None and not tables:
        raise SottovoceError(f"{corpus}: has no manifest to draft from. Give a table, or add --labels.")
    text = draft_dictionary(manifest, tables, spec)
    try:
        write_atomically(out, text.encode(), private=True)
    except OSError as error:
        raise SottovoceError(f"{out}: cannot be written ({error.strerror}). Choose another place.") from error
    return text.count(GUESS)


def synth(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    seed: Annotated[int, typer.Option(help="The same seed gives the same files.")] = 0,
    scale: Annotated[float, typer.Option(help="The share of the full 1,140 people to write.")] = 1.0,
    people: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help="Instead, write WAV files and a manifest for this many people."),
    ] = None,
) -> None:
    """Write a synthetic seven-site federation in the layouts of Bridge2AI-Voice, Androids and DAIC-WOZ."""
    from sottovoce.cli.console import ConsoleProgress
    from sottovoce.corpora.synthetic.cohort import write_small_cohort
    from sottovoce.corpora.synthetic.federation import write_federation

    if people:
        if scale != 1:
            raise typer.BadParameter("Give --people or --scale, not both.")
        typer.echo(f"Wrote a synthetic corpus: {write_small_cohort(folder, people, seed)}")
        return
    with ConsoleProgress() as progress:
        roots = write_federation(folder, progress, seed, scale)
    typer.echo("\n".join(["Wrote three synthetic corpora:", *map(str, roots)]))


def transcribe(
    path: _Corpus,
    model: Annotated[
        str, typer.Option(help="A Whisper model on the Hugging Face hub, or its folder.")
    ] = "openai/whisper-small",
    language: Annotated[str | None, typer.Option(help="A code such as en or it. Default: detect it.")] = None,
    dictionary: DictionaryFile = None,
) -> None:
    """Transcribe, on this machine, the recordings that have no transcript. Later commands use the result."""
    from sottovoce.cli.console import ConsoleProgress
    from sottovoce.corpora import transcripts
    from sottovoce.corpora.read import read_corpus
    from sottovoce.tasks import DataSpec

    cohort = read_corpus(path, spec=DataSpec(tasks=()), dictionary=dictionary)
    out = transcripts.transcripts_path(path)
    with ConsoleProgress() as progress:
        for message in cohort.passed_over:
            progress.warn(message)
        added = transcripts.transcribe(cohort, out, transcripts.load_whisper(model, language), progress)
    typer.echo(f"Added {added:,} transcripts to {out}")


@cache_app.command()
def info() -> None:
    """Show where the feature cache is, and its size."""
    from sottovoce.audio.cache import FeatureCache

    cache = FeatureCache()
    entries, size = cache.usage()
    typer.echo(f"{cache.root}: {entries:,} entries, {size / 1e6:,.1f} MB")


@cache_app.command()
def purge() -> None:
    """Delete every cached feature. Recordings and other files are left alone."""
    from sottovoce.audio.cache import FeatureCache

    cache = FeatureCache()
    entries, size = cache.purge()
    typer.echo(f"Removed {entries:,} entries ({size / 1e6:,.1f} MB) from {cache.root}")
