"""Cached spans anywhere in a prompt, and spans that are parts of entries."""

import random
from dataclasses import replace

import pytest
import torch

from helpers import QUESTION, A, B, C, stock_model, stock_prefill
from qcfuse import Passage
from qcfuse.cache.transfer import Uploader
from qcfuse.prompt.tokens import Chunk, Prompt, Span
from qcfuse.query import Query
from qcfuse.request import Ratio
from qcfuse.utils.trace import Trace


def scattered(chunks, seed):
    draw, tokens, spans = random.Random(seed), [], []
    for chunk in chunks:
        tokens += draw.choices(range(10, 900), k=draw.randrange(6))
        first = draw.randrange(5)
        spans.append(Span(chunk, len(tokens), first, len(chunk.tokens) - first - draw.randrange(5)))
        tokens += chunk.tokens[first : first + spans[-1].length]
    return Prompt((*tokens, 40, 41, 42), tuple(spans), (40, 41, 42))


@pytest.mark.parametrize("where", ["disk", "memory", "uploaded"])
@pytest.mark.parametrize("seed", range(3))
def test_parts_of_entries_land_where_they_belong(open_rag, tiny, seed, where):
    runtime = open_rag(cpu_budget=0 if where == "disk" else "10MB")._runtime
    engine = runtime.engine
    if where == "uploaded":
        engine.chunks.cache.uploader = Uploader(torch.device("cpu"))
    for passages in ([A, B, C], [B]):  # B moves to memory.
        request = runtime.generate(Query.of(QUESTION, passages=passages, max_tokens=1))
        request.finish()
    prompt = scattered([runtime.prompts.chunk(Passage(text), "default") for text in (C, B, A, C)], seed)
    _, exact = stock_prefill(stock_model(tiny()), torch.tensor(prompt.tokens))
    for ratio in (0.3, 1):
        seen = []
        (step,) = engine.generate(
            replace(request.request, prompt=prompt, ratio=Ratio(ratio)), Trace(seen.append)
        )
        assert None not in step.prefill.found
        assert len(step.prefill.recomputed) == round(ratio * len(prompt.context))
        assert seen[0].context.offsets.tolist() == [
            s.first + n for s in prompt.spans for n in range(s.length)
        ]
        # At layer 0, a cached token's KV is exact once it has been moved.
        layers = slice(None if ratio == 1 else 1)
        fused = engine._spare.rows(slice(len(prompt.tokens)))
        torch.testing.assert_close(fused.layer(layers), exact.layer(layers), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(0, 0, 2), (1, 1, 1)], "overlaps"),
        ([(0, 2, 2)], "outside"),
        ([(1, 0, 2)], "not its passage's"),
        ([(0, 0, 3)], "lacks a question"),
    ],
)
def test_a_span_that_does_not_fit_is_refused(spans, message):
    with pytest.raises(ValueError, match=message):
        Prompt((1, 2, 3), tuple(Span(Chunk((1, 2, 3), ""), *span) for span in spans), (3,))
