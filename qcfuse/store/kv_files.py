"""The interface of a KV backend, the format of a KV file, and the backend on disk. It needs no torch.

A backend sees only names and bytes. An entry's name starts with its passage id. The bytes carry their own
checksums, so a backend that loses or corrupts them costs time, but never changes an answer.
"""

import json
import logging
import os
import re
import uuid
import weakref
from collections import deque
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

import xxhash

from qcfuse.errors import StoreError
from qcfuse.store.database import CorruptDatabase
from qcfuse.store.kv_ledger import Ledger
from qcfuse.utils.files import create, locked, make_folder

log = logging.getLogger(__name__)

DISK, PAGE_CACHE, SHARED = "disk", "page-cache", "shared"
_MAX_HEADER_BYTES = 1 << 20
_CHECKSUM_DIGITS = 16
BY_LAYER = "{}.layers"
"""The metadata key of a tensor's `layer_checksums`. A file need not have them."""
_FILE = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.safetensors")


def passage_id_of_entry(name: str) -> str:
    return name.partition("-")[0]


class Blob(Protocol):
    """One entry's bytes. They stay readable while this lives, even if the entry is removed."""

    size: int

    @property
    def place(self) -> str:
        """Where its reads come from. Each place has its own threads, and its own rate for the planner."""

    def read(self, offset: int, into: Sequence[memoryview]) -> int:
        """Fill the buffers in order, and return the number of bytes read. It is thread-safe."""


class Backend(Protocol):
    """Where the KV cache keeps its entries.

    Any thread may call `open`, and requests wait for it. One thread calls all the other methods, in order.
    """

    def open(self, name: str) -> Blob | None: ...

    def write(self, contents: Mapping[str, Sequence[memoryview]], in_use: Container[str]) -> None:
        """Store each entry atomically. To make room, prefer to evict entries that are not `in_use`."""

    def room(self) -> float:
        """How many more bytes it can take without evicting."""

    def touch(self, names: Collection[str]) -> None:
        """Note that these entries have been used, in this order."""

    def names(self, passage_ids: Collection[str] | None) -> list[str]:
        """List the entries of these passages, or with None all entries."""

    def remove(self, names: Collection[str]) -> None: ...

    def discard(self, name: str, place: str) -> None:
        """Remove the copy of an entry that was corrupt when it was read from that place."""


class CorruptEntry(Exception):
    """An entry is corrupt at `place`. If that is None, a shared store failed to deliver: only a miss."""

    def __init__(self, name: str, reason: str, place: str | None) -> None:
        super().__init__(reason)
        self.name, self.place = name, place


def checksum(entry: str, tensor: str, data: memoryview) -> str:
    # Seeded with both names, so that valid bytes in the wrong place fail too.
    return xxhash.xxh3_64_hexdigest(data, seed=xxhash.xxh3_64_intdigest(f"{entry}/{tensor}".encode()))


def layer_checksums(entry: str, tensor: str, data: memoryview, layers: int) -> str:
    """Join a checksum for each layer of a stacked tensor, so that its first layers can be read alone."""
    size = len(data) // max(layers, 1)
    return "".join(checksum(entry, f"{tensor}/{n}", data[n * size : (n + 1) * size]) for n in range(layers))


