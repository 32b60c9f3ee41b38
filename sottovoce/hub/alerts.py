"""Alerts by email and webhook, through Apprise. One says its kind, a label and a link, and no more.

The hub's state says which alerts are called for, and the ``alerts`` table which of them each channel has
had. So an alert outlasts a restart or an outage, is sent once for each cause, and is dropped if its cause
ends before it could be sent.
"""

import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from urllib.parse import parse_qsl, urlencode

from sottovoce.errors import SottovoceError
from sottovoce.hub import audit, flags
from sottovoce.hub.accounts import ward_named
from sottovoce.hub.names import checked_name, folded, natural
from sottovoce.hub.overview import is_silent
from sottovoce.hub.reports import STOPPED
from sottovoce.hub.store import Hub
from sottovoce.protocol.addresses import address
from sottovoce.protocol.devices import Condition, UpdateFault

HEADINGS = {  # the most urgent first
    "flag": "New flag",
    "overdue": "Flag not acknowledged",
    "test": "Test flag",
    "fault": "Device faulty",
    "silent": "Device silent",
}
MAX_RECIPIENTS = 50  # over all channels
_MAX_URL = 2000
_SINGLY, _IN_A_DIGEST = 10, 100  # more alerts than the first at once go out as one message
_SCAN_SECONDS = 0.5
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2.0, 60.0
_SEND_SECONDS = 30
_START_SECONDS = 180  # after the hub starts, devices get this long to report before they count as silent
_QUIET_SECONDS = 1800  # a fault that returns within this is the same one
_NO_FAULT = (None, STOPPED, Condition.MONITORING, Condition.PAUSED, UpdateFault.DOWNLOAD)

Cause = tuple[str, str, str]  # a device, a kind of alert, and what tells one episode from the next


def set_channel(
    hub: Hub,
    name: str,
    url: str,
    *,
    ward: str | None = None,
    overdue_minutes: float = 15,
    link: str | None = None,
) -> None:
    """Send a test to an address and, if that works, store it as a channel in place of any of that name.

    Args:
        url: An Apprise URL, or the ``http(s)`` address of a webhook.
        ward: The one ward that it hears of. Without one it hears of all.
        overdue_minutes: How long a flag may wait before it is told again, once.
        link: Where staff reach the page, if not at the hub's host and staff port.
    """
    name, url = checked_name(name, "a channel's name"), _apprise_url(url.strip())
    if link is not None and not re.fullmatch(r"https://[^\s/?#@]{1,260}/?", link):
        raise SottovoceError(
            "--link: must be the staff page's address, such as https://hub.clinic.example:8453"
        )
    if not (link or hub.address.staff):
        raise SottovoceError(f"{hub.folder}: has not chosen its ports. Start `sottovoce hub serve` first.")
    # Each recipient of a mail is a row, so that one bad address does not repeat alerts to the others.
    recipients = list(range(len(_service(url).targets))) if url.startswith("mailto") else [None]
    (others,) = hub.row("SELECT count(*) FROM channels WHERE folded(name) != ?", folded(name))
    if not 0 < len(recipients) <= MAX_RECIPIENTS - others:
        raise SottovoceError(
            f"Give a mail at least one address with to=, and all channels at most {MAX_RECIPIENTS}."
        )
    if error := _send(url, None, "Test alert", _page(hub, link)):
        raise SottovoceError(f"The test alert was not delivered, so nothing was changed. {error}")
    with hub.changing():
        ward, replaced = ward_named(hub, ward), [row["id"] for row in _channel(hub, name)]
        for recipient in recipients:
            hub.change(
                "INSERT INTO channels (name, url, recipient, ward, overdue_minutes, link, sent_at) "
                "VALUES (?, ?, ?, ?, ?, ?, ?)",
                *(name, url, recipient, ward, overdue_minutes, link, time.time()),
            )
            (added,) = hub.row("SELECT last_insert_rowid()")
            hub.rows(  # a new password is no cause to say everything again
                "INSERT INTO alerts (channel, device, kind, cause, sent_at, ended_at) "
                "SELECT ?, device, kind, cause, sent_at, ended_at FROM alerts WHERE channel = ?",
                *(added, replaced[0] if replaced else None),
            )
        hub.database.executemany("DELETE FROM channels WHERE id = ?", [(one,) for one in replaced])
        audit.record(hub, "set an alert channel", detail=f"{name}: {ward or 'all wards'}")


