"""Reading a prompt's cached chunks layer by layer, in the background."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from qcfuse._clock import Stopwatch
from qcfuse.fusion.seam import KV, Anchors
from qcfuse.store.cache import KVCache
from qcfuse.store.entry import Entry, as_bytes
from qcfuse.store.tiers import HeldEntry

T = TypeVar("T")


class Placed(NamedTuple):
    entry: Entry
    start: int
    """The position of its first token in the prompt."""

    @property
    def end(self) -> int:
        return self.start + self.entry.spec.tokens


def _on_device(entry: Entry) -> KV | None:
    return entry.held.kv if isinstance(entry, HeldEntry) and entry.tier == "device" else None


@dataclass(frozen=True)
class Reading(Generic[T]):
    """A read whose last step, which uses torch, is left to the thread that asks for the result."""

    read: Future[Tensor]
    finish: Callable[[Tensor], T]

    def result(self, timeout: float | None = None) -> T:
        return self.finish(self.read.result(timeout))

    def cancel(self) -> bool:
        return self.read.cancel()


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
        self._to_read = [chunk.entry for chunk in self.chunks if _on_device(chunk.entry) is None]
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

    def keys(self, layer: int) -> Reading[Tensor]:
        return Reading(self.reader.submit(self._read, layer, 1), lambda read: self._join(layer, read)[0])

    def layer(self, layer: int) -> Reading[KV]:
        return Reading(self.reader.submit(self._read, layer, 2), lambda read: KV(*self._join(layer, read)))

    def touching(self, window: range) -> "ChunkSource":
        return replace(
            self, chunks=[c for c in self.chunks if c.start < window.stop and c.end > window.start]
        )

    def _read(self, layer: int, halves: int) -> Tensor:
        """[halves, tokens, KV heads, head size], of the chunks that are not on the device already."""
        geometry = self.chunks[0].entry.spec.geometry
        bounds = [0, *accumulate(entry.spec.tokens for entry in self._to_read)]
        shape = (halves, bounds[-1], geometry.kv_heads, geometry.head_size)
        buffer = torch.empty(shape, dtype=geometry.dtype, pin_memory=self.pinned)
        if not self._to_read:
            return buffer
        # Plain bytes from here on: each torch call would pass the GIL to the compute thread and back.
        data, token_bytes = as_bytes(buffer), buffer.nbytes // (halves * bounds[-1])
        starts = range(0, len(data), len(data) // halves)
        with self.clock.span("read" if halves == 2 else "read keys", layer):
            for entry, (first, end) in zip(self._to_read, pairwise(bounds), strict=True):
                entry.read(layer, [data[at + first * token_bytes : at + end * token_bytes] for at in starts])
        return buffer

    def _join(self, layer: int, read: Tensor) -> Sequence[Tensor]:
        """Each half of a layer, from what was read and what the device holds."""
        if len(self._to_read) == len(self.chunks):
            return read.unbind()
        held = [_on_device(chunk.entry) for chunk in self.chunks]
        read = read.to(next(filter(None, held)).keys.device, non_blocking=True)
        pieces = iter(read.split([entry.spec.tokens for entry in self._to_read], dim=1))
        parts = [kv.layer(layer) if kv else next(pieces) for kv in held]
        return [torch.cat([part[half] for part in parts]) for half in range(len(read))]
