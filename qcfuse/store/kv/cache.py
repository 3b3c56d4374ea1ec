"""The KV cache: files on disk, the tiers above it, and anchors in memory, each within a budget."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakSet

from cachetools import LRUCache

from qcfuse.errors import StoreError
from qcfuse.fusion.seam import KV, Anchors
from qcfuse.store.kv.entry import DamagedEntry, Entry, EntrySpec, FileEntry, MemoryEntry
from qcfuse.store.kv.files import EntryFiles
from qcfuse.store.kv.tiers import Tiers

log = logging.getLogger(__name__)


def _anchor_bytes(anchors: Anchors) -> int:
    return anchors.rows.nbytes + anchors.kv.keys.nbytes + anchors.kv.values.nbytes


class KVCache:
    """Safe to share between threads, and its folder between processes. Opening it reads no KV."""

    def __init__(
        self, folder: Path, disk_budget: int, memory_budget: int, tiers: Tiers | None = None
    ) -> None:
        self.disk_budget, self.tiers = disk_budget, tiers or None
        self._files = EntryFiles(folder).recover()
        self._ledger = self._files.ledger
        self._anchors: LRUCache[str, Anchors] = LRUCache(memory_budget, getsizeof=_anchor_bytes)
        self._used: dict[str, None] = {}
        self._served: dict[EntrySpec, None] = {}
        self._open: WeakSet[FileEntry] = WeakSet()
        self._lock = threading.Lock()
        self._moving = threading.Lock()  # So that what is being forgotten cannot be moved up meanwhile.
        if self._ledger.writable and self._ledger.usage()[1] > disk_budget:
            self._ledger.reserve({}, disk_budget)

    @property
    def anchor_bytes(self) -> int:
        return int(self._anchors.currsize)

    def open(self, spec: EntrySpec) -> FileEntry | None:
        """The entry, or None for a miss. Only its header is checked here."""
        try:
            entry = FileEntry(spec, self._ledger.path(spec.name))
        except DamagedEntry as damage:
            self.discard(damage)
            return None
        except OSError as error:
            with suppress(StoreError):  # Storing the new KV will report a damaged ledger.
                if self._ledger.record(spec.name):
                    log.warning(
                        "KV entry %s cannot be opened (%s); recomputing it.", spec.name, error.strerror
                    )
            return None
        with self._lock:
            self._open.add(entry)
            self._use(spec.name)
        return entry

    def serve(self, spec: EntrySpec) -> Entry | None:
        """Like `open`, for a request: from the highest tier that has it. `flush` then moves it up."""
        if self.tiers is None:
            return self.open(spec)
        if entry := self.tiers.hold(spec.name) or self.open(spec):
            with self._lock:
                self._served[spec] = None
                self._use(spec.name)
        return entry

    def discard(self, damage: DamagedEntry) -> None:
        log.warning("KV entry %s is damaged (%s); recomputing it.", damage.name, damage)
        self._drop_anchors([damage.name])
        with suppress(StoreError):  # Where it cannot be removed, the next reader finds it again.
            self._ledger.remove([damage.name])

    def put(self, entries: Sequence[MemoryEntry]) -> None:
        """Write entries atomically, evicting the least recently used."""
        self._record_hits()
        contents = {entry.spec.name: entry.serialise() for entry in entries}
        for name in [name for name, data in contents.items() if len(data) > self.disk_budget]:
            log.warning("KV entry %s is larger than the whole disk budget, so it is not kept.", name)
            del contents[name]
        with self._lock:
            in_use = {entry.spec.name for entry in self._open}
        self._files.write(contents, self.disk_budget, in_use)

    def anchors(self, name: str, depth: int) -> Anchors | None:
        """An entry's anchors at the first `depth` layers, if they are in memory."""
        with self._lock:
            held = self._anchors.get(name)
        if held is None or len(held.kv.keys) < depth:
            return None
        return Anchors(held.rows, KV(held.kv.keys[:depth], held.kv.values[:depth]))

    def keep_anchors(self, name: str, anchors: Anchors, depth: int) -> Anchors:
        held = Anchors(anchors.rows, KV(*(half[:depth].clone() for half in anchors.kv)))
        with self._lock:
            if _anchor_bytes(held) <= self._anchors.maxsize:
                self._anchors[name] = held
        return held

    def forget(self, owners: Iterable[str]) -> int:
        """Remove every entry of these passages, whatever the model. Returns how many there were."""
        gone = set(owners)
        with self._moving:
            names = {*self._files.forget(gone), *(self.tiers.forget(gone) if self.tiers else ())}
        self._drop_anchors(names)
        return len(names)

    def flush(self) -> Callable[[], None]:
        """Tell the policies of the hits since the last flush. Returns the work that waits for the disk."""
        with self._lock:
            served, self._served = list(self._served), {}
        if self.tiers:  # On this thread, since a policy may use torch.
            self.tiers.see([spec.name for spec in served])
        return partial(self._move_up, served)

    def _move_up(self, served: Sequence[EntrySpec]) -> None:
        self._record_hits()
        for spec in served:
            with self._moving, suppress(OSError):  # It has been evicted, and is a miss next time.
                try:
                    if self.tiers and not self.tiers.promote(spec.name):
                        self.tiers.admit(FileEntry(spec, self._ledger.path(spec.name)))
                except DamagedEntry as damage:
                    self.discard(damage)

    def _use(self, name: str) -> None:
        self._used.pop(name, None)
        self._used[name] = None

    def _record_hits(self) -> None:
        with self._lock:
            used, self._used = self._used, {}
        if used and self._ledger.writable:
            try:
                self._ledger.touch(used)
            except StoreError as error:
                log.warning("Cache hits were not recorded. %s", error)

    def _drop_anchors(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                self._anchors.pop(name, None)
