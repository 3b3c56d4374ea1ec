"""Sharing learned passages and removals, through a log in the shared store that holds no text.

An exchange reads the log's new entries and adds one of its own, and starts again if another replica wrote
meanwhile. So each removal has been checked against every passage before it in the log. A passage that
crossed with one, unseen by whoever removed, may hold the removed text, and is dropped.
"""

import json
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import redis

from qcfuse.errors import StoreError
from qcfuse.store.passages.index import PassageIndex
from qcfuse.store.passages.rows import FORGETTINGS, Known
from qcfuse.store.shared import changes
from qcfuse.store.shared.changes import Changes, Place, Unshared
from qcfuse.store.shared.connection import (
    KV,
    PREFIX,
    Connection,
    Unavailable,
    entries_of,
    keys_after,
    repeat,
    seal,
    unseal,
)

log = logging.getLogger(__name__)

_LOG, _KNOWN = f"{PREFIX}log", f"{PREFIX}known:"
_MOST_LOGGED = 100_000
_ROUND_S = 0.25
_TRIES = 8
_ENTRIES_FREED = 8


def _place(entries: Sequence[Any]) -> Place:
    """Of the last of these."""
    if not entries:
        return Place()
    name, fields = entries[-1]
    return Place(int(name.partition(b"-")[0]), int.from_bytes(fields.get(b"changes", b"")[-8:], "big"))


def _last_entry(client: Any) -> Sequence[Any]:
    try:
        return client.xrevrange(_LOG, count=1)
    except redis.ResponseError as error:
        if "WRONGTYPE" not in str(error):
            raise
        log.warning("The shared store's log is damaged, and starts afresh.")
        client.delete(_LOG)
        return ()


@dataclass
class _News:
    """What the log says beyond a place."""

    known: set[str]
    removed: set[str]
    forgettings: set[bytes]
    end: Place
    is_new_log: bool
    """If so, the store may have lost all that it was given."""
    has_gap: bool

    @classmethod
    def read(cls, client: Any, since: Place) -> "_News":
        entries = client.xrange(_LOG, since.position or "-")
        if is_new_log := _place(entries[:1]) != since or not since.position:
            entries = client.xrange(_LOG)
        has_gap = bool(since.position) and _place(entries[:1]).position > since.position
        news = cls(set(), set(), set(), _place(entries), is_new_log, has_gap)
        for _, fields in entries if is_new_log else entries[1:]:
            if (saved := unseal(_LOG, fields.get(b"changes", b""))) is None:
                news.has_gap = True
                continue
            known, removed, forgettings, _ = json.loads(saved)
            news.known.update(known)
            news.known.difference_update(removed)
            news.removed.difference_update(known)
            news.removed.update(removed)
            news.forgettings.update(map(bytes.fromhex, forgettings))
        return news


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
        index.write(changes.join)
        arguments = weakref.WeakMethod(self._round), _ROUND_S
        threading.Thread(target=repeat, args=arguments, name="qcfuse-exchange", daemon=True).start()

    def note_used(self, owners: Collection[str]) -> None:
        self._used.update(owners)

    def catch_up(self) -> None:
        """Exchange, if the log has news. That is one short question to the shared store."""
        with suppress(Unavailable):
            if _place(self._connection.ask(_last_entry)) != self._index.read(changes.place_of):
                self.run()

    def run(self) -> None:
        """What cannot be shared now waits in the index."""
        try:
            with suppress(Unavailable), self._index.sharing():
                self._connection.run(self._try_until_alone)
        except (StoreError, OSError) as error:
            log.warning("Learned passages and removals were not shared. %s", error)

    def close(self) -> None:
        if not self._closed:
            self._round()
        self._closed = True

    def _round(self) -> bool:
        with suppress(StoreError):  # The next request meets it, and says so.
            if not self._closed:
                is_due = self._used or not self._index.read(changes.is_all_shared)
                self.run() if is_due else self.catch_up()
        return self._closed

    def _try_until_alone(self, client: Any) -> None:
        _last_entry(client)
        for _ in range(_TRIES):
            try:
                with suppress(redis.WatchError), client.pipeline() as transaction:
                    transaction.watch(_LOG)
                    return self._exchange(client, transaction)
            except redis.OutOfMemoryError:  # KV must not keep a removal from the other replicas.
                if not (names := keys_after(client, KV)[:_ENTRIES_FREED]):
                    raise
                client.delete(*(KV + name for name in names))
        return None

    def _exchange(self, client: Any, transaction: Any) -> None:
        used, place = self._used.copy(), self._index.read(changes.place_of) or Place()
        news = _News.read(client, place)
        everything = news.has_gap or (news.is_new_log and bool(place.position))
        sent = self._index.write(partial(changes.unshared, used=used, everything=everything))
        ours, theirs = sent.changes, self._reconciled(client, news, sent)
        end = self._publish(client, transaction, ours, news.end) if ours else news.end
        self._before_removal(theirs.removed)
        self._index.write(partial(changes.take_in, theirs=theirs, sent=sent, place=end))
        self._used.difference_update(used)
        if theirs.removed or theirs.forgettings:
            self._after_removal()

    def _reconciled(self, client: Any, news: _News, sent: Unshared) -> Changes:
        """What the index is to take in. It also amends what is to be `sent`."""
        ours, theirs = sent.changes, Changes({}, news.removed, news.forgettings)
        if news.is_new_log or news.has_gap or (ours.forgettings and not self._ttl):
            news.known = set(keys_after(client, _KNOWN)) - news.removed
        if news.has_gap:  # It may have held any removal.
            theirs.forgettings.add(FORGETTINGS)
            theirs.removed |= ours.known.keys() - news.known
        if theirs.forgettings:
            theirs.removed |= sent.new - news.known
        if ours.forgettings:
            ours.removed |= {owner for owner in news.known if not self._index.texts([owner])}
        ours.known = {owner: known for owner, known in ours.known.items() if owner not in theirs.removed}
        keys = [_KNOWN + owner for owner in news.known - ours.removed] if self._ttl else []
        for saved in filter(None, map(unseal, keys, client.mget(keys) if keys else ())):
            known = Known.of_row(saved[8:], int.from_bytes(saved[:8], "big") / 1000)
            theirs.known[known.owner] = known
        return theirs

    def _publish(self, client: Any, transaction: Any, ours: Changes, end: Place) -> Place:
        if ours.removed:  # First, and by itself: a full store takes nothing else.
            names = entries_of(client, ours.removed)
            client.delete(*(_KNOWN + owner for owner in ours.removed), *(KV + name for name in names))
        transaction.multi()
        for owner, known in ours.known.items():
            used = known.used or time.time()
            if (left_ms := round(1000 * (used + self._ttl - time.time()))) > 0:
                row = round(1000 * used).to_bytes(8, "big") + known.row()
                transaction.set(_KNOWN + owner, seal(_KNOWN + owner, row), px=left_ms)
        said = [*ours.known], [*ours.removed], [name.hex() for name in ours.forgettings], secrets.token_hex(8)
        entry = seal(_LOG, json.dumps(said).encode())
        transaction.xadd(_LOG, {"changes": entry}, f"{end.position + 1}-0", maxlen=_MOST_LOGGED)
        transaction.execute()
        return Place(end.position + 1, int.from_bytes(entry[-8:], "big"))
