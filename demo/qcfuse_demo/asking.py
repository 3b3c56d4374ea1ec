"""The page's routes for one question. They run the real pipeline, and report what it did."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict, replace

import anyio
import torch
from fastapi import APIRouter, Request, Response
from pydantic import Field

from qcfuse import QueryAttention, RequestError, Selector
from qcfuse.fusion.methods import Reuse, apply_fixed_rules
from qcfuse.fusion.probe import STORED_ANCHOR_RULES
from qcfuse.fusion.registry import resolve_method
from qcfuse.fusion.select import ScoredPrompt
from qcfuse.generation import Generation
from qcfuse.query import Query
from qcfuse.rag.catalogue import chunk_id
from qcfuse.runtime import Runtime
from qcfuse.server.schemas import MAX_PASSAGE_CHARACTERS, Body, MethodName, Passages
from qcfuse.server.service import Service, ServiceDep, TenantDep
from qcfuse.types import Source
from qcfuse.utils.trace import Trace
from qcfuse_demo.events import Json, respond
from qcfuse_demo.interrupting import PrefillTrace, answer, call

router = APIRouter(prefix="/demo")

MAX_TOKENS = 48
NO_THINKING = {"enable_thinking": False}


class Retrieve(Body):
    question: str
    top_k: int = Field(ge=1, le=64)


class Ask(Body):
    question: str
    passages: Passages = Field(min_length=1)
    method: MethodName
    ratio: float = Field(ge=0, le=1)

    def query(self, tenant: str) -> Query:
        return Query.of(
            self.question,
            passages=self.passages,
            method=self.method,
            ratio=self.ratio,
            max_tokens=MAX_TOKENS,
            chat_template_kwargs=NO_THINKING,
            tenant=tenant,
        )


def _describe(selector: Selector, scored: ScoredPrompt, *, every_layer: bool = False) -> Json:
    """A method's scores, and what its probe saw if it has one."""
    prompt, context, scores, _ = scored
    if not isinstance(selector, QueryAttention):  # Its scores may have any scale and sign, so give ranks.
        return {"scores": (len(scores) - scores.argsort(descending=True, stable=True).argsort()).tolist()}
    critical = list(selector.layers_to_probe(context))
    seen = {
        "scores": scores.tolist(),
        "attention": context.attention(critical).mean(0).tolist(),
        "anchors": prompt.source.anchors(0)[0].tolist()
        if selector.anchor_rule in STORED_ANCHOR_RULES
        else [],
        "critical_layers": critical,
    }
    if every_layer:
        layers = context.attention(range(context.layers))
        seen["layers"] = layers.tolist()
        seen["layer_scores"] = [apply_fixed_rules(selector, layer, context).tolist() for layer in layers]
    return seen


def _check_question(runtime: Runtime, question: str) -> None:
    """Refuse a question that takes more than half of the window, which is kept for the passages."""
    if len(question) > MAX_PASSAGE_CHARACTERS:
        raise RequestError(f"The question is too long: it has {len(question):,} characters. Shorten it.")
    limit = runtime.engine.window.tokens // 2
    if (tokens := len(runtime.prompts.tokenizer.encode(question))) > limit:
        raise RequestError(f"The question is too long: it has {tokens:,} tokens, and may have {limit:,}.")


@asynccontextmanager
async def _require_stored(service: Service, query: Query) -> AsyncIterator[list[Source]]:
    """Refuse removed passages that the page still holds, since running them would store their KV again."""
    runtime, tenant, passages = service.runtime, query.tenant, query.passages or []

    def removed() -> list[Source]:
        held = runtime.corpus.catalogue.known_vectors(tenant, passages)
        return [passage for passage in passages if chunk_id(passage) not in held]

    if gone := removed():
        raise RequestError(
            f"Passage {passages.index(gone[0]) + 1} is no longer in the store. Drop it, or press Ask."
        )
    try:
        yield passages
    finally:
        if gone := removed():  # By another page or process, while this ran.
            with anyio.CancelScope(shield=True):
                await service.workers.call(tenant, runtime.forget, gone, tenant)


def _timing(trace: Trace) -> Json:
    """A request's timings without its wait in the queue, which is not part of a method's time."""
    wait = trace.phases_ms["queue"]
    spans = [
        span._replace(start_ms=span.start_ms - wait, end_ms=span.end_ms - wait)._asdict()
        for span in trace.intervals
        if span.name != "queue"
    ]
    return {"ttft_ms": sum(trace.phases_ms.values()) - wait, "wait_ms": wait, "spans": spans}


@router.post("/retrieve")
async def retrieve(body: Retrieve, service: ServiceDep, tenant: TenantDep) -> Json:
    query = Query.of(body.question, top_k=body.top_k, tenant=tenant)
    _check_question(service.runtime, body.question)
    corpus = service.runtime.corpus
    async with service.workers.running(tenant):
        await service.workers.call(tenant, corpus.catalogue.require_documents, tenant)
        sources = await service.workers.call(tenant, corpus.search, query)
    return {"sources": [vars(source) for source in sources]}


@router.post("/run")
async def run(body: Ask, request: Request, service: ServiceDep, tenant: TenantDep) -> Response:
    """Answer a question. Streams a description of the prefill, the answer's pieces, and then the stats."""
    query, selector = body.query(tenant), resolve_method(body.method)
    _check_question(service.runtime, body.question)
    seen: Json = {}
    trace = PrefillTrace(lambda scored: selector and seen.update(_describe(selector, scored)))

    def prefill(stream: Generation) -> Json:
        first = stream.request.prompt.extent.start
        return {
            **_timing(trace),
            "tokens": [service.runtime.prompts.token_texts(passage) for passage in query.passages or ()],
            "found": stream.prefill.found,
            "recomputed": [position - first for position in stream.prefill.recomputed],
            **seen,
        }

    async def events() -> AsyncGenerator[Json, None]:
        begun = False
        async with _require_stored(service, query), aclosing(answer(service, query, request, trace)) as steps:
            async for stream, (piece, _) in steps:
                if not begun:
                    begun = True
                    yield {"prefill": prefill(stream)}
                yield {"text": piece.text}
                if stream.answer:
                    yield {"stats": asdict(stream.answer.stats), "finish_reason": stream.answer.finish_reason}

    return respond(events())


@router.post("/precompute")
async def precompute(body: Ask, service: ServiceDep, tenant: TenantDep) -> Json:
    """Compute the KV that a method needs, so that its timing includes no cache misses."""
    async with _require_stored(service, body.query(tenant)) as passages:
        await call(
            service, tenant, service.runtime.precompute, passages, lambda item: item, body.method, tenant
        )
    return {}


@router.post("/attention")
async def attention(body: Ask, service: ServiceDep, tenant: TenantDep) -> Json:
    """A method's scores on the same prompt, and what its probe sees at every layer."""
    selector = resolve_method(body.method)
    _check_question(service.runtime, body.question)
    if selector is None or isinstance(selector, Reuse):
        raise RequestError(f"Method {body.method!r} has no scores to look at.")

    def look() -> Json:
        request, _ = service.runtime.request(replace(body.query(tenant), ratio=1), Trace())
        with torch.inference_mode():
            return _describe(selector, service.runtime.engine.inspect(request), every_layer=True)

    async with _require_stored(service, body.query(tenant)):
        return await call(service, tenant, look)
