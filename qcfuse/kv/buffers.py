"""Host memory for KV: pinned for a GPU, and used again so that no request waits for new pages."""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_STEP = 2 << 20
_KEPT = 8


def host_bytes(size: int, device: torch.device) -> Bytes:
    """Memory that `device` can copy from by itself.

    Torch's own pinned memory comes in powers of 2, and is never given back. This has the size that is
    asked for, and goes back to the system with its last view.
    """
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Where there are no huge pages, it is only slower to fill.
        pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, np.uint8)
    if device.type == "cuda":
        cuda, address = torch.cuda.cudart(), block.ctypes.data
        with torch.cuda.device(device):
            torch.cuda.check_error(cuda.cudaHostRegister(address, size, 0))
        weakref.finalize(block, lambda _: cuda.cudaHostUnregister(address), pages).atexit = False
    return block


class Buffers:
    """A buffer comes back by itself when its last view goes, so none is handed out while it is in use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: deque[Bytes] = deque(maxlen=_KEPT)

    def take(self, size: int) -> Bytes:
        block = np.empty(0, np.uint8)
        try:
            while len(block) < size:  # The latest is the likeliest to be in the processor's cache.
                block = self._free.pop()
        except IndexError:  # With room to spare, so that a slightly longer prompt needs no new ones.
            block = host_bytes(-(-(size + size // 4) // _STEP) * _STEP, self._device)
        lent = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(lent, self._free.append, block)
        return lent
