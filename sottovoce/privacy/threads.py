"""Torch's threads, shared out among jobs whose operations are mostly too small to split."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]  # gives what ``map`` would


def _take_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first call copies the latest setting of any, which would undo ours
    torch.set_num_threads(count)


@contextmanager
def thread_pool(at_once: int) -> Iterator[ParallelMap]:
    """Yield a ``map`` that runs several jobs at once. It takes only a few ahead, so they need not all fit.

    A job's share of the threads decides its rounding, so it never depends on how many jobs there are.
    """
    cores = torch.get_num_threads()
    workers = min(cores, at_once)
    if workers <= 1:
        yield map
        return
    spare = 1 if at_once > cores else 0  # fills the waits for the disk, and evens out the last jobs
    pool = ThreadPoolExecutor(workers + spare, initializer=_take_threads, initargs=(cores // workers,))

    def spread(work: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
        started: deque[Future[Any]] = deque()
        for job in jobs:
            started.append(pool.submit(work, job))
            if len(started) > 2 * workers:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()

    try:
        yield spread
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
