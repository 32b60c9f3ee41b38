"""Keeps a device in touch with its hub, beside the monitoring loop.

One thread reports health. While it is connected, a second waits for news and syncs, and a third sends
trends once an hour, so that neither a slow download nor a long history holds up a flag.
"""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, timedelta
from typing import TYPE_CHECKING, Any, Self

from sottovoce import __version__
from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History
from sottovoce.edge.hub_client.enrolment import Contact, Enrolment, read_consent, read_contact, read_enrolment
from sottovoce.edge.hub_client.model_store import ModelStore
from sottovoce.edge.records import locked
from sottovoce.edge.trends import summarised
from sottovoce.errors import SottovoceError
from sottovoce.protocol.devices import (
    MAX_FLAGS,
    Condition,
    Consent,
    DeviceFlag,
    Health,
    Reply,
    Report,
    UpdateFault,
    to_bytes,
)

if TYPE_CHECKING:
    from sottovoce.edge.hub_client.connection import HubConnection

_HEARTBEAT_SECONDS = 60
_LOOK_SECONDS = 5  # between looks at the loop's health, and for an enrolment
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 60.0
_FIRST_UPDATE_RETRY_SECONDS, _LAST_UPDATE_RETRY_SECONDS = 10.0, 300.0
_RECHECK_SECONDS = 6 * 3600  # a hub that sends no news may be frozen
_SAVE_SECONDS = 600  # between writes of the last contact, to spare the card
_PARTING_SECONDS = 3
_SETTLE_SECONDS = 120  # by then, an hour's last minute is in the history
_TRENDS_RETRY_SECONDS = 300


