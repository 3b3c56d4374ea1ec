"""One chunk's KV, in memory or in a safetensors file whose tensors are read and checked one by one."""

import json
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from qcfuse.fusion.seam import KV, Anchors, Geometry

_HEADER_BYTES_PER_TENSOR = 160


class DamagedEntry(Exception):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(reason)
        self.name = name


@dataclass(frozen=True)
class EntrySpec:
    """What an entry must hold. A file's own word is never taken for it."""

    name: str
    geometry: Geometry
    tokens: int
    anchors: int

    @property
    def max_file_bytes(self) -> int:
        header = _HEADER_BYTES_PER_TENSOR * (2 * self.geometry.layers + 4)
        return header + (self.tokens + self.anchors) * self.geometry.token_bytes + 8 * self.anchors


class Entry(Protocol):
    @property
    def spec(self) -> EntrySpec: ...

    def read(self, layer: int, into: Sequence[memoryview]) -> None:
        """Fill one buffer with a layer's keys, or two with its keys and values."""

    def read_anchors(self) -> Anchors:
        """The anchors at every layer."""


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _checksum(entry: str, tensor: str, data: memoryview) -> str:
    # Seeded with both names, so that sound bytes in the wrong place fail too.
    return xxhash.xxh3_64_hexdigest(data, seed=xxhash.xxh3_64_intdigest(f"{entry}/{tensor}".encode()))


def _layer_names(layer: int) -> tuple[str, str]:
    return f"layers.{layer:03}.keys", f"layers.{layer:03}.values"


@dataclass(frozen=True)
class MemoryEntry:
    """Newly encoded KV on the CPU, already rounded to the dtype of its file."""

    spec: EntrySpec
    kv: KV
    anchors: Anchors

    def read(self, layer: int, into: Sequence[memoryview]) -> None:
        for buffer, half in zip(into, self.kv.layer(layer), strict=False):
            buffer[:] = as_bytes(half)  # Not `copy_`, which would start torch threads beside the compute.

    def read_anchors(self) -> Anchors:
        return self.anchors

    def serialise(self) -> bytes:
        tensors = {
            "anchors.rows": self.anchors.rows,
            "anchors.keys": self.anchors.kv.keys.contiguous(),
            "anchors.values": self.anchors.kv.values.contiguous(),
        }
        for layer in range(self.spec.geometry.layers):
            tensors.update(zip(_layer_names(layer), self.kv.layer(layer), strict=True))
        checksums = {name: _checksum(self.spec.name, name, as_bytes(t)) for name, t in tensors.items()}
        return safetensors.torch.save(tensors, metadata=checksums)


class FileEntry:
    """Holds its file open, so that eviction cannot take it from a running request.

    Reads go straight into the caller's buffer, without the GIL. They are not memory-mapped, because
    a mapped file that shrinks kills the process.
    """

    def __init__(self, spec: EntrySpec, path: Path) -> None:
        self.spec = spec
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        try:
            size = os.fstat(self._file).st_size
            self._data_start = 8 + int.from_bytes(os.pread(self._file, 8, 0), "little")
            if not self._data_start <= size <= spec.max_file_bytes:
                raise ValueError("its size is wrong")
            self._header = json.loads(os.pread(self._file, self._data_start - 8, 8))
            self._checksums = self._header.pop("__metadata__")
            if self._data_start + max(t["data_offsets"][1] for t in self._header.values()) != size:
                raise ValueError("its size is wrong")
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedEntry(spec.name, f"bad header: {error}") from error

    def read(self, layer: int, into: Sequence[memoryview]) -> None:
        self._read(_layer_names(layer)[: len(into)], into)

    def read_anchors(self) -> Anchors:
        rows = torch.empty(self.spec.anchors, dtype=torch.int64)
        kv = self.spec.geometry.empty(self.spec.anchors, torch.device("cpu"))
        if self.spec.anchors:
            for name, tensor in (("rows", rows), ("keys", kv.keys), ("values", kv.values)):
                self._read([f"anchors.{name}"], [as_bytes(tensor)])
        return Anchors(rows, kv)

    def verify(self) -> None:
        """Read everything, raising `DamagedEntry` at the first fault."""
        for name, tensor in self._header.items():
            try:
                start, end = tensor["data_offsets"]
                size = min(max(end - start, 0), self.spec.max_file_bytes)
            except (ValueError, LookupError, TypeError) as error:
                raise DamagedEntry(self.spec.name, f"bad header: {error!r}") from error
            self._read([name], [memoryview(bytearray(size))])

    def _read(self, names: Sequence[str], into: Sequence[memoryview]) -> None:
        """Read tensors that follow one another in the file, with one call."""
        try:
            offset = self._data_start + self._header[names[0]]["data_offsets"][0]
            complete = os.preadv(self._file, into, offset) == sum(map(len, into))
            for name, buffer in zip(names, into, strict=True):
                if not complete or _checksum(self.spec.name, name, buffer) != self._checksums[name]:
                    raise DamagedEntry(self.spec.name, f"{name} fails its checksum")
        except (OSError, LookupError, TypeError, OverflowError) as error:
            raise DamagedEntry(self.spec.name, f"cannot read {names[0]}: {error!r}") from error
