"""The LMDB tables of the passage index, as seen within one transaction. docs/reference.md gives their rows.

Besides the passages, they hold three records of removals, none of which has any text:

- The *removal log* lists removed passages, for the processes and workers that hold their KV.
- The *version vector* has each process's last removal for each tenant, on any replica. Every learned passage
  is clear of all of them: it was learned afterwards, or the remover searched it for the removed text.
- A *tombstone* has the time at which a passage was removed. It covers precomputed passages and KV, which no
  other replica can search.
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
from qcfuse.prompt.similarity import TemplateGroup, TemplateMiner, Tokens
from qcfuse.store.database import Transaction
from qcfuse.utils.hashing import digest

TABLES = ("passages", "marks", "owners", "learned", "counters")
ANYWHERE, NOT_FIRST, NOT_LAST = bytes(8), b"\x01" * 8, b"\xff" * 8

ANY_TENANT = bytes(16)

_DOCUMENT, _PRECOMPUTED, _TENANT = b"in a document ", b"precomputed ", b"tenant of "
_SKETCH, ALIKE, _KIND = b"sketch ", b"alike ", b"kind "
_HEAD = struct.Struct(">16s8s8s?8s")


class PassageRecord(NamedTuple):
    passage_id: str
    """The hash of its tenant and text, with which the names of its KV entries start."""
    scope: bytes
    """8 bytes that name its tenant and its tokenizer."""
    namespace: bytes
    """8 bytes that name the tenant and the salt."""
    text: HashedTokens
    learned: bool = False
    place: bytes = ANYWHERE
    """Where among a message's passages it may be fused. Any unknown value means `NOT_FIRST`."""
    used: float = 0.0
    """When it was last found (if learned) or precomputed, in seconds since 1970. 0 means unknown."""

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
    return ((fingerprint ^ salt).to_bytes(8, "big") for fingerprint in text.fingerprints)


class PassageTables:
    """The passage index within one transaction. A passage's `number` is its 8-byte row id."""

    def __init__(self, tables: Transaction) -> None:
        self.tables = tables

    def set_counter(self, name: bytes, value: int) -> None:
        self.tables.put("counters", name, _number(value))

    def counter(self, name: bytes, step: int = 0) -> int:
        """Add `step` to a counter, and return its value."""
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

    def numbers(self, table: str, prefix: bytes, limit: int | None = None) -> list[bytes]:
        """The passage numbers at the ends of the keys that start with `prefix`."""
        return [key[-8:] for key, _ in islice(self.tables.scan(table, prefix), limit)]

    def last_number(self) -> int:
        return self.counter(b"passages")

    def learned_after(self, number: int) -> list[bytes]:
        return [key for key, _ in self.tables.scan("learned", start=_number(number + 1))]

    def is_document(self, number: bytes) -> bool:
        return bool(self.counter(_DOCUMENT + number))

    def precomputed_at(self, number: bytes) -> int:
        """When the passage was last precomputed, in microseconds since 1970."""
        return self.counter(_PRECOMPUTED + number)

    def tenant_of(self, scope: bytes) -> bytes:
        """The key of a scope's tenant, or `ANY_TENANT` if the store has never recorded it."""
        return self.tables.get("counters", _TENANT + scope) or ANY_TENANT

    def scopes_of(self, tenant: bytes) -> set[bytes]:
        return {key[-8:] for key, saved in self.tables.scan("counters", _TENANT) if saved == tenant}

    def set_tenant(self, scope: bytes, tenant: bytes) -> None:
        if tenant not in (ANY_TENANT, self.tenant_of(scope)):
            self.tables.put("counters", _TENANT + scope, tenant)

    def number_of(self, passage_id: str, scope: bytes, namespace: bytes) -> bytes | None:
        return next(iter(self.numbers("owners", bytes.fromhex(passage_id) + scope + namespace)), None)

    def kind_of(self, number: bytes) -> TemplateGroup | None:
        if not (saved := self.tables.get("counters", _KIND + number)):
            return None
        length, *tokens = np.frombuffer(saved, "<i4").tolist()
        return TemplateGroup(tuple(tokens[:length]), tuple(tokens[length:]))

    def set_kind(self, number: bytes, kind: TemplateGroup) -> None:
        saved = np.array([len(kind.template), *kind.template, *kind.template_primer], "<i4")
        self.tables.put("counters", _KIND + number, saved.tobytes())

    def set_sketch(self, number: bytes, hashes: Sequence[int]) -> None:
        if hashes and not self.tables.get("counters", _SKETCH + number):
            self.tables.put("counters", _SKETCH + number, b"".join(map(_number, hashes)))
            for key in self._alike_keys(number):
                self.tables.put("counters", key + number, b"")

    def sharing_a_hash(self, number: bytes, limit: int) -> list[bytes]:
        """For each hash in a passage's sketch, up to `limit` passages of its tenant and salt with it."""
        return [other for key in self._alike_keys(number) for other in self.numbers("counters", key, limit)]

    def _alike_keys(self, number: bytes) -> list[bytes]:
        sketch, record = self.tables.get("counters", _SKETCH + number) or b"", self.get(number)
        return [ALIKE + sketch[i : i + 8] + record.scope + record.namespace for i in range(0, len(sketch), 8)]

    def add(self, record: PassageRecord, *, document: bool = False) -> bytes:
        """Add a passage and return its number. A passage that is there already keeps its number."""
        existing = self.number_of(record.passage_id, record.scope, record.namespace)
        number = existing or _number(self.counter(b"passages", 1))
        if not existing:
            self.tables.put("passages", number, record.row())
            for table, key in self._keys(record):
                self.tables.put(table, key + number, b"")
            if record.learned:
                self.touch([number], record.used)
            self.counter(b"learned tokens", record.learned * len(record.text.tokens))
        if document:
            self.set_counter(_DOCUMENT + number, 1)
        elif not record.learned:
            self.set_counter(_PRECOMPUTED + number, round(1e6 * record.used))
        return number

    def remove_passages(self, passage_ids: Iterable[str], *, documents: bool = False) -> None:
        """Remove these passages. Those that are in a document stay, unless `documents` is set."""
        for number in [number for passage_id in passage_ids for number in self.numbers_of(passage_id)]:
            if documents or not self.is_document(number):
                self.remove(number)

    def remove(self, number: bytes) -> str:
        record = self.get(number)
        for table, key in [
            ("passages", b""),
            ("counters", _DOCUMENT),
            ("counters", _PRECOMPUTED),
            *(("counters", key) for key in (_KIND, _SKETCH, *self._alike_keys(number))),
            *self._keys(record),
        ]:
            self.tables.delete(table, key + number)
        self.counter(b"learned tokens", -record.learned * len(record.text.tokens))
        return record.passage_id

    @staticmethod
    def _keys(record: PassageRecord) -> Iterator[tuple[str, bytes]]:
        yield "owners", bytes.fromhex(record.passage_id) + record.scope + record.namespace
        yield from (("marks", key + record.namespace) for key in fingerprint_keys(record.scope, record.text))
        if record.learned:
            yield "learned", b""


