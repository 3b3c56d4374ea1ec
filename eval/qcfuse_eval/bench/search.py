"""How long a search takes in a large store, and how much a change to the store adds."""

import random
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Annotated, Any

import torch
from typer import Option

from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_TENANT
from qcfuse.query import Query
from qcfuse.rag.catalogue import Catalogue
from qcfuse.rag.corpus import Corpus
from qcfuse_eval.bench.harness import Report, user_message
from qcfuse_eval.bench.inputs import corpus_words, fill_corpus
from qcfuse_eval.machine import hardware, live_memory

_CPU = torch.device("cpu")
_DOCUMENTS = 400
_WORDS_PER_QUESTION = 12


def measure(
    scratch: Path,
    chunks: Annotated[int, Option(min=1, help="The size of the store.")] = 200_000,
    limit: Annotated[int, Option(min=1, max=100, help="How many questions for each case.")] = 15,
    embedder: options.Embedder = None,
) -> Report:
    catalogue, words, draw = Catalogue(scratch), corpus_words(), random.Random(0)
    fill_corpus(corpus := Corpus(catalogue, embedder=embedder, device="cpu"), chunks, _DOCUMENTS)

    def search(turns: int = 1, **fields: Any) -> float:
        messages = [user_message(" ".join(draw.choices(words, k=_WORDS_PER_QUESTION))) for _ in range(turns)]
        started = perf_counter()
        corpus.search(Query.of(messages, **fields))
        return 1000 * (perf_counter() - started)

    def after_removal(name: int, *, elsewhere: bool) -> float:
        (Corpus(catalogue) if elsewhere else corpus).remove(DEFAULT_TENANT, [str(name)])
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
    turns = [[case(turn) for case in cases.values()] for turn in range(limit)]
    times = dict(zip(cases, map(median, zip(*turns, strict=True)), strict=True))
    return Report(
        {
            "hardware": hardware(_CPU),
            "chunks": chunks,
            "first_ms": first_ms,
            "memory_bytes": memory,
            "median_ms": times,
        },
        f"{chunks:,} chunks on {hardware(_CPU)}\n"
        f"The first search built indexes in {first_ms / 1000:.1f} s. They take {memory / 1e6:,.0f} MB.\n\n"
        + "\n".join(f"{time:7.1f} ms  {case}" for case, time in times.items()),
    )
