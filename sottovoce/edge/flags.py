"""The last stage of a tick: from the wearer's scores to the review flag. There is no I/O here.

The default rule is a Bernoulli CUSUM (Page, 1954; Reynolds and Stoumbos, 1999). A tick over the threshold
adds one to a sum, and a tick under it takes one away. No tick adds more, so a few shouts or misheard sounds
cannot raise a flag. But after a tick far over the threshold, one calm tick takes nothing away.
"""

import statistics
from collections import deque
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sottovoce.edge.inference import TICK_SECONDS
from sottovoce.protocol.devices import EPISODE_MINUTES, MARGIN

Rule = Literal["cusum", "median"]

WINDOW_SECONDS = 30 * 60
ENOUGH_TICKS = 60  # for a median: five minutes with speech
HYSTERESIS = 0.15
# The share of the shortest episode's ticks by which those over the threshold must outnumber the rest.
_LEAD = 0.5
# What a tick without the wearer's speech takes from the sum, so that scattered ticks do not add up.
_UNSCORED_STEP = 1 / 6
# A tick this far over the threshold is strong. It cancels a later calm tick, which may be another person's
# speech that the speaker filter let in.
_STRONG_EXCESS = 0.8
_MOST_STRONG_TICKS = 4
# Distance shrinks every rise in score. These are the modulation depths of far and near speech, and the share
# of a rise that is taken to be left at each.
_FAR_AND_NEAR_DB = (18, 25)
_SHARE_OF_A_RISE = (0.7, 1)


@dataclass(frozen=True, kw_only=True)
class FlagRules:
    """The settings that decide when a flag is up. Every threshold on a device comes from here."""

    rule: Rule = "cusum"
    margin: float = MARGIN  # the sensitivity, which staff set at the hub
    episode_minutes: int = EPISODE_MINUTES  # the shortest episode that they want to hear of
    fixed_threshold: float | None = None  # the operator's, in place of the baseline and the margin

    @property
    def limit(self) -> float:
        """The sum at which the CUSUM raises the flag."""
        return _LEAD * self.episode_minutes * 60 / TICK_SECONDS

    def threshold(self, baseline: float) -> float:
        """Return the score above which a tick counts as agitated, for a wearer with this baseline."""
        return baseline + self.margin if self.fixed_threshold is None else self.fixed_threshold

    def as_if_near(self, excess: float, modulation_db: float) -> float:
        """Return a tick's excess over the threshold, corrected for its distance from the microphone."""
        if self.fixed_threshold is not None:
            return excess
        share_left = float(np.interp(modulation_db, _FAR_AND_NEAR_DB, _SHARE_OF_A_RISE))
        rise_over_baseline = excess + self.margin
        return rise_over_baseline / share_left - self.margin

    def ticks_to_a_false_flag(self, share: float) -> float:
        """Return the CUSUM's average run length, if each tick is over the threshold by this chance.

        It holds for independent ticks of unbroken talk, none of them strong, and a share under one half.
        """
        odds = (1 - share) / share
        drift = 1 - 2 * share
        return ((1 - share) * (odds**self.limit - 1) / drift - self.limit) / drift


class FlagDetector:
    """Raises the flag when agitation lasts, and lowers it when the agitation ends or the wearer falls silent.

    Each score is kept as its excess over the threshold that held for it. So a new model, with its own scale
    and baseline, can take over in the middle of an episode.
    """

    def __init__(self, rules: FlagRules) -> None:
        self.rules = rules
        self.raised = False
        self._window: deque[tuple[float, float]] = deque()  # each score's time and excess
        self._sum = 0.0
        self._strong_ticks = 0  # that have not yet cancelled a calm one
        self._time: float | None = None
        self._last_heard = 0.0

    def add(self, time: float, excess: float | None, modulation_db: float | None = None) -> None:
        """Move to a later time, in seconds, with that tick's score less its threshold if it had a score.

        Args:
            modulation_db: The speech's modulation depth, with which the CUSUM allows for distance.
        """
        if excess is not None:
            self._window.append((time, excess))
            self._last_heard = time
        while self._window and self._window[0][0] <= time - WINDOW_SECONDS:
            self._window.popleft()
        if self.rules.rule == "cusum":
            if excess is not None and modulation_db is not None:
                excess = self.rules.as_if_near(excess, modulation_db)
            self._follow_sum(time, excess)
        else:
            self._follow_median(time)
        self._time = time

    @property
    def median_excess(self) -> float | None:
        """The median of the last half hour, or ``None`` if that has too little speech."""
        return self._median() if len(self._window) >= ENOUGH_TICKS else None

    def resume_flag(self, time: float) -> None:
        """Take it that the flag was up at this time, as it was before a restart."""
        self.raised = True
        self._sum = self.rules.limit
        self._time = time
        self._last_heard = time

    def set_rules(self, rules: FlagRules) -> None:
        """Go on under other rules. A new margin applies to the median's whole window."""
        rise = rules.threshold(0) - self.rules.threshold(0)
        self._window = deque((time, excess - rise) for time, excess in self._window)
        self.rules = rules

    def _is_agitated(self, excess: float) -> bool:
        """A raised flag needs less, so that a wearer who hovers at the threshold makes only one."""
        return excess > (-HYSTERESIS if self.raised else 0)

    def _follow_sum(self, time: float, excess: float | None) -> None:
        elapsed_ticks = 1 if self._time is None else round((time - self._time) / TICK_SECONDS)
        unscored_ticks = elapsed_ticks if excess is None else elapsed_ticks - 1
        self._add_to_sum(-_UNSCORED_STEP * max(unscored_ticks, 0))
        if self._sum == 0:
            self._strong_ticks = 0
        if excess is None:
            return
        if excess > _STRONG_EXCESS:
            self._strong_ticks = min(self._strong_ticks + 1, _MOST_STRONG_TICKS)
        if self._is_agitated(excess):
            self._add_to_sum(1)
        elif self._strong_ticks:
            self._strong_ticks -= 1
        else:
            self._add_to_sum(-1)

    def _add_to_sum(self, step: float) -> None:
        """The sum stops at the limit, so a flag ends as soon after a long episode as after a short one."""
        self._sum = min(max(self._sum + step, 0), self.rules.limit)
        self.raised = self._sum > 0 if self.raised else self._sum >= self.rules.limit

    def _follow_median(self, time: float) -> None:
        """The MP-IB paper's rule. With too little speech, it can lower a flag but not raise one."""
        if not self._window:
            self.raised = self.raised and time - self._last_heard < WINDOW_SECONDS
        elif self.raised or len(self._window) >= ENOUGH_TICKS:
            self.raised = self._is_agitated(self._median())

    def _median(self) -> float:
        return statistics.median(excess for _, excess in self._window)
