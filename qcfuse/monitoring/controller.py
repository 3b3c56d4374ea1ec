"""Moving the default ratio, so that the audited divergence stays at a tolerance."""

import logging
from statistics import fmean
from typing import NamedTuple

log = logging.getLogger(__name__)

AUDITS_A_STEP = 8
_LONGEST_STEP = 0.1
_FIRST_GAIN, _MIN_GAIN = 0.2, 0.02


class Target(NamedTuple):
    """The divergence to hold, and the limits of the ratio."""

    tolerance: float
    low: float
    high: float


class Controller:
    """Each step is in proportion to the error, so it is the mean divergence that comes to the tolerance.

    A few answers hold most of the divergence, which makes each step noisy. So the gain falls each time
    that the error changes its sign (Kesten's rule), down to a floor that still follows changing traffic.
    """

    def __init__(self, start: float, target: Target) -> None:
        self._tolerance, self._low, self._high = target
        self._exact = self._start = self._within_limits(start)
        self._seen: list[float] = []
        self._error, self._crossings = 0.0, 0
        log.info(
            "The default ratio starts at %g, and stays from %g to %g.", self.ratio, self._low, self._high
        )

    @property
    def ratio(self) -> float:
        as_given = self._exact in (self._low, self._start, self._high)
        return self._exact if as_given else self._within_limits(round(self._exact, 2))

    def observe(self, ratio: float, divergence: float) -> None:
        """An answer from before the last change says nothing of today's ratio."""
        if ratio != self.ratio:
            return
        self._seen.append(divergence)
        if len(self._seen) < AUDITS_A_STEP:
            return
        mean, self._seen = fmean(self._seen), []
        before, self._error = self._error, mean / self._tolerance - 1
        self._crossings += before * self._error < 0
        gain = max(_FIRST_GAIN / (1 + self._crossings), _MIN_GAIN)
        step = min(max(gain * self._error, -_LONGEST_STEP), _LONGEST_STEP)
        self._exact = self._within_limits(self._exact + step)
        if self.ratio != ratio:
            fields = {"from": ratio, "to": self.ratio, "divergence": float(f"{mean:.3g}")}
            log.info("default ratio changed", extra={"fields": fields | {"tolerance": self._tolerance}})

    def _within_limits(self, ratio: float) -> float:
        return min(max(ratio, self._low), self._high)
