"""Reading a prompt's cached chunks layer by layer, in the background."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse._clock import Stopwatch
from qcfuse.fusion.seam import KV, Anchors
from qcfuse.store.cache import KVCache
from qcfuse.store.entry import Entry, as_bytes


class Placed(NamedTuple):
    entry: Entry
    start: int
    """The position of its first token in the prompt."""

    @property
    def end(self) -> int:
        return self.start + self.entry.spec.tokens


@dataclass
class ChunkSource:
    """A `KVSource` over store entries. It raises `DamagedEntry` rather than give wrong bytes.

    The reader thread must run no parallel torch operation. One is enough to start a second OpenMP
    team, after which the first sleeps between operations and the whole process slows down.
    """

    chunks: Sequence[Placed]
    origin: int
    """The position at which each chunk's first token was encoded."""
    cache: KVCache
    reader: Executor
    pinned: bool
    """Whether to read into pinned memory, from which a GPU copies without the host waiting."""
    clock: Stopwatch

    def __post_init__(self) -> None:
        sizes = [chunk.entry.spec.tokens for chunk in self.chunks]
        self._bounds = [0, *accumulate(sizes)]
        starts = torch.tensor([chunk.start for chunk in self.chunks], dtype=torch.int64)
        lengths = torch.tensor(sizes, dtype=torch.int64)
        gaps = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        self.positions = torch.arange(len(gaps)) + gaps
        self.shifts = (starts - self.origin).repeat_interleave(lengths)

    def anchors(self, depth: int) -> Anchors:
        parts = [self.cache.anchors(chunk.entry, depth) for chunk in self.chunks]
        rows = [part.rows + first for part, first in zip(parts, self._bounds, strict=False)]
        return Anchors(torch.cat(rows), KV.join([part.kv for part in parts]))

    def keys(self, layer: int) -> Future[Tensor]:
        return self.reader.submit(lambda: self._read(layer, halves=1)[0])

    def layer(self, layer: int) -> Future[KV]:
        return self.reader.submit(lambda: KV(*self._read(layer, halves=2)))

    def touching(self, window: range) -> "ChunkSource":
        return replace(
            self, chunks=[c for c in self.chunks if c.start < window.stop and c.end > window.start]
        )

    def _read(self, layer: int, halves: int) -> Tensor:
        geometry = self.chunks[0].entry.spec.geometry
        shape = (halves, len(self.positions), geometry.kv_heads, geometry.head_size)
        buffer = torch.empty(shape, dtype=geometry.dtype, pin_memory=self.pinned)
        # Plain bytes from here on: each torch call would pass the GIL to the compute thread and back.
        data, token_bytes = as_bytes(buffer), buffer.nbytes // (halves * len(self.positions))
        starts = range(0, len(data), len(data) // halves)
        with self.clock.span("read" if halves == 2 else "read keys", layer):
            for chunk, (first, end) in zip(self.chunks, pairwise(self._bounds), strict=True):
                chunk.entry.read(
                    layer, [data[at + first * token_bytes : at + end * token_bytes] for at in starts]
                )
        return buffer
