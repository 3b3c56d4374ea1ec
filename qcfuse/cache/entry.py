"""A cache entry is one chunk's KV and anchors, held either in memory or as a stored safetensors file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from qcfuse.cache.transfer import allocate_host_buffer
from qcfuse.fusion.interface import KV, Anchors, KVSpec
from qcfuse.store.kv_files import BY_LAYER, DISK, SHARED, Blob, TensorFile, checksum, layer_checksums

_HEADER_BYTES_PER_TENSOR = 160
_DTYPE_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.int64: "I64",
}


@dataclass(frozen=True)
class EntrySpec:
    """The name and shape that an entry must have. Reads go by this, and not by the file's header."""

    name: str
    kv_spec: KVSpec
    tokens: int
    anchors: int

    @property
    def layer_bytes(self) -> int:
        return self.tokens * self.kv_spec.token_bytes // self.kv_spec.layers

    @property
    def tensor_bytes(self) -> int:
        return (
            (self.tokens + self.anchors) * self.kv_spec.token_bytes
            + 8 * self.anchors
            + self.kv_spec.summary_bytes
        )

    @property
    def max_file_bytes(self) -> int:
        return (
            _HEADER_BYTES_PER_TENSOR * (2 * self.kv_spec.layers + 4 + bool(self.kv_spec.summary_bytes))
            + self.tensor_bytes
        )


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def _layer_names(layer: int) -> tuple[str, str]:
    return f"layers.{layer:03}.keys", f"layers.{layer:03}.values"


@dataclass(frozen=True, eq=False)
class MemoryEntry:
    """An entry in CPU or device memory, in the same dtype as its file."""

    spec: EntrySpec
    kv: KV
    anchors: Anchors
    summary: Tensor | None = None
    """A hybrid model's summary of the chunk for its recurrent layers."""
    tier: str = "disk"
    """The tier that served this hit. An entry that waits to be written counts as "disk"."""

    @property
    def place(self) -> str:
        return "device" if self.tier == "device" else "cpu"

    def read_anchors(self, depth: int) -> Anchors:
        """The anchors at the first `depth` layers."""
        return Anchors(self.anchors.rows, KV(*(half[:depth] for half in self.anchors.kv)))

    def read_summary(self) -> Tensor | None:
        return self.summary

    def serialise(self) -> list[memoryview]:
        """Build its safetensors file in parts. The library would copy all the KV, holding the GIL."""
        name, layers = self.spec.name, self.spec.kv_spec.layers
        stacked = {"anchors.keys": self.anchors.kv.keys, "anchors.values": self.anchors.kv.values}
        tensors = {"anchors.rows": self.anchors.rows, **stacked}
        tensors |= {} if self.summary is None else {"summary": self.summary}
        for layer, halves in enumerate(self.kv.layers()):
            tensors.update(zip(_layer_names(layer), halves, strict=True))
        data = {key: as_bytes(tensor) for key, tensor in tensors.items()}
        checksums = {key: checksum(name, key, raw) for key, raw in data.items()}
        checksums |= {BY_LAYER.format(key): layer_checksums(name, key, data[key], layers) for key in stacked}
        offsets = pairwise(accumulate(map(len, data.values()), initial=0))
        tensor_headers = {
            key: {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": bounds}
            for (key, tensor), bounds in zip(tensors.items(), offsets, strict=True)
        }
        header = json.dumps({"__metadata__": checksums, **tensor_headers}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        return [memoryview(len(header).to_bytes(8, "little") + header), *data.values()]


class StoredEntry(TensorFile):
    """An entry in a backend, whose tensors are read and checked only when they are asked for."""

    def __init__(self, spec: EntrySpec, blob: Blob) -> None:
        super().__init__(spec.name, blob)
        self.spec, self.tier = spec, SHARED if blob.place == SHARED else DISK
        if self.size > spec.max_file_bytes:
            raise self.damage("its size is wrong")

    def read(self, layer: int, into: Sequence[memoryview]) -> None:
        """Fill one buffer with a layer's keys, or two with its keys and values."""
        self._read(_layer_names(layer)[: len(into)], into)

    @property
    def place(self) -> str:
        return self.blob.place

    def read_anchors(self, depth: int) -> Anchors:
        """Read the anchors of the first `depth` layers. Without per-layer checksums, all are read."""
        spec, by_layer = self.spec, BY_LAYER.format("anchors.keys") in self._checksums
        kv_spec = replace(spec.kv_spec, layers=depth) if by_layer else spec.kv_spec
        rows = torch.empty(spec.anchors, dtype=torch.int64)
        kv = kv_spec.empty(spec.anchors, torch.device("cpu"))
        if spec.anchors:
            self._read(["anchors.rows"], [as_bytes(rows)])
        if kv.keys.numel():
            for name, half in zip(KV._fields, kv, strict=True):
                self._read([f"anchors.{name}"], [as_bytes(half)], depth if by_layer else 0)
        return Anchors(rows, KV(kv.keys[:depth], kv.values[:depth]))

    def read_summary(self) -> Tensor | None:
        kv_spec = self.spec.kv_spec
        if not kv_spec.summary_bytes:
            return None
        summary = torch.empty(kv_spec.summary, dtype=kv_spec.summary_dtype)
        self._read(["summary"], [as_bytes(summary)])
        return summary

    def load(self, device: torch.device) -> MemoryEntry:
        """Read the whole entry into host memory that `device` can copy from."""
        spec, kv_spec = self.spec, self.spec.kv_spec
        data = allocate_host_buffer(spec.tokens * kv_spec.token_bytes, device)
        for layer, halves in enumerate(data.reshape(2, kv_spec.layers, -1).swapaxes(0, 1)):
            self.read(layer, [half.data for half in halves])
        shape = (2, kv_spec.layers, spec.tokens, kv_spec.kv_heads, kv_spec.head_size)
        kv = KV(*torch.from_numpy(data).view(kv_spec.dtype).view(shape))
        return MemoryEntry(spec, kv, self.read_anchors(kv_spec.layers), self.read_summary())


Entry = MemoryEntry | StoredEntry
