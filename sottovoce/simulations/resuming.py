"""Lets a simulation that was cut short go on, when the same study is run on the same people again."""

import hashlib
import inspect
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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
from sottovoce.server.checkpoints import CHECKPOINT, NOT_KEPT, Checkpoint, CheckpointFile
from sottovoce.simulations.partition import Enrolled
from sottovoce.strategies.plan import charges_of, histogram_parts
from sottovoce.study.schema import Study

_FIRST_RELEASES = "[0-9a-f]" * 32  # its folders' names; today's are longer


@contextmanager
def kept_until_done(
    root: Path, study: Study, sites: Sequence[Enrolled], progress: Progress, *, resume: bool
) -> Iterator[CheckpointFile]:
    """Yield a checkpoint file that is removed only when the block has ended well.

    A second run of the same thing at the same time is a run of its own, and keeps none.
    """
    (folder := root / run_name(study, sites)).mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        held = FileLock(folder / "lock", blocking=False).acquire()
    except Timeout:
        yield NOT_KEPT
        return
    with held:
        checkpoints, at = CheckpointFile(path := folder / CHECKPOINT), None
        try:
            if resume:
                at = checkpoints.load(study) or _adopted(root, study, sites, path, progress)
        except SottovoceError:  # nothing of it was released, so it costs only time
            progress.note(f"{path}: is damaged, so the run starts afresh.")
        if done := at and sum(at.rounds_done(study)):
            progress.note(f"Going on from an unfinished run, after {done} rounds. --no-resume starts afresh.")
        else:
            path.unlink(missing_ok=True)
        yield checkpoints
        rmtree(folder, ignore_errors=True)


def already_spent(study: Study, at: Checkpoint | None) -> Counter[Charge]:
    """Return what a site can have spent on all that a checkpoint holds.

    Replies that a kill cut short were never used, and went with their throwaway ledgers.
    """
    if at is None:
        return Counter()
    charges = list(charges_of(study))
    drawn = [charges[part] for purpose, part in histogram_parts(study).items() if at.holds(purpose)]
    return +Counter(dict(zip(charges, at.rounds_done(study), strict=False))) + Counter(drawn)


def run_name(study: Study, sites: Sequence[Enrolled]) -> str:
    """Return a hash of all that decides the rounds: the code, the study, the people and their labels."""
    digest = hashlib.sha256(f"{__version__} {study.digest()} {public_weights('public').digest}".encode())
    for name in study.objective_names:
        digest.update(_source(OBJECTIVES[name]))
    for site in sites:
        digest.update(repr(site.card).encode(errors="surrogatepass"))
        for speaker in [*site.training, *site.held_out]:
            # A recording counts by its content, so a corpus that was moved or made anew is still the same.
            person, keys = speaker.participant, [entry.key for entry in speaker.entries]
            recordings = [replace(recording, source=None, name="") for recording in person.recordings]  # type: ignore[arg-type]
            digest.update(ascii((replace(person, recordings=()), recordings, keys)).encode())
    return digest.hexdigest()[:40]


def _adopted(
    root: Path, study: Study, sites: Sequence[Enrolled], path: Path, progress: Progress
) -> Checkpoint | None:
    """Take over a run that the first release left. It is named by a hash of code that is no longer here."""
    for earlier in root.glob(f"{_FIRST_RELEASES}/{CHECKPOINT}"):
        with suppress(SottovoceError, Timeout), FileLock(earlier.with_name("lock"), blocking=False):
            if (at := CheckpointFile(earlier).load(study)) and set(at.cards) == {site.card for site in sites}:
                progress.warn(
                    "The first rounds come from a checkpoint of an earlier Sottovoce, with the same study "
                    "and sites. It does not say who trained: if that was other people, add --no-resume."
                )
                earlier.replace(path)
                rmtree(earlier.parent)
                return at
    return None


def _source(objective: type) -> bytes:
    """Code that has no file, as in a notebook, may have changed unseen, so its run is never the same.

    Torch's base class is left out: other libraries add methods to it as they run.
    """
    kinds = [kind for kind in objective.__mro__ if kind is not nn.Module]
    methods = [member for kind in kinds for member in vars(kind).values() if inspect.isfunction(member)]
    paths = sorted({Path(method.__code__.co_filename) for method in methods})
    return b"".join(path.read_bytes() if path.is_file() else os.urandom(16) for path in paths)
