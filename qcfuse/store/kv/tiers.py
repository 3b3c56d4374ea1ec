"""Whole KV entries held above the disk, in CPU memory and in the device's."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from weakref import WeakSet

import torch

from qcfuse.eviction import make_policy
from qcfuse.eviction.budgeted import Budgeted
from qcfuse.eviction.policy import Visit
from qcfuse.fusion.seam import KV
from qcfuse.store.kv.entry import EntrySpec, FileEntry, MemoryEntry
from qcfuse.store.kv.files import owner_in


@dataclass(frozen=True)
class _Resident:
    entry: MemoryEntry
    holds: WeakSet[MemoryEntry] = field(default_factory=WeakSet)
    """Each request that uses the entry has an object of its own. While one lives, the entry stays."""


class Tiers:
    """An entry is in one tier at most. Each hit moves it a tier up, and eviction moves it a tier down."""

    def __init__(self, device: torch.device, device_budget: int, cpu_budget: int, eviction: str) -> None:
        self._device = device
        self._tiers = {
            name: Budgeted[str, _Resident](budget, make_policy(eviction), lambda held: bool(held.holds))
            for name, budget in (("device", device_budget), ("cpu", cpu_budget))
            if budget
        }
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._tiers)

    def usage(self) -> dict[str, int]:
        return {name: tier.used for name, tier in self._tiers.items()}

    def hold(self, name: str) -> MemoryEntry | None:
        with self._lock:
            for level, tier in self._tiers.items():
                if resident := tier.peek(name):
                    resident.holds.add(hold := replace(resident.entry, tier=level))
                    return hold
        return None

    def see(self, names: Sequence[str]) -> None:
        """Tell the policies that these entries have served a request."""
        with self._lock:
            for tier in self._tiers.values():
                for name in names:
                    tier.see(Visit(monotonic(), [name], ["passage"], 1))

    def promote(self, name: str) -> bool:
        """Move an entry up if there is room to be made. Returns whether it is in any tier."""
        with self._lock:
            device, cpu = self._tiers.get("device"), self._tiers.get("cpu")
            if device and cpu and (resident := cpu.peek(name)):
                if (evicted := device.make_room(self._size(resident.entry.spec, "device"))) is not None:
                    cpu.pop(name)
                    self._move_down(evicted)
                    self._put(resident.entry, "device")
                return True
            return any(tier.peek(name) for tier in self._tiers.values())

    def admit(self, entry: FileEntry) -> None:
        """Read an entry that is in no tier into the lowest that is large enough."""
        sizes = {level: self._size(entry.spec, level) for level in self._tiers}
        if levels := [level for level, tier in self._tiers.items() if sizes[level] <= tier.budget]:
            loaded = MemoryEntry.of(entry)
            with self._lock:
                if (evicted := self._tiers[levels[-1]].make_room(sizes[levels[-1]])) is not None:
                    self._move_down(evicted if levels[-1] == "device" else ())
                    self._put(loaded, levels[-1])

    def forget(self, owners: Collection[str]) -> list[str]:
        with self._lock:
            gone = [(tier, n) for tier in self._tiers.values() for n in tier if owner_in(n) in owners]
            return [name for tier, name in gone if tier.pop(name)]

    def _move_down(self, evicted: Sequence[_Resident]) -> None:
        for resident in evicted if "cpu" in self._tiers else ():
            if self._tiers["cpu"].make_room(self._size(resident.entry.spec, "cpu")) is not None:
                self._put(resident.entry, "cpu")

    def _pins(self, level: str) -> bool:
        """A GPU copies from pinned memory by itself, at the speed of its bus."""
        return level == "cpu" and self._device.type == "cuda"

    def _size(self, spec: EntrySpec, level: str) -> int:
        if not self._pins(level):
            return spec.tensor_bytes
        kv_bytes = spec.tokens * spec.geometry.token_bytes  # Pinned memory comes in powers of 2.
        return spec.tensor_bytes - kv_bytes + (1 << (kv_bytes - 1).bit_length())

    def _put(self, entry: MemoryEntry, level: str) -> None:
        halves = [half.to(self._device if level == "device" else "cpu") for half in entry.kv]
        kv = KV(*(half.pin_memory() if self._pins(level) else half for half in halves))
        moved = MemoryEntry(entry.spec, kv, entry.anchors)
        self._tiers[level].put(entry.spec.name, _Resident(moved), self._size(entry.spec, level))
