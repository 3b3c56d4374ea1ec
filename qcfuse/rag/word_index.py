"""BM25 and metadata look-up, with Tantivy. Queries are built from terms, so no text is read as syntax."""

import math
import re
import unicodedata
from collections.abc import Sequence

from tantivy import (
    Document,
    Filter,
    Index,
    IndexWriter,
    Occur,
    Query,
    SchemaBuilder,
    TextAnalyzerBuilder,
    Tokenizer,
)

from qcfuse.prompt.passages import render
from qcfuse.rag.catalogue import IndexedChunk
from qcfuse.rag.filters import labels

Phrase = tuple[str, ...]

# A number is a term of its own, so that E4021 finds E-4021. So is a Thai, Japanese or Chinese character.
_OWN_TERM = re.compile(r"([0-9\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff](?:(?<=[0-9])[0-9]*)?)")
_ANALYZER = (
    TextAnalyzerBuilder(Tokenizer.simple())
    .filter(Filter.remove_long(100))
    .filter(Filter.lowercase())
    .filter(Filter.ascii_fold())
    .filter(Filter.stemmer("english"))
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
_MOST_PHRASES = 48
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
        rarest = sorted(filter(held.__getitem__, held), key=held.__getitem__)[:_MOST_PHRASES]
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
