"""Sizing the caches in memory from what is free, and holding new KV to the disk's budget."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from rich.filesize import decimal

from qcfuse.config import Settings
from qcfuse.progress import notice

log = logging.getLogger(__name__)

# The rest is for activations, running requests' KV, and whatever else the machine runs.
_TIER_SHARE = 0.25
_ANCHOR_SHARE = 0.1
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


class Budgets(NamedTuple):
    """In bytes, for one rank."""

    device: int
    cpu: int
    anchors: int
    description: str


def free_memory(device: torch.device) -> tuple[int, int]:
    """The device's, which is 0 for the CPU, and the host's within a container's limit."""
    host = psutil.virtual_memory().available
    for names in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # There is no such group, or it has no limit.
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            host = min(host, max(limit - used, limit // 4))  # Much of what is used is page cache.
    return (torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0), host


def choose_budgets(settings: Settings, free_device: int, free_host: int, ranks: int = 1) -> Budgets:
    """Without a GPU the tiers stay off, since the page cache is then about as quick as they would be."""
    device = cpu = 0
    anchors = settings.memory_budget // ranks
    if free_device:
        device, cpu = (
            min(int(free * _TIER_SHARE), settings.disk_budget) for free in (free_device, free_host)
        )
        anchors = min(anchors, int(free_device * _ANCHOR_SHARE))
    device = device if settings.device_budget is None else settings.device_budget
    cpu = (cpu if settings.cpu_budget is None else settings.cpu_budget) // ranks
    tiers = [
        f"{name} tier {decimal(size) if size else 'off'} ({'auto' if given is None else 'as set'})"
        for name, size, given in (
            ("device", device, settings.device_budget),
            ("CPU", cpu, settings.cpu_budget),
        )
    ]
    description = (
        f"KV in memory{', for each rank' * (ranks > 1)}: {', '.join(tiers)}, anchors {decimal(anchors)}."
    )
    if free_device and 0 in (settings.device_budget, settings.cpu_budget):
        description += " A GPU needs the tiers to win: set their budgets to auto."
    return Budgets(device, cpu, anchors, description)


def first_that_fits(sizes: Sequence[int], budget: int, progress: bool) -> int:
    """From which of these entries on the disk holds them all. Encoding more would only evict them again."""
    total, first = sum(sizes), 0
    if progress:
        notice(f"The KV of {len(sizes):,} chunks takes {decimal(total)} of a budget of {decimal(budget)}.")
    while total > budget:
        total -= sizes[first]
        first += 1
    if first:
        log.warning(
            f"The disk budget ({decimal(budget)}) holds the KV of {len(sizes) - first:,} of "
            f"{len(sizes):,} chunks. The rest will be computed when they are asked for."
        )
    return first
