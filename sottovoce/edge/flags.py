"""The last stage of a tick: from the wearer's scores to the review flag. There is no I/O here."""

import bisect
from collections import deque
from dataclasses import dataclass, replace

from sottovoce.protocol.devices import MARGIN

WINDOW_SECONDS = 30 * 60
ENOUGH_TICKS = 60  # five minutes with speech
HYSTERESIS = 0.15


@dataclass(frozen=True, kw_only=True)
class FlagRules:
    """The settings that decide when a flag is up. Every threshold on a device comes from here."""

    margin: float = MARGIN  # the sensitivity, which staff set at the hub
    fixed_threshold: float | None = None  # the operator's, in place of the baseline and the margin

    @property
    def margin_in_use(self) -> float | None:
        """The margin, or ``None`` under a fixed threshold."""
        return self.margin if self.fixed_threshold is None else None

    def threshold(self, baseline: float) -> float:
        """Return the score that the median must pass, for a wearer with this baseline."""
        return baseline + self.margin if self.fixed_threshold is None else self.fixed_threshold


class FlagDetector:
    """Raises the flag when the median of half an hour passes the threshold, and lowers it well under that.

    Each score is kept as its excess over the threshold that held for it. So a new model, with its own scale
    and baseline, can take over in the middle of an episode. Too little speech neither raises the flag nor
    lowers it.
    """

    def __init__(self, rules: FlagRules) -> None:
        self.rules = rules
        self.raised = False
        self.median_excess: float | None = None  # ``None`` where the window has too little speech
        self._window: deque[tuple[float, float]] = deque()  # each score's time and excess
        self._ordered: list[float] = []

    def add(self, time: float, excess: float | None) -> None:
        """Move to a later time, in seconds, with that tick's score less its threshold if it had a score."""
        if excess is not None:
            self._window.append((time, excess))
            bisect.insort(self._ordered, excess)
        while self._window and self._window[0][0] <= time - WINDOW_SECONDS:
            _, oldest = self._window.popleft()
            del self._ordered[bisect.bisect_left(self._ordered, oldest)]
        count = len(self._ordered)
        if count < ENOUGH_TICKS:
            self.median_excess = None
            return
        self.median_excess = (self._ordered[count // 2] + self._ordered[(count - 1) // 2]) / 2
        self.raised = self.median_excess > (-HYSTERESIS if self.raised else 0)

    def set_margin(self, margin: float) -> None:
        """Change the sensitivity. It applies to the whole window, so it takes effect at the next tick."""
        if self.rules.margin_in_use is not None:
            rise = margin - self.rules.margin
            self._window = deque((time, excess - rise) for time, excess in self._window)
            self._ordered = [excess - rise for excess in self._ordered]
        self.rules = replace(self.rules, margin=margin)
