"""Hybrid search over one tenant's chunks: by meaning with FAISS, and by words with BM25."""

import math
import re
import threading
import unicodedata
from collections.abc import Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import faiss
import numpy as np
import tantivy
from numpy.typing import NDArray
from tantivy import (
    Document,
    Index,
    IndexWriter,
    Occur,
    Query,
    SchemaBuilder,
    TextAnalyzerBuilder,
    Tokenizer,
)

from qcfuse.prompt.messages import render
from qcfuse.query import Filter, labels, matches
from qcfuse.rag.catalogue import Catalogue, IndexedChunk, Position
from qcfuse.types import Source

# Exact search by cosine similarity, with FAISS.

_BLOCK = 4096


def _block_of(number: int) -> int:
    return number // _BLOCK


def _best(scores: NDArray[np.float32], numbers: NDArray[np.int64], count: int) -> dict[int, float]:
    best = [place for place in np.argsort(-scores, kind="stable")[:count] if numbers[place] >= 0]
    return dict(zip(numbers[best].tolist(), scores[best].tolist(), strict=True))


class VectorIndex:
    """A flat index moves every vector after one that is removed, so this is many small ones."""

    def __init__(self) -> None:
        self._blocks: dict[int, Any] = {}

    def __len__(self) -> int:
        return sum(block.ntotal for block in self._blocks.values())

    def update(self, stale: Sequence[int], chunks: Sequence[IndexedChunk]) -> None:
        for key, numbers in groupby(stale, _block_of):
            if key in self._blocks:
                self._blocks[key].remove_ids(np.fromiter(numbers, np.int64))
                if not self._blocks[key].ntotal:
                    del self._blocks[key]
        for key, group in groupby(chunks, lambda chunk: _block_of(chunk.number)):
            own = list(group)
            vectors = np.frombuffer(b"".join(chunk.vector for chunk in own), "<f4").reshape(len(own), -1)
            if key not in self._blocks:
                self._blocks[key] = faiss.IndexIDMap(faiss.IndexFlatIP(vectors.shape[1]))
            self._blocks[key].add_with_ids(vectors, np.array([chunk.number for chunk in own], np.int64))

    def nearest(
        self, queries: NDArray[np.float32], count: int, among: NDArray[np.int64] | None = None
    ) -> list[dict[int, float]]:
        """For each row of `queries`, the highest similarities by chunk number. They share one pass."""
        if not count or not self._blocks:
            return [{} for _ in queries]
        options = None
        if among is not None:
            chosen = np.zeros((max(self._blocks, default=0) + 1) * _BLOCK, bool)
            chosen[among] = True
            bits = np.packbits(chosen, bitorder="little")  # FAISS borrows it, so it needs a name.
            options = faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits))
        found = [
            block.search(queries, min(count, block.ntotal), params=options) for block in self._blocks.values()
        ]
        scores, numbers = map(np.hstack, zip(*found, strict=True))
        return [_best(own, named, count) for own, named in zip(scores, numbers, strict=True)]


# BM25 and metadata look-up, with Tantivy. Queries are built from terms, so no text is read as syntax.

Phrase = tuple[str, ...]

# A number is a term of its own, so that E4021 finds E-4021. So is a Thai, Japanese or Chinese character.
_OWN_TERM = re.compile(r"([0-9\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff](?:(?<=[0-9])[0-9]*)?)")
_ANALYZER = (
    TextAnalyzerBuilder(Tokenizer.simple())
    .filter(tantivy.Filter.remove_long(100))
    .filter(tantivy.Filter.lowercase())
    .filter(tantivy.Filter.ascii_fold())
    .filter(tantivy.Filter.stemmer("english"))
    .build()
)
_SCHEMA = (
    SchemaBuilder()
    .add_unsigned_field("number", indexed=True, fast=True)
    .add_unsigned_field("labels", indexed=True)
    .add_text_field("text", tokenizer_name="terms")
    .build()
)
_WORD = re.compile(r"[^\s,;()\"'\u2019]+")
# Words that ask, and say nothing of the subject. Being rare in documents, they would weigh a lot.
_ASKING = set(
    _ANALYZER.analyze(
        "a about an and are as at be by can could did do does for from had has have he her his how i in is "
        "it its many me mean much my of on or s she should tell that the their them there they this to was "
        "we were what when where which who whom whose why will with would you"
    )
)
_CODE_WEIGHT = 3.0
"""Embeddings hardly tell B7 or 4021 from their look-alikes, so BM25 has to."""
_MAX_PHRASES = 48
_WRITER_BYTES = 64_000_000


