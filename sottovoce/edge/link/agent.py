"""Keeps a device in touch with its hub, beside the monitoring loop.

One thread reports health. While it is connected, a second waits for news and syncs,
so that a slow download never holds up a flag.
"""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sottovoce import __version__
from sottovoce.edge.link.enrolment import Enrolment, read_contact, read_enrolment
from sottovoce.edge.link.model_store import ModelStore
from sottovoce.errors import SottovoceError
from sottovoce.protocol.devices import MAX_FLAGS, Condition, Flag, Health, Report, UpdateFault

if TYPE_CHECKING:
    from sottovoce.edge.link.connection import Connection

_HEARTBEAT_SECONDS = 60
_LOOK_SECONDS = 5  # between looks at the loop's health, and for an enrolment
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 60.0
_FIRST_UPDATE_RETRY_SECONDS, _LAST_UPDATE_RETRY_SECONDS = 10.0, 300.0
_RECHECK_SECONDS = 6 * 3600  # a hub that sends no news may be frozen
_SAVE_SECONDS = 600  # between writes of the last contact, to spare the card
_PARTING_SECONDS = 3


class Link:
    """Use it in a ``with`` block around the loop. It never raises into the loop.

    Until the folder is enrolled it only waits, and imports nothing heavy. ``health`` and ``log`` are called
    from its own threads.
    """

    def __init__(self, state: Path, health: Callable[[], Health], log: Callable[[str], None]) -> None:
        self._state, self._health, self._log = state, health, log
        self._stop, self._wake, self._noting = threading.Event(), threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="link", daemon=True)
        self._contact = read_contact(state)
        self._update_fault: UpdateFault | None = None
        self._hub: Connection | None = None
        self._device: str | None = None
        self._revision: bytes | None = None  # the hub's, at the last look for updates
        self._check_at = 0.0

    def __enter__(self) -> Self:
        self._contact = replace(self._contact, link_error=None, update_error=None)  # so each is logged anew
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._wake.set()
        self._thread.join(_PARTING_SECONDS)  # time for a last report
        if hub := self._hub:
            hub.close()
            self._thread.join(_PARTING_SECONDS)

    def poke(self) -> None:
        """Ask for health to be sent now. Nothing goes unless what the hub may know has changed."""
        self._wake.set()

    def _run(self) -> None:
        retries = _pauses(_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
        while not self._stop.is_set():
            started, pause = time.monotonic(), 0.0
            try:
                if enrolment := read_enrolment(self._state):
                    self._report_health(enrolment)
                else:
                    pause = _LOOK_SECONDS
            except Exception as error:
                if not self._stop.is_set():
                    self._note(link_error=_said(error))
                if time.monotonic() - started > _LAST_RETRY_SECONDS:
                    retries = _pauses(_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
                pause = next(retries)
            self._stop.wait(pause)

    def _report_health(self, enrolment: Enrolment) -> None:
        """Return when the link is stopped or the enrolment has changed."""
        from sottovoce.edge.link.connection import connect
        from sottovoce.protocol.device_calls import Call

        if self._update_fault or enrolment.device != self._device:
            self._device, self._revision = enrolment.device, None  # look for updates at once
        ended: list[Exception] = []
        sent, due, follower = None, time.monotonic(), None
        try:
            with connect(enrolment) as self._hub:
                while read_enrolment(self._state) == enrolment:
                    self._wake.clear()
                    last, report = self._stop.is_set(), self._report(enrolment)
                    # Without consent, even the timing of a report must not give a flag away.
                    if report != sent or time.monotonic() >= due:
                        self._hub.ask(Call.REPORT, report.to_bytes())
                        sent, due = report, time.monotonic() + _HEARTBEAT_SECONDS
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
                    self._wake.wait(min(_LOOK_SECONDS, due - time.monotonic()))
        finally:
            self._hub = None
            if follower:
                follower.join(_PARTING_SECONDS)

    def _await_updates(self, hub: "Connection", ended: list[Exception]) -> None:
        def abandoned() -> bool:
            return hub is not self._hub or self._stop.is_set()

        try:
            from sottovoce.edge.link import sync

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
                    retries = _pauses(_FIRST_UPDATE_RETRY_SECONDS, _LAST_UPDATE_RETRY_SECONDS)
                self._check_at = time.monotonic() + (next(retries) if retries else _RECHECK_SECONDS)
                self._revision = revision
                self._note(update_error=text)
                self._wake.set()
        except Exception as error:
            ended.append(error)
            self._wake.set()

    def _report(self, enrolment: Enrolment) -> Report:
        try:
            health = self._health()
        except Exception:  # the hub should hear of a loop that cannot describe itself
            health = Health(Condition.FAULT, None, ())
        return Report(
            health=replace(health, flags=_consented(health.flags, enrolment)),
            software=__version__,
            newest=next((release.digest for release in ModelStore(self._state).usable()), None),
            update_fault=self._update_fault,
        )

    def _note(self, **changes: Any) -> None:
        """Log what has changed, once, and keep it for ``edge status``."""
        with self._noting, suppress(Exception):
            old, new = self._contact, replace(self._contact, **changes)
            self._contact = new
            for name, cured in (
                ("link_error", "The hub answers again."),
                ("update_error", "Updates work again."),
            ):
                if getattr(new, name) != getattr(old, name):
                    self._log(getattr(new, name) or cured)
            stored = read_contact(self._state)
            stale = abs((new.last_contact or 0) - (stored.last_contact or 0)) > _SAVE_SECONDS
            if stale or replace(new, last_contact=stored.last_contact) != stored:
                new.save(self._state)


def _consented(flags: tuple[Flag, ...], enrolment: Enrolment) -> tuple[Flag, ...]:
    """Return the newest flags that this hub may have. One that ended before the enrolment stays here."""
    if enrolment.consent is not True:
        return ()
    covered = [flag for flag in flags if flag.cleared_at is None or flag.cleared_at >= enrolment.enrolled_at]
    return tuple(sorted(covered, key=lambda flag: -(flag.raised_at or float("inf")))[:MAX_FLAGS])


def _pauses(first: float, last: float) -> Iterator[float]:
    """Yield ever longer waits, partly by chance, so that devices that failed together return apart."""
    while True:
        yield first * random.uniform(0.5, 1)
        first = min(2 * first, last)


def _said(error: Exception) -> str:
    return str(error) if isinstance(error, SottovoceError) else f"The link to the hub failed: {error!r}."
