"""Runs Sottovoce's commands on a copy of what a release stored.

It knows Sottovoce only as ``python -m sottovoce``, so it works however the package is arranged.
"""

import csv
import io
import json
import lzma
import os
import re
import runpy
import shutil
import socket
import ssl
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np
import soundfile

from tests.support.paths import RELEASED, ROOT
from tests.support.released.ports import HOST, WEBHOOK_PORT_FILE, move_to_free_ports

FIRST, SECOND = RELEASES = ("572e1c9", "5fa8724")  # 0.1.0 and 0.2.0
HERE = RELEASED
CHECKOUT = ROOT
PASSWORD = "a throwaway test password"
CALM = "corpus/audio/synthetic-002-1-1.flac"  # the wearer of the stored device
PATIENCE = 300  # seconds; only a failure waits this long


def unpack_stored(folder, release=FIRST):
    """Unpack a release's files and its ``facts.json`` into a folder, ready to be served on free ports."""
    extract(_stored(release), folder)
    shutil.copy(HERE / release / "facts.json", folder)
    move_to_free_ports(folder)
    return folder


@cache
def _stored(release):
    return lzma.decompress((HERE / release / "stored.tar.xz").read_bytes())


def extract(archive_bytes, folder):
    with tarfile.open(fileobj=io.BytesIO(archive_bytes)) as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(folder)
    return folder


@dataclass(frozen=True)
class Installation:
    """Sottovoce at work in the folder ``root``.

    Commands run in this process, which saves their imports. Services run as processes, from ``source``.
    """

    root: Path
    source: Path = CHECKOUT

    @property
    def environment(self):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not (name.lower().endswith("_proxy") or name.startswith("SOTTOVOCE_"))
        }
        return inherited | {
            "PYTHONPATH": str(self.source),
            "SOTTOVOCE_STATE": str(self.root / "state"),
            "SOTTOVOCE_CACHE": str(self.root / "cache"),
            "SOTTOVOCE_MODELS": str(self.root),
            "SOTTOVOCE_WORKERS": "1",
            "OMP_NUM_THREADS": "1",
        }

    @contextmanager
    def entered(self):
        """Give this process the installation's folder and environment."""
        with chdir(self.root), patch.dict(os.environ, self.environment, clear=True):
            yield

    def attempt(self, command, stdin=""):
        """Run ``sottovoce COMMAND``, and return how it ended."""
        out = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
        err = io.StringIO()
        arguments = ["sottovoce", *command.split()]
        status = 0
        with (
            self.entered(),
            patch.multiple(sys, argv=arguments, stdin=io.StringIO(stdin)),
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            try:
                runpy.run_module("sottovoce", run_name="__main__")
            except SystemExit as end:
                status = end.code or 0
        if isinstance(status, str):
            err.write(status)
            status = 1
        return subprocess.CompletedProcess(arguments, status, out.buffer.getvalue().decode(), err.getvalue())

    def run(self, command, stdin=""):
        """Run a command that must succeed, and return what it printed."""
        done = self.attempt(command, stdin)
        assert done.returncode == 0, f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def json(self, command):
        return json.loads(self.run(f"{command} --json"))

    def refusal(self, command):
        """Return the words in which a command is refused."""
        done = self.attempt(command)
        assert done.returncode == 1 and "Error: " in done.stderr, done
        return done.stderr

    @contextmanager
    def serving(self, name, command):
        """Keep a command running, with its output in NAME.out and NAME.log."""
        arguments = [sys.executable, "-u", "-m", "sottovoce", *command.split()]
        with (self.root / f"{name}.out").open("wb") as out, (self.root / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                arguments, stdin=subprocess.PIPE, stdout=out, stderr=log, cwd=self.root, env=self.environment
            )
        service = Service(process, self.root / f"{name}.out")
        _RUNNING.append(service)
        try:
            yield service
        finally:
            _RUNNING.remove(service)
            process.terminate()
            try:
                process.communicate(timeout=60)
            finally:
                process.kill()

    @contextmanager
    def coordinator(self, options=""):
        command = f"server start --listen {HOST} --status-port 0 {options}"
        with self.serving("coordinator", command) as service:
            log = service.out.with_suffix(".log")
            address = until(lambda: re.search(rf"{HOST}:(\d+)\D", log.read_text()), "the coordinator")
            until(lambda: _listens(int(address[1])), "the gateway")
            yield

    def site(self, name):
        return self.serving(name, f"site start --site {name} --corpus corpus/{name}.csv")

    @contextmanager
    def hub(self):
        """Serve the hub and the webhook of its alerts. Yield the list of alerts that have arrived."""
        port = int((self.root / WEBHOOK_PORT_FILE).read_text())
        with _webhook(port) as alerts, self.serving("hub", f"hub serve --listen {HOST}") as service:
            until(service.lines, "the hub")
            yield alerts

    @contextmanager
    def staff_page(self):
        trust = ssl.create_default_context(cafile=self.root / "hub/authority.crt")
        url = f"https://{HOST}:{self.json('hub status')['address']['staff']}"
        with httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=PATIENCE) as client:
            yield client

    def submit(self, study, options=""):
        """Submit a study file, and return its hash."""
        said = self.run(f"server submit {study} --synthetic {options}")
        return re.search(r"site approve ([0-9a-f]+)", said)[1]

    def ended(self, hash_):
        """Wait until a study has finished or paused, and return the coordinator's status of it."""

        def at_rest():
            study = named(self.json("server status")["studies"], "hash")[hash_]
            return study["state"] in ("finished", "paused") and study

        return until(at_rest, "the study to end", every=0.5)

    def finished(self, hash_):
        """Wait for a study to finish, and return its folder."""
        study = self.ended(hash_)
        assert study["state"] == "finished", study
        return self.root / "coordinator/studies" / hash_

    def seen_by_hub(self, label, **wanted):
        """Wait until the hub says this of a device, and return the hub's status."""

        def matching():
            status = self.json("hub status")
            return wanted.items() <= named(status["devices"], "label")[label].items() and status

        return until(matching, f"{label} to have {wanted}", every=0.3)


