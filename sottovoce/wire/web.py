"""The web server behind the gateway, the status page and the hub's staff page."""

import asyncio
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
