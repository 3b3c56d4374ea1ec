"""LMDB with checksums on its rows, made safe to share between threads, objects and processes.

LMDB memory-maps its files, so a hole or a bad page in one kills the process with a signal. That is why files
are made whole before they are renamed into place, and a suspect one is read in a subprocess first.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import lmdb
import xxhash

from qcfuse.errors import StoreError
from qcfuse.utils.files import create, file_mode, locked, make_folder

T = TypeVar("T")
Batch = tuple[str, list[tuple[bytes, bytes]]]
"""A table's name, and its next rows."""

DATA_FILE, LOCK_FILE = "data.mdb", "lock.mdb"
CLEAN = b"clean"
"""A key beside the tables' names. It is there until a row is deleted, whose bytes then linger in the file."""

_DRAFT, _DRAFT_LOCK = "draft", "draft-lock"
_LOCK_BYTES = 8192
_SPARE_BYTES = 10 << 20
_BAD_PAGE = 3
# The write, which is never committed, is the only way to reach the list of free pages.
_VISIT_EVERY_PAGE = f"""
import resource, sys, lmdb
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
writable = sys.argv[2] == "True"
try:
    env = lmdb.open(sys.argv[1], readonly=not writable, lock=writable, max_dbs=64)
    tables = [env.open_db(name.encode(), create=False) for name in sys.argv[3:]]
    with env.begin() as transaction:
        for table in tables:
            for row in transaction.cursor(table):
                pass
    if writable:
        transaction = env.begin(write=True)
        transaction.put(b"trial", bytes(1 << 16))
        transaction.abort()
except (lmdb.CorruptedError, lmdb.PageNotFoundError):
    sys.exit({_BAD_PAGE})
"""
_CHECKSUM_BYTES = 8
_FIRST_MAP_BYTES = 16 << 20
_ROWS_PER_BATCH = 1024


def prepare(folder: Path, tables: Sequence[str]) -> None:
    """Create whichever of LMDB's two files is missing. Neither a kill nor a full disk leaves half of one."""
    if (folder / DATA_FILE).exists() and ((folder / LOCK_FILE).exists() or not os.access(folder, os.W_OK)):
        return
    make_folder(folder)
    with locked(folder):
        if not (folder / LOCK_FILE).exists():
            _draft_lock(folder).replace(folder / LOCK_FILE)
        if not (folder / DATA_FILE).exists():
            _draft_data(folder, tables, ()).replace(folder / DATA_FILE)


def rewrite(folder: Path, tables: Sequence[str], rows: Iterable[Batch]) -> None:
    """Replace the files with new ones that hold these rows and no other bytes. The caller locks the folder.

    LMDB's own compacting copy will not do: it takes whole pages, with whatever lingers in them.
    """
    try:
        drafts = {LOCK_FILE: _draft_lock(folder), DATA_FILE: _draft_data(folder, tables, rows)}
        # Replace the lock file first: an old one suits only its own data file, but a new one suits any.
        for name, draft in drafts.items():
            old = (folder / name).stat()
            for user in (-1, old.st_uid):
                with suppress(PermissionError):
                    os.chown(draft, user, old.st_gid)
            shutil.copymode(folder / name, draft)
            draft.replace(folder / name)
    finally:
        for name in (_DRAFT, _DRAFT_LOCK):
            (folder / name).unlink(missing_ok=True)


def _draft_lock(folder: Path) -> Path:
    with create(folder / _DRAFT_LOCK) as file:
        file.write(bytes(_LOCK_BYTES))  # LMDB would make a sparse file, which is fatal on a full disk.
    return folder / _DRAFT_LOCK


def _draft_data(folder: Path, tables: Sequence[str], rows: Iterable[Batch]) -> Path:
    (draft := folder / _DRAFT).unlink(missing_ok=True)
    room = _SPARE_BYTES + 2 * sum(old.stat().st_size for old in folder.glob(DATA_FILE))
    options = {"subdir": False, "lock": False, "sync": False, "mode": file_mode(folder)}
    with lmdb.open(str(draft), map_size=room, max_dbs=len(tables), **options) as env:
        opened = {name: env.open_db(name.encode()) for name in tables}
        for name, batch in rows:
            with env.begin(write=True) as transaction:
                transaction.cursor(opened[name]).putmulti(batch, append=True)
        with env.begin(write=True) as transaction:
            transaction.put(CLEAN, b"")
        env.sync(True)
    return draft


