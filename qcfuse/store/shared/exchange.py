"""Shares learned passages and removals. An exchange merges a replica's state with the server's.

Each side has a version vector of the removals that it knows, and learned passages that are clear of them all.
A passage that only one side has may hold the text of a removal that only the other side knows, and is then
dropped. No order of merges can bring text back, so the server may lose or roll back anything. While the two
vectors are the same, the log tells what is new, and nothing else need be compared.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

import redis

from qcfuse.errors import StoreError
from qcfuse.store.passage_index import PassageIndex
from qcfuse.store.passage_tables import (
    PassageRecord,
    VersionVector,
    checksum_of,
    covers_tenant,
    newer_entries,
    tenants_of,
)
from qcfuse.store.shared import local_state, redis_state
from qcfuse.store.shared.connection import (
    KV_PREFIX,
    Connection,
    Unavailable,
    entries_of,
    keys_with_prefix,
    repeat_until_done,
)
from qcfuse.store.shared.local_state import Changes, SharedLogPosition
from qcfuse.store.shared.redis_state import LogChanges

log = logging.getLogger(__name__)

_ROUND_S = 0.25
_TRIES = 8
_ENTRIES_FREED = 8


def _merge(
    ours: Changes, learned: dict[str, PassageRecord], theirs: Changes, shared: set[str], vector: VersionVector
) -> None:
    """Amend the changes to send (`ours`) and to take in (`theirs`) by comparing both sides in full.

    `learned` has all the local passages. `shared` and `vector` are the server's passage ids and vector.
    """

    def clear_of(
        known: dict[str, PassageRecord], tenants: dict[bytes, bytes], unknown: VersionVector
    ) -> dict[str, PassageRecord]:
        affected = tenants_of(unknown)
        return {
            id_: record
            for id_, record in known.items()
            if (id_ in learned and id_ in shared) or not covers_tenant(affected, tenants[record.scope])
        }

    theirs.vector, only_local = newer_entries(vector, ours.vector), newer_entries(ours.vector, vector)
    kept = clear_of(learned, ours.tenants, theirs.vector)
    theirs.known = clear_of(theirs.known, theirs.tenants, only_local)
    theirs.dropped = learned.keys() - kept.keys()
    ours.dropped = shared - learned.keys() - theirs.known.keys() if only_local else set()
    ours.known = {id_: record for id_, record in kept.items() if id_ in ours.known or id_ not in shared}
    ours.vector = vector | only_local if only_local else {}


class Exchange:
    """Syncs an index with the server, thread-safely. Progress is in the index, so any process may sync."""

    def __init__(
        self,
        url: str,
        index: PassageIndex,
        ttl: int,
        before_removal: Callable[[Collection[str]], object],
        after_removal: Callable[[], object],
    ) -> None:
        self._connection, self._index, self._ttl = Connection(url), index, ttl
        self._before_removal, self._after_removal = before_removal, after_removal
        self._used, self._closed = set[str](), False
        self._round_lock = threading.Lock()
        index.write(local_state.join)
        arguments = weakref.WeakMethod(self._round), _ROUND_S
        threading.Thread(
            target=repeat_until_done, args=arguments, name="qcfuse-exchange", daemon=True
        ).start()

    def note_used(self, passage_ids: Collection[str]) -> None:
        self._used.update(passage_ids)

    def catch_up(self) -> None:
        """Exchange if the shared log has new entries. Finding that out takes one short call."""
        with suppress(Unavailable):
            if self._connection.ask(redis_state.end_of_log) != self._index.read(
                local_state.shared_log_position
            ):
                self.run()

    def run(self) -> None:
        """Exchange now. Changes that cannot be shared stay in the index for the next time."""
        try:
            with suppress(Unavailable), self._index.sharing():
                self._connection.run(self._exchange_with_retries)
        except (StoreError, OSError) as error:
            log.warning("Learned passages and removals were not shared. %s", error)

    def close(self) -> None:
        """Exchange once more. When this returns, no round is running and none will start."""
        self._round(is_last=True)

    def _round(self, *, is_last: bool = False) -> bool:
        with self._round_lock, suppress(StoreError):  # The next request will report the error.
            if not self._closed:
                self._closed = is_last
                is_due = self._used or not self._index.read(local_state.is_all_shared)
                self.run() if is_due else self.catch_up()
        return self._closed

    def _exchange_with_retries(self, client: Any) -> None:
        redis_state.clear_corrupt_keys(client)
        for _ in range(_TRIES):
            try:
                with suppress(redis.WatchError), client.pipeline() as transaction:
                    if self._exchange(client, transaction):
                        return
            except redis.OutOfMemoryError:  # Evict KV, so that a full server cannot block a removal.
                if not (names := keys_with_prefix(client, KV_PREFIX)[:_ENTRIES_FREED]):
                    raise
                client.delete(*(KV_PREFIX + name for name in names))

    def _exchange(self, client: Any, transaction: Any) -> bool:
        """Try one exchange. Returns False if a removal came in between, here or on the server."""
        used = self._used.copy()
        news = LogChanges.read(
            client, self._index.read(local_state.shared_log_position) or SharedLogPosition()
        )
        ours, sent, learned = self._index.write(
            partial(local_state.snapshot, used=used, their_checksum=news.checksum, is_lost=news.is_lost)
        )
        shared, vector = (
            (set[str](), {})
            if learned is None
            else (redis_state.passage_ids(client), redis_state.version_vector(client))
        )
        wanted = shared if news.is_lost else (shared - (learned or {}).keys()) | news.known
        tombstones = redis_state.tombstones(client) if news.is_lost else news.tombstones
        # Watch only after the long reads, or on a busy log the transaction would never succeed.
        transaction.watch(redis_state.LOG)
        late = LogChanges.read(client, news.end)
        if late.end != news.end and (late.is_lost or late.checksum != news.checksum):
            return False
        theirs = redis_state.passages(client, wanted | late.known if self._ttl or ours.vector else ())
        theirs.tombstones = redis_state.merge_tombstones(tombstones, late.tombstones)
        removed = {id_ for id_, when in ours.tombstones.items() if when > tombstones.get(id_, 0)}
        ours.tombstones = {passage_id: ours.tombstones[passage_id] for passage_id in removed}
        if learned is not None:
            _merge(ours, learned, theirs, shared | late.known, vector)
        end, checksum = late.end, sent.checksum if learned is None else checksum_of(ours.vector or vector)
        if ours.known or ours.tombstones or ours.vector or checksum != news.checksum:
            end = redis_state.publish(client, transaction, ours, checksum, end, self._ttl)
        gone = {id_ for id_ in removed - theirs.known.keys() if not self._index.texts([id_])} | ours.dropped
        if names := entries_of(client, gone):
            client.delete(*(KV_PREFIX + name for name in names))
        theirs.known = theirs.known if self._ttl else {}
        self._before_removal(self._index.read(partial(local_state.removed_by_changes, theirs=theirs)) or ())
        if not self._index.write(partial(local_state.apply_changes, theirs=theirs, sent=sent, place=end)):
            return False
        self._used.difference_update(used)
        if theirs.known or theirs.tombstones or theirs.vector:  # New passages may have evicted others.
            self._after_removal()
        return True
