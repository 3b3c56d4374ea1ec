"""The KV cache: a storage backend, memory tiers above it and anchors on the device, each with a budget."""

import logging
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeVar
from weakref import WeakSet

import psutil
import torch
from cachetools import FIFOCache, LRUCache
from rich.filesize import decimal

from qcfuse.cache.entry import Entry, EntrySpec, MemoryEntry, StoredEntry
from qcfuse.cache.tiers import MemoryTiers
from qcfuse.cache.transfer import HostBuffers, ReaderPool, Uploader, device_thread_pool
from qcfuse.config import Settings
from qcfuse.errors import StoreError
from qcfuse.fusion.interface import KV, Anchors
from qcfuse.store.kv_files import Backend, CorruptEntry, DiskBackend, passage_id_of_entry
from qcfuse.utils.terminal import notice

log = logging.getLogger(__name__)
T = TypeVar("T")


# Shares of free memory. The rest is for activations, running requests' KV and other programs.
_TIER_SHARE = 0.25
_ANCHOR_SHARE = 0.1
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)
_REMEMBERED_MISSES = 300
"""How many recent misses `AdmissionFilter` remembers. On the RAGPulse trace, more only add encoding work."""
_MAX_UNWRITTEN_BYTES = 4 * 10**9


class MemoryBudgets(NamedTuple):
    """The bytes that one rank may use for its device tier, its CPU tier and its anchors."""

    device: int
    cpu: int
    anchors: int
    description: str


