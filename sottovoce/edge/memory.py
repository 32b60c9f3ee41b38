"""The loop's memory, which is the only place where audio ever is: kept small, and kept off the card."""

import ctypes
import os
import resource
from contextlib import suppress
from pathlib import Path

_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD, _M_ARENA_MAX = -3, -1, -8
_MCL_CURRENT, _MCL_FUTURE, _MCL_ONFAULT = 1, 2, 4
_PROC, _GROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def return_freed_memory() -> None:
    """Have glibc use one heap and give large blocks back, but keep those that the next tick needs again."""
    with suppress(AttributeError, OSError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)


def lock_memory() -> str | None:
    """Keep this process out of swap. If that cannot be done and there is swap, say so.

    zram counts as swap, since it can write pages back to the card.
    """
    if _locked() or not _may_swap():
        return None
    return (
        "swap is on and memory cannot be locked, so audio could reach the disk. Turn swap off with "
        "`sudo swapoff -a`, or allow locking: `LimitMEMLOCK=infinity` in a unit, or "
        "`sudo prlimit --memlock=unlimited --pid $$` in a shell."
    )


def _locked() -> bool:
    # Under a limit it could succeed now, and make a later allocation fail.
    unlimited = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY or os.geteuid() == 0
    return unlimited and ctypes.CDLL(None).mlockall(_MCL_CURRENT | _MCL_FUTURE | _MCL_ONFAULT) == 0


def _may_swap() -> bool:
    """A unit's ``MemorySwapMax=0`` holds only where the memory controller is on, which it is not on a Pi."""
    with suppress(OSError):
        group = (_PROC / "self/cgroup").read_text().rpartition("::/")[2].strip()
        if (_GROUPS / group / "memory.swap.max").read_text().strip() == "0":
            return False
    swaps = _PROC / "swaps"
    return swaps.exists() and len(swaps.read_text().splitlines()) > 1
