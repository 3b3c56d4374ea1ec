"""LMDB, made safe to share between threads, objects and processes."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import lmdb

from qcfuse.errors import StoreError

T = TypeVar("T")

_FIRST_MAP_BYTES = 16 << 20


class Transaction:
    """A transaction over tables named by strings."""

    def __init__(self, inner: Any, tables: dict[str, Any]) -> None:
        self._inner, self._tables = inner, tables

    def get(self, table: str, key: bytes) -> bytes | None:
        return self._inner.get(key, db=self._tables[table])

    def put(self, table: str, key: bytes, value: bytes) -> None:
        self._inner.put(key, value, db=self._tables[table])

    def pop(self, table: str, key: bytes) -> bytes | None:
        return self._inner.pop(key, db=self._tables[table])

    def count(self, table: str) -> int:
        return self._inner.stat(self._tables[table])["entries"]

    def scan(self, table: str, prefix: bytes = b"", start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """In order, the items whose keys begin with `prefix`, from `prefix + start` on."""
        cursor = self._inner.cursor(db=self._tables[table])
        if cursor.set_range(prefix + start):
            for key, value in cursor:
                if not key.startswith(prefix):
                    return
                yield key, value


class Database:
    """One LMDB environment. It closes when its last holder lets go.

    LMDB allows one open environment for a path in a process, none across a fork, and no live
    transaction while the map grows. Hence `open`, the process check and the lock.
    """

    _open: ClassVar["WeakValueDictionary[tuple[int, int], Database]"] = WeakValueDictionary()
    _opening = threading.Lock()

    @classmethod
    def open(cls, folder: Path, tables: Sequence[str]) -> "Database":
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # By inode, since a moved store has a new path, and a deleted one may have a successor.
            (folder / "data.mdb").open("ab" if os.access(folder, os.W_OK) else "rb").close()
            status = (folder / "data.mdb").stat()
        except OSError as error:
            raise StoreError(f"Cannot open {folder}: {error.strerror}. Check its permissions.") from error
        with cls._opening:
            database = cls._open.get((status.st_dev, status.st_ino))
            if database is None:
                database = cls._open[status.st_dev, status.st_ino] = cls(folder, tables)
            return database

    def __init__(self, folder: Path, tables: Sequence[str]) -> None:
        self._folder, self._names = folder, tables
        self.writable = os.access(folder, os.W_OK)
        self._lock = threading.Lock()
        self._env: Any = None
        self._tables: dict[str, Any] = {}
        self._process = 0

    def read(self, work: Callable[[Transaction], T]) -> T:
        return self._run(work, write=False)

    def write(self, work: Callable[[Transaction], T]) -> T:
        """Run `work` atomically and durably. It runs again if the map had to grow."""
        if not self.writable:
            raise StoreError(f"{self._folder} is read-only. Make it writable, or use a copy of the store.")
        return self._run(work, write=True)

    def _connect(self) -> None:
        if self._env is not None:
            self._env.close()
        self._env = lmdb.open(
            str(self._folder),
            map_size=_FIRST_MAP_BYTES,
            max_dbs=len(self._names),
            readonly=not self.writable,
            lock=self.writable,
            max_spare_txns=0,
        )
        if self.writable:
            self._env.reader_check()  # A killed reader would otherwise pin old pages for good.
        self._tables = {name: self._env.open_db(name.encode(), create=self.writable) for name in self._names}
        self._process = os.getpid()

    def _run(self, work: Callable[[Transaction], T], *, write: bool) -> T:
        with self._lock:
            while True:
                try:
                    if self._process != os.getpid():
                        self._connect()
                    with self._env.begin(write=write) as inner:
                        return work(Transaction(inner, self._tables))
                except lmdb.MapFullError:
                    self._env.set_mapsize(2 * self._env.info()["map_size"])
                except lmdb.MapResizedError:
                    self._env.set_mapsize(0)  # Take the size that another process set.
                except lmdb.Error as error:
                    raise StoreError(
                        f"Cannot {'write' if write else 'read'} {self._folder} ({error}). "
                        "Check that the disk has room; if the files are damaged, restore them from a copy."
                    ) from error
