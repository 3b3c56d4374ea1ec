"""Nearest-neighbour search over one tenant's chunks."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcfuse.store.catalogue import Catalogue
from qcfuse.types import Source

_PAGE = 8192


class Retriever:
    """An exact FAISS index in memory. It follows the catalogue, which alone is kept on disk."""

    def __init__(self, catalogue: Catalogue, tenant: str) -> None:
        self._catalogue, self._tenant = catalogue, tenant
        self._index: Any = None
        self._next_number = self._removed = 0
        self._lock = threading.Lock()

    def search(self, query: NDArray[np.float32], top_k: int) -> list[Source]:
        with self._lock:
            self._catch_up(query.shape[1])
            if self._index.ntotal == 0:
                return []
            scores, numbers = self._index.search(query, min(top_k, self._index.ntotal))
        found = zip(numbers[0].tolist(), scores[0].tolist(), strict=True)
        sources = [
            self._catalogue.source(self._tenant, number, score) for number, score in found if number >= 0
        ]
        return [source for source in sources if source]

    def _catch_up(self, dimensions: int) -> None:
        import faiss  # Callers who bring their own passages need not have it.

        removed = self._catalogue.totals(self._tenant).chunks_removed
        if self._index is None or removed != self._removed:
            self._index = faiss.IndexIDMap(faiss.IndexFlatIP(dimensions))
            self._next_number, self._removed = 0, removed
        while page := self._catalogue.vectors(self._tenant, self._next_number, _PAGE):
            numbers, vectors = zip(*page, strict=True)
            matrix = np.frombuffer(b"".join(vectors), "<f4").reshape(len(page), dimensions)
            self._index.add_with_ids(matrix, np.array(numbers, np.int64))
            self._next_number = numbers[-1] + 1
