"""What a store knows of every forgetting on any replica. It has no text.

A *version vector* has the last forgetting of each tenant by each process. Every learned passage in the index
is clear of all of them: it was learned afterwards, or whoever forgot had looked into it. A *tombstone* gives
the time at which an owner was removed, for precomputed passages and KV, which no other replica can look into.
"""

import secrets
import struct
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice
from operator import xor
from typing import NamedTuple

import numpy as np
import xxhash

from qcfuse.prompt.matching import HashedTokens
from qcfuse.prompt.similarity import Kind, Templates, Tokens
from qcfuse.store.database import Transaction
from qcfuse.utils.hashing import digest

# The rows of the index of passages. docs/store.md gives the tables.

TABLES = ("passages", "marks", "owners", "learned", "counters")
ANYWHERE, NOT_FIRST, NOT_LAST = bytes(8), b"\x01" * 8, b"\xff" * 8

ANY_TENANT = bytes(16)

_DOCUMENT, _PRECOMPUTED, _TENANT = b"in a document ", b"precomputed ", b"tenant of "
_SKETCH, ALIKE, _KIND = b"sketch ", b"alike ", b"kind "
_HEAD = struct.Struct(">16s8s8s?8s")


class PassageRecord(NamedTuple):
    passage_id: str
    """Names its KV entries."""
    scope: bytes
    """8 bytes that name its tenant and its tokenizer."""
    namespace: bytes
    """8 bytes that name the tenant and the salt."""
    text: HashedTokens
    learned: bool = False
    place: bytes = ANYWHERE
    """Where among a message's passages it may be fused. A value that has no name means `NOT_FIRST`."""
    used: float = 0.0
    """When it was last found, if it was learned, or else precomputed. In seconds since 1970, or 0."""

    def row(self) -> bytes:
        head = _HEAD.pack(
            bytes.fromhex(self.passage_id), self.scope, self.namespace, self.learned, self.place
        )
        return head + self.text.tokens.astype("<i4").tobytes()

    @classmethod
    def of_row(cls, saved: bytes, used: float) -> "PassageRecord":
        passage_id, scope, namespace, learned, place = _HEAD.unpack_from(saved)
        text = HashedTokens(np.frombuffer(saved, "<i4", offset=_HEAD.size))
        return cls(passage_id.hex(), scope, namespace, text, learned, place, used)


def _number(value: int) -> bytes:
    return value.to_bytes(8, "big")


def _seconds(saved: bytes | None) -> float:
    return int.from_bytes(saved or b"", "big") / 1000


def fingerprint_keys(scope: bytes, text: HashedTokens) -> Iterator[bytes]:
    salt = int.from_bytes(scope, "big")
    return ((mark ^ salt).to_bytes(8, "big") for mark in text.fingerprints)


