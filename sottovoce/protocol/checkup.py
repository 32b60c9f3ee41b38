"""The usual reasons that a site cannot reach its coordinator, tried one by one."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sottovoce import __version__
from sottovoce.errors import SottovoceError
from sottovoce.net.pki.identity import clock_fault
from sottovoce.protocol.route import Route, RouteError
from sottovoce.protocol.sites import HELLO, PROTOCOL, printable


@dataclass(frozen=True)
class Check:
    """One finding. If it failed, ``detail`` has the cure."""

    name: str
    passed: bool
    detail: str


def versions() -> dict[str, Any]:
    """Return what must be the same at a site and at the coordinator."""
    return {"protocol": PROTOCOL, "sottovoce": __version__, "flower": version("flwr")}


def route_checks(route: Route) -> Iterator[Check]:
    """Check the way to a gateway, then the two clocks and the two versions."""
    try:
        hello, now = route.ask(HELLO), time.time()
    except RouteError as error:
        yield Check(error.cause, False, str(error))
        return
    yield Check("connection", True, f"{route.address} answers, with a valid certificate for that name.")
    theirs = hello.get("time")
    ahead = now - theirs if isinstance(theirs, float) else 0.0
    fault = clock_fault(ahead)
    yield Check("clock", not fault, fault or f"It is within {abs(ahead):.1f} s of the coordinator's.")
    same = all(hello.get(part) == ours for part, ours in versions().items())
    differ = f"The coordinator runs {_named(hello)}, and this machine {_named(versions())}. Install the same."
    yield Check("version", same, f"Both run {_named(hello)}." if same else differ)


def permission_check(folder: Path, *secrets: Path) -> Check:
    """Check that a folder and its secret files are their owner's alone."""
    if exposed := [str(path) for path in (folder, *secrets) if path.exists() and path.stat().st_mode & 0o077]:
        return Check("permissions", False, f"Others can read {', '.join(exposed)}. Run chmod go= on each.")
    return Check("permissions", True, f"Only its owner can read {folder}.")


def log_check(count: Callable[[], int]) -> Check:
    """Check an event log, by a function that verifies and counts its events."""
    try:
        return Check("event log", True, f"Its {count():,} events are verified.")
    except SottovoceError as error:
        return Check("event log", False, str(error))


def _named(facts: dict[str, Any]) -> str:
    return printable(
        f"Sottovoce {facts.get('sottovoce')} (protocol {facts.get('protocol')}, Flower {facts.get('flower')})"
    )
