"""What a command of Sottovoce costs, from its start to its end."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sottovoce.errors import SottovoceError

# A process inherits its parent's peak memory, so the command is started from a small one.
_METER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
sys.exit(status)
"""
_MEMORY_UNITS_A_MEGABYTE = 1e6 if sys.platform == "darwin" else 1e3


@dataclass(frozen=True)
class Cost:
    """A command's time and memory. The CPU time includes that of its workers."""

    seconds: float
    cpu_seconds: float
    peak_megabytes: float


def cost_of(arguments: Sequence[object], folder: Path, **environment: str) -> Cost:
    """Run a command in this folder, with the feature cache there."""
    command = [sys.executable, "-m", "sottovoce", *map(str, arguments)]
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _METER, *command],
        cwd=folder,
        env=os.environ | environment | {"SOTTOVOCE_CACHE": str(folder / "cache")},
        capture_output=True,
        text=True,
        check=False,
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        raise SottovoceError(f"sottovoce {arguments[0]} failed: {done.stderr.strip()[-500:]}")
    cpu_seconds, peak = map(float, done.stdout.split())
    return Cost(seconds, cpu_seconds, peak / _MEMORY_UNITS_A_MEGABYTE)
