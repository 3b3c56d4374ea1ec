"""How a request's time grows with the store."""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch

from qcfuse import Passage, QCFuse
from qcfuse.config import DEFAULT_TENANT
from qcfuse.progress import track
from qcfuse.store.catalogue.rows import Document, chunk_id
from qcfuse_eval.bench.indexing import corpus_words
from qcfuse_eval.bench.shapes import save_random_model
from qcfuse_eval.machine import hardware

_WORDS_A_CHUNK = 100
_CHUNKS_A_DOCUMENT = 1000
_ANCHOR_BUDGET = 200_000
"""Small enough that the questions overflow it."""


def _fill(rag: QCFuse, chunks: int, with_kv: int) -> None:
    """Embeddings are random: search is exact, so its time does not depend on them."""
    corpus, words, draw = rag._runtime.corpus, corpus_words(), random.Random(chunks)
    dimensions, numbers = corpus.embedder().query(["?"]).shape[1], np.random.default_rng(chunks)
    for start in track(range(0, chunks, _CHUNKS_A_DOCUMENT), f"Storing {chunks:,} chunks", enabled=True):
        count = min(_CHUNKS_A_DOCUMENT, chunks - start)
        passages = [Passage(" ".join(draw.choices(words, k=_WORDS_A_CHUNK))) for _ in range(count)]
        vectors = numbers.standard_normal((count, dimensions), np.float32) / dimensions**0.5
        named = {
            chunk_id(p): vector.astype("<f4").tobytes() for p, vector in zip(passages, vectors, strict=True)
        }
        corpus.catalogue.update(
            DEFAULT_TENANT, put=[(Document(str(start), None, ""), passages)], vectors=named
        )
        rag.precompute(passages[: max(0, with_kv - start)])


def measure_scale(
    folder: Path, chunks: int, largest: int, questions: int, embedder: str | None
) -> dict[str, Any]:
    """Stores of `chunks` and ten times as many, all with KV, take turns. The `largest` has little KV."""
    model, words, draw = save_random_model(folder / "model", "tiny"), corpus_words(), random.Random(0)

    def open_store(name: str) -> QCFuse:
        return QCFuse(model, folder / name, device="cpu", memory_budget=_ANCHOR_BUDGET, embedder=embedder)

    def ask(rag: QCFuse) -> float:
        return rag.ask(" ".join(draw.choices(words, k=12)), max_tokens=1).stats.ttft_ms

    sizes = {"small": (chunks, chunks), "large": (10 * chunks, 10 * chunks), "largest": (largest, chunks)}
    for name, (total, with_kv) in sizes.items():
        with open_store(name) as rag:
            _fill(rag, total, with_kv)
    with ExitStack() as stack:
        both = [stack.enter_context(open_store(name)) for name in ("small", "large")]
        turns = [[(ask(rag), _anchor_bytes(rag)) for rag in both] for _ in range(questions + 1)][1:]
    started = perf_counter()
    with open_store("largest") as rag:
        open_s, first_ms = perf_counter() - started, ask(rag)
        later_ms = median(ask(rag) for _ in range(5))
    stores = [
        _summary(sizes[name][0], own) for name, own in zip(sizes, zip(*turns, strict=True), strict=False)
    ]
    return {
        "hardware": hardware(torch.device("cpu")),
        "anchor_budget": _ANCHOR_BUDGET,
        "stores": stores,
        "growth": stores[1]["ttft_ms"] / stores[0]["ttft_ms"],
        "largest": {"chunks": largest, "open_s": open_s, "first_ms": first_ms, "later_ms": later_ms},
    }


def _anchor_bytes(rag: QCFuse) -> int:
    engine: Any = rag._runtime.engine
    return engine.chunks.cache.anchor_bytes


def _summary(chunks: int, turns: Sequence[tuple[float, int]]) -> dict[str, float]:
    times, held = zip(*turns, strict=True)
    return {"chunks": chunks, "ttft_ms": median(times), "most_anchor_bytes": max(held)}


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
