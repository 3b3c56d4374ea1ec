"""What a figure was measured on, and the memory that it took."""

import platform
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import torch


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return f"{name}, {torch.get_num_threads()} threads"


def memory_in_use(device: torch.device, *, peak: bool = False) -> int:
    """In bytes: the GPU's, or this process's own. Outside Linux, a process knows only its peak."""
    if device.type == "cuda":
        return (torch.cuda.max_memory_allocated if peak else torch.cuda.memory_allocated)(device)
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    status = Path("/proc/self/status").read_text()  # `ru_maxrss` would count the parent's peak too.
    return 1024 * int(status.split("VmHWM:" if peak else "VmRSS:")[1].split()[0])
