"""Hybrid search over one tenant's chunks: vector search with FAISS, and BM25 with Tantivy."""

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

from qcfuse.prompt.messages import render_passage
from qcfuse.query import Filter, metadata_hashes, passes_filter
from qcfuse.rag.catalogue import Catalogue, IndexedChunk, IndexPosition
from qcfuse.types import Source

_BLOCK = 4096  # How many chunk numbers one FAISS index covers.

BM25_WEIGHT = 0.6
"""The weight of a scaled BM25 score when it is added to a cosine similarity."""
_CANDIDATES = 100

Phrase = tuple[str, ...]

# A number is a separate term, so that E4021 finds E-4021. So is each Thai, Japanese or Chinese character.
_SEPARATE_TERM = re.compile(r"([0-9\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff](?:(?<=[0-9])[0-9]*)?)")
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
# Words such as "what" say nothing of the subject, but are rare in documents, so BM25 would favour them.
_STOP_WORDS = set(
    _ANALYZER.analyze(
        "a about an and are as at be by can could did do does for from had has have he her his how i in is "
        "it its many me mean much my of on or s she should tell that the their them there they this to was "
        "we were what when where which who whom whose why will with would you"
    )
)
_CODE_WEIGHT = 3.0
"""The boost for a code such as B7 or 4021, which embeddings can hardly tell from similar codes."""
_MAX_PHRASES = 48
_WRITER_BYTES = 64_000_000


def _block_of(number: int) -> int:
    return number // _BLOCK


def _top_scores(scores: NDArray[np.float32], numbers: NDArray[np.int64], count: int) -> dict[int, float]:
    best = [index for index in np.argsort(-scores, kind="stable")[:count] if numbers[index] >= 0]
    return dict(zip(numbers[best].tolist(), scores[best].tolist(), strict=True))


class VectorIndex:
    """Exact search by cosine similarity, over many small flat FAISS indexes.

    One large index would have to move every vector that follows a removed one.
    """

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
            batch = list(group)
            vectors = np.frombuffer(b"".join(chunk.vector for chunk in batch), "<f4").reshape(len(batch), -1)
            if key not in self._blocks:
                self._blocks[key] = faiss.IndexIDMap(faiss.IndexFlatIP(vectors.shape[1]))
            self._blocks[key].add_with_ids(vectors, np.array([chunk.number for chunk in batch], np.int64))

    def nearest(
        self, queries: NDArray[np.float32], count: int, among: NDArray[np.int64] | None = None
    ) -> list[dict[int, float]]:
        """For each row of `queries`, the `count` highest similarities by chunk number, all in one pass."""
        if not count or not self._blocks:
            return [{} for _ in queries]
        options = None
        if among is not None:
            chosen = np.zeros((max(self._blocks, default=0) + 1) * _BLOCK, bool)
            chosen[among] = True
            bits = np.packbits(chosen, bitorder="little")  # FAISS does not copy it, so keep it alive.
            options = faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits))
        found = [
            block.search(queries, min(count, block.ntotal), params=options) for block in self._blocks.values()
        ]
        scores, numbers = map(np.hstack, zip(*found, strict=True))
        return [_top_scores(row, ids, count) for row, ids in zip(scores, numbers, strict=True)]


def _normalise(text: str) -> str:
    return " ".join(_SEPARATE_TERM.split(unicodedata.normalize("NFKC", text)))


def _phrases(text: str) -> list[Phrase]:
    """The phrases to search for: each term alone, and the terms of a code such as A-17-B together."""
    terms = [(term,) for term in _ANALYZER.analyze(_normalise(text)) if term not in _STOP_WORDS]
    words = (tuple(_ANALYZER.analyze(_normalise(word))) for word in dict.fromkeys(_WORD.findall(text)))
    return list(dict.fromkeys([*terms, *(word for word in words if len(word) > 1)]))


def _is_code(phrase: Phrase) -> bool:
    return any(term.isdigit() and (len(phrase) > 1 or len(term) > 2) for term in phrase)


def matches_by_words(query: str, text: str) -> bool:
    """Whether `text` has all of the query's terms, or one of its codes of several terms, such as A-17."""
    wanted, terms = _phrases(query), f" {' '.join(_ANALYZER.analyze(_normalise(text)))} "
    found = [phrase for phrase in wanted if f" {' '.join(phrase)} " in terms]
    return bool(found) and (found == wanted or any(len(phrase) > 1 and _is_code(phrase) for phrase in found))