def free_memory(device: torch.device) -> tuple[int, int]:
    """The free bytes on the device (0 for a CPU), and on the host within any container's limit."""
    host = psutil.virtual_memory().available
    for names in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # There is no such cgroup, or it has no limit.
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            host = min(host, max(limit - used, limit // 4))  # `used` counts reclaimable page cache too.
    return (torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0), host


def choose_budgets(settings: Settings, free_device: int, free_host: int, ranks: int = 1) -> MemoryBudgets:
    """Resolve the settings to budgets, and size those that are automatic from the free memory.

    `free_device` is 0 without a GPU. Automatic tiers then stay off, since the page cache is about as fast.
    """
    device = cpu = 0
    anchors = settings.memory_budget // ranks
    if free_device:
        device, cpu = (
            min(int(free * _TIER_SHARE), settings.disk_budget) for free in (free_device, free_host)
        )
        anchors = min(anchors, int(free_device * _ANCHOR_SHARE))
    device = device if settings.device_budget is None else settings.device_budget
    cpu = (cpu if settings.cpu_budget is None else settings.cpu_budget) // ranks
    tiers = [
        f"{name} tier {decimal(size) if size else 'off'} ({'auto' if given is None else 'as set'})"
        for name, size, given in (
            ("device", device, settings.device_budget),
            ("CPU", cpu, settings.cpu_budget),
        )
    ]
    description = (
        f"KV in memory{', for each rank' * (ranks > 1)}: {', '.join(tiers)}, anchors {decimal(anchors)}."
    )
    if free_device and 0 in (settings.device_budget, settings.cpu_budget):
        description += " A GPU needs the tiers to win: set their budgets to auto."
    return MemoryBudgets(device, cpu, anchors, description)


def first_within_budget(sizes: Sequence[int], budget: int, progress: bool) -> int:
    """The index of the first entry to encode, such that it and all later ones fit in `budget`.

    Encoding the earlier ones would be wasted, since the later ones would evict them.
    """
    total, first = sum(sizes), 0
    if progress:
        notice(f"The KV of {len(sizes):,} chunks takes {decimal(total)} of a budget of {decimal(budget)}.")
    while total > budget:
        total -= sizes[first]
        first += 1
    if first:
        log.warning(
            f"The disk budget ({decimal(budget)}) holds the KV of {len(sizes) - first:,} of "
            f"{len(sizes):,} chunks. The rest will be computed when they are asked for."
        )
    return first


class AdmissionFilter:
    """Keeps one-off passages out of a full disk, which would evict them before any reuse. Thread-safe."""

    def __init__(self) -> None:
        self._missed: FIFOCache[Hashable, bool] = FIFOCache(_REMEMBERED_MISSES)
        self._lock = threading.Lock()

    def admits(self, name: Hashable, *, fits: bool) -> bool:
        """Admit an entry if it `fits` without an eviction, or if this is its second recent miss."""
        with self._lock:
            if not (admitted := self._missed.pop(name, False) or fits):
                self._missed[name] = True
            return admitted


def _anchor_bytes(anchors: Anchors) -> int:
    return anchors.rows.nbytes + anchors.kv.keys.nbytes + anchors.kv.values.nbytes


class KVCache:
    """Finds, stores and removes the KV entries of chunks. It is thread-safe.

    One background thread makes all changes to the backend and all moves between tiers, in order. A caller
    waits for that work only if it asks a future for its result.
    """

    def __init__(self, backend: Backend, budgets: MemoryBudgets, eviction: str, device: torch.device) -> None:
        self._backend, self.budgets, self.device = backend, budgets, device
        self.tiers = (
            MemoryTiers(device, budgets.device, budgets.cpu, eviction) or None
        )  # None if both are off.
        self.readers, self.buffers = ReaderPool(device), HostBuffers(device)
        self._writer = device_thread_pool(1, "keep", device)
        self._anchors: LRUCache[str, Anchors] = LRUCache(self.budgets.anchors, getsizeof=_anchor_bytes)
        self._unwritten: dict[str, MemoryEntry] = {}
        # These three dicts are ordered sets.
        self._used: dict[str, None] = {}  # The backend's LRU order has yet to record these uses.
        self._served: dict[EntrySpec, None] = {}  # These are the hits since the last `flush`.
        self._to_promote: dict[EntrySpec, None] = {}  # `flush` moves them here for the background thread.
        self._open_entries: WeakSet[StoredEntry] = WeakSet()
        self._lock = threading.Lock()
        self._admission, self._room = AdmissionFilter(), backend.room()

    @classmethod
    def on_disk(
        cls, folder: Path, settings: Settings, device: torch.device, budgets: MemoryBudgets | None = None
    ) -> "KVCache":
        """A cache in `folder`, with the shared store behind it if the settings name one."""
        budgets = budgets or choose_budgets(settings, *free_memory(device))
        disk = DiskBackend.recovered(folder, settings.disk_budget)
        if not settings.shared_store:
            return cls(disk, budgets, settings.eviction, device)
        from qcfuse.cache.shared import SharedBackend

        shared = SharedBackend(disk, settings.shared_store, settings.learned_ttl or Settings.learned_ttl)
        cache = cls(shared, budgets, settings.eviction, device)
        cache.later(partial(shared.time_reads, cache.readers))
        return cache

    @cached_property
    def uploader(self) -> Uploader | None:
        return None if self.device.type == "cpu" else Uploader(self.device)

    @property
    def anchor_bytes(self) -> int:
        return int(self._anchors.currsize)

    def pin(self, spec: EntrySpec) -> MemoryEntry | None:
        """Look the entry up in the memory tiers, and pin it there for as long as the result lives."""
        return self.tiers.pin(spec.name) if self.tiers else None

    def open(self, spec: EntrySpec) -> Entry | None:
        """Look the entry up in pending writes and the backend, or return None. Checks only its header."""
        if waiting := self._unwritten.get(spec.name):
            return waiting
        if (blob := self._backend.open(spec.name)) is None:
            return None
        try:
            entry = StoredEntry(spec, blob)
        except CorruptEntry as damage:
            self.discard(damage)
            return None
        with self._lock:
            self._open_entries.add(entry)
            self._mark_used(spec.name)
        return entry

    def admits(self, spec: EntrySpec) -> bool:
        """Record a miss, and say whether the entry is worth encoding now."""
        return self._admission.admits(spec.name, fits=spec.max_file_bytes <= self._room)

    def record_hits(self, specs: Iterable[EntrySpec]) -> None:
        """Record a request's cache hits, which `flush` later promotes to a faster tier."""
        with self._lock:
            for spec in specs:
                self._served[spec] = None
                self._mark_used(spec.name)

    def anchors(self, name: str, depth: int) -> Anchors | None:
        """An entry's anchors at the first `depth` layers, if they are on the device."""
        with self._lock:
            cached = self._anchors.get(name)
        if cached is None or len(cached.kv.keys) < depth:
            return None
        kv = cached.kv
        return cached if len(kv.keys) == depth else Anchors(cached.rows, KV(*(half[:depth] for half in kv)))

    def cache_anchors(self, name: str, anchors: Anchors) -> Anchors:
        """Cache anchors on the device. A view is copied, so that the larger tensor behind it can be freed."""
        whole = anchors.kv.keys.untyped_storage().nbytes() == 2 * anchors.kv.keys.nbytes
        held = Anchors(anchors.rows, KV(*(half.to(self.device, copy=not whole) for half in anchors.kv)))
        with self._lock:
            if _anchor_bytes(held) <= self._anchors.maxsize:
                self._anchors[name] = held
        return held

    def later(self, work: Callable[[], T]) -> Future[T]:
        """Run `work` on the background thread, after all that has been queued so far."""
        return self._writer.submit(work)

    def put(self, entries: Sequence[MemoryEntry]) -> Future[None]:
        """Queue atomic writes, with LRU eviction. Until they finish, the entries serve from memory."""
        with self._lock:
            if sum(entry.spec.tensor_bytes for entry in self._unwritten.values()) > _MAX_UNWRITTEN_BYTES:
                refused: Future[None] = Future()
                refused.set_exception(StoreError("The disk is not keeping up with new KV. Try again later."))
                return refused
            self._unwritten.update({entry.spec.name: entry for entry in entries})
        return self.later(partial(self._write, entries))

    def discard(self, damage: CorruptEntry) -> None:
        """Remove a corrupt entry. If `damage.place` is None, a shared store's read failed, so only warn."""
        if damage.place is None:
            log.warning("KV entry %s could not be read (%s); recomputing it.", damage.name, damage)
            return
        log.warning("KV entry %s is damaged (%s); recomputing it.", damage.name, damage)
        self._drop_anchors([damage.name])
        # If this removal fails, the next reader finds the corrupt entry again.
        self.later(partial(self._backend.discard, damage.name, damage.place))

    def forget(self, passage_ids: Iterable[str] | None) -> Future[int]:
        """Remove these passages' entries (None: all) for every model. The future gives their count."""
        return self.later(partial(self._forget, None if passage_ids is None else set(passage_ids)))

    def flush(self) -> Future[None]:
        """Record and promote the hits since the last flush. Call it after the first token."""
        with self._lock:
            served, self._served = self._served, {}
            self._to_promote |= served
        if self.tiers:  # An eviction policy may use torch, so this stays off the background thread.
            self.tiers.see([spec.name for spec in served])
        return self.later(self._promote_hits)

    def close(self) -> None:
        self.flush()
        self._writer.shutdown()
        self.readers.close()

    def _write(self, entries: Sequence[MemoryEntry]) -> None:
        try:
            self._touch_used()
            contents = {entry.spec.name: entry.serialise() for entry in entries}
            with self._lock:
                in_use = {entry.spec.name for entry in self._open_entries}
            self._backend.write(contents, in_use)
            self._room = self._backend.room()
        finally:
            with self._lock:
                for entry in entries:
                    self._unwritten.pop(entry.spec.name, None)

    def _forget(self, passage_ids: Collection[str] | None) -> int:
        with self._lock:
            anchored = list(self._anchors)
        self._backend.remove(stored := self._backend.names(passage_ids))
        self._room = self._backend.room()
        if passage_ids is None:
            passage_ids = set(
                map(passage_id_of_entry, [*anchored, *(self.tiers.names() if self.tiers else ())])
            )
        self._drop_anchors(name for name in anchored if passage_id_of_entry(name) in passage_ids)
        return len({*stored, *(self.tiers.forget(passage_ids) if self.tiers else ())})

    def _promote_hits(self) -> None:
        self._touch_used()
        with self._lock:
            specs, self._to_promote = self._to_promote, {}
        for spec in specs:
            try:
                # If no memory tier has the entry, load it from the backend, unless that has evicted it.
                if (
                    self.tiers
                    and not self.tiers.promote(spec.name)
                    and (blob := self._backend.open(spec.name))
                ):
                    self.tiers.admit(StoredEntry(spec, blob))
            except CorruptEntry as damage:
                self.discard(damage)
            except (OSError, RuntimeError) as error:
                log.warning("KV entry %s did not move to a memory tier: %s", spec.name, error)

    def _mark_used(self, name: str) -> None:
        self._used.pop(name, None)
        self._used[name] = None

    def _touch_used(self) -> None:
        with self._lock:
            used, self._used = self._used, {}
        self._backend.touch(used)

    def _drop_anchors(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                self._anchors.pop(name, None)
