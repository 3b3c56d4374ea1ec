"""Measuring this machine: the name of its hardware, and the time and memory that work takes on it."""

import os
import platform
import re
import resource
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter

import torch

from qcfuse.errors import RequestError
from qcfuse.prompt.messages import passage_id_of
from qcfuse.types import Passage
from qcfuse.utils.processor import release_freed_memory


def drop_pages(folder: Path, passages: Iterable[Passage], tenant: str) -> None:
    """Evict these passages' KV files from the page cache, so that the next read comes from the disk."""
    if not hasattr(os, "posix_fadvise"):
        raise RequestError("This system cannot drop files from its page cache. Time them warm.")
    for passage in passages:
        passage_id = passage_id_of(passage, tenant)
        for path in (folder / passage_id[:2]).glob(f"{passage_id}-*"):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # Dirty pages would not be evicted.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return f"{name}, {torch.get_num_threads()} threads"


def memory_in_use(device: torch.device, *, peak: bool = False) -> int:
    """The bytes in use on the GPU, or by this process. Outside Linux, a process knows only its peak."""
    if device.type == "cuda":
        return (torch.cuda.max_memory_allocated if peak else torch.cuda.memory_allocated)(device)
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    status = Path("/proc/self/status").read_text()  # `ru_maxrss` would count the parent's peak too.
    return 1024 * int(status.split("VmHWM:" if peak else "VmRSS:")[1].split()[0])


def live_memory(device: torch.device) -> int:
    """`memory_in_use`, without the freed memory that glibc would keep for later."""
    release_freed_memory()
    return memory_in_use(device)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def median_seconds(
    works: Sequence[Callable[[], object]], device: torch.device, calls: int = 1
) -> list[float]:
    """The median time of one call of each function. They take turns, and the first round is a warm-up."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(6):
        for work, samples in zip(works, times, strict=True):
            started = perf_counter()
            for _ in range(calls):
                work()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            samples.append((perf_counter() - started) / calls)
    return [median(samples[1:]) for samples in times]
