"""How quick the staff pages and the alerts are on a full hub.

    python -m benchmarks.ward MODEL [DEVICES [DAYS]]

The hub is a real process with a synthetic past: about one flag and one gap a day for each wearer, trends for
two in three, and 1,000 audit entries a day. Every device is connected over mutual TLS, holds its call for
news open, and reports once a minute. A page's time runs from opening a new TLS connection to its last byte.
A flag's runs from the device's report to the webhook's receipt.
"""

import http.client
import itertools
import json
import queue
import random
import ssl
import statistics
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlencode

from benchmarks.push import cpu_seconds, new_hub, peak_megabytes, serving
from examples.ward import WARDS, populate
from sottovoce.edge.hub_client.connection import HubConnection, HubError
from sottovoce.hub import accounts, audit, channels, releases, wearers
from sottovoce.hub.database import Hub
from sottovoce.net.pki.certificates import AUTHORITY_CERTIFICATE, Authority, new_key, signing_request
from sottovoce.protocol.device_calls import Call
from sottovoce.protocol.devices import MARGIN, Condition, Consent, DeviceFlag, Health, Report, to_bytes

TURNS = 20
PASSWORD = "a throwaway password"


class Device:
    """A connection, and the report that goes over it: the wearer's last 100 flags, as a real one's."""

    def __init__(self, hub: Hub, device: str) -> None:
        authority, key, at = Authority.load(hub.folder), new_key(), hub.address
        certificate = authority.issue_client(signing_request(key), device, days=1)
        self.line = HubConnection(at.host, at.devices, authority.certificate, key, certificate)
        self.wearer = wearers.get(hub, device)
        query = "SELECT id, raised_at, cleared_at, model FROM flags WHERE wearer = ? ORDER BY raised_at"
        self.flags = [DeviceFlag(*flag) for flag in hub.rows(query, device)]
        threading.Thread(target=self._listen, daemon=True).start()

    def report(self) -> None:
        """Send it."""
        model = self.wearer.device.model
        consent = Consent(self.wearer.enrolled_at, self.wearer.trends_since)
        health = Health(Condition.MONITORING, model, tuple(self.flags[-100:]), margin=MARGIN)
        report = Report(health=health, software="1", newest=model, update_fault=None, consent=consent)
        self.line.ask(Call.REPORT, to_bytes(report))

    def _listen(self) -> None:
        with suppress(HubError):
            self.line.await_news(self.line.await_news(None, 600), 3600)