def try_channel(hub: Hub, name: str) -> None:
    """Send a test through a stored channel, and raise if it is not delivered."""
    errors = []
    for channel in _required(hub, name):
        errors.append(_send(channel["url"], channel["recipient"], "Test alert", _page(hub, channel["link"])))
        _note_result(hub, channel["id"], errors[-1], time.time())
    if error := next(filter(None, errors), None):
        raise SottovoceError(f"The test alert was not delivered. {error}")


def remove_channel(hub: Hub, name: str) -> None:
    """Remove a channel, with the alerts that wait for it."""
    with hub.changing():
        hub.database.executemany(
            "DELETE FROM channels WHERE id = ?", [(c["id"],) for c in _required(hub, name)]
        )
        audit.record(hub, "removed an alert channel", detail=name)
    hub.scrub()


class Dispatcher:
    """Call ``step`` often, and ``close`` at the end. Channels send side by side, in threads."""

    def __init__(self, hub: Hub, log: Callable[[str], None], clock: Callable[[], float] = time.time) -> None:
        self._hub, self._log, self._clock = hub, log, clock
        self._started, self._scanned = clock(), 0.0
        self._threads = ThreadPoolExecutor(MAX_RECIPIENTS + 1, "alerts")
        self._sending: dict[int, tuple[Future[str | None], list[Any]]] = {}
        self._retries: dict[
            int, tuple[float, float]
        ] = {}  # when a channel last failed, and the wait after it
        self._loaded = False

    def step(self) -> None:
        """Record what was delivered, look for new causes, and start on what waits. This never blocks."""
        channels, now = self._hub.rows("SELECT * FROM channels"), self._clock()
        if not channels or self._hub.is_locked():
            return
        if not self._loaded:  # Apprise takes a second to load, which the first flag should not wait for
            self._loaded = bool(self._threads.submit(_service, channels[0]["url"]))
        self._collect(now)
        if abs(now - self._scanned) >= _SCAN_SECONDS:
            self._scanned = now
            self._scan(channels, now)
        for channel in channels:
            failed, wait = self._retries.get(channel["id"], (now, 0))
            if channel["id"] not in self._sending and abs(now - failed) >= wait:
                self._start(channel)

    def close(self) -> None:
        """Wait for what is being sent and record it, so that the next start does not send it again."""
        self._threads.shutdown()
        self._collect(self._clock())

    def _scan(self, channels: list[Any], now: float) -> None:
        hub = self._hub
        devices = {row["id"]: row for row in hub.rows("SELECT * FROM devices")}
        waiting = hub.rows(f"SELECT device, id, test, received_at FROM flags WHERE {flags.OPEN}")
        common = {
            *_device_causes(devices, now),
            *((f[0], "test" if f["test"] else "flag", f[1]) for f in waiting),
        }
        starting = abs(now - self._started) < _START_SECONDS
        with hub.changing(durable=False):  # unless something has changed, this writes nothing
            for channel in channels:
                limit = now - 60 * channel["overdue_minutes"]
                late = {
                    (f[0], "overdue", f[1]) for f in waiting if f["received_at"] <= limit and not f["test"]
                }
                causes = {one for one in common | late if channel["ward"] in (None, devices[one[0]]["ward"])}
                query = "SELECT device, kind, cause, rowid, sent_at, ended_at FROM alerts WHERE channel = ?"
                known = {tuple(row)[:3]: row for row in hub.rows(query, channel["id"])}
                hub.database.executemany(
                    "INSERT INTO alerts (channel, device, kind, cause) SELECT ?1, ?2, ?3, ?4 "
                    "WHERE EXISTS (SELECT 1 FROM channels WHERE id = ?1)",
                    [
                        (channel["id"], *one)
                        for one in causes - known.keys()
                        if not (starting and one[1] == "silent")
                    ],
                )
                for cause, alert in known.items():
                    ended = None if cause in causes else alert["ended_at"] or now
                    if ended and (alert["sent_at"] is None or now - ended > _QUIET_SECONDS):
                        hub.rows("DELETE FROM alerts WHERE rowid = ?", alert["rowid"])
                    elif ended != alert["ended_at"]:
                        hub.rows("UPDATE alerts SET ended_at = ? WHERE rowid = ?", ended, alert["rowid"])

    def _start(self, channel: Any) -> None:
        waiting = self._hub.rows(
            "SELECT channel, device, kind, cause, label FROM alerts JOIN devices ON device = devices.id "
            "WHERE channel = ? AND sent_at IS NULL",
            channel["id"],
        )
        if not waiting:
            return
        waiting.sort(key=lambda alert: (list(HEADINGS).index(alert["kind"]), natural(alert["label"])))
        alike = [alert for alert in waiting if alert["kind"] == waiting[0]["kind"]]
        batch = alike[: _IN_A_DIGEST if len(alike) > _SINGLY else 1]
        page = _page(self._hub, channel["link"])
        subject = batch[0]["label"] if len(batch) == 1 else f"{len(batch)} alerts"
        body = "\n\n".join(f"{alert['label']}\n{page}wearers/{alert['device']}" for alert in batch)
        title = f"{HEADINGS[batch[0]['kind']]}: {subject}".replace("=?", "= ?")  # or mail decodes a label
        self._sending[channel["id"]] = (
            self._threads.submit(_send, channel["url"], channel["recipient"], title, body),
            batch,
        )

    def _collect(self, now: float) -> None:
        for channel, (sent, batch) in list(self._sending.items()):
            if not sent.done():
                continue
            error = sent.result()
            with self._hub.changing() as database:
                _note_result(self._hub, channel, error, now)
                database.executemany(
                    "UPDATE alerts SET sent_at = ? WHERE (channel, device, kind, cause) = (?, ?, ?, ?)",
                    [] if error else [(now, *tuple(alert)[:4]) for alert in batch],
                )
            del self._sending[channel]  # only now, or a full disk would have it sent over and over
            _, wait = self._retries.pop(channel, (0, 0))
            if error:
                self._retries[channel] = now, min(max(2 * wait, _FIRST_RETRY_SECONDS), _LAST_RETRY_SECONDS)
            if bool(error) != bool(wait):
                self._log(
                    f"Warning: an alert channel is failing. {error}"
                    if error
                    else "An alert channel works again."
                )


