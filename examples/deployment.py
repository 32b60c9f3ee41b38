"""A coordinator and its sites as real processes on one machine, driven by the commands that people use."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from click.testing import CliRunner, Result
from typer.main import get_command

from sottovoce.cli.main import app
from sottovoce.errors import SottovoceError
from sottovoce.net.supervision import free_port, stop
from sottovoce.protocol.checkup import route_checks
from sottovoce.server.folder import CoordinatorFolder

T = TypeVar("T")
COORDINATOR = "coordinator"
_SOTTOVOCE = (sys.executable, "-m", "sottovoce")
_COMMAND_LINE = get_command(app)


class LocalDeployment:
    """Everything is kept under ``root``. Use it in a ``with`` block, which stops what was started.

    The services are processes. Short commands run in this one, which saves each of them its imports.
    """

    def __init__(self, root: Path, host: str = "127.0.0.1") -> None:
        self.root = root
        self.host = host
        self.port = free_port()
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

    def invoke(self, *arguments: object) -> Result:
        """Run a ``sottovoce`` command. Bad input raises ``SottovoceError``."""
        environment = dict.fromkeys(os.environ) | self.environment
        words = [str(argument) for argument in arguments]
        return CliRunner().invoke(_COMMAND_LINE, words, env=environment, catch_exceptions=False)

    def run(self, *arguments: object) -> str:
        """Run a ``sottovoce`` command that must succeed, and return its output."""
        result = self.invoke(*arguments)
        if result.exit_code:
            raise SottovoceError(result.output)
        return result.stdout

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

    def submit(self, study: Path | str, *options: object) -> str:
        """Submit a study on synthetic data, and return its hash."""
        return self.run("server", "submit", study, "--synthetic", *options).split()[-1]

    def status(self) -> dict[str, Any]:
        """Return the coordinator's status."""
        return json.loads(self.run("server", "status", "--json"))

    def study(self, hash_: str) -> dict[str, Any]:
        """Return a study's part of the coordinator's status."""
        return next(study for study in self.status()["studies"] if study["hash"] == hash_)

    def ended(self, hash_: str, seconds: float = 600, every: float = 0.2) -> dict[str, Any]:
        """Wait until a study has finished, paused or been cancelled, and return its status."""

        def status_if_ended() -> dict[str, Any] | None:
            study = self.study(hash_)
            return None if study["state"] in ("queued", "running") else study

        return self.until(status_if_ended, "the study to end", seconds, every)

    def until(self, found: Callable[[], T | None], what: str, seconds: float = 300, every: float = 0.2) -> T:
        """Return what ``found`` first gives. If it never does, the error holds the end of each log."""
        deadline = time.monotonic() + seconds
        while not (result := found()):
            has_service_ended = any(service.poll() is not None for service in self.services.values())
            if has_service_ended or time.monotonic() > deadline:
                logs = [f"{log.name}:\n{log.read_text()[-1500:]}" for log in sorted(self.root.glob("*.log"))]
                raise SottovoceError("\n".join([f"Gave up waiting for {what}.", *logs]))
            time.sleep(every)
        return result
