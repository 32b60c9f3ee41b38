"""``make demo-devices``: a hub and three devices as real processes on loopback, with synthetic speech.

Every step is a command that a clinic would type, and the demo fails if a step does not have its effect.
With ``--keep`` it then adds synthetic wearers and leaves the hub running, until it is interrupted.
"""

import argparse
import json
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import soundfile

from examples.ward import WARDS, keep_reporting, populate
from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.errors import SottovoceError
from sottovoce.hub import accounts
from sottovoce.hub.database import open_hub
from sottovoce.hub.overview import overview
from sottovoce.net.supervision import stop

_STEP_SECONDS = 600
_REPORT_SECONDS = 5
_MINUTES = 5  # the shortest episode


@dataclass(frozen=True)
class _Wearer:
    label: str
    seed: int
    agitation: float
    consent: bool

    def speech(self, agitation: float, seconds: float, take: int) -> Floats:
        voice = random_voice(np.random.default_rng(self.seed))
        return speak(voice, State(agitation=agitation), seconds, np.random.default_rng([self.seed, take]))


_CALM, _AGITATED, _PRIVATE = _WEARERS = (
    _Wearer("room-1", 1, agitation=0, consent=True),
    _Wearer("room-2", 2, agitation=4, consent=True),
    _Wearer("room-3", 3, agitation=4, consent=False),
)


class _Clinic:
    """Runs commands in one folder, and stops whatever it started."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder = folder
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        settings = {"SOTTOVOCE_CACHE": str(folder / "cache"), "SOTTOVOCE_HUB": "hub", "OMP_NUM_THREADS": "1"}
        self._where: dict[str, Any] = {"cwd": folder, "env": os.environ | settings}
        stack.callback(lambda: stop(list(self.running.values())))

    def run(self, command: str, *, status: int = 0) -> str:
        """Show a command, run it to its end, and show and return what it said."""
        print(f"$ sottovoce {command}", flush=True)
        done = subprocess.run(
            _argv(command), capture_output=True, text=True, timeout=_STEP_SECONDS, check=False, **self._where
        )
        if done.returncode != status:
            raise SottovoceError(f"`{command}` ended with status {done.returncode}.\n{done.stderr}")
        said = done.stderr if status else done.stdout
        for line in said.splitlines():
            print(f"  {line[:40] + '...' if line.startswith('sottovoce.') else line}", flush=True)
        return said

    def start(self, name: str, command: str) -> None:
        """Start a command that runs until it is stopped."""
        print(f"$ sottovoce {command} &", flush=True)
        with (self.folder / f"{name}.out").open("wb") as out, (self.folder / f"{name}.log").open("wb") as log:
            self.running[name] = subprocess.Popen(
                _argv(command), stdin=subprocess.PIPE, stdout=out, stderr=log, **self._where
            )

    def start_loop(self, wearer: _Wearer) -> None:
        """Start a device, which listens to its standard input."""
        self.start(wearer.label, f"edge run --state {wearer.label} --input - --json")

    def said(self, name: str) -> list[str]:
        """Return the whole lines that a started command has printed."""
        return (self.folder / f"{name}.out").read_text().split("\n")[:-1]

    def seen(self, field: str) -> list[Any]:
        """Return what the hub knows of each device."""
        devices = {device["label"]: device for device in self.status()["devices"]}
        return [devices[wearer.label][field] for wearer in _WEARERS]

    def status(self) -> dict[str, Any]:
        """Return what ``hub status --json`` would print."""
        with open_hub(self.folder / "hub") as hub:
            return overview(hub, time.time())

    def expect(self, outcome: str, happened: Callable[[], object]) -> None:
        """Wait for something, and then say that it happened."""
        deadline = time.monotonic() + _STEP_SECONDS
        while not happened():
            ended = [name for name, process in self.running.items() if process.poll() is not None]
            if ended or time.monotonic() > deadline:
                logs = "".join((self.folder / f"{name}.log").read_text() for name in ended or self.running)
                raise SottovoceError(f"This did not happen: {outcome}\n{logs}")
            time.sleep(0.1)
        print(f"  -> {outcome}", flush=True)


def _argv(command: str) -> list[str]:
    return [sys.executable, "-m", "sottovoce", *command.split()]


def _train(clinic: _Clinic) -> None:
    """Two short studies train the same encoder's heads, so the second needs no new onboarding."""
    write_small_cohort(clinic.folder / "synthetic", people=30)
    for name, rounds in (("first", 6), ("second", 10)):
        (clinic.folder / f"{name}.yaml").write_text(f"stages: [{{rounds: {rounds}}}]")
        clinic.run(f"simulate {name}.yaml --corpus synthetic --sites 2 --epsilon 8 --holdout 0 --out {name}")


def _enrol(clinic: _Clinic) -> None:
    clinic.run("hub init --host 127.0.0.1 --port 0 --root-key stick")
    clinic.start("hub", "hub serve --listen 127.0.0.1")
    clinic.expect("The hub is serving.", lambda: clinic.said("hub"))
    for wearer in _WEARERS:
        (clinic.folder / "invitation.txt").write_text(clinic.run(f"hub invite {wearer.label}"))
        clinic.run(f"edge enroll invitation.txt --state {wearer.label}{' --consent' * wearer.consent}")
        clinic.start_loop(wearer)
    clinic.expect("Three devices wait for a model.", lambda: clinic.seen("condition") == ["no_model"] * 3)


