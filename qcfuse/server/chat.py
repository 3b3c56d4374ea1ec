"""`/v1/chat/completions`."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from qcfuse.errors import RequestError
from qcfuse.methods.registry import resolve_method
from qcfuse.query import Query
from qcfuse.server.errors import describe
from qcfuse.server.generation import EventStream, generate
from qcfuse.server.reply import Reply
from qcfuse.server.schemas import Chat
from qcfuse.server.service import Shared, Tenant
from qcfuse.trace import Trace

router = APIRouter()

_AS_IN_PYTHON = {"query", "method", "ratio", "temperature", "chat_template_kwargs", "on_miss"}
_SAMPLING = {"top_p", "top_k", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed"}
_CLIENT_LEFT = 499


def _query(chat: Chat, tenant: str) -> Query:
    if chat.top_logprobs and not chat.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.")
    resolve_method(chat.method)
    messages = [{"role": m.role.replace("developer", "system"), "content": m.content} for m in chat.messages]
    return Query.of(
        messages,
        **chat.model_dump(include=_AS_IN_PYTHON),
        passages=chat.documents,
        top_k=chat.top_k_documents,
        max_tokens=chat.max_completion_tokens or chat.max_tokens,
        top_logprobs=max(chat.top_logprobs, int(chat.logprobs)),
        tenant=tenant,
        salt=chat.cache_salt or "",
        stop=chat.stop,
        sampling=chat.model_dump(include=_SAMPLING, exclude_none=True),
    )


@router.post("/v1/chat/completions")
async def chat_completions(chat: Chat, request: Request, service: Shared, tenant: Tenant) -> Response:
    served = service.runtime.spec.name
    if chat.model not in (None, served, Path(served).name, "default", "qcfuse"):
        raise HTTPException(404, f"There is no model {chat.model!r} here. Ask for {served!r}.")
    events = generate(service, _query(chat, tenant), request, Trace())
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

    return EventStream(chunks(), events)
