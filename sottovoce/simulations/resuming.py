"""Lets a simulation that was cut short go on, when the same study is run on the same people again."""

import hashlib
import inspect
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from shutil import rmtree

from filelock import FileLock, Timeout
from torch import nn

from sottovoce import __version__
from sottovoce.errors import SottovoceError
from sottovoce.methods.objective import OBJECTIVES
from sottovoce.models.encoders.registry import shipped_digests
from sottovoce.progress import Progress
from sottovoce.server.checkpoints import CHECKPOINT, NOT_KEPT, CheckpointFile
from sottovoce.simulations.partition import Enrolled
from sottovoce.study.schema import Study


@contextmanager
def kept_until_done(
    root: Path, study: Study, sites: Sequence[Enrolled], progress: Progress, *, resume: bool
) -> Iterator[CheckpointFile]:
    """Yield a checkpoint file that is removed only when the block has ended well.

    A second run of the same thing at the same time is a run of its own, and keeps none.
    """
    folder = root / run_name(study, sites)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        held = FileLock(folder / "lock", blocking=False).acquire()
    except Timeout:
        yield NOT_KEPT
        return
    with held:
        path = folder / CHECKPOINT
        checkpoints = CheckpointFile(path)
        checkpoint = None
        try:
            checkpoint = checkpoints.load(study) if resume else None
        except SottovoceError:  # nothing of it was released, so it costs only time
            progress.note(f"{path}: is damaged, so the run starts afresh.")
        if checkpoint and checkpoint.rounds_done(study):
            done = checkpoint.rounds_done(study)
            progress.note(f"Going on from an unfinished run, after {done} rounds. --no-resume starts afresh.")
        else:
            path.unlink(missing_ok=True)
        yield checkpoints
        rmtree(folder, ignore_errors=True)


def run_name(study: Study, sites: Sequence[Enrolled]) -> str:
    """Return a hash of all that decides the rounds: the code, the study, the people and their labels."""
    digest = hashlib.sha256(
        f"{__version__} {study.digest()} {shipped_digests(study.model.backbone)}".encode()
    )
    for name in study.objective_names:
        digest.update(_source(OBJECTIVES[name]))
    for site in sites:
        digest.update(repr((site.name, site.tasks)).encode(errors="surrogatepass"))
        for speaker in [*site.training, *site.held_out]:
            # A recording counts by its content, so a corpus that was moved or made anew is still the same.
            person, keys = speaker.participant, [entry.key for entry in speaker.entries]
            recordings = [replace(recording, source=None, name="") for recording in person.recordings]  # type: ignore[arg-type]
            digest.update(ascii((replace(person, recordings=()), recordings, keys)).encode())
    return digest.hexdigest()[:40]


def _source(objective: type) -> bytes:
    """Code that has no file, as in a notebook, may have changed unseen, so its run is never the same.

    Torch's base class is left out: other libraries add methods to it as they run.
    """
    kinds = [kind for kind in objective.__mro__ if kind is not nn.Module]
    methods = [member for kind in kinds for member in vars(kind).values() if inspect.isfunction(member)]
    paths = sorted({Path(method.__code__.co_filename) for method in methods})
    return b"".join(path.read_bytes() if path.is_file() else os.urandom(16) for path in paths)
