"""When to ask a person to look: the review flag, from a run of scores. There is no I/O here."""

import bisect
from collections import deque

WINDOW_SECONDS = 30 * 60
ENOUGH_TICKS = 60  # five minutes with speech
MARGIN = 0.4  # the threshold lies this far above the wearer's baseline, on the scale of 0 to 4
HYSTERESIS = 0.15
PAPER_THRESHOLD = 2.5


class Review:
    """Raises the flag when the window's median passes the threshold, and lowers it well under that.

    It is given each score less the threshold that held for it. So a new model, with its own scale and
    baseline, can take over in the middle of an episode and lose nothing. Too little speech is unknown,
    not calm: it neither raises the flag nor lowers it.
    """

    def __init__(self) -> None:
        self.raised = False
        self.excess: float | None = None  # the window's median, where there is enough speech
        self._window: deque[tuple[float, float]] = deque()
        self._ordered: list[float] = []

    def add(self, time: float, excess: float | None) -> None:
        """Move to a later time, in seconds, with that tick's score over the threshold if it had one."""
        if excess is not None:
            self._window.append((time, excess))
            bisect.insort(self._ordered, excess)
        while self._window and self._window[0][0] <= time - WINDOW_SECONDS:
            del self._ordered[bisect.bisect_left(self._ordered, self._window.popleft()[1])]
        values, middle = self._ordered, len(self._ordered) // 2
        self.excess = (values[middle] + values[~middle]) / 2 if len(values) >= ENOUGH_TICKS else None
        if self.excess is not None:
            self.raised = self.excess > (-HYSTERESIS if self.raised else 0)
