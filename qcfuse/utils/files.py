"""File locks, the permissions of a store's files, and temporary folders that are cleared after a kill."""

import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

CATALOGUE = "catalogue"
PRIVATE = 0o700
_SCRATCH_PREFIX = "qcfuse-"
_SCRATCH_MARKER = ".qcfuse-scratch"


@contextmanager
def locked(folder: Path | int, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Lock a folder, given by path or descriptor, between processes. A killed holder releases it.

    Without `wait`, a busy lock raises `BlockingIOError`.
    """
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


def _mode_within(folder: Path) -> int:
    """The permissions that new contents of `folder` inherit.

    A store's top folder may hold other things and be open to all, so there the catalogue's are used.
    """
    return (folder / CATALOGUE if (folder / CATALOGUE).exists() else folder).stat().st_mode & 0o777


def file_mode(folder: Path) -> int:
    return _mode_within(folder) & 0o666


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(_mode_within(path.parent), exist_ok=True)


def create(path: Path) -> BinaryIO:
    """Open a file for writing, with the permissions of the store around it."""
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, file_mode(path.parent)))


def _clear_abandoned() -> None:
    """Delete the scratch folders of dead processes.

    A folder is marked only once it is locked, so a marked one that is not locked has lost its process.
    """
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.geteuid() and (folder / _SCRATCH_MARKER).exists():
                with locked(folder, wait=False):
                    shutil.rmtree(folder)


class ScratchFolder:
    """A temporary folder. It goes at `remove`, with this object, or after a kill when the next is made."""

    def __init__(self) -> None:
        _clear_abandoned()
        held = ExitStack()
        self.remove = weakref.finalize(self, held.close)
        self.path = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX))
        held.enter_context(locked(self.path))
        held.callback(shutil.rmtree, self.path, ignore_errors=True)
        (self.path / _SCRATCH_MARKER).touch()
