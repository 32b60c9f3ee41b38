"""``sottovoce simulate``."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import (
    Aggregation,
    Attacks,
    Corpora,
    DictionaryFile,
    Labels,
    Plugins,
    Sites,
    TimeCorrections,
    load_any_plugins,
)


def simulate(
    study: Annotated[
        str | None,
        typer.Argument(
            help="A YAML study file, or a preset: default, vowels, plain-code, private-code, infoshield, "
            "ussd or mp-ib."
        ),
    ] = None,
    corpus: Corpora = None,
    labels: Labels = None,
    dictionary: DictionaryFile = None,
    sites: Sites = None,
    epsilon: Annotated[
        float | None, typer.Option(help="The privacy budget of each site; inf turns DP off. Default: 3.")
    ] = None,
    aggregation: Aggregation = None,
    holdout: Annotated[
        float | None,
        typer.Option(help="The share of people kept for evaluation. Default: the official split, else 0.2."),
    ] = None,
    folds: Annotated[
        str | None,
        typer.Option(
            metavar="K|site",
            help="Cross-validate in K folds, or leave out one site at a time. Everyone trains the bundle.",
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Make the run repeatable, which voids the DP guarantee.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder to write. Default: run, run-2 and so on.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in that folder.")] = False,
    plugin: Plugins = None,
    time_corrections: TimeCorrections = True,
    retrain_baselines: Annotated[
        bool,
        typer.Option(
            "--retrain-baselines",
            help="For the report, also run the study without DP: pooled, and at each site.",
        ),
    ] = False,
    attacks: Attacks = True,
    engine: Annotated[
        Literal["local", "ray"],
        typer.Option(help="Run the sites in this process, or on Flower's Ray engine."),
    ] = "local",
    device: Annotated[
        Literal["cpu", "cuda", "auto"],
        typer.Option(help="Where sites train; auto takes CUDA if it is there."),
    ] = "cpu",
    private_report: Annotated[
        bool, typer.Option("--private-report", help="Also write the report that a real consortium would get.")
    ] = False,
    resume: Annotated[
        bool, typer.Option(help="Go on from where a killed run of the same study stopped.")
    ] = True,
) -> None:
    """Train a federation on this machine; write the model and a report."""
    from sottovoce.evaluation.run_folder import EXAMPLE, choose_folder, write_run, written
    from sottovoce.resolver import load_study
    from sottovoce.runtime.bundle import MODEL
    from sottovoce.tasks import AGITATION

    flags = {"sites": sites, "epsilon": epsilon, "aggregation": aggregation, "holdout": holdout, "seed": seed}
    if folds is not None and holdout:
        raise typer.BadParameter("--folds tests everyone, so leave out --holdout.")
    load_any_plugins(plugin)
    settings = load_study(study, flags)  # before the imports below, so that a typing mistake is told at once
    folder = choose_folder(out, overwrite=overwrite)

    from sottovoce.simulations import example
    from sottovoce.simulations.engine import choose_engine
    from sottovoce.simulations.folds import checked_folds
    from sottovoce.simulations.simulate import simulation

    is_demo = not (study or corpus or sites)
    chosen = choose_engine(engine, device, tuple(plugin or ()))
    with (
        ConsoleProgress() as progress,
        example.corpora(
            corpus,
            settings,
            progress,
            labels=labels,
            dictionary=dictionary,
            time_corrections=time_corrections,
        ) as cohorts,
        simulation(
            settings,
            cohorts,
            progress,
            folds=None if folds is None else checked_folds(folds),
            private_report=private_report,
            retrain_baselines=retrain_baselines,
            attacks=attacks,
            with_codes=attacks and is_demo,
            engine=chosen,
            resume=resume,
        ) as outcome,
    ):
        files = outcome.files()
        if outcome.bundle and not corpus and AGITATION.name in settings.task_names:
            files[EXAMPLE] = example.example_recording()
        folder = write_run(folder, files, overwrite=overwrite)
    _summarise(outcome.report, briefly=not corpus)
    if EXAMPLE in files:
        typer.echo(example.replay(folder / MODEL, folder / EXAMPLE))
    typer.echo(written(files, folder))
    typer.echo(f"Open {folder / 'report.html'} for the full report.")


def _summarise(report: dict[str, Any], *, briefly: bool) -> None:
    from sottovoce.evaluation.summary import printed, printed_briefly

    data = report["data"]
    kind = "synthetic data" if data["synthetic"] else ", ".join(data["corpora"])
    typer.echo(
        f"Trained on {kind}. Sites: {len(data['sites'])}; people: {sum(s['size'] for s in data['sites'])}."
    )
    typer.echo(report["privacy"]["summary"])
    for line in printed_briefly(report) if briefly else printed(report):
        typer.echo(line)
    if report["private_results"] and not briefly:
        typer.echo("The privately evaluated figures are in the report.")
