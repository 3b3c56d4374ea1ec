"""Loads a prompt's cached KV to the device in the background, in stages of one or more layers.

Keys and values are the two *halves* of KV. A read takes one half, the keys, for scoring, or else both.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, islice
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from qcfuse.cache.entry import Entry, MemoryEntry, StoredEntry
from qcfuse.cache.kv_cache import KVCache
from qcfuse.cache.transfer import READER_THREADS, Bytes, IODeadline, PendingUpload, when_all
from qcfuse.fusion.interface import KV, CachedSpan
from qcfuse.store.kv_files import DISK
from qcfuse.utils.trace import Trace

T = TypeVar("T")
_Read = Future[PendingUpload]
"""A read in flight. It gives one tensor for all files, if any, and then each CPU-tier entry's halves."""

STAGES_AHEAD = 4
_STAGE_LAYERS, _STAGE_BYTES = 8, 128 << 20
"""The limits of a stage. Large stages save CPU time, since each takes two copy calls per entry."""
_MIN_BATCH_BYTES = 2 << 20
"""A reader thread gets at least this much of a layer: for less, waking it costs more than it saves."""


class PlacedEntry(NamedTuple):
    """A range of an entry's tokens, and the position in the prompt at which that range starts."""

    entry: Entry
    rows: range
    start: int

    def within(self, positions: range) -> "PlacedEntry":
        skipped, end = max(0, positions.start - self.start), max(0, positions.stop - self.start)
        return PlacedEntry(self.entry, self.rows[skipped:end], self.start + skipped)


@dataclass(frozen=True)
class _DeferredRead(Generic[T]):
    """A read whose last step, which uses torch, is left to the thread that asks for the result."""

    result: Callable[[], T]


