"""What the benchmarks share: how sides are timed and compared, and what they report."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from sottovoce.errors import SottovoceError

Side = Callable[[], object]


@dataclass(frozen=True)
class Measured:
    """One benchmark's ratios, and the figures behind them."""

    ratios: dict[str, float]
    details: dict[str, Any] = field(default_factory=dict)


class NoPeerError(SottovoceError):
    """A benchmark's peer cannot run here, so it has no ratio."""


class DisagreementError(SottovoceError):
    """Two sides gave different results, so comparing their times would mean nothing."""


def require(module: str, package: str) -> None:
    """Raise unless a peer is installed."""
    if importlib.util.find_spec(module) is None:
        raise NoPeerError(f'{package} is not installed. In the checkout, run: pip install ".[bench]"')


def check_same(peer: str, ours: ArrayLike, theirs: ArrayLike, *, tolerance: float) -> float:
    """Return the distance between two results over the size of ours, if it is within the tolerance."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    distance = float(np.linalg.norm(ours - theirs) / np.linalg.norm(ours))
    if not distance <= tolerance:
        raise DisagreementError(f"{peer} differs from our result by {distance:.2g}, over {tolerance:g}.")
    return distance


def side_by_side(sides: Mapping[str, Side], *, turns: int) -> dict[str, float]:
    """Return each side's median seconds. They take turns, so a busy moment falls on all alike.

    On one thread they are seconds of CPU, which other work on the machine hardly changes.
    """
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(turns):
        for name, side in sides.items():
            started = clock()
            side()
            seconds[name].append(clock() - started)
    return {name: statistics.median(times) for name, times in seconds.items()}
