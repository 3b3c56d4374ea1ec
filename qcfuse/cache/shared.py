"""A KV backend that has Redis behind the local disk, so that replicas share their KV.

An entry has one key, so Redis evicts, expires and deletes it as a whole. A large one is a list of parts,
since Redis closes the socket on a string beyond its limit, and serves nobody else while it copies a long one.
"""

import logging
import math
import secrets
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, islice, pairwise
from time import monotonic
from typing import Any, NamedTuple

import redis

from qcfuse.cache.transfer import MIN_SHARED_RATE, ReaderPool
from qcfuse.errors import StoreError
from qcfuse.store.kv_files import SHARED, Blob, CorruptEntry, DiskBackend, TensorFile
from qcfuse.store.shared.connection import KV_PREFIX, PREFIX, Connection, Unavailable, entries_of, split_url

log = logging.getLogger(__name__)


MAX_STRING_BYTES = 10**6
"""Redis's limit on a string cannot be set lower than this."""
PART_BYTES = (64 << 10) - 64
"""With its header, a part fills one block of Redis's allocator. The first part holds the file's header."""

_PARTS_PER_CALL = 128
_DRAFT_TTL_S = 60
_READ_ALLOWANCE_S = 5.0
_TIMED_BYTES = 8 << 20
_PAUSE_WHEN_FULL_S = 10.0
_TICKET = b"mooncake"
"""The prefix of a value that holds only the secret of an entry whose bytes are in Mooncake."""

Fetch = Callable[[int, int], bytes | memoryview]


class ValueInfo(NamedTuple):
    size: int
    head: bytes
    in_parts: bool


def look_up_value(client: Any, key: str) -> ValueInfo | None:
    """Get a key's size and first bytes. It asks as for a string and a list, and Redis refuses one."""
    asked = client.pipeline(False).strlen(key).getrange(key, 0, PART_BYTES - 1).lrange(key, 0, 1)
    size, head, parts = asked.execute(raise_on_error=False)
    if size == 0 or parts == []:
        return None
    if isinstance(size, int) and isinstance(head, bytes):
        return ValueInfo(size, head, False)
    if isinstance(parts, list) and len(parts) == 2:
        return ValueInfo(int.from_bytes(parts[0][:8], "big"), parts[1], True)
    return ValueInfo(0, b"", False)  # The value is corrupt, which reading it will report.


def fetch_value(client: Any, key: str, value: ValueInfo, start: int, end: int) -> bytes | memoryview:
    if not value.in_parts:
        return client.getrange(key, start, end - 1)
    first, stop, parts = start // PART_BYTES, -(-end // PART_BYTES), list[bytes]()
    for index in range(first, stop, _PARTS_PER_CALL):
        parts += (more := client.lrange(key, 1 + index, min(index + _PARTS_PER_CALL, stop)))
        if not more:
            break
    return memoryview(b"".join(parts))[start - first * PART_BYTES : end - first * PART_BYTES]


def store_value(client: Any, key: str, pieces: Sequence[bytes | memoryview], ttl: int) -> None:
    """Store the value atomically, unless the key exists already."""
    if (size := sum(map(len, pieces))) <= MAX_STRING_BYTES:
        client.set(key, b"".join(pieces), ex=ttl, nx=True)
        return
    if client.exists(key):
        return
    draft, parts = f"{PREFIX}draft:{secrets.token_hex(16)}", _parts(pieces)
    try:
        client.pipeline().rpush(draft, size.to_bytes(8, "big")).expire(draft, _DRAFT_TTL_S).execute()
        while batch := list(islice(parts, _PARTS_PER_CALL)):
            pipeline = client.pipeline(False)
            for part in batch:
                pipeline.rpushx(draft, part)
            if not pipeline.expire(draft, _DRAFT_TTL_S).execute()[-1]:  # The draft has been evicted.
                return
        client.pipeline(False).renamenx(draft, key).expire(key, ttl).execute(raise_on_error=False)
    finally:
        client.unlink(draft)


def _parts(pieces: Sequence[bytes | memoryview]) -> Iterator[bytes]:
    part = bytearray()
    for whole in pieces:
        piece = memoryview(whole)
        while len(part) + len(piece) >= PART_BYTES:
            room = PART_BYTES - len(part)
            yield b"".join([part, piece[:room]])
            part, piece = bytearray(), piece[room:]
        part += piece
    if part:
        yield bytes(part)


def _fill(into: Sequence[memoryview], data: bytes | memoryview) -> int:
    data = memoryview(data)
    for buffer, (start, end) in zip(into, pairwise(accumulate(map(len, into), initial=0)), strict=True):
        part = data[start:end]
        buffer[: len(part)] = part
    return len(data)


class _RemoteBlob:
    """A `Blob` in the shared store. If the store fails or evicts it, a read raises `Unavailable`."""

    place = SHARED

    def __init__(self, connection: Connection, fetch: Fetch, size: int, head: bytes | memoryview) -> None:
        self._connection, self._fetch, self.size, self.head = connection, fetch, size, head
        self._time_left_s = _READ_ALLOWANCE_S + size / MIN_SHARED_RATE

    def read(self, offset: int, into: Sequence[memoryview]) -> int:
        if (end := offset + sum(map(len, into))) <= max(len(self.head), offset):
            return _fill(into, memoryview(self.head)[offset:end])
        started = monotonic()
        data = self.fetch(offset, end)
        self._time_left_s -= monotonic() - started
        if self._time_left_s < 0:
            self._connection.mark_down("it delivers KV too slowly")
        return _fill(into, data)

    def fetch(self, start: int, end: int) -> bytes | memoryview:
        if start >= (end := min(end, self.size)):
            return b""
        if len(data := self._fetch(start, end)) < end - start:
            raise Unavailable("the shared store has dropped it")
        return data

    def whole(self) -> "_RemoteBlob":
        """Download it all, and return a blob that has every byte in `head`."""
        data = self.fetch(0, self.size)
        return _RemoteBlob(self._connection, lambda start, end: data[start:end], len(data), data)