def _plain(text: str) -> str:
    return " ".join(_OWN_TERM.split(unicodedata.normalize("NFKC", text)))


def _phrases(text: str) -> list[Phrase]:
    """Each term alone, and the terms of a code such as A-17-B in their order."""
    terms = [(term,) for term in _ANALYZER.analyze(_plain(text)) if term not in _ASKING]
    words = (tuple(_ANALYZER.analyze(_plain(word))) for word in dict.fromkeys(_WORD.findall(text)))
    return list(dict.fromkeys([*terms, *(word for word in words if len(word) > 1)]))


def _is_code(phrase: Phrase) -> bool:
    return any(term.isdigit() and (len(phrase) > 1 or len(term) > 2) for term in phrase)


def matches_by_words(query: str, text: str) -> bool:
    """Whether a text has all of a query's terms, or one of its codes that is more than a number."""
    asked, held = _phrases(query), f" {' '.join(_ANALYZER.analyze(_plain(text)))} "
    found = [phrase for phrase in asked if f" {' '.join(phrase)} " in held]
    return bool(found) and (found == asked or any(len(phrase) > 1 and _is_code(phrase) for phrase in found))


class WordIndex:
    def __init__(self) -> None:
        self._index = Index(_SCHEMA)
        self._index.register_tokenizer("terms", _ANALYZER)
        self._index.config_reader("manual")
        self._writer: IndexWriter | None = None

    def update(self, stale: Sequence[int], chunks: Sequence[IndexedChunk]) -> None:
        """It shows in searches after `commit`."""
        if not stale and not chunks:
            return
        self._writer = self._writer or self._index.writer(_WRITER_BYTES, num_threads=1)
        if stale:
            self._writer.delete_documents_by_query(Query.term_set_query(_SCHEMA, "number", stale))
        for chunk in chunks:
            document = Document()
            document.add_unsigned("number", chunk.number)
            document.add_text("text", _plain(render(chunk.passage)))
            for label in set().union(*(field for metadata in chunk.metadata for field in labels(metadata))):
                document.add_unsigned("labels", label)
            self._writer.add_document(document)

    def commit(self) -> None:
        """The writer goes, so that an idle tenant holds no threads."""
        writer, self._writer = self._writer, None
        if writer:
            writer.commit()
            writer.wait_merging_threads()
            self._index.reload()

    def having(self, wanted: list[set[int]]) -> list[int]:
        """The chunks with one of each field's labels."""
        searcher = self._index.searcher()
        query = Query.boolean_query(_required(wanted))
        hits = searcher.search(query, searcher.num_docs or 1, count=False, order_by_field="number").hits
        return [number for number, _ in hits]

    def best(self, text: str, count: int, wanted: list[set[int]]) -> dict[int, float]:
        """By chunk number, the highest BM25 scores, scaled to at most 1."""
        searcher = self._index.searcher()
        held = {phrase: min(searcher.doc_freq("text", term) for term in phrase) for phrase in _phrases(text)}
        rarest = sorted(filter(held.__getitem__, held), key=held.__getitem__)[:_MAX_PHRASES]
        query = Query.boolean_query([(Occur.Should, _containing(phrase)) for phrase in rarest])
        if wanted:
            query = Query.boolean_query([(Occur.Must, query), *_required(wanted)])
        hits = searcher.search(query, min(count, searcher.num_docs or 1), count=False).hits
        numbers = searcher.fast_field_values("number", [address for _, address in hits])
        # The best of a poor lot must not score as a good match does, which is two terms that are unique.
        top = max([2 * math.log(1 + searcher.num_docs / 1.5), *(score for score, _ in hits)])
        return {int(number or 0): score / top for number, (score, _) in zip(numbers, hits, strict=True)}


