"""The tokens of every passage that can be found, by their marks. docs/store.md gives the tables."""

import logging
import struct
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from qcfuse.store.db.database import Database
from qcfuse.store.db.environment import DATA
from qcfuse.store.db.transaction import DamagedDatabase, Transaction
from qcfuse.store.passages.matching import GRAM, LEAST_SHARED, Text

log = logging.getLogger(__name__)
T = TypeVar("T")

MOST_LEARNED_TOKENS = 10**7
ANYWHERE, NOT_FIRST, NOT_LAST = bytes(8), b"\x01" * 8, b"\xff" * 8

_TABLES = ("passages", "marks", "owners", "learned", "counters")
_HEAD = struct.Struct(">16s8s8s?8s")
_PASSAGES_A_MARK = 4
_MARKS_A_CANDIDATE = 2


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


def _number(value: int) -> bytes:
    return value.to_bytes(8, "big")


def _mark_keys(scope: bytes, text: Text) -> Iterator[bytes]:
    salt = int.from_bytes(scope, "big")
    return (_number(mark ^ salt) for mark in text.marks)


class _Rows:
    """The index within one transaction."""

    def __init__(self, tables: Transaction) -> None:
        self.tables = tables

    def counter(self, name: bytes, step: int = 0) -> int:
        value = int.from_bytes(self.tables.get("counters", name) or b"", "big") + step
        if step:
            self.tables.put("counters", name, _number(value))
        return value

    def get(self, number: bytes) -> Known:
        saved = self.tables.get("passages", number) or b""
        owner, scope, namespace, learned, place = _HEAD.unpack_from(saved)
        text = Text(np.frombuffer(saved, "<i4", offset=_HEAD.size))
        return Known(owner.hex(), scope, namespace, text, learned, place)

    def numbers(self, table: str, prefix: bytes, most: int | None = None) -> list[bytes]:
        """Every key but those of `counters` ends with a passage's number."""
        return [key[-8:] for key, _ in islice(self.tables.scan(table, prefix), most)]

    def add(self, known: Known) -> None:
        if not self.numbers("owners", bytes.fromhex(known.owner) + known.scope + known.namespace):
            number = _number(self.counter(b"passages", 1))
            head = _HEAD.pack(
                bytes.fromhex(known.owner), known.scope, known.namespace, known.learned, known.place
            )
            self.tables.put("passages", number, head + known.text.tokens.astype("<i4").tobytes())
            for table, key in self._keys(known):
                self.tables.put(table, key + number, b"")
            self.counter(b"learned tokens", known.learned * len(known.text.tokens))

    def remove(self, number: bytes) -> str:
        known = self.get(number)
        for table, key in [("passages", b""), *self._keys(known)]:
            self.tables.delete(table, key + number)
        self.counter(b"learned tokens", -known.learned * len(known.text.tokens))
        return known.owner

    def learned_from(self, scope: bytes, text: Text) -> set[bytes]:
        """The learned passages that hold a part of `text`, under any salt."""
        found = {number for key in _mark_keys(scope, text) for number in self.numbers("marks", key)}
        learned = {
            number: self.get(number) for number in found if self.tables.get("learned", number) is not None
        }
        return {
            number for number, known in learned.items() if known.scope == scope and shares(text, known.text)
        }

    @staticmethod
    def _keys(known: Known) -> Iterator[tuple[str, bytes]]:
        yield "owners", bytes.fromhex(known.owner) + known.scope + known.namespace
        yield from (("marks", key + known.namespace) for key in _mark_keys(known.scope, known.text))
        if known.learned:
            yield "learned", b""


def shares(text: Text, other: Text) -> bool:
    """Whether enough of one stands in the other to be found there."""
    return sum(run.length for run in text.runs(other) if run.length >= GRAM) >= LEAST_SHARED


