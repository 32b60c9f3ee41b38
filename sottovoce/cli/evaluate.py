"""``sottovoce evaluate``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import Attacks, DictionaryFile, Labels, TimeCorrections
from sottovoce.errors import SottovoceError, UnusableAudioError

if TYPE_CHECKING:
    from sottovoce.audio.sources import AudioFile

_SNRS_DB, _SNR_LIMITS_DB = (20.0, 5.0), (-30, 80)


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

    low, high = _SNR_LIMITS_DB
    if not all(low <= level <= high for level in snr or ()):
        raise SottovoceError(f"--snr: must be from {low} to {high} dB.")
    bundle, folder = open_model(model), choose_folder(out, overwrite=overwrite, default="evaluation")

    from sottovoce.corpora.read import read_corpora
    from sottovoce.evaluation import evaluate as job
    from sottovoce.evaluation.conditions import Conditions
    from sottovoce.evaluation.report import export_files, report_html, report_json
    from sottovoce.evaluation.summary import printed

    harder = Conditions(snrs_db=snr or _SNRS_DB, noises=_noises(noise or [])) if conditions else None
    spec = job.data_spec(bundle, labels)
    tested = read_corpora(
        corpus, spec=spec, needed=(), dictionary=dictionary, time_corrections=time_corrections
    )
    known = (
        read_corpora(
            trained_on, spec=spec, needed=(), dictionary=dictionary, time_corrections=time_corrections
        )
        if trained_on
        else []
    )
    if official_split:
        tested, others = job.official_split(tested)
        known += others
    with ConsoleProgress() as progress:
        report, predictions = job.evaluate(
            bundle, tested, trained_on=known, conditions=harder, attacks=attacks, progress=progress
        )
    files = {"report.json": report_json(report), "report.html": report_html(report, "")}
    files |= export_files(report, predictions)
    folder = write_run(folder, files, overwrite=overwrite, replacing=EXPORTS)
    if as_json:
        typer.echo(files["report.json"].decode(), nl=False)
    else:
        typer.echo("\n".join(printed(report)))
    typer.echo(written(files, folder), err=as_json)


def _noises(paths: list[Path]) -> tuple["AudioFile", ...]:
    from sottovoce.audio.decode import audio_files
    from sottovoce.audio.sources import AudioFile

    found = [file for path in paths for file in (audio_files(path) if path.is_dir() else [path])]
    if paths and not found:
        raise SottovoceError(f"{paths[0]}: holds no audio. Give --noise a sound file or a folder of them.")
    for path in found:
        try:
            list(AudioFile(path).samples())
        except UnusableAudioError as error:
            raise SottovoceError(f"{path}: cannot be used as noise: {error}") from error
    return tuple(AudioFile(path) for path in found)
