"""Locks between processes, which the system releases when their holder is killed."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(folder: Path | int, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """`folder` may be a handle on one. Without `wait`, a busy lock raises `BlockingIOError`."""
    handle = (
        os.open(".", os.O_RDONLY, dir_fd=folder) if isinstance(folder, int) else os.open(folder, os.O_RDONLY)
    )
    try:
        fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        try:
            yield
        finally:
            fcntl.flock(handle, fcntl.LOCK_UN)  # Closing is not enough: a fork may hold a copy.
    finally:
        os.close(handle)
