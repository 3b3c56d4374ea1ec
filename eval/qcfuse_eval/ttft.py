"""Time to first token, fused against stock, in one interleaved run."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from qcfuse import QCFuse
from qcfuse._model import choose_device
from qcfuse._progress import track
from qcfuse._registry import resolve_method
from qcfuse_eval.layouts import Example
from qcfuse_eval.machine import hardware
from qcfuse_eval.stock import Stock


def measure_ttft(
    examples: Sequence[Example],
    model: str,
    method: str,
    ratio: float,
    repeats: int,
    device: str,
    dtype: str,
    store: Path | None,
) -> dict[str, Any]:
    """Each side runs every question once untimed, which also stores its KV, and then they take turns."""
    resolve_method(method)
    where = choose_device(device)
    # Not in the system's temporary folder, which is often in memory.
    with (
        TemporaryDirectory(prefix=".qcfuse-bench-", dir=".") as scratch,
        QCFuse(model, store or scratch, device=device, dtype=dtype) as rag,
    ):
        asks = [
            partial(
                rag.ask, example.question, passages=example.passages, method=method, ratio=ratio, max_tokens=1
            )
            for example in examples
        ]
        prompts = [ask().prompt_token_ids for ask in track(asks, "Computing KV", enabled=True)]
        stock = Stock.fastest(rag._runtime.spec.folder, where, prompts[0])
        questions: list[dict[str, Any]] = []
        for ask, prompt in track(list(zip(asks, prompts, strict=True)), "Timing", enabled=True):
            stock.ttft_ms(prompt)
            turns = [(stock.ttft_ms(prompt), ask().stats) for _ in range(repeats)]
            stats = sorted((stats for _, stats in turns), key=lambda stats: stats.ttft_ms)[repeats // 2]
            questions.append(
                {
                    "prompt_tokens": stats.prompt_tokens,
                    "recomputed_tokens": stats.recomputed_tokens,
                    "chunk_misses": stats.chunk_misses,
                    "stock_ms": median(ms for ms, _ in turns),
                    "fused_ms": stats.ttft_ms,
                    "phases_ms": stats.phases_ms,
                }
            )
        kv_dtype = rag._runtime.engine.stored_geometry.dtype
    stock_ms, fused_ms = (median(q[side] for q in questions) for side in ("stock_ms", "fused_ms"))
    phases = dict.fromkeys(phase for question in questions for phase in question["phases_ms"])
    return {
        "model": model,
        "method": method,
        "ratio": ratio,
        "hardware": hardware(where),
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "stock_dtype": str(stock.dtype).removeprefix("torch."),
        "kv_dtype": str(kv_dtype).removeprefix("torch."),
        "stock_ms": stock_ms,
        "fused_ms": fused_ms,
        "speedup": stock_ms / fused_ms,
        "phases_ms": {phase: median(q["phases_ms"].get(phase, 0.0) for q in questions) for phase in phases},
        "questions": questions,
    }


def describe(result: dict[str, Any]) -> str:
    questions = result["questions"]
    lines = [
        f"{result['model']} on {result['hardware']}",
        "",
        "  tokens  recomputed  stock ms  fused ms  speed-up",
    ]
    lines += [
        f"{q['prompt_tokens']:8} {q['recomputed_tokens']:11} {q['stock_ms']:9.0f} {q['fused_ms']:9.0f} "
        f"{q['stock_ms'] / q['fused_ms']:8.2f}x"
        for q in questions
    ]
    lines += [
        "",
        f"Median TTFT of {len(questions)} questions: stock Transformers ({result['stock_dtype']}) "
        f"{result['stock_ms']:.0f} ms, {result['method']} at ratio {result['ratio']} "
        f"({result['kv_dtype']} KV) {result['fused_ms']:.0f} ms: {result['speedup']:.2f}x.",
        "Median ms by phase: " + ", ".join(f"{name} {ms:.1f}" for name, ms in result["phases_ms"].items()),
    ]
    if misses := sum(question["chunk_misses"] for question in questions):
        lines.append(f"{misses} chunks were not cached, and their encoding is in the times.")
    return "\n".join(lines)
