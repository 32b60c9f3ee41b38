"""How soon one hub gets a release to many devices, and what that costs it.

Run ``python benchmarks/push.py MODEL [DEVICES]``. First, one real ``edge run`` shows what a device holds in
memory with its link up. Then simulated devices share the machine with the hub: real links, each with its own
key, connection and folder, in ten processes where they take turns to update instead of starting children.
For comparison, as many plain python-tuf clients then fetch the same files from Python's HTTP server, with no
TLS and no known answer.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from tuf.ngclient import Updater

from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.edge.folder import Folder
from sottovoce.edge.hub_client import smoke_test, sync
from sottovoce.edge.hub_client.client import HubClient
from sottovoce.edge.hub_client.joining import join
from sottovoce.edge.hub_client.model_store import ModelStore
from sottovoce.hub import invitations, releases
from sottovoce.hub.creation import create_hub, rotate_key
from sottovoce.hub.database import Hub, open_hub
from sottovoce.hub.repository import Keys
from sottovoce.net.pki.invitations import Invitation
from sottovoce.net.supervision import free_port, stop
from sottovoce.protocol.devices import CATALOGUE, Condition, Health
from sottovoce.runtime.bundle import load_bundle

PROCESSES = 10
ALLOWED = (releases.NO_DP, releases.SIMULATION)


def known_answer(path: Path) -> None:
    """Check a bundle, as a device's child process would."""
    load_bundle(path)


def simulate(invited: dict[Path, Invitation], faults) -> None:
    """Enrol some devices, and keep their links up for as long as the benchmark runs."""
    turn = threading.Lock()

    def in_turn(state: Path, _: object) -> sync.Outcome:
        with turn:
            return sync.run(state)

    def health(models: ModelStore) -> Health:
        return Health(Condition.MONITORING, next((release.digest for release in models.usable()), None), ())

    smoke_test.failure_of, sync.run_in_child = known_answer, in_turn
    for state, invitation in invited.items():
        join(state, invitation, consent=True)
    with ExitStack() as stack:
        for state in invited:
            stack.enter_context(HubClient(Folder(state), partial(health, ModelStore(state)), faults.put))
        multiprocessing.parent_process().join()


@contextmanager
def server(*arguments: object):
    """Run a Python module until the block ends, from when it has printed its first line."""
    command = [sys.executable, "-u", "-m", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        process.stdout.readline()
        yield process
    finally:
        stop([process])


def cpu_seconds(process: subprocess.Popen) -> float:
    """Read a process's CPU time, on Linux."""
    return sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().split()[13:15])) / 100


def peak_megabytes(process: subprocess.Popen) -> float:
    """Read a process's peak resident memory, on Linux."""
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def waited(done: Callable[[], int], count: int) -> list[float]:
    """Return the seconds until each of ``count`` devices was done."""
    started, times = time.monotonic(), []
    while len(times) < count:
        if time.monotonic() - started > 900:
            sys.exit(f"Only {len(times)} of {count} devices were done.")
        time.sleep(0.1)
        times += [time.monotonic() - started] * (done() - len(times))
    return times


def arrivals(hub: Hub, column: str, count: int) -> list[float]:
    """Return the seconds until each device has reported this column."""
    return waited(lambda: hub.row(f"SELECT count({column}) FROM devices")[0], count)


@contextmanager
def new_hub():
    """Make a hub in a temporary folder."""
    with TemporaryDirectory(prefix="sottovoce-push-") as scratch:
        create_hub(folder := Path(scratch) / "hub", "127.0.0.1", 0, Path(scratch) / "root-key")
        with open_hub(folder) as hub:
            yield hub


def serving(hub: Hub):
    """Run the hub's own process."""
    return server("sottovoce", "hub", "serve", "--hub", hub.folder, "--listen", "127.0.0.1")


