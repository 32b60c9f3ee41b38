"""The folder that a run's files go to."""

import itertools
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from sottovoce.errors import SottovoceError
from sottovoce.runtime.bundle import MODEL
from sottovoce.storage.files import write_atomically

EXAMPLE = "synthetic-example.wav"
PREDICTIONS, METRICS = "predictions.csv", "metrics.jsonl"
METHODS = "methods.txt"
PRIVATE_PAGE, PRIVATE_JSON = "private-report.html", "private-report.json"
_PLOTS = ("roc", "calibration", "by-label", "confusion", "baselines", "joining", "training-*", "attacks")
_FIGURES = [f"figures/*-{plot}.{kind}" for plot in _PLOTS for kind in ("svg", "png")]
_TABLES = ("figures", "alternatives", "among-alike", "sites", "calibration", "confusion", "by-*", "groups")
_TASK_TABLES = [f"*-{table}" for table in (*_TABLES, "conditions", "private")]
_CSV_FILES = [
    f"tables/{table}.csv" for table in ("cohort", "flow", "leakage", "codes", "budget", *_TASK_TABLES)
]
EXPORTS = (PREDICTIONS, METRICS, *_FIGURES, *_CSV_FILES)
RUN_FILES = (
    MODEL,
    "report.html",
    "report.json",
    "study.yaml",
    METHODS,
    EXAMPLE,
    PRIVATE_PAGE,
    PRIVATE_JSON,
    *EXPORTS,
)


def choose_folder(out: Path | None, *, overwrite: bool, default: str = "run") -> Path:
    """Settle, before any work is done, where a run may write. With no choice it is ``run``, ``run-2``..."""
    folder = out or (Path(default) if overwrite else _free_name(Path(default)))
    if _is_taken(folder) and not (overwrite and folder.is_dir()):
        cure = ", or add --overwrite to replace the run in it" if folder.is_dir() else ""
        raise SottovoceError(f"{folder}: already exists. Choose another --out{cure}.")
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise SottovoceError(
            f"{folder}: cannot be made, since {nearest} is not a folder that you can write to. "
            "Choose another --out."
        )
    return folder


def write_run(
    folder: Path,
    files: Mapping[str, bytes],
    *,
    overwrite: bool,
    replacing: Collection[str] = RUN_FILES,
    private: Collection[str] = (PREDICTIONS,),
) -> Path:
    """Write each file whole, and return the folder: a neighbour, if another run took this one meanwhile.

    Older files that match a pattern in ``replacing`` are removed, so that none passes for this run's.
    """
    if not overwrite:
        folder = _free_name(folder)
    try:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, data, private=name in private)
        for path in [path for pattern in replacing for path in folder.glob(pattern)]:
            if path.relative_to(folder).as_posix() not in files:
                path.unlink()
    except OSError as error:
        raise SottovoceError(
            f"{folder}: cannot be written ({error.strerror}). Free some space, or choose another --out."
        ) from error
    return folder


def written(files: Collection[str], folder: Path) -> str:
    """Say what was written, with a subfolder named once."""
    names = dict.fromkeys("".join(name.partition("/")[:2]) for name in files)
    return f"Wrote {', '.join(names)} to {folder}"


def _is_taken(folder: Path) -> bool:
    return os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir()))


def _free_name(folder: Path) -> Path:
    others = (Path(f"{folder}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([folder], others) if not _is_taken(path))