class PassageTables:
    """The index within one transaction."""

    def __init__(self, tables: Transaction) -> None:
        self.tables = tables

    def set_counter(self, name: bytes, value: int) -> None:
        self.tables.put("counters", name, _number(value))

    def counter(self, name: bytes, step: int = 0) -> int:
        value = int.from_bytes(self.tables.get("counters", name) or b"", "big") + step
        if step:
            self.set_counter(name, value)
        return value

    def get(self, number: bytes) -> PassageRecord:
        saved = self.tables.get("passages", number) or b""
        return PassageRecord.of_row(saved, _seconds(self.tables.get("learned", number)))

    def uses(self) -> dict[bytes, float]:
        """When each learned passage was last found."""
        return {number: _seconds(saved) for number, saved in self.tables.scan("learned")}

    def touch(self, numbers: Iterable[bytes], now: float) -> None:
        for number in numbers:
            self.tables.put("learned", number, _number(round(1000 * now)))

    def numbers_of(self, passage_id: str) -> list[bytes]:
        return self.numbers("owners", bytes.fromhex(passage_id))

    def numbers(self, table: str, prefix: bytes, most: int | None = None) -> list[bytes]:
        """Of keys that end with a passage's number."""
        return [key[-8:] for key, _ in islice(self.tables.scan(table, prefix), most)]

    def last_number(self) -> int:
        return self.counter(b"passages")

    def learned_after(self, number: int) -> list[bytes]:
        return [key for key, _ in self.tables.scan("learned", start=_number(number + 1))]

    def is_document(self, number: bytes) -> bool:
        return bool(self.counter(_DOCUMENT + number))

    def precomputed_at(self, number: bytes) -> int:
        """In microseconds since 1970."""
        return self.counter(_PRECOMPUTED + number)

    def tenant_of(self, scope: bytes) -> bytes:
        """Its key. A store that has never noted it takes the scope for any tenant's."""
        return self.tables.get("counters", _TENANT + scope) or ANY_TENANT

    def scopes_of(self, tenant: bytes) -> set[bytes]:
        return {key[-8:] for key, own in self.tables.scan("counters", _TENANT) if own == tenant}

    def set_tenant(self, scope: bytes, tenant: bytes) -> None:
        if tenant not in (ANY_TENANT, self.tenant_of(scope)):
            self.tables.put("counters", _TENANT + scope, tenant)

    def number_of(self, passage_id: str, scope: bytes, namespace: bytes) -> bytes | None:
        return next(iter(self.numbers("owners", bytes.fromhex(passage_id) + scope + namespace)), None)

    def kind_of(self, number: bytes) -> Kind | None:
        if not (saved := self.tables.get("counters", _KIND + number)):
            return None
        length, *tokens = np.frombuffer(saved, "<i4").tolist()
        return Kind(tuple(tokens[:length]), tuple(tokens[length:]))

    def set_kind(self, number: bytes, kind: Kind) -> None:
        saved = np.array([len(kind.template), *kind.template, *kind.template_primer], "<i4")
        self.tables.put("counters", _KIND + number, saved.tobytes())

    def set_sketch(self, number: bytes, hashes: Sequence[int]) -> None:
        if hashes and not self.tables.get("counters", _SKETCH + number):
            self.tables.put("counters", _SKETCH + number, b"".join(map(_number, hashes)))
            for key in self._alike_keys(number):
                self.tables.put("counters", key + number, b"")

    def sharing_a_hash(self, number: bytes, most: int) -> list[bytes]:
        """For each hash in a passage's sketch, at `most` so many of its tenant and salt that have it."""
        return [other for key in self._alike_keys(number) for other in self.numbers("counters", key, most)]

    def _alike_keys(self, number: bytes) -> list[bytes]:
        sketch, known = self.tables.get("counters", _SKETCH + number) or b"", self.get(number)
        return [
            ALIKE + sketch[at : at + 8] + known.scope + known.namespace for at in range(0, len(sketch), 8)
        ]

    def add(self, known: PassageRecord, *, document: bool = False) -> bytes:
        """Returns its number, which one that is there already keeps."""
        there = self.number_of(known.passage_id, known.scope, known.namespace)
        number = there or _number(self.counter(b"passages", 1))
        if not there:
            self.tables.put("passages", number, known.row())
            for table, key in self._keys(known):
                self.tables.put(table, key + number, b"")
            if known.learned:
                self.touch([number], known.used)
            self.counter(b"learned tokens", known.learned * len(known.text.tokens))
        if document:
            self.set_counter(_DOCUMENT + number, 1)
        elif not known.learned:
            self.set_counter(_PRECOMPUTED + number, round(1e6 * known.used))
        return number

    def remove_passages(self, passage_ids: Iterable[str], *, documents: bool = False) -> None:
        """A passage that is in a document stays, unless the `documents` have let it go."""
        for number in [number for passage_id in passage_ids for number in self.numbers_of(passage_id)]:
            if documents or not self.is_document(number):
                self.remove(number)

    def remove(self, number: bytes) -> str:
        known = self.get(number)
        for table, key in [
            ("passages", b""),
            ("counters", _DOCUMENT),
            ("counters", _PRECOMPUTED),
            *(("counters", key) for key in (_KIND, _SKETCH, *self._alike_keys(number))),
            *self._keys(known),
        ]:
            self.tables.delete(table, key + number)
        self.counter(b"learned tokens", -known.learned * len(known.text.tokens))
        return known.passage_id

    @staticmethod
    def _keys(known: PassageRecord) -> Iterator[tuple[str, bytes]]:
        yield "owners", bytes.fromhex(known.passage_id) + known.scope + known.namespace
        yield from (("marks", key + known.namespace) for key in fingerprint_keys(known.scope, known.text))
        if known.learned:
            yield "learned", b""


