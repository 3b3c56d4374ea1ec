"""Keeping the scheduler from waiting on the disk, and its ranks in step when one of them fails.

Ranks must make the same collective calls, so a rank whose read fails cannot simply raise. It notes the
failure and goes on with zeros. Afterwards all ranks agree that the pass is void.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Generic, TypeVar

import torch
from torch import Tensor

from qcfuse.errors import StoreError
from qcfuse.fusion.seam import KV, Anchors, Geometry, KVSource, Pending
from qcfuse.store.kv.cache import KVCache
from qcfuse.store.kv.entry import DamagedEntry, Entry, EntrySpec, FileEntry, MemoryEntry
from qcfuse.store.kv.source import ChunkSource, Reading
from qcfuse.store.kv.tiers import Tiers

T = TypeVar("T")


class Guard:
    """Allows each forward pass `deadline_s` of waiting for the disk, in all."""

    def __init__(self, deadline_s: float) -> None:
        self._deadline_s = deadline_s
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="qcfuse-disk")
        self.reset()

    def reset(self, factor: float = 1) -> None:
        self.failure: Exception | None = None
        self._left_s = self._allowed_s = self._deadline_s * factor

    def wait(self, reading: Future[T] | Reading[T], otherwise: Callable[[], T]) -> T:
        started = monotonic()
        try:
            if self.failure is None:
                return reading.result(max(self._left_s, 0))
        except TimeoutError:
            self.failure = StoreError(f"the disk missed its deadline of {self._allowed_s:g} s")
        except Exception as error:  # Whatever it is, this rank must keep step.
            self.failure = error
        finally:
            self._left_s -= monotonic() - started
        reading.cancel()
        return otherwise()

    def run(self, work: Callable[[], T], otherwise: Callable[[], T]) -> T:
        return otherwise() if self.failure else self.wait(self._disk.submit(work), otherwise)

    def later(self, work: Callable[[], object]) -> None:
        self._disk.submit(work)


@dataclass(frozen=True)
class _GuardedEntry:
    entry: Entry
    guard: Guard

    @property
    def spec(self) -> EntrySpec:
        return self.entry.spec

    def read(self, layer: int, into: Sequence[memoryview]) -> None:
        self.entry.read(layer, into)

    def read_anchors(self) -> Anchors:
        anchors = self.guard.run(self.entry.read_anchors, lambda: None)
        if anchors is None:
            raise LookupError  # Stand-ins must not be remembered.
        return anchors


class GuardedCache(KVCache):
    """Does its disk work on the guard's thread."""

    def __init__(
        self, folder: Path, disk_budget: int, memory_budget: int, tiers: Tiers, guard: Guard
    ) -> None:
        super().__init__(folder, disk_budget, memory_budget, tiers)
        self._guard = guard
        self.write_failure: StoreError | None = None

    def open(self, spec: EntrySpec) -> FileEntry | None:
        return self._guard.run(lambda: KVCache.open(self, spec), lambda: None)

    def put(self, entries: Sequence[MemoryEntry]) -> None:
        def write() -> None:
            try:
                KVCache.put(self, entries)
            except StoreError as error:  # A full disk is no reason not to fuse what has been encoded.
                self.write_failure = error

        self._guard.run(write, lambda: None)

    def forget(self, owners: Iterable[str]) -> int:
        return self._guard.run(lambda: KVCache.forget(self, owners), lambda: 0)

    def discard(self, damage: DamagedEntry) -> None:
        self._guard.later(lambda: KVCache.discard(self, damage))

    def _move_up(self, served: Sequence[EntrySpec]) -> None:
        self._guard.later(lambda: KVCache._move_up(self, served))

    def anchors(self, entry: Entry, depth: int) -> Anchors:
        try:
            return super().anchors(_GuardedEntry(entry, self._guard), depth)
        except LookupError:
            spec = entry.spec
            zeros = _zeros(spec.geometry, spec.anchors).expand(depth, -1, -1, -1)
            return Anchors(torch.arange(spec.anchors), KV(zeros, zeros))


def _zeros(geometry: Geometry, tokens: int) -> Tensor:
    return torch.zeros(tokens, geometry.kv_heads, geometry.head_size, dtype=geometry.dtype)


@dataclass(frozen=True)
class _Guarded(Generic[T]):
    guard: Guard
    reading: Reading[T]
    otherwise: Callable[[], T]

    def result(self) -> T:
        return self.guard.wait(self.reading, self.otherwise)


class GuardedSource:
    """A `KVSource` whose reads neither raise nor outlast the deadline."""

    def __init__(self, source: ChunkSource, geometry: Geometry, guard: Guard) -> None:
        self._source, self._geometry, self._guard = source, geometry, guard
        self.positions, self.shifts = source.positions, source.shifts

    def anchors(self, depth: int) -> Anchors:
        return self._source.anchors(depth)

    def keys(self, layer: int) -> Pending[Tensor]:
        return _Guarded(self._guard, self._source.keys(layer), self._zeros)

    def layer(self, layer: int) -> Pending[KV]:
        return _Guarded(self._guard, self._source.layer(layer), lambda: KV(self._zeros(), self._zeros()))

    def read_ahead(self) -> None:
        self._source.read_ahead()

    def touching(self, window: range) -> KVSource:
        return GuardedSource(self._source.touching(window), self._geometry, self._guard)

    def _zeros(self) -> Tensor:
        return _zeros(self._geometry, len(self.positions))
