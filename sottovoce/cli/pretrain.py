"""``sottovoce pretrain``."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import DictionaryFile


def pretrain(
    corpus: Annotated[
        list[Path],
        typer.Option(help="PUBLIC speech, as a manifest or a folder; may repeat. No noise is added."),
    ],
    out: Annotated[Path, typer.Option(help="The weights file to write.")] = Path("public.safetensors"),
    backbone: Annotated[
        Literal["compact", "whisper-tiny", "whisper-clinical"],
        typer.Option(help="The encoder. Studies use one of the last two by default."),
    ] = "compact",
    noise: Annotated[Path | None, typer.Option(help="A folder of public background sounds.")] = None,
    teacher: Annotated[str, typer.Option(help="A Whisper model's name or folder.")] = "openai/whisper-tiny",
    speaker_teacher: Annotated[
        Literal["resemblyzer", "ecapa"], typer.Option(help="For compact: the speaker model to distil.")
    ] = "resemblyzer",
    sentences: Annotated[
        int, typer.Option(min=0, help="For compact: synthetic sentences to add, in each of two voices.")
    ] = 200,
    crops: Annotated[
        int, typer.Option(min=256, help="Augmented crops. For compact each needs 0.35 MB.")
    ] = 20_000,
    steps: Annotated[
        int, typer.Option(min=1, help="Training steps for compact's encoder. Heads take a sixteenth as many.")
    ] = 8000,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the augmentation and the training.")] = 0,
    dictionary: DictionaryFile = None,
) -> None:
    """Build public starting weights from public speech."""
    from sottovoce.pretraining.pretrain import PretrainingRecipe
    from sottovoce.pretraining.pretrain import pretrain as run

    recipe = PretrainingRecipe(
        corpora=corpus,
        dictionary=dictionary,
        backbone=backbone,
        noise=noise,
        teacher=teacher,
        speaker_teacher=speaker_teacher,
        sentences=sentences,
        crops=crops,
        steps=steps,
        seed=seed,
    )
    with ConsoleProgress() as progress:
        progress.warn("Pretraining has no privacy guarantee. Its weights can reveal the speech it is given.")
        run(recipe, out, progress)
    typer.echo(f"Wrote {out}. Name it in a study as model.weights.")
