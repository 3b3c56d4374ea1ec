"""The two waits on a client that no route sees: for a request's headers, and for a reply to be read."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol


class Connection(H11Protocol):
    """It is dropped once either has taken `timeout_s`, which cancels its request."""

    def __init__(self, *args: Any, timeout_s: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timeout_s = timeout_s
        self._headers: asyncio.TimerHandle | None = None
        self._reading: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So that even the end of a reply cannot wait unnoticed.
        self._await_headers()

    def on_response_complete(self) -> None:
        self._await_headers()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reading = self.loop.call_later(self._timeout_s, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reading:
            self._reading.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._headers, self._reading)):
            timer.cancel()

    def _await_headers(self) -> None:
        def drop_unless_answering() -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.abort()

        if self._headers:
            self._headers.cancel()
        self._headers = self.loop.call_later(self._timeout_s, drop_unless_answering)