@dataclass(frozen=True)
class Service:
    process: subprocess.Popen
    out: Path

    def lines(self):
        return self.out.read_text().split("\n")[:-1]

    def hear(self, recording, ticks):
        """Play a recording over and over to ``edge run --input - --json``, and return the new ticks."""
        before = len(self.lines())
        samples = np.resize(soundfile.read(recording, dtype="int16")[0], ticks * 5 * 16_000)
        self.process.stdin.write(samples.astype("<i2").tobytes())
        self.process.stdin.flush()
        until(lambda: len(self.lines()) == before + ticks, "the ticks")
        return [json.loads(line) for line in self.lines()[before:]]


@contextmanager
def _webhook(port):
    alerts = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            alerts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer((HOST, port), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield alerts
        finally:
            server.shutdown()


_RUNNING = []


def until(found, what, every=0.1):
    """Return what ``found`` first gives. If a service ends or time runs out, fail with the logs."""
    deadline = time.monotonic() + PATIENCE
    while not (result := found()):
        if time.monotonic() > deadline or any(service.process.poll() is not None for service in _RUNNING):
            logs = [service.out.with_suffix(".log") for service in _RUNNING]
            tails = [f"{log.name}:\n{log.read_text()[-2000:]}" for log in logs]
            raise AssertionError("\n".join([f"Gave up waiting for {what}.", *tails]))
        time.sleep(every)
    return result


def _listens(port):
    with socket.socket() as line:
        return line.connect_ex((HOST, port)) == 0


def sign_in(page, name, password=PASSWORD):
    """Say whether the hub's staff page lets someone in."""
    return page.post("/sign-in", data={"name": name, "password": password}).status_code == 303


def hidden_fields(html):
    return dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', html))


def record_outcome(page, flag, outcome, note=""):
    """Fill in the form of a flag, as ``hub status --json`` lists it."""
    owner = "wearer" if "wearer" in flag else "device"  # the fixtures are made through 0.2's form
    form = page.get("/acknowledge", params={owner: flag[owner], "flag": flag["id"]})
    saved = page.post("/acknowledge", data=hidden_fields(form.text) | {"outcome": outcome, "note": note})
    assert saved.status_code == 303, saved.text


def events(party, *kinds):
    logged = map(json.loads, (party / "events.jsonl").read_text().split("\n")[:-1])
    return [event for event in logged if event["kind"] in kinds]


def named(items, key="name"):
    return {item[key]: item for item in items}


def read_json(path):
    return json.loads(path.read_bytes())


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))
