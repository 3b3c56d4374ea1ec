"""Timing passes for the planner, without ever waiting for the device."""

from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch


class Stopwatch:
    """It runs from when it is made."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start = self._end = self._now()

    def stop(self) -> None:
        self._end = self._now()

    def seconds(self) -> float | None:
        """None while the device is still at work."""
        if not self._on_gpu:
            return self._end - self._start
        return self._start.elapsed_time(self._end) / 1000 if self._end.query() else None

    def _now(self) -> Any:
        if not self._on_gpu:
            return perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event


Passes = Sequence[tuple[Stopwatch, float]]
"""Each with the share of it that counts."""


class Lessons:
    """Times that the planner is to learn once they are known."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Passes, Callable[[float], None]]] = deque()

    def add(self, passes: Passes, learn: Callable[[float], None]) -> None:
        self._waiting.append((passes, learn))
        self.settle()

    def settle(self) -> None:
        while self._waiting and self._waiting[0][0][-1][0].seconds() is not None:
            passes, learn = self._waiting.popleft()
            learn(sum(share * (watch.seconds() or 0) for watch, share in passes))
