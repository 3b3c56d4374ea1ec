"""The page's route for a pasted prompt: which of its tokens were found, and where their KV came from."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import groupby

from fastapi import APIRouter, Request, Response
from pydantic import Field
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from qcfuse import RequestError
from qcfuse.generation import Generation
from qcfuse.query import Query
from qcfuse.server.schemas import Body, MethodName
from qcfuse.server.service import ServiceDep, TenantDep
from qcfuse_demo.asking import MAX_TOKENS, NO_THINKING
from qcfuse_demo.events import Json, respond
from qcfuse_demo.interrupting import PrefillTrace, answer, call
from qcfuse_demo.pasted import Recent

router = APIRouter(prefix="/demo")


class Find(Body):
    prompt: str
    method: MethodName
    ratio: float = Field(ge=0, le=1)


def _describe(stream: Generation, tokenizer: Tokenizer) -> Json:
    """The prompt as the model saw it, in runs of tokens that have the same marks."""
    prompt, prefill = stream.request.prompt, stream.prefill
    marked = {
        "found": set(prompt.context),
        "picked": set(prefill.recomputed),
        "prefix": set(range(prefill.cached_prefix)),
    }
    decoder = DecodeStream(skip_special_tokens=False)
    texts = [decoder.step(tokenizer, token) or "" for token in prompt.tokens]
    runs = groupby(
        range(len(texts)), lambda i: [mark for mark, positions in marked.items() if i in positions]
    )
    return {
        "runs": [{"marks": marks, "text": "".join(texts[i] for i in run)} for marks, run in runs],
        "tokens": len(texts),
        "misses": prefill.found.count(None),
        **{mark: len(positions) for mark, positions in marked.items()},
    }


@router.post("/find")
async def find(
    body: Find, request: Request, service: ServiceDep, tenant: TenantDep, pasted: Recent
) -> Response:
    """Answer a pasted prompt. Streams the prefill, the answer's pieces, and then what was learned."""
    if not body.prompt.strip():
        raise RequestError("The prompt is empty. Paste one, or use the sample.")
    query = Query.of(
        body.prompt,
        context="find",
        method=body.method,
        ratio=body.ratio,
        max_tokens=MAX_TOKENS,
        chat_template_kwargs=NO_THINKING,
        tenant=tenant,
    )

    async def events() -> AsyncGenerator[Json, None]:
        begun, known = False, await call(service, tenant, pasted.learned)
        async with aclosing(answer(service, query, request, PrefillTrace())) as steps:
            async for stream, (piece, _) in steps:
                if not begun:
                    begun = True
                    yield {"prefill": _describe(stream, service.runtime.prompts.tokenizer)}
                cut = stream.answer and stream.answer.finish_reason == "length"
                yield {"text": piece.text + ("…" if cut else "")}
        served = stream.request
        yield {
            "lesson": await call(service, tenant, pasted.lesson, query, served.prompt, served.epoch, known)
        }

    return respond(events())