# Sorting the passages of a tenant and salt into kinds as they arrive. The work for each is bounded.

_PASSAGES_A_HASH = 16
_MAX_COMPARED = 12
_MIN_VOTES = 2


def _tokens(rows: PassageTables, number: bytes) -> Tokens:
    return tuple(rows.get(number).text.tokens.tolist())


def _neighbours(rows: PassageTables, number: bytes) -> list[bytes]:
    """The most alike first."""
    votes = Counter(rows.sharing_a_hash(number, _PASSAGES_A_HASH))
    del votes[number]
    return [other for other, count in votes.most_common(_MAX_COMPARED) if count >= _MIN_VOTES]


def sort_into_kinds(
    rows: PassageTables, numbers: Sequence[bytes], templates: Templates
) -> list[PassageRecord]:
    """Returns the earlier passages that gain a kind along with these. A passage that has one keeps it."""
    gained: list[bytes] = []
    for number in numbers:
        rows.set_sketch(number, templates.sketch(_tokens(rows, number)))
    for number in numbers:
        if rows.kind_of(number) or not (near := _neighbours(rows, number)):
            continue
        tokens, kinds = _tokens(rows, number), {other: rows.kind_of(other) for other in near}
        fitting = (kind for kind in kinds.values() if kind and templates.fits(kind.template, tokens))
        if kind := next(fitting, None) or templates.kind_of(tokens, (_tokens(rows, n) for n in near)):
            for other in (number, *(other for other in near if not kinds[other])):
                if templates.fits(kind.template, _tokens(rows, other)):
                    rows.set_kind(other, kind)
                    gained.append(other)
    return [rows.get(number) for number in gained if number not in numbers]


# A log of the removed passages, for the processes and workers that hold their KV. It has no text.

MAX_LOGGED = 100_000

_ENTRY, _END, _NAME = b"removed owner", b"removed owners", b"name of the log"


class Removed(NamedTuple):
    """What the log holds after some position."""

    log: str = ""
    """Tells it from the logs of other stores. Empty until something is removed."""
    end: int = 0
    passage_ids: Collection[str] = ()
    """Without those that have been added again."""
    complete: bool = True
    """False if the log no longer reaches back that far."""


def _key(position: int) -> bytes:
    return _ENTRY + position.to_bytes(8, "big")


def log_removed(rows: PassageTables, passage_ids: Collection[str]) -> None:
    if passage_ids and not rows.counter(_NAME):
        rows.set_counter(_NAME, secrets.randbits(64))
    for position, passage_id in enumerate(
        passage_ids, rows.counter(_END, len(passage_ids)) - len(passage_ids)
    ):
        rows.tables.put("counters", _key(position), bytes.fromhex(passage_id))
        if position >= MAX_LOGGED:
            rows.tables.delete("counters", _key(position - MAX_LOGGED))


def since(rows: PassageTables, position: int | None) -> Removed:
    """None asks only where the log ends."""
    name, end = rows.counter(_NAME), rows.counter(_END)
    start = end if position is None else position
    saved = (rows.tables.get("counters", _key(at)) for at in range(max(start, end - MAX_LOGGED), end))
    passage_ids = {
        passage_id.hex() for passage_id in saved if passage_id and not rows.numbers_of(passage_id.hex())
    }
    return Removed(f"{name:016x}" if name else "", end, passage_ids, end - start <= MAX_LOGGED)


# What a store knows of every forgetting on any replica. It has no text.
#
# A *version vector* has the last forgetting of each tenant by each process. Every learned passage in the index
# is clear of all of them: it was learned afterwards, or whoever forgot had looked into it. A *tombstone* gives
# the time at which an owner was removed, for precomputed passages and KV, which no other replica can look into.

MAX_TOMBSTONES = 100_000

Vector = dict[bytes, int]
"""By a tenant's key and the name of a process."""
Tombstones = dict[str, int]
"""By owner, in microseconds since 1970."""

