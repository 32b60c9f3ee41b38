"""Decides which alerts are called for, and keeps trying until each channel has had them.

The alerts are worked out afresh from the wearers and flags, and only deliveries are stored. So an alert
outlasts a restart or an outage, goes once for each cause, and is dropped if its cause ends before it could be
sent. Sending needs no write, so it works on a full disk too.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlencode

from sottovoce.hub import channels, delivery, flags, wearers
from sottovoce.hub.channels import Channel, Sent
from sottovoce.hub.database import Hub
from sottovoce.hub.delivery import AlertMessage
from sottovoce.hub.flags import Flag
from sottovoce.hub.health import StorageMonitor
from sottovoce.hub.names import natural
from sottovoce.hub.times import in_utc, when
from sottovoce.hub.wearers import STOPPED, Wearer
from sottovoce.protocol.devices import Condition, UpdateFault

KINDS = {  # each with its heading, and the word before its time
    "flag": ("New flag", "Raised"),
    "overdue": ("Flag not acknowledged", "Raised"),
    "test": ("Test flag", "Raised"),
    "storage": ("Flags cannot be stored", "Since"),
    "protocol": ("Device refused, so its flags do not arrive", "Last report"),
    "fault": ("Device faulty", "Since"),
    "silent": ("Device silent", "Last heard"),
    "setup": ("Device not set up", "Enrolled"),
}
_SCAN_SECONDS = 0.5
_HEARTBEAT_SECONDS = 60
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2.0, 60.0
_RETRIES_AT_ONCE = 10  # for each channel; a first attempt never waits
_SINGLY, _IN_A_DIGEST = 10, 100  # more alerts of one kind than the first go out as one message
_DIGEST_ATTEMPTS = 3  # after that each goes alone, in case the receiver refuses one of them
_START_SECONDS = 180  # once the hub takes reports, devices get this long before they count as silent
_QUIET_SECONDS = 1800  # a fault that returns within this is the same one
_SETUP_SECONDS = 2 * 3600  # for a new device to get its model and its onboarding
_CLOCK_SECONDS = 600  # for a device to reach a time server after it starts
_MOST_THREADS = 1000
_NO_FAULT = (None, STOPPED, Condition.MONITORING, Condition.PAUSED, UpdateFault.DOWNLOAD)
_PART_OF_SETUP = (Condition.NO_MODEL, Condition.NEEDS_ONBOARDING)


class Alert(NamedTuple):
    """One thing to tell. The first three fields identify it, and ``wearer`` is blank for the hub's own."""

    wearer: str
    kind: str
    cause: str  # what tells one episode from the next
    label: str
    ward: str | None
    at: float
    path: str  # of the page that shows it

    @property
    def id(self) -> str:
        """What a receiver can drop repeats by. A fault that comes back much later gets a new one."""
        episode = self.at if self.kind in ("fault", "storage") else ""
        return _short_hash(f"{self.wearer} {self.kind} {self.cause} {episode}")


def flag_alert(flag: Flag, kind: str) -> Alert:
    """Return an alert that links to a flag's own page."""
    path = f"/acknowledge?{urlencode({'wearer': flag.wearer, 'flag': flag.id})}"
    return Alert(flag.wearer, kind, flag.id, flag.label, flag.ward, flag.began, path)


def device_alerts(wearer: Wearer, now: float) -> Iterator[Alert]:
    """Yield the alerts that the state of a wearer's device calls for."""
    device = wearer.device

    def alert(kind: str, cause: str, at: float | None) -> Alert:
        path = f"/wearers/{wearer.id}"
        return Alert(wearer.id, kind, cause, wearer.label, wearer.ward, at or device.enrolled_at, path)

    if device.is_silent(now):
        yield alert("silent", str(device.seen_at), device.seen_at)
    if device.wrong_protocol:
        yield alert("protocol", str(device.seen_at), device.seen_at)
    if not device.enrolled:
        return
    if device.condition in _PART_OF_SETUP and not device.set_up:
        if now - device.enrolled_at > _SETUP_SECONDS:
            yield alert("setup", device.id, device.enrolled_at)
    elif device.condition not in _NO_FAULT:
        just_started = now - (device.condition_since or 0) < _CLOCK_SECONDS
        if not (device.condition == Condition.CLOCK_UNSET and just_started):
            yield alert("fault", str(device.condition), device.condition_since)
    if device.update_fault not in _NO_FAULT:
        yield alert("fault", str(device.update_fault), device.condition_since)


