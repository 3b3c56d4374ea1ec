"""One answer's way through the service, from its place in the queue to its last token."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from qcfuse.generation import Generation
from qcfuse.query import Query
from qcfuse.server.logprobs import Event
from qcfuse.server.service import Service
from qcfuse.trace import Trace


async def generate(
    service: Service, query: Query, request: Request, trace: Trace
) -> AsyncGenerator[tuple[Generation, Event], None]:
    """Holds a running place from the prefill to the last token, and stops when the client leaves."""
    runtime = service.runtime

    def start() -> Generation:
        trace.lap("queue")
        empty = query.passages is None and not runtime.corpus.catalogue.totals(query.tenant).chunks
        return runtime.generate(replace(query, passages=[]) if empty else query, trace)

    async with service.running:
        if await request.is_disconnected():
            service.metrics.cancelled.inc()
            return
        stream = await service.call(start)
        try:
            # The first token is in hand, and must not queue behind another request's prefill.
            event = stream.advance()
            while event and not await request.is_disconnected():
                yield stream, event
                event = None if stream.answer else await service.call(stream.advance)
        finally:
            if stream.answer:
                service.metrics.record(stream.answer.stats)
            else:
                service.metrics.cancelled.inc()
                await service.call(stream.close)


class EventStream(StreamingResponse):
    """Closes `source` however the response ends, even if it never begins."""

    def __init__(self, chunks: AsyncIterator[str], source: AsyncGenerator[Any, None]) -> None:
        super().__init__(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            await super().__call__(scope, receive, send)
