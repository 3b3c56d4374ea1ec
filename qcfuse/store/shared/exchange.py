"""Sharing learned passages and removals. An exchange merges a replica's state with the server's.

Each side has a version vector of the forgettings that it knows, and learned passages that are clear of them
all. A passage that only one side has may hold the text of a forgetting that only the other side knows, and is
then dropped. No order of merges can bring text back, so the server may lose or roll back anything.
While the two vectors are the same, the log tells what is new, and nothing else need be compared.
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
from qcfuse.store.passage_tables import PassageRecord, Vector, beyond, checksum_of, concerns, tenants_of
from qcfuse.store.shared import local_state, redis_state
from qcfuse.store.shared.connection import KV, Connection, Unavailable, entries_of, keys_after, repeat
from qcfuse.store.shared.local_state import Changes, Place
from qcfuse.store.shared.redis_state import News

log = logging.getLogger(__name__)

_ROUND_S = 0.25
_TRIES = 8
_ENTRIES_FREED = 8


def _merge(
    ours: Changes, learned: dict[str, PassageRecord], theirs: Changes, shared: set[str], vector: Vector
) -> None:
    """Amend what each side is to take, given all that is `learned` here, and what the server has."""

    def clear(
        known: dict[str, PassageRecord], tenants: dict[bytes, bytes], unknown: Vector
    ) -> dict[str, PassageRecord]:
        forgot = tenants_of(unknown)
        return {
            passage_id: own
            for passage_id, own in known.items()
            if (passage_id in learned and passage_id in shared) or not concerns(forgot, tenants[own.scope])
        }

    theirs.vector, only_ours = beyond(vector, ours.vector), beyond(ours.vector, vector)
    kept = clear(learned, ours.tenants, theirs.vector)
    theirs.known = clear(theirs.known, theirs.tenants, only_ours)
    theirs.dropped = learned.keys() - kept.keys()
    ours.dropped = shared - learned.keys() - theirs.known.keys() if only_ours else set()
    ours.known = {
        passage_id: own
        for passage_id, own in kept.items()
        if passage_id in ours.known or passage_id not in shared
    }
    ours.vector = vector | only_ours if only_ours else {}


class Exchange:
    """Safe to share between threads. It keeps its place in the index, so any process may do the work."""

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
        threading.Thread(target=repeat, args=arguments, name="qcfuse-exchange", daemon=True).start()

    def note_used(self, passage_ids: Collection[str]) -> None:
        self._used.update(passage_ids)

    def catch_up(self) -> None:
        """Exchange, if the log has news. That is one short question to the shared store."""
        with suppress(Unavailable):
            if self._connection.ask(redis_state.end_of_log) != self._index.read(local_state.place_of):
                self.run()

    def run(self) -> None:
        """What cannot be shared now waits in the index."""
        try:
            with suppress(Unavailable), self._index.sharing():
                self._connection.run(self._try_until_alone)
        except (StoreError, OSError) as error:
            log.warning("Learned passages and removals were not shared. %s", error)

    def close(self) -> None:
        """Exchange once more. When this returns, no round is running and none will start."""
        self._round(is_last=True)

    def _round(self, *, is_last: bool = False) -> bool:
        with self._round_lock, suppress(StoreError):  # The next request meets it, and says so.
            if not self._closed:
                self._closed = is_last
                is_due = self._used or not self._index.read(local_state.is_all_shared)
                self.run() if is_due else self.catch_up()
        return self._closed

    def _try_until_alone(self, client: Any) -> None:
        redis_state.clear_damage(client)
        for _ in range(_TRIES):
            try:
                with suppress(redis.WatchError), client.pipeline() as transaction:
                    if self._exchange(client, transaction):
                        return
            except redis.OutOfMemoryError:  # KV must not keep a removal from the other replicas.
                if not (names := keys_after(client, KV)[:_ENTRIES_FREED]):
                    raise
                client.delete(*(KV + name for name in names))

    def _exchange(self, client: Any, transaction: Any) -> bool:
        """False if a forgetting came in between, here or on the server."""
        used = self._used.copy()
        news = News.read(client, self._index.read(local_state.place_of) or Place())
        ours, sent, learned = self._index.write(
            partial(local_state.snapshot, used=used, their_checksum=news.checksum, is_lost=news.is_lost)
        )
        shared, vector = (
            (set[str](), {})
            if learned is None
            else (redis_state.passage_ids(client), redis_state.vector(client))
        )
        wanted = shared if news.is_lost else (shared - (learned or {}).keys()) | news.known
        tombstones = redis_state.tombstones(client) if news.is_lost else news.tombstones
        # Only now, after the long reads, or a busy log would never leave it alone for long enough.
        transaction.watch(redis_state.LOG)
        late = News.read(client, news.end)
        if late.end != news.end and (late.is_lost or late.checksum != news.checksum):
            return False
        theirs = redis_state.passages(client, wanted | late.known if self._ttl or ours.vector else ())
        theirs.tombstones = redis_state.latest(tombstones, late.tombstones)
        removed = {
            passage_id for passage_id, at in ours.tombstones.items() if at > tombstones.get(passage_id, 0)
        }
        ours.tombstones = {passage_id: ours.tombstones[passage_id] for passage_id in removed}
        if learned is not None:
            _merge(ours, learned, theirs, shared | late.known, vector)
        end, checksum = late.end, sent.checksum if learned is None else checksum_of(ours.vector or vector)
        if ours.known or ours.tombstones or ours.vector or checksum != news.checksum:
            end = redis_state.publish(client, transaction, ours, checksum, end, self._ttl)
        gone = {o for o in removed - theirs.known.keys() if not self._index.texts([o])} | ours.dropped
        if names := entries_of(client, gone):
            client.delete(*(KV + name for name in names))
        theirs.known = theirs.known if self._ttl else {}
        self._before_removal(self._index.read(partial(local_state.doomed, theirs=theirs)) or ())
        if not self._index.write(partial(local_state.take_in, theirs=theirs, sent=sent, place=end)):
            return False
        self._used.difference_update(used)
        if theirs.known or theirs.tombstones or theirs.vector:  # New passages may have evicted others.
            self._after_removal()
        return True
