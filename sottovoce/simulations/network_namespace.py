"""Runs a module in a network namespace that has loopback alone, and ends all that it starts.

Ray probes outside addresses as it starts, and has no switch to stop that.
"""

import ctypes
import fcntl
import os
import runpy
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sottovoce.errors import SottovoceError

_NEW_USER, _NEW_NETWORK = 0x10000000, 0x40000000
_SET_FLAGS, _UP = 0x8914, 1
_ON_PARENTS_DEATH = 1
_QUIET_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "HF_HUB_OFFLINE": "1"}
_ALONE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # so that Ray takes loopback for its own address


def require_network_namespace() -> None:
    """Raise unless this machine lets a process make a network namespace."""
    if sys.platform != "linux" or subprocess.run(_command(), capture_output=True, check=False).returncode:
        raise SottovoceError(
            "Ray calls outside addresses as it starts, so it is run only in a network namespace of its own, "
            "and this machine allows none. Use Linux with user namespaces turned on."
        )


@contextmanager
def ray_process(
    module: str, *arguments: str, sealed: bool = True, **options: Any
) -> Iterator[subprocess.Popen]:
    """Start a module that uses Ray. Leave it unsealed only to reach a cluster that the user has named."""
    command = _command(module) if sealed else [sys.executable, "-m", module]
    settings = os.environ | _QUIET_RAY | (_ALONE if sealed else {})
    with subprocess.Popen([*command, *arguments], env=settings, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _command(*module: str) -> list[str]:
    return [sys.executable, "-m", "sottovoce.simulations.network_namespace", *module]


def _seal() -> None:
    """It must come before any import that starts a thread."""
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    if libc.unshare(_NEW_NETWORK):
        if libc.unshare(_NEW_USER | _NEW_NETWORK):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{user} {user} 1"),
            ("gid_map", f"{group} {group} 1"),
        ):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    libc.prctl(_ON_PARENTS_DEATH, signal.SIGKILL)  # Ray's own processes follow their driver


if __name__ == "__main__":
    _seal()
    if sys.argv[1:]:
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__")
