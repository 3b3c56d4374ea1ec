"""Controlling and counting a benchmark's reads of stored KV."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from qcfuse.config import Settings
from qcfuse.errors import RequestError
from qcfuse.prompt.passages import owner_of
from qcfuse.store.kv.cache import KVCache
from qcfuse.store.kv.entry import EntrySpec, FileEntry
from qcfuse.store.kv.tiers import Tiers
from qcfuse.types import Passage

_OVERSLEPT_S = 0.002


def drop_pages(folder: Path, passages: Iterable[Passage], tenant: str) -> None:
    """Take these passages' KV files, and nothing else, out of the page cache."""
    if not hasattr(os, "posix_fadvise"):
        raise RequestError("This system cannot drop files from its page cache. Time them warm.")
    for passage in passages:
        owner = owner_of(passage, tenant)
        for path in (folder / owner[:2]).glob(f"{owner}-*"):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # Unwritten pages would stay.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class MeteredCache(KVCache):
    """Counts the bytes of layers that requests read from files, and holds them to `rate` a second."""

    def __init__(self, folder: Path, settings: Settings, tiers: Tiers | None) -> None:
        super().__init__(folder, settings.disk_budget, settings.memory_budget, tiers)
        self.rate: float | None = None
        self.bytes_read = 0
        self._free_at = 0.0

    def open(self, spec: EntrySpec) -> FileEntry | None:
        if entry := super().open(spec):
            entry.meter = self.charge
        return entry

    def charge(self, size: int, started: float) -> None:
        """An idle disk saves up no credit. A sleep that ran a little over is made good."""
        self.bytes_read += size
        if self.rate:
            self._free_at = (
                self._free_at if started < self._free_at + _OVERSLEPT_S else started
            ) + size / self.rate
            time.sleep(max(0.0, self._free_at - time.perf_counter()))