_EPOCH, _VECTOR, _CHECKSUM = b"forgettings", b"last forgetting ", b"checksum of forgettings"
_TOMBSTONE, _TIME, _TOMBSTONES_END = b"tombstone ", b"removed at ", b"tombstones"
_TENANT_BYTES = len(ANY_TENANT)


def tenant_key(tenant: str | None) -> bytes:
    return ANY_TENANT if tenant is None else bytes.fromhex(digest(tenant))


def concerns(tenants: Collection[bytes], tenant: bytes) -> bool:
    """Whether the forgettings of these tenants may have been of that one's text."""
    return bool(tenants) and (tenant == ANY_TENANT or ANY_TENANT in tenants or tenant in tenants)


def count(rows: PassageTables, tenant: str) -> int:
    return rows.counter(_EPOCH) + rows.counter(_EPOCH + tenant_key(tenant))


def begin_epoch(rows: PassageTables, tenant: bytes) -> None:
    rows.counter(_EPOCH + (b"" if tenant == ANY_TENANT else tenant), 1)


def vector(rows: PassageTables) -> Vector:
    saved = rows.tables.scan("counters", _VECTOR)
    return {key.removeprefix(_VECTOR): int.from_bytes(value, "big") for key, value in saved}


def checksum_of(entries: Mapping[bytes, int]) -> int:
    hashes = (xxhash.xxh3_64_intdigest(key + at.to_bytes(8, "big")) for key, at in entries.items() if at)
    return reduce(xor, hashes, 0)


def checksum(rows: PassageTables) -> int:
    """Of the vector."""
    return rows.counter(_CHECKSUM)


def beyond(ours: Vector, theirs: Vector) -> Vector:
    return {key: at for key, at in ours.items() if at > theirs.get(key, 0)}


def tenants_of(entries: Vector) -> set[bytes]:
    return {key[:_TENANT_BYTES] for key in entries}


def advance(rows: PassageTables, entries: Vector) -> None:
    before = {key: rows.counter(_VECTOR + key) for key in entries}
    for key, at in entries.items():
        rows.set_counter(_VECTOR + key, at)
    rows.set_counter(_CHECKSUM, checksum(rows) ^ checksum_of(before) ^ checksum_of(entries))


def record_shared_removal(
    rows: PassageTables, tenant: bytes, process: bytes, passage_ids: Collection[str]
) -> None:
    """A forgetting here. It is later than all that the store knows of, even if the clock says otherwise."""
    now = time.time_ns() // 1000
    advance(rows, {tenant + process: max(now, rows.counter(_VECTOR + tenant + process) + 1)})
    add_tombstones(
        rows, {passage_id: max(now, removed_at(rows, passage_id) + 1) for passage_id in passage_ids}
    )


def removed_at(rows: PassageTables, passage_id: str) -> int:
    return rows.counter(_TIME + bytes.fromhex(passage_id))


def tombstones_end(rows: PassageTables) -> int:
    return rows.counter(_TOMBSTONES_END)


def tombstones(rows: PassageTables, since: int) -> Tombstones:
    saved = rows.tables.scan("counters", _TOMBSTONE, since.to_bytes(8, "big"))
    return {value[:-8].hex(): int.from_bytes(value[-8:], "big") for _, value in saved}


def add_tombstones(rows: PassageTables, new: Tombstones) -> None:
    def key(position: int) -> bytes:
        return _TOMBSTONE + position.to_bytes(8, "big")

    for position, (passage_id, at) in enumerate(
        new.items(), rows.counter(_TOMBSTONES_END, len(new)) - len(new)
    ):
        rows.tables.put("counters", key(position), bytes.fromhex(passage_id) + at.to_bytes(8, "big"))
        rows.set_counter(_TIME + bytes.fromhex(passage_id), at)
        if position >= MAX_TOMBSTONES and (
            old := rows.tables.get("counters", key(position - MAX_TOMBSTONES))
        ):
            rows.tables.delete("counters", key(position - MAX_TOMBSTONES))
            if rows.tables.get("counters", _TIME + old[:-8]) == old[-8:]:
                rows.tables.delete("counters", _TIME + old[:-8])
