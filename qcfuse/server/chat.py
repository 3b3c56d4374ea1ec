"""The routes that generate text: `/v1/chat/completions`, `/v1/responses` and `/v1/completions`."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

import anyio
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from qcfuse.generation import Generation
from qcfuse.monitoring.rollout import opts_out
from qcfuse.query import Query
from qcfuse.server.chat_reply import ChatFormatter, Event, ReplyFormatter, RequestInfo
from qcfuse.server.errors import error_status_and_body
from qcfuse.server.middleware import answer_fields
from qcfuse.server.queries import as_chat, chat_query, completion_query
from qcfuse.server.responses_reply import ResponsesFormatter
from qcfuse.server.schemas import Chat, Completion, GenerationFields, Respond
from qcfuse.server.service import Service, ServiceDep, TenantDep
from qcfuse.server.shadow import conversation_hash, learn_from_exact
from qcfuse.utils.trace import Trace

router = APIRouter()


async def generate(
    service: Service, query: Query, request: Request, trace: Trace
) -> AsyncGenerator[tuple[Generation, Event], None]:
    """Run one answer from the queue to its last token, and yield its events.

    A long answer is swapped out after its time slice if others wait. It is cancelled if the client leaves.
    """
    runtime, workers, auditor, tenant = service.runtime, service.workers, service.auditor, query.tenant
    uses_default = query.ratio is None and query.method == service.defaults.method
    in_rollout = query.method != "full" and not opts_out(request.headers)
    side = service.rollout.side(partial(conversation_hash, query)) if in_rollout else None

    def with_defaults() -> Query:
        empty = query.passages is None and not runtime.corpus.catalogue.totals(tenant).chunks
        default = service.ratio if uses_default and auditor.controller else service.defaults.ratio
        ratio = default if query.ratio is None else query.ratio
        passages = [] if empty else query.passages
        ceiling = service.defaults.audit_ceiling if uses_default and auditor.controller else None
        return replace(query, passages=passages, ratio=ratio, audit_ceiling=ceiling)

    def start() -> Generation:
        nonlocal query
        trace.end_phase("queue")
        query = with_defaults()
        return runtime.generate(query if side == "fused" else replace(query, method="full"), trace)

    stream, event, swap_out = None, None, partial(runtime.engine.swap_out, folder=runtime.folder.path)
    try:
        while not (stream and stream.answer):
            async with workers.running(tenant):
                if stream is None:
                    stream = await workers.call(tenant, start)
                    if uses_default and stream.prefill.ratio is not None:
                        service.record_served_ratio(stream.prefill.ratio)
                    # The first token is ready, so take it here and not behind another request's prefill.
                    event = stream.advance()
                else:
                    event = await workers.call(tenant, stream.advance)
                slice_start = monotonic()
                while event and not stream.answer:
                    yield stream, event
                    if workers.should_preempt(slice_start):
                        if await workers.call(tenant, swap_out, stream.request):
                            break
                        slice_start = monotonic()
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
    compare = partial(service.compare, tenant)
    is_steered = uses_default and auditor.controller is not None
    auditor.offer(stream.request, stream.prefill, stream.answer.token_ids, compare, steered=is_steered)
    if side:
        service.metrics.rollout_ttft.labels(side).observe(stream.answer.stats.ttft_ms / 1000)
    if side == "exact":
        learn_from_exact(service, query, stream)
    yield stream, event


async def generate_choices(
    service: Service, query: Query, request: Request, trace: Trace, count: int
) -> AsyncGenerator[tuple[Generation, Event], None]:
    """Run `count` answers in sequence, from the same passages. Each one queues separately."""
    written = 0
    for _ in range(count):
        async with aclosing(generate(service, query, request, trace)) as events:
            async for stream, event in events:
                yield stream, event
        request.state.logged["completion_tokens"] = (written := written + len(stream.generated))
        seed = {"seed": (query.sampling["seed"] + 1) % (1 << 63)} if "seed" in query.sampling else {}
        query, trace = replace(query, passages=stream.sources, sampling={**query.sampling, **seed}), Trace()


class EventStream(StreamingResponse):
    """A response of server-sent events that closes `source` however it ends, even if it never begins."""

    def __init__(self, chunks: AsyncIterator[str], source: AsyncGenerator[Any, None]) -> None:
        super().__init__(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            await super().__call__(scope, receive, send)


@router.post("/v1/chat/completions")
async def chat_completions(chat: Chat, request: Request, service: ServiceDep, tenant: TenantDep) -> Response:
    query, ignored = chat_query(chat, service.defaults, tenant, service.runtime.prompts)
    make_reply = partial(ChatFormatter, chat=True, options=chat.stream_options)
    return await _respond(chat, query, request, service, make_reply, chat.top_logprobs, chat.n, ignored)


@router.post("/v1/responses")
async def responses(body: Respond, request: Request, service: ServiceDep, tenant: TenantDep) -> Response:
    query, ignored = chat_query(as_chat(body), service.defaults, tenant, service.runtime.prompts)
    make_reply = partial(ResponsesFormatter, body=body)
    return await _respond(body, query, request, service, make_reply, body.top_logprobs, 1, ignored)


@router.post("/v1/completions")
async def completions(body: Completion, request: Request, service: ServiceDep, tenant: TenantDep) -> Response:
    query = completion_query(body, service.defaults, tenant)
    make_reply = partial(ChatFormatter, chat=False, options=body.stream_options)
    return await _respond(body, query, request, service, make_reply, body.logprobs or 0, body.n)


async def _respond(
    body: GenerationFields,
    query: Query,
    request: Request,
    service: Service,
    make_reply: Callable[[RequestInfo], ReplyFormatter],
    alternatives: int,
    count: int,
    ignored: Sequence[str] = (),
) -> Response:
    model, prompts, trace = service.model_name(body.model), service.runtime.prompts, Trace()
    ignored = [*body.ignored, *ignored]
    if query.form and (grammar := prompts.grammar(query.form)):
        ignored += await service.grammar_validator.validate_grammar(query.tenant, grammar)
    request.state.logged |= {"ignored": len(ignored)} if ignored else {}
    top_logprobs = alternatives if query.top_logprobs else None
    reply = make_reply(
        RequestInfo(model, prompts.tokenizer, top_logprobs, query.template is not None, ignored)
    )
    events = generate_choices(service, query, request, trace, count)
    first = await anext(events)  # Before the headers go out, so that an error can set the status.
    if not body.stream:
        async with aclosing(events):
            reply.take(*first)
            async for event in events:
                reply.take(*event)
        return JSONResponse(reply.whole())

    async def chunks() -> AsyncIterator[str]:
        failure = None
        try:
            yield reply.take(*first)
            async for event in events:
                yield reply.take(*event)
        except Exception as error:
            request.state.logged["status"], failure = error_status_and_body(error)
        yield reply.ending(failure)

    return EventStream(chunks(), events)
