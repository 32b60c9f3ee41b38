"""A Flower app with no code in it. Flower needs an app for every run, but each party runs its own code."""

import io
import zipfile
from functools import cache

_PROJECT = """\
[project]
name = "sottovoce"
version = "1.0.0"
[tool.flwr.app]
publisher = "sottovoce"
[tool.flwr.app.components]
serverapp = "nothing:server"
clientapp = "nothing:client"
"""


@cache
def empty_app() -> bytes:
    """Return the app's bundle, which is the same bytes on every machine."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("pyproject.toml"), _PROJECT)
    return file.getvalue()
