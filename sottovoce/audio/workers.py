"""An ordered map over all cores.

joblib's workers are fresh interpreters. Unlike those of ``multiprocessing``, they never run the caller's
script again or inherit its torch.
"""

import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import TypeVar

from sottovoce.errors import SottovoceError

T = TypeVar("T")
R = TypeVar("R")

_TRIAL_SECONDS = 0.3  # work done here first, to learn what an item costs
_WORTH_WORKERS_SECONDS = 1.5
_BATCH_SECONDS = 3  # work handed out at once, which bounds the results that wait in memory
_IDLE_SECONDS = 10  # then a worker ends, and frees its memory for training


def worker_count() -> int:
    """Return how many jobs to run at once: ``$SOTTOVOCE_WORKERS``, or the cores that this process may use."""
    import joblib

    return _asked_workers() or joblib.cpu_count()


def _asked_workers() -> int | None:
    asked = os.environ.get("SOTTOVOCE_WORKERS")
    if not asked:
        return None
    if not (asked.isdecimal() and int(asked)):
        raise SottovoceError(f"SOTTOVOCE_WORKERS is {asked!r}. Set it to a whole number from 1, or unset it.")
    return int(asked)


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield ``function(item)`` in order. Work moves to other processes if enough is seen to remain."""
    _asked_workers()  # a wrong value is refused however little work there is
    spent = 0.0
    for done, item in enumerate(items):
        left = len(items) - done
        if left > 1 and spent > _TRIAL_SECONDS and spent / done * left > _WORTH_WORKERS_SECONDS:
            yield from _map_in_workers(function, items[done:], worker_count(), spent / done)
            return
        started = time.perf_counter()
        result = function(item)
        spent += time.perf_counter() - started
        yield result


def _map_in_workers(function: Callable[[T], R], items: Sequence[T], count: int, cost: float) -> Iterator[R]:
    import joblib

    # Work can arrive while an idle worker is ending. joblib starts another and loses nothing, but warns.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning, "joblib")
    count = min(count, len(items))
    size = count * max(4, int(_BATCH_SECONDS / cost))
    options = {"initializer": _follow_parent, "initargs": (os.getpid(), Path.cwd())}
    try:
        with joblib.parallel_config("loky", inner_max_num_threads=1):
            pool = joblib.Parallel(count, max_nbytes=None, idle_worker_timeout=_IDLE_SECONDS, **options)
        for start in range(0, len(items), size):
            yield from pool(map(joblib.delayed(function), items[start : start + size]))
    except BrokenExecutor as error:
        raise SottovoceError(
            "A worker process ended unexpectedly, perhaps for want of memory. "
            "Run again with SOTTOVOCE_WORKERS=1."
        ) from error


def _follow_parent(parent: int, folder: Path) -> None:
    """Leave Ctrl-C to the parent, and end when it does, however it ends."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(0)

    os.chdir(folder)  # workers are reused, unless these arguments differ
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
