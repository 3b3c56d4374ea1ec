"""An entry's bytes under one key of Redis: a string or, if they are many, a list of parts.

Redis closes the socket on a value beyond its limit, and serves nobody else while it copies a long one.
One key is still evicted, expired and deleted as a whole.
"""

import secrets
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from qcfuse.store.shared.connection import PREFIX

LONGEST_STRING = 10**6
"""Redis's limit cannot be set lower."""
PART_BYTES = (64 << 10) - 64
"""With its header, a part fills a block of Redis's allocator. The first one holds a file's header."""

_PARTS_A_CALL = 128
_DRAFT_S = 60


class Value(NamedTuple):
    size: int
    head: bytes
    in_parts: bool


def look_up(client: Any, key: str) -> Value | None:
    """It asks for both kinds at once, and Redis refuses the wrong one."""
    asked = client.pipeline(False).strlen(key).getrange(key, 0, PART_BYTES - 1).lrange(key, 0, 1)
    size, head, parts = asked.execute(raise_on_error=False)
    if size == 0 or parts == []:
        return None
    if isinstance(size, int) and isinstance(head, bytes):
        return Value(size, head, False)
    if isinstance(parts, list) and len(parts) == 2:
        return Value(int.from_bytes(parts[0][:8], "big"), parts[1], True)
    return Value(0, b"", False)  # It is damaged, as reading it will tell.


def fetch(client: Any, key: str, value: Value, start: int, end: int) -> bytes | memoryview:
    if not value.in_parts:
        return client.getrange(key, start, end - 1)
    first, stop, parts = start // PART_BYTES, -(-end // PART_BYTES), list[bytes]()
    for at in range(first, stop, _PARTS_A_CALL):
        parts += (more := client.lrange(key, 1 + at, min(at + _PARTS_A_CALL, stop)))
        if not more:
            break
    return memoryview(b"".join(parts))[start - first * PART_BYTES : end - first * PART_BYTES]


def store(client: Any, key: str, pieces: Sequence[bytes | memoryview], ttl: int) -> None:
    """Wholly or not at all, unless the key is there."""
    if (size := sum(map(len, pieces))) <= LONGEST_STRING:
        client.set(key, b"".join(pieces), ex=ttl, nx=True)
        return
    if client.exists(key):
        return
    draft, parts = f"{PREFIX}draft:{secrets.token_hex(16)}", _parts(pieces)
    try:
        client.pipeline().rpush(draft, size.to_bytes(8, "big")).expire(draft, _DRAFT_S).execute()
        while some := list(islice(parts, _PARTS_A_CALL)):
            pipeline = client.pipeline(False)
            for part in some:
                pipeline.rpushx(draft, part)
            if not pipeline.expire(draft, _DRAFT_S).execute()[-1]:  # It has been evicted.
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
