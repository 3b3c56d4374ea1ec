"""Removes passages from the index and from everything that holds their KV. It needs no model."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from qcfuse.errors import QCFuseError
from qcfuse.prompt.matching import HashedTokens
from qcfuse.store import passage_tables
from qcfuse.store.folder import StoreFolder
from qcfuse.store.janitor import Janitor
from qcfuse.store.kv_files import EntryFiles
from qcfuse.store.passage_index import PassageIndex
from qcfuse.store.passage_tables import PassageTables, covers_tenant, tenant_key
from qcfuse.store.shared import local_state

log = logging.getLogger(__name__)

ForgetKV = Callable[[Sequence[str]], int]
"""Removes these passages' KV from an engine, and returns the number of entries."""

UNSHARED_WARNING = (
    "The removal has not reached the other replicas, which may still find the text. "
    "It will once a replica on this store reaches the shared store."
)


class Removal(NamedTuple):
    """A removal that `PassageRemover.begin` has started."""

    tenant: str | None
    """None stands for all tenants."""
    last_number: int
    """The last passage's number when it began. Later passages may not have been searched."""


def scrub_cache(folder: StoreFolder, index: PassageIndex, *, always: bool = False) -> None:
    """Erase the bytes of removed passages from the cache's files. This needs no shared store."""
    if folder.kv.exists():
        EntryFiles(folder.kv).sweep_drafts(wait=False)
    index.scrub(always=always)


class PassageRemover:
    """Removes and expires passages, thread-safely. Other processes learn of a removal from the store."""

    def __init__(
        self, folder: StoreFolder, forget_kv: ForgetKV = lambda _: 0, index: PassageIndex | None = None
    ) -> None:
        self.index = index or PassageIndex.writable(folder.passages)
        self._folder, self._forget_in_engine = folder, forget_kv
        self._followed, self._lock = self.index.removed(None), threading.Lock()
        self._exchange = None
        self._name = secrets.token_bytes(8)  # Not the store's, since a copy of it may be another replica.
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

    def is_unshared(self) -> bool:
        """Whether a removal on this store has yet to reach the shared store."""
        return bool(self.index.read(local_state.has_unshared_removals))

    def touch(self, passage_ids: Collection[str], now: float) -> None:
        """Note that these learned passages were found."""
        self.index.touch(passage_ids, now)
        if self._exchange:
            self._exchange.note_used(passage_ids)

    def close(self) -> None:
        if self._exchange:
            self._exchange.close()
            self.follow()
            Janitor.attempt(self.scrub)

    def _follow_soon(self) -> None:
        """Run `follow` in a thread, since on SGLang's event loop a wait for the engine would deadlock."""
        if self.index.removed(None)[:2] == self._followed[:2]:
            return
        threading.Thread(
            target=Janitor.attempt, args=[self.follow], name="qcfuse-follow", daemon=True
        ).start()

    def epoch(self, tenant: str) -> str:
        """The tenant's cache epoch, which changes whenever any process removes some of its text.

        Whatever a process caches of whole prompts may hold that text, so it is valid only within its epoch.
        """
        return self.index.epoch(tenant)

    def begin(self, tenant: str | None) -> Removal:
        """Start a new epoch before the text is searched for, so no earlier prompt can teach it again."""

        def work(rows: PassageTables) -> Removal:
            passage_tables.begin_epoch(rows, tenant_key(tenant))
            return Removal(tenant, rows.last_number())

        self.catch_up()
        return self.index.write(work)

    def forget(
        self,
        removal: Removal,
        passage_ids: Collection[str],
        texts: Sequence[tuple[bytes, HashedTokens]] = (),
        *,
        documents: bool = False,
    ) -> int:
        """Remove these passages, and all that was learned from their text or from `texts`."""
        texts = [*texts, *self.index.texts(passage_ids)]
        gone = {*passage_ids, *self.index.learned_from(texts)}
        if texts and removal.tenant is not None:  # Another tokenizer's ids cannot be searched.
            gone |= self.index.learned_in_other_scopes({scope for scope, _ in texts}, removal.tenant)
        return self.finish(removal, gone, documents=documents)

    def finish(self, removal: Removal, passage_ids: Collection[str], *, documents: bool = False) -> int:
        """Remove just these passages on every replica, KV first. Returns the number of KV entries."""
        tenant = tenant_key(removal.tenant)

        def work(rows: PassageTables) -> None:
            late = map(rows.get, rows.learned_after(removal.last_number))
            gone = {
                *passage_ids,
                *(
                    record.passage_id
                    for record in late
                    if covers_tenant([tenant], rows.tenant_of(record.scope))
                ),
            }
            if self._exchange or local_state.is_shared(rows):
                local_state.join(rows)
                passage_tables.record_shared_removal(rows, tenant, self._name, gone)
            rows.remove_passages(gone, documents=documents)
            passage_tables.log_removed(rows, gone)

        try:
            return self._forget_kv(passage_ids)
        finally:
            self.index.write(work)
            if self._exchange:
                self._exchange.run()
                if self.is_unshared():
                    log.warning(UNSHARED_WARNING)

    def release(self, passage_ids: Collection[str], tenant: str | None) -> None:
        """Forget chunks that are no longer in any document of this tenant (None: of any tenant)."""
        try:
            removal = self.begin(tenant)
        except QCFuseError:  # Their KV can go even if the index cannot be written.
            self._forget_kv(passage_ids)
            raise
        self.forget(removal, passage_ids, documents=True)

    def remove(self, passage_ids: Collection[str]) -> None:
        """Remove passages from this store only. KV goes first, so a kill leaves none without its row."""
        try:
            self._forget_kv(passage_ids)
        finally:
            self.index.remove(passage_ids)

    def expire(self) -> None:
        """Remove the learned passages that have gone unused for their TTL, from this store only.

        Each replica does this for itself, since one that was cut off has not heard of the latest uses.
        """
        self.catch_up()
        now = self.now()
        self.remove(self.index.unused(now - self._folder.settings.learned_ttl, now))

    def follow(self) -> None:
        """Drop the KV of the passages that any process has removed since the last call.

        This process's removals count too, since a request that was running may have brought their KV back.
        """
        with self._lock:
            removed = self.index.removed(self._followed.end)
            if removed.log != self._followed.log:
                removed = self.index.removed(0)
            try:
                self._forget_kv(removed.passage_ids)
                self._followed = removed._replace(passage_ids=())
            except QCFuseError as error:
                log.warning("The KV of removed passages is still there, and will be removed later: %s", error)

    def scrub(self) -> None:
        scrub_cache(self._folder, self.index)

    def _forget_kv(self, passage_ids: Collection[str]) -> int:
        """Remove KV from the engine and from this store's files. A remote engine has its own store."""
        if not passage_ids:
            return 0
        try:
            count = self._forget_in_engine(list(passage_ids))
        finally:
            here = self._forget_files(passage_ids)
        return max(count, here)

    def _forget_files(self, passage_ids: Collection[str]) -> int:
        kv = self._folder.kv
        return len(EntryFiles(kv).recover().forget(passage_ids)) if passage_ids and kv.exists() else 0
