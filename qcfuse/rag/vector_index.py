"""Exact search by cosine similarity, with FAISS."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from qcfuse.rag.catalogue import IndexedChunk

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
