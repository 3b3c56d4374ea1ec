"""The threads that read KV files, and how fast they have lately been."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from qcfuse.kv.backend import DISK, PAGE_CACHE, SHARED

T = TypeVar("T")

# An SSD needs many reads at once. The page cache needs only a thread for each core.
THREADS = {DISK: 16, PAGE_CACHE: min(8, os.cpu_count() or 1), SHARED: 8}
LEAST_SHARED_RATE = 5e6
"""Bytes a second. A shared store that is slower is left alone."""
_OVERSLEPT_S = 0.002


def device_threads(count: int, name: str, device: torch.device) -> ThreadPoolExecutor:
    """A thread that did not choose its GPU would make a context on the first one."""
    choose = None if device.index is None else lambda: torch.cuda.set_device(device)
    return ThreadPoolExecutor(count, f"qcfuse-{name}", choose)


def when_all(parts: Sequence[Future[Any]], then: Callable[[], T]) -> Future[T]:
    """`then` runs on the thread that finishes the last part, unless a part failed."""
    whole: Future[T] = Future()
    left, lock = set(parts), threading.Lock()
    held = [then]  # Let go once it has run: a future keeps its callbacks, and `then` holds a buffer.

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


class Readers:
    """Reads from the disk, the page cache and a shared store have separate threads, and separate rates."""

    def __init__(self, device: torch.device) -> None:
        self.threads = {place: device_threads(count, place, device) for place, count in THREADS.items()}
        self.bytes_read = 0
        self.cap: float | None = None
        """For benchmarks: the most bytes a second."""
        self._lock = threading.Lock()
        self._running: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._busy_s = dict.fromkeys(THREADS, 0.0)
        self._counted_to = dict.fromkeys(THREADS, 0.0)
        self._rates: dict[str, float] = {}
        self._free_at = 0.0

    @property
    def idle(self) -> bool:
        return not self._running.total()

    def read(self, place: str, size: int, work: Callable[[], T]) -> Future[T]:
        """Queue `work`, which reads `size` bytes from that place."""
        return self.threads[place].submit(self._timed, place, size, work)

    def rate(self, place: str) -> float | None:
        """Bytes a second while any read was running, or None before the first.

        A shared store counts as slow until it has been timed, since a request would wait for any mistake.
        """
        with self._lock:
            if self._bytes[place]:
                new = self._bytes.pop(place) / self._busy_s[place]
                old, self._busy_s[place] = self._rates.get(place, new), 0.0
                # Too high a rate makes a request wait, so a small rise counts only by half.
                self._rates[place] = (old + new) / 2 if old < new < old * 2 else new
            return self._rates.get(place, LEAST_SHARED_RATE if place == SHARED else None)

    def close(self) -> None:
        for threads in self.threads.values():
            threads.shutdown(wait=False)

    def _timed(self, place: str, size: int, work: Callable[[], T]) -> T:
        started = time.perf_counter()
        with self._lock:
            if not self._running[place]:
                self._counted_to[place] = started
            self._running[place] += 1
            if self.cap:  # An idle disk saves up no credit. A sleep that ran a little over is made good.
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
