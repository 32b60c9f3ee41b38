"""How soon one hub gets a release to many devices, and what that costs it.

Run ``python benchmarks/push.py MODEL [DEVICES]``. The hub is a process of its own. The devices are real
links in this one, each with its own key, connection and folder; they share the machine with the hub, and
update here, four at a time, instead of in child processes. For comparison, the same number of plain
python-tuf clients then fetch the same files from Python's HTTP server, with no TLS and no known answer.
First, one real ``edge run`` shows what a device holds in memory with its link up.
"""

import resource
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from tuf.ngclient import Updater

from sottovoce.edge.link import errand, trial
from sottovoce.edge.link.agent import Link
from sottovoce.edge.link.joining import join
from sottovoce.edge.link.shelf import Shelf
from sottovoce.hub import fleet, releases
from sottovoce.hub.creation import create_hub, rotate_key
from sottovoce.hub.store import Hub, open_hub
from sottovoce.runtime.bundle import load_bundle
from sottovoce.simulations.synthetic.voices import State, random_voice, speak
from sottovoce.supervision import free_port, stop
from sottovoce.wire.devices import Condition, Health

AT_ONCE = 4
ONE_AT_A_TIME, TURNS = threading.Lock(), threading.Semaphore(AT_ONCE)
ALLOWED = (releases.NO_DP, releases.SIMULATION)


def known_answer(path: Path) -> None:
    """Check a bundle, as a device's child process would."""
    with ONE_AT_A_TIME:
        load_bundle(path)


def in_turn(state: Path, _: object) -> errand.Outcome:
    """Update in this process. Hundreds of busy threads would only fight over the interpreter."""
    with TURNS:
        return errand.run(state)


def enrol(hub: Hub, state: Path) -> None:
    """Do what ``hub invite`` and ``edge enroll`` do."""
    join(state, fleet.invite(hub, state.name, 1), consent=True)
    errand.run(state)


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


def arrivals(hub: Hub, column: str, count: int) -> list[float]:
    """Return the seconds until each device has reported this column."""
    started, times = time.monotonic(), []
    while len(times) < count:
        if time.monotonic() - started > 300:
            sys.exit(f"Only {len(times)} of {count} devices reported.")
        time.sleep(0.05)
        times += [time.monotonic() - started] * (
            hub.row(f"SELECT count({column}) FROM devices")[0] - len(times)
        )
    return times


@contextmanager
def new_hub():
    """Make a hub in a temporary folder."""
    with TemporaryDirectory(prefix="sottovoce-push-") as scratch:
        create_hub(folder := Path(scratch) / "hub", "127.0.0.1", 0)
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
        enrol(hub, state)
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
                rotate_key(hub, "online")
                releases.publish(hub, model, allowed=ALLOWED, reinstate=True)
                arrivals(hub, "model", 1)
                loop.stdin.write(minute)
            print(f"One device, with its link: {peak_megabytes(loop):.0f} MB at most.")
        finally:
            stop([loop])


def push(hub: Hub, model: Path, count: int) -> None:
    """Enrol and connect the devices, then publish."""
    with serving(hub) as process:
        faults = []
        with ExitStack() as stack:
            for index in range(count):
                state = hub.folder.parent / f"device-{index}"
                enrol(hub, state)

                def health(shelf: Shelf = Shelf(state)) -> Health:  # noqa: B008
                    return Health(Condition.MONITORING, next((r.digest for r in shelf.usable()), None), ())

                stack.enter_context(Link(state, health, faults.append))
            arrivals(hub, "seen_at", count)
            before = cpu_seconds(process)
            releases.publish(hub, model, allowed=ALLOWED)
            times = arrivals(hub, "model", count)
            print(
                f"Hub: first device after {times[0]:.1f} s, half after {statistics.median(times):.1f} s, "
                f"all {count} after {times[-1]:.1f} s, with {len(faults)} faults. It used "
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
        for name in ("catalogue.json", "1.sottovoce"):
            updater.download_target(updater.get_targetinfo(name))

    with server("http.server", port, "--bind", "127.0.0.1", "--directory", site) as process:
        started, before = time.monotonic(), cpu_seconds(process)
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(fetch, range(count)))
        print(
            f"Plain python-tuf: all {count} after {time.monotonic() - started:.1f} s. "
            f"Its server used {cpu_seconds(process) - before:.1f} s of CPU."
        )


def main(model: str, devices: str = "500") -> None:
    """Print the results."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    trial.failure_of, errand.run_in_child = known_answer, in_turn
    sys.setswitchinterval(0.1)
    with new_hub() as hub:
        one_device(hub, Path(model))
    with new_hub() as hub:
        push(hub, Path(model), int(devices))
        plain_tuf(hub, int(devices))


if __name__ == "__main__":
    main(*sys.argv[1:])
