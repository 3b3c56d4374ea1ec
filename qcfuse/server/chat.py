"""`/v1/chat/completions`."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from qcfuse._clock import Stopwatch
from qcfuse._passages import as_sources
from qcfuse._query import Query, as_messages
from qcfuse._stream import Stream
from qcfuse.errors import RequestError
from qcfuse.fusion.methods import resolve_method
from qcfuse.server.errors import describe
from qcfuse.server.reply import Event, Reply
from qcfuse.server.schemas import Chat
from qcfuse.server.service import Service, Shared, Tenant

router = APIRouter()

_SAMPLING = {"top_p", "top_k", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed"}
_CLIENT_LEFT = 499


def _query(chat: Chat, tenant: str) -> Query:
    if chat.top_logprobs and not chat.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.")
    resolve_method(chat.method)
    messages = [{"role": m.role.replace("developer", "system"), "content": m.content} for m in chat.messages]
    return Query(
        messages=as_messages(messages, None),
        passages=None if chat.documents is None else as_sources(chat.documents),
        query=chat.query,
        top_k=chat.top_k_documents,
        method=chat.method,
        ratio=chat.ratio,
        max_tokens=chat.max_completion_tokens or chat.max_tokens,
        temperature=chat.temperature,
        top_logprobs=max(chat.top_logprobs, int(chat.logprobs)),
        chat_template_kwargs=chat.chat_template_kwargs,
        on_miss=chat.on_miss,
        tenant=tenant,
        salt=chat.cache_salt or "",
        stop=chat.stop,
        sampling=chat.model_dump(include=_SAMPLING, exclude_none=True),
    )


async def _generate(
    service: Service, query: Query, request: Request
) -> AsyncGenerator[tuple[Stream, Event], None]:
    """Holds a running place from the prefill to the last token, and stops when the client leaves."""
    runtime, clock = service.runtime, Stopwatch()

    def start() -> Stream:
        clock.lap("queue")
        empty = query.passages is None and not runtime.corpus.catalogue.totals(query.tenant).chunks
        return runtime.stream(replace(query, passages=[]) if empty else query, clock)

    async with service.running:
        if await request.is_disconnected():
            service.metrics.cancelled.inc()
            return
        stream = await service.call(start)
        try:
            # The first token is in hand, and must not queue behind another request's prefill.
            event = stream._advance()
            while event and not await request.is_disconnected():
                yield stream, event
                event = None if stream.answer else await service.call(stream._advance)
        finally:
            if stream.answer:
                service.metrics.record(stream.answer.stats)
            else:
                service.metrics.cancelled.inc()
                await service.call(stream.close)


class _EventStream(StreamingResponse):
    """Closes `source` however the response ends, even if it never begins."""

    def __init__(self, chunks: AsyncIterator[str], source: AsyncGenerator[Any, None]) -> None:
        super().__init__(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            await super().__call__(scope, receive, send)


@router.post("/v1/chat/completions")
async def chat_completions(chat: Chat, request: Request, service: Shared, tenant: Tenant) -> Response:
    served = service.runtime.spec.name
    if chat.model not in (None, served, Path(served).name, "default", "qcfuse"):
        raise HTTPException(404, f"There is no model {chat.model!r} here. Ask for {served!r}.")
    events = _generate(service, _query(chat, tenant), request)
    first = await anext(events, None)  # Before the headers, so that a refusal has its own status.
    if first is None:
        return Response(status_code=_CLIENT_LEFT)
    stream, event = first
    reply = Reply(chat, served, stream, service.runtime.prompts.tokenizer)
    if not chat.stream:
        async with aclosing(events):
            taken = [event, *[later async for _, later in events]]
        return JSONResponse(reply.whole(taken)) if stream.answer else Response(status_code=_CLIENT_LEFT)

    def encode(chunks: list[dict[str, Any]]) -> str:
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)

    async def chunks() -> AsyncIterator[str]:
        yield encode([reply.opening(), *reply.chunks(event)])
        try:
            async for _, later in events:
                yield encode(reply.chunks(later))
        except Exception as error:
            yield encode([describe(error)[1]])
        yield "data: [DONE]\n\n"

    return _EventStream(chunks(), events)