class TensorFile:
    """A safetensors file, read and checked tensor by tensor. A bad header raises `CorruptEntry` at once."""

    def __init__(self, name: str, blob: Blob) -> None:
        self._name, self.blob, self.size = name, blob, blob.size
        try:
            blob.read(0, [memoryview(length := bytearray(8))])
            self._data_start = 8 + int.from_bytes(length, "little")
            if self._data_start > min(self.size, _MAX_HEADER_BYTES):
                raise ValueError("its size is wrong")
            blob.read(8, [memoryview(header := bytearray(self._data_start - 8))])
            self._header = json.loads(header)
            self._checksums = self._header.pop("__metadata__")
            if self._data_start + max(t["data_offsets"][1] for t in self._header.values()) != self.size:
                raise ValueError("its size is wrong")
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise self.damage(f"bad header: {error}", error) from error

    def damage(self, reason: str, cause: Exception | None = None) -> CorruptEntry:
        if (place := self.blob.place) == SHARED and isinstance(cause, OSError):
            return CorruptEntry(self._name, str(cause), None)
        return CorruptEntry(self._name, reason, place)

    def verify(self) -> None:
        """Read everything, raising `CorruptEntry` at the first fault."""
        for name, tensor in self._header.items():
            try:
                start, end = tensor["data_offsets"]
                size = min(max(end - start, 0), self.size)
            except (ValueError, LookupError, TypeError) as error:
                raise self.damage(f"bad header: {error!r}") from error
            self._read([name], [data := memoryview(bytearray(size))])
            if sums := self._checksums.get(BY_LAYER.format(name)):
                self._read([name], [data], len(str(sums)) // _CHECKSUM_DIGITS)
        if self._checksums.keys() - self._header.keys() - set(map(BY_LAYER.format, self._header)):
            raise self.damage("bad header: a checksum is for no tensor")

    def _read(self, names: Sequence[str], into: Sequence[memoryview], layers: int = 0) -> None:
        """With one call, read tensors that follow one another, or a stacked one's first `layers`."""
        try:
            offset = self._data_start + self._header[names[0]]["data_offsets"][0]
            complete = self.blob.read(offset, into) == sum(map(len, into))
            # Check the last buffer first: it is the likeliest to be in the processor's cache still.
            for name, buffer in zip(names[::-1], into[::-1], strict=True):
                if layers:
                    sums = layer_checksums(self._name, name, buffer, layers)
                    valid = self._checksums[BY_LAYER.format(name)][: len(sums)] == sums
                else:
                    valid = checksum(self._name, name, buffer) == self._checksums[name]
                if not (complete and valid):
                    raise self.damage(f"{name} fails its checksum")
        except (OSError, LookupError, TypeError, OverflowError) as error:
            raise self.damage(f"cannot read {names[0]}: {error!r}", error) from error


class OpenFile:
    """A `Blob` on the local disk. It is held open, so that eviction cannot take it from a running request.

    Reads go straight into the caller's buffer, without the GIL. They are not memory-mapped, because
    a mapped file that shrinks kills the process.
    """

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self.size = os.fstat(self._file).st_size

    @cached_property
    def place(self) -> str:
        """The page cache if three sampled bytes are there. Otherwise, or if that is unknown, the disk."""
        with suppress(OSError, AttributeError):
            offsets = (self.size // 3, 2 * self.size // 3, self.size - 1)
            if all(os.preadv(self._file, [bytearray(1)], offset, os.RWF_NOWAIT) for offset in offsets):
                return PAGE_CACHE
        return DISK

    def read(self, offset: int, into: Sequence[memoryview]) -> int:
        return os.preadv(self._file, into, offset)


class EntryFiles:
    """Writes, removes and tidies the KV files in a folder, and keeps the ledger in step with them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._drafts = folder, folder / "drafts"
        self.ledger = Ledger(folder)

    def recover(self) -> "EntryFiles":
        """Finish what a killed process left, and replace a ledger that is damaged or was deleted."""
        if self.ledger.writable:
            try:
                self.ledger.purge()
                if not self.ledger.usage()[0] and (adopted := self.adopt_untracked()):
                    log.warning("The KV ledger was missing, and has been rebuilt from %d files.", adopted)
            except CorruptDatabase:
                log.warning("The KV ledger was damaged, and has been rebuilt from %d files.", self.rebuild())
            except StoreError as error:
                log.warning("The KV cache was not tidied. %s", error)
            self.sweep_drafts(wait=False)
        return self

    def names(self, start: str = "??") -> list[str]:
        """List the entries that have files: all, or those whose names have these first two characters."""
        files = self._folder.glob(f"{start}/*")
        return [f.stem for f in files if _FILE.fullmatch(f.name) and f.name.startswith(f.parent.name)]

    def untracked(self) -> list[str]:
        """List the files that the ledger does not know. The `exists` leaves out any evicted meanwhile."""
        return [
            name for name in self.names() if not self.ledger.knows(name) and self.ledger.path(name).exists()
        ]

    def adopt_untracked(self) -> int:
        if strays := self.untracked():
            self.ledger.adopt(strays)
        return len(strays)

    def rebuild(self) -> int:
        self.ledger.database.destroy()
        self.ledger = Ledger(self._folder)
        return self.adopt_untracked()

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

    def names_of(self, passage_ids: Iterable[str]) -> list[str]:
        """List these passages' entries from the files, so that even those the ledger lost are found."""
        wanted = set(passage_ids)
        starts = {passage_id[:2] for passage_id in wanted}
        return [name for start in starts for name in self.names(start) if passage_id_of_entry(name) in wanted]

    def forget(self, passage_ids: Iterable[str]) -> list[str]:
        """Remove every entry of these passages, whatever the model, and return their names."""
        if names := self.names_of(passage_ids):
            self.ledger.remove(names)
        return names

    def exclude_writers(self, *, wait: bool = True) -> AbstractContextManager[None]:
        """Lock out writers. Any draft or unwritten entry that is then left is a killed writer's."""
        return locked(self._folder, wait=wait)

    def sweep_drafts(self, *, wait: bool) -> int:
        """Delete the drafts that killed writers left, and return their size in bytes."""
        with suppress(OSError), self.exclude_writers(wait=wait):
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


@dataclass(frozen=True)
class DiskBackend:
    """A `Backend` in a folder that many processes may share, with LRU eviction beyond the budget."""

    files: EntryFiles
    budget: int
    _missed: deque[tuple[str, str | None]] = field(default_factory=deque)
    """Failed opens and their causes. `touch` checks them in the ledger, so that no request waits for it."""

    @classmethod
    def recovered(cls, folder: Path, budget: int) -> "DiskBackend":
        """Open the folder, tidy it after any crash and evict down to the budget, without reading KV."""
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

    def names(self, passage_ids: Collection[str] | None) -> list[str]:
        return self.files.names() if passage_ids is None else self.files.names_of(passage_ids)

    def remove(self, names: Collection[str]) -> None:
        if names:
            self.files.ledger.remove(names)

    def discard(self, name: str, place: str) -> None:
        self.remove([name])
