"""Splitting a request's time into phases."""

from collections.abc import Mapping
from time import perf_counter


class Stopwatch:
    """Charges every moment since it started to exactly one phase."""

    def __init__(self) -> None:
        self.phases_ms: dict[str, float] = {}
        self._last = perf_counter()

    def lap(self, phase: str, parts_ms: Mapping[str, float] | None = None) -> None:
        """Charge the time since the last lap to `phase`, but for the parts of it timed elsewhere."""
        now, parts_ms = perf_counter(), parts_ms or {}
        rest_ms = (now - self._last) * 1000 - sum(parts_ms.values())
        for name, ms in (*parts_ms.items(), (phase, rest_ms)):
            self.phases_ms[name] = self.phases_ms.get(name, 0.0) + ms
        self._last = now

    def skip(self) -> None:
        """Charge the time since the last lap to nothing."""
        self._last = perf_counter()
