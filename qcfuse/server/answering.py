"""One answer's way through the service, from its place in the queue to its last token."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

import anyio
from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from qcfuse.generation import Generation
from qcfuse.monitoring.rollout import opts_out
from qcfuse.query import Query
from qcfuse.server.logprobs import Event
from qcfuse.server.request_log import answer_fields
from qcfuse.server.service import Service
from qcfuse.server.shadow import conversation_of, follow_exact
from qcfuse.trace import Trace


async def generate(
    service: Service, query: Query, request: Request, trace: Trace
) -> AsyncGenerator[tuple[Generation, Event], None]:
    """A long answer takes turns in its running place. It is cancelled if the client leaves."""
    runtime, workers, auditor, tenant = service.runtime, service.workers, service.auditor, query.tenant
    steered = query.ratio is None and query.method == service.defaults.method
    takes_part = query.method != "full" and not opts_out(request.headers)
    side = service.rollout.side(partial(conversation_of, query)) if takes_part else None

    def settled() -> Query:
        empty = query.passages is None and not runtime.corpus.catalogue.totals(tenant).chunks
        usual = service.ratio if steered and auditor.controller else service.defaults.ratio
        ratio = usual if query.ratio is None else query.ratio
        passages = [] if empty else query.passages
        start = service.defaults.steered_from if steered and auditor.controller else None
        return replace(query, passages=passages, ratio=ratio, steered_from=start)

    def start() -> Generation:
        nonlocal query
        trace.lap("queue")
        query = settled()
        return runtime.generate(query if side == "fused" else replace(query, method="full"), trace)

    stream, event, swap_out = None, None, partial(runtime.engine.swap_out, folder=runtime.folder.path)
    try:
        while not (stream and stream.answer):
            async with workers.running(tenant):
                if stream is None:
                    stream = await workers.call(tenant, start)
                    if steered and stream.prefill.ratio is not None:
                        service.note_served(stream.prefill.ratio)
                    # The first token is in hand, and must not queue behind another request's prefill.
                    event = stream.advance()
                else:
                    event = await workers.call(tenant, stream.advance)
                since = monotonic()
                while event and not stream.answer:
                    yield stream, event
                    if workers.is_overdue(since):
                        if await workers.call(tenant, swap_out, stream.request):
                            break
                        since = monotonic()
                    event = await workers.call(tenant, stream.advance)
    except (anyio.get_cancelled_exc_class(), GeneratorExit):
        service.metrics.cancelled.inc()
        if stream:
            with anyio.CancelScope(shield=True):
                await workers.call(tenant, stream.close)
        raise
    finally:
        if stream:
            request.state.logged |= answer_fields(stream)
    assert event and stream and stream.answer
    service.metrics.record(stream.answer.stats)
    compare, steered = partial(service.compare, tenant), steered and auditor.controller is not None
    auditor.offer(stream.request, stream.prefill, stream.answer.token_ids, compare, steered=steered)
    if side:
        service.metrics.rollout_ttft.labels(side).observe(stream.answer.stats.ttft_ms / 1000)
    if side == "exact":
        follow_exact(service, query, stream)
    yield stream, event


async def generate_several(
    service: Service, query: Query, request: Request, trace: Trace, count: int
) -> AsyncGenerator[tuple[Generation, Event], None]:
    """One answer after another, from the same passages. Each waits for a running place of its own."""
    written = 0
    for _ in range(count):
        async with aclosing(generate(service, query, request, trace)) as events:
            async for stream, event in events:
                yield stream, event
        request.state.logged["completion_tokens"] = (written := written + len(stream.taken))
        seed = {"seed": (query.sampling["seed"] + 1) % (1 << 63)} if "seed" in query.sampling else {}
        query, trace = replace(query, passages=stream.sources, sampling={**query.sampling, **seed}), Trace()


class EventStream(StreamingResponse):
    """Closes `source` however the response ends, even if it never begins."""

    def __init__(self, chunks: AsyncIterator[str], source: AsyncGenerator[Any, None]) -> None:
        super().__init__(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            await super().__call__(scope, receive, send)
