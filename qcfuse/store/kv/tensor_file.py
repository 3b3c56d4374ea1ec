"""A safetensors file whose tensors are read and checked one by one. Needs no torch."""

import json
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import xxhash

_MOST_HEADER_BYTES = 1 << 20


class DamagedEntry(Exception):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(reason)
        self.name = name


def checksum(entry: str, tensor: str, data: memoryview) -> str:
    # Seeded with both names, so that sound bytes in the wrong place fail too.
    return xxhash.xxh3_64_hexdigest(data, seed=xxhash.xxh3_64_intdigest(f"{entry}/{tensor}".encode()))


class TensorFile:
    """Holds its file open, so that eviction cannot take it from a running request.

    Reads go straight into the caller's buffer, without the GIL. They are not memory-mapped, because
    a mapped file that shrinks kills the process.
    """

    def __init__(self, name: str, path: Path) -> None:
        self._name = name
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        try:
            self.size = os.fstat(self._file).st_size
            self._data_start = 8 + int.from_bytes(os.pread(self._file, 8, 0), "little")
            if self._data_start > min(self.size, _MOST_HEADER_BYTES):
                raise ValueError("its size is wrong")
            self._header = json.loads(os.pread(self._file, self._data_start - 8, 8))
            self._checksums = self._header.pop("__metadata__")
            if self._data_start + max(t["data_offsets"][1] for t in self._header.values()) != self.size:
                raise ValueError("its size is wrong")
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedEntry(name, f"bad header: {error}") from error

    def verify(self) -> None:
        """Read everything, raising `DamagedEntry` at the first fault."""
        for name, tensor in self._header.items():
            try:
                start, end = tensor["data_offsets"]
                size = min(max(end - start, 0), self.size)
            except (ValueError, LookupError, TypeError) as error:
                raise DamagedEntry(self._name, f"bad header: {error!r}") from error
            self._read([name], [memoryview(bytearray(size))])

    def _read(self, names: Sequence[str], into: Sequence[memoryview]) -> None:
        """Read tensors that follow one another in the file, with one call."""
        try:
            offset = self._data_start + self._header[names[0]]["data_offsets"][0]
            complete = os.preadv(self._file, into, offset) == sum(map(len, into))
            for name, buffer in zip(names, into, strict=True):
                if not complete or checksum(self._name, name, buffer) != self._checksums[name]:
                    raise DamagedEntry(self._name, f"{name} fails its checksum")
        except (OSError, LookupError, TypeError, OverflowError) as error:
            raise DamagedEntry(self._name, f"cannot read {names[0]}: {error!r}") from error
