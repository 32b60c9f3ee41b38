"""``sottovoce adapt``."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import DictionaryFile, Labels
from sottovoce.cli.score import Model
from sottovoce.errors import SottovoceError

if TYPE_CHECKING:
    from sottovoce.client.folder import SiteFolder


def adapt(
    model: Model,
    corpus: Annotated[Path, typer.Option(help="One site's own corpus folder or manifest.")],
    labels: Labels = None,
    dictionary: DictionaryFile = None,
    target: Annotated[
        str, typer.Option(help='The operating point of binary tasks, such as "sensitivity 0.8".')
    ] = "balanced",
    site: Annotated[
        Path | None,
        typer.Option(help="The site's folder, to leave out its held-out people as well as the withdrawn."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder to write. Default: adapted, adapted-2 and so on.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model in that folder.")] = False,
) -> None:
    """Fit a model's heads to one site's people, with no noise. The result must stay at the site."""
    from sottovoce.client.adapt import adapt_model
    from sottovoce.client.folder import SiteFolder
    from sottovoce.evaluation.run_folder import choose_folder, write_run, written
    from sottovoce.runtime.bundle import MODEL
    from sottovoce.study.errors import SettingError, validated
    from sottovoce.study.tasks import TaskSettings

    try:
        target = validated(TaskSettings, {"target": target}).target
    except SettingError:
        raise SottovoceError(
            "--target: must be balanced, or such as sensitivity 0.8 or specificity 0.9."
        ) from None
    folder = choose_folder(out, overwrite=overwrite, default="adapted")
    if (folder / MODEL).resolve() == model.resolve():
        raise SottovoceError(f"{folder}: holds the model itself, which would be lost. Choose another --out.")
    with ConsoleProgress() as progress:
        bundle, lines = adapt_model(
            model,
            corpus,
            labels=labels,
            dictionary=dictionary,
            target=target,
            site=SiteFolder(site) if site else _usual_site(),
            training_only=site is not None,
            progress=progress,
        )
    typer.echo("\n".join(lines))
    typer.echo(written([MODEL], write_run(folder, {MODEL: bundle}, overwrite=overwrite, private=[MODEL])))


def _usual_site() -> "SiteFolder | None":
    """Return the folder that the ``site`` commands would use here, if there is one."""
    from sottovoce.client.folder import LEDGER, SiteFolder

    path = Path(os.environ.get("SOTTOVOCE_SITE") or "site")
    return SiteFolder(path) if (path / LEDGER).exists() else None
