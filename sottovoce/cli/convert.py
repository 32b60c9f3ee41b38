"""``sottovoce convert-model``."""

from typing import Annotated

import typer


def convert_model(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a model's folder.")],
) -> None:
    """Convert a model that is published only as a pickle to safetensors, so that a study can name it."""
    from sottovoce.models import pickles
    from sottovoce.models.downloads import weights_digest, weights_in

    folder = pickles.convert_model(model)
    typer.echo(f"{model} has safetensors weights in {folder}. Studies on this machine can now name it.")
    typer.echo(f"Their SHA-256 is {weights_digest(weights_in(folder))}.")
