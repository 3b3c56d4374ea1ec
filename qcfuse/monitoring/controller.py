"""A feedback controller that tunes the default ratio to hold the audited divergence at a tolerance."""

import logging
from statistics import fmean
from typing import NamedTuple

log = logging.getLogger(__name__)

AUDITS_PER_STEP = 8
_MAX_STEP = 0.1
_FIRST_GAIN, _MIN_GAIN = 0.2, 0.02


class Target(NamedTuple):
    """The divergence to hold, and the limits of the ratio."""

    tolerance: float
    low: float
    high: float


class RatioController:
    """Moves the ratio in proportion to the error, so that the mean divergence converges to the tolerance.

    A few answers account for most of the divergence, which makes each step noisy. So the gain falls each time
    the error changes sign (Kesten's rule), down to a floor at which it still follows changing traffic.
    """

    def __init__(self, start: float, target: Target) -> None:
        self._tolerance, self._low, self._high = target
        self._unrounded = self._start = self._within_limits(start)
        self._divergences: list[float] = []
        self._error, self._crossings = 0.0, 0
        log.info(
            "The default ratio starts at %g, and stays from %g to %g.", self.ratio, self._low, self._high
        )

    @property
    def ratio(self) -> float:
        as_given = self._unrounded in (self._low, self._start, self._high)
        return self._unrounded if as_given else self._within_limits(round(self._unrounded, 2))

    def observe(self, ratio: float, divergence: float) -> None:
        """Record an audit. One that was served at an earlier ratio is ignored."""
        if ratio != self.ratio:
            return
        self._divergences.append(divergence)
        if len(self._divergences) < AUDITS_PER_STEP:
            return
        mean, self._divergences = fmean(self._divergences), []
        before, self._error = self._error, mean / self._tolerance - 1
        self._crossings += before * self._error < 0
        gain = max(_FIRST_GAIN / (1 + self._crossings), _MIN_GAIN)
        step = min(max(gain * self._error, -_MAX_STEP), _MAX_STEP)
        self._unrounded = self._within_limits(self._unrounded + step)
        if self.ratio != ratio:
            fields = {"from": ratio, "to": self.ratio, "divergence": float(f"{mean:.3g}")}
            log.info("default ratio changed", extra={"fields": fields | {"tolerance": self._tolerance}})

    def _within_limits(self, ratio: float) -> float:
        return min(max(ratio, self._low), self._high)
