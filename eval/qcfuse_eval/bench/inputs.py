"""Made-up text for benchmarks, drawn from the words of the sample corpus."""

import random
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qcfuse.config import DEFAULT_TENANT
from qcfuse.example import Example
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.rag.catalogue import Document, chunk_id
from qcfuse.rag.corpus import Corpus
from qcfuse.types import Passage, Source
from qcfuse.utils.terminal import track
from qcfuse_eval.data.datasets import TaskOptions, load_task
from qcfuse_eval.data.sample import CORPUS

_PASSAGE_CHARACTERS = 1000
_WORDS_PER_CHUNK = 100


def corpus_words() -> list[str]:
    return re.findall(r"[a-z]+", " ".join(path.read_text() for path in sorted(CORPUS.iterdir())))


def random_prose(words: Sequence[str], draw: random.Random, length: int) -> str:
    text = ""
    while len(text) < length:
        sentence = " ".join(draw.choices(words, k=draw.randint(6, 24))).capitalize()
        text += sentence + draw.choice([". ", ". ", ". ", ".\n\n"])
    return text[:length]


def random_question(words: Sequence[str], draw: random.Random, length: int) -> str:
    return random_prose(words, draw, length).replace(".", "")


def unique_passages(prompts: PromptBuilder, seed: int | str, tokens: int) -> list[Source]:
    """Make passages that share no sentence. Those of the generated tasks do, and so look like edits."""
    words, draw, passages = corpus_words(), random.Random(f"passages {seed}"), []
    while tokens > 0:
        passages.append(Source(text := random_prose(words, draw, _PASSAGE_CHARACTERS)))
        tokens -= len(prompts.text_tokens(text))
    return passages


def examples_of_length(prompts: PromptBuilder, data: Path | None, limit: int, tokens: int) -> list[Example]:
    """Questions with about `tokens` of context: those of `data` resized, or else made-up ones."""
    if data:
        return load_task(
            str(data.resolve()), TaskOptions(limit, tokens), lambda text: len(prompts.text_tokens(text))
        )
    question = "What do these passages say about the harbour and its ferries?"
    return [Example(question, unique_passages(prompts, f"{tokens} {n}", tokens)) for n in range(limit)]


def fill_corpus(corpus: Corpus, chunks: int, documents: int) -> None:
    """Store random chunks with random vectors, which cost exact search the same as real ones.

    The vocabulary is small, so each word is in many chunks, which is the slow case for BM25.
    """
    words, draw, numbers = corpus_words(), random.Random(chunks), np.random.default_rng(chunks)
    dimensions = corpus.embedder().query(["?"]).shape[1]
    for name in track(range(documents), f"Storing {chunks:,} chunks", enabled=True):
        texts = [" ".join(draw.choices(words, k=_WORDS_PER_CHUNK)) for _ in range(name, chunks, documents)]
        passages = [Passage(text, metadata={"half": name % 2}) for text in texts]
        vectors = (numbers.standard_normal((len(texts), dimensions)) / dimensions**0.5).astype("<f4")
        named = dict(zip(map(chunk_id, passages), map(bytes, vectors), strict=True))
        corpus.catalogue.update(
            DEFAULT_TENANT, put=[(Document(str(name), None, ""), passages)], vectors=named
        )
