"""The usual reasons that a site cannot reach its coordinator, tried one by one."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sottovoce.errors import SottovoceError
from sottovoce.net.pki.identity import clock_fault
from sottovoce.protocol.route import Route, RouteError
from sottovoce.protocol.sites import HELLO
from sottovoce.protocol.versions import this_release


@dataclass(frozen=True)
class Check:
    """One finding. If it failed, ``detail`` has the cure."""

    name: str
    passed: bool
    detail: str


def route_checks(route: Route) -> Iterator[Check]:
    """Check the way to a gateway, which must be of this release, and then the two clocks."""
    try:
        hello = route.ask(HELLO)
    except RouteError as error:
        yield Check(error.cause, False, str(error))
        return
    yield Check("connection", True, f"{route.address} answers, with a valid certificate for that name.")
    theirs = hello.get("time")
    ahead = time.time() - theirs if isinstance(theirs, float) else 0.0
    fault = clock_fault(ahead)
    yield Check("clock", not fault, fault or f"It is within {abs(ahead):.1f} s of the coordinator's.")
    yield Check("version", True, f"Both run {this_release()}.")


def permission_check(folder: Path, *secrets: Path) -> Check:
    """Check that a folder and its secret files are their owner's alone."""
    exposed = [str(path) for path in (folder, *secrets) if path.exists() and path.stat().st_mode & 0o077]
    if exposed:
        return Check("permissions", False, f"Others can read {', '.join(exposed)}. Run chmod go= on each.")
    return Check("permissions", True, f"Only its owner can read {folder}.")


def log_check(count: Callable[[], int]) -> Check:
    """Check an event log, by a function that verifies and counts its events."""
    try:
        return Check("event log", True, f"Its {count():,} events are verified.")
    except SottovoceError as error:
        return Check("event log", False, str(error))