def is_writable(folder: Path) -> bool:
    return all(os.access(path, os.W_OK) for path in (folder, folder / DATA_FILE, folder / LOCK_FILE))


def may_be_truncated(folder: Path, env: Any) -> bool:
    """Whether the file ends before its last page. A valid one may, if those are unwritten free pages."""
    return (env.info()["last_pgno"] + 1) * env.stat()["psize"] > (folder / DATA_FILE).stat().st_size


def has_bad_pages(folder: Path, tables: Sequence[str]) -> bool:
    """Read every page in a subprocess, so that a bad page kills that process and not this one."""
    command = [sys.executable, "-P", "-c", _VISIT_EVERY_PAGE, str(folder), str(is_writable(folder)), *tables]
    status = subprocess.run(command, capture_output=True, check=False).returncode
    return -status in (signal.SIGBUS, signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE) or status == _BAD_PAGE


class CorruptDatabase(StoreError):
    """The database is corrupt, as opposed to read-only or on a full disk."""

    cause = ""


class CorruptRow(Exception):
    """A row is corrupt. `Database` turns this into a `CorruptDatabase` that names the folder."""


def _checksum(table: str, key: bytes, value: bytes) -> bytes:
    return xxhash.xxh3_64_digest(value, seed=xxhash.xxh3_64_intdigest(table.encode() + key))


def _verified_value(table: str, key: bytes, saved: bytes) -> bytes | None:
    value = saved[:-_CHECKSUM_BYTES]
    return value if saved[-_CHECKSUM_BYTES:] == _checksum(table, key, value) else None


def _require_valid(table: str, value: bytes | None) -> bytes:
    if value is None:
        raise CorruptRow(f"a row of {table} fails its checksum")
    return value


