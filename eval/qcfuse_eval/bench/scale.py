"""How a request's time grows with the store."""

import random
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch

from qcfuse import Passage
from qcfuse.config import DEFAULT_TENANT
from qcfuse.progress import track
from qcfuse.query import DEFAULT_METHOD, Query
from qcfuse.runtime import Runtime
from qcfuse.store.catalogue.rows import Document, chunk_id
from qcfuse_eval.bench.indexing import corpus_words
from qcfuse_eval.bench.running import open_runtime
from qcfuse_eval.bench.shapes import save_random_model
from qcfuse_eval.machine import hardware

_WORDS_A_CHUNK = 100
_CHUNKS_A_DOCUMENT = 1000
_ANCHOR_BUDGET = 200_000
"""Small enough that the questions overflow it."""


def _fill(runtime: Runtime, chunks: int, with_kv: int) -> None:
    """Embeddings are random: search is exact, so its time does not depend on them."""
    corpus, words, draw = runtime.corpus, corpus_words(), random.Random(chunks)
    dimensions, numbers = corpus.embedder().query(["?"]).shape[1], np.random.default_rng(chunks)
    for start in track(range(0, chunks, _CHUNKS_A_DOCUMENT), f"Storing {chunks:,} chunks", enabled=True):
        count = min(_CHUNKS_A_DOCUMENT, chunks - start)
        passages = [Passage(" ".join(draw.choices(words, k=_WORDS_A_CHUNK))) for _ in range(count)]
        vectors = numbers.standard_normal((count, dimensions), np.float32) / dimensions**0.5
        named = dict(zip(map(chunk_id, passages), map(bytes, vectors.astype("<f4")), strict=True))
        document = Document(str(start), None, "")
        corpus.catalogue.update(DEFAULT_TENANT, put=[(document, passages)], vectors=named)
        runtime.precompute(passages[: max(0, with_kv - start)], lambda p: p, DEFAULT_METHOD, DEFAULT_TENANT)


def measure_scale(
    folder: Path, chunks: int, largest: int, questions: int, embedder: str | None
) -> dict[str, Any]:
    """Stores of `chunks` and ten times as many, all with KV, take turns. The `largest` has little KV."""
    model, words, draw = save_random_model(folder / "model", "tiny"), corpus_words(), random.Random(0)
    open_store = partial(
        open_runtime, device="cpu", embedder=embedder, model=model, memory_budget=_ANCHOR_BUDGET
    )

    def ask(runtime: Any) -> tuple[float, int]:
        """The TTFT, and the anchors' bytes afterwards."""
        answer = runtime.generate(Query.of(" ".join(draw.choices(words, k=12)), max_tokens=1)).finish()
        return answer.stats.ttft_ms, runtime.engine.chunks.cache.anchor_bytes

    sizes = {"small": (chunks, chunks), "large": (10 * chunks, 10 * chunks), "largest": (largest, chunks)}
    for name, (total, with_kv) in sizes.items():
        with open_store(folder / name) as runtime:
            _fill(runtime, total, with_kv)
    with open_store(folder / "small") as small, open_store(folder / "large") as large:
        turns = [(ask(small), ask(large)) for _ in range(questions + 1)][1:]
    started = perf_counter()
    with open_store(folder / "largest") as runtime:
        open_s = perf_counter() - started
        first_ms, *later = (ask(runtime)[0] for _ in range(6))
    stores = []
    for total, own in zip((chunks, 10 * chunks), zip(*turns, strict=True), strict=True):
        times, held = zip(*own, strict=True)
        stores.append({"chunks": total, "ttft_ms": median(times), "most_anchor_bytes": max(held)})
    return {
        "hardware": hardware(torch.device("cpu")),
        "anchor_budget": _ANCHOR_BUDGET,
        "stores": stores,
        "growth": stores[1]["ttft_ms"] / stores[0]["ttft_ms"],
        "largest": {"chunks": largest, "open_s": open_s, "first_ms": first_ms, "later_ms": median(later)},
    }


def describe(result: dict[str, Any]) -> str:
    largest = result["largest"]
    lines = [f"A tiny random model on {result['hardware']}", ""]
    lines += [
        f"{store['chunks']:,} chunks: median TTFT {store['ttft_ms']:.1f} ms. Anchors took at most "
        f"{store['most_anchor_bytes']:,} of {result['anchor_budget']:,} bytes."
        for store in result["stores"]
    ]
    lines += [
        f"Ten times the chunks took {result['growth']:.2f}x the time.",
        f"{largest['chunks']:,} chunks, most without KV: open in {largest['open_s']:.1f} s, "
        f"the first answer in {largest['first_ms']:,.0f} ms, later ones in {largest['later_ms']:,.0f} ms.",
    ]
    return "\n".join(lines)
