"""The memory tiers, which hold whole KV entries above the disk, in CPU memory and in device memory."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from weakref import WeakSet

import torch

from qcfuse.cache.entry import EntrySpec, MemoryEntry, StoredEntry
from qcfuse.cache.eviction import make_policy
from qcfuse.cache.eviction.policy import BudgetedCache, Visit
from qcfuse.cache.transfer import allocate_host_buffer
from qcfuse.fusion.interface import KV
from qcfuse.store.kv_files import passage_id_of_entry


@dataclass(frozen=True)
class _Resident:
    entry: MemoryEntry
    holds: WeakSet[MemoryEntry] = field(default_factory=WeakSet)
    """One copy of the entry object for each request that uses it. While any lives, it is pinned."""


class MemoryTiers:
    """The CPU and device tiers. An entry is in one at most: a hit promotes it, and eviction demotes it.

    Only one thread at a time may move entries. It copies outside the lock, so that no request waits for it.
    """

    def __init__(self, device: torch.device, device_budget: int, cpu_budget: int, eviction: str) -> None:
        self._device = device
        self._tiers = {
            name: BudgetedCache[str, _Resident](
                budget, make_policy(eviction, of_passages=True), lambda held: bool(held.holds)
            )
            for name, budget in (("device", device_budget), ("cpu", cpu_budget))
            if budget
        }
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._tiers)

    def usage(self) -> dict[str, int]:
        return {name: tier.used for name, tier in self._tiers.items()}

    def names(self) -> list[str]:
        with self._lock:
            return [name for tier in self._tiers.values() for name in tier]

    def pin(self, name: str) -> MemoryEntry | None:
        with self._lock:
            for level, tier in self._tiers.items():
                if resident := tier.peek(name):
                    resident.holds.add(hold := replace(resident.entry, tier=level))
                    return hold
        return None

    def see(self, names: Sequence[str]) -> None:
        """Tell the eviction policies that these entries have served a request."""
        with self._lock:
            for tier in self._tiers.values():
                for name in names:
                    tier.see(Visit(monotonic(), [name], ["passage"], 1))

    def promote(self, name: str) -> bool:
        """Move an entry from the CPU to the device if room can be made. Returns whether a tier has it."""
        with self._lock:
            resident = self._tiers["cpu"].peek(name) if len(self._tiers) == 2 else None
            held = any(tier.peek(name) for tier in self._tiers.values())
        if resident:
            self._move(resident.entry.spec, "device", lambda: resident.entry)
        return held

    def admit(self, entry: StoredEntry) -> None:
        """Read an entry that is in no tier into the lowest tier whose budget is large enough."""
        if levels := [level for level, tier in self._tiers.items() if entry.spec.tensor_bytes <= tier.budget]:
            self._move(entry.spec, levels[-1], lambda: entry.load(self._device))

    def forget(self, passage_ids: Collection[str]) -> list[str]:
        with self._lock:
            gone = [
                (tier, n)
                for tier in self._tiers.values()
                for n in tier
                if passage_id_of_entry(n) in passage_ids
            ]
            return [name for tier, name in gone if tier.pop(name)]

    def _move(self, spec: EntrySpec, level: str, source: Callable[[], MemoryEntry]) -> None:
        """Move an entry into a tier that can make room. What the device tier evicts goes to the CPU."""
        with self._lock:
            if (evicted := self._tiers[level].make_room(spec.tensor_bytes)) is None:
                return
        entry = source()
        device = self._device if level == "device" else "cpu"
        summary = None if entry.summary is None else entry.summary.to(device)
        moved = _Resident(MemoryEntry(spec, self._copied(entry.kv, level), entry.anchors, summary))
        with self._lock:
            for tier in self._tiers.values():
                tier.pop(spec.name)
            self._tiers[level].put(spec.name, moved, spec.tensor_bytes)
        for resident in evicted if level == "device" and "cpu" in self._tiers else ():
            self._move(resident.entry.spec, "cpu", partial(replace, resident.entry))

    def _copied(self, kv: KV, level: str) -> KV:
        if level == "device":
            return KV(*(half.to(self._device) for half in kv))
        if not kv.keys.is_cuda:
            return kv
        pinned = torch.from_numpy(allocate_host_buffer(2 * kv.keys.nbytes, self._device)).view(kv.keys.dtype)
        targets = pinned.view(2, *kv.keys.shape)
        return KV(*(target.copy_(half) for target, half in zip(targets, kv, strict=True)))
