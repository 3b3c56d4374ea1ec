"""Moves KV bytes: reader threads, a deadline for reads, pinned host buffers and copies to the GPU."""

import mmap
import os
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qcfuse.errors import StoreError
from qcfuse.store.kv_files import DISK, PAGE_CACHE, SHARED

T = TypeVar("T")
Bytes = NDArray[np.uint8]

# An SSD needs many reads at once. The page cache needs only a thread for each core.
READER_THREADS = {DISK: 16, PAGE_CACHE: min(8, os.cpu_count() or 1), SHARED: 8}
MIN_SHARED_RATE = 5e6
"""In bytes a second. A shared store that is slower than this is treated as unavailable."""
_OVERSLEPT_S = 0.002
_BUFFER_STEP_BYTES = 2 << 20
_MAX_FREE_BUFFERS = 8


def device_thread_pool(count: int, name: str, device: torch.device) -> ThreadPoolExecutor:
    """A thread pool bound to `device`. An unbound thread would make a CUDA context on the first GPU."""
    choose = None if device.index is None else lambda: torch.cuda.set_device(device)
    return ThreadPoolExecutor(count, f"qcfuse-{name}", choose)


def when_all(parts: Sequence[Future[Any]], then: Callable[[], T]) -> Future[T]:
    """A future for `then`, which runs on the thread that finishes the last part, unless a part failed."""
    whole: Future[T] = Future()
    left, lock = set(parts), threading.Lock()
    held = [then]  # Dropped once it has run: a future keeps its callbacks, and `then` holds a buffer.

    def finished(part: Future[Any]) -> None:
        with lock:
            left.remove(part)
            if not held or (left and not part.exception()):
                return
            last_step = held.pop()
        if whole.set_running_or_notify_cancel():
            try:
                part.result()
                whole.set_result(last_step())
            except Exception as error:
                whole.set_exception(error)

    if not parts:
        whole.set_result(then())
    for part in parts:
        part.add_done_callback(finished)
    return whole


class ReaderPool:
    """The threads that read KV. The disk, page cache and shared store each have a pool and a rate."""

    def __init__(self, device: torch.device) -> None:
        self.threads = {
            place: device_thread_pool(count, place, device) for place, count in READER_THREADS.items()
        }
        self.bytes_read = 0
        self.cap: float | None = None
        """A limit in bytes a second, with which benchmarks imitate a slower disk."""
        self._lock = threading.Lock()
        self._running: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._busy_s = dict.fromkeys(READER_THREADS, 0.0)
        self._counted_to = dict.fromkeys(READER_THREADS, 0.0)
        self._rates: dict[str, float] = {}
        self._free_at = 0.0

    @property
    def idle(self) -> bool:
        return not self._running.total()

    def read(self, place: str, size: int, work: Callable[[], T]) -> Future[T]:
        """Queue `work`, which reads `size` bytes from that place."""
        return self.threads[place].submit(self._timed, place, size, work)

    def rate(self, place: str) -> float | None:
        """The recent bytes a second of a place while it was busy, or None before its first read.

        A shared store counts as slow until it has been timed, since an overestimate makes a request wait.
        """
        with self._lock:
            if self._bytes[place]:
                new = self._bytes.pop(place) / self._busy_s[place]
                old, self._busy_s[place] = self._rates.get(place, new), 0.0
                # Too high a rate makes a request wait, so a small rise counts only by half.
                self._rates[place] = (old + new) / 2 if old < new < old * 2 else new
            return self._rates.get(place, MIN_SHARED_RATE if place == SHARED else None)

    def close(self) -> None:
        for threads in self.threads.values():
            threads.shutdown(wait=False)

    def _timed(self, place: str, size: int, work: Callable[[], T]) -> T:
        started = time.perf_counter()
        with self._lock:
            if not self._running[place]:
                self._counted_to[place] = started
            self._running[place] += 1
            if self.cap:  # Idle time earns no credit, but a sleep that overran slightly is made up for.
                behind = started < self._free_at + _OVERSLEPT_S
                self._free_at = (self._free_at if behind else started) + size / self.cap
            due = self._free_at
        delivered = 0  # A read that fails at once must not make its place seem fast.
        try:
            result, delivered = work(), size
            return result
        finally:
            if (early_s := due - time.perf_counter()) > 0:
                time.sleep(early_s)
            with self._lock:
                now = time.perf_counter()
                self._busy_s[place] += now - self._counted_to[place]
                self._counted_to[place] = now
                self._running[place] -= 1
                self._bytes[place] += delivered
                self.bytes_read += delivered


