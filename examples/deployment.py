"""A coordinator and its sites as real processes on one machine, driven by the commands that people use."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from sottovoce.errors import SottovoceError
from sottovoce.net.supervision import free_port, stop
from sottovoce.protocol.checkup import route_checks
from sottovoce.server.folder import CoordinatorFolder

T = TypeVar("T")
COORDINATOR = "coordinator"
_SOTTOVOCE = (sys.executable, "-m", "sottovoce")
_COMMAND_SECONDS = 600


class LocalDeployment:
    """Everything is kept under ``root``. Use it in a ``with`` block, which stops what was started."""

    def __init__(self, root: Path, host: str = "127.0.0.1") -> None:
        self.root, self.host, self.port = root, host, free_port()
        self.services: dict[str, subprocess.Popen[bytes]] = {}
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.environment = inherited | {
            "SOTTOVOCE_SERVER": str(root / COORDINATOR),
            "SOTTOVOCE_STATE": str(root / "state"),
            "SOTTOVOCE_CACHE": str(root / "cache"),
            "OMP_NUM_THREADS": "1",
        }

    def __enter__(self) -> Self:
        self.run("server", "init", "--host", self.host, "--port", self.port)
        return self

    def __exit__(self, *error: object) -> None:
        stop(list(self.services.values()))

    def run(self, *arguments: object) -> str:
        """Run a ``sottovoce`` command, and return its output."""
        command = [*_SOTTOVOCE, *map(str, arguments)]
        done = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=_COMMAND_SECONDS
        )
        if done.returncode:
            raise SottovoceError(f"sottovoce {arguments[0]} failed. {done.stderr.strip()}")
        return done.stdout

    def at(self, site: str, *arguments: object) -> str:
        """Run a ``sottovoce site`` command at one site."""
        return self.run("site", *arguments, "--site", self.root / site)

    def add_site(self, site: str, *options: object, joining: Sequence[object] = ()) -> None:
        """Make a site with these options of ``site init``, invite it, and have it join."""
        self.at(site, "init", "--cohort", site, *options)
        self.at(site, "join", self.run("server", "invite", site).strip(), *joining)

    def pin_each_other(self, sites: Sequence[str]) -> None:
        """Have the sites exchange their keys for secure aggregation."""
        lines = [self.at(site, "key").strip() for site in sites]
        for site in sites:
            self.at(site, "pin", *lines)

    def start_coordinator(self, *options: object) -> None:
        """Start the coordinator, and wait until a site could join."""
        self.start(COORDINATOR, "server", "start", "--listen", self.host, "--status-port", 0, *options)
        self.wait_for_gateway()

    def wait_for_gateway(self) -> None:
        """Wait until the gateway answers."""
        route = CoordinatorFolder(self.root / COORDINATOR).route()
        self.until(lambda: all(check.passed for check in route_checks(route)), "the coordinator to start")

    def start_site(self, site: str, corpus: Path, *options: object, under: Sequence[str] = ()) -> None:
        """Start a site, perhaps under a command such as ``nsenter``."""
        self.start(
            site, "site", "start", "--site", self.root / site, "--corpus", corpus, *options, under=under
        )

    def start(self, name: str, *arguments: object, under: Sequence[str] = ()) -> None:
        """Start a service, whose output goes to ``NAME.log``."""
        with (self.root / f"{name}.log").open("ab") as log:
            command = [*under, *_SOTTOVOCE, *map(str, arguments)]
            self.services[name] = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)

    def submit(self, study: Path, *options: object) -> str:
        """Submit a study on synthetic data, and return its hash."""
        return self.run("server", "submit", study, "--synthetic", *options).split()[-1]

    def study(self, hash_: str) -> dict[str, Any]:
        """Return a study's part of the coordinator's status."""
        studies = json.loads(self.run("server", "status", "--json"))["studies"]
        return next(study for study in studies if study["hash"] == hash_)

    def ended(self, hash_: str, seconds: float = 600, every: float = 0.2) -> dict[str, Any]:
        """Wait until a study has finished, paused or been cancelled, and return its status."""

        def over() -> dict[str, Any] | None:
            return None if (study := self.study(hash_))["state"] in ("queued", "running") else study

        return self.until(over, "the study to end", seconds, every)

    def until(self, found: Callable[[], T | None], what: str, seconds: float = 300, every: float = 0.2) -> T:
        """Return what ``found`` first gives. If it never does, the error holds the end of each log."""
        deadline = time.monotonic() + seconds
        while not (result := found()):
            if time.monotonic() > deadline or any(
                service.poll() is not None for service in self.services.values()
            ):
                logs = [
                    f"{path.name}:\n{path.read_text()[-1500:]}" for path in sorted(self.root.glob("*.log"))
                ]
                raise SottovoceError("\n".join([f"Gave up waiting for {what}.", *logs]))
            time.sleep(every)
        return result
