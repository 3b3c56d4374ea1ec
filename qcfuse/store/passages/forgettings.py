"""What a store knows of every forgetting on any replica. It has no text.

A *version vector* has the last forgetting of each tenant by each process. Every learned passage in the index
is clear of all of them: it was learned afterwards, or whoever forgot had looked into it. A *tombstone* gives
the time at which an owner was removed, for precomputed passages and KV, which no other replica can look into.
"""

import time
from collections.abc import Collection, Mapping
from functools import reduce
from operator import xor

import xxhash

from qcfuse.hashing import digest
from qcfuse.store.passages.rows import ANY_TENANT, Rows

MOST_TOMBSTONES = 100_000

Vector = dict[bytes, int]
"""By a tenant's key and the name of a process."""
Tombstones = dict[str, int]
"""By owner, in microseconds since 1970."""

_ERA, _VECTOR, _CHECKSUM = b"forgettings", b"last forgetting ", b"checksum of forgettings"
_TOMBSTONE, _TIME, _END = b"tombstone ", b"removed at ", b"tombstones"
_TENANT_BYTES = len(ANY_TENANT)


def tenant_key(tenant: str | None) -> bytes:
    return ANY_TENANT if tenant is None else bytes.fromhex(digest(tenant))


def concerns(tenants: Collection[bytes], tenant: bytes) -> bool:
    """Whether the forgettings of these tenants may have been of that one's text."""
    return bool(tenants) and (tenant == ANY_TENANT or ANY_TENANT in tenants or tenant in tenants)


def count(rows: Rows, tenant: str) -> int:
    return rows.counter(_ERA) + rows.counter(_ERA + tenant_key(tenant))


def begin_era(rows: Rows, tenant: bytes) -> None:
    rows.counter(_ERA + (b"" if tenant == ANY_TENANT else tenant), 1)


def vector(rows: Rows) -> Vector:
    saved = rows.tables.scan("counters", _VECTOR)
    return {key.removeprefix(_VECTOR): int.from_bytes(value, "big") for key, value in saved}


def checksum_of(entries: Mapping[bytes, int]) -> int:
    hashes = (xxhash.xxh3_64_intdigest(key + at.to_bytes(8, "big")) for key, at in entries.items() if at)
    return reduce(xor, hashes, 0)


def checksum(rows: Rows) -> int:
    """Of the vector."""
    return rows.counter(_CHECKSUM)


def beyond(ours: Vector, theirs: Vector) -> Vector:
    return {key: at for key, at in ours.items() if at > theirs.get(key, 0)}


def tenants_of(entries: Vector) -> set[bytes]:
    return {key[:_TENANT_BYTES] for key in entries}


def advance(rows: Rows, entries: Vector) -> None:
    before = {key: rows.counter(_VECTOR + key) for key in entries}
    for key, at in entries.items():
        rows.set_counter(_VECTOR + key, at)
    rows.set_counter(_CHECKSUM, checksum(rows) ^ checksum_of(before) ^ checksum_of(entries))


def record(rows: Rows, tenant: bytes, process: bytes, owners: Collection[str]) -> None:
    """A forgetting here. It is later than all that the store knows of, even if the clock says otherwise."""
    now = time.time_ns() // 1000
    advance(rows, {tenant + process: max(now, rows.counter(_VECTOR + tenant + process) + 1)})
    add_tombstones(rows, {owner: max(now, removed_at(rows, owner) + 1) for owner in owners})


def removed_at(rows: Rows, owner: str) -> int:
    return rows.counter(_TIME + bytes.fromhex(owner))


def tombstones_end(rows: Rows) -> int:
    return rows.counter(_END)


def tombstones(rows: Rows, since: int) -> Tombstones:
    saved = rows.tables.scan("counters", _TOMBSTONE, since.to_bytes(8, "big"))
    return {value[:-8].hex(): int.from_bytes(value[-8:], "big") for _, value in saved}


def add_tombstones(rows: Rows, new: Tombstones) -> None:
    def key(position: int) -> bytes:
        return _TOMBSTONE + position.to_bytes(8, "big")

    for position, (owner, at) in enumerate(new.items(), rows.counter(_END, len(new)) - len(new)):
        rows.tables.put("counters", key(position), bytes.fromhex(owner) + at.to_bytes(8, "big"))
        rows.set_counter(_TIME + bytes.fromhex(owner), at)
        if position >= MOST_TOMBSTONES and (
            old := rows.tables.get("counters", key(position - MOST_TOMBSTONES))
        ):
            rows.tables.delete("counters", key(position - MOST_TOMBSTONES))
            if rows.tables.get("counters", _TIME + old[:-8]) == old[-8:]:
                rows.tables.delete("counters", _TIME + old[:-8])