class HubClient:
    """Use it in a ``with`` block around the loop. It never raises into the loop.

    Until the folder is enrolled it only waits, and imports nothing heavy. The callbacks are called from
    its threads.
    """

    def __init__(
        self,
        folder: Folder,
        health: Callable[[], Health],
        log: Callable[[str], None],
        on_reply: Callable[[Reply], None] = lambda _: None,
    ) -> None:
        self.revoked = False  # the hub has said so
        self._folder = folder
        self._state = folder.path
        self._health = health
        self._log = log
        self._on_reply = on_reply
        self._stop = threading.Event()
        self._wake = threading.Event()
        self._noting = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="link", daemon=True)
        self._contact = read_contact(folder.path)
        self._update_fault: UpdateFault | None = None
        self._hub: HubConnection | None = None
        self._answered = False
        self._device: str | None = None
        self._revision: bytes | None = None  # the hub's, at the last look for updates
        self._check_at = self._report_at = 0.0  # on the monotonic clock
        self._trends_at = 0.0  # in Unix seconds
        self._trends: threading.Thread | None = None

    def __enter__(self) -> Self:
        self._contact = Contact(last_contact=self._contact.last_contact)  # so each error is logged anew
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._wake.set()
        self._thread.join(_PARTING_SECONDS)  # time for a last report
        if hub := self._hub:
            hub.close()
            self._thread.join(_PARTING_SECONDS)

    @property
    def connected(self) -> bool:
        """Whether the hub has answered, and no call has failed since."""
        return self._answered and self._contact.link_error is None

    def poke(self) -> None:
        """Ask for health to be sent now. Nothing goes unless what the hub may know has changed."""
        self._wake.set()

    def _run(self) -> None:
        retries = retry_pauses(_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
        while not self._stop.is_set():
            started, pause = time.monotonic(), 0.0
            try:
                if enrolment := read_enrolment(self._state):
                    self._report_health(enrolment)
                else:
                    pause = _LOOK_SECONDS
            except Exception as error:
                if not self._stop.is_set():
                    self._note(link_error=_in_words(error))
                if time.monotonic() - started > _LAST_RETRY_SECONDS:
                    retries = retry_pauses(_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
                pause = next(retries)
            self._stop.wait(pause)

    def _report_health(self, enrolment: Enrolment) -> None:
        """Return when the link is stopped or the enrolment has changed."""
        from sottovoce.edge.hub_client.connection import RevokedError, connect
        from sottovoce.protocol.device_calls import Call

        if self._update_fault or enrolment.device != self._device:
            self._device, self._revision = enrolment.device, None  # look for updates at once
        ended: list[Exception] = []
        sent: Report | None = None
        last_day: str | None = None  # of the trends that the hub holds
        follower: threading.Thread | None = None
        try:
            with connect(enrolment) as self._hub:
                while read_enrolment(self._state) == enrolment:
                    self._wake.clear()
                    last = self._stop.is_set()
                    consent, _ = read_consent(self._state, enrolment)
                    report = self._report(consent, stopped=last)
                    # Without consent, even the timing of a report must not give a flag away.
                    if report != sent or time.monotonic() >= self._report_at:
                        self._report_at = time.monotonic() + _HEARTBEAT_SECONDS
                        reply = Reply.from_bytes(self._hub.ask(Call.REPORT, to_bytes(report)))
                        self._answered = True
                        sent = report
                        last_day = reply.last_day
                        self._on_reply(reply)
                        self._note(link_error=None, last_contact=time.time())
                    if last:
                        return
                    if ended:
                        raise ended[0]
                    if follower is None:
                        follower = threading.Thread(
                            target=self._await_updates, args=(self._hub, ended), daemon=True
                        )
                        follower.start()
                    if consent.trends_since:
                        self._start_trends(self._hub, enrolment, consent.trends_since, last_day)
                    self._wake.wait(min(_LOOK_SECONDS, self._report_at - time.monotonic()))
        except RevokedError:
            # Enrolling again holds this lock from revoking the old enrolment to storing the new one.
            with locked(self._state):
                self.revoked = read_enrolment(self._state) == enrolment
            raise
        finally:
            self._hub = None
            if follower:
                follower.join(_PARTING_SECONDS)

    def _await_updates(self, hub: "HubConnection", ended: list[Exception]) -> None:
        def abandoned() -> bool:
            return hub is not self._hub or self._stop.is_set()

        try:
            from sottovoce.edge.hub_client import sync

            retries = None
            while True:
                wait = _RECHECK_SECONDS if self._revision is None else self._check_at - time.monotonic()
                revision = hub.await_news(self._revision, max(wait, _FIRST_RETRY_SECONDS))
                outcome = sync.run_in_child(self._state, abandoned)
                if abandoned():
                    return
                self._update_fault, text = outcome or (None, None)
                if self._update_fault in (None, UpdateFault.BAD_MODEL):
                    retries = None
                elif retries is None:
                    retries = retry_pauses(_FIRST_UPDATE_RETRY_SECONDS, _LAST_UPDATE_RETRY_SECONDS)
                self._check_at = time.monotonic() + (next(retries) if retries else _RECHECK_SECONDS)
                self._revision = revision
                self._note(update_error=text)
                self._report_at = 0  # the news may be a setting, which comes in the reply
                self._wake.set()
        except Exception as error:
            ended.append(error)
            self._wake.set()

    def _start_trends(
        self, hub: "HubConnection", enrolment: Enrolment, since: float, last_day: str | None
    ) -> None:
        """Once an hour, send the days from the one before the hub's last, whose tasks it may lack."""
        from sottovoce.protocol.device_calls import Call

        now = time.time()
        if 0 < self._trends_at - now <= 3600 or (self._trends and self._trends.is_alive()):
            return
        until = datetime.fromtimestamp(now - _SETTLE_SECONDS)
        next_hour = until.replace(minute=0, second=0, microsecond=0).timestamp() + 3600 + _SETTLE_SECONDS
        first = date.fromisoformat(last_day) - timedelta(days=1) if last_day else date.fromtimestamp(since)
        self._trends_at = now + _TRENDS_RETRY_SECONDS

        def send() -> None:
            with suppress(SottovoceError):  # a hub that is down is for the reports to notice
                minutes = History(self._folder).minutes(max((until.date() - first).days, 0) + 3)
                for day in summarised(minutes, since, until.timestamp()):
                    if (
                        day.date >= str(first)
                        and read_consent(self._state, enrolment)[0].trends_since == since
                    ):
                        hub.ask(Call.TRENDS, to_bytes(day))
                self._trends_at = next_hour

        self._trends = threading.Thread(target=send, daemon=True)
        self._trends.start()

    def _report(self, consent: Consent, *, stopped: bool) -> Report:
        try:
            health = self._health()
        except Exception:  # the hub should hear of a loop that cannot describe itself
            health = Health(Condition.FAULT, None, ())
        if consent.flags_since is None:  # the figure shows that people have been talking
            health = replace(health, dropped_percent=None)
        return Report(
            health=replace(health, flags=_consented(health.flags, consent.flags_since)),
            software=__version__,
            newest=next((release.digest for release in ModelStore(self._state).usable()), None),
            update_fault=self._update_fault,
            consent=consent,
            stopped=stopped,
        )

    def _note(self, **changes: Any) -> None:
        """Log what has changed, once, and keep it for ``edge status``."""
        with self._noting, suppress(Exception):
            old, new = self._contact, replace(self._contact, **changes)
            self._contact = new
            for name, recovery in (
                ("link_error", "The hub answers again."),
                ("update_error", "Updates work again."),
            ):
                if getattr(new, name) != getattr(old, name):
                    self._log(getattr(new, name) or recovery)
            stored = read_contact(self._state)
            stale = abs((new.last_contact or 0) - (stored.last_contact or 0)) > _SAVE_SECONDS
            if stale or replace(new, last_contact=stored.last_contact) != stored:
                new.save(self._state)


def _consented(flags: tuple[DeviceFlag, ...], since: float | None) -> tuple[DeviceFlag, ...]:
    """Return the newest flags that this hub may have. One that ended before the consent stays here."""
    if since is None:
        return ()
    covered = [flag for flag in flags if flag.cleared_at is None or flag.cleared_at >= since]
    return tuple(sorted(covered, key=lambda flag: -(flag.raised_at or float("inf")))[:MAX_FLAGS])


def retry_pauses(first: float, last: float) -> Iterator[float]:
    """Yield ever longer waits, partly by chance, so that devices that failed together return apart."""
    while True:
        yield first * random.uniform(0.5, 1)
        first = min(2 * first, last)


def _in_words(error: Exception) -> str:
    return str(error) if isinstance(error, SottovoceError) else f"The link to the hub failed: {error!r}."
