"""Reading a prompt's cached chunks layer by layer, in the background."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from qcfuse.fusion.seam import KV, Anchors
from qcfuse.store.kv.cache import KVCache
from qcfuse.store.kv.entry import Entry, as_bytes
from qcfuse.store.kv.tiers import HeldEntry
from qcfuse.store.kv.upload import Arriving, Uploader
from qcfuse.trace import Trace

T = TypeVar("T")

_LAYERS_AHEAD = 4


class Placed(NamedTuple):
    entry: Entry
    start: int
    """The position of its first token in the prompt."""

    @property
    def end(self) -> int:
        return self.start + self.entry.spec.tokens


@dataclass(frozen=True)
class Reading(Generic[T]):
    """A read whose last step, which uses torch, is left to the thread that asks for the result."""

    read: Future[Arriving]
    finish: Callable[[Tensor], T]

    def result(self, timeout: float | None = None) -> T:
        return self.finish(self.read.result(timeout).claim())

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
    uploader: Uploader | None
    """Takes each layer on to the model's device, if that is not the CPU."""
    trace: Trace

    def __post_init__(self) -> None:
        sizes = [chunk.entry.spec.tokens for chunk in self.chunks]
        self._ahead: dict[int, Future[Arriving]] = {}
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
        read = self._ahead.get(layer) or self.reader.submit(self._read, layer, 1)
        return Reading(read, lambda halves: halves[: self._bounds[-1]])

    def layer(self, layer: int) -> Reading[KV]:
        read = self._ahead.pop(layer, None) or self.reader.submit(self._read, layer, 2)
        self._read_from(layer + 1)
        return Reading(read, lambda halves: KV(*halves.chunk(2)))

    def read_ahead(self) -> None:
        self._read_from(0)

    def touching(self, window: range) -> "ChunkSource":
        chunks = [c for c in self.chunks if c.start < window.stop and c.end > window.start]
        if len(chunks) == len(self.chunks):
            return self
        self._ahead = {}  # Each part reads for itself.
        return replace(self, chunks=chunks)

    def _read_from(self, first: int) -> None:
        layers = range(self.chunks[0].entry.spec.geometry.layers)
        self._ahead = {
            layer: self._ahead.get(layer) or self.reader.submit(self._read, layer, 2)
            for layer in layers[first : first + _LAYERS_AHEAD]
        }

    def _read(self, layer: int, halves: int) -> Arriving:
        """[halves x tokens, KV heads, head size]: all the keys, and then all the values."""
        entries = [chunk.entry for chunk in self.chunks]
        with self.trace.interval("read" if halves == 2 else "read keys", layer):
            if self.uploader is None:
                return Arriving(_fill(entries, layer, halves, pinned=False))
            # What a tier holds goes to the device from where it is.
            filed = [entry for entry in entries if not isinstance(entry, HeldEntry)]
            if len(filed) == len(entries):
                return self.uploader.join([_fill(filed, layer, halves, self.uploader.pins)])
            sizes = [entry.spec.tokens for entry in filed] * halves
            read = iter(_fill(filed, layer, halves, self.uploader.pins).split(sizes) if filed else ())
            parts = [
                entry.held.layers[half][layer] if isinstance(entry, HeldEntry) else next(read)
                for half in range(halves)
                for entry in entries
            ]
            return self.uploader.join(parts)


def _fill(entries: Sequence[Entry], layer: int, halves: int, pinned: bool) -> Tensor:
    geometry = entries[0].spec.geometry
    bounds = [0, *accumulate(entry.spec.tokens for entry in entries)]
    shape = (halves * bounds[-1], geometry.kv_heads, geometry.head_size)
    buffer = torch.empty(shape, dtype=geometry.dtype, pin_memory=pinned)
    # Plain bytes from here on: each torch call would pass the GIL to the compute thread and back.
    data, token_bytes = as_bytes(buffer), buffer.nbytes // len(buffer)
    starts = range(0, len(data), len(data) // halves)
    for entry, (first, end) in zip(entries, pairwise(bounds), strict=True):
        entry.read(layer, [data[at + first * token_bytes : at + end * token_bytes] for at in starts])
    return buffer
