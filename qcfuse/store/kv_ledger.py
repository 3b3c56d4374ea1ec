"""The ledger, which records the size, last use and model of every KV file for all processes."""

import struct
from collections.abc import Container, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from qcfuse.errors import StoreError
from qcfuse.store.database import CorruptRow, Database, Transaction
from qcfuse.store.folder import StoreFolder
from qcfuse.utils.files import make_folder
from qcfuse.utils.hashing import digest

UNKNOWN_MODEL = bytes(16)

_TABLES = ("entries", "order", "doomed", "totals")
_TOTALS = struct.Struct(">QQ")
_RECORD = struct.Struct(">QQ?16s")


class LedgerRecord(NamedTuple):
    size: int
    tick: int
    written: bool
    """Whether the file has appeared. If it has and is now missing, something else deleted it."""
    model: bytes
    """A hash of the name of the model that last used it."""


class _LedgerTables:
    """The ledger within one transaction."""

    def __init__(self, tables: Transaction) -> None:
        self.tables = tables
        self.bytes, self.tick = _TOTALS.unpack(tables.get("totals", b"totals") or bytes(_TOTALS.size))

    def get(self, name: str) -> LedgerRecord | None:
        saved = self.tables.get("entries", name.encode())
        return LedgerRecord(*_RECORD.unpack(saved)) if saved else None

    def drop(self, name: str) -> None:
        if record := self.get(name):
            self.tables.delete("entries", name.encode())
            self.tables.delete("order", record.tick.to_bytes(8, "big"))
            self.bytes -= record.size
            self._save()

    def mark_for_deletion(self, name: str) -> None:
        self.drop(name)
        self.tables.put("doomed", name.encode(), b"")

    def append(self, name: str, size: int, written: bool, model: bytes) -> None:
        """Record the entry as the most recently used."""
        self.drop(name)
        self.tick += 1
        self.bytes += size
        self.tables.delete("doomed", name.encode())
        self.tables.put("entries", name.encode(), _RECORD.pack(size, self.tick, written, model))
        self.tables.put("order", self.tick.to_bytes(8, "big"), name.encode())
        self._save()

    def oldest(self, spared: Container[str]) -> str:
        for _, name in self.tables.scan("order"):
            if name.decode() not in spared and self.get(name.decode()):
                return name.decode()
        raise CorruptRow("its total is more than its entries")

    def _save(self) -> None:
        self.tables.put("totals", b"totals", _TOTALS.pack(self.bytes, self.tick))


class Ledger:
    """The LRU record of KV files. They change only inside its write transactions, so processes do not race.

    Each change is announced in one transaction and made in the next: an entry is recorded as unwritten
    before its file appears, and as "doomed" before its file is deleted. So a kill leaves no file that the
    ledger does not know, and nothing that looks like corruption.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = Database.open(folder / "ledger", _TABLES)
        self.writable = self.database.writable

    @cached_property
    def model(self) -> bytes:
        """The hash of the store's model. It is read late, since a store saves a model only once loaded."""
        store = StoreFolder(self.folder.parent)
        return bytes.fromhex(digest(store.settings.model)) if store.exists() else UNKNOWN_MODEL

    def path(self, name: str) -> Path:
        return self.folder / name[:2] / f"{name}.safetensors"

    def usage(self) -> tuple[int, int]:
        """The number of entries, and their total bytes."""
        return self.database.read(lambda tables: (tables.count("entries"), _LedgerTables(tables).bytes))

    def record(self, name: str) -> LedgerRecord | None:
        return self.database.read(lambda tables: _LedgerTables(tables).get(name))

    def knows(self, name: str) -> bool:
        key = name.encode()
        return self.database.read(
            lambda t: t.get("entries", key) is not None or t.get("doomed", key) is not None
        )

    def records(self) -> dict[str, LedgerRecord]:
        """Every entry, once the tables have been checked against one another."""

        def work(tables: Transaction) -> dict[str, LedgerRecord]:
            records = {
                name.decode(): LedgerRecord(*_RECORD.unpack(saved)) for name, saved in tables.scan("entries")
            }
            order = {int.from_bytes(tick, "big"): name.decode() for tick, name in tables.scan("order")}
            total = sum(record.size for record in records.values())
            if (
                order != {record.tick: name for name, record in records.items()}
                or total != _LedgerTables(tables).bytes
            ):
                raise CorruptRow("its tables disagree")
            return records

        return self.database.read(work)

    def touch(self, names: Iterable[str]) -> None:
        model = self.model

        def work(tables: Transaction) -> None:
            ledger = _LedgerTables(tables)
            for name in names:
                if record := ledger.get(name):
                    ledger.append(name, record.size, record.written, model)

        self.database.write(work)

    def reserve(self, sizes: Mapping[str, int], budget: int, in_use: Container[str] = ()) -> None:
        """Record new entries, then evict the least recently used until all fit in `budget`.

        The new entries are evicted before those `in_use`, which go only if they alone exceed the budget.
        """
        model = self.model if sizes else UNKNOWN_MODEL

        def work(tables: Transaction) -> None:
            ledger = _LedgerTables(tables)
            for name, size in sizes.items():
                ledger.append(name, size, False, model)
            while ledger.bytes > budget:
                spared = in_use if any(name not in in_use and ledger.get(name) for name in sizes) else ()
                ledger.mark_for_deletion(ledger.oldest(spared))

        self.database.write(work)
        self.purge()

    def publish(self, drafts: Mapping[str, Path]) -> None:
        """Move finished files into place, except those that have been evicted since `reserve`."""

        def work(tables: Transaction) -> None:
            ledger = _LedgerTables(tables)
            for name, draft in drafts.items():
                if record := ledger.get(name):
                    if draft.exists():  # It has moved already if this transaction is running again.
                        make_folder(self.path(name).parent)
                        draft.replace(self.path(name))
                    ledger.append(name, record.size, True, record.model)

        self.database.write(work)

    def adopt(self, names: Iterable[str]) -> None:
        """Record files that exist already, the oldest first."""

        def work(tables: Transaction) -> None:
            ledger = _LedgerTables(tables)
            found = [(name, self.path(name).stat()) for name in names if self.path(name).exists()]
            for name, status in sorted(found, key=lambda pair: pair[1].st_mtime):
                ledger.append(name, status.st_size, True, UNKNOWN_MODEL)

        self.database.write(work)

    def remove(self, names: Iterable[str]) -> None:
        names = list(names)

        def work(tables: Transaction) -> None:
            ledger = _LedgerTables(tables)
            for name in names:
                ledger.mark_for_deletion(name)

        self.database.require_writable()
        try:
            self.database.write(work)
        except StoreError:  # On a full disk, only deleting the files makes room to record that they are gone.
            for name in names:
                self._unlink(name)
            self.database.write(work)
        self.purge()

    def purge(self) -> None:
        """Delete the files of the entries that are marked for deletion."""

        def work(tables: Transaction) -> None:
            for name, _ in list(tables.scan("doomed")):
                self._unlink(name.decode())
                tables.delete("doomed", name)

        if self.database.read(lambda tables: tables.count("doomed")):
            self.database.write(work)

    def _unlink(self, name: str) -> None:
        try:
            self.path(name).unlink(missing_ok=True)
        except OSError as error:
            raise StoreError(
                f"Cannot delete {self.path(name)}: {error.strerror}. Check its folder."
            ) from error
