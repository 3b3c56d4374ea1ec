"""`/v1/chat/completions` and `/v1/completions`."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from qcfuse.errors import RequestError
from qcfuse.generation import Generation
from qcfuse.query import Query
from qcfuse.server.answering import EventStream, generate
from qcfuse.server.errors import describe
from qcfuse.server.logprobs import Event, Json, Logprobs
from qcfuse.server.queries import chat_query, completion_query
from qcfuse.server.reply import Reply
from qcfuse.server.schemas import Chat, Completion, Generate
from qcfuse.server.service import Service, Shared, Tenant
from qcfuse.server.unsupported import SGLANG
from qcfuse.trace import Trace

router = APIRouter()

Events = AsyncGenerator[tuple[Generation, Event], None]

_OPENS_A_CALL = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>")


@router.post("/v1/chat/completions")
async def chat_completions(chat: Chat, request: Request, service: Shared, tenant: Tenant) -> Response:
    query = chat_query(chat, service.defaults, tenant)
    return await _respond(chat, query, chat.top_logprobs, request, service)


@router.post("/v1/completions")
async def completions(completion: Completion, request: Request, service: Shared, tenant: Tenant) -> Response:
    query = completion_query(completion, service.defaults, tenant)
    return await _respond(completion, query, completion.logprobs or 0, request, service)


async def _without_calls(events: Events, service: Service) -> Events:
    """A model that is shown tools may call one, which must not pass for its answer."""
    opening = set(map(service.runtime.prompts.tokenizer.token_to_id, _OPENS_A_CALL))
    async with aclosing(events):
        async for stream, (piece, step) in events:
            if step and step.token in opening:
                raise RequestError(f'The model began to call a tool. Send tool_choice "none". {SGLANG}')
            yield stream, (piece, step)


async def _respond(
    body: Generate, query: Query, alternatives: int, request: Request, service: Service
) -> Response:
    model = service.model_name(body.model)
    events = generate(service, query, request, Trace())
    if isinstance(body, Chat) and (body.tools or body.functions):
        events = _without_calls(events, service)
    stream, event = await anext(events)  # Before the headers, so that a refusal has its own status.
    logprobs = Logprobs(service.runtime.prompts.tokenizer, alternatives) if query.top_logprobs else None
    reply = Reply(model, stream, logprobs, chat=isinstance(body, Chat), numbered=query.template is not None)
    if not body.stream:
        async with aclosing(events):
            taken = [event, *[later async for _, later in events]]
        return JSONResponse(reply.whole(taken))

    def encode(chunks: list[Json]) -> str:
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)

    async def chunks() -> AsyncIterator[str]:
        usage = body.stream_options.include_usage
        yield encode([*reply.opening(), *reply.chunks(event, usage)])
        try:
            async for _, later in events:
                yield encode(reply.chunks(later, usage))
        except Exception as error:
            request.state.logged["status"], failure = describe(error)
            yield encode([failure])
        yield "data: [DONE]\n\n"

    return EventStream(chunks(), events)
