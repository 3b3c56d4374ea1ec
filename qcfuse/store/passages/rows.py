"""The rows of the index of passages. docs/store.md gives the tables."""

import struct
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from qcfuse.prompt.matching import Text
from qcfuse.store.db.transaction import Transaction

TABLES = ("passages", "marks", "owners", "learned", "counters")
ANYWHERE, NOT_FIRST, NOT_LAST = bytes(8), b"\x01" * 8, b"\xff" * 8

ANY_TENANT = bytes(16)

_DOCUMENT, _PRECOMPUTED, _TENANT = b"in a document ", b"precomputed ", b"tenant of "
_HEAD = struct.Struct(">16s8s8s?8s")


class Known(NamedTuple):
    owner: str
    """Names its KV entries."""
    scope: bytes
    """8 bytes that name its tenant and its tokenizer."""
    namespace: bytes
    """8 bytes that name the tenant and the salt."""
    text: Text
    learned: bool = False
    place: bytes = ANYWHERE
    """Where among a message's passages it may be fused. A value that has no name means `NOT_FIRST`."""
    used: float = 0.0
    """When it was last found, if it was learned, or else precomputed. In seconds since 1970, or 0."""

    def row(self) -> bytes:
        head = _HEAD.pack(bytes.fromhex(self.owner), self.scope, self.namespace, self.learned, self.place)
        return head + self.text.tokens.astype("<i4").tobytes()

    @classmethod
    def of_row(cls, saved: bytes, used: float) -> "Known":
        owner, scope, namespace, learned, place = _HEAD.unpack_from(saved)
        text = Text(np.frombuffer(saved, "<i4", offset=_HEAD.size))
        return cls(owner.hex(), scope, namespace, text, learned, place, used)


def _number(value: int) -> bytes:
    return value.to_bytes(8, "big")


def _seconds(saved: bytes | None) -> float:
    return int.from_bytes(saved or b"", "big") / 1000


def mark_keys(scope: bytes, text: Text) -> Iterator[bytes]:
    salt = int.from_bytes(scope, "big")
    return ((mark ^ salt).to_bytes(8, "big") for mark in text.marks)


class Rows:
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

    def get(self, number: bytes) -> Known:
        saved = self.tables.get("passages", number) or b""
        return Known.of_row(saved, _seconds(self.tables.get("learned", number)))

    def uses(self) -> dict[bytes, float]:
        """When each learned passage was last found."""
        return {number: _seconds(saved) for number, saved in self.tables.scan("learned")}

    def touch(self, numbers: Iterable[bytes], now: float) -> None:
        for number in numbers:
            self.tables.put("learned", number, _number(round(1000 * now)))

    def owned_by(self, owner: str) -> list[bytes]:
        return self.numbers("owners", bytes.fromhex(owner))

    def numbers(self, table: str, prefix: bytes, most: int | None = None) -> list[bytes]:
        """Every key but those of `counters` ends with a passage's number."""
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

    def add(self, known: Known, *, document: bool = False) -> None:
        """One that is there already keeps its number."""
        there = self.numbers("owners", bytes.fromhex(known.owner) + known.scope + known.namespace)
        number = there[0] if there else _number(self.counter(b"passages", 1))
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

    def remove_owners(self, owners: Iterable[str], *, documents: bool = False) -> None:
        """A passage that is in a document stays, unless the `documents` have let it go."""
        for number in [number for owner in owners for number in self.owned_by(owner)]:
            if documents or not self.is_document(number):
                self.remove(number)

    def remove(self, number: bytes) -> str:
        known = self.get(number)
        for table, key in [
            ("passages", b""),
            ("counters", _DOCUMENT),
            ("counters", _PRECOMPUTED),
            *self._keys(known),
        ]:
            self.tables.delete(table, key + number)
        self.counter(b"learned tokens", -known.learned * len(known.text.tokens))
        return known.owner

    @staticmethod
    def _keys(known: Known) -> Iterator[tuple[str, bytes]]:
        yield "owners", bytes.fromhex(known.owner) + known.scope + known.namespace
        yield from (("marks", key + known.namespace) for key in mark_keys(known.scope, known.text))
        if known.learned:
            yield "learned", b""
