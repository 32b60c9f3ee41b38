"""Keeps a party's processes running, and leaves none behind.

A child is ``python -m sottovoce.net.supervision module:function arguments``. It ends when its standard input
closes, which happens however its supervisor dies.
"""

import importlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sottovoce.errors import SottovoceError
from sottovoce.storage.files import write_atomically

_LOCK, _FACTS = "lock", "processes.json"
_STOP_SECONDS = 15
_LONGEST_PAUSE_SECONDS = 30
_HEALTHY_SECONDS = 60  # a group that has run this long restarts at once


@dataclass(frozen=True)
class Child:
    """A function that runs for ever in a process of its own. Its arguments reach it as text."""

    name: str
    entry: str  # module:function
    arguments: Sequence[object] = ()

    def start(self) -> subprocess.Popen[bytes]:
        """Start it where Ctrl-C does not reach it, and where no proxy can divert its calls on loopback."""
        environment = {k: v for k, v in os.environ.items() if k.lower() not in ("http_proxy", "all_proxy")}
        environment = {"FLWR_LOG_LEVEL": "ERROR", "OMP_WAIT_POLICY": "PASSIVE"} | environment
        command = [
            sys.executable,
            "-P",
            "-m",
            "sottovoce.net.supervision",
            self.entry,
            *map(str, self.arguments),
        ]
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, env=environment, start_new_session=True, umask=0o077
        )


@dataclass
class _Group:
    """Children that depend on each other. When one ends, it restarts with those that are listed before it."""

    children: Sequence[Child]
    processes: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)
    started: float = 0.0
    due: float = 0.0
    pause: float = 0.0
    failing: dict[str, float] = field(default_factory=dict)  # a child that keeps ending, and when it last did

    def tend(self, ended: Callable[[str, int], None]) -> bool:
        """Start or stop what needs it, and say whether anything did."""
        now = time.monotonic()
        missing = [child for child in self.children if child.name not in self.processes]
        if missing and now >= self.due:
            self.processes |= {child.name: child.start() for child in missing}
            self.started = now
            return True
        names = [child.name for child in self.children if child.name in self.processes]
        for index, name in enumerate(names):
            status = self.processes[name].poll()
            if status is not None:
                ended(name, status)
                stop([self.processes.pop(earlier) for earlier in names[: index + 1]])
                was_healthy = now - self.started > _HEALTHY_SECONDS
                self.pause = 0.5 if was_healthy else min(max(0.5, 2 * self.pause), _LONGEST_PAUSE_SECONDS)
                self.failing = {name: time.time()} if self.pause > 0.5 else {}
                self.due = time.monotonic() + self.pause
                return True
        return False


@contextmanager
def claimed(run: Path) -> Iterator[None]:
    """Be the only supervisor of a folder, until the block or the process ends."""
    run.mkdir(mode=0o700, exist_ok=True)
    try:
        lock = FileLock(run / _LOCK, timeout=1).acquire()  # someone asking for the status holds it briefly
    except Timeout:
        raise SottovoceError(f"{run.parent}: is already running. Stop that one first.") from None
    with lock:
        (run / _FACTS).unlink(missing_ok=True)
        yield


def running(run: Path) -> dict[str, Any] | None:
    """Return a supervisor's facts and ``processes``, or ``None`` if the folder has no supervisor."""
    with suppress(FileNotFoundError):
        facts = dict(json.loads((run / _FACTS).read_bytes()))
        try:
            with FileLock(run / _LOCK, timeout=0.05, poll_interval=0.01):
                return None
        except Timeout:
            return facts
    return None


def service_fault(facts: dict[str, Any] | None) -> str | None:
    """Say what keeps ending in a service that ``running`` found, or return ``None``."""
    since = time.time() - _LONGEST_PAUSE_SECONDS - _HEALTHY_SECONDS
    names = [name for name, at in (facts or {}).get("failing", {}).items() if at > since]
    return f"The {' and the '.join(names)} keeps ending. The service's log says why." if names else None


def supervise(
    run: Path, groups: Sequence[Sequence[Child]], record: Callable[..., None], **facts: object
) -> None:
    """Run the groups in a claimed folder until SIGTERM or SIGINT. ``record`` hears of starts and ends."""
    asked: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: asked.append(number))

    def ended(name: str, status: int) -> None:
        print(f"Warning: the {name} ended with status {status}, and will be restarted.", file=sys.stderr)
        record("restarted", process=name, status=status)

    tended = [_Group(children) for children in groups]
    record("started")
    try:
        while not asked:
            if sum(group.tend(ended) for group in tended):
                ids = {name: process.pid for group in tended for name, process in group.processes.items()}
                failing = {name: at for group in tended for name, at in group.failing.items()}
                stored = json.dumps(facts | {"processes": ids, "failing": failing})
                write_atomically(run / _FACTS, stored.encode(), private=True)
            time.sleep(0.2)
    finally:
        stop([process for group in tended for process in group.processes.values()])
    record("stopped")


def stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Ask processes to end, and kill those that do not."""
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0.0, deadline - time.monotonic()))
        process.kill()
        process.wait()
        if process.stdin:
            process.stdin.close()


def free_port() -> int:
    """Return a port that is free on loopback now."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _end_with_supervisor() -> None:
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)  # a child leads its own group, which holds whatever it started


def _run_child(entry: str, *arguments: str) -> None:
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("sottovoce").addHandler(handler)
    logging.getLogger("sottovoce").setLevel(logging.INFO)
    module, function = entry.split(":")
    try:
        getattr(importlib.import_module(module), function)(*arguments)
    except SottovoceError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    _run_child(*sys.argv[1:])