def message_of(alerts: list[Alert], pages_url: str) -> AlertMessage:
    """Return the message for some alerts of one kind. Each has only a label, a time, a link and an id."""
    heading, word = KINDS[alerts[0].kind]
    subject = alerts[0].label if len(alerts) == 1 else f"{len(alerts)} alerts"
    title = f"{heading}: {subject}".replace("=?", "= ?")  # or a mail program would decode a label
    texts = [f"{one.label}\n{word} {when(one.at)}\n{pages_url}{one.path}\nAlert {one.id}" for one in alerts]
    facts = tuple(
        {
            "id": one.id,
            "kind": one.kind,
            "label": one.label,
            "time": in_utc(one.at),
            "link": pages_url + one.path,
        }
        for one in alerts
    )
    message_id = alerts[0].id if len(alerts) == 1 else _short_hash(" ".join(one.id for one in alerts))
    return AlertMessage(message_id, title, "\n\n".join(texts), facts)


@dataclass
class _Attempts:
    """How the sending of one alert through one channel has gone."""

    failures: int = 0
    failed_at: float = 0
    sending: bool = False

    def is_due(self, now: float) -> bool:
        pause = min(_FIRST_RETRY_SECONDS * 2 ** min(self.failures - 1, 10), _LAST_RETRY_SECONDS)
        return not self.sending and (not self.failures or abs(now - self.failed_at) >= pause)


class _Outbox:
    """One channel's alerts. Each is tried by itself, so one that fails or hangs holds back no other."""

    def __init__(self, stored: Sent) -> None:
        self.stored = stored
        self.unstored: Channel | None = None  # its state, until that is in the database
        self.sent = dict(stored)
        self.waiting: dict[tuple[str, str, str], _Attempts] = {}
        self.in_flight: list[tuple[Future[str | None], list[Alert]]] = []

    def collect(self, channel: Channel, now: float) -> Channel:
        """Take in the sends that have ended, and return the channel as they leave it."""
        channel = self.unstored or channel
        for result, batch in [flight for flight in self.in_flight if flight[0].done()]:
            self.in_flight.remove((result, batch))
            error = result.result()
            for alert in batch:
                failures = self.waiting.pop(alert[:3], _Attempts()).failures
                if error:
                    self.waiting[alert[:3]] = _Attempts(failures + 1, now)
                else:
                    self.sent[alert[:3]] = None
            if error or not any(attempts.failures for attempts in self.waiting.values()):
                channel = channels.after_attempt(channel, error, now)
        return channel

    def follow(self, alerts: list[Alert], now: float) -> None:
        """Make these the alerts that are called for, and forget those whose cause has ended."""
        current = {alert[:3] for alert in alerts}
        for key, ended_at in list(self.sent.items()):
            if key in current:
                self.sent[key] = None
            elif key[1] in ("fault", "storage") and now - (ended_at or now) <= _QUIET_SECONDS:
                self.sent[key] = ended_at or now
            else:
                del self.sent[key]
        self.waiting = {key: self.waiting.get(key) or _Attempts() for key in current - self.sent.keys()}

    def due_batches(self, alerts: list[Alert], now: float) -> Iterator[list[Alert]]:
        """Yield the alerts to send now, a message at a time."""
        due = [one for one in alerts if one[:3] in self.waiting and self.waiting[one[:3]].is_due(now)]
        due.sort(key=lambda alert: (self.waiting[alert[:3]].failed_at, natural(alert.label)))
        for kind in dict.fromkeys(alert.kind for alert in due):
            alike = [alert for alert in due if alert.kind == kind]
            digest = [alert for alert in alike if self.waiting[alert[:3]].failures < _DIGEST_ATTEMPTS]
            if len(digest) > _SINGLY:
                yield from (digest[at : at + _IN_A_DIGEST] for at in range(0, len(digest), _IN_A_DIGEST))
            for alert in alike:
                attempts = self.waiting[alert[:3]]
                if not attempts.sending and (not attempts.failures or len(self.in_flight) < _RETRIES_AT_ONCE):
                    yield [alert]


