"""Finding the runs of tokens that two texts share."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A stored index depends on these three.
GRAM = 8
_WINDOW = 12
_WEIGHTS = np.full(GRAM, 0x9E3779B97F4A7C15, np.uint64).cumprod()

LEAST_SHARED = 20
"""Fewer tokens in common are chance, or not worth a read. So long a run always shares a mark."""
_MOST_PLACES = 8
"""How many of the last places at which a gram stands are tried, so that repetition cannot make this slow."""


class Run(NamedTuple):
    length: int
    start: int
    """In the text that was searched."""
    first: int
    """In the other."""

    @property
    def end(self) -> int:
        return self.start + self.length

    def part(self, start: int, end: int) -> "Run":
        return Run(end - start, start, self.first + start - self.start)


class Text:
    """Tokens, with a hash for each gram: each run of `GRAM` of them."""

    def __init__(self, tokens: ArrayLike) -> None:
        self.tokens = np.asarray(tokens, np.int32)

    @property
    def grams(self) -> NDArray[np.uint64]:
        if len(self.tokens) < GRAM:
            return np.empty(0, np.uint64)
        return np.correlate(self.tokens.astype(np.uint64) + np.uint64(1), _WEIGHTS)

    @property
    def marks(self) -> list[int]:
        """The least hash in each window of grams (winnowing). Texts that share a run share its marks."""
        if len(least := self.grams) < _WINDOW:
            return []
        for step in (1, 2, 4, _WINDOW - 8):  # Each widens the window by so much.
            least = np.minimum(least[:-step], least[step:])
        return sorted(set(least.tolist()))

    @cached_property
    def _sorted_grams(self) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
        order = (grams := self.grams).argsort(kind="stable")
        return grams[order], order

    def runs(self, other: "Text") -> list[Run]:
        """Runs of `other` that stand in this text, each as long as it can be made.

        The work follows the length of `other`, however either text repeats itself.
        """
        grams, places = self._sorted_grams
        low, high = grams.searchsorted(wanted := other.grams), grams.searchsorted(wanted, "right")
        if (high - low == 1).all() and len(low):  # Mostly, all of it stands here once.
            start = int(places[low[0]])
            if np.array_equal(self.tokens[start : start + len(other.tokens)], other.tokens):
                return [Run(len(other.tokens), start, 0)]
        ats, backs = np.nonzero(np.arange(_MOST_PLACES) < (high - low)[:, None])
        # Each hit has a shift between the texts. Those with the rarest grams are tried first.
        shifts = places[high[ats] - 1 - backs] - ats
        order = np.lexsort((ats, shifts))
        ats, shifts = ats[order], shifts[order]
        if not len(ats):
            return []
        breaks = (shifts[1:] != shifts[:-1]) | (ats[1:] != ats[:-1] + 1)
        edges = np.concatenate([[True], breaks, [True]]).nonzero()[0]
        weights = np.add.reduceat(1 / (high - low)[ats], firsts := edges[:-1])
        seeds = np.array([ats[firsts], (ats + shifts)[firsts], edges[1:] - firsts + GRAM - 1]).T
        tried = np.argsort(-weights, kind="stable")[: 2 * _MOST_PLACES + len(other.tokens) // GRAM]
        runs: list[Run] = []
        ours, theirs = np.zeros(len(self.tokens), bool), np.zeros(len(other.tokens), bool)
        for at, place, length in seeds[tried].tolist():
            if not (ours[place : place + length].all() and theirs[at : at + length].all()):
                back = _alike(self.tokens[:place][::-1], other.tokens[:at][::-1])
                on = _alike(self.tokens[place:], other.tokens[at:])
                ours[place - back : place + on] = theirs[at - back : at + on] = True
                runs.append(Run(back + on, place - back, at - back))
        return runs


def _alike(ours: NDArray[np.int32], theirs: NDArray[np.int32]) -> int:
    """How many leading tokens are the same."""
    length = min(len(ours), len(theirs))
    differ = (ours[:length] != theirs[:length]).nonzero()[0]
    return int(differ[0]) if len(differ) else length


def stretches(mask: NDArray[np.bool_], least: int) -> list[range]:
    """Where `mask` holds for `least` places on end, or more."""
    padded = np.concatenate([[False], mask, [False]])
    edges = (padded[1:] != padded[:-1]).nonzero()[0].reshape(-1, 2).tolist()
    return [range(start, end) for start, end in edges if end - start >= least]


def cover(runs: Iterable[Run], free: NDArray[np.bool_]) -> list[Run]:
    """Give the `free` positions to the longest runs first, and trim the others. In order of position."""
    free, taken = free.copy(), []
    for run in sorted(runs, key=lambda run: -run.length):
        for part in stretches((own := free[run.start : run.end]), GRAM):
            own[part.start : part.stop] = False
            taken.append(run.part(run.start + part.start, run.start + part.stop))
    return sorted(taken, key=lambda run: run.start)
