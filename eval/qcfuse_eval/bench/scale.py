"""How a request's time grows with the store."""

import random
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Annotated, Any

from typer import Option

from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_METHOD, DEFAULT_TENANT
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse_eval.bench.harness import Report, Target
from qcfuse_eval.bench.inputs import corpus_words, fill_corpus
from qcfuse_eval.bench.shapes import save_random_model
from qcfuse_eval.machine import hardware

_CHUNKS_PER_DOCUMENT = 1000
_ANCHOR_BUDGET = 200_000
"""This is small enough that the questions' anchors overflow it."""


def _fill(runtime: Runtime, chunks: int, with_kv: int) -> None:
    fill_corpus(runtime.corpus, chunks, -(-chunks // _CHUNKS_PER_DOCUMENT))
    load = partial(runtime.corpus.catalogue.source, DEFAULT_TENANT)
    runtime.precompute(range(min(chunks, with_kv)), load, DEFAULT_METHOD, DEFAULT_TENANT, progress=True)


def measure(
    scratch: Path,
    chunks: Annotated[int, Option(min=1, help="The size of the small store.")] = 1000,
    largest: Annotated[int, Option(min=1, help="The size of the store that has little KV.")] = 200_000,
    limit: options.Limit = 200,
    embedder: options.Embedder = None,
) -> Report:
    """Stores of `chunks` and ten times as many, all with KV, take turns. The `largest` has little KV."""
    model, words, draw = save_random_model(scratch / "model", "tiny"), corpus_words(), random.Random(0)
    open_store = partial(Target(str(model), "cpu").runtime, embedder=embedder, memory_budget=_ANCHOR_BUDGET)

    def ask(runtime: Any) -> tuple[float, int]:
        """Ask a random question. Returns the TTFT, and the bytes of anchors in memory afterwards."""
        answer = runtime.generate(Query.of(" ".join(draw.choices(words, k=12)), max_tokens=1)).finish()
        return answer.stats.ttft_ms, runtime.engine.chunks.cache.anchor_bytes

    sizes = {"small": (chunks, chunks), "large": (10 * chunks, 10 * chunks), "largest": (largest, chunks)}
    for name, (total, with_kv) in sizes.items():
        with open_store(scratch / name) as runtime:
            _fill(runtime, total, with_kv)
    with open_store(scratch / "small") as small, open_store(scratch / "large") as large:
        turns = [(ask(small), ask(large)) for _ in range(limit + 1)][1:]
    started = perf_counter()
    with open_store(scratch / "largest") as runtime:
        open_s = perf_counter() - started
        first_ms, *later = (ask(runtime)[0] for _ in range(6))
    stores, lines = [], [f"A tiny random model on {hardware(runtime.device)}", ""]
    for total, samples in zip((chunks, 10 * chunks), zip(*turns, strict=True), strict=True):
        times, held = zip(*samples, strict=True)
        stores.append({"chunks": total, "ttft_ms": median(times), "most_anchor_bytes": max(held)})
        lines.append(
            f"{total:,} chunks: median TTFT {median(times):.1f} ms. "
            f"Anchors took at most {max(held):,} of {_ANCHOR_BUDGET:,} bytes."
        )
    lines += [
        f"Ten times the chunks took {(growth := stores[1]['ttft_ms'] / stores[0]['ttft_ms']):.2f}x the time.",
        f"{largest:,} chunks, most without KV: open in {open_s:.1f} s, "
        f"the first answer in {first_ms:,.0f} ms, later ones in {median(later):,.0f} ms.",
    ]
    result = {
        "hardware": hardware(runtime.device),
        "anchor_budget": _ANCHOR_BUDGET,
        "stores": stores,
        "growth": growth,
    }
    opened = {"chunks": largest, "open_s": open_s, "first_ms": first_ms, "later_ms": median(later)}
    return Report(result | {"largest": opened}, "\n".join(lines))