class Dispatcher:
    """Call ``step`` often, and ``close`` at the end. Every message is sent in a thread of its own."""

    def __init__(
        self,
        hub: Hub,
        storage: StorageMonitor,
        log: Callable[[str], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._hub = hub
        self._storage = storage
        self._log = log
        self._clock = clock
        self._taking_reports_since = clock()
        self._scanned_at = 0.0
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "alerts")
        self._outboxes: dict[int, _Outbox] = {}

    def step(self, *, urgent: bool = False) -> None:
        """Record what was delivered, and start on what waits. It looks twice a second, unless ``urgent``."""
        now = self._clock()
        if not urgent and abs(now - self._scanned_at) < _SCAN_SECONDS:
            return
        self._scanned_at = now
        if self._storage.failing_since:
            self._taking_reports_since = now
        listed = channels.every(self._hub)
        self._outboxes = {one.id: self._outboxes.get(one.id) or self._new_outbox(one) for one in listed}
        if not listed:
            return
        open_flags = flags.unacknowledged(self._hub)
        common = [flag_alert(flag, "test" if flag.replay else "flag") for flag in open_flags]
        common += [alert for wearer in wearers.every(self._hub) for alert in device_alerts(wearer, now)]
        changes = []
        for channel in listed:
            outbox = self._outboxes[channel.id]
            updated = outbox.collect(channel, now)
            alerts = self._alerts_for(channel, common, open_flags, now)
            outbox.follow(alerts, now)
            if abs(now - self._taking_reports_since) < _START_SECONDS:
                alerts = [alert for alert in alerts if alert.kind != "silent"]
            for batch in outbox.due_batches(alerts, now):
                self._start(channel, outbox, batch)
            changes.append((channel, updated._replace(waiting=len(outbox.waiting))))
        self._store(changes)

    def close(self) -> None:
        """Wait for what is being sent and record it, so that the next start does not send it again."""
        self._threads.shutdown()
        listed = [channel for channel in channels.every(self._hub) if channel.id in self._outboxes]
        self._store([(one, self._outboxes[one.id].collect(one, self._clock())) for one in listed])

    def _new_outbox(self, channel: Channel) -> _Outbox:
        self._threads.submit(
            delivery.is_plain_webhook, channel.url
        )  # so that no flag waits for Apprise to load
        return _Outbox(channels.sent(self._hub, channel))

    def _alerts_for(
        self, channel: Channel, common: list[Alert], open_flags: list[Flag], now: float
    ) -> list[Alert]:
        failing_since = self._storage.failing_since
        if channel.heartbeat:
            beat = Alert("", "heartbeat", str(now // _HEARTBEAT_SECONDS), "", None, now, "")
            return [] if failing_since else [beat]
        limit = now - 60 * channel.overdue_minutes
        late = [
            flag_alert(flag, "overdue")
            for flag in open_flags
            if flag.received_at <= limit and not flag.replay
        ]
        alerts = [alert for alert in common + late if channel.hears_of(alert.ward)]
        if failing_since:
            alerts.append(Alert("", "storage", "", "Sottovoce hub", None, failing_since, "/"))
        return alerts

    def _start(self, channel: Channel, outbox: _Outbox, batch: list[Alert]) -> None:
        if channel.heartbeat:
            result = self._threads.submit(delivery.ping, channel.url)
        else:
            message = message_of(batch, channels.pages_url(self._hub, channel.link))
            result = self._threads.submit(delivery.send, channel.url, channel.recipient, message)
        outbox.in_flight.append((result, batch))
        for alert in batch:
            outbox.waiting[alert[:3]].sending = True

    def _store(self, changes: list[tuple[Channel, Channel]]) -> None:
        """Store each channel's progress, given how it was and how it is. What fails is stored next time."""
        for before, after in changes:
            outbox = self._outboxes[after.id]
            if (before, outbox.stored) == (after, outbox.sent):
                outbox.unstored = None
                continue
            outbox.unstored = after
            if self._hub.is_locked():
                continue
            with self._hub.changing():
                channels.store_progress(self._hub, after, outbox.stored, outbox.sent)
            outbox.stored = dict(outbox.sent)
            outbox.unstored = None
            if bool(before.error) != bool(after.error):
                self._log(
                    f"Warning: an alert channel is failing. {after.error}"
                    if after.error
                    else "An alert channel works again."
                )


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
