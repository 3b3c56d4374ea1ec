"""What a prefix cache and fusion each save, as prompts grow."""

import uuid
from collections.abc import Sequence
from statistics import linear_regression, median
from typing import Any

from qcfuse import QCFuse, Source, Stats
from qcfuse.errors import RequestError
from qcfuse.progress import track
from qcfuse.prompt.builder import DEFAULT_SYSTEM
from qcfuse.prompt.passages import render
from qcfuse_eval.data.generated import generate
from qcfuse_eval.machine import hardware

CASES = ("no cache", "prefix hit", "reordered, prefix cache", "reordered, fusion")


def _round(rag: QCFuse, question: str, passages: list[Source], tenant: str, ratio: float) -> list[Stats]:
    """Each case once. For the prefix cache the passages are part of the message."""
    fresh = uuid.uuid4().hex

    def inline(order: list[Source], asked: str) -> Stats:
        text = f"{''.join(map(render, order))}Question: {asked}"
        return rag.ask(text, passages=[], system=DEFAULT_SYSTEM, max_tokens=1, tenant=fresh).stats

    reordered = [*passages[1:], passages[0]]
    return [
        inline(passages, f"Tell me. {question}"),
        inline(passages, question),
        inline(reordered, question),
        rag.ask(question, passages=reordered, ratio=ratio, max_tokens=1, tenant=tenant).stats,
    ]


def measure_prefix(rag: QCFuse, lengths: Sequence[int], ratio: float, repeats: int) -> dict[str, Any]:
    runtime = rag._runtime
    rows: list[dict[str, Any]] = []
    rag.ask("Hello.", passages=[], max_tokens=1)
    for length in track(lengths, "Timing", enabled=True):
        (example,) = generate("multi-key", 1, length, lambda text: len(runtime.prompts.text_tokens(text)), 0)
        rag.ask(example.question, passages=example.passages, ratio=ratio, max_tokens=1, tenant="bench")
        rounds = [_round(rag, example.question, example.passages, "bench", ratio) for _ in range(repeats)]
        cases = dict(zip(CASES, zip(*rounds, strict=True), strict=True))
        rows.append(
            {
                "prompt_tokens": rounds[0][-1].prompt_tokens,
                "ttft_ms": {case: median(stats.ttft_ms for stats in own) for case, own in cases.items()},
                "cached_prefix_tokens": {case: own[0].cached_prefix_tokens for case, own in cases.items()},
            }
        )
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
    def line(label: str, cells: Sequence[str]) -> str:
        return f"{label:>10}" + "".join(
            f"{cell:>{len(case) + 3}}" for case, cell in zip(CASES, cells, strict=True)
        )

    lines = [f"{result['model']} on {result['hardware']}: median TTFT in ms", "", line("tokens", CASES)]
    lines += [
        line(f"{row['prompt_tokens']:,}", [f"{ms:,.0f}" for ms in row["ttft_ms"].values()])
        for row in result["lengths"]
    ]
    return "\n".join(
        [*lines, line("ms a token", [f"{slope:.3f}" for slope in result["ms_per_token"].values()])]
    )
