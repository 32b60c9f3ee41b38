"""``sottovoce hub``."""

import typer

hub_app = typer.Typer(help="Enrol devices and push models to them.", no_args_is_help=True)