class SharedBackend:
    """A `Backend` whose local misses go to Redis, where an entry expires after `ttl` seconds unused."""

    def __init__(self, local: DiskBackend, url: str, ttl: int) -> None:
        self._local, self._connection, self._ttl = local, Connection(url), ttl
        self._full_until, self._mooncake = 0.0, None
        if mooncake_url := split_url(url)[1]:
            from qcfuse.cache.mooncake import Mooncake

            self._mooncake = Mooncake(mooncake_url)

    def open(self, name: str) -> Blob | None:
        if blob := self._local.open(name):
            return blob
        with suppress(Unavailable):
            return self._remote(KV_PREFIX + name)
        return None

    def write(self, contents: Mapping[str, Sequence[memoryview]], in_use: Container[str]) -> None:
        try:
            self._local.write(contents, in_use)
        finally:
            with suppress(Unavailable):
                for name, parts in contents.items():
                    self._upload(name, parts)

    def room(self) -> float:
        """There is always room, since what the local disk evicts is still in the shared store."""
        return math.inf

    def touch(self, names: Collection[str]) -> None:
        """Renew these entries, and copy each to whichever side lacks it, so an emptied store refills."""
        self._local.touch(names)

        def keep(client: Any) -> list[bool]:
            pipeline = client.pipeline(False)
            for name in names:
                pipeline.expire(KV_PREFIX + name, self._ttl)
            return pipeline.execute()

        with suppress(Unavailable):
            for name, is_there in zip(names, self._connection.run(keep), strict=True):
                blob = self._local.open(name) if self._local.files.ledger.path(name).exists() else None
                if is_there and not blob:
                    self._download(name)
                elif blob and not is_there and monotonic() > self._full_until:
                    with suppress(OSError):
                        blob.read(0, [data := memoryview(bytearray(blob.size))])
                        self._upload(name, [data])

    def names(self, passage_ids: Collection[str] | None) -> list[str]:
        """List these passages' entries. None lists only local ones, as other replicas use the rest."""
        names = self._local.names(passage_ids)
        with suppress(Unavailable):
            names += self._connection.run(lambda client: entries_of(client, passage_ids or ()))
        return list(dict.fromkeys(names))

    def remove(self, names: Collection[str]) -> None:
        self._delete(names)
        self._local.remove(names)

    def discard(self, name: str, place: str) -> None:
        """Remove only the corrupt copy, since the other one may be valid."""
        self._delete([name]) if place == SHARED else self._local.discard(name, place)

    def time_reads(self, readers: ReaderPool) -> None:
        """Read a little of any entry, so that no request has to find out how fast the shared store is."""
        with suppress(Unavailable):
            key = self._connection.run(lambda client: next(client.scan_iter(f"{KV_PREFIX}*", 1000), None))
            if key and (remote := self._remote(key.decode(errors="replace"))):
                size = min(remote.size, _TIMED_BYTES)
                readers.read(SHARED, size, partial(remote.fetch, 0, size)).result()

    def _delete(self, names: Collection[str]) -> None:
        if names:
            with suppress(Unavailable):
                self._connection.run(lambda client: client.delete(*(KV_PREFIX + name for name in names)))

    def _remote(self, key: str) -> _RemoteBlob | None:
        def fetch(start: int, end: int) -> bytes | memoryview:
            return connection.run(lambda client: fetch_value(client, key, value, start, end))

        connection, mooncake = self._connection, self._mooncake
        if (found := connection.ask(partial(look_up_value, key=key))) is None:
            return None
        if not (head := (value := found).head).startswith(_TICKET):
            return _RemoteBlob(connection, fetch, value.size, head)
        if mooncake is None:
            log.warning("KV entry %s is in Mooncake, which this replica's shared store does not name.", key)
        elif size := mooncake.size(secret := head.removeprefix(_TICKET)):
            fetch_decrypted = partial(mooncake.fetch, secret)
            return _RemoteBlob(connection, fetch_decrypted, size, fetch_decrypted(0, min(size, PART_BYTES)))
        else:  # Mooncake has evicted it. Drop the ticket, so that a replica that has it uploads it again.
            connection.run(lambda client: client.delete(key))
        return None

    def _upload(self, name: str, parts: Sequence[memoryview]) -> None:
        def work(client: Any) -> None:
            try:
                store_value(client, KV_PREFIX + name, value, self._ttl)
            except redis.ResponseError as refusal:  # Only uploads pause. Reads go on.
                self._full_until = monotonic() + _PAUSE_WHEN_FULL_S
                log.warning("The shared store takes no new KV: %s", refusal)

        if monotonic() > self._full_until:
            value = [memoryview(_TICKET + self._mooncake.put(parts))] if self._mooncake else parts
            self._connection.run(work, long_timeout=True)

    def _download(self, name: str) -> None:
        if self._local.files.ledger.writable and (remote := self._remote(KV_PREFIX + name)):
            try:
                TensorFile(name, whole := remote.whole()).verify()
                self._local.write({name: [memoryview(whole.head)]}, ())
            except CorruptEntry as damage:
                log.warning("KV entry %s is damaged in the shared store (%s); removing it.", name, damage)
                self._delete([name])
            except StoreError as error:
                log.warning("KV from the shared store is not kept. %s", error)
