"""Reading a prompt's cached spans layer by layer, in the background."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from qcfuse.fusion.seam import KV, Body
from qcfuse.kv.backend import DISK, PAGE_CACHE
from qcfuse.kv.buffers import Bytes
from qcfuse.kv.cache import KVCache
from qcfuse.kv.entry import Entry, StoredEntry
from qcfuse.kv.guard import Guard
from qcfuse.kv.readers import THREADS, when_all
from qcfuse.kv.upload import Arriving
from qcfuse.trace import Trace

T = TypeVar("T")
_Read = Future[Any]
"""A layer on its way to the GPU, or else the buffer into which its files were read, if it has any."""

LAYERS_AHEAD = 4
_LEAST_SHARE_BYTES = 2 << 20
"""A thread gets at least this much of a layer: for less, waking it costs more than it saves."""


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

    The reader threads must run no parallel torch operation. One is enough to start a second OpenMP
    team, after which the first sleeps between operations and the whole process slows down.
    """

    spans: Sequence[Placed]
    origin: int
    """The position at which each entry's first token was encoded."""
    cache: KVCache
    guard: Guard
    trace: Trace

    def __post_init__(self) -> None:
        self._ahead: dict[int, _Read] = {}
        self._files = list(dict.fromkeys(s.entry for s in self.spans if isinstance(s.entry, StoredEntry)))
        self._bounds = [0, *accumulate(entry.spec.tokens for entry in self._files)]
        """Each file's rows in the keys, or the values, of a layer that has been read."""
        table = [(span.start, len(span.rows), span.rows.start) for span in self.spans]
        starts, lengths, firsts = torch.tensor(table, dtype=torch.int64).view(-1, 3).T
        gaps = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        self.positions = torch.arange(len(gaps)) + gaps
        self.shifts = (starts - firsts - self.origin).repeat_interleave(lengths)
        self.offsets = self.positions - self.shifts - self.origin

    def anchors(self, depth: int) -> tuple[Tensor, list[KV]]:
        cache, entries = self.cache, dict.fromkeys(span.entry for span in self.spans)
        held = {entry: cache.anchors(entry.spec.name, depth) for entry in entries}
        reads = {
            entry: cache.readers.threads[DISK].submit(entry.read_anchors, depth)
            for entry in entries
            if held[entry] is None
        }
        self.read_ahead()  # Behind the anchors, and without waiting for them.
        for entry, read in reads.items():
            if anchors := self.guard.wait(read):
                held[entry] = cache.keep_anchors(entry.spec.name, anchors)
        self._anchors = held  # A GPU may still be reading them when the cache lets them go.
        rows, pieces, done = [], [], 0
        for entry, span, _ in self.spans:
            if (anchors := held[entry]) is None:
                return self.positions[:0], [entry.spec.geometry.empty(0, cache.device)]
            own, kv = anchors
            if len(span) < entry.spec.tokens:
                within = slice(*torch.searchsorted(own, torch.tensor([span.start, span.stop])).tolist())
                own, kv = own[within], kv.rows(within)
            rows.append(own + (done - span.start))
            pieces.append(kv)
            done += len(span)
        return torch.cat(rows), pieces

    def bodies(self) -> list[Body]:
        return self._bodies

    @cached_property
    def _bodies(self) -> list[Body]:
        reads = [self.cache.readers.threads[DISK].submit(span.entry.read_summary) for span in self.spans]
        bodies = []
        for (entry, rows, start), read in zip(self.spans, reads, strict=True):
            summary = self.guard.wait(read)
            summary = torch.zeros(entry.spec.geometry.summary) if summary is None else summary
            bodies.append(Body(range(start, start + len(rows)), summary.to(self.cache.device)))
        return bodies

    def keys(self, layer: int) -> _Reading[list[Tensor]]:
        halves = 2 if layer in self._ahead else 1
        read = self._ahead.get(layer) or self._read(layer, 1)
        return _Reading(lambda: [piece[0] for piece in self._finish(read, layer, halves)])

    def layer(self, layer: int) -> _Reading[list[KV]]:
        read = self._ahead.pop(layer, None) or self._read(layer, 2)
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
            layer: self._ahead.get(layer) or self._read(layer, 2)
            for layer in layers[first : first + LAYERS_AHEAD]
        }

    def _read(self, layer: int, halves: int) -> _Read:
        """Start on a layer's keys, or on its keys and then its values. Several threads share the files."""
        geometry, readers = self.spans[0].entry.spec.geometry, self.cache.readers
        row_bytes = geometry.token_bytes // geometry.layers // 2
        reads: list[Future[None]] = []
        buffer = None
        if self._files:
            # As large for keys alone, so that any buffer will do for any read.
            size = self._bounds[-1] * row_bytes
            data = self.cache.buffers.take(2 * size)[: halves * size]
            buffer = (
                torch.from_numpy(data).view(geometry.dtype).view(-1, geometry.kv_heads, geometry.head_size)
            )
            for place, share, tokens in self._shares:
                work = partial(self._fill, share, layer, data.reshape(halves, -1), row_bytes)
                reads.append(readers.read(place, halves * tokens * row_bytes, work))
        if uploader := self.cache.uploader:
            by_half = zip(*self._pieces(buffer, layer, halves), strict=True)
            upload = partial(uploader.join, [piece for half in by_half for piece in half])
            return when_all(reads, upload) if reads else readers.threads[PAGE_CACHE].submit(upload)
        return when_all(reads, lambda: buffer)

    @cached_property
    def _shares(self) -> list[tuple[str, list[int], int]]:
        """What each thread reads of a layer: from where, which of the files, and how many tokens."""
        shares = []
        for place, threads in THREADS.items():
            own = [index for index, entry in enumerate(self._files) if entry.place == place]
            size = sum(self._files[index].spec.layer_bytes for index in own)
            count = min(len(own), threads, max(1, size // _LEAST_SHARE_BYTES))
            shares += [(place, own[first::count]) for first in range(count)]
        return [(place, own, sum(self._files[i].spec.tokens for i in own)) for place, own in shares]

    def _fill(self, files: Sequence[int], layer: int, halves: Bytes, row_bytes: int) -> None:
        """With no torch call, each of which would pass the GIL to the compute thread and back."""
        views = [half.data for half in halves]
        with self.trace.interval("read" if len(views) == 2 else "read keys", layer):
            for index in files:
                start, end = (row * row_bytes for row in self._bounds[index : index + 2])
                self._files[index].read(layer, [view[start:end] for view in views])

    def _finish(self, read: _Read, layer: int, halves: int) -> list[Sequence[Tensor]]:
        result = self.guard.wait(read)
        if self.guard.failure:
            geometry = replace(self.spans[0].entry.spec.geometry, layers=1)
            return [[half[0].zero_() for half in geometry.empty(len(self.positions), self.cache.device)]]
        if isinstance(result, Arriving):
            return [result.claim().chunk(halves)]
        return self._pieces(result, layer, halves)

    def _pieces(self, buffer: Tensor | None, layer: int, halves: int) -> list[Sequence[Tensor]]:
        """Each span's keys, and perhaps values: from `buffer` if it has a file, or else where they lie."""
        read: dict[Entry, Sequence[Tensor]] = {}
        if buffer is not None:
            if len(self._files) == len(self.spans) and self._bounds[-1] == len(self.positions):
                return [buffer.chunk(halves)]
            sizes = [entry.spec.tokens for entry in self._files]
            by_file = zip(*(half.split(sizes) for half in buffer.chunk(halves)), strict=True)
            read = dict(zip(self._files, by_file, strict=True))
        pieces: list[Sequence[Tensor]] = []
        for entry, rows, _ in self.spans:
            whole = read[entry] if isinstance(entry, StoredEntry) else entry.layers[layer][:halves]
            pieces.append(
                whole if len(rows) == entry.spec.tokens else [h[rows.start : rows.stop] for h in whole]
            )
        return pieces