# Grouping the passages of a tenant and salt by template as they arrive. The work for each is bounded.

_PASSAGES_PER_HASH = 16
_MAX_COMPARED = 12
_MIN_VOTES = 2


def _tokens(rows: PassageTables, number: bytes) -> Tokens:
    return tuple(rows.get(number).text.tokens.tolist())


def _neighbours(rows: PassageTables, number: bytes) -> list[bytes]:
    """The passages whose sketches overlap this one's, the most similar first."""
    votes = Counter(rows.sharing_a_hash(number, _PASSAGES_PER_HASH))
    del votes[number]
    return [other for other, count in votes.most_common(_MAX_COMPARED) if count >= _MIN_VOTES]


def group_by_template(
    rows: PassageTables, numbers: Sequence[bytes], templates: TemplateMiner
) -> list[PassageRecord]:
    """Give these passages a template if they have none. Returns the earlier ones that gain one too."""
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


# The removal log.

MAX_LOGGED = 100_000

_LOG_ENTRY, _LOG_END, _LOG_NAME = b"removed owner", b"removed owners", b"name of the log"


class RemovalLog(NamedTuple):
    """What the removal log holds after some position."""

    log: str = ""
    """The log's random name, which tells it from other stores' logs. Empty until something is removed."""
    end: int = 0
    passage_ids: Collection[str] = ()
    """The removed passages, except those that have been added again."""
    complete: bool = True
    """False if the log no longer reaches back that far."""


def _log_key(position: int) -> bytes:
    return _LOG_ENTRY + position.to_bytes(8, "big")


def log_removed(rows: PassageTables, passage_ids: Collection[str]) -> None:
    if passage_ids and not rows.counter(_LOG_NAME):
        rows.set_counter(_LOG_NAME, secrets.randbits(64))
    start = rows.counter(_LOG_END, len(passage_ids)) - len(passage_ids)
    for position, passage_id in enumerate(passage_ids, start):
        rows.tables.put("counters", _log_key(position), bytes.fromhex(passage_id))
        if position >= MAX_LOGGED:
            rows.tables.delete("counters", _log_key(position - MAX_LOGGED))


def read_removal_log(rows: PassageTables, position: int | None) -> RemovalLog:
    """Read the removal log from `position` on. None asks only where the log ends."""
    name, end = rows.counter(_LOG_NAME), rows.counter(_LOG_END)
    start = end if position is None else position
    saved = (rows.tables.get("counters", _log_key(i)) for i in range(max(start, end - MAX_LOGGED), end))
    passage_ids = {raw_id.hex() for raw_id in saved if raw_id and not rows.numbers_of(raw_id.hex())}
    return RemovalLog(f"{name:016x}" if name else "", end, passage_ids, end - start <= MAX_LOGGED)


