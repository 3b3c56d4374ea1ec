"""One chunk's KV, in memory or in a file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import safetensors.torch
import torch
from torch import Tensor

from qcfuse.fusion.seam import KV, Anchors, Geometry
from qcfuse.store.kv.tensor_file import DamagedEntry, TensorFile, checksum

_HEADER_BYTES_PER_TENSOR = 160


@dataclass(frozen=True)
class EntrySpec:
    """What an entry must hold. A file's own word is never taken for it."""

    name: str
    geometry: Geometry
    tokens: int
    anchors: int

    @property
    def tensor_bytes(self) -> int:
        return (self.tokens + self.anchors) * self.geometry.token_bytes + 8 * self.anchors

    @property
    def max_file_bytes(self) -> int:
        return _HEADER_BYTES_PER_TENSOR * (2 * self.geometry.layers + 4) + self.tensor_bytes


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _layer_names(layer: int) -> tuple[str, str]:
    return f"layers.{layer:03}.keys", f"layers.{layer:03}.values"


@dataclass(frozen=True, eq=False)
class MemoryEntry:
    """KV as its file has it, in the CPU's memory or the device's."""

    spec: EntrySpec
    kv: KV
    anchors: Anchors
    layers: Sequence[KV] = ()
    """Views of `kv`, made once: making a view costs as much as queuing its copy."""
    tier: str = "disk"

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", self.layers or [KV(*pair) for pair in zip(*self.kv, strict=True)])

    @classmethod
    def of(cls, entry: "FileEntry") -> "MemoryEntry":
        kv = entry.spec.geometry.empty(entry.spec.tokens, torch.device("cpu"))
        for layer in range(entry.spec.geometry.layers):
            entry.read(layer, [as_bytes(half) for half in kv.layer(layer)])
        return cls(entry.spec, kv, entry.read_anchors())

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
        checksums = {name: checksum(self.spec.name, name, as_bytes(t)) for name, t in tensors.items()}
        return safetensors.torch.save(tensors, metadata=checksums)


class FileEntry(TensorFile):
    tier = "disk"
    meter: Callable[[int, float], None] | None = None
    """Is told the bytes of each layer that is read, and when the read began."""

    def __init__(self, spec: EntrySpec, path: Path) -> None:
        super().__init__(spec.name, path)
        self.spec = spec
        if self.size > spec.max_file_bytes:
            raise DamagedEntry(spec.name, "its size is wrong")

    def read(self, layer: int, into: Sequence[memoryview]) -> None:
        """Fill one buffer with a layer's keys, or two with its keys and values."""
        started = perf_counter()
        self._read(_layer_names(layer)[: len(into)], into)
        if self.meter:
            self.meter(sum(map(len, into)), started)

    def read_anchors(self) -> Anchors:
        rows = torch.empty(self.spec.anchors, dtype=torch.int64)
        kv = self.spec.geometry.empty(self.spec.anchors, torch.device("cpu"))
        if self.spec.anchors:
            for name, tensor in (("rows", rows), ("keys", kv.keys), ("values", kv.values)):
                self._read([f"anchors.{name}"], [as_bytes(tensor)])
        return Anchors(rows, kv)


Entry = MemoryEntry | FileEntry
