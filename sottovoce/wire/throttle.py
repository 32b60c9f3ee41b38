"""A rate limit for callers that have not yet proved who they are."""

import threading
import time
from collections import deque
from collections.abc import Callable

_EVERYONE_OVER_ONE = 20


class Throttle:
    """Allows each caller so many attempts in a sliding window, and all callers twenty times as many.

    The second limit bounds the memory, and stops someone who has many addresses.
    """

    def __init__(self, attempts: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._attempts, self._seconds, self._clock = attempts, seconds, clock
        self._recent: deque[tuple[float, str]] = deque()
        self._lock = threading.Lock()

    def allows(self, caller: str) -> bool:
        """Say whether this attempt may go ahead, and count it if so."""
        with self._lock:
            now = self._clock()
            while self._recent and self._recent[0][0] <= now - self._seconds:
                self._recent.popleft()
            own = sum(name == caller for _, name in self._recent)
            if own >= self._attempts or len(self._recent) >= self._attempts * _EVERYONE_OVER_ONE:
                return False
            self._recent.append((now, caller))
            return True
