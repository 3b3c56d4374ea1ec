"""An LMDB environment's files. LMDB maps them, so a hole or a bad page there is a signal, not an error."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lmdb

from qcfuse.store.locks import locked

DATA, LOCK = "data.mdb", "lock.mdb"

_LOCK_BYTES = 8192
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
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        draft = folder / "draft"
        if not (folder / LOCK).exists():
            draft.write_bytes(bytes(_LOCK_BYTES))  # LMDB's own is sparse: fatal on a full disk.
            draft.replace(folder / LOCK)
        if not (folder / DATA).exists():
            draft.unlink(missing_ok=True)
            with lmdb.open(str(draft), subdir=False, lock=False, max_dbs=len(tables)) as env:
                for name in tables:
                    env.open_db(name.encode())
            draft.replace(folder / DATA)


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
