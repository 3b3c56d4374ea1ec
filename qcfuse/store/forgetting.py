"""Removing passages from the index and from every holder of their KV. Needs no model."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence

from qcfuse.errors import QCFuseError
from qcfuse.hashing import digest
from qcfuse.kv.disk.files import EntryFiles
from qcfuse.prompt.matching import Text
from qcfuse.store.folder import StoreFolder
from qcfuse.store.passages.index import PassageIndex

log = logging.getLogger(__name__)

ForgetKV = Callable[[Sequence[str]], int]
"""Removes these owners' KV from an engine, and gives the number of entries."""


class Forgetter:
    """Safe to share between threads. Other processes learn of a removal from the store."""

    def __init__(self, folder: StoreFolder, forget_kv: ForgetKV = lambda _: 0) -> None:
        self.index = PassageIndex.writable(folder.passages)
        self._folder, self._forget_in_engine = folder, forget_kv
        self._followed, self._lock = self.index.removed(None), threading.Lock()

    def era(self, tenant: str) -> str:
        """Changes whenever any process removes text of the tenant's.

        What a process keeps of whole prompts, in which the text may stand, serves only within its era.
        """
        return digest(tenant, [self.index.forgettings(tenant)])

    def release(self, owners: Collection[str], tenant: str | None) -> None:
        """Forget chunks that have left the documents of a tenant, or of any."""
        try:
            self.index.count_forgetting(tenant)
        finally:
            self.forget(owners)

    def forget(self, owners: Collection[str], texts: Sequence[tuple[bytes, Text]] = ()) -> int:
        """Remove these passages, and all that was learned from their text or from `texts`."""
        return self.remove({*owners, *self.index.learned_from([*texts, *self.index.texts(owners)])})

    def remove(self, owners: Collection[str]) -> int:
        """Counts KV entries. Those go first, so that a kill leaves none without its row."""
        try:
            return self._forget_kv(owners)
        finally:
            self.index.remove(owners)

    def expire(self) -> None:
        now = time.time()
        self.remove(self.index.unused(now - self._folder.settings.learned_ttl, now))

    def follow(self) -> None:
        """Drop the KV of what has been removed since the last time, by any process.

        Its own removals count too, since a request that was running may have brought their KV back.
        """
        with self._lock:
            removed = self.index.removed(self._followed.end)
            if removed.log != self._followed.log:
                removed = self.index.removed(0)
            try:
                self._forget_kv(removed.owners)
                self._followed = removed._replace(owners=())
            except QCFuseError as error:
                log.warning("The KV of removed passages is still there, and will be removed later: %s", error)

    def scrub(self, *, always: bool = False) -> None:
        """Rid the cache's files of the bytes of all that has been removed."""
        if self._folder.kv.exists():
            EntryFiles(self._folder.kv).sweep_drafts(wait=False)
        self.index.scrub(always=always)

    def _forget_kv(self, owners: Collection[str]) -> int:
        """A remote engine has a store of its own, and this one may have KV too."""
        if not owners:
            return 0
        try:
            count = self._forget_in_engine(list(owners))
        finally:
            here = EntryFiles(self._folder.kv).recover().forget(owners) if self._folder.kv.exists() else []
        return max(count, len(here))
