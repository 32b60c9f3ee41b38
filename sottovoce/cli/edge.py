"""``sottovoce edge``."""

import typer

edge_app = typer.Typer(help="Run the monitoring loop on a device.", no_args_is_help=True)
