"""The statistics that SAECache keeps up as it goes. Each leans to the recent."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

G = TypeVar("G", bound=Hashable)

_KEPT_A_GAP = 0.998
_PRIOR_GAPS = 8
_SHORTEST_GAP_S = 0.1
_LEAST_SIGMA = 0.3
_KEPT_A_ROUND = 0.95
_PRIOR_BASE = 10
_GAMMAS = [2 ** (step / 4) for step in range(-24, 13)]


class Gaps:
    """A log-normal of the time from one turn to the next, fitted by maximum likelihood."""

    def __init__(self, mu: float, sigma: float) -> None:
        self.mu, self.sigma = mu, sigma
        self._weight = float(_PRIOR_GAPS)

    def add(self, seconds: float) -> None:
        self._weight = self._weight * _KEPT_A_GAP + 1
        share, error = 1 / self._weight, self._score(seconds) * self.sigma
        self.mu += share * error
        self.sigma = max(_LEAST_SIGMA, math.sqrt((1 - share) * (self.sigma**2 + share * error**2)))

    @property
    def mean(self) -> float:
        return math.exp(self.mu + self.sigma**2 / 2)

    def survival(self, seconds: float) -> float:
        return math.erfc(self._score(seconds) / math.sqrt(2)) / 2

    def log_likelihood(self, seconds: float) -> float:
        """Up to a term that is the same for any `Gaps`."""
        return -(self._score(seconds) ** 2) / 2 - math.log(self.sigma)

    def _score(self, seconds: float) -> float:
        return (math.log(max(seconds, _SHORTEST_GAP_S)) - self.mu) / self.sigma


class Rates(Generic[G]):
    """For each group, a moving average of events for each unit of its base."""

    def __init__(self) -> None:
        self.events: dict[G, float] = defaultdict(float)
        self.base: dict[G, float] = defaultdict(float)

    def relative(self) -> dict[G, float]:
        """Each group's rate over that of all together, near 1 where little is known. It ends a round."""
        events, base = sum(self.events.values()), sum(self.base.values())
        if not (events and base):
            return {}
        prior = _PRIOR_BASE * events / base
        rates = {
            group: (self.events[group] + prior) / (own * events / base + prior)
            for group, own in self.base.items()
        }
        for sums in (self.events, self.base):
            for group in sums:
                sums[group] *= _KEPT_A_ROUND
        return rates


def decay(place: float, gamma: float) -> float:
    """`place` is an offset over the largest one."""
    return 1 - place**gamma


def fit_gamma(rates: Mapping[float, float]) -> float:
    """The `decay` that is nearest to the hit rates at some places, as shares of the rate at place 0."""
    if len(rates) < 2 or 0 not in rates:
        return 1.0
    return min(_GAMMAS, key=lambda g: sum((decay(at, g) - r / rates[0]) ** 2 for at, r in rates.items()))
