"""The backend that keeps KV in a store's folder."""

import logging
from collections import deque
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qcfuse.errors import StoreError
from qcfuse.kv.disk.files import EntryFiles, OpenFile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Disk:
    """Many processes may share its folder. Beyond the budget, the least recently used entries go."""

    files: EntryFiles
    budget: int
    _missed: deque[tuple[str, str | None]] = field(default_factory=deque)
    """With their causes. `touch` looks them up, since a request must not wait for the ledger."""

    @classmethod
    def recovered(cls, folder: Path, budget: int) -> "Disk":
        """It reads no KV."""
        files = EntryFiles(folder).recover()
        if files.ledger.writable and files.ledger.usage()[1] > budget:
            files.ledger.reserve({}, budget)
        return cls(files, budget)

    def open(self, name: str) -> OpenFile | None:
        try:
            return OpenFile(self.files.ledger.path(name))
        except OSError as error:
            self._missed.append((name, error.strerror))
            return None

    def write(self, contents: Mapping[str, Sequence[memoryview]], in_use: Container[str]) -> None:
        fitting = {name: parts for name, parts in contents.items() if sum(map(len, parts)) <= self.budget}
        for name in contents.keys() - fitting.keys():
            log.warning("KV entry %s is larger than the whole disk budget, so it is not kept.", name)
        self.files.write(fitting, self.budget, in_use)

    def room(self) -> float:
        try:
            return self.budget - self.files.ledger.usage()[1]
        except StoreError:  # A write will say why.
            return self.budget

    def touch(self, names: Collection[str]) -> None:
        ledger = self.files.ledger
        try:
            while self._missed:
                name, cause = self._missed.popleft()
                if ledger.record(name):
                    log.warning("KV entry %s cannot be opened (%s); recomputing it.", name, cause)
            if names and ledger.writable:
                ledger.touch(names)
        except StoreError as error:
            log.warning("Cache hits were not recorded. %s", error)

    def names(self, owners: Collection[str] | None) -> list[str]:
        return self.files.names() if owners is None else self.files.owned_by(owners)

    def remove(self, names: Collection[str]) -> None:
        if names:
            self.files.ledger.remove(names)

    def discard(self, name: str, place: str) -> None:
        self.remove([name])
