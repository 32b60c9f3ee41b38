"""The software that a report's figures came from."""

import platform
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from sottovoce import __version__

_LIBRARIES = ("torch", "flwr", "opacus", "ai-edge-litert", "numpy", "scipy", "scikit-learn")


@cache
def library_versions() -> dict[str, str]:
    """Return the version of Sottovoce, Python and each library that can move a figure."""
    return {"sottovoce": __version__, "python": platform.python_version()} | {
        name: _version(name) for name in _LIBRARIES
    }


def _version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "not installed"
