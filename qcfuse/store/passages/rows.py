"""The rows of the index of passages. docs/store.md gives the tables."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from qcfuse.prompt.matching import Text
from qcfuse.prompt.templates import Kind
from qcfuse.store.db.transaction import Transaction

TABLES = ("passages", "marks", "owners", "learned", "counters")
ANYWHERE, NOT_FIRST, NOT_LAST = bytes(8), b"\x01" * 8, b"\xff" * 8

ANY_TENANT = bytes(16)

_DOCUMENT, _PRECOMPUTED, _TENANT = b"in a document ", b"precomputed ", b"tenant of "
_SKETCH, ALIKE, _KIND = b"sketch ", b"alike ", b"kind "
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

    def number_of(self, owner: str, scope: bytes, namespace: bytes) -> bytes | None:
        return next(iter(self.numbers("owners", bytes.fromhex(owner) + scope + namespace)), None)

    def kind_of(self, number: bytes) -> Kind | None:
        if not (saved := self.tables.get("counters", _KIND + number)):
            return None
        length, *tokens = np.frombuffer(saved, "<i4").tolist()
        return Kind(tuple(tokens[:length]), tuple(tokens[length:]))

    def set_kind(self, number: bytes, kind: Kind) -> None:
        saved = np.array([len(kind.template), *kind.template, *kind.company], "<i4")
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

    def add(self, known: Known, *, document: bool = False) -> bytes:
        """Returns its number, which one that is there already keeps."""
        there = self.number_of(known.owner, known.scope, known.namespace)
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
            *(("counters", key) for key in (_KIND, _SKETCH, *self._alike_keys(number))),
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
