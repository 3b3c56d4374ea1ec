"""How often passages come again, and so whether encoding one will save more than it costs."""

import threading
from collections.abc import Hashable, Mapping

import numpy as np
from cachetools import LRUCache

_REMEMBERED = 1 << 14
_MOST_SIGHTINGS = 16
"""Passages that have come more often than this are not told apart."""
_HALF_LIFE_TOKENS = 10**6
_BREAK_EVEN = 2
"""Later uses. One saves less than encoding costs, since a part is recomputed and the question is probed."""
_PRIOR_TOKENS = 256
"""It reckons with one more passage that never came again, so that a single one sets no rule."""


class Demand:
    """It expects of a passage what those did that had come as often. Safe to share between threads.

    A sighting is a passage's being learned, or its standing in a prompt beyond the cached prefix.
    """

    def __init__(self) -> None:
        self._sightings: LRUCache[Hashable, int] = LRUCache(_REMEMBERED)
        self._tokens = np.zeros(_MOST_SIGHTINGS + 1)
        """Of first sightings, of second ones, and so on. Older ones count for less."""
        self.paying_from = _MOST_SIGHTINGS
        """A passage with so many sightings is expected to repay its encoding."""
        self._lock = threading.Lock()

    def see(self, tokens: Mapping[Hashable, int]) -> None:
        """Note a sighting of each of these passages, with so many of its tokens."""
        with self._lock:
            self._tokens *= 0.5 ** (sum(tokens.values()) / _HALF_LIFE_TOKENS)
            for name, count in tokens.items():
                self._sightings[name] = (earlier := self._sightings.get(name, 0)) + 1
                self._tokens[min(earlier, _MOST_SIGHTINGS)] += count
            later = self._tokens.sum() - self._tokens.cumsum()
            paying = np.flatnonzero(later[:-1] > _BREAK_EVEN * (self._tokens[:-1] + _PRIOR_TOKENS))
            self.paying_from = int(paying[0]) + 1 if len(paying) else _MOST_SIGHTINGS

    def sightings(self, name: Hashable) -> int:
        with self._lock:
            return self._sightings.get(name, 0)