class WordIndex:
    """BM25 search and metadata filters. Queries are built from terms, so no text is parsed as syntax."""

    def __init__(self) -> None:
        self._index = Index(_SCHEMA)
        self._index.register_tokenizer("terms", _ANALYZER)
        self._index.config_reader("manual")
        self._writer: IndexWriter | None = None

    def update(self, stale: Sequence[int], chunks: Sequence[IndexedChunk]) -> None:
        """Remove the `stale` chunk numbers and add `chunks`. Searches see the change after `commit`."""
        if not stale and not chunks:
            return
        self._writer = self._writer or self._index.writer(_WRITER_BYTES, num_threads=1)
        if stale:
            self._writer.delete_documents_by_query(Query.term_set_query(_SCHEMA, "number", stale))
        for chunk in chunks:
            document = Document()
            document.add_unsigned("number", chunk.number)
            document.add_text("text", _normalise(render_passage(chunk.passage)))
            for label in set().union(
                *(field for metadata in chunk.metadata for field in metadata_hashes(metadata))
            ):
                document.add_unsigned("labels", label)
            self._writer.add_document(document)

    def commit(self) -> None:
        """Publish the updates, and drop the writer so that an idle tenant holds no threads."""
        writer, self._writer = self._writer, None
        if writer:
            writer.commit()
            writer.wait_merging_threads()
            self._index.reload()

    def having(self, wanted: list[set[int]]) -> list[int]:
        """The numbers of the chunks that pass a filter: they have one label from each set in `wanted`."""
        searcher = self._index.searcher()
        query = Query.boolean_query(_label_clauses(wanted))
        hits = searcher.search(query, searcher.num_docs or 1, count=False, order_by_field="number").hits
        return [number for number, _ in hits]

    def best(self, text: str, count: int, wanted: list[set[int]]) -> dict[int, float]:
        """The `count` highest BM25 scores, by chunk number, scaled to at most 1."""
        searcher = self._index.searcher()
        freqs = {phrase: min(searcher.doc_freq("text", term) for term in phrase) for phrase in _phrases(text)}
        rarest = sorted(filter(freqs.__getitem__, freqs), key=freqs.__getitem__)[:_MAX_PHRASES]
        query = Query.boolean_query([(Occur.Should, _phrase_query(phrase)) for phrase in rarest])
        if wanted:
            query = Query.boolean_query([(Occur.Must, query), *_label_clauses(wanted)])
        hits = searcher.search(query, min(count, searcher.num_docs or 1), count=False).hits
        numbers = searcher.fast_field_values("number", [address for _, address in hits])
        # Divide by at least the score of a good match (two unique terms), so that poor matches stay low.
        top = max([2 * math.log(1 + searcher.num_docs / 1.5), *(score for score, _ in hits)])
        return {int(number or 0): score / top for number, (score, _) in zip(numbers, hits, strict=True)}


def _phrase_query(phrase: Phrase) -> Query:
    if len(phrase) == 1:
        query = Query.term_query(_SCHEMA, "text", phrase[0], index_option="freq")
    else:
        query = Query.phrase_query(_SCHEMA, "text", list(phrase))
    return Query.boost_query(query, _CODE_WEIGHT) if _is_code(phrase) else query


def _label_clauses(wanted: list[set[int]]) -> list[tuple[Occur, Query]]:
    choices = (Query.term_set_query(_SCHEMA, "labels", list(field)) for field in wanted)
    return [(Occur.Must, Query.const_score_query(query, 0)) for query in choices]


class QueryText(NamedTuple):
    """A text to search with: the question, or an exchange that came before it."""

    text: str
    vector: NDArray[np.float32]
    weight: float


class Retriever:
    """Searches one tenant's chunks. Its two indexes are built in memory, and follow the catalogue."""

    def __init__(self, catalogue: Catalogue, tenant: str) -> None:
        self._catalogue, self._tenant = catalogue, tenant
        self._lock = threading.RLock()
        self._reset()

    def _reset(self) -> None:
        self._words, self._vectors, self._position = WordIndex(), VectorIndex(), IndexPosition()

    def search(
        self, turns: Sequence[QueryText], top_k: int, filter: Filter | None, min_score: float | None
    ) -> list[Source]:
        """The `top_k` best chunks. `turns` holds the question first, and then any earlier exchanges."""
        wanted, depth = metadata_hashes(filter or {}), max(top_k, _CANDIDATES)
        threshold = -math.inf if min_score is None else min_score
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

                def hybrid_score(number: int) -> float:
                    words = sum(turns[n].weight * by_words[n].get(number, 0) for n in range(count))
                    return length * cosines[number] + BM25_WEIGHT * words

                best = sorted(sorted(cosines), key=hybrid_score, reverse=True)
                return [(number, cosines[number]) for number in best if cosines[number] >= threshold]

            by_meaning = self._vectors.nearest(np.vstack(directions), depth, among)
            ranked, *alone = map(rank, counts, directions, lengths, by_meaning)
        if alone:  # The best chunk for the question alone is always among the results.
            ranked = [*ranked[: top_k - 1], *alone[0][:1], *ranked]
        accept = partial(passes_filter, wanted=wanted)
        sources = (self._catalogue.source(self._tenant, *found, accept) for found in dict(ranked).items())
        return list(islice((source for source in sources if source), top_k))

    def catch_up(self) -> None:
        with self._lock:
            try:
                if not self._apply_changes():
                    self._reset()
                    self._apply_changes()
            except BaseException:  # Also on Ctrl-C, since a half-updated index must not be used.
                self._reset()
                raise

    def _apply_changes(self) -> bool:
        """Apply the change log. False if it does not account for every change, as after a repair."""
        while changes := self._catalogue.changes(self._tenant, self._position):
            self._words.update(changes.stale, changes.chunks)
            self._vectors.update(changes.stale, changes.chunks)
            self._position = changes.position
            if changes.total is not None:
                self._words.commit()
                return len(self._vectors) == changes.total
        return False
