"""Where a request's time goes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple


class Span(NamedTuple):
    name: str
    layer: int | None
    """None for a whole phase."""
    start_ms: float
    end_ms: float


class Stopwatch:
    """Charges every moment since it started to exactly one phase. Spans within phases may overlap."""

    def __init__(self) -> None:
        self.phases_ms: dict[str, float] = {}
        self.spans: list[Span] = []
        self._started = perf_counter()
        self._last_ms = 0.0

    def now_ms(self) -> float:
        return (perf_counter() - self._started) * 1000

    def lap(self, phase: str, parts_ms: Mapping[str, float] | None = None) -> None:
        """Charge the time since the last lap to `phase`, but for the parts of it timed elsewhere."""
        now_ms, parts_ms = self.now_ms(), parts_ms or {}
        rest_ms = now_ms - self._last_ms - sum(parts_ms.values())
        for name, ms in (*parts_ms.items(), (phase, rest_ms)):
            self.phases_ms[name] = self.phases_ms.get(name, 0.0) + ms
        self.spans.append(Span(phase, None, self._last_ms, now_ms))
        self._last_ms = now_ms

    def skip(self) -> None:
        """Charge the time since the last lap to nothing."""
        self._last_ms = self.now_ms()

    @contextmanager
    def span(self, name: str, layer: int) -> Iterator[None]:
        """Safe to use from any thread."""
        start_ms = self.now_ms()
        yield
        self.spans.append(Span(name, layer, start_ms, self.now_ms()))