def webhook(received: queue.Queue) -> HTTPServer:
    """Start a server that notes when each alert arrives."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            alert = json.loads(self.rfile.read(int(self.headers["content-length"])))
            received.put((alert["title"], time.monotonic()))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def fetch(hub: Hub, path: str, cookie: str = "", form: dict | None = None) -> tuple[float, int, str]:
    """Return a request's milliseconds, its answer's bytes, and any cookie."""
    trust = ssl.create_default_context(cafile=hub.folder / AUTHORITY_CERTIFICATE)
    with closing(http.client.HTTPSConnection("127.0.0.1", hub.address.staff, context=trust)) as line:
        started = time.monotonic()
        line.request("POST" if form else "GET", path, form and urlencode(form), {"Cookie": cookie})
        answer = line.getresponse()
        body, spent = answer.read(), time.monotonic() - started
    if answer.status not in (200, 303) or b"<h1>Sign in" in body:
        sys.exit(f"{path} gave {answer.status}, or asked to sign in.")
    return 1000 * spent, len(body), answer.headers.get("set-cookie", "")


def fill(hub: Hub, model: Path, count: int, days: int) -> list[str]:
    """Give the hub its past, and return the devices."""
    releases.publish(hub, model, allowed=(releases.NO_DP, releases.SIMULATION))
    devices = populate(hub, count, days, time.time(), flags_a_day=1)
    with hub.changing():
        for entry in range(1000 * days):
            audit.record(hub, "viewed a wearer", devices[entry % count])
    for name, only in (("admin", None), ("nurse", WARDS[:1])):
        accounts.set_password(hub, name, PASSWORD)
        accounts.set_access(hub, name, admin=only is None, only=only)
    sizes = {
        table: hub.row(f"SELECT count(*) FROM {table}")[0] for table in ("flags", "spans", "days", "audit")
    }
    print(f"{count} devices, {days} days:", ", ".join(f"{size:,} {table}" for table, size in sizes.items()))
    return devices


def time_pages(hub: Hub, process, device: str) -> None:
    """Print each page's time. The server's CPU time includes the reports that arrive meanwhile."""
    admin, nurse = (
        fetch(hub, "/sign-in", form={"name": n, "password": PASSWORD})[2] for n in ("admin", "nurse")
    )
    (flag,) = hub.row("SELECT id FROM flags WHERE wearer = ?", device)
    pages = {
        "The ward, all devices": ("/", admin),
        "The ward, a third of them": ("/", nurse),
        "A wearer, 2 weeks": (f"/wearers/{device}", admin),
        "A wearer, 90 days": (f"/wearers/{device}?days=90", admin),
        "A flag": (f"/acknowledge?wearer={device}&flag={flag}", admin),
        "Review, all wards": ("/review", admin),
        "Review, one ward": ("/review", nurse),
        "Administration": ("/admin", admin),
        "The audit log": ("/audit", admin),
    }
    print("\n| Page | Median ms | Slowest ms | Server's CPU ms | kB |\n|---|---|---|---|---|")
    for name, (path, cookie) in pages.items():
        before = cpu_seconds(process)
        times, sizes, _ = zip(*(fetch(hub, path, cookie) for _ in range(TURNS)), strict=True)
        cpu = 1000 * (cpu_seconds(process) - before) / TURNS
        print(
            f"| {name}",
            *(f"{one:.0f}" for one in (statistics.median(times), max(times), cpu, sizes[0] / 1e3)),
            sep=" | ",
            end=" |\n",
        )
    print(f"\nThe server's peak memory so far: {peak_megabytes(process):.0f} MB.")
    for path in ("/export/flags.csv", "/export/fhir.json"):
        spent, size, _ = fetch(hub, path, admin)
        print(f"{path}: {spent / 1000:.1f} s, {size / 1e6:.0f} MB; peak {peak_megabytes(process):.0f} MB.")


def time_flags(devices: list[Device], received: queue.Queue) -> None:
    """Print how long a flag takes to reach the webhook."""
    rng, times = random.Random(0), []
    for turn in range(TURNS):
        time.sleep(rng.random())
        (device := rng.choice(devices)).flags.append(DeviceFlag(f"timed-{turn}", time.time(), None))
        started, title = time.monotonic(), None
        device.report()
        while title != f"New flag: {device.wearer.label}":
            title, arrived = received.get(timeout=60)
        times.append(arrived - started)
    print(f"A flag to the webhook: median {statistics.median(times):.2f} s, slowest {max(times):.2f} s.")


def main(model: str, count: str = "500", days: str = "90") -> None:
    """Fill a hub, connect its devices, and measure."""
    received: queue.Queue = queue.Queue()
    done = threading.Event()
    with new_hub() as hub, ExitStack() as stack:
        added = fill(hub, Path(model), int(count), int(days))
        process = stack.enter_context(serving(hub))
        devices = [Device(hub, device) for device in added]
        for device in devices:
            stack.callback(device.line.close)
            device.report()

        def heartbeats() -> None:
            with suppress(HubError):
                for device in itertools.cycle(devices):
                    if done.wait(60 / len(devices)):
                        return
                    device.report()

        threading.Thread(target=heartbeats, daemon=True).start()
        stack.callback(done.set)
        channels.store(hub, channels.Channel("webhook", f"http://127.0.0.1:{webhook(received).server_port}/"))
        time.sleep(5)  # for the alerts of the flags that were already open
        time_flags(devices, received)
        time_pages(hub, process, added[0])


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
