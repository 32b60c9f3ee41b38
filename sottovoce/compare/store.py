"""Finished runs on disk, so that a comparison that was stopped goes on from where it was."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from sottovoce.errors import SottovoceError
from sottovoce.evaluation.estimates import Estimate
from sottovoce.storage.formats import DamagedError, Format

_FORMAT = Format(version=2, cure="The run is done again.")
_METHOD = "3"  # change it whenever the same data and settings would give other figures
_RUNS = "runs"


class RunStore:
    """A run is named by all that decides it, so one made from other data or settings is never reused.

    Its file holds figures under each resampling of the people: no model, id or recording.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder / _RUNS
        empty = folder.is_dir() and not any(folder.iterdir())
        if os.path.lexists(folder) and not (empty or self._folder.is_dir()):
            raise SottovoceError(f"{folder}: already exists, and holds no comparison. Choose another --out.")

    def open(self) -> None:
        """Make the folder, so that a fault in it shows before any work is done."""
        self._folder.mkdir(parents=True, exist_ok=True)

    def load(self, identity: str) -> dict[str, Estimate] | None:
        """Return a finished run's figures. A damaged one counts as not done."""
        path = self._path(identity)
        try:
            with _FORMAT.read_arrays(path) as (_, arrays):
                return {name: Estimate(values) for name, values in arrays.items()}
        except (FileNotFoundError, DamagedError):
            return None

    def save(self, identity: str, figures: Mapping[str, Estimate]) -> None:
        """Keep a run's figures."""
        _FORMAT.write_arrays(
            self._path(identity), {}, {name: figure.values for name, figure in figures.items()}
        )

    def _path(self, identity: str) -> Path:
        name = hashlib.sha256(f"{_METHOD} {identity}".encode()).hexdigest()[:32]
        return self._folder / f"{name}.safetensors"
