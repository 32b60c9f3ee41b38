"""Lets a simulation that was killed go on, when the same study is run on the same people again."""

import hashlib
import inspect
import os
from collections import Counter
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
from sottovoce.models.public import public_weights
from sottovoce.privacy.budget import Charge
from sottovoce.progress import Progress
from sottovoce.server.checkpoints import NOT_KEPT, CheckpointFile
from sottovoce.simulations.partition import Enrolled
from sottovoce.strategies.plan import charges_of
from sottovoce.study.schema import Study


@contextmanager
def kept_until_done(
    folder: Path, study: Study, progress: Progress, *, resume: bool
) -> Iterator[CheckpointFile]:
    """Yield checkpoints that outlast a kill or Ctrl-C, and are removed when the block ends otherwise.

    A second run of the same thing at the same time is a run of its own, and keeps none.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        held = FileLock(folder / "lock", blocking=False).acquire()
    except Timeout:
        yield NOT_KEPT
        return
    with held:
        checkpoints = CheckpointFile(path := folder / "checkpoint.safetensors")
        if done := resume and _rounds_done(study, checkpoints):
            progress.note(f"Going on from an unfinished run, after {done} rounds. --no-resume starts afresh.")
        else:
            path.unlink(missing_ok=True)
        try:
            yield checkpoints
        except SottovoceError:
            rmtree(folder, ignore_errors=True)
            raise
        rmtree(folder, ignore_errors=True)


def already_spent(study: Study, checkpoints: CheckpointFile) -> Counter[Charge]:
    """Return what a site can have spent on the rounds in the checkpoint.

    Replies to the round that a kill cut short were never used, and went with their throwaway ledgers.
    """
    if (at := checkpoints.load(study.digest())) is None:
        return Counter()
    plan = list(charges_of(study).items())[: len(study.stage_runs())]
    return +Counter(
        {
            charge: at.round if stage_run == at.stage_run else planned
            for stage_run, (charge, planned) in enumerate(plan[: at.stage_run + 1])
        }
    )


def run_name(study: Study, enrolled: Sequence[Enrolled]) -> str:
    """Return a hash of all that decides the rounds: the code, the study, the people and their labels."""
    digest = hashlib.sha256(f"{__version__} {study.digest()} {public_weights('public').digest}".encode())
    for name in study.objective_names:
        digest.update(_source(OBJECTIVES[name]))
    for site in enrolled:
        digest.update(repr(site.card).encode(errors="surrogatepass"))
        for speaker in site.training:
            # A recording counts by its content, so a corpus that was moved or made anew is still the same.
            person, keys = speaker.participant, [entry.key for entry in speaker.entries]
            recordings = [replace(recording, source=None, name="") for recording in person.recordings]  # type: ignore[arg-type]
            digest.update(ascii((replace(person, recordings=()), recordings, keys)).encode())
    return digest.hexdigest()[:32]


def _rounds_done(study: Study, checkpoints: CheckpointFile) -> int:
    try:
        return already_spent(study, checkpoints).total()
    except SottovoceError:  # a damaged checkpoint costs only time
        return 0


def _source(objective: type) -> bytes:
    """Code that has no file, as in a notebook, may have changed unseen, so its run is never the same.

    Torch's base class is left out: other libraries add methods to it as they run.
    """
    kinds = [kind for kind in objective.__mro__ if kind is not nn.Module]
    methods = [own for kind in kinds for own in vars(kind).values() if inspect.isfunction(own)]
    paths = sorted({Path(method.__code__.co_filename) for method in methods})
    return b"".join(path.read_bytes() if path.is_file() else os.urandom(16) for path in paths)