def _device_causes(devices: dict[str, Any], now: float) -> Iterator[Cause]:
    for device, row in devices.items():
        if is_silent(row, now):
            yield device, "silent", str(row["seen_at"])
        for fault in (row["condition"], row["update_fault"]) if row["standing"] == "enrolled" else ():
            if fault not in _NO_FAULT:
                yield device, "fault", fault


def _note_result(hub: Hub, channel: int, error: str | None, now: float) -> None:
    change = "failing_since = coalesce(failing_since, ?)" if error else "failing_since = NULL, sent_at = ?"
    hub.rows(f"UPDATE channels SET {change}, error = ? WHERE id = ?", now, error, channel)


def _channel(hub: Hub, name: str) -> list[Any]:
    return hub.rows("SELECT * FROM channels WHERE folded(name) = ?", folded(name))


def _required(hub: Hub, name: str) -> list[Any]:
    if not (rows := _channel(hub, checked_name(name, "a channel's name"))):
        raise SottovoceError(
            f"There is no alert channel {name!r}. To set one up, give its URL after the name."
        )
    return rows


def _page(hub: Hub, link: str | None) -> str:
    return f"{link.rstrip('/')}/" if link else f"https://{address(hub.address.host, hub.address.staff)}/"


def _apprise_url(url: str) -> str:
    """Write a webhook's address as Apprise does, which marks the query's own parameters with a hyphen."""
    if re.match("https?://", url):
        start, _, query = url.partition("?")
        query = urlencode([(f"-{name}", value) for name, value in parse_qsl(query, keep_blank_values=True)])
        url = f"json{start.removeprefix('http')}?{query}".removesuffix("?")
    _service(url)
    return url


def _service(url: str) -> Any:
    import apprise

    asset = apprise.AppriseAsset(app_id="Sottovoce", app_desc="Sottovoce", app_url="", http_redirects=False)
    service = apprise.Apprise.instantiate(url, asset) if len(url) <= _MAX_URL and url.isprintable() else None
    if service is None:  # the URL may hold a password, so it is not repeated
        raise SottovoceError(
            "The channel's URL cannot be used. Give https://HOST/PATH for a webhook, or "
            f"mailtos://USER:PASSWORD@HOST?from=ADDRESS&to=ADDRESS for email, "
            f"in at most {_MAX_URL:,} characters."
        )
    return service


def _send(url: str, recipient: int | None, title: str, body: str) -> str | None:
    """Return why a message was not delivered, or ``None`` if it was."""
    import apprise

    try:
        service = _service(url)
        if recipient is not None:
            service.targets = [service.targets[recipient]]
        result = apprise.Apprise(service).notify(body, title, body_format="text", timeout=_SEND_SECONDS)
    except Exception as error:  # a plug-in's failure must not end the hub; its text could hold the URL
        return f"It could not be sent ({type(error).__name__}). Set the channel up again."
    said = [" ".join(entry.message.split()).rstrip(".") + "." for entry in result.logs()]
    return None if result else (said[0] if said else "There was no answer in time.")[:300]
