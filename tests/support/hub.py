"""A real hub on loopback, in a thread of the test's own process, and devices to go with it."""

import asyncio
import hashlib
import io
import json
import queue
import secrets
import threading
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

from sottovoce.edge.folder import Folder
from sottovoce.edge.hub_client import sync
from sottovoce.edge.hub_client.client import HubClient
from sottovoce.edge.hub_client.connection import connect
from sottovoce.edge.hub_client.enrolment import describe, read_enrolment
from sottovoce.edge.hub_client.joining import join
from sottovoce.edge.hub_client.model_store import ModelStore
from sottovoce.edge.hub_client.updates import Updates
from sottovoce.errors import SottovoceError
from sottovoce.hub import invitations, releases, reports, wards, wearers
from sottovoce.hub.creation import create_hub, rotate_key
from sottovoce.hub.database import open_hub
from sottovoce.hub.overview import overview
from sottovoce.hub.repository import Keys, Repository
from sottovoce.hub.serving import Interfaces, serve_until
from sottovoce.protocol.devices import MARGIN, Condition, Consent, Health, Report
from sottovoce.runtime.bundle import load_bundle
from tests.support.cli import sottovoce

SAMPLE = Path(__file__).parents[1] / "migrations" / "0.1" / "run" / "model.sottovoce"
SHARES_FLAGS = Consent(flags_since=1.0)
_ONE_AT_A_TIME = threading.Lock()
_A_FEW_AT_A_TIME = threading.Semaphore(2)


def write_bundle(path, *, encoder=0, change=lambda files: None, **manifest):
    """Write the sample model as if a deployment had made it. Each name and ``encoder`` gives another."""
    with zipfile.ZipFile(SAMPLE) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    claims = {
        "privacy": {"guarantee": True, "epsilon": 3},
        "about": {"simulation": False, "study": path.stem},
    }
    files["manifest.json"] = json.dumps(json.loads(files["manifest.json"]) | claims | manifest)
    files["encoder-0.tflite"] += bytes(16 * encoder)
    change(files)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    path.write_bytes(buffer.getvalue())
    return path


def failure_in_this_process(bundle):
    """The same check of the known answer, without the cost of starting Python."""
    try:
        with _ONE_AT_A_TIME:
            load_bundle(bundle)
    except SottovoceError as error:
        return str(error)
    return None


def sync_in_this_process(state, abandoned):
    """Simulated devices take turns, because many busy threads only fight over the interpreter."""
    with _A_FEW_AT_A_TIME:
        return None if abandoned() else sync.run(state)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


class Served:
    """``hub`` is the operator's own handle on the folder that the thread serves."""

    def __init__(self, hub, scratch):
        self.hub, self.scratch, self.log, self._thread = hub, scratch, [], None
        self.keys = Keys(hub.folder, hub.folder.with_name("root-key"))
        self.starts = 0

    def start(self, **listening):
        started = queue.Queue()
        self.starts += 1

        async def run():
            stop, loop = asyncio.Event(), asyncio.get_running_loop()
            self._stop = lambda: loop.call_soon_threadsafe(stop.set)
            with open_hub(self.hub.folder) as hub:
                on = Interfaces(**{"devices": "127.0.0.1", "staff": "127.0.0.1"} | listening)
                await serve_until(stop, hub, on, started.put, self.log.append)

        self._thread = threading.Thread(target=asyncio.run, args=(run(),), daemon=True)
        self._thread.start()
        self.address = started.get(timeout=60)

    def stop(self):
        if self._thread:
            self._stop()
            self._thread.join(60)
            self._thread = None

    def restart(self, **listening):
        self.stop()
        self.start(**listening)

    def rotate(self, kind):
        rotate_key(self.hub, kind, self.keys)

    def publish(self, name, *, encoder=0, **options):
        path = write_bundle(self.scratch / f"{name}.sottovoce", encoder=encoder)
        return releases.publish(self.hub, path, **options)[0]

    def device(self, label="Room 1", *, consent=True, ward=None):
        state = self.scratch / f"device-{hashlib.sha256(label.encode()).hexdigest()[:8]}"
        invitation = invitations.invite(self.hub, label, 1, ward and wards.add(self.hub, ward))
        enrolment = join(state, invitation, consent=consent)
        return Device(state, wearers.of_device(self.hub, enrolment.device).id)

    def add(self, label, *flags, ward=None, **health):
        """Admit a wearer whose device has no folder or certificate, and have it report. Return their id."""
        wearer = secrets.token_hex(16)
        device = secrets.token_hex(16)
        now = reports.time.time()
        with self.hub.changing():
            placed = {"label": label, "ward": ward and wards.add(self.hub, ward), "consent": True}
            self.hub.insert(
                "wearers", id=wearer, device=device, enrolled_at=now, recorded_since=now, **placed
            )
            self.hub.insert("devices", id=device, wearer=wearer, standing="enrolled", enrolled_at=now)
        self.report(wearer, *flags, **health)
        return wearer

    def report(
        self, wearer, *flags, condition=Condition.MONITORING, consent=SHARES_FLAGS, stopped=False, **health
    ):
        newest = next((offer.digest for offer in Repository(self.hub).releases()), None)
        health = Health(condition, **{"model": newest, "flags": flags, "margin": MARGIN} | health)
        facts = {
            "software": "1",
            "newest": newest,
            "update_fault": None,
            "consent": consent,
            "stopped": stopped,
        }
        return reports.record(self.hub, wearers.get(self.hub, wearer), Report(health=health, **facts))

    def command(self, *arguments):
        return sottovoce("hub", *arguments, "--hub", self.hub.folder)

    def status(self):
        return overview(self.hub, time.time())

    def seen(self, label="Room 1"):
        return next(device for device in self.status()["devices"] if device["label"] == label)

    def files(self):
        return dict(map(tuple, self.hub.rows("SELECT name, data FROM files")))

    def put(self, files):
        """Change what is served, as someone could who had the server and none of its keys."""
        with self.hub.changing() as database:
            database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?)", files.items())


@contextmanager
def new_hub(folder):
    """Make a hub, which is not served yet, and its root key's folder beside it."""
    create_hub(folder / "hub", "127.0.0.1", 0, folder / "root-key")
    with open_hub(folder / "hub") as hub:
        rig = Served(hub, folder)
        try:
            yield rig
        finally:
            rig.stop()


class Device:
    """A state folder, with a stand-in for the loop that runs the newest model on the models."""

    def __init__(self, state, wearer=None):
        self.wearer = wearer
        self.state, self.models = state, ModelStore(state)
        self.condition, self.flags, self.log = Condition.MONITORING, (), []
        self.margin = MARGIN
        self.folder = Folder(state)

    @property
    def enrolment(self):
        return read_enrolment(self.state)

    def update(self):
        with connect(self.enrolment) as hub:
            Updates(self.state, self.enrolment).catch_up(hub)

    def numbers(self):
        return [release.number for release in self.models.usable()]

    def runs(self):
        """Open the newest model, which must be whole and give its known answer, and return its number."""
        release = self.models.usable()[0]
        with _ONE_AT_A_TIME:
            assert load_bundle(release.path).digest == release.digest
        self.models.mark_in_use(release.digest)
        return release.number

    def link(self):
        return HubClient(
            self.folder, self.health, self.log.append, lambda reply: setattr(self, "margin", reply.margin)
        )

    def described(self, field):
        return describe(self.state)[field]

    def health(self):
        model = next((one.digest for one in self.models.usable()), None)
        return Health(self.condition, model, self.flags, margin=self.margin)