@dataclass
class KVLoader:
    """A `KVSource` over cache entries. If a read fails, it gives zeros and `io_deadline` has the error.

    An entry is read from its file, uploaded from the CPU tier, or used as it is if it is on the device.

    The reader threads must run no parallel torch operation. One is enough to start a second OpenMP team,
    after which the first sleeps between operations and the whole process slows down.
    """

    spans: Sequence[PlacedEntry]
    origin: int
    """The position at which each entry's first token was encoded."""
    cache: KVCache
    io_deadline: IODeadline
    trace: Trace

    def __post_init__(self) -> None:
        self._prefetched: dict[range, _Read] = {}
        entries = dict.fromkeys(span.entry for span in self.spans)
        self._files = [entry for entry in entries if isinstance(entry, StoredEntry)]
        self._to_upload = [
            entry
            for entry in entries
            if isinstance(entry, MemoryEntry) and entry.place == "cpu" and self.cache.uploader
        ]
        self._bounds = [0, *accumulate(entry.spec.tokens for entry in self._files)]
        """The row at which each file starts, in the buffer that a layer's keys or values are read into."""
        # For each cached token: its position in the prompt, its offset within its chunk, and how far its key
        # must be rotated from where it was encoded. NumPy does all spans at once, for speed.
        table = [(span.start, len(span.rows), span.rows.start) for span in self.spans]
        starts, lengths, first_rows = np.array(table, np.int64).reshape(-1, 3).T
        positions = np.arange(lengths.sum()) + (starts - (lengths.cumsum() - lengths)).repeat(lengths)
        offsets = positions - (starts - first_rows).repeat(lengths)
        per_token = positions, offsets, positions - offsets - self.origin
        self.positions, self.offsets, self.shifts = map(torch.from_numpy, per_token)

    def anchors(self, depth: int) -> tuple[Tensor, list[KV]]:
        cache, entries = self.cache, dict.fromkeys(span.entry for span in self.spans)
        held = {entry: cache.anchors(entry.spec.name, depth) for entry in entries}
        reads = {
            entry: cache.readers.threads[DISK].submit(entry.read_anchors, depth)
            for entry in entries
            if held[entry] is None
        }
        if reads:
            self.read_ahead()  # Queue the first layers behind the anchors, before waiting for those.
        for entry, read in reads.items():
            if anchors := self.io_deadline.wait(read):
                held[entry] = cache.cache_anchors(entry.spec.name, anchors)
        self._anchors = held  # Keep them alive, since the cache may evict them while a GPU reads them.
        rows, pieces, tokens_before = [], [], 0
        for entry, entry_rows, _ in self.spans:
            if (anchors := held[entry]) is None:  # The read failed, so the pass will be discarded.
                return self.positions[:0], [entry.spec.kv_spec.empty(0, cache.device)]
            anchor_rows, kv = anchors.rows.numpy(), anchors.kv
            within = slice(*anchor_rows.searchsorted([entry_rows.start, entry_rows.stop]).tolist())
            if within != slice(0, len(anchor_rows)):
                anchor_rows, kv = anchor_rows[within], kv.rows(within)
            rows.append(anchor_rows + (tokens_before - entry_rows.start))
            pieces.append(kv)
            tokens_before += len(entry_rows)
        return torch.from_numpy(np.concatenate(rows)), pieces

    def cached_spans(self) -> list[CachedSpan]:
        return self._cached_spans

    @cached_property
    def _cached_spans(self) -> list[CachedSpan]:
        reads = [self.cache.readers.threads[DISK].submit(span.entry.read_summary) for span in self.spans]
        cached_spans = []
        for (entry, rows, start), read in zip(self.spans, reads, strict=True):
            summary = self.io_deadline.wait(read)
            summary = torch.zeros(entry.spec.kv_spec.summary) if summary is None else summary
            cached_spans.append(CachedSpan(range(start, start + len(rows)), summary.to(self.cache.device)))
        return cached_spans

    def keys(self, layer: int) -> _DeferredRead[list[Tensor]]:
        # If the whole layer is already being read, share that read.
        halves = 2 if (layers := range(layer, layer + 1)) in self._prefetched else 1
        read = self._prefetched.get(layers) or self._read(layers, 1)
        return _DeferredRead(
            lambda: [piece[0] for piece in self._finish(read, layers, halves, stacked=False)]
        )

    def layer(self, layer: int) -> _DeferredRead[list[KV]]:
        read = self._take(layers := range(layer, layer + 1))
        return _DeferredRead(lambda: [KV(*piece) for piece in self._finish(read, layers, 2, stacked=False)])

    def load_stage(self, layer: int) -> tuple[range, list[KV]]:
        layers = self._stages[layer // len(self._stages[0])]
        return layers, [KV(*piece) for piece in self._finish(self._take(layers), layers, 2, stacked=True)]

    def read_ahead(self) -> None:
        self._prefetch_from(0)

    def restricted_to(self, positions: range) -> "KVLoader":
        spans = [part for span in self.spans if (part := span.within(positions)).rows]
        if spans == self.spans:
            return self
        self._prefetched = {}  # The loader of each window makes its own reads.
        return replace(self, spans=spans)

    @cached_property
    def _stages(self) -> list[range]:
        """Group the layers into stages, each of which is loaded at once.

        A stage is one layer if any file must be read. It is also one layer if the model runs on a CPU, so
        that attention finds the KV still in the processor's cache.
        """
        layers = range(self.spans[0].entry.spec.kv_spec.layers)
        if self._files or not self.cache.uploader:
            size = 1
        elif layer_bytes := sum(entry.spec.layer_bytes for entry in self._to_upload):
            size = max(1, min(_STAGE_LAYERS, _STAGE_BYTES // layer_bytes))
        else:
            size = len(layers)
        return [layers[first : first + size] for first in layers[::size]]

    def _take(self, layers: range) -> _Read:
        """Return the read of these layers, starting it if need be, and prefetch the stages after it."""
        read = self._prefetched.pop(layers, None) or self._read(layers, 2)
        if layers in self._stages:
            self._prefetch_from(self._stages.index(layers) + 1)
        return read

    def _prefetch_from(self, stage: int) -> None:
        stages = self._stages[stage : stage + STAGES_AHEAD]
        self._prefetched = {
            layers: self._prefetched.get(layers) or self._read(layers, 2) for layers in stages
        }

    def _read(self, layers: range, halves: int) -> _Read:
        """Start reading these layers' keys (`halves` is 1), or their keys and values (2)."""
        reads: list[Future[None]] = []
        parts = [half[layers.start : layers.stop] for entry in self._to_upload for half in entry.kv[:halves]]
        if self._files:
            kv_spec = self.spans[0].entry.spec.kv_spec
            row_bytes = kv_spec.token_bytes // kv_spec.layers // 2
            # Take a full-size buffer even for keys alone, so that any buffer can be reused for any read.
            size = self._bounds[-1] * row_bytes
            data = self.cache.buffers.take(2 * size)[: halves * size]
            shape = halves, 1, -1, kv_spec.kv_heads, kv_spec.head_size
            parts.insert(0, torch.from_numpy(data).view(kv_spec.dtype).view(shape))
            for tier, batch, tokens in self._thread_batches:
                work = partial(self._fill, batch, layers[0], data.reshape(halves, -1), row_bytes)
                reads.append(self.cache.readers.read(tier, halves * tokens * row_bytes, work))
        uploader = self.cache.uploader
        return when_all(reads, partial(uploader.upload if uploader and parts else PendingUpload, parts))

    @cached_property
    def _thread_batches(self) -> list[tuple[str, list[int], int]]:
        """Split the files among reader threads. Each gets a tier, file indices and a token count."""
        batches = []
        for tier, threads in READER_THREADS.items():
            files = [index for index, entry in enumerate(self._files) if entry.place == tier]
            size = sum(self._files[index].spec.layer_bytes for index in files)
            count = min(len(files), threads, max(1, size // _MIN_BATCH_BYTES))
            batches += [(tier, files[first::count]) for first in range(count)]
        return [(tier, files, sum(self._files[i].spec.tokens for i in files)) for tier, files in batches]

    def _fill(self, files: Sequence[int], layer: int, buffer: Bytes, row_bytes: int) -> None:
        """Read one layer of these files. It avoids torch calls, each of which would hand over the GIL."""
        views = [half.data for half in buffer]
        with self.trace.interval("read" if len(views) == 2 else "read keys", layer):
            for index in files:
                start, end = (row * row_bytes for row in self._bounds[index : index + 2])
                self._files[index].read(layer, [view[start:end] for view in views])

    def _finish(self, read: _Read, layers: range, halves: int, *, stacked: bool) -> list[Sequence[Tensor]]:
        """Wait for a read, and return each span's halves. They have a layer axis only if `stacked`."""
        upload, kv_spec = self.io_deadline.wait(read), self.spans[0].entry.spec.kv_spec
        if self.io_deadline.failure or upload is None:
            zeros = replace(kv_spec, layers=len(layers)).empty(len(self.positions), self.cache.device)
            return [[(half if stacked else half[0]).zero_() for half in zeros]]
        parts, arrived = iter(upload.claim()), dict[Entry, Sequence[Tensor]]()
        if self._files:
            buffer = next(parts).unbind()
            # If each span is one whole file, the buffer is in the prompt's order and serves as one piece.
            if len(self._files) == len(self.spans) and self._bounds[-1] == len(self.positions):
                return [buffer if stacked else [half[0] for half in buffer]]
            sizes = [entry.spec.tokens for entry in self._files]
            by_file = zip(*(half.split(sizes, dim=1) for half in buffer), strict=True)
            arrived.update(zip(self._files, by_file, strict=True))
        arrived.update((entry, list(islice(parts, halves))) for entry in self._to_upload)
        pieces: list[Sequence[Tensor]] = []
        for entry, rows, _ in self.spans:
            # What arrived has only these layers, while an entry that is already on the device has them all.
            entry_kv, first_layer = (
                (arrived[entry], 0) if entry in arrived else (cast(MemoryEntry, entry).kv, layers[0])
            )
            layer_index = slice(first_layer, first_layer + len(layers)) if stacked else first_layer
            pieces.append([half[layer_index, rows.start : rows.stop] for half in entry_kv[:halves]])
        return pieces
