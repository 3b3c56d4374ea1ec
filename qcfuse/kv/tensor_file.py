"""A safetensors file whose tensors are read and checked one by one. Needs no torch."""

import json
from collections.abc import Sequence

import xxhash

from qcfuse.kv.backend import SHARED, Blob

_MOST_HEADER_BYTES = 1 << 20
_CHECKSUM_DIGITS = 16
BY_LAYER = "{}.layers"
"""Names a tensor's `layer_checksums` in the metadata. A file need not have them."""


class DamagedEntry(Exception):
    """Its `place` has the damaged copy. None means that a shared store did not deliver: a mere miss."""

    def __init__(self, name: str, reason: str, place: str | None) -> None:
        super().__init__(reason)
        self.name, self.place = name, place


def checksum(entry: str, tensor: str, data: memoryview) -> str:
    # Seeded with both names, so that sound bytes in the wrong place fail too.
    return xxhash.xxh3_64_hexdigest(data, seed=xxhash.xxh3_64_intdigest(f"{entry}/{tensor}".encode()))


def layer_checksums(entry: str, tensor: str, data: memoryview, layers: int) -> str:
    """One for each of a stacked tensor's layers, end to end, so that its first layers can be read alone."""
    size = len(data) // max(layers, 1)
    return "".join(checksum(entry, f"{tensor}/{n}", data[n * size : (n + 1) * size]) for n in range(layers))


class TensorFile:
    """Making one reads its header, and raises `DamagedEntry` if that is not sound."""

    def __init__(self, name: str, blob: Blob) -> None:
        self._name, self.blob, self.size = name, blob, blob.size
        try:
            blob.read(0, [memoryview(length := bytearray(8))])
            self._data_start = 8 + int.from_bytes(length, "little")
            if self._data_start > min(self.size, _MOST_HEADER_BYTES):
                raise ValueError("its size is wrong")
            blob.read(8, [memoryview(header := bytearray(self._data_start - 8))])
            self._header = json.loads(header)
            self._checksums = self._header.pop("__metadata__")
            if self._data_start + max(t["data_offsets"][1] for t in self._header.values()) != self.size:
                raise ValueError("its size is wrong")
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise self.damage(f"bad header: {error}", error) from error

    def damage(self, reason: str, cause: Exception | None = None) -> DamagedEntry:
        if (place := self.blob.place) == SHARED and isinstance(cause, OSError):
            return DamagedEntry(self._name, str(cause), None)
        return DamagedEntry(self._name, reason, place)

    def verify(self) -> None:
        """Read everything, raising `DamagedEntry` at the first fault."""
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
            # The last first: it is the likeliest to be in the processor's cache still.
            for name, buffer in zip(names[::-1], into[::-1], strict=True):
                if layers:
                    sums = layer_checksums(self._name, name, buffer, layers)
                    sound = self._checksums[BY_LAYER.format(name)][: len(sums)] == sums
                else:
                    sound = checksum(self._name, name, buffer) == self._checksums[name]
                if not (complete and sound):
                    raise self.damage(f"{name} fails its checksum")
        except (OSError, LookupError, TypeError, OverflowError) as error:
            raise self.damage(f"cannot read {names[0]}: {error!r}", error) from error
