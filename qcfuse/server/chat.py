"""`/v1/chat/completions`, `/v1/responses` and `/v1/completions`."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from qcfuse.query import Query
from qcfuse.server.answering import EventStream, generate_several
from qcfuse.server.errors import describe
from qcfuse.server.items import as_chat
from qcfuse.server.queries import chat_query, completion_query
from qcfuse.server.reply import Asked, Reply, Shape
from qcfuse.server.response import ResponseReply
from qcfuse.server.schemas import Chat, Completion, Generate, Respond
from qcfuse.server.service import Service, Shared, Tenant
from qcfuse.trace import Trace

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(chat: Chat, request: Request, service: Shared, tenant: Tenant) -> Response:
    query, ignored = chat_query(chat, service.defaults, tenant, service.runtime.prompts)
    shape = partial(Reply, chat=True, options=chat.stream_options)
    return await _respond(chat, query, request, service, shape, chat.top_logprobs, chat.n, ignored)


@router.post("/v1/responses")
async def responses(body: Respond, request: Request, service: Shared, tenant: Tenant) -> Response:
    query, ignored = chat_query(as_chat(body), service.defaults, tenant, service.runtime.prompts)
    shape = partial(ResponseReply, body=body)
    return await _respond(body, query, request, service, shape, body.top_logprobs, 1, ignored)


@router.post("/v1/completions")
async def completions(body: Completion, request: Request, service: Shared, tenant: Tenant) -> Response:
    query = completion_query(body, service.defaults, tenant)
    shape = partial(Reply, chat=False, options=body.stream_options)
    return await _respond(body, query, request, service, shape, body.logprobs or 0, body.n)


async def _respond(
    body: Generate,
    query: Query,
    request: Request,
    service: Service,
    shape: Callable[[Asked], Shape],
    alternatives: int,
    count: int,
    ignored: Sequence[str] = (),
) -> Response:
    model, prompts, trace = service.model_name(body.model), service.runtime.prompts, Trace()
    ignored = [*body.ignored, *ignored]
    if query.form and (grammar := prompts.grammar(query.form)):
        ignored += await service.vetter.vet(query.tenant, grammar)
    request.state.logged |= {"ignored": len(ignored)} if ignored else {}
    listed = alternatives if query.top_logprobs else None
    reply = shape(Asked(model, prompts.tokenizer, listed, query.template is not None, ignored))
    events = generate_several(service, query, request, trace, count)
    first = await anext(events)  # Before the headers, so that a refusal has its own status.
    if not body.stream:
        async with aclosing(events):
            reply.take(*first)
            async for later in events:
                reply.take(*later)
        return JSONResponse(reply.whole())

    async def chunks() -> AsyncIterator[str]:
        failure = None
        try:
            yield reply.take(*first)
            async for later in events:
                yield reply.take(*later)
        except Exception as error:
            request.state.logged["status"], failure = describe(error)
        yield reply.ending(failure)

    return EventStream(chunks(), events)