class PassageIndex:
    """Safe to share between threads, and its folder between processes. It is made at its first use."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._database: Database | None = None

    def exists(self) -> bool:
        return (self._folder / DATA).exists()

    def candidates(self, scope: bytes, namespace: bytes, text: Text) -> list[Known]:
        """The passages that share most marks with `text`. The work follows its length alone."""
        keys = [key + namespace for key in _mark_keys(scope, text)]

        def work(rows: _Rows) -> list[Known]:
            votes: Counter[bytes] = Counter()
            for key in keys:
                numbers = rows.numbers("marks", key, _PASSAGES_A_MARK)
                votes.update(dict.fromkeys(numbers, 1 if len(numbers) > 1 else _PASSAGES_A_MARK))
            best = (rows.get(number) for number, _ in votes.most_common(len(keys) // _MARKS_A_CANDIDATE + 1))
            return [known for known in best if (known.scope, known.namespace) == (scope, namespace)]

        return self._run(work, write=False)

    def indexed(self, scope: bytes) -> int:
        """The number of the first chunk of the catalogue that has not been added."""
        return self._run(lambda rows: rows.counter(scope), write=False)

    def add(self, passages: Sequence[Known], indexed: tuple[bytes, int] | None = None) -> list[str]:
        """Returns the owners of the oldest learned passages, if some had to go."""

        def work(rows: _Rows) -> list[str]:
            for known in passages:
                rows.add(known)
            if indexed:
                rows.tables.put("counters", indexed[0], _number(indexed[1]))
            gone = []
            while rows.counter(b"learned tokens") > MOST_LEARNED_TOKENS:
                gone.append(rows.remove(*rows.numbers("learned", b"", 1)))
            return gone

        return self._run(work, write=True)

    def texts(self, owners: Iterable[str]) -> list[tuple[bytes, Text]]:
        """With their scopes."""

        def work(rows: _Rows) -> list[tuple[bytes, Text]]:
            found = (rows.get(n) for owner in owners for n in rows.numbers("owners", bytes.fromhex(owner)))
            return [(known.scope, known.text) for known in found]

        return self._run(work, write=False) if self.exists() else []

    def remove(
        self,
        owners: Collection[str],
        forget: Callable[[list[str]], T],
        texts: Sequence[tuple[bytes, Text]] = (),
    ) -> T:
        """Remove these passages, and what was learned from their text or from `texts`.

        `forget` is first told all their owners, to remove their KV. So a kill leaves no KV without its row.
        """
        if not self.exists():
            return forget(list(owners))
        texts = [*texts, *self.texts(owners)]
        learned = self._run(
            lambda rows: {rows.get(n).owner for own in texts for n in rows.learned_from(*own)}, write=False
        )
        result = forget(gone := [*owners, *learned])
        if texts:
            self._run(
                lambda rows: [rows.remove(n) for o in gone for n in rows.numbers("owners", bytes.fromhex(o))],
                write=True,
            )
        return result

    def owners(self, *, only_learned: bool) -> set[str]:
        table = "learned" if only_learned else "passages"
        if not self.exists():
            return set()
        return self._run(lambda rows: {rows.get(n).owner for n in rows.numbers(table, b"")}, write=False)

    def verify(self) -> None:
        """Raise `DamagedDatabase` unless every row can be read."""
        if self.exists():
            (database := Database.open(self._folder, _TABLES)).check_pages()
            database.read(lambda tables: [sum(1 for _ in tables.scan(table)) for table in _TABLES])

    def destroy(self) -> None:
        Database.open(self._folder, _TABLES).destroy()
        self._database = None

    def _run(self, work: Callable[[_Rows], T], *, write: bool, again: bool = False) -> T:
        database = self._database = self._database or Database.open(self._folder, _TABLES)
        try:
            return (database.write if write else database.read)(lambda tables: work(_Rows(tables)))
        except DamagedDatabase as damage:
            if again or not database.writable:
                raise
            log.warning("The index of passages was damaged (%s), and starts afresh.", damage.cause)
            self.destroy()
            return self._run(work, write=write, again=True)
