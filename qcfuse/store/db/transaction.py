"""Rows with checksums. LMDB has none, and would hand back a flipped byte as if it were sound."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import xxhash

from qcfuse.errors import StoreError
from qcfuse.store.db.environment import CLEAN

_CHECKSUM_BYTES = 8


class DamagedDatabase(StoreError):
    """As opposed to one that is read-only, or whose disk is full."""

    cause = ""


class DamagedRow(Exception):
    """`Database` turns this into a `DamagedDatabase` that names the folder."""


def _checksum(table: str, key: bytes, value: bytes) -> bytes:
    return xxhash.xxh3_64_digest(value, seed=xxhash.xxh3_64_intdigest(table.encode() + key))


def _unsealed(table: str, key: bytes, saved: bytes) -> bytes | None:
    value = saved[:-_CHECKSUM_BYTES]
    return value if saved[-_CHECKSUM_BYTES:] == _checksum(table, key, value) else None


def _sound(table: str, value: bytes | None) -> bytes:
    if value is None:
        raise DamagedRow(f"a row of {table} fails its checksum")
    return value


class Transaction:
    """A transaction over tables named by strings."""

    def __init__(self, inner: Any, tables: dict[str, Any]) -> None:
        self._inner, self._tables = inner, tables

    def get(self, table: str, key: bytes) -> bytes | None:
        saved = self._inner.get(key, db=self._tables[table])
        return None if saved is None else _sound(table, _unsealed(table, key, saved))

    def put(self, table: str, key: bytes, value: bytes) -> None:
        self._inner.put(key, value + _checksum(table, key, value), db=self._tables[table])

    def delete(self, table: str, key: bytes) -> None:
        if self._inner.delete(key, db=self._tables[table]):
            self._inner.delete(CLEAN)

    def is_clean(self) -> bool:
        return self._inner.get(CLEAN) is not None

    def saved(self, table: str, start: bytes, most: int) -> list[tuple[bytes, bytes]]:
        """Rows from `start` on, as they are in the file."""
        cursor = self._inner.cursor(db=self._tables[table])
        return list(islice(cursor, most)) if cursor.set_range(start) else []

    def count(self, table: str) -> int:
        return self._inner.stat(self._tables[table])["entries"]

    def scan(self, table: str, prefix: bytes = b"", start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """In order, the items whose keys begin with `prefix`, from `prefix + start` on."""
        return ((key, _sound(table, value)) for key, value in self.inspect(table, prefix, start))

    def first_keys(self, table: str, prefixes: Iterable[bytes], most: int) -> list[list[bytes]]:
        """For each prefix that any key has, the first `most`. It is quicker than a `scan` of each."""
        cursor, found = self._inner.cursor(db=self._tables[table]), []
        for prefix in prefixes:
            keys: list[bytes] = []
            more = cursor.set_range(prefix)
            while more and (key := cursor.key()).startswith(prefix):
                _sound(table, _unsealed(table, key, cursor.value()))
                keys.append(key)
                more = len(keys) < most and cursor.next()
            if keys:
                found.append(keys)
        return found

    def inspect(
        self, table: str, prefix: bytes = b"", start: bytes = b""
    ) -> Iterator[tuple[bytes, bytes | None]]:
        """Like `scan`, but a damaged value is None."""
        cursor = self._inner.cursor(db=self._tables[table])
        if cursor.set_range(prefix + start):
            for key, saved in cursor:
                if not key.startswith(prefix):
                    return
                yield key, _unsealed(table, key, saved)
