"""The monitoring loop, and the process around it: one loop a folder, the link, signals and the watchdog."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from sottovoce.edge.choice import Choice, Trouble
from sottovoce.edge.folder import Folder
from sottovoce.edge.journal import Journal
from sottovoce.edge.link.enrolment import describe
from sottovoce.edge.memory import return_freed_memory
from sottovoce.edge.monitor import Monitor, Rules, Tick
from sottovoce.edge.sources import Sound, Source
from sottovoce.edge.wearer import DRIFT_LIMIT, Drift
from sottovoce.errors import SottovoceError
from sottovoce.protocol.devices import Condition, Health
from sottovoce.runtime.bundle import Bundle

_PAUSED = (Condition.PAUSED, "Listening is paused. `sottovoce edge resume` ends the pause.")
_NO_CLOCK = (
    Condition.CLOCK_UNSET,
    "The clock is not synchronised, so dates are guesses. Monitoring goes on.",
)
_DRIFTED = (
    Condition.NEEDS_ONBOARDING,
    f"The voice has stayed more than {DRIFT_LIMIT} from its profile. Monitoring goes on. "
    "Run `sottovoce edge onboard` again.",
)
_UNRECOGNISED = (
    Condition.NEEDS_ONBOARDING,
    "The wearer has not been recognised in the last eight hours of speech. If they have been talking, run "
    "`sottovoce edge onboard` again, where the device now stands.",
)
_NO_VOICE = (
    Condition.NEEDS_ONBOARDING,
    "The onboarding is too old for the wearer check, so every voice counts. Run `sottovoce edge onboard`.",
)
_WELL = (Condition.MONITORING, "Monitoring.")


class Loop:
    """Call ``step`` until the source has ended, then ``close``."""

    def __init__(
        self,
        folder: Folder,
        source: Source,
        choice: Choice,
        journal: Journal,
        rules: Rules,
        log: Callable[[str], None],
    ) -> None:
        self.on_change: Callable[[], None] = lambda: None  # called when ``health`` has changed
        self._folder, self._source, self._choice = folder, source, choice
        self._journal, self._log = journal, log
        fixed, self._margin = rules.fixed_threshold is not None, journal.status.margin
        review = journal.resumed_review(fixed_threshold=fixed)
        self._monitor = Monitor(rules, review, Drift(journal.status.drift), self._margin)
        journal.note(fixed_threshold=fixed)
        self._paused = False
        self._fault: Trouble | None = None
        self._said: list[Trouble] = []
        self._told: Health | None = None
        self._take_model()
        self._poll()
        self._tell()

    def health(self) -> Health:
        """Return all that the hub may be told. Any thread may ask."""
        return self._journal.health

    def request_margin(self, margin: float) -> None:
        """Have the next step take the sensitivity that staff have set. Any thread may ask."""
        self._margin = margin

    def step(self) -> Tick | None:
        """Return the next tick, or ``None`` if it is not complete after a short wait."""
        listening = not self._paused and self._monitor.fitted is not None
        sound, tick = self._source.read(listening=listening), None
        self._poll()
        if sound:
            tick = self._tick(sound)
            self._journal.add(tick)
        self._tell()
        return tick

    def close(self) -> None:
        """Let go of the source, and store the last part of a minute."""
        self._source.close()
        self._journal.save(self._source.seconds, ending=True)

    def _poll(self) -> None:
        self._journal.follow_clock(self._source.seconds)
        self._paused = self._folder.paused(self._journal.clock.wall())
        if (margin := self._margin) != self._journal.status.margin:
            self._monitor.set_margin(margin)
            threshold = self._monitor.threshold
            self._journal.note(margin=margin, threshold=threshold and round(threshold, 4))
            self._log(f"The hub set the sensitivity: a margin of {margin:g} over the baseline.")
        if self._choice.outdated():
            self._monitor.use(None)
            self._choice.choose()
            self._take_model()

    def _take_model(self) -> None:
        fitted = self._choice.fitted
        anew = fitted is not None and fitted.onboarding != self._journal.status.onboarding
        self._monitor.use(fitted, onboarded_anew=anew)
        self._journal.note(
            model=fitted and fitted.model.digest,
            baseline=fitted and round(fitted.wearer.baseline, 4),
            threshold=self._monitor.threshold and round(self._monitor.threshold, 4),
        )
        if fitted:
            self._journal.note(onboarding=fitted.onboarding)
            self._log(f"Running model {fitted.model.digest[:12]}.")

    def _tick(self, sound: Sound) -> Tick:
        try:
            tick = self._monitor.tick(sound.time, None if self._paused else sound.samples)
        except Exception as error:  # one tick that fails must not end the watch; its text could hold data
            detail = f"Scoring failed with {type(error).__name__}. If it lasts, install Sottovoce again."
            self._fault = (Condition.FAULT, detail)
            return self._monitor.judge(sound.time, None)
        if tick.speech:
            self._fault = None
        return tick

    def _troubles(self) -> list[Trouble]:
        """Return all that is wrong, starting with what keeps the loop from listening."""
        choice, deaf = self._choice, self._source.trouble
        troubles = [
            _PAUSED if self._paused else None,
            None if choice.fitted else choice.trouble,
            (Condition.NO_MICROPHONE, deaf) if deaf else None,
            self._fault,
            self._journal.trouble,
            None if self._journal.clock.is_set else _NO_CLOCK,
            choice.trouble if choice.fitted else None,
            _DRIFTED if self._monitor.drift.lasting and not self._monitor.recognising else None,
            _UNRECOGNISED if self._monitor.lost_wearer else None,
            _NO_VOICE if self._monitor.lacks_voice else None,
        ]
        return [trouble for trouble in troubles if trouble] or [_WELL]

    def _tell(self) -> None:
        """Log, store and pass on whatever has changed."""
        troubles = self._troubles()
        for trouble in troubles:
            if trouble not in self._said:
                self._log(trouble[1])
        self._journal.note(
            condition=troubles[0][0],
            detail=" ".join(detail for _, detail in troubles),
            drift=tuple(self._monitor.drift.measurements),
        )
        if (troubles, self.health()) != (self._said, self._told):
            self._said, self._told = troubles, self.health()
            self._journal.save(self._source.seconds)
            self.on_change()


def serve(
    folder: Folder,
    source: Source,
    named: Bundle | None,
    *,
    rules: Rules,
    keep_days: int,
    show: Callable[[Tick], None],
    log: Callable[[str], None],
) -> None:
    """Run until the source ends, a signal asks, or the folder is erased.

    With a ``named`` model there is no link, and the wearer must have been onboarded. An enrolled device
    waits for whatever it lacks, and tells its hub.
    """
    return_freed_memory()
    choice = _ready_choice(folder, named, log)
    with ExitStack() as stack:
        alone = stack.enter_context(folder.claimed())
        if source.live and not alone:
            raise SottovoceError(f"{folder.path}: another loop is running here. Stop it first.")
        stop = stack.enter_context(_stop_signal())
        journal = Journal(folder, log, live=source.live, keep_days=keep_days, wall=time.time, alone=alone)
        if not journal.writes:
            log(
                f"{folder.path}: is in use by a wearer or another loop, so this replay is not stored or sent."
            )
        loop = Loop(folder, source, choice, journal, rules, log)
        if journal.writes and not named:
            from sottovoce.edge.link.agent import Link

            link = Link(folder.path, loop.health, log, loop.request_margin)
            loop.on_change = stack.enter_context(link).poke
        stack.enter_context(closing(loop))
        while not (source.ended or stop.is_set() or folder.being_erased):
            if tick := loop.step():
                show(tick)
            _notify_watchdog()
        if folder.being_erased:
            log("Stopping, because the device is being erased.")


def _ready_choice(folder: Folder, named: Bundle | None, log: Callable[[str], None]) -> Choice:
    if folder.being_erased:
        raise SottovoceError(f"{folder.path}: is partly erased. Run `sottovoce edge forget` to finish that.")
    choice = Choice(folder, named, log)
    if named and choice.trouble:
        raise SottovoceError(choice.trouble[1])
    if not (choice.fitted or describe(folder.path)):
        raise SottovoceError(
            f"{folder.path}: is not enrolled with a hub. Run `sottovoce edge enroll`, or give --model."
        )
    return choice


@contextmanager
def _stop_signal() -> Iterator[threading.Event]:
    stop = threading.Event()
    before = {
        number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _notify_watchdog() -> None:
    """A sound driver can hang for good. Then these stop, and systemd starts the loop again."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.sendto(
                b"WATCHDOG=1", socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address
            )
