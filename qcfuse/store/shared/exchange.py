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
from qcfuse.store.passages.forgettings import Vector, beyond, checksum_of, concerns, tenants_of
from qcfuse.store.passages.index import PassageIndex
from qcfuse.store.passages.rows import Known
from qcfuse.store.shared import board, changes
from qcfuse.store.shared.board import News
from qcfuse.store.shared.changes import Changes, Place
from qcfuse.store.shared.connection import KV, Connection, Unavailable, entries_of, keys_after, repeat

log = logging.getLogger(__name__)

_ROUND_S = 0.25
_TRIES = 8
_ENTRIES_FREED = 8


def _merge(
    ours: Changes, learned: dict[str, Known], theirs: Changes, shared: set[str], vector: Vector
) -> None:
    """Amend what each side is to take, given all that is `learned` here, and what the server has."""

    def clear(known: dict[str, Known], tenants: dict[bytes, bytes], unknown: Vector) -> dict[str, Known]:
        forgot = tenants_of(unknown)
        return {
            owner: own
            for owner, own in known.items()
            if (owner in learned and owner in shared) or not concerns(forgot, tenants[own.scope])
        }

    theirs.vector, only_ours = beyond(vector, ours.vector), beyond(ours.vector, vector)
    kept = clear(learned, ours.tenants, theirs.vector)
    theirs.known = clear(theirs.known, theirs.tenants, only_ours)
    theirs.dropped = learned.keys() - kept.keys()
    ours.dropped = shared - learned.keys() - theirs.known.keys() if only_ours else set()
    ours.known = {owner: own for owner, own in kept.items() if owner in ours.known or owner not in shared}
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
        index.write(changes.join)
        arguments = weakref.WeakMethod(self._round), _ROUND_S
        threading.Thread(target=repeat, args=arguments, name="qcfuse-exchange", daemon=True).start()

    def note_used(self, owners: Collection[str]) -> None:
        self._used.update(owners)

    def catch_up(self) -> None:
        """Exchange, if the log has news. That is one short question to the shared store."""
        with suppress(Unavailable):
            if self._connection.ask(board.end_of_log) != self._index.read(changes.place_of):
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
                is_due = self._used or not self._index.read(changes.is_all_shared)
                self.run() if is_due else self.catch_up()
        return self._closed

    def _try_until_alone(self, client: Any) -> None:
        board.clear_damage(client)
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
        news = News.read(client, self._index.read(changes.place_of) or Place())
        ours, sent, learned = self._index.write(
            partial(changes.snapshot, used=used, their_checksum=news.checksum, is_lost=news.is_lost)
        )
        shared, vector = (set[str](), {}) if learned is None else (board.owners(client), board.vector(client))
        wanted = shared if news.is_lost else (shared - (learned or {}).keys()) | news.known
        tombstones = board.tombstones(client) if news.is_lost else news.tombstones
        # Only now, after the long reads, or a busy log would never leave it alone for long enough.
        transaction.watch(board.LOG)
        late = News.read(client, news.end)
        if late.end != news.end and (late.is_lost or late.checksum != news.checksum):
            return False
        theirs = board.passages(client, wanted | late.known if self._ttl or ours.vector else ())
        theirs.tombstones = board.latest(tombstones, late.tombstones)
        removed = {owner for owner, at in ours.tombstones.items() if at > tombstones.get(owner, 0)}
        ours.tombstones = {owner: ours.tombstones[owner] for owner in removed}
        if learned is not None:
            _merge(ours, learned, theirs, shared | late.known, vector)
        end, checksum = late.end, sent.checksum if learned is None else checksum_of(ours.vector or vector)
        if ours.known or ours.tombstones or ours.vector or checksum != news.checksum:
            end = board.publish(client, transaction, ours, checksum, end, self._ttl)
        gone = {o for o in removed - theirs.known.keys() if not self._index.texts([o])} | ours.dropped
        if names := entries_of(client, gone):
            client.delete(*(KV + name for name in names))
        theirs.known = theirs.known if self._ttl else {}
        self._before_removal(self._index.read(partial(changes.doomed, theirs=theirs)) or ())
        if not self._index.write(partial(changes.take_in, theirs=theirs, sent=sent, place=end)):
            return False
        self._used.difference_update(used)
        if theirs.known or theirs.tombstones or theirs.vector:  # New passages may have evicted others.
            self._after_removal()
        return True
