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
from qcfuse.store.janitor import Janitor
from qcfuse.store.passages.index import PassageIndex

log = logging.getLogger(__name__)

ForgetKV = Callable[[Sequence[str]], int]
"""Removes these owners' KV from an engine, and gives the number of entries."""


class Forgetter:
    """Safe to share between threads. Other processes learn of a removal from the store."""

    def __init__(
        self, folder: StoreFolder, forget_kv: ForgetKV = lambda _: 0, index: PassageIndex | None = None
    ) -> None:
        self.index = index or PassageIndex.writable(folder.passages)
        self._folder, self._forget_in_engine = folder, forget_kv
        self._followed, self._lock = self.index.removed(None), threading.Lock()
        self._exchange = None
        if url := folder.settings.shared_store:
            from qcfuse.store.shared.exchange import Exchange

            ttl = folder.settings.learned_ttl
            self._exchange = Exchange(url, self.index, ttl, self._forget_files, self._follow_soon)
            self._exchange.run()

    def now(self) -> float:
        return time.time()

    def catch_up(self) -> None:
        """Take in what other replicas have learned and removed."""
        if self._exchange:
            self._exchange.catch_up()

    def share(self) -> None:
        """Tell them now what has been removed here."""
        if self._exchange:
            self._exchange.run()

    def touch(self, owners: Collection[str], now: float) -> None:
        """Note that these learned passages were found."""
        self.index.touch(owners, now)
        if self._exchange:
            self._exchange.note_used(owners)

    def begin_era(self, tenant: str | None) -> None:
        """Before text is removed, so that no prompt from before teaches it again, on any replica."""
        self.catch_up()
        self.index.count_forgetting(tenant)
        self.share()

    def close(self) -> None:
        if self._exchange:
            self._exchange.close()
            self.follow()

    def _follow_soon(self) -> None:
        """On SGLang's event loop, waiting for the engine would never end."""
        threading.Thread(
            target=Janitor.attempt, args=[self.follow], name="qcfuse-follow", daemon=True
        ).start()

    def era(self, tenant: str) -> str:
        """Changes whenever any process removes text of the tenant's.

        What a process keeps of whole prompts, in which the text may stand, serves only within its era.
        """
        return digest(tenant, [self.index.forgettings(tenant)])

    def release(self, owners: Collection[str], tenant: str | None) -> None:
        """Forget chunks that have left the documents of a tenant, or of any."""
        try:
            self.begin_era(tenant)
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
            if owners:
                self.share()

    def expire(self) -> None:
        now = self.now()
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
            here = self._forget_files(owners)
        return max(count, here)

    def _forget_files(self, owners: Collection[str]) -> int:
        kv = self._folder.kv
        return len(EntryFiles(kv).recover().forget(owners)) if owners and kv.exists() else 0