class IODeadline:
    """Limits a forward pass to `deadline_s` of waiting for reads in total. None sets no limit.

    Tensor-parallel ranks must make the same collective calls, so a rank whose read fails cannot raise. It
    records the failure here and goes on with zeros. Afterwards all ranks agree to discard the pass.
    """

    def __init__(self, deadline_s: float | None = None) -> None:
        self._deadline_s = deadline_s
        self.reset()

    def reset(self) -> None:
        self.failure: Exception | None = None
        self.waited_s = 0.0

    def wait(self, work: Future[T]) -> T | None:
        """Wait for the result. Returns None if this or any earlier read of the pass has failed."""
        started, deadline_s = monotonic(), self._deadline_s
        try:
            if self.failure is None:
                return work.result(None if deadline_s is None else max(deadline_s - self.waited_s, 0))
        except Exception as error:  # Whatever the error, this rank must stay in step with the others.
            self.failure = (
                error if work.done() else StoreError(f"the disk missed its deadline of {deadline_s:g} s")
            )
        finally:
            self.waited_s += monotonic() - started
        work.cancel()
        return None


def allocate_host_buffer(size: int, device: torch.device) -> Bytes:
    """Allocate host memory, which is pinned if `device` is a GPU.

    Torch's pinned memory comes in powers of 2, and is never given back. This has exactly the size that is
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


class HostBuffers:
    """Reuses host buffers, so that no request waits for new pages. Each returns when its last view dies."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: deque[Bytes] = deque(maxlen=_MAX_FREE_BUFFERS)

    def take(self, size: int) -> Bytes:
        block = np.empty(0, np.uint8)
        try:
            while len(block) < size:  # The latest is the likeliest to be in the processor's cache.
                block = self._free.pop()
        except IndexError:  # Allocate extra, so that a slightly longer prompt needs no new buffer.
            block = allocate_host_buffer(
                -(-(size + size // 4) // _BUFFER_STEP_BYTES) * _BUFFER_STEP_BYTES, self._device
            )
        lent = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(lent, self._free.append, block)
        return lent


class PendingUpload(NamedTuple):
    """Tensors that an `Uploader` may still be filling."""

    tensors: Sequence[Tensor]
    event: Any = None
    """Marks the end of the copies, if there are any. The tensors are then views of one allocation."""

    def claim(self) -> Sequence[Tensor]:
        """Make this thread's stream wait for the copies, and return the tensors."""
        if self.event is not None and (first := self.tensors[0]).is_cuda:
            stream = torch.cuda.current_stream(first.device)
            stream.wait_event(self.event)
            first.record_stream(stream)  # Else the next copy could take their memory too soon.
        return self.tensors


class Uploader:
    """Copies to `device` on a separate stream, beside the compute. To a CPU, it copies synchronously."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device)
        self._stream = self._backend.Stream(device) if device.type == "cuda" else self._backend.Stream()
        self._copying: list[tuple[Any, Sequence[Tensor]]] = []
        """The sources of unfinished copies, which are kept so that their memory is not reused too soon."""
        self._lock = threading.Lock()

    @torch.inference_mode()
    def upload(self, parts: Sequence[Tensor]) -> PendingUpload:
        """Start copying `parts`. Each must be contiguous, and pinned unless it is newly encoded."""
        sizes = [part.numel() for part in parts]
        with self._lock, self._backend.stream(self._stream):
            self._copying = [pair for pair in self._copying if not pair[0].query()]
            joined = torch.empty(sum(sizes), dtype=parts[0].dtype, device=self._device)
            copies = list(map(Tensor.view_as, joined.split(sizes), parts))
            torch._foreach_copy_(copies, list(parts), non_blocking=True)
            event = self._backend.Event()
            event.record(self._stream)
            self._copying.append((event, parts))
        return PendingUpload(copies, event)
