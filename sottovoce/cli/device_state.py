"""The option that every ``sottovoce edge`` command shares."""

from pathlib import Path
from typing import Annotated

import typer

State = Annotated[Path, typer.Option("--state", envvar="SOTTOVOCE_DEVICE", help="The device's folder.")]
DEFAULT_STATE = Path("device")