class Transaction:
    """An LMDB transaction over named tables. It gives each row a checksum, since LMDB has none."""

    def __init__(self, inner: Any, tables: dict[str, Any]) -> None:
        self._inner, self._tables = inner, tables

    def get(self, table: str, key: bytes) -> bytes | None:
        saved = self._inner.get(key, db=self._tables[table])
        return None if saved is None else _require_valid(table, _verified_value(table, key, saved))

    def put(self, table: str, key: bytes, value: bytes) -> None:
        self._inner.put(key, value + _checksum(table, key, value), db=self._tables[table])

    def delete(self, table: str, key: bytes) -> None:
        if self._inner.delete(key, db=self._tables[table]):
            self._inner.delete(CLEAN)

    def is_clean(self) -> bool:
        return self._inner.get(CLEAN) is not None

    def saved(self, table: str, start: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        """Up to `limit` rows from the key `start` on, unchecked and with their checksums."""
        cursor = self._inner.cursor(db=self._tables[table])
        return list(islice(cursor, limit)) if cursor.set_range(start) else []

    def count(self, table: str) -> int:
        return self._inner.stat(self._tables[table])["entries"]

    def scan(self, table: str, prefix: bytes = b"", start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """In order, the items whose keys begin with `prefix`, from `prefix + start` on."""
        return ((key, _require_valid(table, value)) for key, value in self.inspect(table, prefix, start))

    def first_keys(self, table: str, prefixes: Iterable[bytes], limit: int) -> list[list[bytes]]:
        """The first `limit` keys of each prefix that has any. This is faster than a `scan` of each."""
        cursor, found = self._inner.cursor(db=self._tables[table]), []
        for prefix in prefixes:
            keys: list[bytes] = []
            more = cursor.set_range(prefix)
            while more and (key := cursor.key()).startswith(prefix):
                _require_valid(table, _verified_value(table, key, cursor.value()))
                keys.append(key)
                more = len(keys) < limit and cursor.next()
            if keys:
                found.append(keys)
        return found

    def inspect(
        self, table: str, prefix: bytes = b"", start: bytes = b""
    ) -> Iterator[tuple[bytes, bytes | None]]:
        """Like `scan`, but it gives None for a corrupt value and does not raise."""
        cursor = self._inner.cursor(db=self._tables[table])
        if cursor.set_range(prefix + start):
            for key, saved in cursor:
                if not key.startswith(prefix):
                    return
                yield key, _verified_value(table, key, saved)


_CORRUPTION_ERRORS = (
    *(CorruptRow, lmdb.BadDbiError, lmdb.BadTxnError, lmdb.CorruptedError, lmdb.CursorFullError),
    *(lmdb.IncompatibleError, lmdb.InvalidError, lmdb.NotFoundError, lmdb.PageNotFoundError),
    lmdb.VersionMismatchError,
)


class Database:
    """One LMDB environment, which closes when its last reference goes.

    LMDB allows one open environment for a path in a process, none across a fork, and no live
    transaction while the map grows. Hence `open`, the process check and the lock.

    Any process may replace the files, so each transaction first checks that they are still the same.
    Whoever writes, opens or replaces them locks the folder. Readers go on meanwhile.
    """

    _open: ClassVar["WeakValueDictionary[tuple[int, int], Database]"] = WeakValueDictionary()
    _opening = threading.Lock()

    @classmethod
    def open(cls, folder: Path, tables: Sequence[str]) -> "Database":
        try:
            prepare(folder, tables)
            # The key is the inode: a moved store has a new path, and a deleted one's path may be reused.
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
        self.writable = is_writable(folder)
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
        """Rewrite the file to erase the bytes of deleted rows, if it may have any. A kill loses nothing."""
        if self.read(Transaction.is_clean) and not always:
            return
        self.require_writable()

        def rows() -> Iterator[Batch]:
            for name in self._names:
                start = b""
                while batch := self._transact(
                    partial(Transaction.saved, table=name, start=start, limit=_ROWS_PER_BATCH)
                ):
                    yield name, batch
                    start = batch[-1][0] + b"\0"

        with self._as_store_errors("rewrite"), locked(self._handle):
            self._connect()
            rewrite(self._folder, self._names, rows())
            os.fsync(self._handle)
            self._connect()

    def require_writable(self) -> None:
        if not self.writable:
            raise StoreError(f"{self._folder} is read-only. Make it writable, or use a copy of the store.")

    def check_pages(self) -> None:
        """Raise `CorruptDatabase` if reading would crash this process. It reads the whole file."""
        if has_bad_pages(self._folder, self._names):
            raise self._damaged("its file is cut short or has bad pages")

    def destroy(self) -> None:
        """Delete the files. The next `open` makes new ones."""
        with self._lock:
            self._disconnect()
            for name in (LOCK_FILE, DATA_FILE):
                (self._folder / name).unlink(missing_ok=True)

    def _damaged(self, cause: object) -> CorruptDatabase:
        error = CorruptDatabase(f"{self._folder} is damaged ({cause}). Run `qcfuse store verify --repair`.")
        error.cause = str(cause)
        return error

    def _disconnect(self) -> None:
        if self._env is not None:
            self._env.close()
        self._env, self._opened_as = None, ()

    def _identity(self) -> tuple[int, ...]:
        """The process id and the files' inodes. Files that are deleted but not replaced stay in use."""
        try:
            names = (DATA_FILE, LOCK_FILE)[: 1 + self.writable]
            return os.getpid(), *(os.stat(name, dir_fd=self._handle).st_ino for name in names)
        except FileNotFoundError:
            return os.getpid(), *self._opened_as[1:]

    def _connect(self) -> None:
        """Open the current files, unless they are open already. The caller locks the folder."""
        with self._lock:
            if (identity := self._identity()) == self._opened_as:
                return
            self._disconnect()
            if not (self._folder / DATA_FILE).stat().st_size:  # LMDB would take it for a new one.
                raise self._damaged("its file is empty")
            self._env = lmdb.open(
                str(self._folder),
                map_size=_FIRST_MAP_BYTES,
                max_dbs=len(self._names),
                readonly=not self.writable,
                lock=self.writable,
                max_spare_txns=0,
            )
            if may_be_truncated(self._folder, self._env):
                self.check_pages()
            if self.writable:
                self._env.reader_check()  # A killed reader would otherwise pin old pages for good.
            self._tables = {name: self._env.open_db(name.encode(), create=False) for name in self._names}
            self._opened_as = identity

    def _run(self, work: Callable[[Transaction], T], *, write: bool) -> T:
        with self._as_store_errors("write" if write else "read"):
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
    def _as_store_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (CorruptRow, lmdb.Error, OSError) as error:
            if isinstance(error, _CORRUPTION_ERRORS) or "LMDB data format" in str(
                error
            ):  # That has no class.
                raise self._damaged(error) from error
            raise StoreError(
                f"Cannot {action} {self._folder} ({error}). "
                "Check that the disk has room and that the folder's permissions allow it."
            ) from error
