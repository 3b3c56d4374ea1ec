"""An LMDB environment's files. LMDB maps them, so a hole or a bad page there is a signal, not an error."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import lmdb

from qcfuse.store.locks import locked
from qcfuse.store.modes import create, file_mode, make_folder

Batch = tuple[str, list[tuple[bytes, bytes]]]
"""A table's name, and its next rows."""

DATA, LOCK = "data.mdb", "lock.mdb"
CLEAN = b"clean"
"""A key beside the tables' names. It stands until a row is deleted, whose bytes then linger in the file."""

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


def prepare(folder: Path, tables: Sequence[str]) -> None:
    """Make whichever file is missing. Neither a kill nor a full disk leaves half of one."""
    if (folder / DATA).exists() and ((folder / LOCK).exists() or not os.access(folder, os.W_OK)):
        return
    make_folder(folder)
    with locked(folder):
        if not (folder / LOCK).exists():
            _draft_lock(folder).replace(folder / LOCK)
        if not (folder / DATA).exists():
            _draft_data(folder, tables, ()).replace(folder / DATA)


def rewrite(folder: Path, tables: Sequence[str], rows: Iterable[Batch]) -> None:
    """Replace the files with new ones that hold these rows and no other bytes. The caller locks the folder.

    LMDB's own compacting copy will not do: it takes whole pages, with whatever lingers in them.
    """
    try:
        drafts = {LOCK: _draft_lock(folder), DATA: _draft_data(folder, tables, rows)}
        # The lock file goes first. It follows its data, and a new one suits any.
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
        file.write(bytes(_LOCK_BYTES))  # LMDB's own is sparse: fatal on a full disk.
    return folder / _DRAFT_LOCK


def _draft_data(folder: Path, tables: Sequence[str], rows: Iterable[Batch]) -> Path:
    (draft := folder / _DRAFT).unlink(missing_ok=True)
    room = _SPARE_BYTES + 2 * sum(old.stat().st_size for old in folder.glob(DATA))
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
    return all(os.access(path, os.W_OK) for path in (folder, folder / DATA, folder / LOCK))


def may_be_truncated(folder: Path, env: Any) -> bool:
    """Only may be: a sound file can end in free pages that were never written."""
    return (env.info()["last_pgno"] + 1) * env.stat()["psize"] > (folder / DATA).stat().st_size


def has_bad_pages(folder: Path, tables: Sequence[str]) -> bool:
    """Read it all in another process, which can be left to die of a signal."""
    command = [sys.executable, "-P", "-c", _VISIT_EVERY_PAGE, str(folder), str(is_writable(folder)), *tables]
    status = subprocess.run(command, capture_output=True, check=False).returncode
    return -status in (signal.SIGBUS, signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE) or status == _BAD_PAGE
