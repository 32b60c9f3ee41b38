"""What the loop writes down: minutes, flags and its status. A full card never stops it."""

import errno
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sottovoce.edge.clock import Clock, spelled
from sottovoce.edge.flags import WINDOW_SECONDS, FlagDetector, FlagRules
from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History, Minute
from sottovoce.edge.inference import TICK_SECONDS
from sottovoce.edge.model_selector import HealthIssue
from sottovoce.edge.pipeline import Tick
from sottovoce.edge.status import Status, load_status
from sottovoce.protocol.devices import MAX_FLAGS, Condition, DeviceFlag, Health

_TICKS_A_MINUTE = 60 // TICK_SECONDS
# The dropped share is renewed this seldom, so that it does not show who spoke in which minute.
_DROPPED_RENEWAL_TICKS = 5 * _TICKS_A_MINUTE


class DeviceStore:
    """The store, as one run of the loop sees it."""

    def __init__(
        self,
        folder: Folder,
        log: Callable[[str], None],
        *,
        live: bool,
        keep_days: int,
        wall: Callable[[], float],
        alone: bool,
        elapsed: float = 0,
    ) -> None:
        self.status: Status = load_status(folder, log)
        self.issue: HealthIssue | None = None
        self._folder, self._log = folder, log
        self._history = History(folder, keep_days)
        minutes = list(self._history.minutes(days=2))
        self.writes = alone and (live or not self._is_worn())  # a replay must not touch a wearer's record
        self._recent = minutes[-WINDOW_SECONDS // 60 :]
        if damaged := self._history.damaged_lines:
            log(f"{folder.history}: passed over {damaged} damaged lines. The rest is kept.")
        last = max(self._recent[-1].time + 60 if self._recent else 0, self.status.updated or 0)
        self.clock = Clock(last, live=live, wall=wall, elapsed=elapsed)
        self._ticks: list[Tick] = []
        self._last_hour: deque[bool | None] = deque(maxlen=60 * _TICKS_A_MINUTE)  # each tick's ``wearer``
        self._tick_count = 0
        self._baseline: float | None = None  # that of those ticks
        self._first_minute = True
        self._guessed: set[float] = set()  # the times given to flags while the clock was not set
        if self.status.replay or not live:  # a replay is no part of the wearer's day, nor of another replay
            self.status, self._recent = replace(self.status, drift=(), median=None, flags=()), []
        self.status = replace(self.status, replay=not live, dropped_percent=None)

    @property
    def health(self) -> Health:
        """What the hub may be told. Until the clock is set, it dates a flag by when it heard of it."""
        health, guessed = self.status.health, () if self.clock.is_set else self._guessed
        flags = (replace(f, raised_at=None) if f.raised_at in guessed else f for f in health.flags)
        return replace(health, flags=tuple(flags))

    def resumed_detector(self, rules: FlagRules) -> FlagDetector:
        """Return the flag detector as it was before a restart. The time that it was off counts as silence.

        With no clock there is no telling how long that was, so then only the flag is kept.
        """
        detector = FlagDetector(rules)
        start = self.clock.at(0)
        last_running = 0.0
        for minute in self._recent if self.clock.is_set else ():
            if minute.clock != "set" or minute.threshold is None or minute.time > start:
                continue
            # The margin may have changed since.
            threshold = minute.threshold if minute.baseline is None else rules.threshold(minute.baseline)
            for number, score in enumerate(minute.scores):
                detector.add(minute.time - start + number * TICK_SECONDS, score - threshold)
            last_running = min(minute.time + 60 - start, 0)
        detector.raised = False
        if self.status.open_flag:
            detector.resume_flag(last_running)
        return detector

    def follow_clock(self, seconds: float) -> None:
        """Notice a jump of the clock. Flags that were dated by guess get their true times."""
        if not (jump := self.clock.check(seconds)):
            return
        self._log(f"The clock jumped to {spelled(self.clock.at(seconds))}. Monitoring is not affected.")

        def corrected(moment: float | None) -> float | None:
            return moment + jump if moment is not None and moment in self._guessed else moment

        flags = (
            replace(flag, raised_at=corrected(flag.raised_at), cleared_at=corrected(flag.cleared_at))
            for flag in self.status.flags
        )
        self.status, self._guessed = replace(self.status, flags=tuple(flags)), set()

    def note(self, **fields: Any) -> None:
        """Change the status in memory."""
        self.status = replace(self.status, **fields)

    def add(self, tick: Tick) -> None:
        """Record a tick. The card is written once a minute."""
        if self._ticks and tick.threshold != self._ticks[-1].threshold:
            self.save(tick.time, ending=True)  # a minute's scores share one threshold
        self._ticks.append(tick)
        self._baseline = self.status.baseline
        self._set_flag(tick.flag, self.clock.happened(tick.time + TICK_SECONDS))
        self.note(median=tick.median)
        self._count_dropped(tick)
        if len(self._ticks) >= _TICKS_A_MINUTE:
            self.save(tick.time + TICK_SECONDS, ending=True)

    def save(self, seconds: float, *, ending: bool = False) -> None:
        """Write the status and any minutes that wait, after ``ending`` the present minute if asked."""
        if ending and self._ticks:
            self._history.add(self._minute())
            self._ticks = []
            self._first_minute = False
        self.note(updated=self.clock.happened(seconds))
        if not self.writes:
            return
        try:
            if self._history.flush():
                self._forget_old_flags()
            self.status.save(self._folder)
            self.issue = None
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            self.issue = HealthIssue(
                Condition.STORAGE_FULL if full else Condition.FAULT,
                f"{self._folder.path}: cannot be written ({error.strerror}). Monitoring goes on, and up to a "
                f"day of history waits in memory. {'Free some space' if full else 'Check the card'}.",
            )

    def _count_dropped(self, tick: Tick) -> None:
        """Keep up the share of the last hour's speech that was dropped, where there was a minute of it."""
        self._last_hour.append(tick.wearer)
        self._tick_count += 1
        if self._tick_count % _DROPPED_RENEWAL_TICKS:
            return
        dropped = self._last_hour.count(False)
        heard = dropped + self._last_hour.count(True)
        self.note(dropped_percent=round(100 * dropped / heard) if heard >= _TICKS_A_MINUTE else None)

    def _is_worn(self) -> bool:
        return (self.status.open_flag is not None and not self.status.replay) or any(
            minute.scores and minute.clock != "replay" for minute in History(self._folder).minutes()
        )

    def _minute(self) -> Minute:
        first, last, flag = self._ticks[0], self._ticks[-1], self.status.open_flag
        spoken = [tick.tasks for tick in self._ticks if tick.tasks]
        names = dict.fromkeys(name for tasks in spoken for name in tasks)
        return Minute(
            time=self.clock.at(first.time),
            clock=self.clock.kind,
            condition=self.status.condition,
            scores=[round(tick.agitation, 2) for tick in self._ticks if tick.agitation is not None],
            median=last.median,
            threshold=last.threshold,
            flag=flag.id if flag else None,
            baseline=self._baseline,
            first_of_run=self._first_minute,
            tasks={name: round(float(np.mean([t[name] for t in spoken if name in t])), 4) for name in names},
        )

    def _set_flag(self, raised: bool, now: float) -> None:
        flags, flag = self.status.flags, self.status.open_flag
        if raised == (flag is not None):
            return
        if flag:
            self.note(flags=(*flags[:-1], replace(flag, cleared_at=max(now, flag.raised_at or 0))))
        else:
            self.note(
                flags=(*flags, DeviceFlag(secrets.token_hex(8), now, None, self.status.model))[-MAX_FLAGS:]
            )
        if not self.clock.is_set:
            self._guessed.add(now)

    def _forget_old_flags(self) -> None:
        """A flag that has cleared is kept as long as the history is."""
        oldest = next((minute.time for minute in self._history.minutes()), 0)
        self.note(flags=tuple(f for f in self.status.flags if f.cleared_at is None or f.cleared_at >= oldest))
