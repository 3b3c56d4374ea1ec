"""How long a search takes in a large store, and how much a change to the store adds."""

import random
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch

from qcfuse.config import DEFAULT_TENANT
from qcfuse.corpus.corpus import Corpus
from qcfuse.progress import track
from qcfuse.query import Query
from qcfuse.store.catalogue import Catalogue, Document, chunk_id
from qcfuse.types import Passage
from qcfuse_eval.bench.indexing import corpus_words
from qcfuse_eval.machine import hardware, live_memory

_CPU = torch.device("cpu")
_DOCUMENTS = 400
_WORDS_A_CHUNK = 100
_WORDS_A_QUESTION = 12


def measure_search(folder: Path, chunks: int, questions: int, embedder: str | None) -> dict[str, Any]:
    """Vectors are random, which exact search does not notice. Text is drawn from the sample corpus's few
    words, so that each is in many chunks, which is slow for BM25."""
    corpus = Corpus(Catalogue(folder), list, embedder, "cpu")
    catalogue, words, draw = corpus.catalogue, corpus_words(), random.Random(0)
    dimensions, numbers = corpus.embedder().query(["?"]).shape[1], np.random.default_rng(0)

    def text(length: int) -> str:
        return " ".join(draw.choices(words, k=length))

    for name in track(range(_DOCUMENTS), f"Storing {chunks:,} chunks", enabled=True):
        count = len(range(name, chunks, _DOCUMENTS))
        passages = [Passage(text(_WORDS_A_CHUNK), metadata={"half": name % 2}) for _ in range(count)]
        vectors = (numbers.standard_normal((count, dimensions)) / dimensions**0.5).astype("<f4")
        named = dict(zip(map(chunk_id, passages), map(bytes, vectors), strict=True))
        catalogue.update(DEFAULT_TENANT, put=[(Document(str(name), None, ""), passages)], vectors=named)

    def search(turns: int = 1, **options: Any) -> float:
        messages = [{"role": "user", "content": text(_WORDS_A_QUESTION)} for _ in range(turns)]
        started = perf_counter()
        corpus.search(Query.of(messages, **options))
        return 1000 * (perf_counter() - started)

    def after_removal(name: int, *, elsewhere: bool) -> float:
        (Corpus(catalogue, list) if elsewhere else corpus).remove(DEFAULT_TENANT, [str(name)])
        return search()

    before, first_ms = live_memory(_CPU), search()
    memory = live_memory(_CPU) - before
    cases = {
        "a question": lambda _: search(),
        "a follow-up, after two exchanges": lambda _: search(3),
        "with a filter that one document passes": lambda _: search(filter={"document": str(_DOCUMENTS - 1)}),
        "with a filter that half pass": lambda _: search(filter={"half": 1}),
        "just after a document is removed": lambda turn: after_removal(2 * turn, elsewhere=False),
        "the same, by another process": lambda turn: after_removal(2 * turn + 1, elsewhere=True),
    }
    turns = [[case(turn) for case in cases.values()] for turn in range(questions)]
    return {
        "hardware": hardware(_CPU),
        "chunks": chunks,
        "first_ms": first_ms,
        "memory_bytes": memory,
        "median_ms": dict(zip(cases, map(median, zip(*turns, strict=True)), strict=True)),
    }


def describe(result: dict[str, Any]) -> str:
    return "\n".join(
        [
            f"{result['chunks']:,} chunks on {result['hardware']}",
            f"The first search built the indexes in {result['first_ms'] / 1000:.1f} s. "
            f"They take {result['memory_bytes'] / 1e6:,.0f} MB.",
            "",
            *(f"{time:7.1f} ms  {case}" for case, time in result["median_ms"].items()),
        ]
    )
