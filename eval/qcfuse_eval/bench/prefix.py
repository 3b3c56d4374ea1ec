"""What a prefix cache and fusion each save, as prompts grow."""

import uuid
from collections.abc import Sequence
from statistics import linear_regression, median
from typing import Any

from qcfuse import Source, Stats
from qcfuse.errors import RequestError
from qcfuse.progress import track
from qcfuse.prompt.builder import DEFAULT_SYSTEM
from qcfuse.prompt.passages import render
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse_eval.data.generated import generate
from qcfuse_eval.machine import hardware
from qcfuse_eval.report import table

CASES = ("no cache", "prefix hit", "reordered, prefix cache", "reordered, fusion")


def _ask(runtime: Runtime, question: str, passages: list[Source], **options: Any) -> Stats:
    return runtime.generate(Query.of(question, passages=passages, max_tokens=1, **options)).finish().stats


def _round(runtime: Runtime, question: str, passages: list[Source], ratio: float) -> list[Stats]:
    """Each case once. For the prefix cache the passages are part of the message."""
    fresh = uuid.uuid4().hex

    def inline(order: list[Source], asked: str) -> Stats:
        text = f"{''.join(map(render, order))}Question: {asked}"
        return _ask(runtime, text, [], system=DEFAULT_SYSTEM, tenant=fresh)

    reordered = [*passages[1:], passages[0]]
    return [
        inline(passages, f"Tell me. {question}"),
        inline(passages, question),
        inline(reordered, question),
        _ask(runtime, question, reordered, ratio=ratio, tenant="bench"),
    ]


def measure_prefix(runtime: Runtime, lengths: Sequence[int], ratio: float, repeats: int) -> dict[str, Any]:
    rows: list[dict[str, Any]] = []
    _ask(runtime, "Hello.", [])
    for length in track(lengths, "Timing", enabled=True):
        (example,) = generate("multi-key", 1, length, lambda text: len(runtime.prompts.text_tokens(text)), 0)
        _ask(runtime, example.question, example.passages, ratio=ratio, tenant="bench")
        rounds = [_round(runtime, example.question, example.passages, ratio) for _ in range(repeats)]
        cases = dict(zip(CASES, zip(*rounds, strict=True), strict=True))
        ttft_ms = {case: median(stats.ttft_ms for stats in own) for case, own in cases.items()}
        cached = {case: own[0].cached_prefix_tokens for case, own in cases.items()}
        size = rounds[0][-1].prompt_tokens
        rows.append({"prompt_tokens": size, "ttft_ms": ttft_ms, "cached_prefix_tokens": cached})
    tokens = [row["prompt_tokens"] for row in rows]
    if len(set(tokens)) < 2:
        raise RequestError(f"Every length gave a prompt of {tokens[0]} tokens. Give lengths further apart.")
    return {
        "model": runtime.spec.name,
        "hardware": hardware(runtime.device),
        "ratio": ratio,
        "lengths": rows,
        "ms_per_token": {c: linear_regression(tokens, [r["ttft_ms"][c] for r in rows]).slope for c in CASES},
    }


def describe(result: dict[str, Any]) -> str:
    rows = [[f"{n:,.0f}" for n in (r["prompt_tokens"], *r["ttft_ms"].values())] for r in result["lengths"]]
    rows.append(["ms a token", *(f"{slope:.3f}" for slope in result["ms_per_token"].values())])
    columns = dict.fromkeys(("tokens", *CASES), "{:s}")
    return f"{result['model']} on {result['hardware']}: median TTFT in ms\n\n{table(columns, rows)}"