# Cache epochs, the version vector and tombstones.

MAX_TOMBSTONES = 100_000

VersionVector = dict[bytes, int]
"""The time of the last removal, keyed by a tenant's key followed by the name of a process."""
Tombstones = dict[str, int]
"""The time of removal by passage id, in microseconds since 1970."""

_EPOCH, _VECTOR, _CHECKSUM = b"forgettings", b"last forgetting ", b"checksum of forgettings"
_TOMBSTONE, _REMOVED_AT, _TOMBSTONES_END = b"tombstone ", b"removed at ", b"tombstones"
_TENANT_BYTES = len(ANY_TENANT)


def tenant_key(tenant: str | None) -> bytes:
    return ANY_TENANT if tenant is None else bytes.fromhex(digest(tenant))


def covers_tenant(tenants: Collection[bytes], tenant: bytes) -> bool:
    """Whether a removal for any of `tenants` may have been of `tenant`'s text."""
    return bool(tenants) and (tenant == ANY_TENANT or ANY_TENANT in tenants or tenant in tenants)


def removal_count(rows: PassageTables, tenant: str) -> int:
    """How many removals have covered this tenant, which determines its cache epoch."""
    return rows.counter(_EPOCH) + rows.counter(_EPOCH + tenant_key(tenant))


def begin_epoch(rows: PassageTables, tenant: bytes) -> None:
    rows.counter(_EPOCH + (b"" if tenant == ANY_TENANT else tenant), 1)


def version_vector(rows: PassageTables) -> VersionVector:
    saved = rows.tables.scan("counters", _VECTOR)
    return {key.removeprefix(_VECTOR): int.from_bytes(value, "big") for key, value in saved}


def checksum_of(entries: Mapping[bytes, int]) -> int:
    hashes = (
        xxhash.xxh3_64_intdigest(key + when.to_bytes(8, "big")) for key, when in entries.items() if when
    )
    return reduce(xor, hashes, 0)


def vector_checksum(rows: PassageTables) -> int:
    """The checksum of this store's version vector."""
    return rows.counter(_CHECKSUM)


def newer_entries(entries: VersionVector, other: VersionVector) -> VersionVector:
    """The entries of a version vector that are later than those of `other`."""
    return {key: when for key, when in entries.items() if when > other.get(key, 0)}


def tenants_of(entries: VersionVector) -> set[bytes]:
    return {key[:_TENANT_BYTES] for key in entries}


def advance_vector(rows: PassageTables, entries: VersionVector) -> None:
    before = {key: rows.counter(_VECTOR + key) for key in entries}
    for key, when in entries.items():
        rows.set_counter(_VECTOR + key, when)
    rows.set_counter(_CHECKSUM, vector_checksum(rows) ^ checksum_of(before) ^ checksum_of(entries))


def record_shared_removal(
    rows: PassageTables, tenant: bytes, process: bytes, passage_ids: Collection[str]
) -> None:
    """Record a local removal for the replicas, as later than any known one, whatever the clock says."""
    now = time.time_ns() // 1000
    advance_vector(rows, {tenant + process: max(now, rows.counter(_VECTOR + tenant + process) + 1)})
    add_tombstones(
        rows, {passage_id: max(now, removed_at(rows, passage_id) + 1) for passage_id in passage_ids}
    )


def removed_at(rows: PassageTables, passage_id: str) -> int:
    return rows.counter(_REMOVED_AT + bytes.fromhex(passage_id))


def tombstones_end(rows: PassageTables) -> int:
    return rows.counter(_TOMBSTONES_END)


def tombstones(rows: PassageTables, since: int) -> Tombstones:
    saved = rows.tables.scan("counters", _TOMBSTONE, since.to_bytes(8, "big"))
    return {value[:-8].hex(): int.from_bytes(value[-8:], "big") for _, value in saved}


def add_tombstones(rows: PassageTables, new: Tombstones) -> None:
    def key(position: int) -> bytes:
        return _TOMBSTONE + position.to_bytes(8, "big")

    start = rows.counter(_TOMBSTONES_END, len(new)) - len(new)
    for position, (passage_id, when) in enumerate(new.items(), start):
        rows.tables.put("counters", key(position), bytes.fromhex(passage_id) + when.to_bytes(8, "big"))
        rows.set_counter(_REMOVED_AT + bytes.fromhex(passage_id), when)
        if position >= MAX_TOMBSTONES and (
            old := rows.tables.get("counters", key(position - MAX_TOMBSTONES))
        ):
            rows.tables.delete("counters", key(position - MAX_TOMBSTONES))
            if rows.tables.get("counters", _REMOVED_AT + old[:-8]) == old[-8:]:
                rows.tables.delete("counters", _REMOVED_AT + old[:-8])
