"""Reading a prompt's cached spans layer by layer, in the background."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from qcfuse.fusion.seam import KV
from qcfuse.store.kv.cache import KVCache
from qcfuse.store.kv.entry import Entry, FileEntry, as_bytes
from qcfuse.store.kv.guard import Guard
from qcfuse.store.kv.upload import Arriving, Uploader
from qcfuse.trace import Trace

T = TypeVar("T")

_LAYERS_AHEAD = 4


class Placed(NamedTuple):
    """Some of an entry's tokens, and the position in the prompt of the first of them."""

    entry: Entry
    rows: range
    start: int

    def within(self, window: range) -> "Placed":
        skipped, end = max(0, window.start - self.start), max(0, window.stop - self.start)
        return Placed(self.entry, self.rows[skipped:end], self.start + skipped)


@dataclass(frozen=True)
class _Reading(Generic[T]):
    """A read whose last step, which uses torch, is left to the thread that asks for the result."""

    result: Callable[[], T]


@dataclass
class ChunkSource:
    """A `KVSource` over store entries. Rather than wrong bytes, it gives zeros and tells its guard.

    The reader thread must run no parallel torch operation. One is enough to start a second OpenMP
    team, after which the first sleeps between operations and the whole process slows down.
    """

    spans: Sequence[Placed]
    origin: int
    """The position at which each entry's first token was encoded."""
    cache: KVCache
    reader: Executor
    uploader: Uploader | None
    """Takes each layer on to the model's device, if that is not the CPU."""
    guard: Guard
    trace: Trace

    def __post_init__(self) -> None:
        self._ahead: dict[int, Future[Arriving]] = {}
        self._files = [span.entry for span in self.spans if isinstance(span.entry, FileEntry)]
        table = [(span.start, len(span.rows), span.rows.start) for span in self.spans]
        starts, lengths, firsts = torch.tensor(table, dtype=torch.int64).view(-1, 3).T
        gaps = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        self.positions = torch.arange(len(gaps)) + gaps
        self.shifts = (starts - firsts - self.origin).repeat_interleave(lengths)

    def anchors(self, depth: int) -> tuple[Tensor, list[KV]]:
        held = {span.entry: self.cache.anchors(span.entry.spec.name, depth) for span in self.spans}
        reads = {entry: self.reader.submit(entry.read_anchors) for entry in held if held[entry] is None}
        for entry, read in reads.items():
            if anchors := self.guard.wait(read):
                held[entry] = self.cache.keep_anchors(entry.spec.name, anchors, depth)
        rows, pieces, done = [], [], 0
        for entry, span, _ in self.spans:
            if (anchors := held[entry]) is None:
                return self.positions[:0], [entry.spec.geometry.empty(0, torch.device("cpu"))]
            within = slice(*torch.searchsorted(anchors.rows, torch.tensor([span.start, span.stop])).tolist())
            rows.append(anchors.rows[within] + (done - span.start))
            pieces.append(anchors.kv.rows(within))
            done += len(span)
        return torch.cat(rows), pieces

    def keys(self, layer: int) -> _Reading[list[Tensor]]:
        halves = 2 if layer in self._ahead else 1
        read = self._ahead.get(layer) or self.reader.submit(self._read, layer, 1)
        return _Reading(lambda: [piece[0] for piece in self._finish(read, layer, halves)])

    def layer(self, layer: int) -> _Reading[list[KV]]:
        read = self._ahead.pop(layer, None) or self.reader.submit(self._read, layer, 2)
        self._read_from(layer + 1)
        return _Reading(lambda: [KV(*piece) for piece in self._finish(read, layer, 2)])

    def read_ahead(self) -> None:
        self._read_from(0)

    def touching(self, window: range) -> "ChunkSource":
        spans = [part for span in self.spans if (part := span.within(window)).rows]
        if spans == self.spans:
            return self
        self._ahead = {}  # Each part reads for itself.
        return replace(self, spans=spans)

    def _read_from(self, first: int) -> None:
        layers = range(self.spans[0].entry.spec.geometry.layers)
        self._ahead = {
            layer: self._ahead.get(layer) or self.reader.submit(self._read, layer, 2)
            for layer in layers[first : first + _LAYERS_AHEAD]
        }

    def _read(self, layer: int, halves: int) -> Arriving:
        """[halves x tokens, KV heads, head size]: all the keys, and then all the values."""
        geometry = self.spans[0].entry.spec.geometry
        bounds = [0, *accumulate(entry.spec.tokens for entry in self._files)]
        shape = (halves * bounds[-1], geometry.kv_heads, geometry.head_size)
        with self.trace.interval("read" if halves == 2 else "read keys", layer):
            buffer = torch.empty(
                shape, dtype=geometry.dtype, pin_memory=bool(self.uploader and self.uploader.pins)
            )
            # Plain bytes from here on: each torch call would pass the GIL to the compute thread and back.
            for entry, (first, end) in zip(self._files, pairwise(bounds), strict=True):
                data, size = as_bytes(buffer), buffer[0].nbytes
                starts = range(0, len(data), len(data) // halves)
                entry.read(layer, [data[at + first * size : at + end * size] for at in starts])
            if self.uploader is None:
                return Arriving(buffer)
            by_half = zip(*self._pieces(buffer, layer, halves), strict=True)
            return self.uploader.join([piece for half in by_half for piece in half])

    def _finish(self, read: Future[Arriving], layer: int, halves: int) -> list[Sequence[Tensor]]:
        if (arriving := self.guard.wait(read)) is None:
            geometry = replace(self.spans[0].entry.spec.geometry, layers=1)
            return [[half[0].zero_() for half in geometry.empty(len(self.positions), torch.device("cpu"))]]
        if self.uploader:
            return [arriving.claim().chunk(halves)]
        return self._pieces(arriving.tensor, layer, halves)

    def _pieces(self, buffer: Tensor, layer: int, halves: int) -> list[Sequence[Tensor]]:
        """Each span's keys, and perhaps values: from `buffer` if it has a file, or else where they lie."""
        if len(self._files) == len(self.spans) and len(buffer) == halves * len(self.positions):
            return [buffer.chunk(halves)]
        sizes = [entry.spec.tokens for entry in self._files]
        read = zip(*(half.split(sizes) for half in buffer.chunk(halves)), strict=True)
        pieces: list[Sequence[Tensor]] = []
        for entry, rows, _ in self.spans:
            whole = next(read) if isinstance(entry, FileEntry) else entry.layers[layer][:halves]
            pieces.append(
                whole if len(rows) == entry.spec.tokens else [h[rows.start : rows.stop] for h in whole]
            )
        return pieces
