"""``edge run`` as a process: one loop a folder, the link beside it, signals and systemd's watchdog."""

import ctypes
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from sottovoce.edge.choice import Choice
from sottovoce.edge.folder import Folder
from sottovoce.edge.journal import Journal
from sottovoce.edge.link.enrolment import describe
from sottovoce.edge.loop import Loop
from sottovoce.edge.monitor import Rules, Tick
from sottovoce.edge.sources import Source
from sottovoce.errors import SottovoceError
from sottovoce.runtime.bundle import Bundle

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


def serve(
    folder: Folder,
    source: Source,
    named: Bundle | None,
    *,
    rules: Rules,
    keep_days: int,
    show: Callable[[Tick], None],
    log: Callable[[str], None],
) -> None:
    """Run until the source ends, a signal asks, or the folder is erased.

    With a ``named`` model there is no link, and the wearer must have been onboarded. An enrolled device
    waits for whatever it lacks, and tells its hub.
    """
    _return_freed_memory()
    choice = _ready_choice(folder, named, log)
    with ExitStack() as stack:
        alone = stack.enter_context(folder.claimed())
        if source.live and not alone:
            raise SottovoceError(f"{folder.path}: another loop is running here. Stop it first.")
        stop = stack.enter_context(_stop_signal())
        journal = Journal(folder, log, live=source.live, keep_days=keep_days, wall=time.time, alone=alone)
        if not journal.writes:
            log(
                f"{folder.path}: is in use by a wearer or another loop, so this replay is not stored or sent."
            )
        loop = Loop(folder, source, choice, journal, rules, log)
        if journal.writes and not named:
            from sottovoce.edge.link.agent import Link

            loop.on_change = stack.enter_context(Link(folder.path, loop.health, log)).poke
        stack.enter_context(closing(loop))
        while not (source.ended or stop.is_set() or folder.being_erased):
            if tick := loop.step():
                show(tick)
            _reassure_systemd()
        if folder.being_erased:
            log("Stopping, because the device is being erased.")


def _ready_choice(folder: Folder, named: Bundle | None, log: Callable[[str], None]) -> Choice:
    if folder.being_erased:
        raise SottovoceError(f"{folder.path}: is partly erased. Run `sottovoce edge forget` to finish that.")
    choice = Choice(folder, named, log)
    if named and choice.trouble:
        raise SottovoceError(choice.trouble[1])
    if not (choice.fitted or describe(folder.path)):
        raise SottovoceError(
            f"{folder.path}: is not enrolled with a hub. Run `sottovoce edge enroll`, or give --model."
        )
    return choice


@contextmanager
def _stop_signal() -> Iterator[threading.Event]:
    stop = threading.Event()
    before = {
        number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _return_freed_memory() -> None:
    """Have glibc use one heap and give large blocks back, which by default it keeps for each thread."""
    with suppress(AttributeError, OSError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 128 * 1024)


def _reassure_systemd() -> None:
    """A sound driver can hang for good. Then these stop, and systemd starts the loop again."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.sendto(
                b"WATCHDOG=1", socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address
            )
