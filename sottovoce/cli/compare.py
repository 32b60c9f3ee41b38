"""``sottovoce compare``."""

from pathlib import Path
from typing import Annotated

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import (
    Corpora,
    DictionaryFile,
    Labels,
    Plugins,
    Sites,
    TimeCorrections,
    load_any_plugins,
)


def compare(
    file: Annotated[
        str,
        typer.Argument(
            help="A YAML comparison file, or a preset: epsilon, hiding, ablation, infoshield, ussd, mp-ib, "
            "t-mae, mp-ib-bits, mp-ib-capacity, mp-ib-ablation or mp-ib-baselines."
        ),
    ],
    corpus: Corpora = None,
    labels: Labels = None,
    dictionary: DictionaryFile = None,
    study: Annotated[str | None, typer.Option(help="The study that the variants change.")] = None,
    sites: Sites = None,
    epsilon: Annotated[
        float | None, typer.Option(help="The budget of each run whose variant sets none; inf turns DP off.")
    ] = None,
    folds: Annotated[int | None, typer.Option(help="Folds of people. Default: 5.")] = None,
    split: Annotated[str | None, typer.Option(help="people, official or visits. Default: people.")] = None,
    task: Annotated[
        str | None, typer.Option(help="One of the study's tasks. Default: the first that has labels.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder to write, or to go on in. Default: compare-FILE.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs and their cost, and stop.")
    ] = False,
    plugin: Plugins = None,
    time_corrections: TimeCorrections = True,
) -> None:
    """Train variants of a study on the same folds; write a table and a privacy-utility plot."""
    from sottovoce.compare.file import load_comparison
    from sottovoce.compare.store import RunStore

    flags = {"study": study, "sites": sites, "epsilon": epsilon, "folds": folds, "split": split, "task": task}
    load_any_plugins(plugin)
    comparison = load_comparison(file, flags)  # before the imports below, so that a mistake is told at once
    folder = out or Path(f"compare-{Path(file).stem}")
    store = RunStore(folder)

    from sottovoce.audio.sources import file_digest
    from sottovoce.compare import table
    from sottovoce.compare.sweep import Sweep
    from sottovoce.evaluation.run_folder import write_run
    from sottovoce.simulations import example as demo

    with (
        ConsoleProgress() as progress,
        demo.corpora(
            corpus,
            comparison.base,
            progress,
            labels=labels,
            dictionary=dictionary,
            time_corrections=time_corrections,
        ) as cohorts,
    ):
        sweep = Sweep(comparison, cohorts, progress)
        if dry_run:
            names = [f"{variant.name} ({len(sweep.folds)} runs)" for variant in comparison.variants]
            typer.echo("\n".join([*names, sweep.cost["summary"]]))
            return
        store.open()
        report = sweep.run(store, "".join(file_digest(path) for path in plugin or ()))
    files = table.files_of(report)
    write_run(folder, files, overwrite=True, replacing=[table.FRONTIER])
    if report["data"]["synthetic"]:
        typer.echo("These figures are for synthetic data.\n")
    typer.echo(f"{table.markdown(report)}\n\n{sweep.cost['summary']}\nWrote {', '.join(files)} to {folder}")
