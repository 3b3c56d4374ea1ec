"""Splitting a request's time into phases."""

from time import perf_counter


class Stopwatch:
    """Charges every moment since it started to exactly one phase."""

    def __init__(self) -> None:
        self.phases_ms: dict[str, float] = {}
        self._last = perf_counter()

    def lap(self, phase: str) -> None:
        """Charge the time since the last lap to `phase`."""
        now = perf_counter()
        self.phases_ms[phase] = self.phases_ms.get(phase, 0.0) + (now - self._last) * 1000
        self._last = now
