"""Runs the release and today's code as processes, on copies of what the release stored.

Nothing here imports Sottovoce, so these tests hold however the package is arranged.
"""

import base64
import csv
import io
import json
import lzma
import os
import re
import socket
import sqlite3
import subprocess
import sys
import tarfile
import time
import zlib
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

RELEASE = "572e1c9"
HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
STORED, SURFACE = HERE / RELEASE / "stored.tar.xz", HERE / RELEASE / "surface.json"
HOST = "127.0.0.1"
PASSWORD = "a throwaway test password"
PATIENCE = 600  # seconds; only a failure on a busy machine waits this long

_SEVERAL = """
import json, runpy, sys
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        runpy.run_module("sottovoce", run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    print(end="\\0")
"""


def unpack_release(folder):
    """Return a folder that holds the release's source, or None if this clone lacks the commit."""
    try:
        command = ["git", "-C", CHECKOUT, "archive", RELEASE, "sottovoce", "deploy"]
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None
    return _extract(archive, folder)


def unpack_stored(folder):
    """Unpack the release's files, and move every address in them to a port that is free now.

    The release kept no checksum over a port, so these are still files that it could have written.
    """
    _extract(_stored(), folder)
    gateway, devices, enrolment, staff = free_ports(4)
    for path in folder.glob("*/coordinator.sqlite"):
        _execute(path, "UPDATE settings SET port = ?", gateway)
    statement = "UPDATE address SET devices = ?, enrolment = ?, staff = ?"
    _execute(folder / "hub/hub.sqlite", statement, devices, enrolment, staff)
    for pattern, port in (("*/connection.json", gateway), ("*/link/enrolment.json", devices)):
        for path in folder.glob(pattern):
            path.write_text(json.dumps(read_json(path) | {"port": port}, indent=1))
    _readdress(folder / "site.invitation", gateway)
    _readdress(folder / "device.invitation", enrolment, port=devices)
    return folder


@cache
def _stored():
    return lzma.decompress(STORED.read_bytes())


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def _extract(data, folder):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(folder)
    return folder


def _execute(path, statement, *values):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement, values)


def _readdress(path, to, **new_terms):
    head, body = path.read_text().strip().rsplit(".", 1)
    facts, authority = zlib.decompress(base64.urlsafe_b64decode(body + "==")).split(b"\n", 1)
    host, _, secret, terms = json.loads(facts)
    facts = json.dumps([host, to, secret, terms | new_terms], separators=(",", ":")).encode()
    body = base64.urlsafe_b64encode(zlib.compress(facts + b"\n" + authority, 9)).decode().rstrip("=")
    path.write_text(f"{head}.{body}\n")


@dataclass(frozen=True)
class Installation:
    """The Sottovoce in the folder ``source``, at work in the folder ``root``."""

    source: Path
    root: Path

    @property
    def _where(self):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not (name.lower().endswith("_proxy") or name.startswith("SOTTOVOCE_"))
        }
        chosen = {
            "PYTHONPATH": str(self.source),
            "SOTTOVOCE_STATE": str(self.root / "state"),
            "SOTTOVOCE_CACHE": str(self.root / "cache"),
            "PYTHONDONTWRITEBYTECODE": "",  # or each of the many processes compiles the package
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }
        return {"cwd": self.root, "env": inherited | chosen}

    def python(self, *arguments, status=0, stdin=""):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=PATIENCE, **self._where
        )
        assert done.returncode == status, f"{arguments} gave {done.returncode}:\n{done.stdout}{done.stderr}"
        return done

    def run(self, command, **options):
        """Run ``sottovoce COMMAND``, and check its exit status."""
        return self.python("-m", "sottovoce", *command.split(), **options)

    def json(self, command, **options):
        return json.loads(self.run(f"{command} --json", **options).stdout)

    def outputs(self, *commands):
        """Return what each command prints. They share one process, to save their imports."""
        listed = json.dumps([command.split() for command in commands])
        return self.python("-c", _SEVERAL, listed).stdout.split("\0")[:-1]

    def refusal(self, command):
        """Return the words in which a command is refused."""
        said = self.run(command, status=1).stderr
        assert "Error: " in said and "Traceback" not in said, said
        return said

    @contextmanager
    def serving(self, name, command, module="sottovoce"):
        """Keep a command running, with its output in NAME.out and NAME.log."""
        with (self.root / f"{name}.out").open("wb") as out, (self.root / f"{name}.log").open("wb") as log:
            arguments = [sys.executable, "-u", "-m", module, *command.split()]
            process = subprocess.Popen(
                arguments, stdin=subprocess.PIPE, stdout=out, stderr=log, **self._where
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
        with self.serving("hub", f"hub serve --listen {HOST}") as service:
            until(service.lines, "the hub")
            yield

    def submit(self, study, options=""):
        """Submit a study file, and return its hash."""
        return self.run(f"server submit {study} --synthetic {options}").stdout.split()[-1]

    def ended(self, hash_):
        """Wait for a study to finish, and return its folder. The log costs less to watch than the status."""

        def ends():
            ending = events(self.root / "coordinator", "finished", "paused")
            return [event for event in ending if event["facts"]["study"].startswith(hash_)]

        (end,) = until(ends, "the study to end")
        assert end["kind"] == "finished", end
        return self.root / "coordinator/studies" / hash_

    def seen_by_hub(self, label, **wanted):
        """Wait until the hub says this of a device, and return the hub's status."""

        def matching():
            status = self.json("hub status")
            return wanted.items() <= named(status["devices"], "label")[label].items() and status

        return until(matching, f"{label} to have {wanted}", every=1)


@dataclass(frozen=True)
class Service:
    process: subprocess.Popen
    out: Path

    def lines(self):
        return self.out.read_text().split("\n")[:-1]

    def hear(self, recording, ticks):
        """Play a recording over and over to ``edge run --input - --json``, and return the new ticks."""
        import numpy as np
        import soundfile

        before = len(self.lines())
        samples = np.resize(soundfile.read(recording, dtype="int16")[0], ticks * 5 * 16_000)
        self.process.stdin.write(samples.astype("<i2").tobytes())
        self.process.stdin.flush()
        until(lambda: len(self.lines()) == before + ticks, "the ticks")
        return [json.loads(line) for line in self.lines()[before:]]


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


def events(party, *kinds):
    logged = map(json.loads, (party / "events.jsonl").read_text().split("\n")[:-1])
    return [event for event in logged if event["kind"] in kinds]


def named(items, key="name"):
    return {item[key]: item for item in items}


def read_json(path):
    return json.loads(path.read_bytes())


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def site_reports(root, hash_):
    return [read_json(path) for path in root.glob(f"*/reports/{hash_[:16]}.json")]


def columns_of(text):
    return next(csv.reader(io.StringIO(text)))


def keys_of(value, prefix=""):
    """Return the path of every key in some JSON, as ``privacy.sites[].epsilon``."""
    if isinstance(value, list):
        return {path for item in value for path in keys_of(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    paths = {f"{prefix}.{key}".lstrip("."): item for key, item in value.items()}
    return set(paths).union(*(keys_of(item, path) for path, item in paths.items()))


@cache
def pinned():
    return read_json(SURFACE)


def lost_keys(output, value):
    """Return the keys that the release had in this output, and that ``value`` lacks.

    Which attackers and differences can be measured depends on the numbers, so any one stands for all.
    """
    then, now = (
        {re.sub(r"\b(attackers|differences)\.[^.]+", r"\1.*", path) for path in paths}
        for paths in (pinned()["keys"][output], keys_of(value))
    )
    return sorted(then - now)
