"""Hybrid search over one tenant's chunks: by meaning with FAISS, and by words with BM25."""

import math
import threading
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.rag.catalogue import Catalogue, Position
from qcfuse.rag.filters import Filter, labels, matches
from qcfuse.rag.vector_index import VectorIndex
from qcfuse.rag.word_index import WordIndex
from qcfuse.types import Source

BM25_WEIGHT = 0.6
"""What the best match by words adds to a cosine similarity."""

_CANDIDATES = 100


class Turn(NamedTuple):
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
        self, turns: Sequence[Turn], top_k: int, filter: Filter | None, min_score: float | None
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
