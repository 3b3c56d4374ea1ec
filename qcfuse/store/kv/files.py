"""The KV files as files: writing, removing and tidying them. Needs no model, and no torch."""

import logging
import re
import uuid
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from qcfuse.errors import StoreError
from qcfuse.store.db.transaction import DamagedDatabase
from qcfuse.store.kv.ledger import Ledger
from qcfuse.store.locks import locked
from qcfuse.store.modes import create, make_folder

log = logging.getLogger(__name__)

_FILE = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.safetensors")


def owner_in(name: str) -> str:
    return name.partition("-")[0]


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

    def forget(self, owners: Iterable[str]) -> list[str]:
        """Remove every entry of these passages, whatever the model, and return their names.

        It goes by the files, so that a passage's KV is removed even if the ledger has lost it.
        """
        wanted = set(owners)
        starts = {owner[:2] for owner in wanted}
        names = [name for start in starts for name in self.names(start) if owner_in(name) in wanted]
        if names:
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