def _push(clinic: _Clinic) -> None:
    clinic.run("hub publish first/model.sottovoce", status=1)
    clinic.run("hub publish first/model.sottovoce --allow-simulation")
    clinic.expect("Each has verified and tried release 1.", lambda: clinic.seen("newest") == [1] * 3)


def _onboard(clinic: _Clinic) -> None:
    for wearer in _WEARERS:
        (takes := clinic.folder / f"{wearer.label}-calm").mkdir()
        for take in range(3):
            soundfile.write(takes / f"{take}.wav", wearer.speech(0, 10, take), SAMPLE_RATE)
        # Models this briefly trained are too noisy to be asked whether a recording is calm.
        clinic.run(f"edge onboard {takes.name} --state {wearer.label} --accept-agitated")
    clinic.expect("All three are monitoring.", lambda: clinic.seen("condition") == ["monitoring"] * 3)


def _monitor(clinic: _Clinic) -> None:
    print(
        f"Playing {_MINUTES} minutes of synthetic speech: calm in room-1, agitated in the others.", flush=True
    )
    for wearer in _WEARERS:
        minute = (wearer.speech(wearer.agitation, 60, take=3) * 32767).astype("<i2").tobytes()
        if pipe := clinic.running[wearer.label].stdin:
            pipe.write(minute * _MINUTES)
            pipe.flush()
    clinic.expect("All is heard.", lambda: all(len(clinic.said(w.label)) == _MINUTES * 12 for w in _WEARERS))
    flags = [json.loads(clinic.said(wearer.label)[-1])["flag"] for wearer in _WEARERS]
    if flags != [False, True, True]:
        raise SottovoceError(f"The flags should be down, up and up. They are {flags}.")
    clinic.expect(
        "Test flags rose in room-2 and room-3. The hub has only room-2's, because room-3 gave no consent.",
        lambda: [flag["label"] for flag in clinic.status()["flags"]] == [_AGITATED.label],
    )


def _update(clinic: _Clinic) -> None:
    stop([clinic.running.pop(_PRIVATE.label)])
    print("room-3 is switched off.", flush=True)
    clinic.run(f"hub publish second/model.sottovoce --allow-simulation --device {_CALM.label}")
    clinic.expect("room-1 alone runs release 2.", lambda: clinic.seen("release") == [2, 1, 1])
    clinic.run("hub rotate release --root-key stick")
    clinic.run("hub rollout 2 --percent 100")
    clinic.expect("room-2 follows, under the new key.", lambda: clinic.seen("release") == [2, 2, 1])
    clinic.start_loop(_PRIVATE)
    clinic.expect("room-3 has caught up.", lambda: clinic.seen("release") == [2] * 3)
    clinic.run("hub withdraw 2")
    clinic.expect("All are back on release 1.", lambda: clinic.seen("release") == [1] * 3)
    clinic.run("hub status")


def _keep(clinic: _Clinic) -> None:
    password = secrets.token_urlsafe(12)
    with open_hub(clinic.folder / "hub") as hub, suppress(KeyboardInterrupt):
        added = populate(hub, devices=24, days=60, now=time.time())
        for name in ("admin", "nurse"):
            accounts.set_password(hub, name, password)
        accounts.set_access(hub, "admin", admin=True, only=None)
        accounts.set_access(hub, "nurse", admin=False, only=WARDS[:1])
        print(
            f"The hub now also has {len(added)} synthetic wearers, with a made-up past.\n"
            f"  Open https://127.0.0.1:{hub.address.staff}/ and accept its certificate.\n"
            f"  Sign in as admin, or as nurse for the {WARDS[0]} ward alone. The password is {password}\n"
            f"  For commands, add --hub {hub.folder}\n"
            "Press Ctrl-C to stop.",
            flush=True,
        )
        while clinic.running["hub"].poll() is None:
            keep_reporting(hub, added[:-1])  # the last one falls silent
            time.sleep(_REPORT_SECONDS)


def main() -> None:
    """Run the demo in a temporary folder."""
    parser = argparse.ArgumentParser(description="A hub and three devices on this machine.")
    parser.add_argument("--keep", action="store_true", help="leave a populated hub running, until Ctrl-C")
    keep = parser.parse_args().keep
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    print("A hub and three devices on this machine. All speech is synthetic.")
    try:
        with TemporaryDirectory(prefix="sottovoce-devices-") as scratch, ExitStack() as stack:
            clinic = _Clinic(Path(scratch), stack)
            for step in (_train, _enrol, _push, _onboard, _monitor, _update, *[_keep] * keep):
                print(f"\n== {step.__name__.strip('_').capitalize()} ==", flush=True)
                step(clinic)
    except (SottovoceError, subprocess.TimeoutExpired, BrokenPipeError) as error:
        sys.exit(f"Error: {error}")
    print("\nDone. Every process has stopped, and the temporary folder is gone.")


if __name__ == "__main__":
    main()
