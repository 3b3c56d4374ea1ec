"""The KV files as files: writing, removing and tidying them. Needs no model, and no torch."""

import logging
import os
import re
import uuid
import weakref
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path

from qcfuse.errors import StoreError
from qcfuse.kv.backend import DISK, PAGE_CACHE, owner_in
from qcfuse.kv.disk.ledger import Ledger
from qcfuse.store.db.transaction import DamagedDatabase
from qcfuse.store.locks import locked
from qcfuse.store.modes import create, make_folder

log = logging.getLogger(__name__)

_FILE = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.safetensors")


class OpenFile:
    """A `Blob`. It is held open, so that eviction cannot take it from a running request.

    Reads go straight into the caller's buffer, without the GIL. They are not memory-mapped, because
    a mapped file that shrinks kills the process.
    """

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self.size = os.fstat(self._file).st_size

    @cached_property
    def place(self) -> str:
        """Judged by a few bytes. It is the disk where the system cannot tell."""
        with suppress(OSError, AttributeError):
            places = (self.size // 3, 2 * self.size // 3, self.size - 1)
            if all(os.preadv(self._file, [bytearray(1)], at, os.RWF_NOWAIT) for at in places):
                return PAGE_CACHE
        return DISK

    def read(self, offset: int, into: Sequence[memoryview]) -> int:
        return os.preadv(self._file, into, offset)


class EntryFiles:
    def __init__(self, folder: Path) -> None:
        self._folder, self._drafts = folder, folder / "drafts"
        self.ledger = Ledger(folder)

    def recover(self) -> "EntryFiles":
        """Finish what a killed process left, and replace a ledger that is damaged or was deleted."""
        if self.ledger.writable:
            try:
                self.ledger.purge()
                if not self.ledger.usage()[0] and (adopted := self.adopt_strays()):
                    log.warning("The KV ledger was missing, and has been rebuilt from %d files.", adopted)
            except DamagedDatabase:
                log.warning("The KV ledger was damaged, and has been rebuilt from %d files.", self.rebuild())
            except StoreError as error:
                log.warning("The KV cache was not tidied. %s", error)
            self.sweep_drafts(wait=False)
        return self

    def names(self, start: str = "??") -> list[str]:
        """The entries that have files, of all names or of those with these first two characters."""
        files = self._folder.glob(f"{start}/*")
        return [f.stem for f in files if _FILE.fullmatch(f.name) and f.name.startswith(f.parent.name)]

    def strays(self) -> list[str]:
        """Files that the ledger does not know. The second look leaves out those evicted meanwhile."""
        return [
            name for name in self.names() if not self.ledger.knows(name) and self.ledger.path(name).exists()
        ]

    def adopt_strays(self) -> int:
        if strays := self.strays():
            self.ledger.adopt(strays)
        return len(strays)

    def rebuild(self) -> int:
        self.ledger.database.destroy()
        self.ledger = Ledger(self._folder)
        return self.adopt_strays()

    def write(
        self, contents: Mapping[str, Sequence[memoryview]], budget: int, in_use: Container[str] = ()
    ) -> None:
        """Write files atomically, evicting the least recently used. No fsync: checksums catch the loss."""
        self.ledger.database.require_writable()
        drafts = {name: self._drafts / uuid.uuid4().hex for name in contents}
        try:
            make_folder(self._drafts)
            with locked(self._folder, shared=True):
                self.ledger.reserve(
                    {name: sum(map(len, parts)) for name, parts in contents.items()}, budget, in_use
                )
                for name, parts in contents.items():
                    _write(drafts[name], parts)
                self.ledger.publish(drafts)
        except OSError as error:
            _unlink(drafts.values())
            with suppress(StoreError):
                self.ledger.remove(contents)
            raise StoreError(
                f"Cannot write KV under {self._folder}: {error.strerror}. "
                "Make room on the disk, or lower the disk budget."
            ) from error
        finally:
            _unlink(drafts.values())

    def owned_by(self, owners: Iterable[str]) -> list[str]:
        """It goes by the files, so that a passage's KV is found even if the ledger has lost it."""
        wanted = set(owners)
        starts = {owner[:2] for owner in wanted}
        return [name for start in starts for name in self.names(start) if owner_in(name) in wanted]

    def forget(self, owners: Iterable[str]) -> list[str]:
        """Remove every entry of these passages, whatever the model, and return their names."""
        if names := self.owned_by(owners):
            self.ledger.remove(names)
        return names

    def no_writers(self, *, wait: bool = True) -> AbstractContextManager[None]:
        """While this is held, a draft or an unwritten entry can only be a killed writer's."""
        return locked(self._folder, wait=wait)

    def sweep_drafts(self, *, wait: bool) -> int:
        """Delete what killed writers left, and return its bytes."""
        with suppress(OSError), self.no_writers(wait=wait):
            drafts = list(self._drafts.iterdir())
            size = sum(draft.stat().st_size for draft in drafts)
            _unlink(drafts)
            return size
        return 0


def _write(path: Path, parts: Sequence[memoryview]) -> None:
    with create(path) as file:
        file.writelines(parts)


def _unlink(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
