"""Reading a prompt's cached chunks layer by layer, in the background."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.fusion.seam import KV, Anchors
from qcfuse.store.cache import KVCache
from qcfuse.store.entry import Entry, Half


class Placed(NamedTuple):
    entry: Entry
    start: int
    """The position of its first token in the prompt."""

    @property
    def end(self) -> int:
        return self.start + self.entry.spec.tokens


@dataclass
class ChunkSource:
    """A `KVSource` over store entries. Its futures raise `DamagedEntry` rather than give wrong bytes."""

    chunks: Sequence[Placed]
    origin: int
    """The position at which each chunk's first token was encoded."""
    cache: KVCache
    reader: Executor
    pinned: bool
    """Whether to read into pinned memory, from which a GPU copies without the host waiting."""

    def __post_init__(self) -> None:
        self._lengths = [chunk.entry.spec.tokens for chunk in self.chunks]
        starts = torch.tensor([chunk.start for chunk in self.chunks], dtype=torch.int64)
        lengths = torch.tensor(self._lengths, dtype=torch.int64)
        gaps = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        self.positions = torch.arange(len(gaps)) + gaps
        self.shifts = (starts - self.origin).repeat_interleave(lengths)

    def anchors(self, depth: int) -> Future[Anchors]:
        return self.reader.submit(self._read_anchors, depth)

    def keys(self, layer: int) -> Future[Tensor]:
        return self.reader.submit(self._read, layer, "keys")

    def layer(self, layer: int) -> Future[KV]:
        return self.reader.submit(lambda: KV(self._read(layer, "keys"), self._read(layer, "values")))

    def touching(self, window: range) -> "ChunkSource":
        return replace(
            self, chunks=[c for c in self.chunks if c.start < window.stop and c.end > window.start]
        )

    def _read(self, layer: int, half: Half) -> Tensor:
        geometry = self.chunks[0].entry.spec.geometry
        shape = (len(self.positions), geometry.kv_heads, geometry.head_size)
        buffer = torch.empty(shape, dtype=geometry.dtype, pin_memory=self.pinned)
        for chunk, part in zip(self.chunks, buffer.split(self._lengths), strict=True):
            chunk.entry.read(layer, half, part)
        return buffer

    def _read_anchors(self, depth: int) -> Anchors:
        parts = [self.cache.anchors(chunk.entry, depth) for chunk in self.chunks]
        rows = [
            part.rows + first for part, first in zip(parts, accumulate([0, *self._lengths]), strict=False)
        ]
        return Anchors(torch.cat(rows), KV.join([part.kv for part in parts]))
