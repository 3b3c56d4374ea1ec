"""LMDB, made safe to share between threads, objects and processes."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import lmdb

from qcfuse.errors import StoreError
from qcfuse.store.db import environment
from qcfuse.store.db.transaction import DamagedDatabase, DamagedRow, Transaction
from qcfuse.store.locks import locked

T = TypeVar("T")

_FIRST_MAP_BYTES = 16 << 20
_ROWS_A_BATCH = 1024
_DAMAGE = (
    *(DamagedRow, lmdb.BadDbiError, lmdb.BadTxnError, lmdb.CorruptedError, lmdb.CursorFullError),
    *(lmdb.IncompatibleError, lmdb.InvalidError, lmdb.NotFoundError, lmdb.PageNotFoundError),
    lmdb.VersionMismatchError,
)


class Database:
    """One LMDB environment. It closes when its last holder lets go.

    LMDB allows one open environment for a path in a process, none across a fork, and no live
    transaction while the map grows. Hence `open`, the process check and the lock.

    Any process may replace the files, so each transaction first looks whether they are still the same.
    Whoever writes, opens or replaces them locks the folder. Readers go on meanwhile.
    """

    _open: ClassVar["WeakValueDictionary[tuple[int, int], Database]"] = WeakValueDictionary()
    _opening = threading.Lock()

    @classmethod
    def open(cls, folder: Path, tables: Sequence[str]) -> "Database":
        try:
            environment.prepare(folder, tables)
            # By inode, since a moved store has a new path, and a deleted one may have a successor.
            status = folder.stat()
        except (OSError, lmdb.Error) as error:
            raise StoreError(
                f"Cannot open {folder}: {getattr(error, 'strerror', error)}. "
                "Check its permissions, and that the disk has room."
            ) from error
        with cls._opening:
            database = cls._open.get((status.st_dev, status.st_ino))
            if database is None:
                database = cls._open[status.st_dev, status.st_ino] = cls(folder, tables)
            database._folder = folder
            return database

    def __init__(self, folder: Path, tables: Sequence[str]) -> None:
        self._folder, self._names = folder, tables
        self.writable = environment.is_writable(folder)
        self._lock = threading.Lock()
        self._env: Any = None
        self._tables: dict[str, Any] = {}
        self._handle = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, self._handle)
        self._opened_as: tuple[int, ...] = ()

    def read(self, work: Callable[[Transaction], T]) -> T:
        return self._run(work, write=False)

    def write(self, work: Callable[[Transaction], T]) -> T:
        """Run `work` atomically and durably. It runs again if the map had to grow."""
        self.require_writable()
        return self._run(work, write=True)

    def scrub(self, *, always: bool = False) -> None:
        """Rid the file of the bytes of deleted rows, if there may be any. A kill loses nothing."""
        if self.read(Transaction.is_clean) and not always:
            return
        self.require_writable()

        def rows() -> Iterator[environment.Batch]:
            for name in self._names:
                start = b""
                while batch := self._transact(
                    partial(Transaction.saved, table=name, start=start, most=_ROWS_A_BATCH)
                ):
                    yield name, batch
                    start = batch[-1][0] + b"\0"

        with self._explaining("rewrite"), locked(self._handle):
            self._connect()
            environment.rewrite(self._folder, self._names, rows())
            os.fsync(self._handle)
            self._connect()

    def require_writable(self) -> None:
        if not self.writable:
            raise StoreError(f"{self._folder} is read-only. Make it writable, or use a copy of the store.")

    def check_pages(self) -> None:
        """Raise `DamagedDatabase` if reading would crash this process. It reads the whole file."""
        if environment.has_bad_pages(self._folder, self._names):
            raise self._damaged("its file is cut short or has bad pages")

    def destroy(self) -> None:
        """Delete the files. The next `open` makes new ones."""
        with self._lock:
            self._disconnect()
            for name in (environment.LOCK, environment.DATA):
                (self._folder / name).unlink(missing_ok=True)

    def _damaged(self, cause: object) -> DamagedDatabase:
        error = DamagedDatabase(f"{self._folder} is damaged ({cause}). Run `qcfuse store verify --repair`.")
        error.cause = str(cause)
        return error

    def _disconnect(self) -> None:
        if self._env is not None:
            self._env.close()
        self._env, self._opened_as = None, ()

    def _identity(self) -> tuple[int, ...]:
        """Of the process and the files. Files that have only been deleted go on serving."""
        try:
            names = (environment.DATA, environment.LOCK)[: 1 + self.writable]
            return os.getpid(), *(os.stat(name, dir_fd=self._handle).st_ino for name in names)
        except FileNotFoundError:
            return os.getpid(), *self._opened_as[1:]

    def _connect(self) -> None:
        """Unless it is connected to the files that are there. The caller locks the folder."""
        with self._lock:
            if (identity := self._identity()) == self._opened_as:
                return
            self._disconnect()
            if not (self._folder / environment.DATA).stat().st_size:  # LMDB would take it for a new one.
                raise self._damaged("its file is empty")
            self._env = lmdb.open(
                str(self._folder),
                map_size=_FIRST_MAP_BYTES,
                max_dbs=len(self._names),
                readonly=not self.writable,
                lock=self.writable,
                max_spare_txns=0,
            )
            if environment.may_be_truncated(self._folder, self._env):
                self.check_pages()
            if self.writable:
                self._env.reader_check()  # A killed reader would otherwise pin old pages for good.
            self._tables = {name: self._env.open_db(name.encode(), create=False) for name in self._names}
            self._opened_as = identity

    def _run(self, work: Callable[[Transaction], T], *, write: bool) -> T:
        with self._explaining("write" if write else "read"):
            needs_lock = write or self._identity() != self._opened_as
            with locked(self._handle) if needs_lock else nullcontext():
                if needs_lock:
                    self._connect()
                return self._transact(work, write=write)

    def _transact(self, work: Callable[[Transaction], T], *, write: bool = False) -> T:
        with self._lock:
            if not self._opened_as:
                raise OSError("another thread failed to open it again")
            while True:
                try:
                    with self._env.begin(write=write) as inner:
                        return work(Transaction(inner, self._tables))
                except lmdb.MapFullError:
                    self._env.set_mapsize(2 * self._env.info()["map_size"])
                except lmdb.MapResizedError:
                    self._env.set_mapsize(0)  # Take the size that another process set.

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except (DamagedRow, lmdb.Error, OSError) as error:
            if isinstance(error, _DAMAGE) or "LMDB data format" in str(error):  # It has no class.
                raise self._damaged(error) from error
            raise StoreError(
                f"Cannot {action} {self._folder} ({error}). "
                "Check that the disk has room and that the folder's permissions allow it."
            ) from error
