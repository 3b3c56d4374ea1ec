"""The size and last use of every KV file, shared by all processes."""

import struct
from collections.abc import Iterable
from pathlib import Path

from qcfuse.store.database import Database, Transaction

_PAIR = struct.Struct(">QQ")  # Big-endian, so that ticks sort as bytes.


class _Book:
    """The ledger within one transaction."""

    def __init__(self, tables: Transaction) -> None:
        self.tables = tables
        self.bytes, self.tick = _PAIR.unpack(tables.get("totals", b"totals") or bytes(_PAIR.size))

    def drop(self, name: bytes) -> int | None:
        """Returns the entry's size, if it was there."""
        record = self.tables.pop("entries", name)
        if record is None:
            return None
        size, tick = _PAIR.unpack(record)
        self.tables.pop("order", tick.to_bytes(8, "big"))
        self.bytes -= size
        self._save()
        return size

    def append(self, name: bytes, size: int) -> None:
        self.tick += 1
        self.bytes += size
        self.tables.put("entries", name, _PAIR.pack(size, self.tick))
        self.tables.put("order", self.tick.to_bytes(8, "big"), name)
        self._save()

    def _save(self) -> None:
        self.tables.put("totals", b"totals", _PAIR.pack(self.bytes, self.tick))


class Ledger:
    """Files change only inside its write transactions, so no two processes race over one.

    An entry is recorded before its file appears and dropped after its file has gone. A kill can
    therefore leave an entry without a file, which is a miss, but never a file that is not counted.
    """

    def __init__(self, folder: Path) -> None:
        self._files = folder
        self._database = Database.open(folder / "ledger", ("entries", "order", "totals"))
        self.writable = self._database.writable

    def path(self, name: str) -> Path:
        return self._files / name[:2] / f"{name}.safetensors"

    def usage(self) -> tuple[int, int]:
        """Entries and bytes."""
        return self._database.read(lambda tables: (tables.count("entries"), _Book(tables).bytes))

    def names(self, prefix: str = "") -> list[str]:
        return self._database.read(
            lambda tables: [name.decode() for name, _ in tables.scan("entries", prefix.encode())]
        )

    def touch(self, names: Iterable[str]) -> None:
        def work(tables: Transaction) -> None:
            book = _Book(tables)
            for name in map(str.encode, names):
                if (size := book.drop(name)) is not None:
                    book.append(name, size)

        self._database.write(work)

    def reserve(self, sizes: dict[str, int], budget: int) -> None:
        """Record new entries, then evict the least recently used until all fit in `budget`."""

        def work(tables: Transaction) -> None:
            book = _Book(tables)
            for name, size in sizes.items():
                book.drop(name.encode())
                book.append(name.encode(), size)
            while book.bytes > budget:
                _, oldest = next(tables.scan("order"))
                self.path(oldest.decode()).unlink(missing_ok=True)
                book.drop(oldest)

        self._database.write(work)

    def publish(self, drafts: dict[str, Path]) -> None:
        """Move finished files into place, but for those that have been evicted since `reserve`."""

        def work(tables: Transaction) -> None:
            for name, draft in drafts.items():
                if tables.get("entries", name.encode()):
                    self.path(name).parent.mkdir(exist_ok=True)
                    draft.replace(self.path(name))

        self._database.write(work)

    def remove(self, names: Iterable[str]) -> None:
        def work(tables: Transaction) -> None:
            book = _Book(tables)
            for name in names:
                self.path(name).unlink(missing_ok=True)
                book.drop(name.encode())

        self._database.write(work)
