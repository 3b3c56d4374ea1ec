"""LMDB, made safe to share between threads, objects and processes."""

import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import lmdb

from qcfuse.errors import StoreError
from qcfuse.store.db import environment
from qcfuse.store.db.transaction import DamagedDatabase, DamagedRow, Transaction

T = TypeVar("T")

_FIRST_MAP_BYTES = 16 << 20
_DAMAGE = (
    *(DamagedRow, lmdb.BadDbiError, lmdb.BadTxnError, lmdb.CorruptedError, lmdb.CursorFullError),
    *(lmdb.IncompatibleError, lmdb.InvalidError, lmdb.NotFoundError, lmdb.PageNotFoundError),
    lmdb.VersionMismatchError,
)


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
            environment.prepare(folder, tables)
            # By inode, since a moved store has a new path, and a deleted one may have a successor.
            status = (folder / environment.DATA).stat()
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
        self._process = 0

    def read(self, work: Callable[[Transaction], T]) -> T:
        return self._run(work, write=False)

    def write(self, work: Callable[[Transaction], T]) -> T:
        """Run `work` atomically and durably. It runs again if the map had to grow."""
        self.require_writable()
        return self._run(work, write=True)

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
        with self._opening:
            for key in [key for key, database in self._open.items() if database is self]:
                del self._open[key]

    def _damaged(self, cause: object) -> DamagedDatabase:
        error = DamagedDatabase(f"{self._folder} is damaged ({cause}). Run `qcfuse store verify --repair`.")
        error.cause = str(cause)
        return error

    def _disconnect(self) -> None:
        if self._env is not None:
            self._env.close()
        self._env, self._process = None, 0

    def _connect(self) -> None:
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
                except (DamagedRow, lmdb.Error, OSError) as error:
                    if isinstance(error, _DAMAGE) or "LMDB data format" in str(error):  # It has no class.
                        raise self._damaged(error) from error
                    raise StoreError(
                        f"Cannot {'write' if write else 'read'} {self._folder} ({error}). "
                        "Check that the disk has room and that the folder's permissions allow it."
                    ) from error
