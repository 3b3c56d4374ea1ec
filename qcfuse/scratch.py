"""Temporary folders that do not pile up, even if their process is killed."""

import os
import shutil
import tempfile
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from qcfuse.store.locks import locked

_PREFIX = "qcfuse-"
_MARK = ".qcfuse-scratch"


def _clear_abandoned() -> None:
    """A folder is marked only once it is locked, so a marked one that is not locked has lost its process."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.geteuid() and (folder / _MARK).exists():
                with locked(folder, wait=False):
                    shutil.rmtree(folder)


class Scratch:
    """A folder that goes at `remove`, with this object, or else when any process makes the next one."""

    def __init__(self) -> None:
        _clear_abandoned()
        held = ExitStack()
        self.remove = weakref.finalize(self, held.close)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        held.enter_context(locked(self.path))
        held.callback(shutil.rmtree, self.path, ignore_errors=True)
        (self.path / _MARK).touch()
