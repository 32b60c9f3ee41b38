"""Finished runs on disk, so that a comparison that was stopped goes on from where it was."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from sottovoce import __version__
from sottovoce.errors import SottovoceError
from sottovoce.evaluation.estimates import Estimate
from sottovoce.files import atomic_writer

RUN_VERSION = 1  # raise it whenever a run's figures would come out differently
_RUNS = "runs"


class RunStore:
    """A run is named by all that decides it, so one made from other data or settings is never reused.

    Its file holds figures under each redrawing of the people: no model, id or recording.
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
        try:
            stored = safetensors.load(self._path(identity).read_bytes())
        except (FileNotFoundError, SafetensorError):
            return None
        return {name: Estimate(values) for name, values in stored.items()}

    def save(self, identity: str, figures: Mapping[str, Estimate]) -> None:
        """Keep a run's figures."""
        arrays = {name: np.ascontiguousarray(estimate.values) for name, estimate in figures.items()}
        with atomic_writer(self._path(identity), private=True) as file:
            file.write(safetensors.save(arrays, {"version": str(RUN_VERSION)}))

    def _path(self, identity: str) -> Path:
        name = hashlib.sha256(f"{RUN_VERSION} {__version__} {identity}".encode()).hexdigest()[:32]
        return self._folder / f"{name}.safetensors"
