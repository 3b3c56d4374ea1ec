"""Times the phases of a request."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple


class Interval(NamedTuple):
    name: str
    layer: int | None
    """None for a whole phase."""
    start_ms: float
    end_ms: float


class Trace:
    """A request's timeline. Each moment counts for one phase, and intervals within phases may overlap.

    `observe` is a callback that gets the request's `ScoredPrompt`, if that is made in this process.
    """

    def __init__(self, observe: Callable[[Any], object] | None = None) -> None:
        self.observe = observe
        self.phases_ms: dict[str, float] = {}
        self.intervals: list[Interval] = []
        self._started = perf_counter()
        self._last_ms = 0.0
        self._layer: tuple[int, float] | None = None

    def now_ms(self) -> float:
        return (perf_counter() - self._started) * 1000

    def end_phase(self, phase: str, parts_ms: Mapping[str, float] | None = None) -> None:
        """Charge the time since the last lap to `phase`, except the `parts_ms` that were timed apart."""
        self.mark_layer(None)
        now_ms, parts_ms = self.now_ms(), parts_ms or {}
        rest_ms = now_ms - self._last_ms - sum(parts_ms.values())
        for name, ms in (*parts_ms.items(), (phase, rest_ms)):
            self.phases_ms[name] = self.phases_ms.get(name, 0.0) + ms
        self.intervals.append(Interval(phase, None, self._last_ms, now_ms))
        self._last_ms = now_ms

    def mark_layer(self, layer: int | None, *_: object) -> None:
        """Start timing a layer, from its attention to the next layer's. On a GPU these are host times."""
        if self._layer:
            self.intervals.append(Interval("layer", *self._layer, self.now_ms()))
        self._layer = None if layer is None else (layer, self.now_ms())

    def restart_clock(self) -> None:
        """Charge the time since the last lap to nothing."""
        self._last_ms = self.now_ms()

    @contextmanager
    def interval(self, name: str, layer: int) -> Iterator[None]:
        """Record how long the block takes. It is safe to use from any thread."""
        start_ms = self.now_ms()
        yield
        self.intervals.append(Interval(name, layer, start_ms, self.now_ms()))
