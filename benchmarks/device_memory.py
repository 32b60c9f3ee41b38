"""The loop's memory and CPU over a day of speech, enrolled with a hub on loopback.

    python benchmarks/device_memory.py CREMA-D WORK [--hours 24] [--every 1] [--device LIGHT/bin/sottovoce]

Every fourth hour is angry, so flags rise and clear. Halfway through, the hub pushes a second model.
It needs Linux.
"""

import argparse
import fcntl
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
from scenes import ANGRY, CALM, TRAINING_FOLDS, clips_of, folds_of, model_on, talking

from sottovoce.edge.inference import TICK_SAMPLES, TICK_SECONDS

COMMAND = [sys.executable, "-m", "sottovoce"]
TICKS_AN_HOUR = 3600 // TICK_SECONDS


def sottovoce(*arguments: object) -> str:
    """Run a command, and return what it printed."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def started(*command: str | Path) -> Iterator[subprocess.Popen]:
    """Keep a program running meanwhile."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        fcntl.fcntl(process.stdin, fcntl.F_SETPIPE_SZ, 1 << 20)  # so that it never waits for audio
        try:
            yield process
        finally:
            process.terminate()


def usage(pid: int) -> tuple[float, float, float]:
    """Return a process's resident and peak megabytes, and its CPU seconds."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    resident, peak = (int(fields[name].split()[0]) * 1024 / 1e6 for name in ("VmRSS", "VmHWM"))
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return resident, peak, (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def an_hour_of(clips: list[Path], every: int, loop: subprocess.Popen, rng: np.random.Generator) -> int:
    """Send the loop an hour of talk, and return the number of ticks with a flag."""
    with ThreadPoolExecutor(1) as reader:
        flags = reader.submit(
            lambda: [json.loads(line)["flag"] for line in islice(loop.stdout, TICKS_AN_HOUR)]
        )
        talk = talking(clips, rng)
        for number in range(TICKS_AN_HOUR):
            tick = np.zeros(TICK_SAMPLES) if number % every else next(talk)
            loop.stdin.write((np.clip(tick, -1, 1) * 32767).astype("<i2").tobytes())
        loop.stdin.flush()
    return sum(flags.result())


def main() -> None:
    """Measure, and print a line an hour."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--hours", type=int, default=24)
    parser.add_argument("--every", type=int, default=1, help="one tick of so many has speech; the rest none")
    parser.add_argument("--device", nargs=1, default=COMMAND, help="the light install's command")
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    folds, rng = folds_of(options.corpus), np.random.default_rng(0)
    first, second = (model_on(chosen, folds, options.work) for chosen in (TRAINING_FOLDS, [0]))
    calm, angry = clips_of(folds[2][0], CALM), clips_of(folds[2][0], ANGRY)
    with tempfile.TemporaryDirectory() as scratch:
        hub, state = ["--hub", Path(scratch, "hub")], ["--state", Path(scratch, "device")]
        sottovoce("hub", "init", "--host", "127.0.0.1", "--port", 0, *hub)
        with started(*COMMAND, "hub", "serve", "--listen", "127.0.0.1", *hub) as serving:
            serving.stdout.readline()
            sottovoce("hub", "publish", first, "--allow-simulation", *hub)
            sottovoce("edge", "enroll", sottovoce("hub", "invite", "wearer", *hub), "--consent", *state)
            sottovoce("edge", "onboard", *calm[:3], *state)
            with started(*options.device, "edge", "run", "--input", "-", "--json", *state) as loop:
                for hour in range(1, options.hours + 1):
                    before = usage(loop.pid)[2]
                    flagged = an_hour_of(calm[3:] if hour % 4 else angry, options.every, loop, rng)
                    resident, peak, after = usage(loop.pid)
                    print(
                        f"Hour {hour}: {resident:.1f} MB resident, {peak:.1f} at the peak; "
                        f"{(after - before) / 3600:.2%} of a core; a flag in {flagged} ticks",
                        flush=True,
                    )
                    if hour == options.hours // 2:
                        sottovoce("hub", "publish", second, "--allow-simulation", *hub)
                print(sottovoce("edge", "status", *state))


if __name__ == "__main__":
    main()
