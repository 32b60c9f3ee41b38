"""The monitoring loop, and the process around it: one loop a folder, the link, signals and the watchdog."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from sottovoce.edge.flags import FlagRules
from sottovoce.edge.folder import Folder
from sottovoce.edge.hub_client.card_key import key_lent, unlock
from sottovoce.edge.hub_client.client import HubClient
from sottovoce.edge.hub_client.enrolment import describe
from sottovoce.edge.memory import return_freed_memory
from sottovoce.edge.model_selector import HealthIssue, ModelSelector
from sottovoce.edge.pipeline import Pipeline, Tick, rounded
from sottovoce.edge.sources import FileSource, Sound, TickSource
from sottovoce.edge.store import DeviceStore
from sottovoce.edge.unlocking import Unlocker
from sottovoce.edge.wearer import DRIFT_LIMIT, Drift
from sottovoce.errors import SottovoceError
from sottovoce.protocol.devices import Condition, Health, Reply
from sottovoce.runtime.bundle import Bundle

_PAUSED = HealthIssue(Condition.PAUSED, "Listening is paused. `sottovoce edge resume` ends the pause.")
_NO_CLOCK = HealthIssue(
    Condition.CLOCK_UNSET,
    "The clock is not synchronised, so dates are guesses. Monitoring goes on.",
)
_DRIFTED = HealthIssue(
    Condition.NEEDS_ONBOARDING,
    f"The voice has stayed more than {DRIFT_LIMIT} from its profile. Monitoring goes on. "
    "Run `sottovoce edge onboard` again.",
)
_UNRECOGNISED = HealthIssue(
    Condition.NEEDS_ONBOARDING,
    "The wearer has not been recognised in the last eight hours of speech. If they have been talking, run "
    "`sottovoce edge onboard` again, where the device now stands.",
)
_NO_VOICE = HealthIssue(
    Condition.NEEDS_ONBOARDING,
    "The onboarding is too old for the wearer check, so every voice counts. Run `sottovoce edge onboard`.",
)
_WELL = HealthIssue(Condition.MONITORING, "Monitoring.")


class Loop:
    """Call ``step`` until the source has ended, then ``close``.

    Args:
        overrides: The fields of ``FlagRules`` that the operator has set. They hold whatever the hub says.
    """

    def __init__(
        self,
        folder: Folder,
        source: TickSource,
        selector: ModelSelector,
        store: DeviceStore,
        log: Callable[[str], None],
        *,
        overrides: Mapping[str, Any] | None = None,
        wearer_check: bool | None = None,
    ) -> None:
        self.on_change: Callable[[], None] = lambda: None  # called when ``health`` has changed
        self._folder = folder
        self._source = source
        self._selector = selector
        self._store = store
        self._log = log
        self._overrides = overrides or {}
        detector = store.resumed_detector(self._rules())
        self._pipeline = Pipeline(detector, Drift(store.status.drift), wearer_check)
        self._reply: Reply | None = None
        self._paused = False
        self._scoring_issue: HealthIssue | None = None
        self._logged_issues: list[HealthIssue] = []
        self._published_health: Health | None = None
        self._take_model()
        self._poll()
        self._publish_changes()

    def health(self) -> Health:
        """Return all that the hub may be told. Any thread may ask."""
        return self._store.health

    def take_reply(self, reply: Reply) -> None:
        """Have the next step take the sensitivity that staff have set. Any thread may ask."""
        self._reply = reply

    def step(self) -> Tick | None:
        """Return the next tick, or ``None`` if it is not complete after a short wait."""
        listening = not self._paused and self._pipeline.active is not None
        sound = self._source.read(listening=listening)
        self._poll()
        tick = None
        if sound:
            tick = self._tick(sound)
            self._store.add(tick)
        self._publish_changes()
        return tick

    def close(self) -> None:
        """Let go of the source, and store the last part of a minute."""
        self._source.close()
        self._store.save(self._source.seconds, ending=True)

    def _poll(self) -> None:
        """Follow the clock, a pause, a new sensitivity and a new model."""
        self._store.follow_clock(self._source.seconds)
        self._paused = self._folder.paused(self._store.clock.wall())
        reply = self._reply
        status = self._store.status
        if reply and (reply.margin, reply.episode_minutes) != (status.margin, status.episode_minutes):
            self._store.note(margin=reply.margin, episode_minutes=reply.episode_minutes)
            self._pipeline.detector.set_rules(self._rules())
            self._note_settings()
            self._log(
                f"The hub set the sensitivity: a margin of {reply.margin:g} over the baseline, for episodes "
                f"of {reply.episode_minutes} minutes or more."
            )
        if self._selector.outdated():
            self._pipeline.use(None)
            self._selector.choose()
            self._take_model()

    def _rules(self) -> FlagRules:
        status = self._store.status
        from_hub: dict[str, Any] = {"margin": status.margin, "episode_minutes": status.episode_minutes}
        return FlagRules(**{**from_hub, **self._overrides})

    def _take_model(self) -> None:
        active = self._selector.active
        anew = active is not None and active.onboarding != self._store.status.onboarding
        self._pipeline.use(active, onboarded_anew=anew)
        self._note_settings()
        if active:
            self._store.note(onboarding=active.onboarding)
            self._log(f"Running model {active.model.digest[:12]}.")

    def _note_settings(self) -> None:
        """Copy into the status what the pipeline now runs with."""
        active = self._pipeline.active
        rules = self._pipeline.detector.rules
        self._store.note(
            model=active.model.digest if active else None,
            baseline=rounded(active.wearer.baseline if active else None),
            threshold=rounded(self._pipeline.threshold),
            fixed_threshold=rules.fixed_threshold is not None,
            episode_in_use=rules.episode_minutes if rules.rule == "cusum" else None,
        )

    def _tick(self, sound: Sound) -> Tick:
        try:
            tick = self._pipeline.tick(sound.time, None if self._paused else sound.samples)
        except Exception as error:  # one tick that fails must not end the loop; its text could hold data
            detail = f"Scoring failed with {type(error).__name__}. If it lasts, install Sottovoce again."
            self._scoring_issue = HealthIssue(Condition.FAULT, detail)
            return self._pipeline.process(sound.time, None)
        if tick.speech:
            self._scoring_issue = None
        return tick

    def _issues(self) -> list[HealthIssue]:
        """Return all that is wrong, starting with what keeps the loop from listening."""
        selector = self._selector
        speaker_filter = self._pipeline.speaker_filter
        issues = [
            _PAUSED if self._paused else None,
            None if selector.active else selector.issue,
            HealthIssue(Condition.NO_MICROPHONE, self._source.issue) if self._source.issue else None,
            self._scoring_issue,
            self._store.issue,
            None if self._store.clock.is_set else _NO_CLOCK,
            selector.issue if selector.active else None,
            _DRIFTED if self._pipeline.drift.lasting and not speaker_filter else None,
            _UNRECOGNISED if speaker_filter and speaker_filter.lost else None,
            _NO_VOICE if self._pipeline.lacks_voice else None,
        ]
        return [issue for issue in issues if issue] or [_WELL]

    def _publish_changes(self) -> None:
        """Log, store and pass on whatever has changed."""
        issues = self._issues()
        for issue in issues:
            if issue not in self._logged_issues:
                self._log(issue.detail)
        self._store.note(
            condition=issues[0].condition,
            detail=" ".join(issue.detail for issue in issues),
            drift=tuple(self._pipeline.drift.measurements),
        )
        if issues != self._logged_issues or self.health() != self._published_health:
            self._logged_issues = issues
            self._published_health = self.health()
            self._store.save(self._source.seconds)
            self.on_change()


def serve(
    folder: Folder,
    source: TickSource,
    named: Bundle | None,
    *,
    overrides: Mapping[str, Any],
    wearer_check: bool | None,
    keep_days: int,
    show: Callable[[Tick], None],
    log: Callable[[str], None],
) -> None:
    """Run until the source ends, a signal asks, or the folder is erased.

    With a ``named`` model there is no link, and the wearer must have been onboarded. An enrolled device
    waits for whatever it lacks, and tells its hub. Once that has revoked it, the process ends, so that its
    memory holds neither the card's key nor the wearer's profile.
    """
    return_freed_memory()
    folder.require()
    if folder.being_erased:
        raise SottovoceError(f"{folder.path}: is partly erased. Run `sottovoce edge forget` to finish that.")
    with ExitStack() as stack:
        alone = stack.enter_context(folder.claimed())
        if source.live and not alone:
            raise SottovoceError(f"{folder.path}: another loop is running here. Stop it first.")
        stop = stack.enter_context(_stop_signal())

        def running() -> bool:
            _notify_watchdog()
            return not (source.ended or stop.is_set() or folder.being_erased)

        unlocker = Unlocker(folder, log)
        if named or not alone or isinstance(source, FileSource):  # a job that someone is waiting for
            unlock(folder)
        if alone:
            stack.enter_context(key_lent(folder))
            unlocker.step()
        while folder.locked and running():
            source.read(listening=False)
            unlocker.step()
        if folder.locked and source.ended:
            raise SottovoceError(
                f"{folder.path}: was locked until the input ended, so nothing was monitored."
            )
        if folder.locked:
            return
        selector = _ready_selector(folder, named, log)
        store = DeviceStore(
            folder,
            log,
            live=source.live,
            keep_days=keep_days,
            wall=time.time,
            alone=alone,
            elapsed=source.seconds,
        )
        if not store.writes:
            log(
                f"{folder.path}: is in use by a wearer or another loop, so this replay is not stored or sent."
            )
        loop = Loop(folder, source, selector, store, log, overrides=overrides, wearer_check=wearer_check)
        client = HubClient(folder, loop.health, log, loop.take_reply)
        if store.writes and not named:
            loop.on_change = stack.enter_context(client).poke
        stack.enter_context(closing(loop))
        while running():
            if tick := loop.step():
                show(tick)
            if client.connected:
                unlocker.step()
            if client.revoked and folder.key:
                folder.report.unlink(missing_ok=True)
                raise SottovoceError(f"{folder.path}: the hub has revoked this device, so it is now locked.")
        if folder.being_erased:
            log("Stopping, because the device is being erased.")


def _ready_selector(folder: Folder, named: Bundle | None, log: Callable[[str], None]) -> ModelSelector:
    selector = ModelSelector(folder, named, log)
    if named and selector.issue:
        raise SottovoceError(selector.issue.detail)
    if not (selector.active or describe(folder.path)):
        raise SottovoceError(
            f"{folder.path}: is not enrolled with a hub. Run `sottovoce edge enroll`, or give --model."
        )
    return selector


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
