"""How many of the passages that a question needs are retrieved, from all of a data set's passages."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_TENANT
from qcfuse.errors import DocumentError
from qcfuse.query import DEFAULT_TOP_K, Query
from qcfuse.rag.catalogue import Catalogue, Document, chunk_id
from qcfuse.rag.corpus import Corpus
from qcfuse.rag.files import read_bytes
from qcfuse.types import Passage
from qcfuse.utils.terminal import track
from qcfuse_eval.bench.harness import Report
from qcfuse_eval.data.formats import from_record

_PASSAGES_PER_COMMIT = 128

Question = tuple[str, list[Passage], list[Passage]]
"""A question's text, the passages that it comes with, and those of them that it needs."""


def _questions(data: Any) -> Iterator[Question]:
    if isinstance(data, dict):  # SQuAD
        for article in data["data"]:
            for paragraph in article["paragraphs"]:
                passages = [Passage(paragraph["context"], article["title"].replace("_", " "))]
                yield from ((asked["question"], passages, passages) for asked in paragraph["qas"])
    else:
        for record in data:
            example, titles = from_record(record), {title for title, _ in record["supporting_facts"]}
            if needed := [passage for passage in example.passages if passage.title in titles]:
                yield example.question, [*example.passages], [*needed]


def measure(
    data: Annotated[Path, Argument(metavar="FILE", help="Questions in the layout of HotpotQA or SQuAD.")],
    scratch: Path,
    top_k: Annotated[int, Option(min=1, help="How many chunks to retrieve.")] = DEFAULT_TOP_K,
    embedder: options.Embedder = None,
) -> Report:
    """A passage counts as retrieved if one of its chunks is."""
    try:
        if not (questions := list(_questions(json.loads(read_bytes(data))))):
            raise ValueError("no question has a supporting passage")
    except (DocumentError, KeyError, TypeError, ValueError) as error:
        raise DocumentError(f"Cannot read {data} in the layout of HotpotQA or SQuAD ({error}).") from None
    corpus = Corpus(Catalogue(scratch), embedder=embedder, device="cpu")
    pool = {chunk_id(passage): passage for _, given, _ in questions for passage in given}
    chunked = {name: corpus.chunks([passage]) for name, passage in pool.items()}
    documents = [(Document(name, None, ""), chunks) for name, chunks in chunked.items()]
    for start in track(range(0, len(documents), _PASSAGES_PER_COMMIT), "Embedding", enabled=True):
        corpus.put(DEFAULT_TENANT, documents[start : start + _PASSAGES_PER_COMMIT])
    vectors = corpus.catalogue.known_vectors(
        DEFAULT_TENANT, [c for chunks in chunked.values() for c in chunks]
    )
    ids, matrix = list(vectors), np.stack([np.frombuffer(vector, "<f4") for vector in vectors.values()])

    recalls: dict[str, list[float]] = {"dense": [], "hybrid": []}
    for text, _, needed in track(questions, "Searching", enabled=True):
        dense = {ids[place] for place in np.argsort(-matrix @ corpus.embedder().query([text])[0])[:top_k]}
        hybrid = {source.id for source in corpus.search(Query.of(text, top_k=top_k))}
        for shares, found in zip(recalls.values(), (dense, hybrid), strict=True):
            shares.append(mean(any(chunk_id(c) in found for c in chunked[chunk_id(p)]) for p in needed))
    recall = {name: mean(shares) for name, shares in recalls.items()}
    return Report(
        {"questions": len(questions), "passages": len(pool), "top_k": top_k, "recall": recall},
        f"Recall at {top_k}, for {len(questions):,} questions over {len(pool):,} passages: "
        f"{recall['hybrid']:.3f} hybrid, {recall['dense']:.3f} dense.",
    )
