"""``sottovoce server``."""

import typer

server_app = typer.Typer(help="Coordinate a study across real sites.", no_args_is_help=True)
