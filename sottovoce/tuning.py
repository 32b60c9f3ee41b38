"""Process-wide settings that speed up starting and training. Only a command changes them."""

import atexit
import ctypes
import gc
import os
import platform
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENAS = -1, -3, -8  # glibc's names for them
_KEPT_BYTES, _LARGEST_BLOCK_BYTES = 1 << 30, 32 << 20
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def tune_for_training() -> None:
    """Call this before torch is imported."""
    # By default torch's idle threads spin, which makes a run several times slower on a shared machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # the same for NumPy's and SciPy's; 4 is the least
    # These skip imports that no command needs: pydantic's search for plug-ins, and httpx's own command line.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # Imports make a million lasting objects, and by default the collector keeps searching them for cycles.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or Python would spend half a second taking torch's objects apart
    # glibc hands large freed blocks back to the system, and each batch then pays to have them mapped again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK_BYTES)
        libc.mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_ARENAS, 1)  # a thread's own arena would hand them back regardless


def trim_heap() -> None:
    """Hand free memory back to the system. Small lasting objects among large buffers fragment the heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
