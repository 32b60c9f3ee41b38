"""``sottovoce evaluate``."""

from pathlib import Path
from typing import Annotated

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import Attacks, DictionaryFile, Labels, TimeCorrections


def evaluate(
    model: Annotated[Path, typer.Argument(help="A model.sottovoce file.")],
    corpus: Annotated[list[Path], typer.Option(help="A corpus folder or manifest to test on; repeatable.")],
    trained_on: Annotated[
        list[Path] | None,
        typer.Option(
            help="The people who trained the model. Attackers learn from them, and test membership."
        ),
    ] = None,
    labels: Labels = None,
    dictionary: DictionaryFile = None,
    official_split: Annotated[
        bool, typer.Option("--official-split", help="Test on the corpus's test split; the rest trained.")
    ] = False,
    snr: Annotated[
        list[float] | None, typer.Option(help="Add noise this many dB down; repeatable. Default: 20 and 5.")
    ] = None,
    noise: Annotated[
        list[Path] | None, typer.Option(help="A file or folder of noises. Default: synthetic pink noise.")
    ] = None,
    conditions: Annotated[bool, typer.Option(help="Also measure in noise and by telephone.")] = True,
    out: Annotated[
        Path | None, typer.Option(help="The folder to write. Default: evaluation, evaluation-2 and so on.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the report in that folder.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print report.json in place of the summary.")
    ] = False,
    time_corrections: TimeCorrections = True,
    attacks: Attacks = True,
) -> None:
    """Measure any model on any corpus: how well it works, and what it leaks."""
    from sottovoce.evaluation.run_folder import EXPORTS, choose_folder, write_run, written
    from sottovoce.models.loading import open_model

    bundle = open_model(model)
    folder = choose_folder(out, overwrite=overwrite, default="evaluation")

    from sottovoce.evaluation.conditions import chosen_conditions
    from sottovoce.evaluation.evaluate import evaluate_corpora
    from sottovoce.evaluation.report import evaluation_files
    from sottovoce.evaluation.summary import printed

    with ConsoleProgress() as progress:
        report, predictions = evaluate_corpora(
            bundle,
            corpus,
            trained_on=trained_on or (),
            labels=labels,
            dictionary=dictionary,
            time_corrections=time_corrections,
            use_official_split=official_split,
            conditions=chosen_conditions(snr or (), noise or ()) if conditions else None,
            attacks=attacks,
            progress=progress,
        )
    files = evaluation_files(report, predictions)
    folder = write_run(folder, files, overwrite=overwrite, replacing=EXPORTS)
    if as_json:
        typer.echo(files["report.json"].decode(), nl=False)
    else:
        typer.echo("\n".join(printed(report)))
    typer.echo(written(files, folder), err=as_json)