def _containing(phrase: Phrase) -> Query:
    if len(phrase) == 1:
        query = Query.term_query(_SCHEMA, "text", phrase[0], index_option="freq")
    else:
        query = Query.phrase_query(_SCHEMA, "text", list(phrase))
    return Query.boost_query(query, _CODE_WEIGHT) if _is_code(phrase) else query


def _required(wanted: list[set[int]]) -> list[tuple[Occur, Query]]:
    choices = (Query.term_set_query(_SCHEMA, "labels", list(field)) for field in wanted)
    return [(Occur.Must, Query.const_score_query(query, 0)) for query in choices]


# Hybrid search over one tenant's chunks: by meaning with FAISS, and by words with BM25.

BM25_WEIGHT = 0.6
"""What the best match by words adds to a cosine similarity."""

_CANDIDATES = 100


class QueryText(NamedTuple):
    """A text to search with: the question, or an exchange that came before it."""

    text: str
    vector: NDArray[np.float32]
    weight: float


class Retriever:
    """Both indexes are in memory. They follow the catalogue, which alone is kept on disk."""

    def __init__(self, catalogue: Catalogue, tenant: str) -> None:
        self._catalogue, self._tenant = catalogue, tenant
        self._lock = threading.RLock()
        self._reset()

    def _reset(self) -> None:
        self._words, self._vectors, self._seen = WordIndex(), VectorIndex(), Position()

    def search(
        self, turns: Sequence[QueryText], top_k: int, filter: Filter | None, min_score: float | None
    ) -> list[Source]:
        """The first of `turns` is the question."""
        wanted, depth = labels(filter or {}), max(top_k, _CANDIDATES)
        least = -math.inf if min_score is None else min_score
        # The subject may have changed, so the question is also ranked alone.
        counts = [len(turns), 1] if len(turns) > 1 and top_k > 1 else [len(turns)]
        sums = [np.sum([turn.weight * turn.vector for turn in turns[:count]], axis=0) for count in counts]
        lengths = [float(np.linalg.norm(total)) for total in sums]
        directions = [total / length for total, length in zip(sums, lengths, strict=True)]
        with self._lock:
            self.catch_up()
            among = np.array(self._words.having(wanted), np.int64) if wanted else None
            by_words = [self._words.best(turn.text, depth, wanted) for turn in turns]

            def rank(
                count: int, direction: NDArray[np.float32], length: float, cosines: dict[int, float]
            ) -> list[tuple[int, float]]:
                """Chunk numbers and cosine similarities for the first `count` turns, best first."""
                others = np.fromiter(set().union(*by_words[:count]) - cosines.keys(), np.int64)
                cosines |= self._vectors.nearest(direction, len(others), others)[0]

                def fused(number: int) -> float:
                    words = sum(turns[n].weight * by_words[n].get(number, 0) for n in range(count))
                    return length * cosines[number] + BM25_WEIGHT * words

                best = sorted(sorted(cosines), key=fused, reverse=True)
                return [(number, cosines[number]) for number in best if cosines[number] >= least]

            by_meaning = self._vectors.nearest(np.vstack(directions), depth, among)
            ranked, *alone = map(rank, counts, directions, lengths, by_meaning)
        if alone:  # The question's own best chunk is sure of a place.
            ranked = [*ranked[: top_k - 1], *alone[0][:1], *ranked]
        accept = partial(matches, wanted=wanted)
        sources = (self._catalogue.source(self._tenant, *found, accept) for found in dict(ranked).items())
        return list(islice((source for source in sources if source), top_k))

    def catch_up(self) -> None:
        with self._lock:
            try:
                if not self._follow():
                    self._reset()
                    self._follow()
            except BaseException:  # Ctrl-C too: half an update must not pass for a whole one.
                self._reset()
                raise

    def _follow(self) -> bool:
        """False if the catalogue has changed in a way that its log does not tell, as after a repair."""
        while changes := self._catalogue.changes(self._tenant, self._seen):
            self._words.update(changes.stale, changes.chunks)
            self._vectors.update(changes.stale, changes.chunks)
            self._seen = changes.position
            if changes.total is not None:
                self._words.commit()
                return len(self._vectors) == changes.total
        return False