def one_device(hub: Hub, model: Path) -> None:
    """Onboard a device, then let it score synthetic speech through five withdrawals and new releases."""
    state, rng = hub.folder.parent / "real", np.random.default_rng(0)
    voice, edge = random_voice(rng), [sys.executable, "-m", "sottovoce", "edge"]
    takes = [hub.folder.parent / f"{take}.wav" for take in range(3)]
    for take in takes:
        soundfile.write(take, speak(voice, State(), 10, rng), 16_000)
    minute = (speak(voice, State(), 60, rng) * 32767).astype("<i2").tobytes()
    with serving(hub):
        releases.publish(hub, model, allowed=ALLOWED)
        join(state, invitations.invite(hub, "real", 1), consent=True)
        sync.run(state)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run([*edge, "onboard", *takes, "--state", state, "--accept-agitated"], check=True, **quiet)
        loop = subprocess.Popen(
            [*edge, "run", "--state", state, "--input", "-"], stdin=subprocess.PIPE, **quiet
        )
        try:
            for number in range(1, 6):
                arrivals(hub, "model", 1)
                releases.withdraw(hub, number)
                arrivals(hub, "nullif(model IS NULL, 0)", 1)
                rotate_key(hub, "online", Keys(hub.folder, hub.folder.parent / "root-key"))
                releases.publish(hub, model, allowed=ALLOWED, reinstate=True)
                arrivals(hub, "model", 1)
                loop.stdin.write(minute)
            print(f"One device, with its link: {peak_megabytes(loop):.0f} MB at most.")
        finally:
            stop([loop])


def push(hub: Hub, model: Path, count: int) -> None:
    """Connect the devices, let each finish its first look for updates, then publish."""
    states = [hub.folder.parent / f"device-{index}" for index in range(count)]
    spawn = multiprocessing.get_context("spawn")
    faults = spawn.Queue()
    with serving(hub) as process, ExitStack() as stack:
        workers = []
        for first in range(PROCESSES):
            invited = {state: invitations.invite(hub, state.name, 1) for state in states[first::PROCESSES]}
            worker = spawn.Process(target=simulate, args=(invited, faults))
            worker.start()
            stack.callback(worker.join)
            stack.callback(worker.kill)
            workers.append(worker)

        def connected() -> int:
            if process.poll() is not None or not all(worker.is_alive() for worker in workers):
                sys.exit("The hub, or a process of devices, has ended.")
            return sum((state / "link" / "tuf" / CATALOGUE).exists() for state in states)

        print(f"{count} devices enrolled and connected in {waited(connected, count)[-1]:.0f} s.", flush=True)
        before = cpu_seconds(process)
        releases.publish(hub, model, allowed=ALLOWED)
        times = arrivals(hub, "model", count)
        print(
            f"Hub: first device after {times[0]:.1f} s, half after {statistics.median(times):.1f} s, "
            f"all {count} after {times[-1]:.1f} s, with {faults.qsize()} faults. It used "
            f"{cpu_seconds(process) - before:.1f} s of CPU, and {peak_megabytes(process):.0f} MB at most."
        )


def plain_tuf(hub: Hub, count: int) -> None:
    """Serve the same files as a static repository."""
    site, port = hub.folder.parent / "static", free_port()
    for name, data in hub.rows("SELECT name, data FROM files"):
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_bytes(data)

    def fetch(index: int) -> None:
        own, url = str(hub.folder.parent / f"plain-{index}"), f"http://127.0.0.1:{port}"
        root = (site / "metadata" / "1.root.json").read_bytes()
        updater = Updater(own, f"{url}/metadata/", own, f"{url}/targets/", bootstrap=root)
        for name in (CATALOGUE, "1.sottovoce"):
            updater.download_target(updater.get_targetinfo(name))

    with server("http.server", port, "--bind", "127.0.0.1", "--directory", site) as process:
        started, before = time.monotonic(), cpu_seconds(process)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(fetch, range(count)))
        print(
            f"Plain python-tuf: all {count} after {time.monotonic() - started:.1f} s. "
            f"Its server used {cpu_seconds(process) - before:.1f} s of CPU."
        )


def main(model: str, devices: str = "500") -> None:
    """Print the results."""
    os.environ["OMP_NUM_THREADS"] = "1"  # for the children, whose idle maths threads would spin
    with new_hub() as hub:
        one_device(hub, Path(model))
    with new_hub() as hub:
        push(hub, Path(model), int(devices))
        plain_tuf(hub, int(devices))


if __name__ == "__main__":
    main(*sys.argv[1:])
