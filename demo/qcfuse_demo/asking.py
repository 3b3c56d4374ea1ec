"""The page's routes for one question. They run the real pipeline, and report what it did."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import asdict, replace
from typing import TypeGuard

from fastapi import APIRouter, Request, Response
from pydantic import Field
from torch import Tensor, as_tensor

from qcfuse import Context, QueryAttention, RequestError, Selector
from qcfuse.fusion.anchors import STORED_RULES
from qcfuse.fusion.methods import Reuse
from qcfuse.generation import Generation
from qcfuse.prompt.passages import as_sources
from qcfuse.query import Query, as_messages
from qcfuse.server.generation import generate
from qcfuse.server.schemas import MAX_PASSAGE_CHARACTERS, Body, Passages
from qcfuse.server.service import Shared, Tenant
from qcfuse.trace import Trace
from qcfuse_demo.events import Json, respond

router = APIRouter(prefix="/demo")

_MAX_TOKENS = 48


class Retrieve(Body):
    question: str = Field(max_length=MAX_PASSAGE_CHARACTERS)
    top_k: int = Field(ge=1, le=64)


class Ask(Body):
    question: str = Field(max_length=MAX_PASSAGE_CHARACTERS)
    passages: Passages = Field(min_length=1)
    method: str
    ratio: float = Field(ge=0, le=1)

    def query(self, tenant: str) -> Query:
        return Query(
            messages=as_messages(self.question, None),
            passages=as_sources(self.passages),
            method=self.method,
            ratio=self.ratio,
            max_tokens=_MAX_TOKENS,
            tenant=tenant,
        )


class _Seen(Exception):
    """Ends a request once its probe has been seen."""


def _scores(selector: Selector | None) -> TypeGuard[Selector]:
    return selector is not None and not isinstance(selector, Reuse)


class _Watcher(Selector):
    """Passes for `inner`, and keeps its scores. With `every_layer` it looks further, and stops there."""

    def __init__(self, inner: Selector, *, every_layer: bool = False) -> None:
        self.name, self.encoding = inner.name, inner.encoding
        self.anchor_rule, self.anchor_share = inner.anchor_rule, inner.anchor_share
        self._inner, self._every_layer = inner, every_layer
        self.seen: Json = {}

    def score(self, context: Context) -> Tensor:
        inner, scores = self._inner, as_tensor(self._inner.score(context))
        if isinstance(inner, QueryAttention):
            stored = inner.anchor_rule in STORED_RULES
            self.seen = {
                "scores": scores.tolist(),
                "attention": context._attention.mean(0).tolist(),
                "anchors": context._source.anchors(depth=0).rows.tolist() if stored else [],
                "critical_layers": inner._layers(context.layers),
            }
            if self._every_layer:
                layers = context.attention(range(context.layers))
                self.seen["layers"] = layers.tolist()
                self.seen["layer_scores"] = [inner._adjust(layer, context).tolist() for layer in layers]
        else:  # Its scores may have any scale and sign, so the page gets their ranks.
            self.seen = {
                "scores": (len(scores) - scores.argsort(descending=True, stable=True).argsort()).tolist()
            }
        if self._every_layer:
            raise _Seen
        return scores


@router.post("/retrieve")
async def retrieve(body: Retrieve, service: Shared, tenant: Tenant) -> Json:
    as_messages(body.question, None)
    corpus = service.runtime.corpus
    async with service.running:
        await service.call(corpus.catalogue.require_documents, tenant)
        sources = await service.call(corpus.search, tenant, body.question, body.top_k)
    return {"sources": [asdict(source) for source in sources]}


@router.post("/run")
async def run(body: Ask, request: Request, service: Shared, tenant: Tenant) -> Response:
    """The prefill as it happened, then the answer's pieces, then the stats."""
    query, selector = body.query(tenant), service.runtime.selector(body.method)
    watcher = _Watcher(selector) if _scores(selector) else None

    def prefill(stream: Generation, trace: Trace) -> Json:
        first = stream.request.prompt.context.start
        return {
            "ttft_ms": sum(trace.phases_ms.values()),
            "tokens": [service.runtime.prompts.spell(passage) for passage in query.passages or ()],
            "found": stream.prefill.found,
            "recomputed": [position - first for position in stream.prefill.recomputed],
            "spans": [span._asdict() for span in trace.intervals],
            **(watcher.seen if watcher else {}),
        }

    async def events() -> AsyncGenerator[Json, None]:
        trace, begun = Trace(), False
        async with aclosing(
            generate(service, replace(query, method=watcher or body.method), request, trace)
        ) as steps:
            async for stream, (piece, _) in steps:
                if not begun:
                    begun = True
                    yield {"prefill": prefill(stream, trace)}
                yield {"text": piece.text}
                if stream.answer:
                    yield {"stats": asdict(stream.answer.stats), "finish_reason": stream.answer.finish_reason}

    return respond(events())


@router.post("/attention")
async def attention(body: Ask, service: Shared, tenant: Tenant) -> Json:
    """A method's scores on the same prompt, and what its probe sees at every layer."""
    selector = service.runtime.selector(body.method)
    if not _scores(selector):
        raise RequestError(f"Method {body.method!r} has no scores to look at.")
    watcher = _Watcher(selector, every_layer=True)

    def probe() -> None:
        with suppress(_Seen):
            service.runtime.generate(replace(body.query(tenant), method=watcher, ratio=1))

    async with service.running:
        await service.call(probe)
    return watcher.seen
