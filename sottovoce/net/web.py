"""The web server behind the gateway, the status page and the hub's staff page, and its rate limit."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

_PATIENCE_SECONDS = 10


class _Impatient(H11Protocol):
    """Drops a caller who never finishes a request's headers, for whom uvicorn would wait for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look_later()

    def _look_later(self) -> None:
        resting = self.cycle is None or self.cycle.response_complete
        self.loop.call_later(_PATIENCE_SECONDS, self._look, self.cycle, resting)

    def _look(self, earlier: object, resting: bool) -> None:
        if resting and self.cycle is earlier:
            self.transport.abort()
        elif not self.transport.is_closing():
            self._look_later()


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def web_server(app: ASGIApp, *, connections: int, **settings: Any) -> uvicorn.Server:
    """Return a server that trusts no proxy's headers, logs no request, and leaves signals to its process."""
    config = uvicorn.Config(
        app,
        http=_Impatient,
        ws="none",
        lifespan="off",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=connections,
        timeout_keep_alive=_PATIENCE_SECONDS,
        **settings,
    )
    config.load()
    return _Server(config)


_EVERYONE_OVER_ONE = 20


class Throttle:
    """Allows each caller so many attempts in a sliding window, and all callers twenty times as many.

    The second limit bounds the memory, and stops someone who has many addresses. But whoever reaches it
    locks everyone out, so turn ``shared_limit`` off where something else bounds the rate of attempts.
    """

    def __init__(
        self,
        attempts: int,
        seconds: float,
        clock: Callable[[], float] = time.monotonic,
        *,
        shared_limit: bool = True,
    ) -> None:
        self._attempts = attempts
        self._in_all = attempts * _EVERYONE_OVER_ONE if shared_limit else math.inf
        self._seconds = seconds
        self._clock = clock
        self._recent: deque[tuple[float, str]] = deque()
        self._lock = threading.Lock()

    def allows(self, caller: str) -> bool:
        """Say whether this attempt may go ahead, and count it if so."""
        with self._lock:
            now = self._clock()
            while self._recent and self._recent[0][0] <= now - self._seconds:
                self._recent.popleft()
            count = sum(name == caller for _, name in self._recent)
            if count >= self._attempts or len(self._recent) >= self._in_all:
                return False
            self._recent.append((now, caller))
            return True

    def refund(self, caller: str) -> None:
        """Take back the caller's last attempt, which turned out to be a good one."""
        with self._lock:
            if attempt := next((one for one in reversed(self._recent) if one[1] == caller), None):
                self._recent.remove(attempt)
